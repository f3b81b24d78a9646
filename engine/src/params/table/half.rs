//! Weights that are kept in 16 bits, two in each float's place at the start of a row.
//!
//! Whatever changes or saves such a row works on a copy in full precision.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use oxteam_base::mix64;

use super::ABSENT;
use super::storage::{RowLayout, Storage};
use crate::desc::TablePrecision;
use crate::device::simd::{prefetch_row, vectorized};
use crate::params::RowRef;

/// The floats of the rows that are widened at a time, which stay in the first-level cache.
const WIDE_FLOATS: usize = if cfg!(test) { 32 } else { 4096 };
/// Larger numbers round to infinity in half precision.
pub(super) const F16_LIMIT: f32 = 65_520.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Half {
    Bf16,
    F16,
}

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    Nearest,
    /// Up or down, with the chances that keep the mean, in the update of this number. Else a step
    /// of less than half the last place would be lost for good.
    Stochastic(u64),
}

impl Half {
    pub fn of(precision: Option<TablePrecision>) -> Option<Self> {
        match precision? {
            TablePrecision::F32 => None,
            TablePrecision::Bf16 => Some(Self::Bf16),
            TablePrecision::F16 => Some(Self::F16),
        }
    }

    /// Fills `weights` from the start of a row.
    #[inline]
    pub fn widen(self, row: &[f32], weights: &mut [f32]) {
        let halves = &bytemuck::cast_slice::<_, u16>(row)[..weights.len()];
        match self {
            Self::Bf16 => halves.reinterpret_cast::<bf16>().convert_to_f32_slice(weights),
            Self::F16 => halves.reinterpret_cast::<f16>().convert_to_f32_slice(weights),
        }
    }

    /// Stores `weights` at the start of a row.
    ///
    /// The chance is a hash of the update, the column and the weight itself. That repeats on any
    /// thread and rank, and needs no id, which an update does not always have.
    #[inline(always)]
    pub fn narrow(self, weights: &[f32], row: &mut [f32], rounding: Rounding) {
        let halves = bytemuck::cast_slice_mut::<_, u16>(row);
        let (key, mask) = match rounding {
            Rounding::Nearest => (0, 0),
            Rounding::Stochastic(update) => (mix64(update) as u32, u32::MAX),
        };
        for ((half, weight), column) in halves.iter_mut().zip(weights).zip(0u32..) {
            let seed = weight.to_bits() ^ key.wrapping_add(column.wrapping_mul(0x9E37_79B9));
            *half = self.round(*weight, (mix32(seed) >> 16 & mask) ^ 0x8000);
        }
    }

    /// Adds `noise` 65,536ths of the last place to the magnitude, and cuts the rest off.
    #[inline(always)]
    fn round(self, weight: f32, noise: u32) -> u16 {
        let (sign, magnitude) = (weight.to_bits() >> 16 & 0x8000, weight.abs().to_bits());
        let rounded = match self {
            _ if weight.is_nan() => 0x7FFF,
            Self::Bf16 => (magnitude + noise) >> 16,
            // Below 2^-14 the last place is always 2^-24, which the sum puts at bit 13.
            Self::F16 if magnitude < 0x3880_0000 => {
                let shifted = (weight.abs() + 1.0 / 16_384.0).to_bits() - 0x3880_0000;
                (shifted + (noise >> 3)) >> 13
            }
            Self::F16 => ((magnitude - 0x3800_0000 + (noise >> 3)) >> 13).min(0x7C00),
        };
        (sign | rounded) as u16
    }

    /// Makes a weight what it would be once it was stored.
    #[inline]
    pub fn nearest(self, weight: f32) -> f32 {
        let bits = self.round(weight, 0x8000);
        match self {
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }
}

#[inline(always)]
fn mix32(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x7FEB_352D);
    x = (x ^ x >> 15).wrapping_mul(0x846C_A68B);
    x ^ x >> 16
}

/// A stripe's memory for rows in full precision.
#[derive(Default)]
pub(super) struct WideRows {
    floats: Vec<f32>,
    refs: Vec<RowRef>,
}

impl WideRows {
    /// Gives `each` a store of rows in full precision, the floats of a row there, and some or all of
    /// `refs` as they point into that. If `each` changes the rows, `rounding` must be given.
    #[inline]
    pub fn visit(
        &mut self,
        (storage, layout): (&mut Storage, &RowLayout),
        refs: &[RowRef],
        rounding: Option<Rounding>,
        mut each: impl FnMut(&mut [f32], usize, &[RowRef]),
    ) {
        let (store, stride, dim) = (storage.floats(), layout.stride(), layout.dim);
        let Some(half) = layout.half else { return each(store, stride, refs) };
        let (narrow, wide) = (layout.weight_words, stride - layout.weight_words + dim);
        let place = |at: &RowRef| at.row as usize * stride..(at.row as usize + 1) * stride;
        for refs in refs.chunks(WIDE_FLOATS.div_ceil(wide)) {
            refs.iter().for_each(|at| prefetch_row(store, place(at).start, stride));
            self.floats.resize(self.floats.len().max(refs.len() * wide), 0.0);
            self.refs.clear();
            for ((at, copy), number) in refs.iter().zip(self.floats.chunks_exact_mut(wide)).zip(0..)
            {
                let row = store.get(place(at));
                self.refs.push(RowRef { row: row.map_or(ABSENT, |_| number), ..*at });
                if let Some(row) = row {
                    half.widen(row, &mut copy[..dim]);
                    copy[dim..].copy_from_slice(&row[narrow..]);
                }
            }
            each(&mut self.floats, wide, &self.refs);
            let Some(rounding) = rounding else { continue };
            vectorized(
                #[inline(always)]
                || {
                    for (at, copy) in refs.iter().zip(self.floats.chunks_exact(wide)) {
                        if let Some(row) = store.get_mut(place(at)) {
                            half.narrow(&copy[..dim], row, rounding);
                            row[narrow..].copy_from_slice(&copy[dim..]);
                        }
                    }
                },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(half: Half, weight: f32, rounding: Rounding) -> f32 {
        let (mut row, mut back) = ([0.0], [0.0]);
        half.narrow(&[weight], &mut row, rounding);
        half.widen(&row, &mut back);
        back[0]
    }

    #[test]
    fn every_stored_value_stays_as_it_is() {
        for bits in 0..=u16::MAX {
            let values = [bf16::from_bits(bits).to_f32(), f16::from_bits(bits).to_f32()];
            for (half, value) in [Half::Bf16, Half::F16].into_iter().zip(values) {
                for rounding in [Rounding::Nearest, Rounding::Stochastic(bits.into())] {
                    let back = stored(half, value, rounding);
                    assert!(back.to_bits() == value.to_bits() || (back.is_nan() && value.is_nan()));
                }
            }
        }
        assert_eq!(
            [65_519.0, F16_LIMIT].map(|it| Half::F16.nearest(it)),
            [65_504.0, f32::INFINITY]
        );
    }

    #[test]
    fn stochastic_rounding_takes_a_neighbour_and_keeps_the_mean() {
        let bf16 = [(1.001, 1.0 / 128.0), (-0.300_1, 1.0 / 512.0)].map(|it| (Half::Bf16, it));
        let f16 =
            [(1.000_1, 1.0 / 1024.0), (-2e-8, 6e-8), (3.1e-5, 6e-8)].map(|it| (Half::F16, it));
        for (half, (weight, place)) in bf16.into_iter().chain(f16) {
            let error =
                |update| f64::from(stored(half, weight, Rounding::Stochastic(update)) - weight);
            assert!((0..40_000).all(|update| error(update).abs() < place));
            assert!(
                ((0..40_000).map(error).sum::<f64>() / 40_000.0).abs() < 0.01 * place,
                "{weight}"
            );
            assert!(f64::from(half.nearest(weight) - weight).abs() <= place / 2.0);
        }
    }
}
