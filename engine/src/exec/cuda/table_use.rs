//! Where a plan looks ids up. On a GPU, the tables' kernels do the work of all embedding layers.

use crate::exec::Plan;
use crate::graph::{Location, Pooling, Views};

/// One slot of one embedding layer.
pub(super) struct TableUse {
    pub slot: usize,
    pub pooling: Pooling,
    /// The layer's output, the slot's first column there, and the output's gradient.
    output: usize,
    column: usize,
    pub gradient: Option<usize>,
}

impl TableUse {
    /// Every use of a table in a plan.
    pub fn all(plan: &Plan, table: usize) -> Vec<Self> {
        let dim = plan.program.tables[table].1.desc.dim;
        let mut uses = Vec::new();
        for task in
            plan.tasks.iter().filter(|task| task.inputs.last() == Some(&Location::Table(table)))
        {
            let (pooling, gradient) = (
                task.node.op.pooling().unwrap_or(Pooling::Sum),
                plan.gradient_buffer(task.node.result),
            );
            uses.extend(task.inputs.iter().enumerate().filter_map(|(index, input)| match input {
                Location::Slot(slot) => Some(Self {
                    slot: *slot,
                    pooling,
                    output: task.buffer,
                    column: index * dim,
                    gradient,
                }),
                _ => None,
            }));
        }
        uses
    }

    /// The addresses of its first output and of that output's gradient, which is 0 if it has none.
    pub fn addresses(&self, views: &Views) -> [u64; 2] {
        let start = |buffer: usize| views.buffers[buffer].starting_at(self.column).address;
        [start(self.output), self.gradient.map_or(0, start)]
    }

    /// The floats from one of its outputs to the next.
    pub fn stride(&self, views: &Views, dim: usize) -> u32 {
        (if self.pooling == Pooling::None { dim } else { views.buffers[self.output].width }) as u32
    }

    /// Under max pooling, it records in a word for each output element which item gave that.
    pub fn winner_words(&self, rows: usize, dim: usize) -> usize {
        if self.pooling == Pooling::Max { rows * dim } else { 0 }
    }
}
