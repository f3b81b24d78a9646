//! Id slots whose rows have different numbers of values.

use oxteam_base::Tensor;

use super::Tile;
#[cfg(target_arch = "x86_64")]
use super::tokens::{SHORT_LIST, Tokens};
use crate::schema::Field;

/// Splitting a tile into tokens pays only if much of its text is lists, which the last tile tells.
#[derive(Default)]
pub(super) struct Lists {
    #[cfg(target_arch = "x86_64")]
    tokens: Tokens,
    /// Whether this tile has been split, once that has been decided.
    is_split: Option<bool>,
    pub are_common: bool,
    /// The bytes of this tile that were such lists.
    pub bytes: usize,
}

impl Lists {
    pub fn end_tile(&mut self, tile_bytes: usize) {
        self.are_common = 4 * std::mem::take(&mut self.bytes) > tile_bytes;
        self.is_split = None;
    }

    /// Appends the slot of each row from `first` on, for as long as its ids are plainly written.
    /// Returns the first row that is left.
    #[cfg(target_arch = "x86_64")]
    pub fn read(
        &mut self,
        tile: &mut Tile<'_, '_>,
        first: usize,
        field: &Field,
        columns: &mut [Tensor],
    ) -> usize {
        let lines = &mut tile.lines;
        if !*self.is_split.get_or_insert_with(|| self.are_common && self.tokens.split(lines)) {
            return first;
        }
        for row in first..lines.len {
            let Some((count, values)) = self.tokens.take_list(row, &mut lines.starts[row]) else {
                return row;
            };
            let column = &mut columns[field.column];
            let end = column.ids().len() + count;
            if count <= SHORT_LIST {
                column.ids_mut().extend_from_slice(&values[..SHORT_LIST]);
                column.ids_mut().truncate(end);
            } else {
                column.ids_mut().extend_from_slice(&values[..count]);
            }
            if field.drop_zeros || field.has_default() {
                field.fill_row(columns, tile.first_row + row, &mut tile.errors[row], |_| Ok(()));
            } else {
                column.offsets_mut().push(end as u32);
            }
        }
        lines.len
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn read(&self, _: &mut Tile<'_, '_>, first: usize, _: &Field, _: &mut [Tensor]) -> usize {
        first
    }
}
