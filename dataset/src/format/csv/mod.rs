//! CSV and TSV. A tile of rows is first cut into cells, which are then read slot by slot.

pub(crate) mod dialect;
pub(crate) mod layout;

use oxteam_base::{Batch, Tensor};

pub(crate) use self::dialect::UNCLOSED_QUOTE;
pub(crate) use self::layout::Layout;
use self::layout::{prefix_cells, separator_hint};
use super::TILE;
use crate::Schema;
use crate::complaint::{Complaint, quote};
use crate::field::{Field, Kind, plain_category, plain_float, plain_id};
use crate::spelling::has_decimal_comma;
use crate::streaming::block::{Content, PADDING, RawRow};

/// The cells of a tile.
#[derive(Default)]
pub(crate) struct Cells {
    /// For each row, where each cell starts, and where one more would.
    starts: Vec<u32>,
    /// Rows that had quotes or decimal commas, without them.
    rewritten: Vec<u8>,
}

/// A row that is cut into cells.
#[derive(Clone, Copy)]
struct Row<'a> {
    text: &'a [u8],
    starts: &'a [u32],
    layout: &'a Layout,
    /// Its cells may still have padding.
    as_written: bool,
}

impl<'a> Row<'a> {
    /// A cell's text and all that follows it, and the text's length.
    #[inline(always)]
    fn open_ended(&self, cell: usize) -> (&'a [u8], usize) {
        let (start, next) = (self.starts[cell], self.starts[cell + 1]);
        (&self.text[start as usize..], (next - start - 1) as usize)
    }

    fn cell(&self, cell: usize) -> &'a [u8] {
        let (text, length) = self.open_ended(cell);
        if self.as_written { self.layout.dialect.trim(&text[..length]) } else { &text[..length] }
    }

    /// Without its margins, if it has the right number of cells.
    #[inline]
    fn checked(mut self, schema: &Schema, raw: RawRow<'_>) -> Result<Self, Complaint> {
        let margins = &self.layout.margins;
        if margins.leading {
            if !self.cell(0).is_empty() {
                return Err(Complaint::new(
                    "expected an empty first cell, as in the first rows",
                    quote(self.cell(0)),
                ));
            }
            self.starts = &self.starts[1..];
        }
        let (count, most) = (self.starts.len() - 1, *margins.cells.end());
        if (*margins.cells.start()..=margins.with_empty).contains(&count)
            && (most..count).all(|cell| self.cell(cell).is_empty())
        {
            return Ok(self);
        }
        let source = if schema.desc.header { "the header has" } else { "dataset.slots lists" };
        let hint = separator_hint(schema, raw.padded(0)).unwrap_or_default();
        Err(Complaint::new(format!("expected {most} cells, as {source}"), count).hint(hint))
    }
}

/// Appends the rows to the batch's columns. A bad row gets placeholder values, and its first
/// complaint goes into `complaints`.
pub(super) fn parse_tile(
    schema: &Schema,
    raw: &[RawRow<'_>],
    cells: &mut Cells,
    batch: &mut Batch,
    complaints: &mut [Option<Complaint>],
) {
    cells.starts.clear();
    cells.rewritten.clear();
    let mut cuts = [None; TILE];
    for ((raw, cut), complaint) in raw.iter().zip(&mut cuts).zip(complaints.iter_mut()) {
        let Content::Cells { layout, quotes } = &raw.block.content else { continue };
        let first = cells.starts.len();
        match cells.cut(*raw, layout, *quotes) {
            Ok(as_written) => *cut = Some((first, cells.starts.len(), &**layout, as_written)),
            Err(new) => *complaint = Some(new),
        }
    }
    cells.rewritten.extend([0; PADDING]);
    let mut rows = [None; TILE];
    for (((raw, cut), row), complaint) in
        raw.iter().zip(cuts).zip(&mut rows).zip(complaints.iter_mut())
    {
        let Some((first, end, layout, as_written)) = cut else { continue };
        let text = if as_written { raw.padded(PADDING) } else { &cells.rewritten };
        match (Row { text, starts: &cells.starts[first..end], layout, as_written })
            .checked(schema, *raw)
        {
            Ok(checked) => *row = Some(checked),
            Err(new) => *complaint = Some(new),
        }
    }
    let (rows, first_row) = (&rows[..raw.len()], batch.rows() - raw.len());

    let [ins_id, content, logkey] = schema.desc.prefixes();
    let ins_id_cell = if logkey { prefix_cells(schema) - 1 } else { 0 };
    for (texts, present, cell) in [
        (&mut batch.ins_ids, ins_id || logkey, ins_id_cell),
        (&mut batch.contents, content, ins_id.into()),
    ] {
        if present {
            rows.iter().for_each(|row| texts.push(row.map_or(&[], |row| row.cell(cell))));
        }
    }
    for (index, field) in schema.fields.iter().enumerate() {
        for texts in field.texts(&mut batch.ins_ids, &mut batch.contents) {
            rows.iter().for_each(|row| {
                texts.push(row.map_or(&[], |row| row.cell(row.layout.starts[index])))
            });
        }
        let mut slot =
            Slot { field, index, rows, first_row, columns: &mut batch.columns, complaints };
        match field.kind {
            Kind::Skip => {}
            _ if field.separator.is_some() || field.weighted || field.drop_zeros => {
                slot.fill(Tensor::ids_mut, |_, _| None)
            }
            Kind::Id => slot.fill(Tensor::ids_mut, plain_id),
            Kind::Category { seed } => {
                slot.fill(Tensor::ids_mut, |text, length| plain_category(&text[..length], seed))
            }
            Kind::Buckets { .. } => {
                slot.fill(Tensor::ids_mut, |text, length| field.read_plain(text, length)?.id())
            }
            Kind::Float => slot.fill(Tensor::floats_mut, plain_float),
            Kind::Label(_) => slot
                .fill(Tensor::floats_mut, |text, length| field.read_plain(text, length)?.float()),
        }
    }
}

/// One slot of a tile.
struct Slot<'t, 'a> {
    field: &'t Field,
    index: usize,
    rows: &'t [Option<Row<'a>>],
    first_row: usize,
    columns: &'t mut [Tensor],
    complaints: &'t mut [Option<Complaint>],
}

impl Slot<'_, '_> {
    /// `plain` reads a cell's usual spelling. A row with any other goes the general way.
    #[inline(never)]
    fn fill<T>(
        &mut self,
        values: impl Fn(&mut Tensor) -> &mut Vec<T>,
        plain: impl Fn(&[u8], usize) -> Option<T>,
    ) {
        let (field, width) = (self.field, self.field.cells());
        let mut done = 0;
        while done < self.rows.len() {
            let column = &mut self.columns[field.column];
            let values = values(column);
            let (start, before) = (values.len(), done);
            'rows: for row in self.rows[done..].iter().map_while(Option::as_ref) {
                let first = row.layout.starts[self.index];
                for cell in first..first + width {
                    let (text, length) = row.open_ended(cell);
                    let Some(value) = plain(text, length) else { break 'rows };
                    values.push(value);
                }
                done += 1;
            }
            values.truncate(start + (done - before) * width);
            if field.width.is_none() {
                column.offsets_mut().extend(start as u32 + 1..(start + done - before) as u32 + 1);
            }
            if done < self.rows.len() {
                self.fill_unusual(done);
                done += 1;
            }
        }
    }

    fn fill_unusual(&mut self, place: usize) {
        let (field, number) = (self.field, self.first_row + place);
        let Some(row) = self.rows[place] else {
            return field.write_placeholder(self.columns, number);
        };
        let first = row.layout.starts[self.index];
        field.fill_row(self.columns, number, &mut self.complaints[place], |columns| {
            (first..first + field.cells())
                .try_for_each(|cell| field.push_cell(row.cell(cell), columns))
        });
    }
}

impl Cells {
    /// Each field's first cell, unless the row is bad.
    pub fn of_fields<'a>(&'a mut self, schema: &Schema, raw: RawRow<'a>) -> Option<Vec<&'a [u8]>> {
        let Content::Cells { layout, quotes } = &raw.block.content else { return None };
        self.starts.clear();
        self.rewritten.clear();
        let as_written = self.cut(raw, layout, *quotes).ok()?;
        let text = if as_written { raw.padded(PADDING) } else { &self.rewritten };
        let row =
            Row { text, starts: &self.starts, layout, as_written }.checked(schema, raw).ok()?;
        Some(layout.starts.iter().map(|cell| row.cell(*cell)).collect())
    }

    /// Appends a row's starts. Returns whether they point into the row, and not into `rewritten`.
    #[inline]
    fn cut(&mut self, row: RawRow<'_>, layout: &Layout, quotes: bool) -> Result<bool, Complaint> {
        let (text, commas) = (row.padded(0), &layout.decimal_commas);
        let has = |byte: u8| memchr::memchr(byte, text).is_some();
        if !(quotes && has(b'"')) && (commas.is_empty() || !has(b',')) {
            find_starts(row.padded(PADDING), layout.dialect.separator, &mut self.starts);
            return Ok(true);
        }
        let mut start = self.rewritten.len();
        let mut commas = layout.margins.leading.then_some(&false).into_iter().chain(commas);
        self.starts.push(start as u32);
        layout.dialect.unquote(text, &mut self.rewritten, |out| {
            let cell = &mut out[start..];
            if commas.next() == Some(&true)
                && cell.split(|byte| b" |:;".contains(byte)).any(has_decimal_comma)
            {
                cell.iter_mut().filter(|byte| **byte == b',').for_each(|comma| *comma = b'.');
            }
            out.push(b'\n');
            start = out.len();
            self.starts.push(start as u32);
        })?;
        Ok(false)
    }
}

/// Appends where each cell of a padded row starts. A mask of 64 bytes at a time spares the
/// processor a guess about each cell's length.
#[inline]
fn find_starts(padded: &[u8], separator: u8, starts: &mut Vec<u32>) {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let length = padded.len() - PADDING;
    starts.push(0);
    for (at, chunk) in (0..length).step_by(64).zip(padded.as_chunks::<64>().0) {
        let mut mask = 0;
        for (index, word) in chunk.as_chunks().0.iter().enumerate() {
            let differences = u64::from_le_bytes(*word) ^ (ONES * u64::from(separator));
            // The top bit of each byte that is 0; the product then gathers those eight bits.
            let zeros =
                !(((differences & (ONES * 0x7f)) + ONES * 0x7f) | differences) & (ONES * 0x80);
            mask |= (zeros.wrapping_mul(0x0002_0408_1020_4081) >> 56) << (8 * index);
        }
        mask &= !u64::MAX.unbounded_shl((length - at) as u32);
        starts.extend((0..mask.count_ones()).map(|_| {
            let start = at as u32 + mask.trailing_zeros() + 1;
            mask &= mask - 1;
            start
        }));
    }
    starts.push(length as u32 + 1);
}
