//! Parsed batches, packed for keeping.

use std::ops::Range;

use bytemuck::Pod;
use oxteam_base::{Batch, Dtype, Origin, Pages, Result, Tensor, Texts};

const FIRST_ARENA: usize = 256 << 10;
const FULL_ARENA: usize = 16 << 20;

/// The batches that one loading thread has parsed.
#[derive(Default)]
pub(crate) struct Store {
    arenas: Vec<Pages>,
    /// Words of the last arena that are taken.
    used: usize,
    entries: Vec<Entry>,
}

struct Entry {
    number: u64,
    arena: usize,
    words: Range<usize>,
}

impl Store {
    pub fn push(&mut self, batch: &Batch) -> Result<()> {
        let most = 8 * most_words(batch);
        if self.arenas.last().is_none_or(|arena| arena.len() - 8 * self.used < most) {
            let size =
                self.arenas.last().map_or(FIRST_ARENA, |arena| FULL_ARENA.min(4 * arena.len()));
            self.arenas.push(Pages::new(size.max(4 * most))?);
            self.used = 0;
        }
        let arena = self.arenas.len() - 1;
        let mut packer =
            Packer { words: bytemuck::cast_slice_mut(&mut self.arenas[arena]), at: self.used };
        packer.batch(batch);
        self.entries.push(Entry { number: batch.number, arena, words: self.used..packer.at });
        self.used = packer.at;
        Ok(())
    }
}

/// A whole dataset, by batch number.
pub(crate) struct Loaded {
    stores: Vec<Store>,
    /// The store and the entry of each batch.
    order: Vec<(usize, usize)>,
}

impl Loaded {
    pub fn new(stores: Vec<Store>) -> Self {
        let mut order = vec![(0, 0); stores.iter().map(|store| store.entries.len()).sum()];
        for (index, store) in stores.iter().enumerate() {
            for (place, entry) in store.entries.iter().enumerate() {
                order[entry.number as usize] = (index, place);
            }
        }
        Self { stores, order }
    }

    /// Unpacks a batch. Returns false past the last one.
    pub fn get(&self, number: u64, batch: &mut Batch) -> bool {
        let Some((store, entry)) = self.order.get(number as usize) else { return false };
        let store = &self.stores[*store];
        let entry = &store.entries[*entry];
        let words: &[u64] = bytemuck::cast_slice(&store.arenas[entry.arena]);
        batch.reset(number);
        batch.progress = Some((number + 1) as f64 / self.order.len() as f64);
        Unpacker(&words[entry.words.clone()]).batch(batch);
        true
    }
}

/// A bound on a packed batch's size.
fn most_words(batch: &Batch) -> usize {
    let column =
        |column: &Tensor| 6 + column.ids().len() + (column.floats().len() + column.rows()) / 2;
    let texts = |texts: &Texts| 4 + texts.bytes.len() / 8 + texts.ends.len() / 2;
    let columns: usize = batch.columns.iter().map(column).sum();
    4 + columns + texts(&batch.ins_ids) + texts(&batch.contents) + 4 * batch.rows()
}

/// Whether `next` is on the line after `origin`, so that it need not be stored.
fn follows(origin: &Origin, next: &Origin) -> bool {
    *next == Origin { file: origin.file, line: origin.line + 1, number: origin.number + 1 }
}

/// Writes arrays as a length and then whole words. Ids that fit in 32 bits take 32, and a slot
/// with one value in every row needs no offsets.
struct Packer<'a> {
    words: &'a mut [u64],
    at: usize,
}

impl Packer<'_> {
    fn batch(&mut self, batch: &Batch) {
        self.word(batch.skipped as u64);
        self.word(batch.origins.chunk_by(follows).count() as u64);
        for run in batch.origins.chunk_by(follows) {
            [run[0].file.into(), run[0].line, run[0].number, run.len() as u64]
                .into_iter()
                .for_each(|word| self.word(word));
        }
        for texts in [&batch.ins_ids, &batch.contents] {
            self.array(&texts.bytes);
            self.array(&texts.ends);
        }
        batch.columns.iter().for_each(|column| self.column(column));
    }

    fn column(&mut self, column: &Tensor) {
        if let Some(offsets) = column.offsets() {
            self.array(if column.has_one_value_per_row() { &[] } else { &offsets[1..] });
        }
        if column.dtype() == Dtype::F32 {
            return self.array(column.floats());
        }
        let narrow = column.ids().iter().fold(0, |bits, id| bits | id) <= u32::MAX.into();
        self.word(narrow.into());
        if narrow {
            let packed = self.reserve::<u32>(column.ids().len());
            packed.iter_mut().zip(column.ids()).for_each(|(packed, id)| *packed = *id as u32);
        } else {
            self.array(column.ids());
        }
    }

    fn word(&mut self, word: u64) {
        self.words[self.at] = word;
        self.at += 1;
    }

    fn array<T: Pod>(&mut self, values: &[T]) {
        self.reserve(values.len()).copy_from_slice(values);
    }

    fn reserve<T: Pod>(&mut self, count: usize) -> &mut [T] {
        self.word(count as u64);
        let start = self.at;
        self.at += (count * size_of::<T>()).div_ceil(8);
        &mut bytemuck::cast_slice_mut(&mut self.words[start..self.at])[..count]
    }
}

struct Unpacker<'a>(&'a [u64]);

impl<'a> Unpacker<'a> {
    fn batch(&mut self, batch: &mut Batch) {
        batch.skipped = self.word() as usize;
        for _ in 0..self.word() {
            let (file, line, number) = (self.word() as u32, self.word(), self.word());
            batch.origins.extend((0..self.word()).map(|row| Origin {
                file,
                line: line + row,
                number: number + row,
            }));
        }
        for texts in [&mut batch.ins_ids, &mut batch.contents] {
            texts.bytes.extend_from_slice(self.array());
            texts.ends.extend_from_slice(self.array());
        }
        let rows = batch.rows() as u32;
        batch.columns.iter_mut().for_each(|column| self.column(column, rows));
    }

    fn column(&mut self, column: &mut Tensor, rows: u32) {
        if column.offsets().is_some() {
            match self.array() {
                [] => column.offsets_mut().extend(1..rows + 1),
                ends => column.offsets_mut().extend_from_slice(ends),
            }
        }
        if column.dtype() == Dtype::F32 {
            column.floats_mut().extend_from_slice(self.array());
        } else if self.word() == 1 {
            column.ids_mut().extend(self.array::<u32>().iter().map(|id| u64::from(*id)));
        } else {
            column.ids_mut().extend_from_slice(self.array());
        }
    }

    fn word(&mut self) -> u64 {
        let word = self.0[0];
        self.0 = &self.0[1..];
        word
    }

    fn array<T: Pod>(&mut self) -> &'a [T] {
        let count = self.word() as usize;
        let (words, rest) = self.0.split_at((count * size_of::<T>()).div_ceil(8));
        self.0 = rest;
        &bytemuck::cast_slice(words)[..count]
    }
}
