//! PaddlePaddle's MultiSlot text: for each slot, a count and that many values.
//!
//! A tile of rows is parsed slot by slot. Each loop then fills one column, and the processor can
//! overlap its iterations, which it cannot do for the tokens of one row.

mod line;
mod lists;
#[cfg(target_arch = "x86_64")]
mod tokens;
mod uniform;

use oxteam_base::{Batch, Tensor, Texts};

use self::line::Line;
use self::lists::Lists;
use self::uniform::UniformSlot;
use super::TILE;
use super::numbers::{Floats, Ids, NumberKind, PerRow, SimdBackoff};
use crate::error::{RowError, quote};
use crate::parse::block::{Content, PADDING, RawRow};
use crate::schema::{Field, Kind, Schema};
use crate::text::{WINDOW, parse_id};

/// One reader's buffers for MultiSlot.
#[derive(Default)]
pub(super) struct Scratch {
    /// A copy of a tile's rows, if they come from several blocks.
    text: Vec<u8>,
    /// One for each field.
    backoffs: Vec<SimdBackoff>,
    lists: Lists,
}

impl Scratch {
    /// Whether much of the last tile was lists of ids.
    pub fn has_lists(&self) -> bool {
        self.lists.are_common
    }
}

/// Appends the rows to the batch. A bad row gets placeholders, and its first error in `errors`.
pub(super) fn parse_tile(
    schema: &Schema,
    rows: &[RawRow<'_>],
    Scratch { text, backoffs, lists }: &mut Scratch,
    batch: &mut Batch,
    errors: &mut [Option<RowError>],
) {
    backoffs.resize(schema.fields.len(), SimdBackoff::default());
    let first_row = batch.rows() - rows.len();
    let mut tile = Tile { lines: Lines::new(rows, text), errors, first_row };
    let tile_bytes = tile.lines.bytes_left();
    let [ins_id, content, logkey] = schema.desc.prefixes();
    if ins_id {
        tile.texts("ins_id", (!logkey).then_some(&mut batch.ins_ids));
    }
    if content {
        tile.texts("content", Some(&mut batch.contents));
    }
    if logkey {
        tile.texts("logkey", Some(&mut batch.ins_ids));
    }
    let columns = &mut batch.columns[..];
    for (field, backoff) in schema.fields.iter().zip(backoffs) {
        for texts in field.texts(&mut batch.ins_ids, &mut batch.contents) {
            (0..rows.len()).for_each(|row| texts.push(tile.lines.get(row).values_as_text(field)));
        }
        match field.kind {
            Kind::Id if !field.weighted && !field.has_missing_markers() => {
                tile.numbers(field, columns, Ids, backoff, field.width.is_none().then_some(lists))
            }
            Kind::Float if !field.has_missing_markers() => {
                tile.numbers(field, columns, Floats, backoff, None)
            }
            _ if field.optional => {
                let mut lacking = rows.iter().map(|row| {
                    matches!(row.block.content, Content::Lines { lacks_optional: true })
                });
                tile.each_row(0, |line| match lacking.next() {
                    Some(true) => Ok(()),
                    _ => (0..line.count(field)?).try_for_each(|_| line.value(field).map(drop)),
                })
            }
            _ => tile.fill(0, field, columns, |line, columns| {
                field.push_text(line.value(field)?, columns)
            }),
        }
    }
    lists.end_tile(tile_bytes);
    tile.each_row(0, |line| match line.rest().trim_ascii() {
        [] => Ok(()),
        extra => Err(RowError::new("expected nothing after the last slot", quote(extra))
            .hint("does dataset.slots list every slot?")),
    });
}

/// Whether a row has just as many slots as it would without the optional ones.
pub(crate) fn lacks_optional(schema: &Schema, row: &[u8]) -> bool {
    let (mut tokens, mut slots) =
        (row.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty()), 0);
    while let Some(count) = tokens.next().and_then(parse_id) {
        tokens.by_ref().take(count as usize).for_each(drop);
        slots += 1;
    }
    slots == schema.desc.prefix_count() + schema.present(true).filter(|(_, it)| *it).count()
}

/// The unparsed rest of each row of a tile, as offsets in one text.
struct Lines<'a> {
    /// At least [`PADDING`] bytes follow each row.
    text: &'a [u8],
    starts: [u32; TILE],
    /// Where the line endings are.
    ends: PerRow<u32>,
    len: usize,
}

impl<'a> Lines<'a> {
    fn new(rows: &[RawRow<'a>], copy: &'a mut Vec<u8>) -> Self {
        let (mut starts, mut ends, block) = ([0; TILE], [0; TILE], rows[0].block);
        let places = rows.iter().zip(starts.iter_mut().zip(&mut ends));
        let text = if rows.iter().all(|row| std::ptr::eq(row.block, block)) {
            places.for_each(|(row, (start, end))| (*start, *end) = (row.span.start, row.span.end));
            &block.buffers.bytes
        } else {
            copy.clear();
            for (row, (start, end)) in places {
                *start = copy.len() as u32;
                copy.extend_from_slice(row.padded(1));
                *end = copy.len() as u32 - 1;
            }
            copy.extend([0; PADDING]);
            &*copy
        };
        let first_end = ends[0];
        ends[rows.len()..].fill(first_end);
        Self { text, starts, ends, len: rows.len() }
    }

    fn bytes_left(&self) -> usize {
        let rows = self.starts.iter().zip(&self.ends).take(self.len);
        rows.map(|(start, end)| end.saturating_sub(*start) as usize).sum()
    }

    #[inline(always)]
    fn get(&self, row: usize) -> Line<'a> {
        Line(&self.text[self.starts[row] as usize..self.ends[row] as usize + WINDOW])
    }

    /// Moves the row's start to that of `rest`.
    #[inline(always)]
    fn set(&mut self, row: usize, rest: Line<'a>) {
        self.starts[row] = self.ends[row] + WINDOW as u32 - rest.0.len() as u32;
    }
}

struct Tile<'t, 'a> {
    lines: Lines<'a>,
    errors: &'t mut [Option<RowError>],
    /// The index of its first row in the batch.
    first_row: usize,
}

impl<'a> Tile<'_, 'a> {
    /// Parses the rows from `first` on, keeping each row's first error.
    #[inline(always)]
    fn each_row(
        &mut self,
        first: usize,
        mut parse: impl FnMut(&mut Line<'a>) -> Result<(), RowError>,
    ) {
        for row in first..self.lines.len {
            let mut line = self.lines.get(row);
            if let Err(new) = parse(&mut line) {
                self.errors[row].get_or_insert(new);
            }
            self.lines.set(row, line);
        }
    }

    fn texts(&mut self, what: &str, mut texts: Option<&mut Texts>) {
        self.each_row(0, |line| {
            let text = line.text(what);
            texts.iter_mut().for_each(|texts| texts.push(text.as_deref().unwrap_or_default()));
            text.map(drop)
        });
    }

    /// Appends the slot of each row from `first` on, one `value` at a time.
    #[inline(always)]
    fn fill(
        &mut self,
        first: usize,
        field: &Field,
        columns: &mut [Tensor],
        value: impl Fn(&mut Line<'a>, &mut [Tensor]) -> Result<(), RowError>,
    ) {
        let mut row = self.first_row + first;
        self.each_row(
            first,
            #[inline(always)]
            |line| {
                let mut rest = *line;
                let parsed = rest
                    .count(field)
                    .and_then(|count| (0..count).try_for_each(|_| value(&mut rest, columns)))
                    .and_then(|()| field.end_row(columns, row));
                if parsed.is_err() {
                    field.write_placeholder(columns, row);
                }
                (*line, row) = (rest, row + 1);
                parsed
            },
        );
    }

    #[inline(never)]
    fn numbers<N: NumberKind>(
        &mut self,
        field: &Field,
        columns: &mut [Tensor],
        numbers: N,
        backoff: &mut SimdBackoff,
        mut lists: Option<&mut Lists>,
    ) {
        let own = field.column;
        let regular = if field.drop_zeros {
            0
        } else {
            self.regular_numbers(field, &mut columns[own], numbers, backoff)
        };
        if regular == self.lines.len {
            return;
        }
        let before = self.lines.bytes_left();
        let done =
            lists.as_mut().map_or(regular, |lists| lists.read(self, regular, field, columns));
        self.fill(done, field, columns, |line, columns| match line.take(numbers) {
            Some(value) => {
                N::values(&mut columns[own]).push(value);
                Ok(())
            }
            None => field.push_text(line.value(field)?, columns),
        });
        if let Some(lists) = lists {
            lists.bytes += before - self.lines.bytes_left();
        }
    }

    /// The fast path. It appends the leading rows whose values are plainly written and as many as
    /// the slot's width, or one if it has none. Returns the number of those rows.
    #[inline(always)]
    fn regular_numbers<N: NumberKind>(
        &mut self,
        field: &Field,
        column: &mut Tensor,
        numbers: N,
        backoff: &mut SimdBackoff,
    ) -> usize {
        let (lines, width) = (&mut self.lines, field.width.unwrap_or(1));
        // Allocate nothing for a width that the row's text is too short to hold.
        if 2 * width > lines.get(0).0.len() {
            return 0;
        }
        field.fill_regular(
            column,
            N::values,
            lines.len,
            #[inline(always)]
            |values| {
                if backoff
                    .attempt(|| numbers.read_simd(UniformSlot { lines, width }, width, values))
                {
                    return lines.len;
                }
                let mut fill = |(row, values): (usize, &mut [N::Value])| {
                    let mut rest = lines.get(row);
                    match rest.0.strip_prefix(b"1 ") {
                        Some(after) if width == 1 => rest = Line(after),
                        _ => rest.take(Ids).filter(|count| *count == width as u64).map(drop)?,
                    }
                    for value in values {
                        *value = rest.take(numbers)?;
                    }
                    lines.set(row, rest);
                    Some(())
                };
                values.chunks_exact_mut(width).enumerate().map_while(&mut fill).count()
            },
        )
    }
}
