//! Reverse-mode differentiation, which appends ordinary nodes that write `x@GRAD`.

use std::sync::Arc;

use oxteam_base::{Dtype, Result};

use crate::device::cuda::View;
use crate::graph::{Access, Backward, CudaOp, Launch, Node, Op, Program, Role, Step, ValueId};

/// Appends a node for every float input of every node that the loss depends on. A plan keeps only
/// those that something needs.
pub(super) fn differentiate(mut program: Program) -> Result<Program> {
    let Some(loss) = program.loss else { return Ok(program) };
    let forward = program.nodes.clone();
    let result = add_gradient(&mut program, loss)?;
    program.nodes.push(Node::new("mean_grad", Arc::new(MeanGradient), Vec::new(), result));

    for node in forward.iter().rev() {
        let Some(output_gradient) = program.values[node.result.0].gradient else { continue };
        // The parameters, which are the last inputs, go first. The gradient of the data may then
        // take over the buffer of the output's gradient.
        for (input, id) in node.inputs.iter().enumerate().rev() {
            if program.value_type(*id).dtype() != Dtype::F32 || program.is_frozen(*id) {
                continue;
            }
            let known = program.values[id.0].gradient;
            let result = known.map_or_else(|| add_gradient(&mut program, *id), Ok)?;
            let accumulate = known.is_some();
            let backward =
                Some(Backward { input, output: node.result, output_gradient, accumulate });
            let label = format!("{}_grad", node.label);
            program.nodes.push(Node { label, result, backward, ..node.clone() });
        }
    }
    Ok(program)
}

fn add_gradient(program: &mut Program, of: ValueId) -> Result<ValueId> {
    let name = format!("{}@GRAD", program.name(of));
    let id = program.add_value(name, program.value_type(of).clone(), Role::Gradient(of))?;
    program.values[of.0].gradient = Some(id);
    Ok(id)
}

/// The gradient of a batch's mean with respect to each row's loss.
struct MeanGradient;

impl Op for MeanGradient {
    fn forward(&self, _: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.fill(1.0 / output.len() as f32);
        Ok(())
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("it has no inputs")
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for MeanGradient {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.fill(output, 1.0 / output.len as f32)
    }

    fn launch_backward(&self, _: &mut Launch<'_>, _: usize, _: View) -> Result<()> {
        unreachable!("it has no inputs")
    }
}
