//! One pass over a dataset, which counts what each slot holds.

use oxteam_base::{Batch, Cancel, Result, Tensor, mix64, run_scoped};
use oxteam_dataset::{Dataset, Tally};

/// HyperLogLog with this many registers is within about 1.6% of the true count.
const REGISTERS: usize = 4096;

pub(super) struct DataScan {
    pub files: usize,
    pub stored_bytes: Option<u64>,
    pub tally: Tally,
    pub totals: Totals,
}

#[derive(Clone, Default)]
pub(super) struct Totals {
    pub rows: u64,
    /// The size of the rows' instance ids and contents.
    pub text_bytes: u64,
    pub slots: Vec<SlotTotals>,
}

#[derive(Clone, Default)]
pub(super) struct SlotTotals {
    pub values: u64,
    pub empty_rows: u64,
    pub most_in_a_row: usize,
    /// The least and the greatest float, and the sum of all.
    pub floats: Option<(f32, f32, f64)>,
    pub greatest_id: u64,
    pub ids: HyperLogLog,
}

impl DataScan {
    pub fn run(dataset: &mut Dataset, cancel: &Cancel) -> Result<Self> {
        let (files, stored_bytes) = (dataset.paths().len(), dataset.stored_bytes());
        let (slots, readers) = (dataset.schema().slots().to_vec(), dataset.schema().readers());
        let empty = Totals { slots: vec![SlotTotals::default(); slots.len()], ..Totals::default() };
        let mut shares = vec![empty; readers];
        let pass = dataset.open(0, cancel)?;
        let count = |totals: &mut Totals| {
            let (mut reader, mut batch) = (pass.reader(), Batch::new(&slots));
            while reader.read(&mut batch)? {
                totals.rows += batch.rows() as u64;
                totals.text_bytes +=
                    (batch.ins_ids.bytes.len() + batch.contents.bytes.len()) as u64;
                for (slot, column) in totals.slots.iter_mut().zip(&batch.columns) {
                    slot.add(column);
                }
            }
            Ok(())
        };
        // Readers wait for their input and for one another, so they cannot be jobs of the pool.
        run_scoped(cancel, "reader", shares.iter_mut().map(|share| || count(share)))?;
        let totals = shares.into_iter().reduce(Totals::merge).unwrap_or_default();
        Ok(Self { files, stored_bytes, tally: pass.finish(totals.rows)?, totals })
    }
}

impl Totals {
    fn merge(mut self, other: Self) -> Self {
        self.rows += other.rows;
        self.text_bytes += other.text_bytes;
        for (mine, theirs) in self.slots.iter_mut().zip(&other.slots) {
            mine.values += theirs.values;
            mine.empty_rows += theirs.empty_rows;
            mine.most_in_a_row = mine.most_in_a_row.max(theirs.most_in_a_row);
            if let Some(floats) = theirs.floats {
                mine.add_floats(floats);
            }
            mine.greatest_id = mine.greatest_id.max(theirs.greatest_id);
            mine.ids.merge(&theirs.ids);
        }
        self
    }
}

impl SlotTotals {
    fn add(&mut self, column: &Tensor) {
        for count in (0..column.rows()).map(|row| column.row_range(row).len()) {
            self.values += count as u64;
            self.empty_rows += u64::from(count == 0);
            self.most_in_a_row = self.most_in_a_row.max(count);
        }
        column.floats().iter().for_each(|x| self.add_floats((*x, *x, f64::from(*x))));
        for id in column.ids() {
            self.greatest_id = self.greatest_id.max(*id);
            self.ids.add(*id);
        }
    }

    fn add_floats(&mut self, (least, greatest, sum): (f32, f32, f64)) {
        let so_far = self.floats.unwrap_or((f32::INFINITY, f32::NEG_INFINITY, 0.0));
        self.floats = Some((so_far.0.min(least), so_far.1.max(greatest), so_far.2 + sum));
    }
}

/// Estimates the number of distinct ids. It is empty until the first is added.
#[derive(Clone, Default)]
pub(super) struct HyperLogLog(Vec<u8>);

impl HyperLogLog {
    fn add(&mut self, id: u64) {
        self.0.resize(REGISTERS, 0);
        let hash = mix64(!id);
        let register = &mut self.0[hash as usize % REGISTERS];
        *register = (*register).max(hash.leading_zeros() as u8 + 1);
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(mine, theirs)| *mine = (*mine).max(*theirs));
    }

    pub fn count(&self) -> f64 {
        if self.0.is_empty() {
            return 0.0;
        }
        let all = self.0.len() as f64;
        let unused = self.0.iter().filter(|rank| **rank == 0).count() as f64;
        let sum: f64 = self.0.iter().map(|rank| 0.5f64.powi((*rank).into())).sum();
        let estimate = 0.7211 * all * all / sum;
        // Few ids are counted better by the registers that they have left unused.
        let is_few = estimate < 2.5 * all && unused > 0.0;
        if is_few { (all * (all / unused).ln()).round() } else { estimate.round() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distinct_ids_are_counted_within_a_few_percent() {
        for count in [1, 50, 3000, 200_000] {
            let mut distinct = HyperLogLog::default();
            (0..2 * count).for_each(|id| distinct.add(id / 2));
            assert!(
                (distinct.count() / count as f64 - 1.0).abs() < 0.05,
                "{count}: {}",
                distinct.count()
            );
        }
    }
}
