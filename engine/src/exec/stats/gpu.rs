//! A GPU scope's statistics, which stay on the device until they are asked for.
//!
//! Each metric appends to a buffer: AUC two words for each row, and the others one sum for each
//! batch. The host adds them to the same `Stats` that a CPU scope fills, with the same guarantees.

use oxteam_base::{Batch, Result};

use super::{MetricState, groups_of};
use crate::desc::MetricOp;
use crate::device::cuda::{Memory, Queue, View};
use crate::exec::Stats;
use crate::graph::{Program, Role, ValueId};

/// The words in a buffer. When one is full, the host waits for the GPU and empties it.
const AUC_WORDS: usize = 1 << 21;
const SUM_WORDS: usize = 1 << 14;

/// The total or the buckets that a buffer goes into.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Loss,
    Metric(usize),
    Labels(usize),
    Weights(usize),
}

struct MetricBuffer {
    op: MetricOp,
    inputs: Vec<ValueId>,
    weights: Option<ValueId>,
    target: Target,
    memory: Option<Memory>,
    capacity: usize,
    used: usize,
    /// The number of terms in the sums that it holds.
    terms: u64,
    /// For GAUC, the group of each row, which never leaves the host.
    groups: Vec<Option<u64>>,
}

pub(crate) struct MetricBuffers(Vec<MetricBuffer>);

impl MetricBuffers {
    pub fn new(program: &Program) -> Self {
        let new = |op, inputs: &[ValueId], weights, target| {
            let (inputs, groups) = (inputs.to_vec(), Vec::new());
            MetricBuffer {
                op,
                inputs,
                weights,
                target,
                memory: None,
                capacity: 0,
                used: 0,
                terms: 0,
                groups,
            }
        };
        let mut all = Vec::new();
        for (index, metric) in
            program.metrics.iter().enumerate().filter(|(_, it)| !it.inputs.is_empty())
        {
            let weights = metric.weights();
            all.push(new(metric.op, &metric.inputs, weights, Target::Metric(index)));
            if let Some(weights) = weights
                && !matches!(metric.op, MetricOp::Auc | MetricOp::Gauc)
            {
                all.push(new(MetricOp::Sum, &[weights], None, Target::Weights(index)));
            }
            if MetricState::new(metric).labels.is_some() {
                all.push(new(MetricOp::Sum, &metric.inputs[1..2], weights, Target::Labels(index)));
            }
        }
        all.extend(program.loss.map(|loss| new(MetricOp::Mean, &[loss], None, Target::Loss)));
        Self(all)
    }

    /// Queues a batch's entries, and a copy of its loss's sum to the address `loss_copy`.
    pub fn record(
        &mut self,
        (program, batch): (&Program, &Batch),
        queue: &Queue,
        view: impl Fn(ValueId) -> View,
        loss_copy: u64,
        stats: &mut Stats,
    ) -> Result<()> {
        for buffer in &mut self.0 {
            let (values, labels) =
                (view(buffer.inputs[0]), buffer.inputs.get(1).copied().map(&view));
            let (terms, labels) = (labels.unwrap_or(values).len, labels.unwrap_or_default());
            let weights = buffer.weights.map(&view).unwrap_or_default();
            let is_area = matches!(buffer.op, MetricOp::Auc | MetricOp::Gauc);
            let (words, usual) = if is_area { (2 * terms, AUC_WORDS) } else { (1, SUM_WORDS) };
            if buffer.used + words > buffer.capacity {
                buffer.drain(queue, stats)?;
            }
            if words > buffer.capacity {
                buffer.memory = Some(queue.allocate(8 * usual.max(words))?);
                buffer.capacity = usual.max(words);
            }
            let entry = buffer.memory.as_ref().map_or(0, Memory::address) + 8 * buffer.used as u64;
            let (op, copy) =
                (buffer.op as u32, if buffer.target == Target::Loss { loss_copy } else { 0 });
            match is_area {
                true => queue.run(
                    "metric_auc",
                    terms,
                    &[&terms, &values, &values.width, &labels, &weights, &entry],
                ),
                false => queue.run(
                    "metric_sum",
                    1,
                    &[&terms, &op, &values, &values.width, &labels, &weights, &entry, &copy],
                ),
            }?;
            if let (MetricOp::Gauc, Some(Role::Slot(slot))) =
                (buffer.op, buffer.inputs.get(2).map(|id| program.role(*id)))
            {
                buffer.groups.extend(groups_of(&batch.columns[slot]));
            }
            buffer.used += words;
            buffer.terms += terms as u64;
        }
        Ok(())
    }

    /// Waits for the device, and moves everything into `stats`.
    pub fn drain(&mut self, queue: &Queue, stats: &mut Stats) -> Result<()> {
        self.0.iter_mut().try_for_each(|buffer| buffer.drain(queue, stats))
    }
}

impl MetricBuffer {
    fn drain(&mut self, queue: &Queue, stats: &mut Stats) -> Result<()> {
        let (Some(memory), 1..) = (&self.memory, self.used) else { return Ok(()) };
        let mut words = vec![0u64; std::mem::take(&mut self.used)];
        queue.read(&mut words, memory.address())?;
        let terms = std::mem::take(&mut self.terms);
        let sums = || words.iter().map(|sum| f64::from_bits(*sum));
        let total = match (self.target, self.op) {
            (Target::Metric(index), MetricOp::Auc | MetricOp::Gauc) => {
                let mut groups = self.groups.drain(..);
                for [entry, row] in words.as_chunks().0 {
                    let group = groups.next().flatten();
                    stats.metrics[index].add_ranked(group, *entry, bytemuck::cast(*row));
                }
                return Ok(());
            }
            (Target::Weights(index), _) => {
                let MetricState { total, labels, .. } = &mut stats.metrics[index];
                [total]
                    .into_iter()
                    .chain(labels)
                    .for_each(|total| total.add_weights(sums(), terms));
                return Ok(());
            }
            (Target::Metric(index), _) => &mut stats.metrics[index].total,
            (Target::Labels(index), _) => stats.metrics[index].labels.get_or_insert_default(),
            (Target::Loss, _) => &mut stats.loss,
        };
        sums().for_each(|sum| total.sum.add(sum));
        total.count += terms;
        Ok(())
    }
}
