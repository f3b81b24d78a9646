//! Configs from files and from dicts.

use std::path::PathBuf;

use oxteam::{Error, TrainerDesc};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyMapping, PyString};
use toml::Value;

use crate::errors::exception;

/// No config is nested so deeply, so a dict that is contains itself.
const MOST_LEVELS: usize = 32;

#[pyclass(frozen, module = "oxteam._native")]
pub struct Config(pub TrainerDesc);

#[pymethods]
impl Config {
    #[staticmethod]
    fn of_file(path: PathBuf, overrides: Vec<String>) -> PyResult<Self> {
        TrainerDesc::from_file_with(path, overrides).map(Self).map_err(exception)
    }

    /// It goes through TOML text, so that errors can show the line.
    #[staticmethod]
    fn of_dict(dict: &Bound<'_, PyMapping>, overrides: Vec<String>) -> PyResult<Self> {
        let text = to_toml(dict, 0).and_then(|it| toml::to_string(&it).map_err(Error::other));
        let desc = text.and_then(|text| TrainerDesc::from_toml_with(&text, &overrides));
        desc.map(Self).map_err(exception)
    }
}

fn to_toml(value: &Bound<'_, PyAny>, level: usize) -> Result<Value, Error> {
    let unusable = |_| {
        let shown = value.repr().map_or_else(|_| "this".to_owned(), |it| it.to_string());
        Error::config(format!(
            "a config cannot hold {shown}; give a text, a path, a number of 64 bits, a bool, a list, or a dict with texts as keys"
        ))
    };
    if level > MOST_LEVELS {
        Err(Error::config("a list or a dict contains itself"))
    } else if let Ok(text) = value.cast::<PyString>() {
        Ok(text.to_str().map_err(unusable)?.into())
    } else if let Ok(switch) = value.extract::<bool>() {
        Ok(switch.into())
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Ok(number.value().into())
    } else if let Ok(dict) = value.cast::<PyMapping>() {
        let entries = dict.items().and_then(|it| it.extract::<Vec<(String, Bound<'_, PyAny>)>>());
        // TOML has no null, so `None` leaves a key out.
        let entries = entries.map_err(unusable)?.into_iter().filter(|(_, value)| !value.is_none());
        let entry = |(key, value): (String, _)| match to_toml(&value, level + 1) {
            Ok(value) => Ok((key, value)),
            Err(error) => Err(error.at(key)),
        };
        entries.map(entry).collect::<Result<_, _>>().map(Value::Table)
    } else if let Ok(plain) =
        value.call_method0("tolist").or_else(|_| value.call_method0("__fspath__"))
    {
        // NumPy's arrays and scalars, and paths.
        to_toml(&plain, level + 1)
    } else if value.get_type().hasattr("__arrow_c_stream__").unwrap_or(false) {
        Err(Error::config("a config cannot hold a data frame; give it as `data` or `eval_data`"))
    } else if let (Ok(items), false) =
        (value.extract::<Vec<Bound<'_, PyAny>>>(), value.is_instance_of::<PyBytes>())
    {
        let item = |(index, item): (usize, _)| {
            to_toml(item, level + 1).map_err(|error| error.at(format!("[{index}]")))
        };
        items.iter().enumerate().map(item).collect::<Result<_, _>>().map(Value::Array)
    } else {
        Ok(value.extract::<i64>().map_err(unusable)?.into())
    }
}
