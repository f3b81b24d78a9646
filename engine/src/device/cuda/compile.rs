//! The kernels' sources, compiled by NVRTC for the card that is found, and cached on disk.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{self, nvrtcResult};
use oxteam_base::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::{device_error, libraries};

pub(super) const SYMBOLS: &[&str] = &[
    "nvrtcCompileProgram",
    "nvrtcCreateProgram",
    "nvrtcDestroyProgram",
    "nvrtcGetCUBIN",
    "nvrtcGetCUBINSize",
    "nvrtcGetProgramLog",
    "nvrtcGetProgramLogSize",
    "nvrtcVersion",
];

/// Each kernel's name and number of parameters.
pub(super) fn kernels(sources: &[&'static str]) -> impl Iterator<Item = (&'static str, usize)> {
    let after_marks = |source: &'static str| {
        source.strip_prefix("KERNEL ").into_iter().chain(source.split("\nKERNEL ").skip(1))
    };
    sources.iter().copied().flat_map(after_marks).filter_map(|rest| {
        let (name, parameters) = rest.split_once(')')?.0.split_once('(')?;
        Some((name, parameters.split(',').count()))
    })
}

fn check(result: nvrtcResult) -> Result<()> {
    if result == nvrtcResult::NVRTC_SUCCESS {
        Ok(())
    } else {
        Err(device_error(format!("NVRTC failed with {result:?}")))
    }
}

pub(super) fn version() -> Result<(u32, u32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two ints.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })
        .map(|()| (major as u32, minor as u32))
}

/// The kernels for a card of this compute capability.
pub(super) fn cubin(sources: &[&str], capability: u32) -> Result<Vec<u8>> {
    let source = sources.concat();
    let (major, minor) = libraries::compiler()?.version;
    let name = format!(
        "kernels-sm{capability}-nvrtc{major}.{minor}-{:016x}.bin",
        xxh3_64(source.as_bytes())
    );
    let path = cache_folder().map(|folder| folder.join(name));
    if let Some(cached) = path.as_deref().and_then(read_cached) {
        return Ok(cached);
    }
    tracing::info!("compiling the CUDA kernels for sm_{capability}");
    let (cubin, _) = compile(&source, capability, &[])?;
    if let Some(path) = path
        && let Err(error) = write_cached(&path, &cubin)
    {
        tracing::warn!(
            "cannot cache the kernels in {}: {error}; set OXTEAM_CACHE_DIR",
            path.display()
        );
    }
    Ok(cubin)
}

fn cache_folder() -> Option<PathBuf> {
    let variable =
        |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache =
        || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("OXTEAM_CACHE_DIR").or_else(|| Some(user_cache()?.join("oxteam")))
}

/// A cached file ends in the hash of its cubin, since the driver trusts an image blindly.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (cubin, hash) = bytes.split_last_chunk()?;
    (xxh3_64(cubin) == u64::from_le_bytes(*hash)).then(|| cubin.to_vec())
}

/// Two writers at once write the same bytes, and a reader of half a file compiles for itself.
fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::write(path, [cubin, &xxh3_64(cubin).to_le_bytes()].concat())
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl Program {
    fn output(
        &self,
        size: unsafe fn(sys::nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe fn(sys::nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: it writes one size.
        check(unsafe { size(self.0, &mut len) })?;
        let mut bytes = vec![0u8; len];
        // SAFETY: it writes as many bytes as it has just said.
        check(unsafe { get(self.0, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
    }
}

/// The cubin and the compiler's log.
fn compile(source: &str, capability: u32, more_options: &[&str]) -> Result<(Vec<u8>, String)> {
    let text = |text: &str| CString::new(text).unwrap_or_default();
    let architecture = format!("--gpu-architecture=sm_{capability}");
    let options: Vec<CString> = [architecture.as_str(), "--std=c++17"]
        .iter()
        .chain(more_options)
        .map(|option| text(option))
        .collect();
    let (pointers, source, mut raw) = (
        options.iter().map(|option| option.as_ptr()).collect::<Vec<_>>(),
        text(source),
        null_mut(),
    );
    // SAFETY: both strings end in a NUL, there are no headers, and it writes one handle.
    check(unsafe {
        sys::nvrtcCreateProgram(&mut raw, source.as_ptr(), c"oxteam.cu".as_ptr(), 0, null(), null())
    })?;
    let program = Program(raw);
    // SAFETY: there are so many options, each ending in a NUL.
    let result = unsafe { sys::nvrtcCompileProgram(raw, pointers.len() as i32, pointers.as_ptr()) };
    let log = program.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
    let log = String::from_utf8_lossy(&log).trim_matches(['\0', '\n']).to_owned();
    let advice = match result {
        nvrtcResult::NVRTC_SUCCESS => {
            return Ok((program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?, log));
        }
        nvrtcResult::NVRTC_ERROR_INVALID_OPTION => {
            "install an NVRTC that knows this card (CUDA 13 dropped those before sm_75)"
        }
        _ => "check that libnvrtc-builtins is beside libnvrtc",
    };
    Err(device_error(format!(
        "NVRTC cannot compile the kernels for sm_{capability} ({result:?}); {advice}\n{log}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC; tests/cuda/run.sh installs it and runs this"]
    fn every_kernel_compiles_without_spills_or_warnings() {
        libraries::compiler().unwrap();
        let sources = crate::exec::cuda_sources();
        for capability in [80, 90] {
            let (cubin, log) =
                compile(&sources.concat(), capability, &["--ptxas-options=-v"]).unwrap();
            assert!(cubin.starts_with(b"\x7fELF") && !log.contains("warning"), "{log}");
            for (name, _) in kernels(&sources) {
                let properties = log
                    .split_once(&format!("Function properties for {name}\n"))
                    .unwrap_or_else(|| panic!("{name}: {log}"))
                    .1;
                let line = properties.lines().next().unwrap();
                assert!(
                    line.ends_with(
                        " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
                    ),
                    "{name}: {line}"
                );
            }
            assert_eq!(log.matches("Compiling entry function").count(), kernels(&sources).count());
        }
    }
}
