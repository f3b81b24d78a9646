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

/// How to find and check one of NVIDIA's libraries.
struct LibrarySpec {
    title: &'static str,
    stem: &'static str,
    /// A library that it loads by name, which must therefore be loaded from the same folder first.
    dependency: &'static str,
    /// Its wheel on PyPI for CUDA 13; that for CUDA 12 ends in `-cu12`.
    wheel: &'static str,
    symbols: &'static [&'static str],
    is_present: unsafe fn() -> bool,
    library: unsafe fn() -> &'static Library,
}

const DRIVER: LibrarySpec = LibrarySpec {
    title: "the NVIDIA driver",
    stem: "libcuda",
    dependency: "",
    wheel: "",
    symbols: super::driver::SYMBOLS,
    is_present: driver::sys::is_culib_present,
    library: driver::sys::culib,
};

const NVRTC: LibrarySpec = LibrarySpec {
    title: "NVRTC",
    stem: "libnvrtc",
    dependency: "libnvrtc-builtins",
    wheel: "nvidia-cuda-nvrtc",
    symbols: super::compile::SYMBOLS,
    is_present: nvrtc::sys::is_culib_present,
    library: nvrtc::sys::culib,
};

const CUBLAS: LibrarySpec = LibrarySpec {
    title: "cuBLAS",
    stem: "libcublas",
    dependency: "libcublasLt",
    wheel: "nvidia-cublas",
    symbols: super::blas::SYMBOLS,
    is_present: cublas::sys::is_culib_present,
    library: cublas::sys::culib,
};

/// A library that is loaded and has all its symbols.
#[derive(Clone)]
pub(super) struct Found {
    /// Its major and minor release of CUDA. For the driver, the newest release that it supports.
    pub version: (u32, u32),
    /// `None` if the system's loader found it.
    folder: Option<PathBuf>,
}

/// Loads and checks all three libraries, after which no call of ours makes cudarc panic.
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

impl LibrarySpec {
    /// Finds NVRTC or cuBLAS, in a release that the driver supports if there is a driver.
    fn find_for_driver(&self, version: fn() -> Result<(u32, u32)>) -> Result<Found> {
        let newest = driver().map_or(MAJORS[0], |driver| driver.version.0);
        let majors: Vec<u32> = MAJORS.into_iter().filter(|major| *major <= newest).collect();
        let (Self { title, stem, wheel, .. }, best) = (self, majors[0]);
        let wheel = if best == 12 { format!("{wheel}-cu12") } else { format!("'{wheel}==13.*'") };
        let advice = format!(
            "install the CUDA {best} toolkit or run `pip install {wheel}`, or put its folder in LD_LIBRARY_PATH"
        );
        let missing =
            || device_error(format!("{title} ({stem}.so.{best}) was not found; {advice}"));
        let folder = self.locate(&majors).ok_or_else(missing)?;
        self.check_symbols()?;
        let version = version()?;
        if !majors.contains(&version.0) {
            // cudarc prefers a name without a version, and then the newest one, wherever it is.
            return Err(device_error(format!(
                "the {stem}.so on the library path is of CUDA {}, and hides any other; oxteam needs CUDA 12 or 13, and the driver supports up to {newest}. \
                 Take it off that path (`ldconfig -p` and LD_LIBRARY_PATH show where it is), and {advice}",
                version.0
            )));
        }
        Ok(Found { version, folder })
    }

    /// Loads the first of these major releases that is found, or else any that cudarc finds.
    /// Returns its folder, or `Some(None)` if the system's loader found it.
    fn locate(&self, majors: &[u32]) -> Option<Option<PathBuf>> {
        // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
        let is_present = || unsafe { (self.is_present)() };
        // Once a release is loaded, cudarc prefers it to older ones on the library path.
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
        if !self.dependency.is_empty() {
            // If it is not here, loading the library itself says whether that matters.
            let pattern = format!("{}.so.{major}*", self.dependency);
            if let Some(dependency) = matching(folder, &pattern).first() {
                load(dependency);
            }
        }
        load(&path)
    }

    fn check_symbols(&self) -> Result<()> {
        for name in self.symbols {
            // SAFETY: `locate` has found the library, and the symbol is looked up but not called.
            if unsafe { (self.library)().get::<*const ()>(name.as_bytes()) }.is_err() {
                let problem = format!("{} is too old, as it lacks {name}", self.title);
                return Err(device_error(format!("{problem}; update it to CUDA 12 or later")));
            }
        }
        Ok(())
    }
}

fn load(library: &Path) -> bool {
    // SAFETY: it is one of NVIDIA's, whose initialisers have no preconditions. It is never
    // unloaded, since cudarc keeps pointers into it.
    unsafe { Library::new(library) }.map(std::mem::forget).is_ok()
}
