//! `linear`: `x × w + b`, with `w` laid out `[in, out]`.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::{Epilogue, View};
use crate::device::matmul::{Matrix, Onto, Product};
use crate::device::simd::{vectorized, zip_row};
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

const X: usize = 0;
const W: usize = 1;
const B: usize = 2;

pub(crate) struct Linear {
    pub features: usize,
    pub units: usize,
    pub bias: bool,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Linear, ValueType)> {
    let [input] = layer.inputs()?;
    let (features, units) = (input.width(), layer.count("units", None)?);
    let bias = layer.optional("bias")?.unwrap_or(true);
    layer.param("w", &[features, units], Init::glorot(features, units))?;
    if bias {
        layer.param("b", &[units], Init::Constant(0.0))?;
    }
    Ok((Linear { features, units, bias }, input.with_shape([units])))
}

impl Op for Linear {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let x = Matrix::new(step.input(X).floats(), self.features);
        let w = Matrix::new(step.input(W).floats(), self.units);
        let onto = if self.bias { Onto::Bias(step.input(B).floats()) } else { Onto::Zero };
        let epilogue = step.epilogue;
        step.scratch.multiplier.run(Product { out: output, onto, a: x, b: w, epilogue });
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let dy = Matrix::new(step.output_gradient(), self.units);
        let x = Matrix::new(step.input(X).floats(), self.features);
        let w = Matrix::new(step.input(W).floats(), self.units);
        match input {
            X => {
                let (onto, b, epilogue) = (Onto::Zero, w.transpose(), step.epilogue);
                step.scratch.multiplier.run(Product { out: gradient, onto, a: dy, b, epilogue })
            }
            W => step.scratch.multiplier.product(gradient, Onto::Zero, x.transpose(), dy),
            _ => {
                gradient.fill(0.0);
                let rows = step.output_gradient().chunks_exact(self.units);
                vectorized(
                    #[inline(always)]
                    || rows.for_each(|row| zip_row(gradient, row, |sum, g| sum + g)),
                );
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn applies_epilogue(&self) -> bool {
        true
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let product = graph.op("MatMul", &[&inputs[X].name, &inputs[W].name]);
        Some(if self.bias { graph.op("Add", &[&product, &inputs[B].name]) } else { product })
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Linear {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let factors = [step.input(X).matrix(self.features), step.input(W).matrix(self.units)];
        let bias = self.bias.then(|| step.input(B).address);
        step.product_with(output, factors, Epilogue { bias, ..step.epilogue })
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let dy = step.output_gradient().matrix(self.units);
        match input {
            X => {
                let w = step.input(W).matrix(self.units);
                step.product_with(gradient, [dy, w.transpose()], step.epilogue)
            }
            W => step.product(gradient, step.input(X).matrix(self.features).transpose(), dy),
            _ => step.sum_rows(gradient, dy),
        }
    }
}
