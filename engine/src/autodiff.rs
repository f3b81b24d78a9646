//! Reverse-mode differentiation, which appends ordinary nodes that write `x@GRAD`.

use std::sync::Arc;

use oxteam_base::{Dtype, Result};

use crate::cuda::{CudaOp, Launch, View};
use crate::op::Access;
use crate::program::{Backward, Node, Program, Role, ValueId};
use crate::{Op, Step};

impl Program {
    /// Appends a node for every float input of every node that `loss` depends on. A plan keeps
    /// only those that something needs.
    pub(crate) fn differentiate(&mut self, loss: ValueId) -> Result<()> {
        let forward = self.nodes.clone();
        let result = self.add_gradient(loss)?;
        let op = Arc::new(MeanGradient);
        self.nodes.push(Node {
            label: "mean_grad".into(),
            op,
            inputs: Vec::new(),
            result,
            backward: None,
        });

        for node in forward.iter().rev() {
            let Some(output_gradient) = self.values[node.result.0].gradient else { continue };
            // Last input first: parameters, whose gradients only read, then the data.
            for (input, id) in node.inputs.iter().enumerate().rev() {
                if self.value_type(*id).dtype() != Dtype::F32 || self.is_frozen(*id) {
                    continue;
                }
                let known = self.values[id.0].gradient;
                let result = known.map_or_else(|| self.add_gradient(*id), Ok)?;
                let backward = Backward {
                    input,
                    output: node.result,
                    output_gradient,
                    accumulate: known.is_some(),
                };
                let label = format!("{}_grad", node.label);
                self.nodes.push(Node { label, result, backward: Some(backward), ..node.clone() });
            }
        }
        Ok(())
    }

    fn add_gradient(&mut self, of: ValueId) -> Result<ValueId> {
        let name = format!("{}@GRAD", self.name(of));
        let id = self.add_value(name, self.value_type(of).clone(), Role::Gradient(of))?;
        self.values[of.0].gradient = Some(id);
        Ok(id)
    }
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
