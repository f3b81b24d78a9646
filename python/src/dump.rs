//! Reading and comparing dumps.

use std::path::PathBuf;

use oxteam_dump::{check_dump_matches, read_dump_until};
use pyo3::prelude::*;

use crate::arrow::Columns;
use crate::call::cancellable;

#[pyfunction]
pub fn read_dump(py: Python<'_>, path: PathBuf, params: bool) -> PyResult<Columns> {
    cancellable(py, |cancel| read_dump_until(&path, params, cancel)).map(Columns)
}

/// Why the dump does not match its baseline, if it does not.
#[pyfunction]
pub fn dump_mismatch(
    py: Python<'_>,
    dump: PathBuf,
    baseline: PathBuf,
    tolerance: f64,
) -> PyResult<Option<String>> {
    cancellable(py, |_| Ok(check_dump_matches(&dump, &baseline, tolerance).err()))
}
