//! `max_pool2d`: the largest value of each square window.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

pub(super) struct MaxPool2d {
    size: usize,
    stride: usize,
    /// Height and width.
    from: [usize; 2],
    to: [usize; 2],
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(MaxPool2d, ValueType)> {
    let [input] = layer.inputs()?;
    let size = layer.count("size", None)?;
    let stride = layer.count("stride", Some(size))?;
    let fits = matches!(input.shape(), [_, height, width] if *height.min(width) >= size);
    layer
        .expect(fits, "an image of shape [channels, height, width], no smaller than the window")?;
    let from = [input.shape()[1], input.shape()[2]];
    let to = from.map(|length| (length - size) / stride + 1);
    Ok((MaxPool2d { size, stride, from, to }, input.with_shape([input.shape()[0], to[0], to[1]])))
}

impl MaxPool2d {
    /// `PoolWindow` in max_pool2d.cu.
    fn window(&self) -> [u32; 6] {
        let Self { size, stride, from, to } = *self;
        [size, stride, from[0], from[1], to[0], to[1]].map(|size| size as u32)
    }

    /// Calls `each(output element, input element)` for each window, with its first largest value.
    #[inline(always)]
    fn for_each_winner(&self, x: &[f32], mut each: impl FnMut(usize, usize)) {
        let Self { size, stride, from, to } = *self;
        for line in 0..x.len() / (from[0] * from[1]) * to[0] {
            let top = (line / to[0] * from[0] + line % to[0] * stride) * from[1];
            for column in 0..to[1] {
                let corner = top + column * stride;
                let mut best = corner;
                for start in (0..size).map(|dy| corner + dy * from[1]) {
                    for at in start..start + size {
                        best = std::hint::select_unpredictable(x[at] > x[best], at, best);
                    }
                }
                each(line * to[1] + column, best);
            }
        }
    }
}

impl Op for MaxPool2d {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let x = step.input(0).floats();
        self.for_each_winner(x, |to, from| output[to] = x[from]);
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let dy = step.output_gradient();
        gradient.fill(0.0);
        self.for_each_winner(step.input(0).floats(), |from, to| gradient[to] += dy[from]);
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let [height, width] = self.from;
        let image = graph
            .reshape_rows(&inputs[0].name, &[inputs[0].width / (height * width), height, width]);
        let window =
            [onnx::ints("kernel_shape", [self.size; 2]), onnx::ints("strides", [self.stride; 2])];
        let maps = graph.op_with("MaxPool", &[&image], window);
        Some(graph.op("Flatten", &[&maps]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for MaxPool2d {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("max_pool2d", output.len, [&self.window(), &step.input(0), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.run(
            "max_pool2d_grad",
            gradient.len,
            [&self.window(), &step.input(0), &step.output_gradient(), &gradient],
        )
    }
}
