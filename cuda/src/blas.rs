//! A cuBLAS handle, and its plain matrix product.
//!
//! Our matrices are row-major and cuBLAS's are column-major. So for `a × b` it is asked for the
//! transpose, `bᵀ × aᵀ`, which has the same bytes.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::{self, CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::{self, cublasStatus_t};
use oxteam_base::Result;

use crate::api::{Code, Cublas, code_name, device_error};
use crate::context::{Context, Handle};
use crate::device_waits::waiting_for_device;
use crate::libraries;
use crate::memory::Memory;
use crate::stream::{RawStream, Stream};

/// With a workspace of its own, cuBLAS allocates nothing in a step or a graph, and gives the same
/// bits whatever other streams do. NVIDIA suggests this size for Hopper, and less before it.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;

const ALLOC_FAILED: Code = cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as Code;
const NOT_INITIALIZED: Code = cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED as Code;

/// A row-major matrix in device memory, as a factor of a product.
#[derive(Clone, Copy, PartialEq)]
pub struct Factor {
    /// Where it starts, which is a multiple of 256.
    pub address: u64,
    /// Its rows and columns as it is stored, neither of them zero.
    pub stored: [usize; 2],
    /// The elements from one stored row to the next.
    pub stride: usize,
    /// Whether the product takes its transpose.
    pub transposed: bool,
}

impl Factor {
    /// The same matrix, taken the other way round.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Its rows and columns in the product.
    pub fn shape(self) -> [usize; 2] {
        let [rows, columns] = self.stored;
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    pub(crate) fn operation(self) -> cublasOperation_t {
        if self.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N }
    }
}

pub(crate) fn check(api: &Cublas, code: Code, action: &str) -> Result<()> {
    let advice = match code {
        0 => return Ok(()),
        ALLOC_FAILED | NOT_INITIALIZED => {
            "the GPU may be out of memory; free some, or lower trainer.streams"
        }
        _ => "`oxteam doctor` tests the GPUs",
    };
    // SAFETY: it returns a static string for any code.
    let name = unsafe { code_name(code, (api.cublasGetStatusName)(code)) };
    Err(device_error(format!("cuBLAS cannot {action}: {name}; {advice}")))
}

/// A cuBLAS handle that queues on one stream, which must be drained before this is dropped.
pub struct Blas {
    pub(crate) api: &'static Cublas,
    pub(crate) raw: Handle<sys::cublasHandle_t>,
    pub(crate) stream: Handle<RawStream>,
    pub(crate) context: Arc<Context>,
    pub(crate) workspace: Memory,
}

impl Blas {
    /// Fails unless the cuBLAS that this GPU needs is there.
    pub fn check_library(context: &Context) -> Result<()> {
        libraries::cublas(context.info.capability).map(drop)
    }

    /// With `tf32`, [`product`](Self::product) may use TensorFloat-32.
    pub fn new(stream: &Stream, tf32: bool) -> Result<Self> {
        let (context, mut raw) = (Arc::clone(&stream.context), null_mut());
        let api = &libraries::cublas(context.info.capability)?.api;
        let workspace = Memory::new(&context, WORKSPACE_BYTES)?;
        // SAFETY: it writes one handle.
        let create = || unsafe { (api.cublasCreate_v2)(&mut raw) };
        let code = waiting_for_device(|| context.enter(create))?;
        check(api, code, "start").map_err(|error| context.label(error))?;
        let blas = Self { api, raw: Handle(raw), stream: stream.raw, context, workspace };
        let mode = match tf32 {
            true => sys::cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH,
            false => sys::cublasMath_t::CUBLAS_DEFAULT_MATH,
        };
        // SAFETY: the handles are valid. The workspace has that size, and lives as long as they do.
        unsafe {
            // Setting the stream resets the workspace, so it comes first.
            blas.call("take its stream", || (api.cublasSetStream_v2)(raw, stream.raw.0.cast()))?;
            blas.call("take its workspace", || {
                (api.cublasSetWorkspace_v2)(raw, blas.workspace.address() as _, WORKSPACE_BYTES)
            })?;
            blas.call("set its precision", || (api.cublasSetMathMode)(raw, mode))?;
        }
        Ok(blas)
    }

    /// Queues `out = a × b`, or with `accumulates` adds that to `out`, all in f32.
    pub fn product(&mut self, out: u64, [a, b]: [Factor; 2], accumulates: bool) -> Result<()> {
        let ([m, k], [_, n]) =
            (a.shape().map(|size| size as i32), b.shape().map(|size| size as i32));
        // SAFETY: alpha and beta are read before it returns, and the rest is device memory.
        // `&mut self` keeps other threads off the handle.
        self.call("multiply", || unsafe {
            (self.api.cublasSgemm_v2)(
                self.raw.0,
                b.operation(),
                a.operation(),
                n,
                m,
                k,
                &1.0,
                b.address as _,
                b.stride as i32,
                a.address as _,
                a.stride as i32,
                &f32::from(accumulates),
                out as _,
                n,
            )
        })
    }

    pub(crate) fn call(&self, action: &str, call: impl FnOnce() -> Code) -> Result<()> {
        let code = self.context.enter(call)?;
        check(self.api, code, action).map_err(|error| self.context.label(error))
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        self.context.free(|_| unsafe { (self.api.cublasDestroy_v2)(self.raw.0) });
    }
}
