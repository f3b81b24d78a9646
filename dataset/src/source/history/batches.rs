//! The batches of one pass over a log's examples, or over its catalogue.

use std::sync::Arc;

use oxteam_base::{Batch, Error, Origin, Result};

use super::catalogue::Catalogue;
use super::columns::{Contents, fill_with_items, replace_item};
use super::events::NO_VALUE;
use super::examples::{Example, Examples, Histories};
use crate::bad_rows::{BadRows, Tally};
use crate::order::{Permutation, derive_key};
use crate::schema::{HistoryLayout, HistoryTask, ItemFeature, Schema};
use crate::source::{BatchSource, Counted, Position, Scratch};

/// A target's place among the candidates is a float, which counts exactly up to here.
const MOST_CANDIDATES: usize = 1 << 24;

/// One reader's buffers.
#[derive(Default)]
pub(crate) struct HistoryBuffers {
    contents: Contents,
    examples: Vec<Example>,
    words: Vec<u32>,
}

pub(crate) struct HistorySource {
    schema: Arc<Schema>,
    histories: Arc<Histories>,
    kind: Examples,
    /// The rows for each example: itself, and any with a random item.
    copies: usize,
    rows: usize,
    order: Permutation,
    /// Decides the random items.
    key: u64,
    tally: Tally,
}

impl HistorySource {
    pub fn new(
        schema: Arc<Schema>,
        (histories, kind): (Arc<Histories>, Examples),
        shuffle: Option<u64>,
        key: u64,
    ) -> Result<Self> {
        let (desc, items) = (&schema.layout()?.desc, histories.catalogue.len());
        if desc.retrieves()
            && desc.negatives.is_none()
            && items > MOST_CANDIDATES
            && !histories.is_scored
        {
            let problem = format!(
                "the log has {items} items, too many for every batch; set this key, for example to 4096"
            );
            return Err(Error::config(problem).at("dataset.history.negatives"));
        }
        let is_told_apart = !desc.retrieves() && !histories.is_scored && items > 1;
        let copies = 1 + if is_told_apart { desc.negatives.unwrap_or(0) } else { 0 };
        let rows = histories.count(kind) * copies as u64;
        if rows == 0 {
            return Err(Error::data(match kind {
                Examples::Main if histories.is_scored => "the log has no rows",
                Examples::Main => {
                    "no user has enough events to train on; check dataset.history.user, or hold fewer events out"
                }
                Examples::HeldOut => {
                    "no event is held out; raise eval.holdout, or give a log with more events of each user"
                }
                Examples::Last => "no user has two events, so eval.last_item holds none out",
            }));
        }
        // A stretch of a sequence stands for all its events, as a merged row does.
        let tally = match (kind, histories.main_events.max(rows)) {
            (Examples::Main, used) => Tally {
                read: used + histories.tally.skipped(),
                used: used - rows,
                ..histories.tally.clone()
            },
            _ => Tally { read: rows, ..Tally::default() },
        };
        let (rows, order) = (rows as usize, Permutation::new(rows as usize, shuffle));
        Ok(Self { schema, histories, kind, copies, rows, order, key, tally })
    }

    /// A random item's number, below `count`.
    fn draw(&self, place: u64, count: usize) -> u32 {
        ((u128::from(derive_key(self.key, place)) * count as u128) >> 64) as u32
    }

    fn add_row(
        &self,
        layout: &HistoryLayout,
        at: usize,
        buffers: &mut HistoryBuffers,
        batch: &mut Batch,
    ) -> Result<()> {
        let (Histories { catalogue, rows, entries, examples, is_scored, .. }, own) =
            (&*self.histories, self.order.at(at));
        let HistoryBuffers { contents, examples: one, words } = buffers;
        one.clear();
        examples[self.kind as usize].read((own / self.copies) as u64, 1, one)?;
        let (Example { row, item, start, end, .. }, first) = (one[0], contents.entries.len());
        entries.read(start, (end - start) as usize, &mut contents.entries)?;
        contents.ends.push(contents.entries.len());
        // All targets of a stretch share the row's slots, so these must be the earliest.
        let earliest =
            contents.entries.get(first).filter(|_| layout.desc.task == HistoryTask::Sequence);
        earliest.map_or(row, |it| it.row).unpack(rows, words, layout.own_slots, batch)?;
        for entry in contents.entries[first..].iter().filter(|_| !layout.event_features.is_empty())
        {
            let parts = entry.row.parts(rows, words)?;
            let value =
                |feature: &ItemFeature| match parts.clone().nth(feature.column).unwrap_or_default()
                {
                    &[a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
                    id => id.try_into().map_or(NO_VALUE, u64::from_ne_bytes),
                };
            contents.event_values.extend(layout.event_features.iter().map(value));
        }

        let target = catalogue.number_of(item).filter(|_| !is_scored);
        if let (2.., Some(target)) = (self.copies, target) {
            let (is_real, other) =
                (own.is_multiple_of(self.copies), self.draw(own as u64, catalogue.len() - 1));
            // The real item's features also come from the catalogue, lest they tell the two apart.
            let shown = if is_real { target } else { other + u32::from(other >= target) };
            replace_item(layout, catalogue, shown, batch, batch.rows());
            contents.labels.push(is_real.into());
        }
        batch.origins.push(Origin { file: row.file, line: row.line, number: at as u64 });
        match layout.desc.task {
            HistoryTask::Sequence if start < end => {
                let has_all = self.kind == Examples::Main && !is_scored;
                let later = contents.entries[first + 1..].iter();
                contents.targets.extend(
                    later.map(|it| if has_all { catalogue.number_of(it.item) } else { None }),
                );
                contents.targets.push(target);
            }
            HistoryTask::Retrieval => contents.targets.push(target),
            _ => {}
        }
        Ok(())
    }

    /// The candidates are distinct, so no target is among its own negatives.
    fn choose_candidates(&self, negatives: Option<usize>, batch: u64, contents: &mut Contents) {
        let items = self.histories.catalogue.len();
        let Some(drawn) = negatives else { return contents.candidates.extend(0..items as u32) };
        let random = (0..drawn as u64).map(|draw| self.draw(batch * drawn as u64 + draw, items));
        contents.candidates.extend(random.chain(contents.targets.iter().flatten().copied()));
        contents.candidates.sort_unstable();
        contents.candidates.dedup();
        contents.drawn = drawn;
    }
}

impl BatchSource for HistorySource {
    fn next(&self, number: u64, _: &mut Scratch) -> Result<Option<u64>> {
        Ok((number < self.rows.div_ceil(self.schema.desc.batch_size) as u64).then_some(0))
    }

    fn seek(&self, position: &mut Position, batch: u64, _: &mut Scratch) -> Result<()> {
        position.batch = batch;
        Ok(())
    }

    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, _: &BadRows) -> Result<()> {
        let (layout, size, buffers) =
            (self.schema.layout()?, self.schema.desc.batch_size, &mut scratch.history);
        let first = scratch.number as usize * size;
        let end = self.rows.min(first + size);
        batch.reset(scratch.number);
        batch.progress = Some(end as f64 / self.rows as f64);
        buffers.contents.clear();
        (first..end).try_for_each(|at| self.add_row(layout, at, buffers, batch))?;
        if layout.desc.retrieves() && !self.histories.is_scored {
            self.choose_candidates(layout.desc.negatives, scratch.number, &mut buffers.contents);
        }
        buffers.contents.write(layout, &self.histories.catalogue, batch);
        Ok(())
    }

    fn counted(&self) -> Counted<'_> {
        Counted::Parsed { tally: &self.tally, hash: self.histories.hash }
    }
}

/// Batches of one row, whose candidates are together the whole catalogue.
pub(crate) struct CatalogueSource {
    pub schema: Arc<Schema>,
    pub catalogue: Arc<Catalogue>,
}

impl Catalogue {
    /// The items in each batch of a pass over it. A row's number is that of its batch.
    pub const BATCH: usize = 4096;
}

impl CatalogueSource {
    fn batches(&self) -> u64 {
        self.catalogue.len().div_ceil(Catalogue::BATCH) as u64
    }
}

impl BatchSource for CatalogueSource {
    fn next(&self, number: u64, _: &mut Scratch) -> Result<Option<u64>> {
        Ok((number < self.batches()).then_some(0))
    }

    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, _: &BadRows) -> Result<()> {
        let first = scratch.number as usize * Catalogue::BATCH;
        let items = first..self.catalogue.len().min(first + Catalogue::BATCH);
        batch.reset(scratch.number);
        fill_with_items(
            (self.schema.layout()?, &self.catalogue),
            items,
            &mut scratch.history.contents,
            batch,
        );
        Ok(())
    }

    fn counted(&self) -> Counted<'_> {
        Counted::Read(self.batches())
    }
}
