//! Parsed rows in memory. They are packed by batch if they keep their order, and otherwise by row.

mod arenas;
mod merge;
mod redistribute;
mod rows;

use std::ops::Range;
use std::sync::Arc;

use oxteam_base::{Batch, Result};

use self::arenas::{Address, Arenas};
use self::rows::{PackedRow, UnpackOptions};
use super::{BatchSource, Counted, Position, Scratch, packed_batch};
use crate::bad_rows::{BadRows, Tally};
use crate::order::{Permutation, derive_key};
use crate::schema::Schema;

/// A list of packed rows, or of packed batches.
#[derive(Default)]
pub(crate) struct Store {
    arenas: Arenas,
    addresses: Vec<Address>,
    pub rows: u64,
}

impl Store {
    /// Joins what several threads have loaded, in the order of the batches' numbers.
    pub fn join(mut parts: Vec<LoadedPart>) -> Self {
        let (mut all, mut batches) = (Self::default(), Vec::new());
        for LoadedPart { store, batches: own } in &mut parts {
            let moved = all.arenas.absorb(std::mem::take(&mut store.arenas));
            store.addresses.iter_mut().for_each(|address| *address = moved(*address));
            batches.extend(own.iter().map(|(number, at)| (*number, &store.addresses[at.clone()])));
            all.rows += store.rows;
        }
        batches.sort_unstable_by_key(|(number, _)| *number);
        let addresses: Vec<_> = batches.into_iter().map(|(_, addresses)| addresses).collect();
        Self { addresses: addresses.concat(), ..all }
    }

    #[inline]
    fn row(&self, index: usize) -> PackedRow<'_> {
        PackedRow(self.arenas.get(self.addresses[index]))
    }
}

/// What one loading thread has packed.
#[derive(Default)]
pub(crate) struct LoadedPart {
    store: Store,
    /// Each batch's number, and its entries of the store's addresses.
    batches: Vec<(u64, Range<usize>)>,
}

impl LoadedPart {
    pub fn push(&mut self, batch: &Batch, by_row: bool) -> Result<()> {
        let Store { arenas, addresses, rows } = &mut self.store;
        let start = addresses.len();
        if by_row {
            for row in 0..batch.rows() {
                addresses.push(rows::pack(batch, row, arenas)?);
            }
        } else {
            addresses.push(arenas.write(8 * packed_batch::most_words(batch), |room| {
                let whole_words = room.len() / 8 * 8;
                8 * packed_batch::pack(batch, bytemuck::cast_slice_mut(&mut room[..whole_words]))
            })?);
        }
        self.batches.push((batch.number, start..addresses.len()));
        *rows += batch.rows() as u64;
        Ok(())
    }
}

/// This rank's rows in memory, and what was counted while they were loaded.
#[derive(Clone)]
pub(crate) struct Loaded {
    pub store: Arc<Store>,
    pub by_row: bool,
    /// This rank holds the rows of all ranks.
    pub has_all_rows: bool,
    /// The rows that this rank has read and skipped. `used` counts only those merged into others.
    pub tally: Tally,
    /// The good rows of all ranks. It is set once they have been merged and their counts checked.
    pub total_rows: Option<u64>,
    /// The hash of all batches that this rank saw while loading, and of those that it kept.
    pub seen_hash: u64,
    pub own_hash: u64,
    /// How many global shuffles have moved the rows. Each starts from the result of the last.
    pub global_shuffles: u64,
}

/// One pass over rows in memory.
pub(crate) struct MemorySource {
    schema: Arc<Schema>,
    loaded: Loaded,
    order: Permutation,
    /// The columns of `slots_shuffle`, which each row takes from its donor row.
    permuted: Vec<usize>,
    donors: Permutation,
}

impl MemorySource {
    pub fn new(
        schema: Arc<Schema>,
        loaded: Loaded,
        shuffle: Option<u64>,
        permuted: Vec<usize>,
        seed: u64,
    ) -> Self {
        let [order, donors] = [shuffle, Some(derive_key(!seed, 0))]
            .map(|key| Permutation::new(loaded.store.addresses.len(), key));
        Self { schema, loaded, order, permuted, donors }
    }

    /// The entries of the store that make one batch.
    fn batch_entries(&self) -> usize {
        if self.loaded.by_row { self.schema.desc.batch_size } else { 1 }
    }
}

impl BatchSource for MemorySource {
    fn next(&self, number: u64, _: &mut Scratch) -> Result<Option<u64>> {
        let batches = self.loaded.store.addresses.len().div_ceil(self.batch_entries());
        Ok((number < batches as u64).then_some(0))
    }

    fn seek(&self, position: &mut Position, batch: u64, _: &mut Scratch) -> Result<()> {
        position.batch = batch;
        Ok(())
    }

    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, _: &BadRows) -> Result<()> {
        let (desc, store) = (&self.schema.desc, &*self.loaded.store);
        let first = scratch.number as usize * self.batch_entries();
        let end = store.addresses.len().min(first + self.batch_entries());
        batch.reset(scratch.number);
        batch.progress = Some(end as f64 / store.addresses.len() as f64);
        if !self.loaded.by_row {
            let bytes = store.arenas.get(store.addresses[first]);
            packed_batch::unpack(bytemuck::cast_slice(&bytes[..bytes.len() / 8 * 8]), batch);
            return Ok(());
        }
        let texts = [desc.has_ins_id(), desc.has_content()];
        let options = UnpackOptions { texts, first_number: first as u64, permuted: &self.permuted };
        let rows = (first..end).map(|at| {
            let row = self.order.at(at);
            let donor = if self.permuted.is_empty() { row } else { self.donors.at(row) };
            [row, donor].map(|row| store.row(row))
        });
        rows::unpack(rows, &options, batch);
        Ok(())
    }

    fn counted(&self) -> Counted<'_> {
        Counted::Parsed { tally: &self.loaded.tally, hash: self.loaded.own_hash }
    }
}
