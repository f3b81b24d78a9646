//! Matrix products through cuBLAS.

use std::sync::Arc;

use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys;
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cublasStatus_t::{
    CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_NOT_INITIALIZED,
};
use oxteam_base::Result;

use super::device_error;
use super::driver::{Context, Handle, Memory, Stream};
use super::{Operand, View};

pub(super) const SYMBOLS: &[&str] = &[
    "cublasCreate_v2",
    "cublasDestroy_v2",
    "cublasGetProperty",
    "cublasSetMathMode",
    "cublasSetStream_v2",
    "cublasSetWorkspace_v2",
    "cublasSgemm_v2",
];

/// With a workspace of its own, cuBLAS allocates nothing in a step or a graph, and gives the same
/// bits whatever other streams do. NVIDIA suggests this size for Hopper, and less before it.
const WORKSPACE_BYTES: usize = 32 << 20;

fn check<T>(outcome: Result<T, CublasError>, action: &str) -> Result<T> {
    outcome.map_err(|CublasError(status)| {
        let advice = match status {
            CUBLAS_STATUS_ALLOC_FAILED | CUBLAS_STATUS_NOT_INITIALIZED => {
                "the GPU may be out of memory; free some, or lower dataset.readers"
            }
            _ => "`oxteam doctor` tests the GPUs",
        };
        device_error(format!("cuBLAS cannot {action}: {status:?}; {advice}"))
    })
}

pub(super) fn version() -> Result<(u32, u32)> {
    use sys::libraryPropertyType_t::{MAJOR_VERSION, MINOR_VERSION};
    let property = |which| {
        let mut value = 0;
        // SAFETY: it writes one int, and needs no handle.
        check(unsafe { sys::cublasGetProperty(which, &mut value).result() }, "tell its version")
            .map(|()| value as u32)
    };
    Ok((property(MAJOR_VERSION)?, property(MINOR_VERSION)?))
}

/// A cuBLAS handle that queues on one stream, which must be drained before this is dropped.
pub(crate) struct Blas {
    raw: Handle<sys::cublasHandle_t>,
    context: Arc<Context>,
    workspace: Memory,
}

impl Blas {
    pub fn new(stream: &Stream, tf32: bool) -> Result<Self> {
        let context = &stream.context;
        let workspace = Memory::new(context, WORKSPACE_BYTES)?;
        let raw = call(context, "start", result::create_handle)?;
        let blas = Self { raw: Handle(raw), context: Arc::clone(context), workspace };
        let mode = if tf32 {
            sys::cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH
        } else {
            sys::cublasMath_t::CUBLAS_DEFAULT_MATH
        };
        // Setting the stream resets the workspace, so it comes first.
        // SAFETY: the handles are valid.
        call(context, "take its stream", || unsafe {
            result::set_stream(raw, stream.raw.0.cast())
        })?;
        // SAFETY: the workspace has that size, and lives as long as the handle.
        call(context, "take its workspace", || unsafe {
            sys::cublasSetWorkspace_v2(raw, blas.workspace.address() as _, WORKSPACE_BYTES).result()
        })?;
        // SAFETY: the handle is valid.
        call(context, "set its precision", || unsafe {
            sys::cublasSetMathMode(raw, mode).result()
        })?;
        Ok(blas)
    }

    /// `out = a × b`, row-major, with no size of zero. cuBLAS is column-major, and so is asked for
    /// the transpose, `bᵀ × aᵀ`.
    pub fn product(&mut self, out: View, a: Operand, b: Operand) -> Result<()> {
        let ([m, k], [_, n]) =
            (a.shape().map(|size| size as i32), b.shape().map(|size| size as i32));
        let operation = |x: Operand| if x.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        // SAFETY: alpha and beta are read before it returns, and the rest is device memory.
        // `&mut self` keeps other threads off the handle.
        call(&self.context, "multiply", || unsafe {
            result::sgemm(
                self.raw.0,
                operation(b),
                operation(a),
                n,
                m,
                k,
                &1.0,
                b.view.address as _,
                b.view.width as i32,
                a.view.address as _,
                a.view.width as i32,
                &0.0,
                out.address as _,
                n,
            )
        })
    }
}

fn call<T>(gpu: &Context, action: &str, f: impl FnOnce() -> Result<T, CublasError>) -> Result<T> {
    check(gpu.enter(f)?, action).map_err(|error| gpu.label(error))
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        let _ = self.context.enter(|| unsafe { result::destroy_handle(self.raw.0) });
    }
}
