//! `dropout`: in training, zeros elements at random, and scales the others up to keep the mean.
//!
//! The random number is a hash of the row's key, the layer's name and the element's place. So it is
//! the same for any number of workers, on any device, and after a resume.

use oxteam_base::config::require;
use oxteam_base::mix64;
use oxteam_base::{Result, ValueType};
use xxhash_rust::xxh3::xxh3_64;

use crate::device::cuda::View;
use crate::device::simd::vectorized;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

const KEYS: usize = 1;

pub(super) struct Dropout {
    salt: u64,
    /// An element whose 24 random bits are below this is dropped.
    threshold: u32,
    scale: f32,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Dropout, ValueType)> {
    let ([input], rate) = (layer.inputs()?, layer.required::<f64>("rate")?);
    require((0.0..1.0).contains(&rate), "rate", "is the share that is dropped, from 0 to below 1")?;
    layer.requests.row_keys = true;
    let (salt, threshold) = (xxh3_64(layer.name().as_bytes()), (rate * f64::from(1 << 24)) as u32);
    Ok((Dropout { salt, threshold, scale: (1.0 / (1.0 - rate)) as f32 }, input))
}

impl Dropout {
    fn mask(&self, step: &Step<'_>, from: &[f32], to: &mut [f32]) {
        if !step.training {
            return to.copy_from_slice(from);
        }
        let Self { salt, threshold, scale } = *self;
        vectorized(
            #[inline(always)]
            || {
                for (row, key) in step.input(KEYS).ids().iter().enumerate() {
                    let (range, mut state) = (step.input(0).row_range(row), key ^ salt);
                    for (to, from) in to[range.clone()].iter_mut().zip(&from[range]) {
                        state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
                        let is_kept = (mix64(state) >> 40) as u32 >= threshold;
                        *to = from * if is_kept { scale } else { 0.0 };
                    }
                }
            },
        );
    }

    fn launch(&self, step: &Launch<'_>, from: View, to: View) -> Result<()> {
        let (keys, offsets) = (step.input(KEYS), step.input(0).offsets);
        match step.training {
            true => step.run(
                "dropout",
                to.len,
                [
                    &to.width,
                    &offsets,
                    &keys.len,
                    &keys,
                    &self.salt,
                    &self.threshold,
                    &self.scale,
                    &from,
                    &to,
                ],
            ),
            false => step.copy(to, from),
        }
    }
}

impl Op for Dropout {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        self.mask(step, step.input(0).floats(), output);
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        self.mask(step, step.output_gradient(), gradient);
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, _: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(inputs[0].name.clone())
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Dropout {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        self.launch(step, step.input(0), output)
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        self.launch(step, step.output_gradient(), gradient)
    }
}
