//! The functions that we call in each library.
//!
//! Types and constants are cudarc's, and the compiler checks each argument list against its
//! declaration there. Its functions are not called: they open a library by a search of their own,
//! and return enums, for which a code from a newer release would be undefined behaviour.

#![expect(non_snake_case, reason = "the fields are named as the functions are in C")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::cublas::sys as blas;
use cudarc::cublaslt::sys as lt;
use cudarc::driver::sys::{self as cu, *};
use cudarc::nvrtc::sys::{self as rtc, nvrtcProgram};
use libloading::Library;
use oxteam_base::{Error, ErrorKind};

/// What a function returns: 0 for success, or any other number.
pub(crate) type Code = c_int;

/// An error of the kind `Device`.
pub fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message)
}

/// A library's functions.
pub(crate) trait Functions: Sized {
    /// Fails with the name of a function that the library lacks. The library must stay loaded.
    fn find(library: &Library) -> Result<Self, &'static str>;
}

macro_rules! functions {
    (
        $table:ident { $($sys:ident::$name:ident($($argument:ty),*);)* }
        unchecked { $($other:ident: $type:ty;)* }
    ) => {
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Code,)*
            $(pub $other: $type,)*
        }

        impl Functions for $table {
            fn find(library: &Library) -> Result<Self, &'static str> {
                $(let _: unsafe fn($($argument),*) -> _ = $sys::$name;)*
                // SAFETY: each type is that of the function in NVIDIA's header.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).or(Err(stringify!($name)))?,)*
                        $($other: *library.get(stringify!($other)).or(Err(stringify!($other)))?,)*
                    })
                }
            }
        }
    };
}

functions! {
    Driver {
        cu::cuCtxEnablePeerAccess(CUcontext, c_uint);
        cu::cuCtxPopCurrent_v2(*mut CUcontext);
        cu::cuCtxPushCurrent_v2(CUcontext);
        cu::cuDeviceGet(*mut CUdevice, c_int);
        cu::cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cu::cuDeviceGetCount(*mut c_int);
        cu::cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cu::cuDevicePrimaryCtxRelease_v2(CUdevice);
        cu::cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cu::cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cu::cuDriverGetVersion(*mut c_int);
        cu::cuEventCreate(*mut CUevent, c_uint);
        cu::cuEventDestroy_v2(CUevent);
        cu::cuEventElapsedTime(*mut f32, CUevent, CUevent);
        cu::cuEventQuery(CUevent);
        cu::cuEventRecord(CUevent, CUstream);
        cu::cuEventSynchronize(CUevent);
        cu::cuGraphDestroy(CUgraph);
        cu::cuGraphExecDestroy(CUgraphExec);
        cu::cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        cu::cuGraphLaunch(CUgraphExec, CUstream);
        cu::cuInit(c_uint);
        cu::cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
            *mut *mut c_void, *mut *mut c_void
        );
        cu::cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cu::cuMemFreeHost(*mut c_void);
        cu::cuMemFree_v2(CUdeviceptr);
        cu::cuMemGetInfo_v2(*mut usize, *mut usize);
        cu::cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cu::cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cu::cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        cu::cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        cu::cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
        cu::cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
        cu::cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cu::cuModuleLoadData(*mut CUmodule, *const c_void);
        cu::cuModuleUnload(CUmodule);
        cu::cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
        cu::cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
        cu::cuStreamDestroy_v2(CUstream);
        cu::cuStreamEndCapture(CUstream, *mut CUgraph);
        cu::cuStreamQuery(CUstream);
        cu::cuStreamSynchronize(CUstream);
        cu::cuStreamWaitEvent(CUstream, CUevent, c_uint);
    }
    unchecked {
        cuGetErrorName: unsafe extern "C" fn(Code, *mut *const c_char) -> Code;
    }
}

functions! {
    Nvrtc {
        rtc::nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
        rtc::nvrtcCreateProgram(
            *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
            *const *const c_char
        );
        rtc::nvrtcDestroyProgram(*mut nvrtcProgram);
        rtc::nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
        rtc::nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
        rtc::nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
        rtc::nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
        rtc::nvrtcVersion(*mut c_int, *mut c_int);
    }
    unchecked {
        nvrtcGetErrorString: unsafe extern "C" fn(Code) -> *const c_char;
    }
}

// cuBLASLt's functions are looked up through cuBLAS, so they are of the copy that it has loaded.
functions! {
    Cublas {
        blas::cublasCreate_v2(*mut blas::cublasHandle_t);
        blas::cublasDestroy_v2(blas::cublasHandle_t);
        blas::cublasGetProperty(blas::libraryPropertyType, *mut c_int);
        blas::cublasSetMathMode(blas::cublasHandle_t, blas::cublasMath_t);
        blas::cublasSetStream_v2(blas::cublasHandle_t, blas::cudaStream_t);
        blas::cublasSetWorkspace_v2(blas::cublasHandle_t, *mut c_void, usize);
        blas::cublasSgemm_v2(
            blas::cublasHandle_t, blas::cublasOperation_t, blas::cublasOperation_t, c_int, c_int,
            c_int, *const f32, *const f32, c_int, *const f32, c_int, *const f32, *mut f32, c_int
        );
        lt::cublasLtMatmul(
            lt::cublasLtHandle_t, lt::cublasLtMatmulDesc_t, *const c_void, *const c_void,
            lt::cublasLtMatrixLayout_t, *const c_void, lt::cublasLtMatrixLayout_t, *const c_void,
            *const c_void, lt::cublasLtMatrixLayout_t, *mut c_void, lt::cublasLtMatrixLayout_t,
            *const lt::cublasLtMatmulAlgo_t, *mut c_void, usize, lt::cudaStream_t
        );
        lt::cublasLtMatmulAlgoGetHeuristic(
            lt::cublasLtHandle_t, lt::cublasLtMatmulDesc_t, lt::cublasLtMatrixLayout_t,
            lt::cublasLtMatrixLayout_t, lt::cublasLtMatrixLayout_t, lt::cublasLtMatrixLayout_t,
            lt::cublasLtMatmulPreference_t, c_int, *mut lt::cublasLtMatmulHeuristicResult_t,
            *mut c_int
        );
        lt::cublasLtMatmulDescCreate(
            *mut lt::cublasLtMatmulDesc_t, lt::cublasComputeType_t, lt::cudaDataType_t
        );
        lt::cublasLtMatmulDescDestroy(lt::cublasLtMatmulDesc_t);
        lt::cublasLtMatmulDescSetAttribute(
            lt::cublasLtMatmulDesc_t, lt::cublasLtMatmulDescAttributes_t, *const c_void, usize
        );
        lt::cublasLtMatmulPreferenceCreate(*mut lt::cublasLtMatmulPreference_t);
        lt::cublasLtMatmulPreferenceDestroy(lt::cublasLtMatmulPreference_t);
        lt::cublasLtMatmulPreferenceSetAttribute(
            lt::cublasLtMatmulPreference_t, lt::cublasLtMatmulPreferenceAttributes_t,
            *const c_void, usize
        );
        lt::cublasLtMatrixLayoutCreate(*mut lt::cublasLtMatrixLayout_t, lt::cudaDataType, u64, u64, i64);
        lt::cublasLtMatrixLayoutDestroy(lt::cublasLtMatrixLayout_t);
    }
    unchecked {
        cublasGetStatusName: unsafe extern "C" fn(Code) -> *const c_char;
    }
}

/// A code as a library names it.
///
/// # Safety
/// `name` must be null or a C string.
pub(crate) unsafe fn code_name(code: Code, name: *const c_char) -> String {
    if name.is_null() {
        return format!("code {code}");
    }
    // SAFETY: the caller's promise.
    format!("{} ({code})", unsafe { CStr::from_ptr(name) }.to_string_lossy())
}
