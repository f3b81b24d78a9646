//! Sorting more records than fit in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;

use bytemuck::Pod;
use oxteam_base::{Cancel, Result};
use parking_lot::Mutex;

use super::spool::Spool;

/// The size of a sorted run, and of the piece that a merge holds of each.
const RUN_BYTES: usize = if cfg!(test) { 64 << 10 } else { 32 << 20 };
const PIECE_BYTES: usize = RUN_BYTES / 1024;

/// Any number of threads add records. The one that completes a run sorts it, outside any lock.
pub(super) struct Sorter<T> {
    unsorted: Mutex<Vec<T>>,
    runs: Mutex<(Spool, Vec<Range<u64>>)>,
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self { unsorted: Mutex::default(), runs: Mutex::default() }
    }
}

impl<T: Pod + Ord> Sorter<T> {
    pub fn add(&self, records: &[T]) -> Result<()> {
        let mut unsorted = self.unsorted.lock();
        unsorted.extend_from_slice(records);
        if size_of_val(&unsorted[..]) < RUN_BYTES {
            return Ok(());
        }
        let run = std::mem::take(&mut *unsorted);
        drop(unsorted);
        self.write_run(run)
    }

    fn write_run(&self, mut run: Vec<T>) -> Result<()> {
        run.sort_unstable();
        let (spool, runs) = &mut *self.runs.lock();
        runs.push(spool.len::<T>()..spool.len::<T>() + run.len() as u64);
        spool.append(&run)
    }

    /// Gives `take` all records in order.
    pub fn drain(self, cancel: &Cancel, mut take: impl FnMut(T) -> Result<()>) -> Result<()> {
        self.write_run(std::mem::take(&mut *self.unsorted.lock()))?;
        let (spool, runs) = self.runs.into_inner();
        // Each run's records that are still to be read, and a reversed piece of those before them.
        let mut runs: Vec<(Range<u64>, Vec<T>)> =
            runs.into_iter().map(|it| (it, Vec::new())).collect();
        let next = |(left, piece): &mut (Range<u64>, Vec<T>)| -> Result<Option<T>> {
            if piece.is_empty() {
                let count =
                    (left.end - left.start).min(PIECE_BYTES.div_ceil(size_of::<T>()) as u64);
                cancel.check().and_then(|()| spool.read(left.start, count as usize, piece))?;
                left.start += count;
                piece.reverse();
            }
            Ok(piece.pop())
        };
        let mut heads = BinaryHeap::new();
        for (number, run) in runs.iter_mut().enumerate() {
            heads.extend(next(run)?.map(|record| Reverse((record, number))));
        }
        while let Some(mut least) = heads.peek_mut() {
            let Reverse((record, number)) = *least;
            take(record)?;
            match next(&mut runs[number])? {
                Some(record) => *least = Reverse((record, number)),
                None => _ = PeekMut::pop(least),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_in_order_from_many_runs_on_disk() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in [0, 1, 300_000] {
            let mut all: Vec<u64> = (0..count).map(|_| rng.u64(..100_000)).collect();
            let (sorter, mut sorted) = (Sorter::default(), Vec::new());
            all.chunks(777).for_each(|part| sorter.add(part).unwrap());
            let take = |record| {
                sorted.push(record);
                Ok(())
            };
            sorter.drain(&Cancel::default(), take).unwrap();
            all.sort_unstable();
            assert_eq!(sorted, all);
        }
    }
}
