//! Loaded kernels, and launching them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys;
use oxteam_base::Result;

use super::{Context, Handle, Stream};

/// A kernel's argument. An integer may be wider than its parameter, which takes its low bytes.
pub trait Argument {
    /// Where its bytes are.
    fn bytes(&self) -> &[u8];
}

impl<T: Pod> Argument for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The compiled kernels, each with its number of parameters.
pub(crate) struct Module {
    raw: Handle<sys::CUmodule>,
    functions: HashMap<&'static str, (Handle<sys::CUfunction>, usize)>,
    context: Arc<Context>,
}

impl Module {
    pub fn load(
        context: &Arc<Context>,
        cubin: &[u8],
        kernels: impl Iterator<Item = (&'static str, usize)>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the image is a whole cubin, from NVRTC or checked against its hash.
        context.call("load the kernels", || unsafe {
            sys::cuModuleLoadData(&mut raw, cubin.as_ptr().cast())
        })?;
        let mut module =
            Self { raw: Handle(raw), functions: HashMap::new(), context: Arc::clone(context) };
        for (name, parameters) in kernels {
            let (mut function, symbol) = (null_mut(), CString::new(name).unwrap_or_default());
            // SAFETY: the name ends in a NUL, and the call writes one handle.
            context.call("find a kernel", || unsafe {
                sys::cuModuleGetFunction(&mut function, raw, symbol.as_ptr())
            })?;
            module.functions.insert(name, (Handle(function), parameters));
        }
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is unloaded once, after the streams that held its `Gpu` have been drained.
        self.context.destroy(|| unsafe { sys::cuModuleUnload(self.raw.0) });
    }
}

impl Stream {
    pub fn launch(
        &self,
        module: &Module,
        kernel: &str,
        grid: [usize; 2],
        block: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        /// Each argument's place is at least as large as any parameter.
        #[derive(Clone, Copy)]
        #[repr(align(16))]
        struct Cell([u8; 96]);
        let (function, parameters) = module.functions[kernel];
        assert_eq!(arguments.len(), parameters, "the arguments of {kernel}");
        if grid.contains(&0) {
            return Ok(());
        }
        let mut cells = [Cell([0; _]); 12];
        arguments.iter().enumerate().for_each(|(at, argument)| {
            cells[at].0[..argument.bytes().len()].copy_from_slice(argument.bytes())
        });
        let mut pointers: [*mut c_void; 12] =
            cells.each_mut().map(|cell| cell.0.as_mut_ptr().cast());
        let ([x, y], block) = (grid.map(|blocks| blocks as u32), block as u32);
        // SAFETY: there is a cell for each parameter, which the driver copies before it returns.
        self.context.call("launch a kernel", || unsafe {
            sys::cuLaunchKernel(
                function.0,
                x,
                y,
                1,
                block,
                1,
                1,
                0,
                self.raw.0,
                pointers.as_mut_ptr(),
                null_mut(),
            )
        })
    }
}
