//! Data frames in and out, through Arrow's C stream interface.

use std::ffi::CStr;
use std::path::PathBuf;

use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::ArrowError;
use oxteam::{DataFrame, Error};
use oxteam_base::catch_panic;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::exception;

const STREAM: &CStr = c"arrow_array_stream";

/// Rows for a call to read.
#[pyclass(frozen, module = "oxteam._native")]
pub struct Data(pub oxteam::Data);

#[pymethods]
impl Data {
    #[staticmethod]
    fn of_files(files: Vec<PathBuf>) -> Self {
        Self(oxteam::Data::Files(files))
    }

    /// Takes all of a stream's record batches, without copying them.
    #[staticmethod]
    fn of_stream(py: Python<'_>, capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let pointer = capsule.pointer_checked(Some(STREAM))?;
        // SAFETY: by Arrow's PyCapsule interface, a capsule of this name points to a valid stream of
        // valid arrays, which its consumer may move. `from_raw` leaves it marked as released, so the
        // capsule's destructor will not release it again. The GIL keeps other threads from it.
        let stream = unsafe { FFI_ArrowArrayStream::from_raw(pointer.cast().as_ptr()) };
        let mut interruption = None;
        // The producer may wait for threads of its own that need the GIL, as DuckDB's do.
        let frame = py.detach(|| {
            catch_panic(|| {
                let reader = RecordBatchStreamReader::try_new(stream).map_err(not_a_frame)?;
                let schema = reader.schema();
                let batches = reader.take_while(|_| {
                    interruption = Python::attach(|py| py.check_signals()).err();
                    interruption.is_none()
                });
                DataFrame::from_reader(RecordBatchIterator::new(batches, schema))
            })
        });
        interruption.map_or_else(|| Ok(Self(frame.map_err(exception)?.into())), Err)
    }
}

fn not_a_frame(error: ArrowError) -> Error {
    Error::data(format!(
        "cannot read the data's columns ({error}); give a whole data frame, whose types are Arrow's own"
    ))
}

/// A result, which PyArrow takes.
#[pyclass(frozen, module = "oxteam._native")]
pub struct Columns(pub RecordBatch);

#[pymethods]
impl Columns {
    /// The interface lets a producer ignore the schema that is asked for.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let reader = DataFrame::from(self.0.clone()).reader();
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), STREAM)
    }
}
