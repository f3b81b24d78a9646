//! A saved model in memory.

use std::path::PathBuf;
use std::process;

use arrow_array::RecordBatch;
use oxteam::{AnyModel, Predictor, PredictorBuilder, Result};
use oxteam_base::Cancel;
use pyo3::prelude::*;

use crate::arrow::{Columns, Data};
use crate::call::cancellable;
use crate::errors::RunError;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Flags {
    outputs: Vec<String>,
    overrides: Vec<String>,
    join: Vec<(Option<String>, PathBuf)>,
    strict: bool,
    disk: Option<PathBuf>,
    memory_gb: Option<f64>,
    repeats: bool,
    approximate: Option<usize>,
}

#[pyclass(frozen, module = "oxteam._native")]
pub struct Model {
    model: AnyModel,
    /// The process that has its threads.
    owner: u32,
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, flags: Flags) -> PyResult<Self> {
        let model = cancellable(py, |cancel| {
            let builder = Predictor::builder(path).outputs(flags.outputs).strict(flags.strict);
            let builder = flags.overrides.into_iter().fold(builder, PredictorBuilder::set);
            let builder = flags.disk.into_iter().fold(builder, PredictorBuilder::disk);
            let builder = flags.memory_gb.into_iter().fold(builder, PredictorBuilder::memory_gb);
            let joins = flags.join.into_iter();
            let builder =
                joins.fold(builder, |it, (on, file)| it.join(on.unwrap_or_default(), [file]));
            AnyModel::load(builder, flags.repeats, flags.approximate, cancel)
        })?;
        Ok(Self { model, owner: process::id() })
    }

    fn outputs(&self) -> Vec<&str> {
        self.model.outputs().collect()
    }

    fn tables(&self) -> Vec<&str> {
        self.model.tables().collect()
    }

    fn table(&self, py: Python<'_>, name: &str) -> PyResult<Columns> {
        self.call(py, |model, _| model.table(name))
    }

    fn predict(&self, py: Python<'_>, data: &Data) -> PyResult<Columns> {
        self.call(py, |model, cancel| model.predict(data.0.clone(), cancel))
    }

    fn recommend(&self, py: Python<'_>, log: &Data, top: usize) -> PyResult<Columns> {
        self.call(py, |model, cancel| model.recommend(log.0.clone(), top, cancel))
    }
}

impl Model {
    fn call(
        &self,
        py: Python<'_>,
        job: impl FnOnce(&AnyModel, &Cancel) -> Result<RecordBatch> + Send,
    ) -> PyResult<Columns> {
        // A forked child has the model's pool but none of its threads, and would wait for them for ever.
        if process::id() != self.owner {
            return Err(RunError::new_err(
                "the model was loaded before this process was forked; call oxteam.load in this process",
            ));
        }
        cancellable(py, |cancel| job(&self.model, cancel)).map(Columns)
    }
}
