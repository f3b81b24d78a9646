//! The few MPI calls that we need, loaded at run time.
//!
//! Open MPI's handles are addresses of its symbols, and those of MPICH and its relatives are
//! 32-bit constants. The values here are those of each one's `mpi.h`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use oxteam_base::Result;

use super::search::candidates;
use crate::error::collective_error;
use crate::launcher::Libraries;

/// The environment variable that names the library to load, in place of a search.
pub(super) const LIBRARY_VARIABLE: &str = "OXTEAM_MPI_LIBRARY";
const THREAD_SERIALIZED: c_int = 2;
/// More than `MPI_MAX_LIBRARY_VERSION_STRING` and `MPI_MAX_ERROR_STRING` in either ABI.
const TEXT_ROOM: usize = 16 << 10;

/// An `MPI_Request`. It has room for the handle of either ABI.
pub(super) type Request = usize;

/// A loaded MPI library. No two threads may be in it at once.
pub(super) trait Api: Send {
    fn version(&self) -> String;
    /// Returns this process's rank and the number of ranks.
    fn init(&mut self) -> Result<(usize, usize)>;
    /// # Safety
    /// The bytes must stay valid and unchanged until the request has ended.
    unsafe fn start_send(&mut self, bytes: *const [u8], to: usize, tag: c_int) -> Result<Request>;
    /// # Safety
    /// The bytes must stay valid and untouched until the request has ended.
    unsafe fn start_receive(
        &mut self,
        bytes: *mut [u8],
        from: Option<usize>,
        tag: c_int,
    ) -> Result<Request>;
    /// Whether the request has ended. A request that has ended may be tested again.
    fn test(&mut self, request: &mut Request) -> Result<bool>;
    fn cancel(&mut self, request: &mut Request) -> Result<()>;
    fn finalize(&mut self);
    fn abort(&mut self, code: c_int);
}

/// Loads the first of these libraries that is found, and returns it with its path.
pub(super) fn load(names: Libraries) -> Result<(Box<dyn Api>, PathBuf)> {
    let given = std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from);
    let candidates = given.clone().map_or_else(|| candidates(names), |given| vec![given]);
    // SAFETY: an MPI library's initialisers have no preconditions. Its plug-ins need its symbols.
    let open = |path: &Path| unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.ok();
    let Some((library, path)) = candidates.into_iter().find_map(|path| Some((open(&path)?, path)))
    else {
        let wanted = given.map_or(names.concat().join(" or "), |given| given.display().to_string());
        return Err(collective_error(format!(
            "cannot load MPI ({wanted}); install Open MPI or MPICH, and put its library's folder in LD_LIBRARY_PATH or its path in {LIBRARY_VARIABLE}"
        )));
    };
    // It is never unloaded, since MPI's threads and exit handlers run until the process ends.
    let library: &Library = Box::leak(Box::new(library));
    let address = |name: &str| {
        symbol::<*mut c_void>(library, name).map(|address| address.expose_provenance())
    };
    let is_native = !has_standard_abi(library);
    let api: Box<dyn Api> = match address("ompi_mpi_comm_world") {
        Ok(world) if is_native => {
            let (byte, errors_return) =
                (address("ompi_mpi_byte")?, address("ompi_mpi_errors_return")?);
            let constants =
                Constants { world, byte, errors_return, any_source: -1, status_ignore: 0 };
            Box::new(Loaded::new(library, constants)?)
        }
        // MPICH's mpi.h defines MPI_DUP_FN as this symbol, so every library with its ABI has it.
        _ if is_native && address("MPIR_Dup_fn").is_ok() => {
            let constants = Constants::<c_int> {
                world: 0x4400_0000,
                byte: 0x4c00_010d,
                errors_return: 0x5400_0001,
                any_source: -2,
                status_ignore: 1,
            };
            Box::new(Loaded::new(library, constants)?)
        }
        _ => {
            return Err(collective_error(format!(
                "{} has the ABI of neither Open MPI nor MPICH; name a library that has in {LIBRARY_VARIABLE}",
                path.display()
            )));
        }
    };
    Ok((api, path))
}

/// MPI 5's standard ABI has handles of a third kind, whichever implementation is behind it.
fn has_standard_abi(library: &Library) -> bool {
    type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let [mut major, mut minor] = [-1; 2];
    if let Ok(get_version) = symbol::<GetVersion>(library, "MPI_Abi_get_version") {
        // SAFETY: it writes two ints, and may be called before MPI_Init.
        unsafe { get_version(&mut major, &mut minor) };
    }
    major >= 1
}

fn symbol<T: Copy>(library: &Library, name: &str) -> Result<T> {
    // SAFETY: each caller asks for the symbol's type in mpi.h, and the library stays loaded.
    let found = unsafe { library.get::<T>(name.as_bytes()) };
    let problem = || format!("the MPI library lacks {name}; install Open MPI or MPICH");
    found.map(|symbol| *symbol).map_err(|_| collective_error(problem()))
}

fn count(bytes: usize) -> Result<c_int> {
    bytes.try_into().map_err(|_| collective_error("a chunk is too long for MPI"))
}

#[derive(Clone, Copy)]
struct Constants<H> {
    world: H,
    byte: H,
    errors_return: H,
    any_source: c_int,
    status_ignore: usize,
}

macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        /// A library's functions. `H` is the type of its handles.
        struct Loaded<H> {
            constants: Constants<H>,
            $($field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl<H: Copy> Loaded<H> {
            fn new(library: &Library, constants: Constants<H>) -> Result<Self> {
                Ok(Self { constants, $($field: symbol(library, $name)?),* })
            }
        }
    };
}

functions! {
    library_version = "MPI_Get_library_version" (*mut c_char, *mut c_int);
    error_string = "MPI_Error_string" (c_int, *mut c_char, *mut c_int);
    initialized = "MPI_Initialized" (*mut c_int);
    init_thread = "MPI_Init_thread" (*mut c_int, *mut c_void, c_int, *mut c_int);
    set_errhandler = "MPI_Comm_set_errhandler" (H, H);
    comm_rank = "MPI_Comm_rank" (H, *mut c_int);
    comm_size = "MPI_Comm_size" (H, *mut c_int);
    isend = "MPI_Isend" (*const u8, c_int, H, c_int, c_int, H, *mut Request);
    irecv = "MPI_Irecv" (*mut u8, c_int, H, c_int, c_int, H, *mut Request);
    test = "MPI_Test" (*mut Request, *mut c_int, usize);
    cancel = "MPI_Cancel" (*mut Request);
    finalize = "MPI_Finalize" ();
    abort = "MPI_Abort" (H, c_int);
}

impl<H: Copy> Loaded<H> {
    /// The first line of the text that `write` puts in a buffer, with single spaces.
    fn text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
        let mut text = vec![0u8; TEXT_ROOM];
        write(text.as_mut_ptr().cast(), &mut 0);
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        text.lines().next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    fn check(&self, code: c_int, action: &str) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the buffer has room for any error's text.
        let reason = Self::text(|text, length| unsafe { (self.error_string)(code, text, length) });
        Err(collective_error(format!("MPI cannot {action}: {reason}")))
    }
}

impl<H: Copy + Send> Api for Loaded<H> {
    fn version(&self) -> String {
        // SAFETY: it may be called before MPI_Init, and the buffer has room for any version.
        let text = Self::text(|text, length| unsafe { (self.library_version)(text, length) });
        text.split(',').next().unwrap_or_default().to_owned()
    }

    fn init(&mut self) -> Result<(usize, usize)> {
        let Constants { world, errors_return, .. } = self.constants;
        let [mut started, mut level, mut rank, mut size] = [0; 4];
        let check = |code| self.check(code, "start");
        // SAFETY: each call writes one int, and MPI is started once, before the calls that need it.
        unsafe {
            check((self.initialized)(&mut started))?;
            if started != 0 {
                let problem = "this process has started MPI itself, and oxteam cannot share it";
                return Err(collective_error(problem));
            }
            check((self.init_thread)(null_mut(), null_mut(), THREAD_SERIALIZED, &mut level))?;
            check((self.set_errhandler)(world, errors_return))?;
            check((self.comm_rank)(world, &mut rank))?;
            check((self.comm_size)(world, &mut size))?;
        }
        if level < THREAD_SERIALIZED {
            return Err(collective_error(
                "this MPI was built without threads, and oxteam needs MPI_THREAD_SERIALIZED",
            ));
        }
        Ok((rank as usize, size as usize))
    }

    unsafe fn start_send(&mut self, bytes: *const [u8], to: usize, tag: c_int) -> Result<Request> {
        let (Constants { world, byte, .. }, mut request) = (self.constants, 0);
        let length = count(bytes.len())?;
        // SAFETY: the caller vouches for the bytes, and the request has room for a handle.
        let code = unsafe {
            (self.isend)(bytes.cast(), length, byte, to as c_int, tag, world, &mut request)
        };
        self.check(code, "send").map(|()| request)
    }

    unsafe fn start_receive(
        &mut self,
        bytes: *mut [u8],
        from: Option<usize>,
        tag: c_int,
    ) -> Result<Request> {
        let (Constants { world, byte, any_source, .. }, mut request) = (self.constants, 0);
        let length = count(bytes.len())?;
        let from = from.map_or(any_source, |from| from as c_int);
        // SAFETY: as in `start_send`.
        let code =
            unsafe { (self.irecv)(bytes.cast(), length, byte, from, tag, world, &mut request) };
        self.check(code, "receive").map(|()| request)
    }

    fn test(&mut self, request: &mut Request) -> Result<bool> {
        let mut ended = 0;
        // SAFETY: the handle is MPI's, which makes it the null request once it has ended.
        let code = unsafe { (self.test)(request, &mut ended, self.constants.status_ignore) };
        self.check(code, "reach another rank").map(|()| ended != 0)
    }

    fn cancel(&mut self, request: &mut Request) -> Result<()> {
        // SAFETY: the handle is MPI's.
        self.check(unsafe { (self.cancel)(request) }, "stop receiving")
    }

    fn finalize(&mut self) {
        // SAFETY: it takes no arguments, and is the last call.
        unsafe { (self.finalize)() };
    }

    fn abort(&mut self, code: c_int) {
        // SAFETY: the handle is MPI's.
        unsafe { (self.abort)(self.constants.world, code) };
    }
}
