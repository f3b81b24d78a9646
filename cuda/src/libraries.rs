//! Finding the driver, NVRTC and cuBLAS. They stay loaded, so each search is made only once.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::cublas::sys::libraryPropertyType_t::{MAJOR_VERSION, MINOR_VERSION};
use libloading::Library;
use oxteam_base::{Error, Result};

use crate::api::{Cublas, Driver, Functions, Nvrtc, device_error};
use crate::folders::{matching, nvidia_folders};

/// The CUDA releases whose libraries we load.
const OLDEST: u32 = 12;
const NEWEST: u32 = 13;
/// The oldest cards that the kernels run on, and the oldest that CUDA 13 supports.
const OLDEST_CAPABILITY: u32 = 70;
const OLDEST_FOR_NEWEST: u32 = 75;

/// A library that is loaded and has all its functions.
pub(crate) struct Loaded<T> {
    pub api: T,
    /// Its major and minor release of CUDA. For the driver, the newest release that it supports.
    pub version: (u32, u32),
    /// Empty if the system's loader found it.
    pub folder: PathBuf,
}

/// The outcome of the search for one release of a library; `None` if it is nowhere.
type Search<T> = OnceLock<Option<Result<Loaded<T>>>>;

/// How to find one of NVIDIA's libraries.
struct Spec<T> {
    title: &'static str,
    stem: &'static str,
    /// A library that it loads by name, which must therefore be loaded from the same folder first.
    dependency: Option<&'static str>,
    /// Its wheel on PyPI for CUDA 13; that for CUDA 12 ends in `-cu12`.
    wheel: &'static str,
    version: fn(&T) -> [i32; 2],
}

const DRIVER: Spec<Driver> = Spec {
    title: "the NVIDIA driver",
    stem: "libcuda",
    dependency: None,
    wheel: "",
    version: |api| {
        let mut version = 0;
        // SAFETY: it writes one int, and needs no cuInit.
        unsafe { (api.cuDriverGetVersion)(&mut version) };
        [version / 1000, version % 1000 / 10]
    },
};

const NVRTC: Spec<Nvrtc> = Spec {
    title: "NVRTC",
    stem: "libnvrtc",
    dependency: Some("libnvrtc-builtins"),
    wheel: "nvidia-cuda-nvrtc",
    version: |api| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two ints.
        unsafe { (api.nvrtcVersion)(&mut major, &mut minor) };
        [major, minor]
    },
};

const CUBLAS: Spec<Cublas> = Spec {
    title: "cuBLAS",
    stem: "libcublas",
    dependency: Some("libcublasLt"),
    wheel: "nvidia-cublas",
    version: |api| {
        [MAJOR_VERSION, MINOR_VERSION].map(|property| {
            let mut value = 0;
            // SAFETY: it writes one int, and needs no handle.
            unsafe { (api.cublasGetProperty)(property, &mut value) };
            value
        })
    },
};

fn find_driver() -> Option<Result<&'static Loaded<Driver>>> {
    static SEARCH: Search<Driver> = OnceLock::new();
    DRIVER.find(1, &SEARCH)
}

pub(crate) fn has_driver() -> bool {
    find_driver().is_some()
}

pub(crate) fn driver() -> Result<&'static Loaded<Driver>> {
    let missing = "no NVIDIA driver (libcuda.so.1) was found; install it, or in a container pass the GPUs in (docker run --gpus all). \
                   To train without a GPU, set trainer.device = \"cpu\"";
    let driver = find_driver().ok_or_else(|| device_error(missing))??;
    match driver.version {
        (major @ ..OLDEST, minor) => Err(device_error(format!(
            "the NVIDIA driver supports only CUDA {major}.{minor}; update it to one for CUDA 12 or later"
        ))),
        _ => Ok(driver),
    }
}

/// NVRTC, in a release that suits the driver and a card of this compute capability.
pub(crate) fn nvrtc(capability: u32) -> Result<&'static Loaded<Nvrtc>> {
    static SEARCHES: [Search<Nvrtc>; 2] = [const { OnceLock::new() }; 2];
    NVRTC.find_for_card(capability, &SEARCHES)
}

/// cuBLAS, chosen in the same way.
pub(crate) fn cublas(capability: u32) -> Result<&'static Loaded<Cublas>> {
    static SEARCHES: [Search<Cublas>; 2] = [const { OnceLock::new() }; 2];
    CUBLAS.find_for_card(capability, &SEARCHES)
}

impl<T: Functions> Spec<T> {
    /// `searches` has one for each release, from the oldest.
    fn find_for_card(
        &self,
        capability: u32,
        searches: &'static [Search<T>; 2],
    ) -> Result<&'static Loaded<T>> {
        if capability < OLDEST_CAPABILITY {
            return Err(device_error(format!(
                "this GPU is sm_{capability}, and oxteam needs sm_70 (Volta) or later; leave it out of trainer.device"
            )));
        }
        // A driver for CUDA 13 still runs the cards that CUDA 13's libraries have dropped.
        let is_dropped = capability < OLDEST_FOR_NEWEST;
        let best = driver().map_or(NEWEST, |driver| driver.version.0.min(NEWEST));
        let best = if is_dropped { OLDEST } else { best };
        let find = |major: u32| self.find(major, &searches[(major - OLDEST) as usize]);
        (OLDEST..=best).rev().find_map(find).unwrap_or_else(|| {
            let Self { title, stem, wheel, .. } = self;
            let wheel = if best == 12 { format!("{wheel}-cu12") } else { format!("'{wheel}==13.*'") };
            let why = if is_dropped { format!(", and CUDA 13 has dropped sm_{capability}") } else { String::new() };
            Err(device_error(format!(
                "{title} ({stem}.so.{best}) was not found{why}; install the CUDA {best} toolkit or run `pip install {wheel}`, or put its folder in LD_LIBRARY_PATH"
            )))
        })
    }

    fn find(&self, major: u32, search: &'static Search<T>) -> Option<Result<&'static Loaded<T>>> {
        let found = search.get_or_init(|| {
            // The empty folder leaves the search to the system's loader.
            let mut folders = [PathBuf::new()].into_iter().chain(nvidia_folders());
            let (library, folder) =
                folders.find_map(|folder| Some((self.load_from(&folder, major)?, folder)))?;
            Some(self.bind(library, folder))
        });
        Some(found.as_ref()?.as_ref().map_err(Error::clone))
    }

    fn load_from(&self, folder: &Path, major: u32) -> Option<&'static Library> {
        let path = folder.join(format!("{}.so.{major}", self.stem));
        if let (Some(stem), true) = (self.dependency, folder.is_absolute() && path.exists()) {
            // If it is not here, loading the library itself says whether that matters.
            matching(folder, &format!("{stem}.so.{major}*")).first().map(|path| load(path));
        }
        load(&path)
    }

    fn bind(&self, library: &Library, folder: PathBuf) -> Result<Loaded<T>> {
        let api = T::find(library).map_err(|name| {
            let problem = format!("{} is too old, as it lacks {name}", self.title);
            device_error(format!("{problem}; update it to CUDA 12 or later"))
        })?;
        let [major, minor] = (self.version)(&api);
        Ok(Loaded { api, version: (major as u32, minor as u32), folder })
    }
}

fn load(path: &Path) -> Option<&'static Library> {
    // SAFETY: it is one of NVIDIA's, whose initialisers have no preconditions. It is never unloaded.
    Some(Box::leak(Box::new(unsafe { Library::new(path) }.ok()?)))
}
