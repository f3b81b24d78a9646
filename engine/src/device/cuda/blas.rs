//! Matrix products through cuBLAS.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::{self, cublasOperation_t, cublasStatus_t};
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

fn check(status: cublasStatus_t, action: &str) -> Result<()> {
    let advice = match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => return Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED
        | cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED => {
            "the GPU may be out of memory; free some, or lower dataset.readers"
        }
        _ => "`oxteam doctor` tests the GPUs",
    };
    Err(device_error(format!("cuBLAS cannot {action}: {status:?}; {advice}")))
}

pub(super) fn version() -> Result<(u32, u32)> {
    use sys::libraryPropertyType_t::{MAJOR_VERSION, MINOR_VERSION};
    let property = |which| {
        let mut value = 0;
        // SAFETY: it writes one int, and needs no handle.
        check(unsafe { sys::cublasGetProperty(which, &mut value) }, "tell its version")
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
        let (context, mut raw) = (&stream.context, null_mut());
        let workspace = Memory::new(context, WORKSPACE_BYTES)?;
        // SAFETY: it writes one handle, which belongs to the current context.
        call(context, "start", || unsafe { sys::cublasCreate_v2(&mut raw) })?;
        let blas = Self { raw: Handle(raw), context: Arc::clone(context), workspace };
        let mode = if tf32 {
            sys::cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH
        } else {
            sys::cublasMath_t::CUBLAS_DEFAULT_MATH
        };
        // Setting the stream resets the workspace, so it comes first.
        // SAFETY: the handles are valid.
        call(context, "take its stream", || unsafe {
            sys::cublasSetStream_v2(raw, stream.raw.0.cast())
        })?;
        // SAFETY: the workspace has that size, and lives as long as the handle.
        call(context, "take its workspace", || unsafe {
            sys::cublasSetWorkspace_v2(raw, blas.workspace.address() as _, WORKSPACE_BYTES)
        })?;
        // SAFETY: the handle is valid.
        call(context, "set its precision", || unsafe { sys::cublasSetMathMode(raw, mode) })?;
        Ok(blas)
    }

    /// `out = a × b`, row-major, with no size of zero. cuBLAS is column-major, and so is asked for
    /// the transpose, `bᵀ × aᵀ`.
    pub fn product(&mut self, out: View, a: Operand, b: Operand) -> Result<()> {
        let ([m, k], [_, n]) =
            (a.shape().map(|size| size as i32), b.shape().map(|size| size as i32));
        let operation = |x: Operand| {
            if x.transposed {
                cublasOperation_t::CUBLAS_OP_T
            } else {
                cublasOperation_t::CUBLAS_OP_N
            }
        };
        // SAFETY: the two factors are read before it returns, and the rest is device memory.
        // `&mut self` keeps other threads off the handle.
        call(&self.context, "multiply", || unsafe {
            sys::cublasSgemm_v2(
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

fn call(context: &Context, action: &str, call: impl FnOnce() -> cublasStatus_t) -> Result<()> {
    check(context.enter(call)?, action).map_err(|error| context.blame(error))
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        let _ = self.context.enter(|| unsafe { sys::cublasDestroy_v2(self.raw.0) });
    }
}
