//! The distinct ids of one batch, and a private copy of their rows.

use std::ops::Range;

use oxteam_base::{Batch, Slot, Tensor, ValueType, mix64};

use super::locks::STRIPES;
use super::stripe::WAITING;
use super::{ABSENT, Distinct};
use crate::device::simd::vectorized;
use crate::params::{RowRef, TableSpec};

/// One slot's ids, as positions among the pulled rows.
#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    pub positions: &'a [u32],
    /// The slot, whose `row_range` says which positions are a row's.
    column: &'a Tensor,
    /// Every row has exactly one id.
    pub single: bool,
}

impl<'a> Lookup<'a> {
    #[inline(always)]
    pub fn of_row(self, row: usize) -> &'a [u32] {
        &self.positions[self.column.row_range(row)]
    }
}

pub(crate) struct WorkingSet {
    pub(super) distinct: Distinct,
    /// The pulled rows, in the order of the distinct ids.
    pub rows: Tensor,
    /// For a table that counts: each distinct id's shows and clicks in the batch.
    pub counts: Vec<[f32; 2]>,
    /// Scratch for those: the rows whose label is not 0, and their labels.
    clicked: Vec<(usize, f32)>,
    /// For each slot of the batch, its part of the positions and whether it is `single`.
    by_slot: Vec<(Range<usize>, bool)>,
    /// The distinct ids grouped by stripe, and where each stripe's group ends.
    pub(super) refs: Vec<RowRef>,
    pub(super) stripe_ends: [u32; STRIPES],
    /// Each stripe's generation when those rows were pulled.
    pub(super) generations: [u64; STRIPES],
    /// Scratch for grouping them: each id's stripe and row.
    places: Vec<(u32, u32)>,
    /// Scratch for the rows that an update changes.
    pub(super) updated: Vec<RowRef>,
}

impl WorkingSet {
    pub fn new(dim: usize, slots: usize) -> Self {
        Self {
            distinct: Distinct::default(),
            rows: Tensor::empty(&ValueType::floats([dim])),
            counts: Vec::new(),
            clicked: Vec::new(),
            by_slot: vec![(0..0, false); slots],
            refs: Vec::new(),
            stripe_ends: [0; STRIPES],
            generations: [0; STRIPES],
            places: Vec::new(),
            updated: Vec::new(),
        }
    }

    /// Takes the ids that a batch looks up in `table`, and their counts if it needs those.
    pub fn gather(&mut self, table: &TableSpec, slots: &[Slot], batch: &Batch) {
        self.gather_ids(table, slots, batch);
        if table.desc.is_counted() && table.optimizer.is_some() {
            self.count(table, batch);
        }
    }

    pub fn gather_ids(&mut self, table: &TableSpec, slots: &[Slot], batch: &Batch) {
        self.distinct.reset(table.slots.iter().map(|slot| batch.columns[*slot].ids().len()).sum());
        for &slot in &table.slots {
            let column = &batch.columns[slot];
            let ids = column.ids().iter().copied();
            let range = match table.desc.rows {
                Some(rows) if slots[slot].hashed => self.distinct.add(ids.map(|id| id % rows)),
                _ => self.distinct.add(ids),
            };
            self.by_slot[slot] = (range, column.has_one_value_per_row());
        }
        self.distinct.number();
    }

    fn count(&mut self, table: &TableSpec, batch: &Batch) {
        self.counts.clear();
        self.counts.resize(self.distinct.ids().len(), [0.0; 2]);
        self.clicked.clear();
        if let Some(labels) = table.clicks.map(|slot| &batch.columns[slot]) {
            let rows = (0..batch.rows()).map(|row| (row, labels.number(row)));
            self.clicked.extend(rows.filter(|(_, click)| *click != 0.0));
        }
        for &slot in &table.slots {
            let positions = &self.distinct.positions()[self.by_slot[slot].0.clone()];
            positions.iter().for_each(|position| self.counts[*position as usize][0] += 1.0);
            for &(row, click) in &self.clicked {
                for position in &positions[batch.columns[slot].row_range(row)] {
                    self.counts[*position as usize][1] += click;
                }
            }
        }
    }

    /// Takes ids that are known to be distinct.
    pub fn assume_ids(&mut self, ids: &[u64]) {
        self.distinct.assume(ids);
    }

    /// The distinct ids, in the order in which they first occur.
    pub fn ids(&self) -> &[u64] {
        self.distinct.ids()
    }

    /// For each id of the batch, slot after slot, its position among the distinct ones.
    pub fn positions(&self) -> &[u32] {
        self.distinct.positions()
    }

    #[inline]
    pub fn lookup<'a>(&'a self, slot: usize, column: &'a Tensor) -> Lookup<'a> {
        let (range, single) = self.by_slot[slot].clone();
        Lookup { positions: &self.distinct.positions()[range], column, single }
    }

    /// Where a slot's ids start among the positions.
    pub fn first_position(&self, slot: usize) -> usize {
        self.by_slot[slot].0.start
    }

    /// After a pull for scoring, replaces the rows of the `ids`, and empties those of the other `removed` ones.
    /// Both lists are sorted.
    pub fn overwrite(&mut self, ids: &[u64], rows: &[f32], removed: &[u64]) {
        let (width, pulled) = (self.rows.width(), self.rows.floats_mut());
        for at in &mut self.refs {
            let id = self.distinct.ids()[at.position as usize];
            let own = &mut pulled[at.position as usize * width..][..width];
            if let Ok(place) = ids.binary_search(&id) {
                own.copy_from_slice(&rows[place * width..][..width]);
                at.row = 0;
            } else if removed.binary_search(&id).is_ok() {
                own.fill(0.0);
                at.row = ABSENT;
            }
        }
    }

    /// After a pull, adds to each of these slots' counts its ids, and those of them that have no weights.
    pub fn count_unseen(&mut self, slots: &[usize], counts: &mut [[u64; 2]]) {
        self.refs.iter().for_each(|at| self.places[at.position as usize].1 = at.row);
        for &slot in slots {
            let positions = &self.distinct.positions()[self.by_slot[slot].0.clone()];
            let unseen = positions.iter().filter(|at| self.places[**at as usize].1 >= WAITING);
            counts[slot][0] += positions.len() as u64;
            counts[slot][1] += unseen.count() as u64;
        }
    }

    /// Groups a growing table's ids by stripe. That takes the hash's low bits, and the index the others.
    pub(super) fn sort_by_hash(&mut self) {
        self.sort_by_stripe(|id| (mix64(id) as usize % STRIPES, ABSENT));
    }

    /// A counting sort, by a function that gives an id's stripe and its row there.
    #[inline]
    pub(super) fn sort_by_stripe(&mut self, locate: impl Fn(u64) -> (usize, u32)) {
        let (ids, mut next) = (self.distinct.ids(), [0; STRIPES]);
        self.places.resize(ids.len(), (0, 0));
        vectorized(
            #[inline(always)]
            || {
                for (place, (stripe, row)) in
                    self.places.iter_mut().zip(ids.iter().map(|id| locate(*id)))
                {
                    *place = (stripe as u32, row);
                }
            },
        );
        self.places.iter().for_each(|(stripe, _)| next[*stripe as usize % STRIPES] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        self.refs.resize(ids.len(), RowRef::default());
        for (position, &(stripe, row)) in (0..).zip(&self.places) {
            let next = &mut next[stripe as usize % STRIPES];
            self.refs[*next as usize] = RowRef { row, position };
            *next += 1;
        }
        self.stripe_ends = next;
    }
}
