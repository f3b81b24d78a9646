//! A growing table that counts its ids' shows and clicks, and admits and evicts ids by them.
//!
//! A pull changes nothing, and an update finds its rows again by id. So a stripe can drop and move
//! rows during any update, while other workers' batches are under way. What it decides depends only
//! on its ids and their counts, never on where their rows lie.

use std::sync::Arc;

use oxteam_base::{Error, ErrorKind, Result, mix64};

use super::bulk::{gather_row, in_bulk, scatter_row, sort_ids};
use super::ceiling::out_of_memory;
use super::index::Index;
use super::plain::{copy_rows, make_room};
use super::stripes::Stripes;
use super::tiers::{Counts, Tiers, WAITING, mark_of};
use super::*;
use crate::optimizer::{RowRef, Rows};
use crate::program::TableSpec;
use crate::root::Initializer;
use crate::simd::prefetch;
use crate::{Optimizer, StateArray, TableDesc, WhenFull};

/// As checkpoints have them: shows, clicks, age, and 1 if the id has weights.
pub(crate) const COUNTS: StateArray = StateArray { name: "counts", width: 4, first: 0.0 };
/// The share of the budget that rows may fill. The rest is for the batch that goes over, and for sweeps.
const FULL: f64 = 0.9;
/// Stripes differ in that by up to this much, so that they do not all evict within one batch.
const STAGGER: f64 = 0.1;
/// An eviction leaves this share of that, so that it is not needed again at once.
const AFTER_EVICTION: f64 = 0.85;

#[derive(Clone)]
pub(crate) struct Counted {
    desc: TableDesc,
    initializer: Initializer,
    optimizer: Option<Optimizer>,
    template: Vec<f32>,
    /// Of the weights, and of each array of the optimizer's state.
    widths: Vec<usize>,
    ceiling: Ceiling,
    stripes: Arc<Stripes<Tiers>>,
}

impl Counted {
    pub fn new(spec: &TableSpec, seed: u64, ceiling: Ceiling) -> Self {
        let (template, mut state) = (spec.template(), spec.state());
        state.pop();
        Self {
            desc: spec.desc.clone(),
            initializer: Initializer::new(seed, &spec.desc.name, spec.init_range),
            optimizer: spec.optimizer,
            widths: [spec.desc.dim]
                .into_iter()
                .chain(state.iter().map(|array| array.width))
                .collect(),
            stripes: Arc::new(Stripes::new(
                (0..STRIPES).map(|number| Tiers::new(number, template.len() + 3)),
            )),
            template,
            ceiling,
        }
    }

    /// The same ids, as a table whose rows are their shows and clicks.
    pub fn counts(&self) -> CountsView {
        CountsView(self.clone())
    }

    /// Decays the counts, and drops the ids that are too old or score too low.
    pub fn shrink(&self) -> Result<()> {
        self.stripes.each().try_for_each(|mut tiers| self.shrink_stripe(&mut tiers))
    }

    pub fn shrinks_by_epoch(&self) -> bool {
        self.desc.shrinks() && self.desc.shrink_every.is_none() && self.optimizer.is_some()
    }

    pub fn has_been_swept(&self) -> bool {
        self.stripes.each().any(|tiers| tiers.swept)
    }

    fn min_count(&self) -> f32 {
        self.desc.min_count.unwrap_or(1) as f32
    }

    fn score(&self, [shows, clicks, _]: Counts) -> f32 {
        self.desc.show_score.unwrap_or(0.1) as f32 * (shows - clicks) + clicks
    }

    fn out_of_memory<T>(&self, _: T) -> Error {
        out_of_memory(&self.desc.name)
    }

    /// Finds the rows of `refs`, and gives each unseen id one that waits.
    fn find_or_add(&self, tiers: &mut Tiers, ids: &[u64], refs: &mut [RowRef]) -> Result<()> {
        let Tiers { index, rows, .. } = tiers;
        rows.waiting.try_reserve(refs.len()).map_err(|error| self.out_of_memory(error))?;
        make_room(&mut rows.admitted, refs.len() * rows.stride, &self.desc.name)?;
        index.find_rows(ids, refs, |_| rows.wait()).map_err(|full| self.out_of_memory(full))
    }

    fn find(&self, tiers: &mut Tiers, ids: &[u64], refs: &mut [RowRef]) -> Result<()> {
        tiers.index.find_rows(ids, refs, |_| ABSENT).map_err(|full| self.out_of_memory(full))
    }

    /// Gives an id that waits its first weights.
    fn admit(&self, tiers: &mut Tiers, id: u64, at: &mut RowRef) -> Result<()> {
        at.row = tiers.rows.admit(at.row, &self.template);
        tiers
            .rows
            .values(at.row)
            .into_iter()
            .for_each(|row| self.initializer.fill(id, 0, &mut row[..self.desc.dim]));
        tiers.index.set(id, at.row).map_err(|full| self.out_of_memory(full))
    }

    fn update(
        &self,
        tiers: &mut Tiers,
        tick: Tick,
        batch: Seen<'_>,
        trained: &mut Vec<RowRef>,
    ) -> Result<()> {
        let (Seen { ids, refs, counts, gradients }, before) = (batch, tiers.size().bytes);
        self.find_or_add(tiers, ids, refs)?;
        let (stride, min_count) = (tiers.rows.stride, self.min_count());
        refs.iter()
            .for_each(|at| prefetch(&tiers.rows.admitted, (at.row as usize + 1) * stride - 1));
        trained.clear();
        for at in refs.iter_mut() {
            let (known, [shows, clicks]) =
                (tiers.rows.counts(at.row), counts[at.position as usize]);
            // Where every id is admitted, a new one has been pulled with its first weights.
            let had_weights = at.row < WAITING || (min_count <= 1.0 && known[0] == 0.0);
            *known = [known[0] + shows, known[1] + clicks, 0.0];
            if at.row >= WAITING && known[0] >= min_count {
                self.admit(tiers, ids[at.position as usize], at)?;
            }
            trained.extend(had_weights.then_some(*at));
        }
        tiers.changes.mark(refs.iter().map(|at| mark_of(at.row)));
        let (store, dim) = (&mut tiers.rows.admitted[..], self.desc.dim);
        self.optimizer.inspect(|it| {
            it.update(tick, Rows { store, stride, dim, rows: trained, gradients, scale: 1.0 })
        });
        self.ceiling.check(
            &self.desc.name,
            before as usize / 4,
            tiers.size().bytes as usize / 4,
        )?;
        if self.shrinks_at(tick) {
            self.shrink_stripe(tiers)?;
        }
        self.keep_to_budget(tiers, tick.step)
    }

    fn shrinks_at(&self, tick: Tick) -> bool {
        self.desc.shrink_every.is_some_and(|every| tick.step.is_multiple_of(every))
    }

    fn shrink_stripe(&self, tiers: &mut Tiers) -> Result<()> {
        let TableDesc { decay, min_score, max_age, .. } = self.desc;
        let decay = decay.unwrap_or(1.0) as f32;
        let keep = |_, counts: &mut Counts| {
            *counts = [counts[0] * decay, counts[1] * decay, counts[2] + 1.0];
            min_score.is_none_or(|least| self.score(*counts) >= least as f32)
                && max_age.is_none_or(|most| counts[2] <= most as f32)
        };
        tiers.retain(keep).map_err(|full| self.out_of_memory(full))
    }

    fn keep_to_budget(&self, tiers: &mut Tiers, salt: u64) -> Result<()> {
        let Some(gb) = self.desc.memory_gb else { return Ok(()) };
        let own_share = FULL + STAGGER * (tiers.number as f64 / STRIPES as f64 - 0.5);
        let (bytes, limit) = (tiers.size().bytes as f64, own_share * gb * 1e9 / STRIPES as f64);
        if bytes <= limit {
            return Ok(());
        }
        if self.desc.when_full == Some(WhenFull::Fail) || self.optimizer.is_none() {
            let advice = match self.optimizer {
                Some(_) => "raise that or `min_count`, or set when_full = \"evict\"",
                None => "raise that, since only a table that is being trained evicts",
            };
            let problem =
                format!("table `{}` has reached its memory_gb of {gb}; {advice}", self.desc.name);
            return Err(Error::new(ErrorKind::Io, problem));
        }
        // Of equal scores the older goes first, and then chance decides, anew each time.
        let worth = |id: u64, counts: Counts| {
            let chance = mix64(id ^ mix64(salt)) >> 40;
            u64::from(self.score(counts).max(0.0).to_bits()) << 32
                | u64::from(!(counts[2] as u8)) << 24
                | chance
        };
        let Tiers { index, rows, .. } = &mut *tiers;
        let mut worths: Vec<u64> =
            index.entries().map(|(id, row)| worth(id, *rows.counts(row))).collect();
        let share = 1.0 - AFTER_EVICTION * limit / bytes;
        let last = ((share * worths.len() as f64) as usize).min(worths.len() - 1);
        let border = *worths.select_nth_unstable(last).1;
        drop(worths);
        tiers
            .retain(|id, counts| worth(id, *counts) > border)
            .map_err(|full| self.out_of_memory(full))?;
        // Those that have gone may have been the small ones, which wait.
        self.keep_to_budget(tiers, salt)
    }

    fn in_bulk(
        &self,
        ids: &[u64],
        each: impl FnMut(&mut Tiers, &[u64], &mut [RowRef], usize) -> Result<()>,
    ) -> Result<()> {
        in_bulk(&self.stripes, ids, WorkingSet::sort_by_hash, each)
    }

    /// Gives `copy` each stripe, the rows of its ids, the ids, and the working set's floats.
    fn pull_with(
        &self,
        set: &mut WorkingSet,
        turn: usize,
        copy: impl Fn(&mut Tiers, &[RowRef], &[u64], &mut [f32]),
    ) -> Result<()> {
        set.sort_by_hash();
        let WorkingSet { distinct, refs, stripe_ends, rows, .. } = set;
        let (ids, width, rows) = (distinct.ids(), rows.width(), rows.floats_mut());
        rows.resize(ids.len() * width, 0.0);
        self.stripes.visit(stripe_ends, turn, false, |tiers, range| {
            let refs = &mut refs[range];
            self.find(tiers, ids, refs).map(|()| copy(tiers, refs, ids, rows))
        })
    }
}

/// What an update has for one stripe: `refs` are positions in the others.
struct Seen<'a> {
    ids: &'a [u64],
    refs: &'a mut [RowRef],
    counts: &'a [[f32; 2]],
    gradients: &'a [f32],
}

impl HostTable for Counted {
    fn pull(&self, set: &mut WorkingSet, trained: bool, turn: usize) -> Result<()> {
        let (dim, admits_all) = (self.desc.dim, trained && self.min_count() <= 1.0);
        self.pull_with(set, turn, |tiers, refs, ids, rows| {
            copy_rows(&tiers.rows.admitted, tiers.rows.stride, refs, rows, dim);
            for position in refs
                .iter()
                .filter(|at| admits_all && at.row == ABSENT)
                .map(|at| at.position as usize)
            {
                self.initializer.fill(ids[position], 0, &mut rows[position * dim..][..dim]);
            }
        })
    }

    fn apply(
        &self,
        tick: Tick,
        set: &mut WorkingSet,
        gradients: &mut Vec<f32>,
        turn: usize,
    ) -> Result<()> {
        let WorkingSet { distinct, refs, stripe_ends, counts, every_row, .. } = set;
        self.stripes.visit(stripe_ends, turn, self.shrinks_at(tick), |tiers, range| {
            self.update(
                tiers,
                tick,
                Seen { ids: distinct.ids(), refs: &mut refs[range], counts, gradients },
                every_row,
            )
        })
    }

    fn apply_parts(
        &self,
        tick: Tick,
        stripe: usize,
        parts: &[Part<'_>],
        merger: &mut Merger,
    ) -> Result<()> {
        merger
            .merge_stripe(parts, stripe, self.desc.dim, |part, at| part.ids[at.position as usize]);
        merger.sum_counts(parts, stripe);
        let Merger { distinct, sums, counts, refs, every_row } = merger;
        let seen = Seen { ids: distinct.ids(), refs, counts, gradients: sums };
        self.update(&mut self.stripes.lock(stripe), tick, seen, every_row)
    }

    fn ids(&self, which: Which) -> Vec<u64> {
        let mut ids = Vec::new();
        for tiers in self.stripes.each() {
            let is_wanted = |(_, row): &(u64, u32)| match which {
                Which::Admitted => *row < WAITING,
                Which::All => true,
                Which::Changed => tiers.changes.has(mark_of(*row)),
            };
            ids.extend(tiers.index.entries().filter(is_wanted).map(|(id, _)| id));
        }
        sort_ids(ids)
    }

    fn forget_changes(&self) {
        for mut tiers in self.stripes.each() {
            tiers.changes.clear();
            tiers.swept = false;
        }
    }

    fn reserve(&self, rows: usize) -> Result<()> {
        for mut tiers in self.stripes.each().filter(|tiers| tiers.index.len() == 0) {
            tiers.index =
                Index::for_ids(rows / STRIPES).map_err(|full| self.out_of_memory(full))?;
        }
        Ok(())
    }

    fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        self.in_bulk(ids, |tiers, ids, refs, first| {
            self.find(tiers, ids, refs)?;
            for RowRef { row, position } in refs.iter().copied() {
                let place = first + position as usize;
                scatter_row(tiers.rows.values(row).as_deref(), &self.widths, arrays, place);
                if let Some(all) = arrays.get_mut(self.widths.len()) {
                    let [shows, clicks, age] =
                        if row == ABSENT { [0.0; 3] } else { *tiers.rows.counts(row) };
                    all.as_chunks_mut().0[place] = [shows, clicks, age, f32::from(row < WAITING)];
                }
            }
            Ok(())
        })
    }

    fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        let counts: &[[f32; 4]] =
            arrays.get(self.widths.len()).map_or(&[], |all| all.as_chunks().0);
        self.in_bulk(ids, |tiers, ids, refs, first| {
            // One at a time, since an id may come twice, and its row moves when it is admitted.
            for at in refs {
                self.find_or_add(tiers, ids, std::slice::from_mut(at))?;
                let place = first + at.position as usize;
                if at.row >= WAITING && counts.get(place).is_none_or(|counts| counts[3] == 1.0) {
                    self.admit(tiers, ids[at.position as usize], at)?;
                }
                tiers
                    .rows
                    .values(at.row)
                    .into_iter()
                    .for_each(|row| gather_row(row, &self.widths, arrays, place));
                counts.get(place).inspect(|[shows, clicks, age, _]| {
                    *tiers.rows.counts(at.row) = [*shows, *clicks, *age]
                });
                tiers.changes.mark([mark_of(at.row)].into_iter());
            }
            self.keep_to_budget(tiers, ids[0])
        })
    }

    fn size(&self) -> Option<TableSize> {
        self.stripes.each().map(|tiers| tiers.size()).reduce(|a, b| a + b)
    }

    fn set_timed(&self, timed: bool) -> Duration {
        self.stripes.set_timed(timed)
    }

    fn counted(&self) -> Option<&Counted> {
        Some(self)
    }
}

/// `NAME.counts`, which only the training of `NAME` changes.
pub(crate) struct CountsView(Counted);

impl CountsView {
    fn copy(tiers: &mut Tiers, refs: &[RowRef], to: &mut [f32]) {
        for at in refs {
            let counts = if at.row == ABSENT { [0.0; 3] } else { *tiers.rows.counts(at.row) };
            to.as_chunks_mut().0[at.position as usize] = [counts[0], counts[1]];
        }
    }
}

impl HostTable for CountsView {
    fn pull(&self, set: &mut WorkingSet, _: bool, turn: usize) -> Result<()> {
        self.0.pull_with(set, turn, |tiers, refs, _, rows| Self::copy(tiers, refs, rows))
    }

    fn apply(&self, _: Tick, _: &mut WorkingSet, _: &mut Vec<f32>, _: usize) -> Result<()> {
        unreachable!("it is frozen")
    }

    fn apply_parts(&self, _: Tick, _: usize, _: &[Part<'_>], _: &mut Merger) -> Result<()> {
        unreachable!("it is frozen")
    }

    fn ids(&self, which: Which) -> Vec<u64> {
        self.0.ids(if which == Which::Admitted { Which::All } else { which })
    }

    fn forget_changes(&self) {}

    fn reserve(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        self.0.in_bulk(ids, |tiers, ids, refs, first| {
            self.0
                .find(tiers, ids, refs)
                .map(|()| Self::copy(tiers, refs, &mut arrays[0][2 * first..]))
        })
    }

    fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        self.0.in_bulk(ids, |tiers, ids, refs, first| {
            self.0.find_or_add(tiers, ids, refs)?;
            for at in &*refs {
                tiers.rows.counts(at.row)[..2]
                    .copy_from_slice(&arrays[0][2 * (first + at.position as usize)..][..2]);
            }
            tiers.changes.mark(refs.iter().map(|at| mark_of(at.row)));
            Ok(())
        })
    }

    fn size(&self) -> Option<TableSize> {
        None
    }
}
