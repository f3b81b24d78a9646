//! What an op's CPU kernels see of a batch.

use oxteam_base::{Batch, Tensor};

use crate::device::matmul::{Epilogue, Multiplier, Precision};
use crate::params::{Lookup, Replica, WorkingSet};

/// Where a scope keeps a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Slot(usize),
    Param(usize),
    Table(usize),
    Buffer(usize),
}

impl Location {
    pub fn slot(self) -> Option<usize> {
        if let Self::Slot(slot) = self { Some(slot) } else { None }
    }

    pub fn buffer(self) -> Option<usize> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

/// Everything that kernels read.
pub(crate) struct Values {
    pub batch: Batch,
    pub tables: Vec<WorkingSet>,
    pub params: Vec<Replica>,
    pub buffers: Vec<Tensor>,
}

impl Values {
    #[inline]
    pub fn at(&self, location: Location) -> &Tensor {
        match location {
            Location::Slot(slot) => &self.batch.columns[slot],
            Location::Param(param) => &self.params[param].tensor,
            Location::Table(table) => &self.tables[table].rows,
            Location::Buffer(buffer) => &self.buffers[buffer],
        }
    }
}

/// A scope's working memory for kernels.
pub(crate) struct Scratch {
    floats: Vec<f32>,
    /// What ops keep from one of their kernels to the next, by their addresses.
    kept: Vec<(usize, Vec<f32>)>,
    pub multiplier: Multiplier,
}

impl Scratch {
    pub fn new(precision: Precision) -> Self {
        let mut multiplier = Multiplier::default();
        multiplier.precision = precision;
        Self { floats: Vec::new(), kept: Vec::new(), multiplier }
    }

    /// `len` floats and the multiplier, borrowed together.
    pub fn split(&mut self, len: usize) -> (&mut [f32], &mut Multiplier) {
        if self.floats.len() < len {
            self.floats.resize(len, 0.0);
        }
        (&mut self.floats[..len], &mut self.multiplier)
    }
}

/// The values of one batch that a kernel may read.
pub struct Step<'a> {
    pub(crate) values: &'a Values,
    pub(crate) inputs: &'a [Location],
    /// The forward output and its gradient, in a backward kernel.
    pub(crate) backward: Option<(Location, Location)>,
    pub(crate) scratch: &'a mut Scratch,
    /// Whether the step computes gradients.
    pub(crate) training: bool,
    /// The next task's work, if the op [does it](crate::Op::applies_epilogue) in passing.
    pub(crate) epilogue: Epilogue<'a>,
}

oxteam_base::opaque_debug!(Step<'a>);

impl<'a> Step<'a> {
    /// An input: first the layer's own, then its parameters in the order of their declaration.
    ///
    /// # Panics
    /// If there is no such input.
    #[inline]
    pub fn input(&self, index: usize) -> &'a Tensor {
        self.values.at(self.inputs[index])
    }

    /// What `forward` computed. Empty outside `backward`.
    #[inline]
    pub fn output(&self) -> &'a [f32] {
        self.backward.map_or(&[], |(output, _)| self.values.at(output).floats())
    }

    /// The gradient of the loss with respect to the output. Empty outside `backward`.
    #[inline]
    pub fn output_gradient(&self) -> &'a [f32] {
        self.backward.map_or(&[], |(_, gradient)| self.values.at(gradient).floats())
    }

    /// Working memory that lasts for this call, and holds stale values.
    pub fn scratch(&mut self, len: usize) -> &mut [f32] {
        self.scratch.split(len).0
    }

    /// Gives `kernel` the floats that `op` has left in this scope, which are none at first.
    pub(crate) fn with_kept<T, R>(
        &mut self,
        op: &T,
        kernel: impl FnOnce(&mut Self, &mut Vec<f32>) -> R,
    ) -> R {
        let (address, all) = (std::ptr::from_ref(op).addr(), &mut self.scratch.kept);
        let place = all.iter().position(|(owner, _)| *owner == address).unwrap_or_else(|| {
            all.push((address, Vec::new()));
            all.len() - 1
        });
        let mut kept = std::mem::take(&mut all[place].1);
        let result = kernel(self, &mut kept);
        self.scratch.kept[place].1 = kept;
        result
    }

    /// The floats of all inputs before this one.
    pub(crate) fn floats_before(&self, input: usize) -> usize {
        (0..input).map(|earlier| self.input(earlier).floats().len()).sum()
    }

    /// For each id of the input `slot`, its position among the rows pulled from the input `table`.
    #[inline]
    pub(crate) fn lookup(&self, slot: usize, table: usize) -> Lookup<'a> {
        match (self.inputs[slot], self.inputs[table]) {
            (Location::Slot(slot), Location::Table(table)) => {
                self.values.tables[table].lookup(slot, &self.values.batch.columns[slot])
            }
            _ => unreachable!("the program gives a table's layer nothing but slots"),
        }
    }
}
