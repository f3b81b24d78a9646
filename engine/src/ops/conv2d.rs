//! `conv2d`: cross-correlation over `[channels, height, width]`, as a product with image patches.

use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::matmul::{Matrix, Onto};
use crate::device::simd::zip_row;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

const X: usize = 0;
const W: usize = 1;
const B: usize = 2;

pub(super) struct Conv2d {
    channels: usize,
    filters: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    /// Height and width.
    from: [usize; 2],
    to: [usize; 2],
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Conv2d, ValueType)> {
    let [input] = layer.inputs()?;
    let (filters, kernel) = (layer.count("filters", None)?, layer.count("kernel", None)?);
    let stride = layer.count("stride", Some(1))?;
    let padding = layer.optional("padding")?.unwrap_or(0);
    require(padding < kernel, "padding", "must be less than the kernel")?;
    let fits =
        matches!(input.shape(), [_, height, width] if *height.min(width) + 2 * padding >= kernel);
    layer
        .expect(fits, "an image of shape [channels, height, width], no smaller than the kernel")?;
    let (channels, from) = (input.shape()[0], [input.shape()[1], input.shape()[2]]);
    let to = from.map(|size| (size + 2 * padding - kernel) / stride + 1);
    let fan = |maps: usize| maps.saturating_mul(kernel * kernel);
    layer.param(
        "w",
        &[filters, channels, kernel, kernel],
        Init::glorot(fan(channels), fan(filters)),
    )?;
    layer.param("b", &[filters], Init::Constant(0.0))?;
    let conv = Conv2d { channels, filters, kernel, stride, padding, from, to };
    Ok((conv, input.with_shape([filters, to[0], to[1]])))
}

impl Conv2d {
    /// The elements of one patch.
    fn taps(&self) -> usize {
        self.channels * self.kernel * self.kernel
    }

    /// The positions of the kernel on one image.
    fn places(&self) -> usize {
        self.to[0] * self.to[1]
    }

    /// Pairs runs of the `[taps, places]` patch matrix with runs of the image, leaving out padding:
    /// `each(start in patches, start in image, length)`. Image runs advance by the stride.
    #[inline(always)]
    fn for_each_run(&self, mut each: impl FnMut(usize, usize, usize)) {
        let Self { kernel, stride, padding, from, to, .. } = *self;
        let inside = |offset: usize, axis: usize| {
            padding.saturating_sub(offset).div_ceil(stride)
                ..(from[axis] + padding).saturating_sub(offset).div_ceil(stride).min(to[axis])
        };
        for tap in 0..self.taps() {
            let (channel, dy, dx) = (tap / (kernel * kernel), tap / kernel % kernel, tap % kernel);
            let xs = inside(dx, 1);
            if xs.is_empty() {
                continue;
            }
            for y in inside(dy, 0) {
                let line = (channel * from[0] + y * stride + dy - padding) * from[1];
                each(
                    (tap * to[0] + y) * to[1] + xs.start,
                    line + xs.start * stride + dx - padding,
                    xs.len(),
                );
            }
        }
    }

    /// `ConvWindow` in conv2d.cu.
    fn window(&self) -> [u32; 8] {
        let Self { channels, kernel, stride, padding, from, to, .. } = *self;
        [channels, kernel, stride, padding, from[0], from[1], to[0], to[1]].map(|size| size as u32)
    }

    fn unfold(&self, image: &[f32], patches: &mut [f32]) {
        if self.padding > 0 {
            patches.fill(0.0);
        }
        self.for_each_run(|to, from, length| match self.stride {
            1 => zip_row(&mut patches[to..to + length], &image[from..], |_, x| x),
            stride => (0..length).for_each(|x| patches[to + x] = image[from + x * stride]),
        });
    }

    fn fold(&self, patches: &[f32], image: &mut [f32]) {
        self.for_each_run(|from, to, length| match self.stride {
            1 => zip_row(&mut image[to..to + length], &patches[from..], |sum, g| sum + g),
            stride => (0..length).for_each(|x| image[to + x * stride] += patches[from + x]),
        });
    }
}

impl Op for Conv2d {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let (x, bias) = (step.input(X), step.input(B).floats());
        let w = Matrix::new(step.input(W).floats(), self.taps());
        let (patches, multiplier) = step.scratch.split(self.taps() * self.places());
        let outputs = output.chunks_exact_mut(self.filters * self.places());
        for (maps, image) in outputs.zip(x.floats().chunks_exact(x.width())) {
            self.unfold(image, patches);
            maps.chunks_exact_mut(self.places()).zip(bias).for_each(|(map, bias)| map.fill(*bias));
            multiplier.product(maps, Onto::Output, w, Matrix::new(patches, self.places()));
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let (x, w) = (step.input(X), Matrix::new(step.input(W).floats(), self.taps()));
        let rows = step.output_gradient().chunks_exact(self.filters * self.places());
        let (patches, multiplier) = step.scratch.split(self.taps() * self.places());
        gradient.fill(0.0);
        for (row, maps) in rows.enumerate() {
            let (image, dy) =
                (row * x.width()..(row + 1) * x.width(), Matrix::new(maps, self.places()));
            match input {
                X => {
                    multiplier.product(patches, Onto::Zero, w.transpose(), dy);
                    self.fold(patches, &mut gradient[image]);
                }
                W => {
                    self.unfold(&x.floats()[image], patches);
                    multiplier.product(
                        gradient,
                        Onto::Output,
                        dy,
                        Matrix::new(patches, self.places()).transpose(),
                    );
                }
                _ => gradient
                    .iter_mut()
                    .zip(maps.chunks_exact(self.places()))
                    .for_each(|(sum, map)| *sum += map.iter().sum::<f32>()),
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let image =
            graph.reshape_rows(&inputs[X].name, &[self.channels, self.from[0], self.from[1]]);
        let window =
            [onnx::ints("strides", [self.stride; 2]), onnx::ints("pads", [self.padding; 4])];
        let maps = graph.op_with("Conv", &[&image, &inputs[W].name, &inputs[B].name], window);
        Some(graph.op("Flatten", &[&maps]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Conv2d {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let [patches, by_place] =
            step.scratch(output.items() * self.places(), [self.taps(), self.filters])?;
        step.run("conv2d_unfold", patches.len, [&self.window(), &step.input(X), &patches])?;
        step.product(
            by_place,
            patches.matrix(self.taps()),
            step.input(W).matrix(self.taps()).transpose(),
        )?;
        step.run(
            "conv2d_to_maps",
            output.len,
            [&self.filters, &self.places(), &by_place, &step.input(B), &output],
        )
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let dy = step.output_gradient();
        let [patches, by_place] =
            step.scratch(dy.items() * self.places(), [self.taps(), self.filters])?;
        step.run("conv2d_to_places", dy.len, [&self.filters, &self.places(), &dy, &by_place])?;
        let dy = by_place.matrix(self.filters);
        match input {
            X => {
                step.product(patches, dy, step.input(W).matrix(self.taps()))?;
                step.run("conv2d_fold", gradient.len, [&self.window(), &patches, &gradient])
            }
            W => {
                step.run("conv2d_unfold", patches.len, [&self.window(), &step.input(X), &patches])?;
                step.product(gradient, dy.transpose(), patches.matrix(self.taps()))
            }
            _ => step.sum_rows(gradient, dy),
        }
    }
}
