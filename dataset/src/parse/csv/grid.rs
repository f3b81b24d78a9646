//! The cells of a tile, as the SIMD reader sees them. They must be unquoted and in one block.

use std::ptr;

use oxteam_base::Tensor;

use super::{Form, Layout, Row};
use crate::parse::TILE;
use crate::parse::block::RawRow;
use crate::parse::numbers::{NumberKind, PerRow, ValueOffsets};
use crate::schema::Field;

pub(super) struct Grid<'a> {
    text: &'a [u8],
    layout: &'a Layout,
    /// Each row's offset in `text`, and its cells' offsets in the row.
    rows: PerRow<(u32, &'a [u32])>,
    len: usize,
    /// The cell after the last one that was read, and where it starts in each row.
    following: Option<(usize, PerRow<u32>)>,
}

impl<'a> Grid<'a> {
    pub fn of(raw: &[RawRow<'a>], rows: &[Option<Row<'a>>]) -> Option<Self> {
        let (block, first) = (raw[0].block, rows[0]?);
        let mut places = [(raw[0].span.start, first.starts); TILE];
        for ((raw, row), place) in raw.iter().zip(rows).zip(&mut places) {
            let row = row.filter(|row| row.form == Form::Plain && ptr::eq(raw.block, block))?;
            *place = (raw.span.start, row.starts);
        }
        Some(Self {
            text: &block.buffers.bytes,
            layout: first.layout,
            rows: places,
            len: raw.len(),
            following: None,
        })
    }

    /// Appends field number `index` of all rows to `column`. If it fails, it appends nothing.
    pub fn read<N: NumberKind>(
        &mut self,
        numbers: N,
        field: &Field,
        index: usize,
        column: &mut Tensor,
    ) -> bool {
        let (first, width, len) = (self.layout.starts[index], field.width.unwrap_or(1), self.len);
        let cells = Columns { grid: self, first, width };
        let fill = |values: &mut _| if numbers.read_simd(cells, width, values) { len } else { 0 };
        field.fill_regular(column, N::values, len, fill) > 0
    }

    #[inline(always)]
    fn starts(&self, cell: usize) -> PerRow<u32> {
        let mut starts = [0; TILE];
        for (start, (row, cells)) in starts.iter_mut().zip(&self.rows) {
            *start = row + cells[cell];
        }
        starts
    }
}

/// One slot's cells.
struct Columns<'g, 'a> {
    grid: &'g mut Grid<'a>,
    first: usize,
    width: usize,
}

impl ValueOffsets for Columns<'_, '_> {
    #[inline(always)]
    fn text(&self) -> &[u8] {
        self.grid.text
    }

    #[inline(always)]
    fn first_starts(&self) -> Option<PerRow<u32>> {
        match &self.grid.following {
            Some((cell, starts)) if *cell == self.first => Some(*starts),
            _ => Some(self.grid.starts(self.first)),
        }
    }

    #[inline(always)]
    fn ends_at(&self, place: usize, at: &PerRow<u32>, _: &PerRow<u32>) -> bool {
        let (cell, mut differences) = (self.first + place + 1, 0);
        for (at, (row, cells)) in at.iter().zip(&self.grid.rows) {
            differences |= (at + 1) ^ (row + cells[cell]);
        }
        differences == 0
    }

    #[inline(always)]
    fn finish(self, following: PerRow<u32>) {
        self.grid.following = Some((self.first + self.width, following));
    }
}
