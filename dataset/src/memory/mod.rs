//! A dataset in memory: by batch if it keeps its order, and otherwise by row.

mod arenas;
mod batches;
mod merge;
mod rows;
mod spread;

use std::ops::Range;

use oxteam_base::{Batch, Cancel, Result, run_scoped};
use xxhash_rust::xxh64::xxh64;

use self::arenas::{Arenas, Place};
use self::rows::{Packed, Wanted};
use crate::bad_rows::BadRows;
use crate::permutation::{Permutation, derive_key};
use crate::{Pass, Ranks, Schema, Tally};

pub(crate) struct Loaded {
    arenas: Arenas,
    /// Of each batch or each row, in the order of the input.
    places: Vec<Place>,
    pub by_row: bool,
    /// This rank holds all ranks' rows.
    pub is_whole: bool,
    /// What this rank has read and skipped. Its `used` counts only rows that merging has absorbed.
    pub tally: Tally,
    pub rows: u64,
    /// The good rows over all ranks, once they are merged and their counts are checked.
    pub settled: Option<u64>,
    /// Of the order in which this rank has seen the input.
    pub seen_hash: u64,
    /// Of the batches that it has loaded.
    pub own_hash: u64,
    /// The global shuffles that have moved the rows, each from where the last left them.
    pub spreads: u64,
}

/// What one loading thread has packed.
#[derive(Default)]
struct Share {
    arenas: Arenas,
    places: Vec<Place>,
    /// Each batch's number, and its entries of `places`.
    batches: Vec<(u64, Range<usize>)>,
    rows: u64,
}

impl Share {
    fn load(&mut self, pass: &Pass<'_>, by_row: bool) -> Result<()> {
        let (mut reader, mut batch) = (pass.reader(), Batch::new(pass.schema.slots()));
        while reader.read(&mut batch)? {
            let start = self.places.len();
            for row in 0..if by_row { batch.rows() } else { 1 } {
                let arenas = &mut self.arenas;
                self.places.push(if by_row {
                    rows::pack(&batch, row, arenas)
                } else {
                    batches::pack(&batch, arenas)
                }?);
            }
            self.batches.push((batch.number, start..self.places.len()));
            self.rows += batch.rows() as u64;
        }
        Ok(())
    }
}

impl Loaded {
    /// Reads all of a pass, on as many threads as the dataset has readers.
    pub fn load(pass: &Pass<'_>, by_row: bool, is_whole: bool) -> Result<Self> {
        let mut shares: Vec<Share> = (0..pass.schema.readers()).map(|_| Share::default()).collect();
        run_scoped(
            &pass.cancel,
            "loader",
            shares.iter_mut().map(|share| || share.load(pass, by_row)),
        )?;

        let (mut arenas, mut batches) = (Arenas::default(), Vec::new());
        for share in &mut shares {
            let moved = arenas.absorb(std::mem::take(&mut share.arenas));
            share.places.iter_mut().for_each(|place| *place = moved(*place));
            batches.extend(
                share.batches.iter().map(|(number, range)| (*number, &share.places[range.clone()])),
            );
        }
        batches.sort_unstable_by_key(|(number, _)| *number);
        let places = batches.into_iter().map(|(_, places)| places).collect::<Vec<_>>().concat();
        let rows = shares.iter().map(|share| share.rows).sum();
        Ok(Self {
            arenas,
            places,
            by_row,
            is_whole,
            tally: pass.own_tally(0),
            rows,
            settled: None,
            seen_hash: pass.seen_hash(),
            own_hash: pass.own_hash(),
            spreads: 0,
        })
    }

    /// Merges rows by ins_id, after bringing those with one id to one rank.
    pub fn merge(
        &mut self,
        schema: &Schema,
        ranks: Option<&Ranks>,
        bad_rows: &BadRows<'_>,
    ) -> Result<()> {
        if let Some(ranks) = ranks.filter(|_| !self.is_whole) {
            let by_id = |_, row: Packed<'_>| (xxh64(row.ins_id(), 0) % ranks.size as u64) as usize;
            self.spread(schema.slots().len(), ranks, &bad_rows.cancel, by_id)?;
        }
        let members;
        (self.arenas, self.places, members) =
            merge::merge(schema, &self.arenas, &self.places, bad_rows)?;
        self.rows = self.places.len() as u64;
        self.tally.add(&Tally {
            read: 0,
            used: members - self.rows,
            skipped_by_reason: bad_rows.skipped_by_reason(),
        });
        Ok(())
    }

    /// Deals the rows out to all ranks, evenly and at random.
    pub fn shuffle_over(
        &mut self,
        schema: &Schema,
        ranks: &Ranks,
        key: u64,
        cancel: &Cancel,
    ) -> Result<()> {
        self.spreads += 1;
        let order = Permutation::new(self.places.len(), derive_key(key, ranks.rank as u64));
        self.spread(schema.slots().len(), ranks, cancel, |place, _| {
            (order.at(place) + ranks.rank) % ranks.size
        })
    }

    pub fn batches(&self, batch_size: usize) -> u64 {
        self.places.len().div_ceil(if self.by_row { batch_size } else { 1 }) as u64
    }

    /// This rank's part of the tally, if its readers got so many rows.
    pub fn own_tally(&self, rows: u64, counts_here: bool) -> Tally {
        let own = if counts_here { self.tally.clone() } else { Tally::default() };
        Tally { used: own.used + rows, ..own }
    }
}

/// The order of one pass over rows in memory.
pub(crate) struct Order {
    rows: Option<Permutation>,
    /// Which row lends its slots to which, and those slots' columns.
    lenders: Permutation,
    borrowed: Vec<usize>,
}

impl Order {
    pub fn new(loaded: &Loaded, shuffle: Option<u64>, borrowed: Vec<usize>, seed: u64) -> Self {
        let permutation = |key| Permutation::new(loaded.places.len(), key);
        Self {
            rows: shuffle.map(permutation),
            lenders: permutation(derive_key(!seed, 0)),
            borrowed,
        }
    }

    /// Unpacks a batch.
    pub fn get(&self, loaded: &Loaded, schema: &Schema, number: u64, batch: &mut Batch) {
        let (desc, all) = (&schema.desc, loaded.places.len());
        let size = if loaded.by_row { desc.batch_size } else { 1 };
        let places = number as usize * size..all.min((number as usize + 1) * size);
        batch.reset(number);
        batch.progress = Some(places.end as f64 / all as f64);
        let packed = |index: usize| loaded.arenas.get(loaded.places[index]);
        if !loaded.by_row {
            return batches::unpack(packed(places.start), batch);
        }
        let texts = [desc.has_ins_id(), desc.has_content()];
        let wanted = Wanted { texts, first_number: places.start as u64, borrowed: &self.borrowed };
        let rows = places.map(|place| {
            let row = self.rows.map_or(place, |order| order.at(place));
            let lender = if self.borrowed.is_empty() { row } else { self.lenders.at(row) };
            [row, lender].map(|row| Packed(packed(row)))
        });
        rows::unpack(rows, &wanted, batch);
    }
}
