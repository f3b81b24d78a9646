//! The calls of NCCL and of the CUDA driver that we need, loaded at run time. Their types and
//! values are those of `nccl.h` and `cuda.h`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;
use oxteam_base::{Error, ErrorKind, Result, libraries};

use crate::{ElementType, Reduce};

pub(super) type Handle = *mut c_void;
/// `CUDA_ERROR_NOT_READY`.
pub(super) const NOT_READY: c_int = 600;
/// `ncclInProgress`.
pub(super) const IN_PROGRESS: c_int = 7;
const INVALID_USAGE: c_int = 5;
/// The first release with `ncclSend` and `ncclRecv`.
const OLDEST_VERSION: c_int = 2700;

/// `ncclUniqueId`, which the ranks of one communicator share.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; 128]);

macro_rules! functions {
    ($type:ident { $($field:ident = $name:literal ($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub(super) struct $type {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> functions!(@ $($result)?),)*
        }

        impl $type {
            fn new(library: Library, title: &str) -> Result<Self> {
                let lacks = |name: &str| device_error(format!("{title} is too old, as it lacks {name}; update it"));
                // SAFETY: each type is the one in the header, and the library is never unloaded.
                let this = unsafe { Self { $($field: *library.get($name.as_bytes()).map_err(|_| lacks($name))?),* } };
                std::mem::forget(library);
                Ok(this)
            }
        }
    };
    (@) => { c_int };
    (@ $result:ty) => { $result };
}

functions!(Driver {
    init = "cuInit" (c_uint);
    device_get = "cuDeviceGet" (*mut c_int, c_int);
    device_count = "cuDeviceGetCount" (*mut c_int);
    retain = "cuDevicePrimaryCtxRetain" (*mut Handle, c_int);
    release = "cuDevicePrimaryCtxRelease_v2" (c_int);
    push = "cuCtxPushCurrent_v2" (Handle);
    pop = "cuCtxPopCurrent_v2" (*mut Handle);
    allocate = "cuMemAlloc_v2" (*mut u64, usize);
    free = "cuMemFree_v2" (u64);
    upload = "cuMemcpyHtoDAsync_v2" (u64, *const u8, usize, Handle);
    download = "cuMemcpyDtoHAsync_v2" (*mut u8, u64, usize, Handle);
    stream_create = "cuStreamCreate" (*mut Handle, c_uint);
    stream_destroy = "cuStreamDestroy_v2" (Handle);
    stream_query = "cuStreamQuery" (Handle);
    stream_synchronize = "cuStreamSynchronize" (Handle);
});

functions!(Nccl {
    version = "ncclGetVersion" (*mut c_int);
    error_string = "ncclGetErrorString" (c_int) -> *const c_char;
    unique_id = "ncclGetUniqueId" (*mut UniqueId);
    init_rank = "ncclCommInitRank" (*mut Handle, c_int, UniqueId, c_int);
    init_all = "ncclCommInitAll" (*mut Handle, c_int, *const c_int);
    abort = "ncclCommAbort" (Handle);
    async_error = "ncclCommGetAsyncError" (Handle, *mut c_int);
    group_start = "ncclGroupStart" ();
    group_end = "ncclGroupEnd" ();
    all_reduce = "ncclAllReduce" (u64, u64, usize, c_int, c_int, Handle, Handle);
    reduce_scatter = "ncclReduceScatter" (u64, u64, usize, c_int, c_int, Handle, Handle);
    broadcast = "ncclBroadcast" (u64, u64, usize, c_int, c_int, Handle, Handle);
    all_gather = "ncclAllGather" (u64, u64, usize, c_int, Handle, Handle);
    send = "ncclSend" (u64, usize, c_int, c_int, Handle, Handle);
    receive = "ncclRecv" (u64, usize, c_int, c_int, Handle, Handle);
});

pub(super) fn device_error(message: String) -> Error {
    Error::new(ErrorKind::Device, message)
}

fn open(path: &std::path::Path) -> Option<Library> {
    // SAFETY: it is one of NVIDIA's libraries, whose initialisers have no preconditions.
    unsafe { Library::new(path) }.ok()
}

// Libraries stay loaded for the life of the process, so the outcome of a search does too.
pub(super) fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    let load = || {
        let missing = || {
            device_error(
                "NCCL needs a GPU, and no NVIDIA driver (libcuda.so.1) was found".to_owned(),
            )
        };
        let library = ["libcuda.so.1", "libcuda.so"]
            .iter()
            .find_map(|name| open(name.as_ref()))
            .ok_or_else(missing)?;
        let driver = Driver::new(library, "the NVIDIA driver")?;
        // SAFETY: cuInit may be repeated.
        check_cuda(unsafe { (driver.init)(0) }, "start CUDA").map(|()| driver)
    };
    DRIVER.get_or_init(load).as_ref().map_err(Error::clone)
}

/// With its version and its path.
pub(super) fn find_nccl() -> Result<&'static (Nccl, c_int, PathBuf)> {
    static NCCL: OnceLock<Result<(Nccl, c_int, PathBuf)>> = OnceLock::new();
    let load = || {
        let mut paths = [PathBuf::new()]
            .into_iter()
            .chain(libraries::nvidia_folders())
            .map(|folder| folder.join("libnccl.so.2"));
        let (library, path) = paths.find_map(|path| Some((open(&path)?, path))).ok_or_else(|| {
            device_error("NCCL (libnccl.so.2) was not found; run `pip install nvidia-nccl-cu13` (or -cu12), or put its folder in LD_LIBRARY_PATH".to_owned())
        })?;
        let (nccl, mut version) = (Nccl::new(library, "NCCL")?, 0);
        // SAFETY: it writes one int.
        nccl.check(unsafe { (nccl.version)(&mut version) }, "tell its version")?;
        if version < OLDEST_VERSION {
            return Err(device_error("NCCL is older than 2.7; update it".to_owned()));
        }
        Ok((nccl, version, path))
    };
    NCCL.get_or_init(load).as_ref().map_err(Error::clone)
}

pub(super) fn nccl() -> Result<&'static Nccl> {
    find_nccl().map(|(nccl, ..)| nccl)
}

pub(super) fn check_cuda(code: c_int, action: &str) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(device_error(format!(
            "cannot {action}: CUDA error {code}; `oxteam doctor` tests the GPUs"
        )))
    }
}

impl Nccl {
    pub fn check(&self, code: c_int, action: &str) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any code.
        let reason = unsafe { CStr::from_ptr((self.error_string)(code)) }.to_string_lossy();
        let advice = if code == INVALID_USAGE { "do two ranks share a GPU? " } else { "" };
        Err(device_error(format!(
            "NCCL cannot {action}: {reason}; {advice}NCCL_DEBUG=WARN says more"
        )))
    }
}

impl UniqueId {
    pub fn new() -> Result<Self> {
        let (nccl, mut id) = (nccl()?, Self([0; 128]));
        // SAFETY: it writes one id.
        nccl.check(unsafe { (nccl.unique_id)(&mut id) }, "make an id").map(|()| id)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        bytes.try_into().map(Self).map_err(|_| device_error("NCCL's id did not arrive".to_owned()))
    }
}

/// `ncclDataType_t`.
pub(super) fn data_type(of: ElementType) -> c_int {
    match of {
        ElementType::U8 => 1,
        ElementType::I32 => 2,
        ElementType::I64 => 4,
        ElementType::U64 => 5,
        ElementType::F32 => 7,
        ElementType::F64 => 8,
    }
}

/// `ncclRedOp_t`.
pub(super) fn reduction(how: Reduce) -> c_int {
    match how {
        Reduce::Sum => 0,
        Reduce::Product => 1,
        Reduce::Max => 2,
        Reduce::Min => 3,
    }
}
