//! CSV and TSV. A tile of rows is first cut into cells, which are then read slot by slot.

pub(crate) mod dialect;
mod grid;
pub(crate) mod layout;

use oxteam_base::{Batch, Tensor};
use wide::u8x16;

pub(crate) use self::dialect::UNCLOSED_QUOTE;
use self::grid::Grid;
pub(crate) use self::layout::Layout;
use self::layout::separator_hint;
use super::TILE;
use super::numbers::{Floats, Ids, SimdBackoff};
use crate::error::{RowError, quote};
use crate::parse::block::{Content, PADDING, RawRow};
use crate::schema::{Field, Kind, Schema, plain_category, plain_float, plain_id, push_text};
use crate::text::has_decimal_comma;

/// The cells of a tile.
#[derive(Default)]
pub(crate) struct Cells {
    /// For each row, the offset of each cell, and then the offset that a further cell would have.
    starts: Vec<u32>,
    /// Copies of the rows that needed it, with quotes removed and decimal commas made points.
    rewritten: Vec<u8>,
    /// One for each field.
    backoffs: Vec<SimdBackoff>,
}

/// A row that is cut into cells.
#[derive(Clone, Copy)]
struct Row<'a> {
    text: &'a [u8],
    starts: &'a [u32],
    layout: &'a Layout,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// As in the file, where cells may have padding.
    Plain,
    /// As in the file, where any quotes are the first and last bytes of a cell.
    Quoted,
    /// Only the cells' texts, in [`Cells::rewritten`].
    Rewritten,
}

impl<'a> Row<'a> {
    /// The bytes from a cell's start onwards, and the length of its text.
    #[inline(always)]
    fn onwards(&self, cell: usize) -> (&'a [u8], usize) {
        let (start, next) = (self.starts[cell], self.starts[cell + 1]);
        let (text, length) = (&self.text[start as usize..], (next - start - 1) as usize);
        if self.form == Form::Quoted {
            // Marked as cold, so that this stays a branch and unquoted rows pay nothing for it.
            std::hint::cold_path();
            return text.strip_prefix(b"\"").map_or((text, length), |text| (text, length - 2));
        }
        (text, length)
    }

    fn cell(&self, cell: usize) -> &'a [u8] {
        let (text, length) = self.onwards(cell);
        let is_exact = self.form == Form::Rewritten
            || (self.form == Form::Quoted && self.text[self.starts[cell] as usize] == b'"');
        if is_exact { &text[..length] } else { self.layout.dialect.trim(&text[..length]) }
    }

    /// The text at some `place` among the cells of the field with this index.
    #[inline]
    fn cell_of(&self, field: usize, place: usize) -> &'a [u8] {
        match self.layout.absent[field] {
            true => self.layout.constant(field).unwrap_or_default(),
            false => self.cell(self.layout.starts[field] + place),
        }
    }

    /// Checks the number of cells, and drops an empty leading one.
    #[inline]
    fn checked(mut self, schema: &Schema, raw: RawRow<'_>) -> Result<Self, RowError> {
        let shape = &self.layout.shape;
        if shape.leading {
            if !self.cell(0).is_empty() {
                let reason = "expected an empty first cell, as in the first rows";
                return Err(RowError::new(reason, quote(self.cell(0))));
            }
            self.starts = &self.starts[1..];
        }
        let (count, most) = (self.starts.len() - 1, *shape.cells.end());
        if (*shape.cells.start()..=shape.with_empty).contains(&count)
            && (most..count).all(|cell| self.cell(cell).is_empty())
        {
            return Ok(self);
        }
        let source = if schema.desc.header { "the header has" } else { "dataset.slots lists" };
        let may_be_a_title =
            !schema.desc.header && raw.span.line == 1 + schema.desc.skip_lines as u64;
        let title_hint = may_be_a_title.then(|| "dataset.skip_lines leaves out a title".to_owned());
        let hint = separator_hint(schema, raw.padded(0)).or(title_hint).unwrap_or_default();
        Err(RowError::new(format!("expected {most} cells, as {source}"), count).hint(&hint))
    }
}

/// Appends the rows to the batch. A bad row gets placeholders, and its first error in `errors`.
pub(super) fn parse_tile(
    schema: &Schema,
    raw: &[RawRow<'_>],
    cells: &mut Cells,
    batch: &mut Batch,
    errors: &mut [Option<RowError>],
) {
    cells.starts.clear();
    cells.rewritten.clear();
    let mut splits = [None; TILE];
    for ((raw, split), error) in raw.iter().zip(&mut splits).zip(errors.iter_mut()) {
        let Content::Cells { layout, quotes } = &raw.block.content else { continue };
        let first = cells.starts.len();
        match cells.split(*raw, layout, *quotes) {
            Ok(form) => *split = Some((first, cells.starts.len(), &**layout, form)),
            Err(new) => *error = Some(new),
        }
    }
    cells.rewritten.extend([0; PADDING]);
    let mut rows = [None; TILE];
    for (((raw, split), row), error) in raw.iter().zip(splits).zip(&mut rows).zip(errors.iter_mut())
    {
        let Some((first, end, layout, form)) = split else { continue };
        let text = if form == Form::Rewritten { &cells.rewritten } else { raw.padded(PADDING) };
        match (Row { text, starts: &cells.starts[first..end], layout, form }).checked(schema, *raw)
        {
            Ok(checked) => *row = Some(checked),
            Err(new) => *error = Some(new),
        }
    }
    let (rows, first_row) = (&rows[..raw.len()], batch.rows() - raw.len());

    let [ins_id, content, logkey] = schema.desc.prefixes();
    let ins_id_cell = if logkey { schema.desc.prefix_count() - 1 } else { 0 };
    for (texts, present, cell) in [
        (&mut batch.ins_ids, ins_id || logkey, ins_id_cell),
        (&mut batch.contents, content, ins_id.into()),
    ] {
        if present {
            rows.iter().for_each(|row| texts.push(row.map_or(&[], |row| row.cell(cell))));
        }
    }
    let mut grid = Grid::of(raw, rows);
    let has_constants = rows.iter().flatten().any(|row| !row.layout.constants.is_empty());
    cells.backoffs.resize(schema.fields.len(), SimdBackoff::default());
    for (index, (field, backoff)) in schema.fields.iter().zip(&mut cells.backoffs).enumerate() {
        for texts in field.texts(&mut batch.ins_ids, &mut batch.contents) {
            for row in rows {
                texts.push(row.map_or(&[], |row| row.cell_of(index, 0)));
            }
        }
        let mut read_simd = |grid: &mut Grid<'_>| match field.kind {
            Kind::Id => grid.read(Ids, field, index, &mut batch.columns[field.column]),
            Kind::Float => grid.read(Floats, field, index, &mut batch.columns[field.column]),
            _ => false,
        };
        let is_plain = field.is_plain()
            && !(has_constants && rows.iter().flatten().any(|row| row.layout.absent[index]));
        if is_plain && grid.as_mut().is_some_and(|grid| backoff.attempt(|| read_simd(grid))) {
            continue;
        }
        let mut slot = Slot { field, index, rows, first_row, columns: &mut batch.columns, errors };
        match field.kind {
            Kind::Skip => {}
            _ if !is_plain => (0..rows.len()).for_each(|place| slot.fill_slowly(place)),
            Kind::Text => slot.fill_texts(),
            Kind::Id => slot.fill(Tensor::ids_mut, plain_id),
            Kind::Category { seed } if !field.is_canonical => {
                slot.fill(Tensor::ids_mut, |text, length| plain_category(&text[..length], seed))
            }
            Kind::Category { .. } | Kind::Buckets { .. } => {
                slot.fill(Tensor::ids_mut, |text, length| field.read_plain(text, length)?.id())
            }
            #[expect(clippy::redundant_closure, reason = "only a closure can be forced inline")]
            Kind::Float => slot.fill(
                Tensor::floats_mut,
                #[inline(always)]
                |text, length| plain_float(text, length),
            ),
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
    errors: &'t mut [Option<RowError>],
}

impl Slot<'_, '_> {
    /// `plain` is the fast path for a cell. A row that it refuses takes the slow path.
    #[inline(never)]
    fn fill<T: Copy + Default>(
        &mut self,
        values: impl Fn(&mut Tensor) -> &mut Vec<T>,
        plain: impl Fn(&[u8], usize) -> Option<T>,
    ) {
        let (field, index, mut done) = (self.field, self.index, 0);
        while done < self.rows.len() {
            done += field.fill_plain(
                &mut self.columns[field.column],
                &values,
                &self.rows[done..],
                #[inline(always)]
                |row, place| {
                    let row = row.as_ref()?;
                    let (text, length) = row.onwards(row.layout.starts[index] + place);
                    plain(text, length)
                },
            );
            if done < self.rows.len() {
                self.fill_slowly(done);
                done += 1;
            }
        }
    }

    fn fill_texts(&mut self) {
        let column = &mut self.columns[self.field.column];
        for row in self.rows {
            row.inspect(|row| push_text(column, row.cell_of(self.index, 0)));
            column.end_row();
        }
    }

    fn fill_slowly(&mut self, place: usize) {
        let (field, number) = (self.field, self.first_row + place);
        let Some(row) = self.rows[place] else {
            return field.write_placeholder(self.columns, number);
        };
        let index = self.index;
        field.fill_row(self.columns, number, &mut self.errors[place], |columns| {
            (0..field.cells())
                .try_for_each(|cell| field.push_cell(row.cell_of(index, cell), columns))
        });
    }
}

impl Cells {
    /// The first cell of each field, or `None` if the row is bad.
    pub fn of_fields<'a>(&'a mut self, schema: &Schema, raw: RawRow<'a>) -> Option<Vec<&'a [u8]>> {
        let Content::Cells { layout, quotes } = &raw.block.content else { return None };
        self.starts.clear();
        self.rewritten.clear();
        let form = self.split(raw, layout, *quotes).ok()?;
        let text = if form == Form::Rewritten { &self.rewritten } else { raw.padded(PADDING) };
        let row = Row { text, starts: &self.starts, layout, form }.checked(schema, raw).ok()?;
        Some((0..layout.starts.len()).map(|field| row.cell_of(field, 0)).collect())
    }

    /// Splits a row into cells, and appends their offsets to `starts`.
    #[inline]
    fn split(&mut self, row: RawRow<'_>, layout: &Layout, quotes: bool) -> Result<Form, RowError> {
        let (text, commas) = (row.padded(0), &layout.decimal_commas);
        layout.dialect.check_cells(text)?;
        if !layout.dialect.doubled && (commas.is_empty() || memchr::memchr(b',', text).is_none()) {
            let first = self.starts.len();
            find_starts(row.padded(PADDING), layout.dialect.separator, &mut self.starts);
            let is_wrapped = |ends: &&[u32]| {
                matches!(text[ends[0] as usize..ends[1] as usize - 1], [b'"', .., b'"'])
            };
            match if quotes { memchr::memchr_iter(b'"', text).count() } else { 0 } {
                0 => return Ok(Form::Plain),
                quotes
                    if quotes == 2 * self.starts[first..].windows(2).filter(is_wrapped).count() =>
                {
                    return Ok(Form::Quoted);
                }
                _ => self.starts.truncate(first),
            }
        }
        let mut start = self.rewritten.len();
        let mut commas = layout.shape.leading.then_some(&false).into_iter().chain(commas);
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
        Ok(Form::Rewritten)
    }
}

/// Appends where each cell of a padded row starts. It works on a mask of 64 bytes at a time, which
/// avoids a mispredicted branch for each cell.
#[inline]
fn find_starts(padded: &[u8], separator: u8, starts: &mut Vec<u32>) {
    let (length, separators) = (padded.len() - PADDING, u8x16::splat(separator));
    starts.push(0);
    for (at, chunk) in (0..length).step_by(64).zip(padded.as_chunks::<64>().0) {
        let quarters = chunk
            .as_chunks()
            .0
            .iter()
            .rev()
            .map(|bytes| u8x16::from_array(*bytes).simd_eq(separators).to_bitmask());
        let mut mask = quarters.fold(0, |mask: u64, quarter| mask << 16 | u64::from(quarter));
        mask &= !u64::MAX.unbounded_shl((length - at) as u32);
        let end = starts.len() + mask.count_ones() as usize;
        // Writing a few offsets too many costs less than a branch on their number.
        while starts.len() < end {
            starts.extend_from_slice(&std::array::from_fn::<_, 12, _>(|_| {
                let start = at as u32 + mask.trailing_zeros() + 1;
                mask &= mask.wrapping_sub(1);
                start
            }));
        }
        starts.truncate(end);
    }
    starts.push(length as u32 + 1);
}
