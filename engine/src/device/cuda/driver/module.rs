//! Loaded kernels, and launching them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{result, sys};
use oxteam_base::Result;

use super::{Context, Handle, Stream};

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
        // SAFETY: the image is a whole cubin, from NVRTC or checked against its hash.
        let load = || unsafe { result::module::load_data(cubin.as_ptr().cast()) };
        let raw = context.call("load the kernels", load)?;
        let mut module =
            Self { raw: Handle(raw), functions: HashMap::new(), context: Arc::clone(context) };
        for (name, parameters) in kernels {
            let symbol = CString::new(name).unwrap_or_default();
            // SAFETY: the module is loaded.
            let find = || unsafe { result::module::get_function(raw, symbol) };
            let function = context.call("find a kernel", find)?;
            module.functions.insert(name, (Handle(function), parameters));
        }
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is unloaded once, after the streams that held its `Gpu` have been drained.
        self.context.destroy(|| unsafe { result::module::unload(self.raw.0) });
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
        /// Room for one argument. It is as large and as aligned as any kernel's parameter.
        #[derive(Clone, Copy)]
        #[repr(align(16))]
        struct Cell([u8; 96]);
        let (function, parameters) = module.functions[kernel];
        assert_eq!(arguments.len(), parameters, "the arguments of {kernel}");
        if grid.contains(&0) {
            return Ok(());
        }
        let mut cells = [Cell([0; _]); 12];
        for (at, argument) in arguments.iter().enumerate() {
            cells[at].0[..argument.bytes().len()].copy_from_slice(argument.bytes());
        }
        let mut pointers: [*mut c_void; 12] =
            cells.each_mut().map(|cell| cell.0.as_mut_ptr().cast());
        let (grid, block) = ((grid[0] as u32, grid[1] as u32, 1), (block as u32, 1, 1));
        // SAFETY: there is a cell for each parameter, which the driver copies before it returns.
        self.context.call("launch a kernel", || unsafe {
            result::launch_kernel(function.0, grid, block, 0, self.raw.0, &mut pointers)
        })
    }
}
