//! `relu`, `sigmoid` and `tanh`, as layers or as any layer's `activation`.

use std::sync::Arc;

use oxteam_base::{Result, ValueType};

use super::SmoothRelu;
use crate::device::cuda::View;
use crate::device::matmul::Epilogue;
use crate::device::simd::vectorized;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Semantics, Step, onnx};

/// The ops that a layer's key `activation` can name.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ActivationKey {
    Relu,
    Sigmoid,
    Tanh,
    Gelu,
    Silu,
}

impl ActivationKey {
    /// The op, with its name.
    pub fn op(self) -> (&'static str, Arc<dyn Op>) {
        let in_place = |op: Activation| (op.name(), Arc::new(op) as _);
        match self {
            Self::Relu => in_place(Activation::Relu),
            Self::Sigmoid => in_place(Activation::Sigmoid),
            Self::Tanh => in_place(Activation::Tanh),
            Self::Gelu => ("gelu", Arc::new(SmoothRelu::Gelu)),
            Self::Silu => ("silu", Arc::new(SmoothRelu::Silu)),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Relu,
    Sigmoid,
    Tanh,
}

impl Activation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Relu => "relu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
        }
    }

    pub(super) fn setup(self, layer: &LayerSetup<'_>) -> Result<(Self, ValueType)> {
        let [input] = layer.inputs()?;
        Ok((self, input))
    }
}

#[inline]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

impl Op for Activation {
    fn forward(&self, _: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        vectorized(
            #[inline(always)]
            || match self {
                Self::Relu => Epilogue::Relu.apply(output, 0),
                Self::Sigmoid => output.iter_mut().for_each(|x| *x = sigmoid(*x)),
                Self::Tanh => output.iter_mut().for_each(|x| *x = x.tanh()),
            },
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let y = step.output();
        vectorized(
            #[inline(always)]
            || match self {
                Self::Relu => Epilogue::ReluGradient(y).apply(gradient, 0),
                Self::Sigmoid => gradient.iter_mut().zip(y).for_each(|(g, y)| *g *= y * (1.0 - y)),
                Self::Tanh => gradient.iter_mut().zip(y).for_each(|(g, y)| *g *= 1.0 - y * y),
            },
        );
        Ok(())
    }

    fn access(&self) -> Access {
        Access::InPlace
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let op = match self {
            Self::Relu => "Relu",
            Self::Sigmoid => "Sigmoid",
            Self::Tanh => "Tanh",
        };
        Some(graph.op(op, &[&inputs[0].name]))
    }

    fn semantics(&self) -> Option<Semantics> {
        matches!(self, Self::Relu).then_some(Semantics::Relu)
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Activation {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("activation", output.len, [&(*self as u32), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.run("activation_grad", gradient.len, [&(*self as u32), &step.output(), &gradient])
    }
}
