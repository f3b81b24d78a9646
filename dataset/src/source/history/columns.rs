//! Filling the slots that are made from a log: histories, targets and candidates.

use std::ops::Range;

use oxteam_base::{Batch, Dtype, Origin, Tensor};

use super::catalogue::{Catalogue, push_bits};
use super::events::NO_VALUE;
use super::examples::Entry;
use crate::schema::{Derived, HistoryLayout, HistoryTask};

/// What a batch's derived slots are made from.
#[derive(Default)]
pub(crate) struct Contents {
    /// All histories, and where each row's ends.
    pub(super) entries: Vec<Entry>,
    pub(super) ends: Vec<usize>,
    /// For each entry, each of its event's features: an id, or the bits of a float.
    pub(super) event_values: Vec<u64>,
    /// For each query, the number of its target.
    pub(super) targets: Vec<Option<u32>>,
    /// The candidates' numbers, in ascending order.
    pub(super) candidates: Vec<u32>,
    /// How many of them were drawn at random, if they are not the whole catalogue.
    pub(super) drawn: usize,
    pub(super) labels: Vec<f32>,
    /// The number of each entry's item.
    numbers: Vec<Option<u32>>,
}

impl Contents {
    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.ends.clear();
        self.event_values.clear();
        self.targets.clear();
        self.candidates.clear();
        self.labels.clear();
    }

    fn histories(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().scan(0, |start, end| Some(std::mem::replace(start, *end)..*end))
    }

    /// Gives each query of the rows so far no target.
    pub(super) fn without_targets(&mut self, task: HistoryTask) {
        let queries =
            if task == HistoryTask::Sequence { self.entries.len() } else { self.ends.len() };
        self.targets.resize(queries, None);
    }

    /// Fills the empty derived columns of a batch.
    pub(super) fn write(
        &mut self,
        layout: &HistoryLayout,
        catalogue: &Catalogue,
        batch: &mut Batch,
    ) {
        self.numbers.clear();
        if !layout.features.is_empty() {
            self.numbers.extend(self.entries.iter().map(|entry| catalogue.number_of(entry.item)));
        }
        let (rows, targets) = (self.ends.len(), self.targets.iter().flatten().count());
        for (derived, column) in layout.derived.iter().zip(&mut batch.columns[layout.own_slots..]) {
            let candidates = self.candidates.iter().map(|number| *number as usize);
            match *derived {
                Derived::History(None) => {
                    column.ids_mut().extend(self.entries.iter().map(|it| it.item))
                }
                Derived::History(Some(feature)) => self
                    .numbers
                    .iter()
                    .for_each(|number| push_feature(column, catalogue, feature, *number)),
                Derived::Event(feature) => push_bits(
                    column,
                    self.event_values.iter().skip(feature).step_by(layout.event_features.len()),
                ),
                Derived::Seconds => {
                    for history in self.histories().map(|range| &self.entries[range]) {
                        let since_first =
                            |it: &Entry| (it.time - history[0].time) / per_second(history[0].time);
                        column
                            .floats_mut()
                            .extend(history.iter().map(|it| since_first(it).min(1e30) as f32));
                    }
                }
                Derived::Candidates(None) => {
                    column.ids_mut().extend(candidates.map(|it| catalogue.ids[it]))
                }
                Derived::Candidates(Some(feature)) => self
                    .candidates
                    .iter()
                    .for_each(|it| push_feature(column, catalogue, feature, Some(*it))),
                Derived::LogQ => column
                    .floats_mut()
                    .extend(candidates.map(|it| self.log_q(catalogue, it, targets))),
                Derived::Next => {
                    let place =
                        |target: u32| self.candidates.partition_point(|it| *it < target) as f32;
                    column.floats_mut().extend(self.targets.iter().map(|it| it.map_or(-1.0, place)))
                }
                Derived::NextWeight => column
                    .floats_mut()
                    .resize(self.targets.len(), rows as f32 / targets.max(1) as f32),
                Derived::Label => {
                    column.floats_mut().extend(&self.labels);
                    column.floats_mut().resize(rows, 1.0);
                }
            }
            // A slot's items belong to rows, so all candidates are the first row's.
            let is_shared = matches!(derived, Derived::Candidates(_) | Derived::LogQ);
            if column.offsets().is_some() {
                let ends = self
                    .ends
                    .iter()
                    .map(|end| if is_shared { self.candidates.len() } else { *end });
                column.offsets_mut().extend(ends.map(|end| end as u32));
            }
        }
    }

    /// An item is a candidate unless it is none of the `targets`, and none of those drawn.
    fn log_q(&self, catalogue: &Catalogue, item: usize, targets: usize) -> f32 {
        let share = catalogue.counts[item].max(1) as f64 / (catalogue.total + 1) as f64;
        let each_draw = 1.0 / (catalogue.len() as f64).max(2.0);
        let absent = targets.max(1) as f64 * (-share.min(0.5)).ln_1p()
            + self.drawn as f64 * (-each_draw).ln_1p();
        (-absent.exp_m1()).ln() as f32
    }
}

/// From 1973 on, the size of a count since 1970 tells its unit.
pub(super) fn per_second(time: f64) -> f64 {
    [1e9, 1e6, 1e3].into_iter().find(|unit| time >= 1e8 * unit).unwrap_or(1.0)
}

fn push_feature(column: &mut Tensor, catalogue: &Catalogue, feature: usize, item: Option<u32>) {
    let (all, width) = (&catalogue.features[feature].1, column.width());
    match (column.dtype(), item.map(|item| all.row_range(item as usize))) {
        (Dtype::F32, Some(own)) => column.floats_mut().extend_from_slice(&all.floats()[own]),
        (Dtype::F32, None) => column.floats_mut().extend(std::iter::repeat_n(0.0, width)),
        (_, own) => column.ids_mut().push(own.map_or(NO_VALUE, |own| all.ids()[own.start])),
    }
}

/// Gives the last row of a batch another item, with that item's features.
pub(super) fn replace_item(
    layout: &HistoryLayout,
    catalogue: &Catalogue,
    item: u32,
    batch: &mut Batch,
    row: usize,
) {
    let own = &mut batch.columns[layout.item];
    own.truncate(row);
    own.ids_mut().push(catalogue.ids[item as usize]);
    own.end_row();
    for (number, feature) in layout.features.iter().enumerate() {
        let column = &mut batch.columns[feature.column];
        if feature.place == 0 {
            column.truncate(row);
        }
        let is_absent = catalogue.features[number].1.ids().get(item as usize) == Some(&NO_VALUE);
        if !(is_absent && column.offsets().is_some()) {
            push_feature(column, catalogue, number, Some(item));
        }
        if feature.place + 1 == feature.places {
            column.end_row();
        }
    }
}

/// Makes a batch of one empty row, whose candidates are these items.
pub(super) fn fill_with_items(
    (layout, catalogue): (&HistoryLayout, &Catalogue),
    items: Range<usize>,
    contents: &mut Contents,
    batch: &mut Batch,
) {
    contents.clear();
    contents.ends.push(0);
    contents.without_targets(layout.desc.task);
    contents.candidates.extend(items.map(|item| item as u32));
    batch.columns[..layout.own_slots].iter_mut().for_each(|column| column.write_placeholder(0));
    batch.origins.push(Origin { file: u32::MAX, line: batch.number + 1, number: batch.number });
    contents.write(layout, catalogue, batch);
}
