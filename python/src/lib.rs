//! The extension module `oxteam._native`. The package in `source/oxteam` wraps and documents it.
//!
//! The modules below are layers, lowest first. Each uses only those of earlier groups.

mod errors;
mod logs;

mod arrow;
mod call;
mod config;

mod dump;
mod init;
mod model;
mod train;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the command line in this process, and returns its exit code.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| oxteam_command::run(arguments))
}

#[pyfunction]
fn category_id(namespace: &str, text: &[u8]) -> u64 {
    oxteam::category_id(namespace, text)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrow::Columns>()?;
    module.add_class::<arrow::Data>()?;
    module.add_class::<config::Config>()?;
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(category_id, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(dump::dump_mismatch, module)?)?;
    module.add_function(wrap_pyfunction!(dump::read_dump, module)?)?;
    module.add_function(wrap_pyfunction!(init::init, module)?)?;
    module.add_function(wrap_pyfunction!(train::run, module)?)
}
