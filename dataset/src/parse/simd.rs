//! Parses a slot's numbers in all rows of a tile at once, with one row in each vector lane.
//!
//! It takes only plainly written numbers, without blanks around them. If any row has something
//! else, it takes nothing, and the rows are read one by one.

use std::arch::x86_64::__m256i;

use pulp::cast;
use pulp::x86::V3;

use super::TILE;
use super::numbers::{PerRow, ValueOffsets, word};
use crate::parse::block::PADDING;
use crate::text::{POWERS_OF_TEN, WINDOW};

// A bad row's offset may be a window past its end. From there, a count and an id may be read.
const _: () = assert!(WINDOW + 7 + 3 * 8 <= PADDING);

pub(super) fn ids(places: impl ValueOffsets, width: usize, values: &mut [u64]) -> bool {
    with_avx2(
        #[inline(always)]
        |simd| {
            read_slot(
                places,
                width,
                values,
                #[inline(always)]
                |text, at| read_ids(simd, text, at),
            )
        },
    )
}

pub(super) fn floats(places: impl ValueOffsets, width: usize, values: &mut [f32]) -> bool {
    with_avx2(
        #[inline(always)]
        |simd| {
            read_slot(
                places,
                width,
                values,
                #[inline(always)]
                |text, at| read_floats(simd, text, at),
            )
        },
    )
}

/// Everything that `read` calls must be inlined, or it is compiled without AVX2.
#[inline(always)]
pub(super) fn with_avx2(read: impl FnOnce(V3) -> bool) -> bool {
    let Some(simd) = V3::try_new() else { return false };
    simd.vectorize(
        #[inline(always)]
        move || read(simd),
    )
}

/// `read` moves each offset past a number, and returns the numbers and the bytes after them.
#[inline(always)]
fn read_slot<T: Copy>(
    places: impl ValueOffsets,
    width: usize,
    values: &mut [T],
    read: impl Fn(&[u8], &mut PerRow<u32>) -> Option<(PerRow<T>, PerRow<u32>)>,
) -> bool {
    let Some(mut at) = places.first_starts() else { return false };
    for place in 0..width {
        let Some((numbers, next)) = read(places.text(), &mut at) else { return false };
        let is_whole = places.ends_at(place, &at, &next);
        at.iter_mut().for_each(|at| *at += 1);
        if !is_whole {
            return false;
        } else if width == 1 {
            values.copy_from_slice(&numbers[..values.len()]);
        } else {
            values.chunks_exact_mut(width).zip(numbers).for_each(|(row, x)| row[place] = x);
        }
    }
    places.finish(at);
    true
}

#[inline(always)]
fn read_ids(simd: V3, text: &[u8], at: &mut PerRow<u32>) -> Option<(PerRow<u64>, PerRow<u32>)> {
    let Digits { values, mut counts, mut next } = Digits::read::<false>(simd, text, at);
    let (mut ids, mut valid) = ([0u64; TILE], true);
    for row in 0..TILE {
        (ids[row], valid) = (values[row].into(), valid & (counts[row] > 0));
    }
    // A row whose number has ended finds no more digits, so its id stays as it is.
    for _ in 0..2 {
        if !any(&counts, 8) {
            break;
        }
        let more = Digits::read::<false>(simd, text, at);
        for ((id, value), count) in ids.iter_mut().zip(more.values).zip(more.counts) {
            *id = id.checked_mul(*POWERS_OF_TEN.get(count as usize)?)?.checked_add(value.into())?;
        }
        (counts, next) = (more.counts, more.next);
    }
    valid.then_some((ids, next))
}

/// `[-]digits[.digits]`, with up to seven digits on each side, correctly rounded.
#[inline(always)]
fn read_floats(simd: V3, text: &[u8], at: &mut PerRow<u32>) -> Option<(PerRow<f32>, PerRow<u32>)> {
    let (start, mut signs) = (*at, [0; TILE]);
    let mut whole = Digits::read::<false>(simd, text, at);
    if any(&whole.counts, 0) {
        for row in 0..TILE {
            signs[row] = u32::from((whole.counts[row] == 0) & (whole.next[row] == u32::from(b'-')));
            at[row] = start[row] + signs[row];
        }
        whole = Digits::read::<false>(simd, text, at);
    }
    if any(&whole.counts, 0) | any(&whole.counts, 8) {
        return None;
    }
    let (mut floats, mut exact, mut next) = ([0.0; TILE], true, whole.next);
    if any(&whole.next, b'.'.into()) {
        at.iter_mut()
            .zip(&whole.next)
            .for_each(|(at, next)| *at += u32::from(*next == u32::from(b'.')));
        let fraction = Digits::read::<true>(simd, text, at);
        for (row, float) in floats.iter_mut().enumerate() {
            // Both operands are exact, so the quotient is correctly rounded. Rounding again, to
            // f32, can only go wrong exactly between two floats.
            let [whole, fraction] = [whole.values[row] as i32, fraction.values[row] as i32];
            let value = (f64::from(whole) * 1e8 + f64::from(fraction)) / 1e8;
            exact &= value.to_bits() & 0x1FFF_FFFF != 0x1000_0000;
            *float = value as f32;
        }
        exact &= !any(&fraction.counts, 8);
        next = fraction.next;
    } else {
        floats
            .iter_mut()
            .zip(&whole.values)
            .for_each(|(float, whole)| *float = *whole as i32 as f32);
    }
    for (float, sign) in floats.iter_mut().zip(&signs) {
        *float = f32::from_bits(float.to_bits() | sign << 31);
    }
    exact.then_some((floats, next))
}

#[inline(always)]
fn any(values: &PerRow<u32>, wanted: u32) -> bool {
    values.iter().fold(false, |any, value| any | (*value == wanted))
}

/// Up to eight digits from each row.
struct Digits {
    values: PerRow<u32>,
    counts: PerRow<u32>,
    /// The byte after them, or 0 after eight.
    next: PerRow<u32>,
}

impl Digits {
    /// Reads them and advances the offsets. A `FRACTION` is padded with zeros to eight digits.
    #[inline(always)]
    fn read<const FRACTION: bool>(simd: V3, text: &[u8], at: &mut PerRow<u32>) -> Self {
        let V3 { avx, avx2, .. } = simd;
        let mut digits = Self { values: [0; TILE], counts: [0; TILE], next: [0; TILE] };
        for (group, at) in at.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            // `packus` interleaves the halves of two vectors, which this order of rows undoes.
            let [first, second] = [
                [word(text, at[0]), word(text, at[1]), word(text, at[4]), word(text, at[5])],
                [word(text, at[2]), word(text, at[3]), word(text, at[6]), word(text, at[7])],
            ];
            let [first, second] =
                [quads::<FRACTION>(simd, cast(first)), quads::<FRACTION>(simd, cast(second))];
            let values = avx2._mm256_madd_epi16(
                avx2._mm256_packus_epi32(first[0], second[0]),
                avx._mm256_set1_epi32(1 << 16 | 10_000),
            );
            let counts = avx2._mm256_srli_epi32::<3>(avx2._mm256_packus_epi32(first[1], second[1]));
            *at = cast(avx2._mm256_add_epi32(cast(*at), counts));
            digits.values.as_chunks_mut::<8>().0[group] = cast(values);
            digits.counts.as_chunks_mut::<8>().0[group] = cast(counts);
            digits.next.as_chunks_mut::<8>().0[group] =
                cast(avx2._mm256_packus_epi32(first[2], second[2]));
        }
        digits
    }
}

/// For each of four words: its leading digits as two numbers of four digits, their length in bits,
/// and the byte after them.
#[inline(always)]
fn quads<const FRACTION: bool>(V3 { avx, avx2, .. }: V3, words: __m256i) -> [__m256i; 3] {
    let zero = avx._mm256_setzero_si256();
    let digits = avx2._mm256_xor_si256(words, avx._mm256_set1_epi8(b'0' as i8));
    let is_digit =
        avx2._mm256_cmpeq_epi8(avx2._mm256_subs_epu8(digits, avx._mm256_set1_epi8(9)), zero);
    // Adding one clears the lowest run of ones, and nothing above it.
    let leads = avx2
        ._mm256_andnot_si256(avx2._mm256_add_epi64(is_digit, avx._mm256_set1_epi64x(1)), is_digit);
    let bits = avx2._mm256_sad_epu8(avx2._mm256_and_si256(leads, avx._mm256_set1_epi8(8)), zero);
    let aligned = match FRACTION {
        true => avx2._mm256_and_si256(digits, leads),
        false => {
            avx2._mm256_sllv_epi64(digits, avx2._mm256_sub_epi64(avx._mm256_set1_epi64x(64), bits))
        }
    };
    let pairs = avx2._mm256_maddubs_epi16(aligned, avx._mm256_set1_epi16(1 << 8 | 10));
    let quads = avx2._mm256_madd_epi16(pairs, avx._mm256_set1_epi32(1 << 16 | 100));
    let next =
        avx2._mm256_and_si256(avx2._mm256_srlv_epi64(words, bits), avx._mm256_set1_epi64x(0xFF));
    [quads, bits, next]
}
