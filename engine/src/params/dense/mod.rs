//! The dense parameters, which are the layers' weights and biases.

mod accumulation;
mod gpu;
mod host;

use std::sync::Arc;

use oxteam_base::Result;

pub(crate) use self::gpu::GpuDense;
pub use self::gpu::GpuRoutes;
pub(crate) use self::host::{HostDense, Replica};
use crate::device::cuda::Gpus;
use crate::params::{ParamSpec, UpdateInfo};

/// All dense parameters of a program, by number. Array 0 of each is its weights, and its optimizer's
/// state follows.
pub(crate) enum DenseParams {
    Host(Vec<HostDense>),
    Gpu(Arc<GpuDense>),
}

impl DenseParams {
    /// `specs` says of each parameter whether the loss depends on it.
    pub fn new(specs: &[(&ParamSpec, bool)], seed: u64, gpus: Option<Gpus>) -> Result<Self> {
        if let Some(gpus) = gpus {
            return Ok(Self::Gpu(Arc::new(GpuDense::new(gpus, specs, seed)?)));
        }
        let params = specs.iter().map(|(spec, _)| {
            HostDense::new(spec, seed)
                .map_err(|error| error.context(format!("parameter `{}`", spec.name)))
        });
        params.collect::<Result<_>>().map(Self::Host)
    }

    /// Empty if they are on a GPU.
    pub fn on_host(&self) -> &[HostDense] {
        if let Self::Host(params) = self { params } else { &[] }
    }

    pub fn on_gpu(&self) -> Option<&Arc<GpuDense>> {
        if let Self::Gpu(params) = self { Some(params) } else { None }
    }

    pub fn get(&self, param: usize, array: usize) -> Result<Vec<f32>> {
        match self {
            Self::Host(params) => Ok(params[param].get(array)),
            Self::Gpu(params) => params.get(param, array),
        }
    }

    pub fn set(&self, param: usize, array: usize, values: &[f32]) -> Result<()> {
        match self {
            Self::Host(params) => params[param].set(array, values),
            Self::Gpu(params) => params.set(param, array, values)?,
        }
        Ok(())
    }

    /// Makes the update of a group of batches that is not full.
    pub fn flush(&self, latest: UpdateInfo) -> Result<()> {
        self.on_host().iter().for_each(|param| param.flush(latest));
        self.on_gpu().map_or(Ok(()), |params| params.flush(latest))
    }
}
