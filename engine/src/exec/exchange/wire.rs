//! How ids and floats are written into a message, which is a list of 32-bit words.

use half::bf16;

use crate::device::Wire;
use crate::device::simd::{specialize_width, vectorized};

/// In `int8`, this many floats of a row share a scale.
const BLOCK: usize = 32;
/// Adding this to a small float leaves the nearest integer in the low bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

/// Each id takes as many bytes as the largest needs.
pub(super) fn put_ids(words: &mut Vec<u32>, ids: &[u64]) {
    let width = ids.iter().fold(1, |all, id| all | id).ilog2() as usize / 8 + 1;
    words.extend([ids.len() as u32, width as u32]);
    let end = words.len() + (width * ids.len()).div_ceil(4);
    // Whole ids are the quickest to write. Each overwrites the zeros of the one before.
    let bytes = append(words, width * ids.len() + 8);
    for (index, id) in ids.iter().enumerate() {
        bytes[index * width..][..8].copy_from_slice(&id.to_le_bytes());
    }
    words.truncate(end);
}

pub(super) fn take_ids(words: &mut &[u32], ids: &mut Vec<u64>) {
    let [count, width] = [(); 2].map(|()| take(words, 4)[0] as usize);
    let bytes: &[u8] = bytemuck::cast_slice(take(words, count * width));
    ids.clear();
    ids.extend((0..count).map(|index| match bytes[index * width..].first_chunk() {
        Some(whole) => u64::from_le_bytes(*whole) & u64::MAX >> (64 - 8 * width),
        None => bytes[index * width..][..width].iter().rfold(0, |id, it| id << 8 | u64::from(*it)),
    }));
}

/// How a row is rounded does not depend on the others, so neither do results on the lanes.
pub(super) fn put_rows(words: &mut Vec<u32>, floats: &[f32], dim: usize, wire: Wire) {
    match wire {
        Wire::F32 => words.extend_from_slice(bytemuck::cast_slice(floats)),
        Wire::Bf16 => {
            let halves = bytemuck::cast_slice_mut::<_, u16>(append(words, 2 * floats.len()));
            let pairs = halves.iter_mut().zip(floats);
            pairs.for_each(|(half, float)| *half = bf16::from_f32(*float).to_bits());
        }
        Wire::Int8 => {
            let bytes = append(words, floats.len() / dim * int8_bytes(dim));
            vectorized(
                #[inline(always)]
                || specialize_width!(dim => quantize(floats, dim, bytes)),
            );
        }
    }
}

fn int8_bytes(dim: usize) -> usize {
    dim + dim.div_ceil(BLOCK)
}

/// A block is the exponent of a power of two, and each float as a signed multiple of that.
#[inline(always)]
fn quantize(floats: &[f32], dim: usize, bytes: &mut [u8]) {
    for (row, bytes) in floats.chunks_exact(dim).zip(bytes.chunks_exact_mut(int8_bytes(dim))) {
        for (block, bytes) in row.chunks(BLOCK).zip(bytes.chunks_mut(BLOCK + 1)) {
            let largest = block.iter().fold(0, |most, float| most.max(float.abs().to_bits())) >> 23;
            // An infinite scale keeps a block that is not finite from passing for a sound one.
            let exponent = if largest == 255 { 255 } else { largest.saturating_sub(6) };
            let inverse = f32::from_bits(254u32.saturating_sub(exponent) << 23);
            bytes[0] = exponent as u8;
            for (byte, float) in bytes[1..].iter_mut().zip(block) {
                *byte = ((float * inverse).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
            }
        }
    }
}

/// Rows as they lie in a message.
#[derive(Clone, Copy)]
pub(super) enum Rows<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u16]),
    Int8(&'a [u8]),
}

impl<'a> Rows<'a> {
    pub fn take(words: &mut &'a [u32], rows: usize, dim: usize, wire: Wire) -> Self {
        match wire {
            Wire::F32 => Self::F32(bytemuck::cast_slice(take(words, 4 * rows * dim))),
            Wire::Bf16 => Self::Bf16(bytemuck::cast_slice(take(words, 2 * rows * dim))),
            Wire::Int8 => Self::Int8(bytemuck::cast_slice(take(words, rows * int8_bytes(dim)))),
        }
    }

    /// Fills `to`, which is as long as a row, with the row of this number.
    #[inline(always)]
    pub fn copy(self, row: usize, to: &mut [f32]) {
        let dim = to.len();
        match self {
            Self::F32(floats) => to.copy_from_slice(&floats[row * dim..][..dim]),
            Self::Bf16(halves) => {
                let pairs = to.iter_mut().zip(&halves[row * dim..][..dim]);
                pairs.for_each(|(to, half)| *to = f32::from_bits(u32::from(*half) << 16));
            }
            Self::Int8(bytes) => {
                let bytes = &bytes[row * int8_bytes(dim)..][..int8_bytes(dim)];
                for (to, bytes) in to.chunks_mut(BLOCK).zip(bytes.chunks(BLOCK + 1)) {
                    let scale = f32::from_bits(u32::from(bytes[0]) << 23);
                    let pairs = to.iter_mut().zip(&bytes[1..]);
                    pairs.for_each(|(to, byte)| *to = f32::from(byte.cast_signed()) * scale);
                }
            }
        }
    }

    pub fn copy_all(self, dim: usize, to: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                specialize_width!(dim => for (row, to) in to.chunks_exact_mut(dim).enumerate() {
                    self.copy(row, to);
                })
            },
        );
    }
}

/// Appends the zeroed words that hold so many bytes.
fn append(words: &mut Vec<u32>, bytes: usize) -> &mut [u8] {
    let start = words.len();
    words.resize(start + bytes.div_ceil(4), 0);
    bytemuck::cast_slice_mut(&mut words[start..])
}

/// Takes the words that hold so many bytes.
fn take<'a>(words: &mut &'a [u32], bytes: usize) -> &'a [u32] {
    let taken;
    (taken, *words) = words.split_at(bytes.div_ceil(4));
    taken
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What comes back, and the words that it has taken.
    fn send(floats: &[f32], dim: usize, wire: Wire) -> (Vec<f32>, usize) {
        let (mut words, mut back) = (Vec::new(), vec![9.0; floats.len()]);
        put_rows(&mut words, floats, dim, wire);
        let mut rest = &words[..];
        Rows::take(&mut rest, floats.len() / dim, dim, wire).copy_all(dim, &mut back);
        assert!(rest.is_empty());
        (back, words.len())
    }

    #[test]
    fn ids_come_back_as_they_went_in_the_bytes_that_the_largest_needs() {
        let (mut rng, mut back) = (fastrand::Rng::with_seed(5), vec![9]);
        for (bits, count) in (1..=64usize).flat_map(|bits| [0, 1, 2, 3, 11].map(|n| (bits, n))) {
            let (largest, mut words) = (u64::MAX >> (64 - bits), vec![7]);
            let ids = Vec::from_iter((0..count).map(|at| largest & rng.u64(..) | largest >> at));
            put_ids(&mut words, &ids);
            assert_eq!(words.len(), 3 + (count * bits.div_ceil(8)).div_ceil(4));
            words.push(u32::MAX);
            let mut rest = &words[1..];
            take_ids(&mut rest, &mut back);
            assert_eq!((&back, rest), (&ids, &[u32::MAX][..]));
        }
    }

    #[test]
    fn floats_are_rounded_to_the_nearest_that_their_format_has() {
        let floats = [1.0, -0.3, 1.0 + 3.0 / 256.0];
        assert_eq!(send(&floats, 3, Wire::F32), (floats.to_vec(), 3));
        assert_eq!(send(&floats, 3, Wire::Bf16), (vec![1.0, -77.0 / 256.0, 65.0 / 64.0], 2));
        assert_eq!(send(&floats, 3, Wire::Int8), (vec![1.0, -19.0 / 64.0, 65.0 / 64.0], 1));
        let (ends, _) = send(&[0.0, 1e-44, f32::MAX, f32::NAN, f32::NEG_INFINITY], 1, Wire::Int8);
        assert_eq!(ends[..3], [0.0, 0.0, 127.0 * 2f32.powi(121)]);
        assert!(!ends[3].is_finite() && !ends[4].is_finite());
    }

    #[test]
    fn int8_is_within_a_128th_of_each_blocks_largest_whatever_the_other_rows() {
        let mut rng = fastrand::Rng::with_seed(6);
        for dim in [1, 3, 8, 16, 32, 33, 64, 100] {
            let mut float = |at: usize| (rng.f32() - 0.5) * 1e-3f32.powi((at / dim) as i32 - 3);
            let floats = Vec::from_iter((0..7 * dim).map(&mut float));
            let (back, words) = send(&floats, dim, Wire::Int8);
            assert_eq!(words, (7 * (dim + dim.div_ceil(32))).div_ceil(4));
            for (row, back) in floats.chunks(dim).zip(back.chunks(dim)) {
                assert_eq!(send(row, dim, Wire::Int8).0, back);
                for (block, back) in row.chunks(32).zip(back.chunks(32)) {
                    let bound = block.iter().fold(0f32, |most, it| most.max(it.abs())) / 128.0;
                    assert!(block.iter().zip(back).all(|(a, b)| (a - b).abs() <= bound));
                }
            }
        }
    }
}
