//! Embedding tables, shared through lock stripes that a worker visits one at a time.

mod bulk;
mod index;
mod merge;
mod row_map;
mod stripes;
mod working_set;

use oxteam_base::{Cancel, Error, ErrorKind, Pages, Result, prefer_huge_pages, run_scoped};

pub(crate) use self::bulk::Changes;
use self::index::Index;
pub(crate) use self::merge::{Merger, TableGradient};
pub(crate) use self::row_map::RowMap;
pub(crate) use self::stripes::STRIPES;
use self::stripes::Stripes;
pub(crate) use self::working_set::{Distinct, Lookup, WorkingSet};
use crate::optimizer::{PREFETCH_DISTANCE, RowRef};
use crate::program::TableSpec;
use crate::root::Initializer;
use crate::simd::{prefetch, specialize_width, vectorized, zip_row};
use crate::{Optimizer, Shard};

/// The row of an id that a table does not hold.
pub(crate) const ABSENT: u32 = u32::MAX;
/// How many ids go through one working set when a table is read or written in bulk.
pub(crate) const BULK: usize = 16_384;

/// Rows, each its weights and then its optimizer state.
enum Rows {
    /// This rank's `i`-th id is row `i / STRIPES` of stripe `i % STRIPES`.
    Fixed(Pages),
    Growing(Index, Vec<f32>),
}

struct Stripe {
    rows: Rows,
    changes: Changes,
}

impl Stripe {
    fn store(&mut self) -> &mut [f32] {
        match &mut self.rows {
            Rows::Fixed(pages) => bytemuck::cast_slice_mut(pages),
            Rows::Growing(_, store) => store,
        }
    }

    fn index(&self) -> Option<&Index> {
        if let Rows::Growing(index, _) = &self.rows { Some(index) } else { None }
    }
}

pub(crate) struct Table {
    name: String,
    dim: usize,
    /// `None` for a growing table.
    rows: Option<u64>,
    shard: Shard,
    initializer: Initializer,
    /// A new row: room for the weights, then the first optimizer state.
    template: Vec<f32>,
    stripes: Stripes<Stripe>,
}

impl Table {
    pub fn new(spec: &TableSpec, shard: Shard, seed: u64, initial_state: &[f32]) -> Result<Self> {
        let (dim, rows) = (spec.desc.dim, spec.desc.rows);
        let template: Vec<f32> =
            [0.0].iter().chain(initial_state).flat_map(|first| vec![*first; dim]).collect();
        let initializer = Initializer::new(seed, &spec.desc.name, spec.init_range);
        let stripes: Vec<Rows> = match rows {
            Some(rows) => fixed_stripes(rows, shard, dim, &template, initializer)?,
            None => (0..STRIPES).map(|_| Rows::Growing(Index::default(), Vec::new())).collect(),
        };
        let stripes = Stripes::new(
            stripes.into_iter().map(|rows| Stripe { rows, changes: Changes::default() }),
        );
        Ok(Self { name: spec.desc.name.clone(), dim, rows, shard, initializer, template, stripes })
    }

    /// Copies the working set's rows into it. With `grow`, unseen ids get rows; else zeros.
    pub fn pull(&self, set: &mut WorkingSet, grow: bool, turn: usize) -> Result<()> {
        let (dim, stride) = (self.dim, self.template.len());
        self.assign_stripes(set);
        let WorkingSet { distinct, refs, stripe_ends, rows, .. } = set;
        let (ids, rows) = (distinct.ids(), rows.floats_mut());
        rows.resize(ids.len() * dim, 0.0);
        self.stripes.visit(stripe_ends, turn, false, |stripe, range| {
            let refs = &mut refs[range];
            let first_value = |id: u64, weights: &mut [f32]| self.initializer.fill(id, 0, weights);
            self.find_rows(stripe, ids, refs, grow.then_some(first_value))?;
            let store = stripe.store();
            vectorized(
                #[inline(always)]
                || specialize_width!(dim => copy_rows(store, stride, refs, rows, dim)),
            );
            Ok(())
        })
    }

    /// Updates the rows of a working set that was pulled with `grow`.
    pub fn apply(
        &self,
        optimizer: &Optimizer,
        step: u64,
        set: &mut WorkingSet,
        gradients: &mut Vec<f32>,
        turn: usize,
    ) -> Result<()> {
        let WorkingSet { refs, stripe_ends, every_row, .. } = set;
        let len = gradients.len();
        gradients.resize(len + self.dim, 0.0);
        let applied = self.stripes.visit(stripe_ends, turn, !optimizer.lazy, |stripe, range| {
            self.update(optimizer, step, stripe.store(), &refs[range], gradients, every_row);
            Ok(())
        });
        gradients.truncate(len);
        applied
    }

    /// `gradients` ends in a row of zeros, for the rows that only a dense update touches.
    fn update(
        &self,
        optimizer: &Optimizer,
        step: u64,
        store: &mut [f32],
        refs: &[RowRef],
        gradients: &[f32],
        every_row: &mut Vec<RowRef>,
    ) {
        if !optimizer.lazy {
            let zeros = (gradients.len() / self.dim - 1) as u32;
            every_row.clear();
            every_row.extend(
                (0..(store.len() / self.template.len()) as u32)
                    .map(|row| RowRef { row, position: zeros }),
            );
            refs.iter().for_each(|at| every_row[at.row as usize] = *at);
        }
        let refs = if optimizer.lazy { refs } else { every_row };
        refs.iter()
            .take(PREFETCH_DISTANCE)
            .for_each(|at| prefetch(store, at.row as usize * self.template.len()));
        optimizer.update(step, store, self.dim, refs, gradients);
    }

    fn assign_stripes(&self, set: &mut WorkingSet) {
        let Some(rows) = self.rows else { return set.sort_by_hash() };
        let place = |id: u64, own: u64| {
            (own as usize % STRIPES, if id < rows { (own / STRIPES as u64) as u32 } else { ABSENT })
        };
        match self.shard.size as u64 {
            1 => set.sort_by_stripe(|id| place(id, id)),
            ranks => set.sort_by_stripe(|id| place(id, id / ranks)),
        }
    }

    /// Fills in the rows of a growing stripe's ids. With `initialize`, the rows are about to change,
    /// and unseen ids get theirs from it.
    fn find_rows(
        &self,
        stripe: &mut Stripe,
        ids: &[u64],
        refs: &mut [RowRef],
        initialize: Option<impl Fn(u64, &mut [f32])>,
    ) -> Result<()> {
        if initialize.is_some() {
            self.make_room(stripe, refs.len())?;
        }
        if let Rows::Growing(index, store) = &mut stripe.rows {
            index.find_rows(ids, refs, initialize.is_some(), |id| {
                let start = store.len();
                store.extend_from_slice(&self.template);
                initialize
                    .iter()
                    .for_each(|initialize| initialize(id, &mut store[start..start + self.dim]));
                (start / self.template.len()) as u32
            });
        }
        if initialize.is_some() {
            stripe.changes.mark(refs.iter().map(|at| at.row));
        }
        Ok(())
    }

    fn make_room(&self, stripe: &mut Stripe, rows: usize) -> Result<()> {
        let Rows::Growing(index, store) = &mut stripe.rows else { return Ok(()) };
        let room = store.capacity();
        if index.reserve(rows) && store.try_reserve(rows * self.template.len()).is_ok() {
            (store.capacity() > room).then(|| prefer_huge_pages(store));
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, format!("out of memory while growing table `{}`", self.name)))
    }
}

fn fixed_stripes(
    rows: u64,
    shard: Shard,
    dim: usize,
    template: &[f32],
    initializer: Initializer,
) -> Result<Vec<Rows>> {
    let each = (rows as usize).div_ceil(STRIPES * shard.size) * template.len();
    let mut stripes = Pages::several(STRIPES, 4 * each)?;
    // A thread is worth starting for a quarter of a million floats.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(1 + (each >> 13));
    let share = STRIPES.div_ceil(threads);
    let fill = |first: usize, stripes: &mut [Pages]| {
        for (stripe, pages) in (first as u64..).zip(stripes) {
            let rows = bytemuck::cast_slice_mut::<u8, f32>(pages).chunks_exact_mut(template.len());
            let first_id = stripe * shard.size as u64 + shard.rank as u64;
            for (id, row) in (first_id..).step_by(STRIPES * shard.size).zip(rows) {
                row.copy_from_slice(template);
                initializer.fill(id, 0, &mut row[..dim]);
            }
        }
        Ok(())
    };
    let jobs = stripes
        .chunks_mut(share)
        .enumerate()
        .map(|(job, stripes)| move || fill(job * share, stripes));
    run_scoped(&Cancel::default(), "table-init", jobs)?;
    Ok(stripes.into_iter().map(Rows::Fixed).collect())
}

#[inline(always)]
fn copy_rows(store: &[f32], stride: usize, refs: &[RowRef], rows: &mut [f32], dim: usize) {
    let request = |at: &RowRef| {
        prefetch(store, at.row as usize * stride);
        prefetch(store, at.row as usize * stride + dim - 1);
    };
    refs.iter().take(PREFETCH_DISTANCE).for_each(request);
    for (index, at) in refs.iter().enumerate() {
        if let Some(ahead) = refs.get(index + PREFETCH_DISTANCE) {
            request(ahead);
        }
        let to = &mut rows[at.position as usize * dim..][..dim];
        if at.row == ABSENT {
            to.fill(0.0);
        } else {
            zip_row(to, &store[at.row as usize * stride..][..dim], |_, weight| weight);
        }
    }
}
