//! The fast paths for ids and floats that CSV and MultiSlot share.

use oxteam_base::Tensor;

use super::TILE;
#[cfg(target_arch = "x86_64")]
use super::simd;
use crate::text::{WINDOW, leading_float, leading_id};

/// A value for each row of a tile. In a short tile, the spare entries repeat the first row's.
pub(super) type PerRow<T> = [T; TILE];

/// Where one slot's values lie in the rows of a tile. One byte separates each from the next.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(super) trait ValueOffsets {
    /// The text, in which a block's padding follows every row.
    fn text(&self) -> &[u8];

    /// The offset of each row's first value, or `None` if the rows do not suit the SIMD reader.
    fn first_starts(&self) -> Option<PerRow<u32>>;

    /// Whether value number `place` may end at `at` in every row. `next` has the bytes found there.
    fn ends_at(&self, place: usize, at: &PerRow<u32>, next: &PerRow<u32>) -> bool;

    /// Called once all values are read, with the offset of what follows them in each row.
    fn finish(self, following: PerRow<u32>);
}

/// The eight bytes at an offset. The text's padding keeps them within bounds.
#[inline(always)]
pub(super) fn word(text: &[u8], at: u32) -> u64 {
    u64::from_le_bytes(text[at as usize..at as usize + 8].as_chunks().0[0])
}

/// Ids or floats, each with a scalar and a SIMD reader for plainly written numbers.
pub(super) trait NumberKind: Copy {
    type Value: Copy + Default;
    fn leading(self, window: &[u8; WINDOW]) -> Option<(Self::Value, usize)>;
    fn values(column: &mut Tensor) -> &mut Vec<Self::Value>;

    /// Reads `width` values of each row into `values`. Returns false if any is not plainly written.
    fn read_simd(self, places: impl ValueOffsets, width: usize, values: &mut [Self::Value])
    -> bool;
}

#[derive(Clone, Copy)]
pub(super) struct Ids;

impl NumberKind for Ids {
    type Value = u64;

    #[inline(always)]
    fn leading(self, window: &[u8; WINDOW]) -> Option<(u64, usize)> {
        leading_id(window)
    }

    #[inline(always)]
    fn values(column: &mut Tensor) -> &mut Vec<u64> {
        column.ids_mut()
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn read_simd(self, places: impl ValueOffsets, width: usize, values: &mut [u64]) -> bool {
        cfg_select! {
            target_arch = "x86_64" => simd::ids(places, width, values),
            _ => false,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Floats;

impl NumberKind for Floats {
    type Value = f32;

    #[inline(always)]
    fn leading(self, window: &[u8; WINDOW]) -> Option<(f32, usize)> {
        leading_float(window)
    }

    #[inline(always)]
    fn values(column: &mut Tensor) -> &mut Vec<f32> {
        column.floats_mut()
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn read_simd(self, places: impl ValueOffsets, width: usize, values: &mut [f32]) -> bool {
        cfg_select! {
            target_arch = "x86_64" => simd::floats(places, width, values),
            _ => false,
        }
    }
}

/// After the SIMD reader has failed on a slot, the number of tiles to wait before trying again.
#[derive(Clone, Copy, Default)]
pub(super) struct SimdBackoff(u8);

impl SimdBackoff {
    const TILES: u8 = 15;

    #[inline(always)]
    pub fn attempt(&mut self, read: impl FnOnce() -> bool) -> bool {
        let is_read = self.0 == 0 && read();
        self.0 = if is_read { 0 } else { self.0.checked_sub(1).unwrap_or(Self::TILES) };
        is_read
    }
}
