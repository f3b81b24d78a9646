//! Parsed batches, packed by column. They come back as they went in.

use bytemuck::Pod;
use oxteam_base::{Batch, Dtype, Origin, Result, Tensor, Texts};

use super::arenas::{Arenas, Place};

pub(super) fn pack(batch: &Batch, arenas: &mut Arenas) -> Result<Place> {
    arenas.write(8 * most_words(batch), |room| {
        let whole_words = room.len() / 8 * 8;
        let mut packer =
            Packer { words: bytemuck::cast_slice_mut(&mut room[..whole_words]), at: 0 };
        packer.batch(batch);
        8 * packer.at
    })
}

/// Fills an empty batch from `bytes`, which start where `pack` wrote.
pub(super) fn unpack(bytes: &[u8], batch: &mut Batch) {
    Unpacker(bytemuck::cast_slice(&bytes[..bytes.len() / 8 * 8])).batch(batch);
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
