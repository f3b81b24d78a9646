//! A GPU scope's statistics, which stay on the device until they are asked for.
//!
//! Each metric appends to a journal: AUC a word per row, and the others a sum per batch. The host
//! reads a journal into the same tallies that a CPU scope fills, so both give the same guarantees.

use oxteam_base::Result;

use super::{Stats, Total};
use crate::cuda::{Lane, Memory, View};
use crate::{MetricOp, Program, ValueId};

/// Words per journal, and so for AUC the rows between two waits for the device.
const AUC_WORDS: usize = 1 << 20;
const SUM_WORDS: usize = 1 << 14;

struct Journal {
    op: MetricOp,
    memory: Option<Memory>,
    capacity: usize,
    used: usize,
    /// The terms behind the sums that it holds.
    terms: u64,
}

/// One journal per metric, then one for the loss.
pub(crate) struct Journals(Vec<Journal>);

impl Journals {
    pub fn new(program: &Program) -> Self {
        let ops = program
            .metrics
            .iter()
            .map(|metric| metric.op)
            .chain(program.loss.map(|_| MetricOp::Mean));
        Self(ops.map(|op| Journal { op, memory: None, capacity: 0, used: 0, terms: 0 }).collect())
    }

    /// Queues a batch's entries, and a copy of its loss's sum to the address `loss_copy`.
    pub fn record(
        &mut self,
        program: &Program,
        lane: &Lane,
        view: impl Fn(ValueId) -> View,
        loss_copy: u64,
        stats: &mut Stats,
    ) -> Result<()> {
        let metrics = program.metrics.iter().map(|metric| (&metric.inputs[..], 0));
        for (index, (inputs, copy)) in metrics
            .chain(program.loss.iter().map(|loss| (std::slice::from_ref(loss), loss_copy)))
            .enumerate()
            .filter(|(_, (inputs, _))| !inputs.is_empty())
        {
            let (values, labels) =
                (view(inputs[0]), inputs.get(1).map(|label| view(*label)).unwrap_or_default());
            let journal = &mut self.0[index];
            let terms = if inputs.len() == 1 { values.len } else { labels.len };
            let (words, usual) =
                if journal.op == MetricOp::Auc { (terms, AUC_WORDS) } else { (1, SUM_WORDS) };
            if journal.used + words > journal.capacity {
                journal.drain(lane, stats, index)?;
            }
            if words > journal.capacity {
                journal.memory = Some(lane.allocate(8 * usual.max(words))?);
                journal.capacity = usual.max(words);
            }
            let entry =
                journal.memory.as_ref().map_or(0, Memory::address) + 8 * journal.used as u64;
            match journal.op {
                MetricOp::Auc => lane.run(
                    "metric_auc",
                    terms,
                    &[&terms, &values, &values.width, &labels, &entry],
                )?,
                op => lane.run(
                    "metric_sum",
                    1,
                    &[&terms, &(op as u32), &values, &values.width, &labels, &entry, &copy],
                )?,
            }
            journal.used += words;
            journal.terms += terms as u64;
        }
        Ok(())
    }

    /// Waits for the device, and moves everything into `stats`.
    pub fn drain(&mut self, lane: &Lane, stats: &mut Stats) -> Result<()> {
        self.0
            .iter_mut()
            .enumerate()
            .try_for_each(|(index, journal)| journal.drain(lane, stats, index))
    }
}

impl Journal {
    fn drain(&mut self, lane: &Lane, stats: &mut Stats, index: usize) -> Result<()> {
        let Some(memory) = self.memory.as_ref().filter(|_| self.used > 0) else { return Ok(()) };
        let mut words = vec![0u64; std::mem::take(&mut self.used)];
        lane.read(&mut words, memory.address())?;
        let terms = std::mem::take(&mut self.terms);
        let total: &mut Total = match stats.metrics.get_mut(index) {
            Some(tally) if self.op == MetricOp::Auc => {
                words.into_iter().for_each(|entry| tally.auc.add_entry(entry));
                return Ok(());
            }
            Some(tally) => &mut tally.total,
            None => &mut stats.loss,
        };
        words.into_iter().for_each(|sum| total.sum.add(f64::from_bits(sum)));
        total.count += terms;
        Ok(())
    }
}
