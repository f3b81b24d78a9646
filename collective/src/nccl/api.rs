//! The NCCL calls that we need, loaded at run time. Their types and values are those of `nccl.h`.
//!
//! cudarc's binding is of no use here, since it never looks for `libnccl.so.2`, which is the only
//! name that NVIDIA's wheel has, and it returns enums that a newer NCCL's codes do not fit.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;
use oxteam_base::{Error, Result};
use oxteam_cuda::{RawStream, nvidia_folders};

use crate::array::{ElementType, Reduce};
use crate::bytes::Bytes;
use crate::error::device_error;

/// `ncclComm_t`.
pub(super) type Comm = *mut c_void;
/// `ncclInProgress`.
pub(super) const IN_PROGRESS: c_int = 7;
const INVALID_USAGE: c_int = 5;
/// The first release with non-blocking communicators, which is older than CUDA 12.
const OLDEST_VERSION: c_int = 21400;
pub(crate) const SHARED_GPU: &str = "do two ranks share a GPU?";

/// `ncclConfig_t` as that release has it. Later ones give their new fields the defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: u32,
    version: c_int,
    blocking: c_int,
    /// Padding, where later releases have a field that is then undefined.
    next: c_int,
}

impl Config {
    /// For a communicator whose calls return at once.
    pub fn new() -> Self {
        let (size, version) = (size_of::<Self>(), OLDEST_VERSION);
        Self { size, magic: 0xCAFE_BEEF, version, blocking: 0, next: c_int::MIN }
    }
}

/// `ncclUniqueId`, which the ranks of one communicator share.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId([u8; 128]);

macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Nccl {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> functions!(@ $($result)?),)*
        }

        impl Nccl {
            fn new(library: Library) -> Result<Self> {
                let lacks = |name| device_error(format!("NCCL is too old, as it lacks {name}; update it"));
                // SAFETY: each type is the one in the header, and the library is never unloaded.
                let nccl = unsafe { Self { $($field: *library.get($name.as_bytes()).map_err(|_| lacks($name))?),* } };
                std::mem::forget(library);
                Ok(nccl)
            }
        }
    };
    (@) => { c_int };
    (@ $result:ty) => { $result };
}

functions! {
    version = "ncclGetVersion" (*mut c_int);
    error_string = "ncclGetErrorString" (c_int) -> *const c_char;
    unique_id = "ncclGetUniqueId" (*mut UniqueId);
    init_rank = "ncclCommInitRankConfig" (*mut Comm, c_int, UniqueId, c_int, *mut Config);
    finalize = "ncclCommFinalize" (Comm);
    destroy = "ncclCommDestroy" (Comm);
    abort = "ncclCommAbort" (Comm);
    async_error = "ncclCommGetAsyncError" (Comm, *mut c_int);
    count = "ncclCommCount" (Comm, *mut c_int);
    group_start = "ncclGroupStart" ();
    group_end = "ncclGroupEnd" ();
    all_reduce = "ncclAllReduce" (u64, u64, usize, c_int, c_int, Comm, RawStream);
    reduce_scatter = "ncclReduceScatter" (u64, u64, usize, c_int, c_int, Comm, RawStream);
    broadcast = "ncclBroadcast" (u64, u64, usize, c_int, c_int, Comm, RawStream);
    all_gather = "ncclAllGather" (u64, u64, usize, c_int, Comm, RawStream);
    send = "ncclSend" (u64, usize, c_int, c_int, Comm, RawStream);
    receive = "ncclRecv" (u64, usize, c_int, c_int, Comm, RawStream);
}

/// NCCL, with its version and its path. It stays loaded, so the search is made only once.
fn find() -> Result<&'static (Nccl, c_int, PathBuf)> {
    static NCCL: OnceLock<Result<(Nccl, c_int, PathBuf)>> = OnceLock::new();
    let load = || {
        // The empty folder leaves the search to the system's loader.
        let mut folders = [PathBuf::new()].into_iter().chain(nvidia_folders());
        let found = folders.find_map(|folder| {
            let path = folder.join("libnccl.so.2");
            // SAFETY: it is one of NVIDIA's libraries, whose initialisers have no preconditions.
            Some((unsafe { Library::new(&path) }.ok()?, path))
        });
        let missing = "NCCL (libnccl.so.2) was not found; run `pip install nvidia-nccl-cu13` (or -cu12), or put its folder in LD_LIBRARY_PATH";
        let (library, path) = found.ok_or_else(|| device_error(missing))?;
        let (nccl, mut version) = (Nccl::new(library)?, 0);
        // SAFETY: it writes one int.
        nccl.check(unsafe { (nccl.version)(&mut version) }, "tell its version")?;
        if version < OLDEST_VERSION {
            return Err(device_error("NCCL is older than 2.14; update it"));
        }
        Ok((nccl, version, path))
    };
    NCCL.get_or_init(load).as_ref().map_err(Error::clone)
}

pub(super) fn nccl() -> Result<&'static Nccl> {
    find().map(|(nccl, ..)| nccl)
}

/// The version and path of the NCCL that this process would use.
pub fn probe_nccl() -> Result<String> {
    let (_, code, path) = find()?;
    Ok(format!("{}.{}.{}, {}", code / 10_000, code / 100 % 100, code % 100, path.display()))
}

impl Nccl {
    /// A call that is still in progress has not failed.
    pub fn check(&self, code: c_int, action: &str) -> Result<()> {
        if code == 0 || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any code.
        let reason = unsafe { CStr::from_ptr((self.error_string)(code)) }.to_string_lossy();
        let advice = if code == INVALID_USAGE { format!("{SHARED_GPU} ") } else { String::new() };
        Err(device_error(format!(
            "NCCL cannot {action}: {reason}; {advice}NCCL_DEBUG=WARN says more"
        )))
    }

    /// Starts the calls of `queue` together, as is needed when one thread both sends and receives.
    pub fn grouped(&self, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes no arguments, and the end below balances it.
        self.check(unsafe { (self.group_start)() }, "start a group of calls")?;
        let queued = queue();
        // SAFETY: as above.
        queued.and(self.check(unsafe { (self.group_end)() }, "start a group of calls"))
    }
}

impl From<UniqueId> for Bytes {
    fn from(id: UniqueId) -> Self {
        id.0.to_vec().into()
    }
}

impl UniqueId {
    pub fn new() -> Result<Self> {
        let (nccl, mut id) = (nccl()?, Self([0; 128]));
        // SAFETY: it writes one id.
        nccl.check(unsafe { (nccl.unique_id)(&mut id) }, "make an id").map(|()| id)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        bytes.try_into().map(Self).map_err(|_| device_error("NCCL's id did not arrive"))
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
