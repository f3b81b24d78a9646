//! The kernels' sources, compiled by NVRTC for the card that is found, and cached on disk.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::result::{self, NvrtcError};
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

/// The name and number of parameters of each kernel, found by the lines that start with `KERNEL`.
pub(super) fn kernels(sources: &[&'static str]) -> impl Iterator<Item = (&'static str, usize)> {
    let declarations = |source: &'static str| {
        source.strip_prefix("KERNEL ").into_iter().chain(source.split("\nKERNEL ").skip(1))
    };
    sources.iter().copied().flat_map(declarations).filter_map(|rest| {
        let (name, parameters) = rest.split_once(')')?.0.split_once('(')?;
        Some((name, parameters.split(',').count()))
    })
}

fn check<T>(outcome: Result<T, NvrtcError>) -> Result<T> {
    outcome.map_err(|NvrtcError(code)| device_error(format!("NVRTC failed with {code:?}")))
}

pub(super) fn version() -> Result<(u32, u32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two ints.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result())?;
    Ok((major as u32, minor as u32))
}

/// The kernels' machine code for a card of this compute capability, from the cache if it is there.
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

/// A cached file ends in the hash of its cubin, since the driver does not check what it loads.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (cubin, hash) = bytes.split_last_chunk()?;
    (xxh3_64(cubin) == u64::from_le_bytes(*hash)).then(|| cubin.to_vec())
}

/// It needs no lock. Two processes would write the same bytes, and one that reads a half-written
/// file finds the wrong hash and compiles the kernels itself.
fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::write(path, [cubin, &xxh3_64(cubin).to_le_bytes()].concat())
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // The checked layer would let NVRTC write through a shared reference.
        // SAFETY: the handle is destroyed once.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl Program {
    /// cudarc's other layers give only PTX, which a driver that is older than NVRTC cannot load.
    fn cubin(&self) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: it writes one size.
        check(unsafe { sys::nvrtcGetCUBINSize(self.0, &mut len) }.result())?;
        let mut bytes = vec![0u8; len];
        // SAFETY: it writes as many bytes as it has just said.
        check(unsafe { sys::nvrtcGetCUBIN(self.0, bytes.as_mut_ptr().cast()) }.result())?;
        Ok(bytes)
    }
}

/// The cubin and the compiler's log.
fn compile(source: &str, capability: u32, more_options: &[&str]) -> Result<(Vec<u8>, String)> {
    let architecture = format!("--gpu-architecture=sm_{capability}");
    let options = [&[&architecture, "--std=c++17"], more_options].concat();
    let source = CString::new(source).unwrap_or_default();
    let program = Program(check(result::create_program(&source, Some(c"oxteam.cu")))?);
    // SAFETY: the program is valid, and its source outlives it.
    let compiled = unsafe { result::compile_program(program.0, &options) };
    // SAFETY: as above.
    let log = check(unsafe { result::get_program_log(program.0) })?;
    let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
    let log = log.trim_matches(['\0', '\n']).to_owned();
    let Err(NvrtcError(code)) = compiled else { return Ok((program.cubin()?, log)) };
    let advice = if code == nvrtcResult::NVRTC_ERROR_INVALID_OPTION {
        "install an NVRTC that knows this card (CUDA 13 dropped those before sm_75)"
    } else {
        "check that libnvrtc-builtins is beside libnvrtc"
    };
    Err(device_error(format!(
        "NVRTC cannot compile the kernels for sm_{capability} ({code:?}); {advice}\n{log}"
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
