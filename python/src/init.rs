//! Writing a config.

use std::path::PathBuf;

use oxteam::{InitOptions, init_config_until, preset_named};
use pyo3::prelude::*;

use crate::arrow::Data;
use crate::call::cancellable;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Flags {
    label: Vec<String>,
    positive: Vec<String>,
    types: Vec<(String, String)>,
    join: Vec<(Option<String>, PathBuf)>,
    model: Option<String>,
    user: Option<String>,
    item: Option<String>,
    time: Option<String>,
    time_format: Option<String>,
    decimal_comma: bool,
    overrides: Vec<String>,
}

/// Returns TOML text.
#[pyfunction]
pub fn init(py: Python<'_>, data: &Data, flags: Flags) -> PyResult<String> {
    cancellable(py, |cancel| {
        let mut options = InitOptions::default();
        (options.label, options.positive, options.join) = (flags.label, flags.positive, flags.join);
        (options.user, options.item, options.time) = (flags.user, flags.item, flags.time);
        (options.time_format, options.decimal_comma) = (flags.time_format, flags.decimal_comma);
        options.set = flags.overrides;
        options.model = flags.model.as_deref().map(preset_named).transpose()?;
        for (column, kind) in flags.types {
            options.types.push((column, kind.parse()?));
        }
        init_config_until(&data.0, options, cancel)
    })
}
