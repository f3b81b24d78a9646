//! A level: records that were written at one time in the order of their ids, and what finds them.

use std::hint::select_unpredictable;
use std::sync::Arc;

use oxteam_base::Result;

use super::file::{Blob, BlobWriter, TableFile, Wait};
use super::filter::{Filter, hash_of};
use super::record::{changed_in, id_of};

/// A look-up reads a block of about this many bytes, which costs little more than one row would.
const BLOCK: usize = if cfg!(test) { 64 } else { 1 << 10 };
/// Blocks grow to this size where memory is short, and neighbours are read together up to it.
const LARGEST_READ: usize = 32 * BLOCK;

pub(super) struct Level<B = Blob> {
    pub blob: B,
    /// Its records, and the words of each.
    pub len: usize,
    width: usize,
    /// The latest period in which any of its rows has changed.
    pub changed_in: u32,
    filter: Filter,
    /// The first id of each block, which has `block` records.
    firsts: Vec<u64>,
    block: usize,
    last: u64,
}

/// An id that is being looked for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub id: u64,
    hash: u64,
    /// The caller's number for it.
    pub number: u32,
    /// It has been found, or must wait for the disk.
    is_settled: bool,
}

impl Wanted {
    pub fn new(id: u64, number: u32) -> Self {
        Self { id, hash: hash_of(id), number, is_settled: false }
    }
}

/// A search for several ids, whose memory the next one uses again.
#[derive(Default)]
pub(super) struct Search {
    /// The ids that have yet to be found, ascending.
    pub wanted: Vec<Wanted>,
    /// The places in `wanted` that have passed a filter, and their blocks.
    candidates: Vec<(usize, usize)>,
    words: Vec<u32>,
}

impl Level {
    /// Gives `found` the records that it has, and takes their ids out of the search. So it does with
    /// those that it would have had to wait for, and then returns false.
    pub fn search(
        &self,
        Search { wanted, candidates, words }: &mut Search,
        wait: Wait,
        found: &mut impl FnMut(Wanted, &[u32]) -> Result<()>,
    ) -> Result<bool> {
        wanted.iter().for_each(|it| self.filter.prefetch(it.hash));
        candidates.clear();
        for (place, it) in wanted.iter().enumerate() {
            if (self.firsts[0]..=self.last).contains(&it.id) && self.filter.may_have(it.hash) {
                candidates.push((place, 0));
            }
        }
        // All bisect in step, so that their cache misses are under way together.
        let mut blocks = if candidates.is_empty() { 0 } else { self.firsts.len() };
        while blocks > 1 {
            let half = blocks / 2;
            for (place, block) in candidates.iter_mut() {
                let is_later = self.firsts[*block + half] <= wanted[*place].id;
                *block = select_unpredictable(is_later, *block + half, *block);
            }
            blocks -= half;
        }
        let (mut rest, mut is_whole) = (&candidates[..], true);
        let most_blocks = (LARGEST_READ / self.block_bytes()).max(1);
        while let Some(&(_, first)) = rest.first() {
            let is_near = |pair: &&[(usize, usize)]| {
                pair[1].1 <= pair[0].1 + 1 && pair[1].1 < first + most_blocks
            };
            let together;
            (together, rest) = rest.split_at(1 + rest.windows(2).take_while(is_near).count());
            let end = self.len.min((together[together.len() - 1].1 + 1) * self.block);
            let len = (end - first * self.block) * self.width;
            words.resize(words.len().max(len), 0);
            let (offset, words) = (first as u64 * self.block_bytes() as u64, &mut words[..len]);
            if !self.blob.read(offset, bytemuck::cast_slice_mut(words), wait)? {
                together.iter().for_each(|(place, _)| wanted[*place].is_settled = true);
                is_whole = false;
                continue;
            }
            let mut records = words.chunks_exact(self.width).peekable();
            for (place, _) in together {
                let it = &mut wanted[*place];
                while records.next_if(|record| id_of(record) < it.id).is_some() {}
                if let Some(record) = records.peek().filter(|record| id_of(record) == it.id) {
                    it.is_settled = true;
                    found(*it, record)?;
                }
            }
        }
        wanted.retain(|it| !it.is_settled);
        Ok(is_whole)
    }

    fn block_bytes(&self) -> usize {
        4 * self.block * self.width
    }

    pub fn memory(&self) -> usize {
        self.filter.bytes() + 8 * self.firsts.len()
    }

    /// Trades speed for memory. Returns false if it cannot take less.
    pub fn coarsen(&mut self) -> Result<bool> {
        let has_small_blocks = self.firsts.len() > 1 && self.block_bytes() < LARGEST_READ;
        if has_small_blocks && 4 * 8 * self.firsts.len() > self.filter.bytes() {
            self.firsts = self.firsts.iter().copied().step_by(2).collect();
            self.block *= 2;
        } else if self.filter.bytes() > 8 {
            self.filter.fold()?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}

pub(super) struct LevelWriter(Level<BlobWriter>);

impl LevelWriter {
    /// For about `records` records, which it must be able to find with `memory` bytes.
    pub fn new(
        file: &Arc<TableFile>,
        width: usize,
        (records, bits_per_id): (usize, usize),
        memory: usize,
    ) -> Result<Self> {
        let mut block = BLOCK.div_ceil(4 * width).next_power_of_two();
        while 8 * records / block > memory / 4 && 4 * block * width < LARGEST_READ {
            block *= 2;
        }
        let (blob, filter) =
            (BlobWriter::new(file), Filter::new(records * bits_per_id, memory / 4 * 3)?);
        let firsts = Vec::with_capacity(records.div_ceil(block));
        Ok(Self(Level { blob, len: 0, width, changed_in: 0, filter, firsts, block, last: 0 }))
    }

    /// Its id must be above the last.
    #[inline]
    pub fn push(&mut self, record: &[u32]) -> Result<()> {
        let level = &mut self.0;
        level.last = id_of(record);
        if level.len & (level.block - 1) == 0 {
            level.firsts.push(level.last);
        }
        level.filter.insert(hash_of(level.last));
        (level.len, level.changed_in) = (level.len + 1, level.changed_in.max(changed_in(record)));
        level.blob.push(record)
    }

    /// `None` if it has no record.
    pub fn finish(self) -> Result<Option<Level>> {
        let Level { blob, len, width, changed_in, filter, mut firsts, block, last } = self.0;
        firsts.shrink_to_fit();
        let blob = blob.finish()?;
        Ok((len > 0).then_some(Level { blob, len, width, changed_in, filter, firsts, block, last }))
    }
}
