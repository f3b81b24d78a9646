//! The library's errors as Python's exceptions.

use oxteam::{Error, ErrorKind};
use pyo3::{PyErr, import_exception};

import_exception!(oxteam._errors, ConfigError);
import_exception!(oxteam._errors, DataError);
import_exception!(oxteam._errors, RunError);

pub fn exception(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Config => ConfigError::new_err(error.to_string()),
        ErrorKind::Data => DataError::new_err(error.to_string()),
        _ => RunError::new_err(error.to_string()),
    }
}
