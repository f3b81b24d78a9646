//! Matrix products through cuBLASLt, which takes bfloat16 and finishes each element in passing.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null_mut};

use bytemuck::Pod;
use cudarc::cublaslt::sys::cublasComputeType_t::{
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32,
};
use cudarc::cublaslt::sys::cublasLtEpilogue_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
use cudarc::cublaslt::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublaslt::sys::{self, cublasStatus_t};
use oxteam_base::Result;

use crate::api::{Code, Cublas};
use crate::blas::{Blas, Factor, WORKSPACE_BYTES, check};

const NOT_SUPPORTED: Code = cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Code;

/// How factors are stored and multiplied. Sums and results are always f32.
#[derive(Clone, Copy, PartialEq)]
pub enum Arithmetic {
    /// f32 throughout.
    F32,
    /// Stored as f32, and multiplied in TensorFloat-32.
    Tf32,
    /// Stored and multiplied as bfloat16.
    Bf16,
}

/// What becomes of each element of a product, in the order of the fields.
#[derive(Clone, Copy, Default)]
pub struct Epilogue {
    /// It is added to what the output holds.
    pub accumulates: bool,
    /// The address of a value for each column, which is added.
    pub bias: Option<u64>,
    /// It goes through a ReLU.
    pub relu: bool,
}

/// One of cuBLASLt's descriptors, which are in host memory.
struct Descriptor<T>(*mut T, unsafe extern "C" fn(*mut T) -> Code);

impl<T> Descriptor<T> {
    fn new(
        api: &Cublas,
        destroy: unsafe extern "C" fn(*mut T) -> Code,
        create: impl FnOnce(*mut *mut T) -> Code,
    ) -> Result<Self> {
        let mut raw = null_mut();
        check(api, create(&mut raw), "describe a product").map(|()| Self(raw, destroy))
    }

    fn set<A>(
        &self,
        api: &Cublas,
        setter: unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> Code,
        attribute: A,
        value: impl Pod,
    ) -> Result<()> {
        // SAFETY: the descriptor is valid, and the call copies that many bytes.
        let code =
            unsafe { setter(self.0, attribute, from_ref(&value).cast(), size_of_val(&value)) };
        check(api, code, "describe a product")
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, by the function for its kind.
        unsafe { (self.1)(self.0) };
    }
}

/// The descriptors of one product, with the factors in cuBLAS's order.
struct Product {
    operation: Descriptor<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Descriptor<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    preference: Descriptor<sys::cublasLtMatmulPreferenceOpaque_t>,
}

impl Product {
    fn new(api: &Cublas, [a, b]: [Factor; 2], how: Arithmetic, epilogue: Epilogue) -> Result<Self> {
        let (compute, factors) = match how {
            Arithmetic::F32 => (CUBLAS_COMPUTE_32F, CUDA_R_32F),
            Arithmetic::Tf32 => (CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
            Arithmetic::Bf16 => (CUBLAS_COMPUTE_32F, CUDA_R_16BF),
        };
        // SAFETY: it writes one handle.
        let operation = Descriptor::new(api, api.cublasLtMatmulDescDestroy, |raw| unsafe {
            (api.cublasLtMatmulDescCreate)(raw, compute, CUDA_R_32F)
        })?;
        let (set, Epilogue { bias, relu, .. }) = (api.cublasLtMatmulDescSetAttribute, epilogue);
        operation.set(api, set, CUBLASLT_MATMUL_DESC_TRANSA, b.operation() as i32)?;
        operation.set(api, set, CUBLASLT_MATMUL_DESC_TRANSB, a.operation() as i32)?;
        let epilogue = match (bias, relu) {
            (None, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => CUBLASLT_EPILOGUE_RELU,
            (Some(_), false) => CUBLASLT_EPILOGUE_BIAS,
            (Some(_), true) => CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        operation.set(api, set, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        operation.set(api, set, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.unwrap_or(0))?;

        let layout = |of, [rows, columns]: [usize; 2], stride: usize| {
            // SAFETY: it writes one handle.
            Descriptor::new(api, api.cublasLtMatrixLayoutDestroy, |raw| unsafe {
                (api.cublasLtMatrixLayoutCreate)(
                    raw,
                    of,
                    columns as u64,
                    rows as u64,
                    stride as i64,
                )
            })
        };
        let out = [a.shape()[0], b.shape()[1]];
        let layouts = [
            layout(factors, b.stored, b.stride)?,
            layout(factors, a.stored, a.stride)?,
            layout(CUDA_R_32F, out, out[1])?,
        ];
        // SAFETY: it writes one handle.
        let preference = Descriptor::new(api, api.cublasLtMatmulPreferenceDestroy, |raw| unsafe {
            (api.cublasLtMatmulPreferenceCreate)(raw)
        })?;
        let (set, bytes) = (api.cublasLtMatmulPreferenceSetAttribute, WORKSPACE_BYTES as u64);
        preference.set(api, set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytes)?;
        Ok(Self { operation, layouts, preference })
    }
}

impl Blas {
    /// Queues `out = epilogue(a × b)`. If cuBLASLt has no kernel for that, it queues nothing and
    /// returns false. It keeps the kernels that it has chosen, so we do not.
    pub fn fused_product(
        &mut self,
        out: u64,
        [a, b]: [Factor; 2],
        how: Arithmetic,
        epilogue: Epilogue,
    ) -> Result<bool> {
        // A cuBLAS handle holds a cuBLASLt handle, and can be cast to one.
        let (api, handle) = (self.api, self.raw.0.cast());
        let Product { operation, layouts, preference } = Product::new(api, [a, b], how, epilogue)?;
        let [first, second, result] = layouts.each_ref().map(|layout| layout.0);
        // This stays behind a pointer, as one of its fields is an enum that the library writes.
        let (mut choice, mut found) = (MaybeUninit::zeroed(), 0);
        // SAFETY: the handles are valid, and it writes at most one choice and their number.
        self.call("choose a kernel", || unsafe {
            let (choice, found) = (choice.as_mut_ptr(), &raw mut found);
            match (api.cublasLtMatmulAlgoGetHeuristic)(
                handle,
                operation.0,
                first,
                second,
                result,
                result,
                preference.0,
                1,
                choice,
                found,
            ) {
                NOT_SUPPORTED => 0,
                code => code,
            }
        })?;
        if found == 0 {
            return Ok(false);
        }
        let (alpha, beta) = (1f32, f32::from(epilogue.accumulates));
        // SAFETY: alpha, beta and the choice are read before it returns, and the rest is device
        // memory. `&mut self` keeps other threads off the handle and the workspace.
        self.call("multiply", || unsafe {
            (api.cublasLtMatmul)(
                handle,
                operation.0,
                from_ref(&alpha).cast(),
                b.address as _,
                first,
                a.address as _,
                second,
                from_ref(&beta).cast(),
                out as _,
                result,
                out as _,
                result,
                &raw const (*choice.as_ptr()).algo,
                self.workspace.address() as _,
                WORKSPACE_BYTES,
                self.stream.0.cast(),
            )
        })?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::libraries;

    #[test]
    #[ignore = "needs NVIDIA's cuBLAS 12 and 13; tests/cuda/run.sh installs them and runs this"]
    fn the_real_libraries_have_every_call_and_take_the_descriptors() {
        for (capability, release) in [(70, 12), (90, 13)] {
            let loaded = libraries::cublas(capability).unwrap();
            assert!(loaded.version.0 == release && loaded.folder.ends_with("lib"));
            let a = Factor { address: 256, stored: [5, 3], stride: 8, transposed: false };
            let (api, epilogue) =
                (&loaded.api, Epilogue { accumulates: true, bias: Some(512), relu: true });
            for how in [Arithmetic::F32, Arithmetic::Tf32, Arithmetic::Bf16] {
                let Product { operation, .. } =
                    Product::new(api, [a, a.transpose()], how, epilogue).unwrap();
                // It does look at what it is given.
                let set = api.cublasLtMatmulDescSetAttribute;
                let error =
                    operation.set(api, set, CUBLASLT_MATMUL_DESC_EPILOGUE, 1u8).unwrap_err();
                assert!(error.to_string().contains("CUBLAS_STATUS_INVALID_VALUE"), "{error}");
            }
        }
    }
}
