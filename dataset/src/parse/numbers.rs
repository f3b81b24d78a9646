//! The quick readers of ids and floats, for the formats that have a slot in one place in every row.

use oxteam_base::Tensor;

use super::TILE;
#[cfg(target_arch = "x86_64")]
use super::simd;
use crate::text::{WINDOW, leading_float, leading_id};

/// A value for each row of a tile. Those that a short tile leaves over repeat its first row.
pub(super) type PerRow<T> = [T; TILE];

/// Where one slot's values lie in the rows of a tile. One byte parts each from the next.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(super) trait ValueOffsets {
    /// It has a block's padding after any row.
    fn text(&self) -> &[u8];

    /// Of each row's first value.
    fn first_starts(&self) -> Option<PerRow<u32>>;

    /// Whether the values with that number all end `at` these places, which have the bytes `next`.
    fn ends_at(&self, place: usize, at: &PerRow<u32>, next: &PerRow<u32>) -> bool;

    /// All values have been read, and what follows them starts there.
    fn finish(self, following: PerRow<u32>);
}

/// The eight bytes at a place. All places that are ever asked for lie within the text's padding.
#[inline(always)]
pub(super) fn word(text: &[u8], at: u32) -> u64 {
    u64::from_le_bytes(text[at as usize..at as usize + 8].as_chunks().0[0])
}

/// A kind of slot whose usual spellings have a quick reader.
pub(super) trait NumberKind: Copy {
    type Value: Copy + Default;
    fn leading(self, window: &[u8; WINDOW]) -> Option<(Self::Value, usize)>;
    fn values(column: &mut Tensor) -> &mut Vec<Self::Value>;

    /// Fills `values` with `width` for each row, unless any has another spelling.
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

    fn read_simd(self, places: impl ValueOffsets, width: usize, values: &mut [f32]) -> bool {
        cfg_select! {
            target_arch = "x86_64" => simd::floats(places, width, values),
            _ => false,
        }
    }
}

/// The tiles for which a slot is not read abreast, since that has just failed.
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
