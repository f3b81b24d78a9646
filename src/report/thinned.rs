//! As much of a history as its page can show, so that memory does not grow with a run's length.

use super::Record;

/// The most records that are kept of each kind. After halving, a chart still has all its points.
const MOST_RECORDS: usize = 800;

/// For each kind of record: every n-th, where n doubles as needed, and the last.
#[derive(Default)]
pub(super) struct ThinnedHistory([Kind; 3]);

#[derive(Default)]
struct Kind {
    /// Each record with its position among all of its kind.
    kept: Vec<(usize, Record)>,
    halvings: u32,
}

impl ThinnedHistory {
    pub fn push(&mut self, record: Record) {
        let Kind { kept, halvings } = &mut self.0[record.over as usize];
        let number = kept.last().map_or(0, |(last, _)| last + 1);
        *halvings += u32::from(number == MOST_RECORDS << *halvings);
        kept.retain(|(number, _)| number.is_multiple_of(1 << *halvings));
        kept.push((number, record));
    }

    /// The records of all kinds, in the order of their batches.
    pub fn records(&self) -> Vec<Record> {
        let kept = self.0.iter().flat_map(|kind| &kind.kept);
        let mut records: Vec<Record> = kept.map(|(_, record)| record.clone()).collect();
        records.sort_by_key(|record| record.batches);
        records
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Metrics;
    use crate::report::history::RecordKind;

    #[test]
    fn a_long_history_is_thinned_evenly_and_keeps_its_ends_and_its_rare_records() {
        let (mut thinned, metrics) =
            (ThinnedHistory::default(), Metrics { rows: 1, ..Metrics::default() });
        for batch in 0..5000 {
            thinned.push(Record::new(RecordKind::Window, 0, batch, &metrics, 1.0));
            if batch == 1001 {
                thinned.push(Record::new(RecordKind::Eval, 0, batch, &metrics, 1.0));
            }
        }
        let mut expected: Vec<u64> = (0..5000).step_by(8).chain([1001, 4999]).collect();
        expected.sort_unstable();
        assert_eq!(thinned.records().iter().map(|it| it.batches).collect::<Vec<_>>(), expected);
    }
}
