//! A tile whose cells all lie in one block as the file has them, so that numbers can be read abreast.

use std::array::from_fn;
use std::ptr;

use oxteam_base::Tensor;

use super::{Form, Layout, Row};
use crate::field::Field;
use crate::format::TILE;
use crate::format::numbers::{Each, Numbers, Places};
use crate::streaming::block::RawRow;

pub(super) struct Grid<'a> {
    text: &'a [u8],
    layout: &'a Layout,
    /// Each row's place in the text, and its cells' places in the row.
    rows: Each<(u32, &'a [u32])>,
    len: usize,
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
        })
    }

    /// Appends all rows to the column of field number `index`, or none.
    pub fn read<N: Numbers>(
        &self,
        numbers: N,
        field: &Field,
        index: usize,
        column: &mut Tensor,
    ) -> bool {
        let (mut cells, width) =
            (Columns { grid: self, first: self.layout.starts[index] }, field.width.unwrap_or(1));
        let fill =
            |values: &mut _| if numbers.abreast(&mut cells, width, values) { self.len } else { 0 };
        field.fill_regular(column, N::values, self.len, fill) > 0
    }

    #[inline(always)]
    fn starts(&self, cell: usize) -> Each<u32> {
        from_fn(
            #[inline(always)]
            |row| self.rows[row].0 + self.rows[row].1[cell],
        )
    }
}

/// One slot's cells.
struct Columns<'g, 'a> {
    grid: &'g Grid<'a>,
    first: usize,
}

impl Places for Columns<'_, '_> {
    #[inline(always)]
    fn text(&self) -> &[u8] {
        self.grid.text
    }

    #[inline(always)]
    fn starts(&mut self, place: usize) -> Option<Each<u32>> {
        Some(self.grid.starts(self.first + place))
    }

    #[inline(always)]
    fn ends_at(&mut self, place: usize, at: &Each<u32>, _: &Each<u32>) -> bool {
        let following = self.grid.starts(self.first + place + 1);
        at.iter().zip(following).fold(true, |all, (at, following)| all & (at + 1 == following))
    }
}
