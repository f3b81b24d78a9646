//! Finding the driver, NVRTC and cuBLAS.
//!
//! cudarc asks the system's loader for each by name, and panics on a missing library or symbol.
//! So each is first found here, loaded by its full path if the loader does not know it (after
//! which its name resolves to that copy), and checked for every symbol that we call.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::{cublas, driver, nvrtc};
use libloading::Library;
use oxteam_base::Result;
use oxteam_base::libraries::{matching, nvidia_folders};

use super::device_error;

/// The CUDA releases whose libraries we load, newest first.
const MAJORS: [u32; 2] = [13, 12];

struct Wanted {
    title: &'static str,
    stem: &'static str,
    /// What it loads by name, and so must be loaded from its folder first.
    companion: &'static str,
    /// Its wheel on PyPI for CUDA 13; that for CUDA 12 ends in `-cu12`.
    wheel: &'static str,
    symbols: &'static [&'static str],
    is_present: unsafe fn() -> bool,
    library: unsafe fn() -> &'static Library,
}

const DRIVER: Wanted = Wanted {
    title: "the NVIDIA driver",
    stem: "libcuda",
    companion: "",
    wheel: "",
    symbols: super::driver::SYMBOLS,
    is_present: driver::sys::is_culib_present,
    library: driver::sys::culib,
};

const NVRTC: Wanted = Wanted {
    title: "NVRTC",
    stem: "libnvrtc",
    companion: "libnvrtc-builtins",
    wheel: "nvidia-cuda-nvrtc",
    symbols: super::compile::SYMBOLS,
    is_present: nvrtc::sys::is_culib_present,
    library: nvrtc::sys::culib,
};

const CUBLAS: Wanted = Wanted {
    title: "cuBLAS",
    stem: "libcublas",
    companion: "libcublasLt",
    wheel: "nvidia-cublas",
    symbols: super::blas::SYMBOLS,
    is_present: cublas::sys::is_culib_present,
    library: cublas::sys::culib,
};

/// A library that is loaded and has all its symbols.
#[derive(Clone)]
pub(super) struct Found {
    /// The major and minor release of CUDA that it is, or for the driver supports.
    pub version: (u32, u32),
    /// `None` if the system's loader knew it.
    folder: Option<PathBuf>,
}

/// Makes every call into CUDA safe from cudarc's panics.
pub(super) fn load_all() -> Result<()> {
    driver().and_then(|_| compiler()).and_then(|_| blas()).map(drop)
}

pub(super) fn has_driver() -> bool {
    DRIVER.locate(&[1]).is_some()
}

// Libraries stay loaded for the life of the process, so the outcome of a search does too.
pub(super) fn driver() -> Result<Found> {
    static FOUND: OnceLock<Result<Found>> = OnceLock::new();
    let find = || {
        let missing = "no NVIDIA driver (libcuda.so.1) was found; install it, or in a container pass the GPUs in (docker run --gpus all). \
                       To train without a GPU, set trainer.device = \"cpu\"";
        let folder = DRIVER.locate(&[1]).ok_or_else(|| device_error(missing))?;
        DRIVER.check_symbols()?;
        let version = super::driver::version()?;
        if version.0 < MAJORS[1] {
            return Err(device_error(format!(
                "the NVIDIA driver supports only CUDA {}.{}; update it to one for CUDA 12 or later",
                version.0, version.1
            )));
        }
        Ok(Found { version, folder })
    };
    FOUND.get_or_init(find).clone()
}

pub(super) fn compiler() -> Result<Found> {
    static FOUND: OnceLock<Result<Found>> = OnceLock::new();
    FOUND.get_or_init(|| NVRTC.find_for_driver(super::compile::version)).clone()
}

fn blas() -> Result<Found> {
    static FOUND: OnceLock<Result<Found>> = OnceLock::new();
    FOUND.get_or_init(|| CUBLAS.find_for_driver(super::blas::version)).clone()
}

pub(super) fn report() -> Vec<(&'static str, Result<String>)> {
    let describe = |Found { version: (major, minor), folder }| {
        let place = folder.map_or("on the library path".to_owned(), |folder: PathBuf| {
            format!("in {}", folder.display())
        });
        format!("CUDA {major}.{minor}, {place}")
    };
    vec![
        ("driver", driver().map(describe)),
        ("NVRTC", compiler().map(describe)),
        ("cuBLAS", blas().map(describe)),
    ]
}

impl Wanted {
    /// A toolkit library of a release that the driver, if there is one, can run.
    fn find_for_driver(&self, version: fn() -> Result<(u32, u32)>) -> Result<Found> {
        let newest = driver().map_or(MAJORS[0], |driver| driver.version.0);
        let majors: Vec<u32> = MAJORS.into_iter().filter(|major| *major <= newest).collect();
        let wheel = if majors[0] == 12 {
            format!("{}-cu12", self.wheel)
        } else {
            format!("'{}==13.*'", self.wheel)
        };
        let advice = format!(
            "install the CUDA {} toolkit or run `pip install {wheel}`, or put its folder in LD_LIBRARY_PATH",
            majors[0]
        );
        let missing = || {
            device_error(format!(
                "{} ({}.so.{}) was not found; {advice}",
                self.title, self.stem, majors[0]
            ))
        };
        let folder = self.locate(&majors).ok_or_else(missing)?;
        self.check_symbols()?;
        let version = version()?;
        if !majors.contains(&version.0) {
            // cudarc prefers a name without a version, and then the newest one, wherever it is.
            return Err(device_error(format!(
                "the {}.so on the library path is of CUDA {}, and hides any other; oxteam needs CUDA 12 or 13, and the driver supports up to {newest}. \
                 Take it off that path (`ldconfig -p` and LD_LIBRARY_PATH show where it is), and {advice}",
                self.stem, version.0
            )));
        }
        Ok(Found { version, folder })
    }

    /// Loads it. Returns the folder, or `Some(None)` if the system's loader found it.
    fn locate(&self, majors: &[u32]) -> Option<Option<PathBuf>> {
        // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
        let is_present = || unsafe { (self.is_present)() };
        // A suitable release comes first, wherever it is, since once loaded it outranks older ones.
        let folders = nvidia_folders();
        for major in majors {
            if load(Path::new(&format!("{}.so.{major}", self.stem))) && is_present() {
                return Some(None);
            }
            if let Some(folder) =
                folders.iter().find(|folder| self.load_from(folder, *major) && is_present())
            {
                return Some(Some(folder.clone()));
            }
        }
        is_present().then_some(None)
    }

    fn load_from(&self, folder: &Path, major: u32) -> bool {
        let path = folder.join(format!("{}.so.{major}", self.stem));
        if !path.exists() {
            return false;
        }
        if !self.companion.is_empty() {
            // If it is not here, loading the library itself says whether that matters.
            matching(folder, &format!("{}.so.{major}*", self.companion))
                .first()
                .map(|companion| load(companion));
        }
        load(&path)
    }

    fn check_symbols(&self) -> Result<()> {
        // SAFETY: `locate` has found it, and the symbols are looked up but not called.
        let lacks =
            |name: &&&str| unsafe { (self.library)().get::<*const ()>(name.as_bytes()) }.is_err();
        match self.symbols.iter().find(lacks) {
            Some(name) => Err(device_error(format!(
                "{} is too old, as it lacks {name}; update it to CUDA 12 or later",
                self.title
            ))),
            None => Ok(()),
        }
    }
}

fn load(library: &Path) -> bool {
    // SAFETY: it is one of NVIDIA's, whose initialisers have no preconditions. It is never
    // unloaded, since cudarc keeps pointers into it.
    unsafe { Library::new(library) }.map(std::mem::forget).is_ok()
}
