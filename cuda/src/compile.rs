//! The kernels' sources, compiled by NVRTC for the card that is found, and cached on disk.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use oxteam_base::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::api::{Code, Nvrtc, code_name, device_error};
use crate::libraries;

/// The name and number of parameters of each kernel, found by the lines that start with `KERNEL`.
pub fn kernels(sources: &[&'static str]) -> impl Iterator<Item = (&'static str, usize)> {
    let declarations = |source: &'static str| {
        source.strip_prefix("KERNEL ").into_iter().chain(source.split("\nKERNEL ").skip(1))
    };
    sources.iter().copied().flat_map(declarations).filter_map(|rest| {
        let (name, parameters) = rest.split_once(')')?.0.split_once('(')?;
        Some((name, parameters.split(',').count()))
    })
}

/// The kernels' machine code for a card of this compute capability, from the cache if it is there.
pub(crate) fn cubin(sources: &[&str], capability: u32) -> Result<Vec<u8>> {
    let source = sources.concat();
    let (major, minor) = libraries::nvrtc(capability)?.version;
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

struct Program(nvrtcProgram, &'static Nvrtc);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        unsafe { (self.1.nvrtcDestroyProgram)(&mut self.0) };
    }
}

impl Program {
    /// The cubin or the log, given the functions for its size and for its bytes.
    fn output(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Code,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> Code,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: it writes one size.
        check(self.1, unsafe { size(self.0, &mut len) })?;
        let mut bytes = vec![0u8; len];
        // SAFETY: it writes as many bytes as it has just said.
        check(self.1, unsafe { get(self.0, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
    }
}

fn check(api: &Nvrtc, code: Code) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: it returns a static string for any code.
    let name = unsafe { code_name(code, (api.nvrtcGetErrorString)(code)) };
    Err(device_error(format!("NVRTC failed with {name}")))
}

/// The cubin and the compiler's log. PTX would not do, as a driver that is older than NVRTC cannot
/// load it.
pub fn compile(source: &str, capability: u32, more_options: &[&str]) -> Result<(Vec<u8>, String)> {
    let (api, mut raw) = (&libraries::nvrtc(capability)?.api, null_mut());
    let architecture = format!("--gpu-architecture=sm_{capability}");
    let text = |text: &&str| CString::new(*text).unwrap_or_default();
    let options: Vec<_> =
        [&architecture, "--std=c++17"].iter().chain(more_options).map(text).collect();
    let (options, source): (Vec<_>, _) =
        (options.iter().map(|option| option.as_ptr()).collect(), text(&source));
    // SAFETY: it reads two C strings, and writes one handle.
    check(api, unsafe {
        (api.nvrtcCreateProgram)(
            &mut raw,
            source.as_ptr(),
            c"oxteam.cu".as_ptr(),
            0,
            null(),
            null(),
        )
    })?;
    let program = Program(raw, api);
    // SAFETY: the program is valid, and the options are that many C strings.
    let code = unsafe { (api.nvrtcCompileProgram)(raw, options.len() as _, options.as_ptr()) };
    let log = program.output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
    let log = String::from_utf8_lossy(&log).trim_matches(['\0', '\n']).to_owned();
    let Err(error) = check(api, code) else {
        return Ok((program.output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?, log));
    };
    let advice = if code == nvrtcResult::NVRTC_ERROR_INVALID_OPTION as Code {
        "install a newer NVRTC, which knows this card"
    } else {
        "check that libnvrtc-builtins is beside libnvrtc"
    };
    Err(device_error(format!(
        "cannot compile the kernels for sm_{capability}: {error}; {advice}\n{log}"
    )))
}
