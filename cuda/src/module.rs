//! Loaded kernels, and launching them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys;
use oxteam_base::Result;

use crate::compile::{cubin, kernels};
use crate::context::{Context, Handle};
use crate::device_waits::waiting_for_device;
use crate::stream::Stream;

/// A kernel's argument. An integer may be wider than its parameter, which takes its low bytes.
pub trait Argument {
    /// Its bytes, as the kernel reads them.
    fn bytes(&self) -> &[u8];
}

impl<T: Pod> Argument for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The compiled kernels, each with its number of parameters.
pub struct Module {
    raw: Handle<sys::CUmodule>,
    functions: HashMap<&'static str, (Handle<sys::CUfunction>, usize)>,
    context: Arc<Context>,
}

impl Module {
    /// Compiles the sources as one program for this GPU, unless that is cached, and loads it.
    pub fn load(context: &Arc<Context>, sources: &[&'static str]) -> Result<Self> {
        let (cubin, mut raw) = (cubin(sources, context.info.capability)?, null_mut());
        // SAFETY: the image is a whole cubin, from NVRTC or checked against its hash.
        waiting_for_device(|| unsafe {
            let image = cubin.as_ptr().cast();
            context.call("load the kernels", |api| (api.cuModuleLoadData)(&mut raw, image))
        })?;
        let mut module =
            Self { raw: Handle(raw), functions: HashMap::new(), context: Arc::clone(context) };
        for (name, parameters) in kernels(sources) {
            let (symbol, mut function) = (CString::new(name).unwrap_or_default(), null_mut());
            // Under lazy loading, this is what loads the kernel.
            // SAFETY: the module is loaded, and the call writes one handle.
            waiting_for_device(|| unsafe {
                let name = symbol.as_ptr();
                context.call("find a kernel", |api| {
                    (api.cuModuleGetFunction)(&mut function, raw, name)
                })
            })?;
            module.functions.insert(name, (Handle(function), parameters));
        }
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is unloaded once, after the streams that launch its kernels have been drained.
        self.context.free(|api| unsafe { (api.cuModuleUnload)(self.raw.0) });
    }
}

impl Stream {
    /// Queues a kernel, unless its grid is empty.
    pub fn launch(
        &self,
        module: &Module,
        kernel: &str,
        grid: [usize; 2],
        block: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        /// The most that a kernel's parameters can take together.
        const MOST_BYTES: usize = 4096;
        #[repr(align(16))]
        struct Arguments([u8; 2 * MOST_BYTES]);

        let (function, parameters) = module.functions[kernel];
        assert_eq!(arguments.len(), parameters, "the arguments of {kernel}");
        if grid.contains(&0) {
            return Ok(());
        }
        let (mut all, mut offsets, mut end) = (Arguments([0; _]), [0; 12], 0);
        for (argument, offset) in arguments.iter().zip(&mut offsets[..parameters]) {
            let bytes = argument.bytes();
            all.0[..MOST_BYTES][end..end + bytes.len()].copy_from_slice(bytes);
            (*offset, end) = (end, end + bytes.len().next_multiple_of(16));
        }
        let start = all.0.as_mut_ptr();
        let mut pointers: [*mut c_void; 12] = offsets.map(|at| start.wrapping_add(at).cast());
        let ([x, y], block) = (grid.map(|size| size as u32), block as u32);
        // SAFETY: there is a pointer for each parameter, which the driver copies before it returns.
        // Behind each lie more initialised bytes than any parameter can have.
        self.context.call("launch a kernel", |api| unsafe {
            let (stream, pointers) = (self.raw.0, pointers.as_mut_ptr());
            (api.cuLaunchKernel)(function.0, x, y, 1, block, 1, 1, 0, stream, pointers, null_mut())
        })
    }
}
