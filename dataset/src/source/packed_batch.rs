//! Parsed batches, packed by column, for rows that are read back in the same order.
//!
//! The cache stores this layout, so a change to it needs a new version there.

use bytemuck::Pod;
use oxteam_base::{Batch, Dtype, Origin, Tensor, Texts};

/// Packs into at least [`most_words`], and returns how many it has used.
pub(super) fn pack(batch: &Batch, words: &mut [u64]) -> usize {
    let mut packer = Packer { words, at: 0 };
    packer.batch(batch);
    packer.at
}

/// Fills an empty batch from `words`, which start where `pack` wrote.
pub(super) fn unpack(words: &[u64], batch: &mut Batch) {
    Unpacker(words).batch(batch);
}

/// An upper bound on a packed batch's size, in 64-bit words.
pub(super) fn most_words(batch: &Batch) -> usize {
    let column =
        |column: &Tensor| 8 + column.ids().len() + (column.floats().len() + column.rows()) / 2;
    let texts = |texts: &Texts| 4 + texts.bytes.len() / 8 + texts.ends.len() / 2;
    let columns: usize = batch.columns.iter().map(column).sum();
    4 + columns + texts(&batch.ins_ids) + texts(&batch.contents) + 4 * batch.rows()
}

/// Whether `next` is on the line after `origin`, so that it need not be stored.
fn follows(origin: &Origin, next: &Origin) -> bool {
    *next == Origin { file: origin.file, line: origin.line + 1, number: origin.number + 1 }
}

/// Writes each array as a length and then whole words. A slot's ids take 1, 2, 3, 4 or 8 bytes
/// each, going by the largest. A slot with one value in every row needs no offsets.
struct Packer<'a> {
    words: &'a mut [u64],
    at: usize,
}

impl Packer<'_> {
    fn batch(&mut self, batch: &Batch) {
        self.word(batch.origins.chunk_by(follows).count() as u64);
        for run in batch.origins.chunk_by(follows) {
            for word in [run[0].file.into(), run[0].line, run[0].number, run.len() as u64] {
                self.word(word);
            }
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
        let bytes = (column.ids().iter().fold(1, |bits, id| bits | id).ilog2() / 8 + 1) as usize;
        self.word(bytes as u64);
        match bytes {
            1 => self.ids::<1>(column.ids()),
            2 => self.ids::<2>(column.ids()),
            3 => self.ids::<3>(column.ids()),
            4 => self.ids::<4>(column.ids()),
            _ => self.array(column.ids()),
        }
    }

    /// Eight ids fill whole words, so they are put together in registers.
    fn ids<const BYTES: usize>(&mut self, ids: &[u64]) {
        let (groups, rest) = ids.as_chunks::<8>();
        let packed = self.reserve::<u64>(groups.len() * BYTES).as_chunks_mut::<BYTES>().0;
        for (packed, ids) in packed.iter_mut().zip(groups) {
            let mut words = [0; 5];
            for (bit, id) in (0..).step_by(8 * BYTES).zip(ids) {
                words[bit / 64] |= id << (bit % 64);
                words[bit / 64 + 1] |= id.unbounded_shr(64 - bit as u32 % 64);
            }
            packed.copy_from_slice(&words[..BYTES]);
        }
        self.array(rest);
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
        for _ in 0..self.word() {
            let (file, line, number) = (self.word() as u32, self.word(), self.word());
            let origin = |row| Origin { file, line: line + row, number: number + row };
            batch.origins.extend((0..self.word()).map(origin));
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
            return;
        }
        match self.word() {
            1 => self.ids::<1>(column.ids_mut()),
            2 => self.ids::<2>(column.ids_mut()),
            3 => self.ids::<3>(column.ids_mut()),
            4 => self.ids::<4>(column.ids_mut()),
            _ => {}
        }
        column.ids_mut().extend_from_slice(self.array());
    }

    /// Reads the ids that were packed in groups of eight. The rest follow as a plain array.
    fn ids<const BYTES: usize>(&mut self, ids: &mut Vec<u64>) {
        let packed = bytemuck::cast_slice::<u64, u8>(self.array()).as_chunks::<BYTES>().0;
        ids.extend(packed.iter().map(|packed| {
            let mut bytes = [0; 8];
            bytes[..BYTES].copy_from_slice(packed);
            u64::from_le_bytes(bytes)
        }));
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
