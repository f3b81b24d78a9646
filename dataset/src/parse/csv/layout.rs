//! Detecting from a CSV file's first rows which of its cells go to which field.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use oxteam_base::Error;

use super::dialect::{Dialect, HeadRow};
use crate::parse::headings::{Headings, Mismatch};
use crate::parse::partitions::Partitions;
use crate::schema::{Field, IfMissing, Kind, Schema};
use crate::text::{BYTE_ORDER_MARK, parse_float};
use crate::warning::Warning;

/// The header is looked for in this many rows, and as many after it show the rows' shape.
pub(crate) const HEAD_ROWS: usize = 30;

pub(crate) struct Layout {
    pub dialect: Dialect,
    /// Each field's first cell, not counting an empty leading one. It is 0 for an absent field.
    pub(super) starts: Vec<usize>,
    /// Whether the file lacks each field.
    pub(super) absent: Vec<bool>,
    /// The values that the file's path gives some of those, by the fields' indices.
    pub(super) constants: Vec<(usize, Vec<u8>)>,
    pub(super) shape: RowShape,
    /// For each cell, whether a comma in it may be a decimal one. Empty if none may.
    pub(super) decimal_commas: Vec<bool>,
    /// The header as it is written, to recognize it where several files were concatenated.
    header: Option<Vec<u8>>,
    /// Some slot needs a value, so a row of empty cells counts as a blank line.
    needs_a_value: bool,
    joining_warned: Warning,
}

/// How many cells a row has, and the empty ones that it may have around them.
pub(crate) struct RowShape {
    /// Every row starts with an empty cell.
    pub leading: bool,
    pub cells: RangeInclusive<usize>,
    /// The most cells that a row may have, if those beyond `cells` are empty.
    pub with_empty: usize,
}

pub(crate) struct Detected {
    pub layout: Layout,
    /// The offset at which the rows after the header start.
    pub data_start: usize,
    /// The number of title rows above the header.
    pub titles: usize,
}

/// The offset of the row that is at fault, and the error.
pub(crate) type LayoutError = (usize, Error);

impl RowShape {
    /// The shape of `rows`, which should have so many `cells`.
    pub fn of(rows: &[HeadRow], cells: RangeInclusive<usize>, dialect: Dialect) -> Self {
        let most = *cells.end();
        let all = |holds: &dyn Fn(&HeadRow) -> bool| !rows.is_empty() && rows.iter().all(holds);
        let trailing = all(&|row| row.cells.len() > most && row.filled() <= most);
        let leading = !trailing && all(&|row| row.cells.len() > most && row.cells[0].is_empty());
        // With other separators, allowing empty extra cells could hide a stray separator.
        let with_empty = match dialect.separator {
            b'\t' | b' ' => usize::MAX,
            _ if trailing => rows.iter().map(|row| row.cells.len()).min().unwrap_or(most),
            _ => most,
        };
        Self { leading, cells, with_empty }
    }

    /// The shape of the `rows` below `header`. Fails if the header is one name short.
    pub fn below(
        header: &HeadRow,
        rows: &[HeadRow],
        dialect: Dialect,
    ) -> Result<Self, LayoutError> {
        let (names, shape) =
            (header.cells.len(), Self::of(rows, header.filled()..=header.cells.len(), dialect));
        let longer: Vec<_> = rows.iter().filter(|row| row.cells.len() == names + 1).collect();
        if shape.leading
            || 2 * longer.len() <= rows.len()
            || longer.iter().all(|row| row.filled() <= names)
        {
            return Ok(shape);
        }
        let problem = format!(
            "the header is one column short: it has {names} names and the rows have {} cells, so which name goes with which column is unclear; add the missing name (a column of row names often lacks one)",
            names + 1
        );
        Err((header.place.start, Error::data(problem)))
    }

    fn fit(&self, row: &HeadRow) -> bool {
        let lead = usize::from(self.leading);
        (*self.cells.start()..=self.with_empty).contains(&(row.cells.len() - lead))
            && row.filled() - lead <= *self.cells.end()
    }
}

impl Layout {
    /// Detects the layout from `head`, which is the file's first whole lines.
    pub fn detect(
        schema: &Schema,
        head: &[u8],
        partitions: &Partitions,
    ) -> Result<Detected, LayoutError> {
        let read = |dialect: Dialect| {
            let mut rows: Vec<HeadRow> = dialect.rows(head).take(2 * HEAD_ROWS).collect();
            let declared = rows.first().is_some_and(|row| row.is_separator_line(head));
            let data_start = if declared { rows.remove(0).place.end } else { 0 };
            let names_a_mark = schema.fields.iter().any(|field| field.heading.starts_with('#'));
            if let ([first, next, ..], true) = (&mut rows[..], schema.desc.header && !names_a_mark)
            {
                first.uncomment(next);
            }
            (dialect, rows, data_start)
        };
        let candidates: Vec<_> = Dialect::candidates(&schema.desc).into_iter().map(read).collect();
        if schema.desc.header && candidates.iter().any(|(_, rows, _)| !rows.is_empty()) {
            return Self::by_header(schema, head, &candidates, partitions);
        }

        let place = |lacks: &dyn Fn(&Field) -> bool| {
            let (mut starts, mut cells) = (Vec::new(), schema.desc.prefix_count());
            for field in &schema.fields {
                starts.push((!lacks(field)).then_some(cells));
                cells += if lacks(field) { 0 } else { field.cells() };
            }
            (starts, cells)
        };
        let shape = |(dialect, rows, _): &Candidate, cells: usize| {
            RowShape::of(rows, cells..=cells, *dialect)
        };
        let fitting = |candidate: &Candidate, cells: usize| {
            let shape = shape(candidate, cells);
            candidate.1.iter().filter(|row| shape.fit(row)).count()
        };
        let most_fitting = |(_, cells): &(Vec<Option<usize>>, usize)| {
            candidates.iter().map(|candidate| fitting(candidate, *cells)).max()
        };
        let shorter = [false, true].into_iter().flat_map(|is_partitioned| {
            let in_path =
                move |field: &Field| is_partitioned && partitions.value_of(field).is_some();
            [
                place(&in_path),
                place(&|it| it.optional || in_path(it)),
                place(&|it| schema.can_do_without(it) || in_path(it)),
            ]
        });
        let (starts, cells) = shorter.fold(place(&|_| false), |best, other| {
            if most_fitting(&other) > most_fitting(&best) { other } else { best }
        });
        // A tie goes to the last, so reversing favours the format's own separator.
        let best = candidates.iter().rev().max_by_key(|candidate| fitting(candidate, cells));
        let best = if cells > 1 { best } else { None }.unwrap_or(&candidates[0]);
        let (dialect, rows, data_start) = best;
        let is_header = |row: &&HeadRow| {
            row.filled() > 1
                && !has_number(row)
                && match_names(schema, &row.names(), &Partitions::default()).is_ok()
        };
        if let Some(row) = rows.first().filter(is_header) {
            let problem = "this row holds the slots' names; set dataset.header = true";
            return Err((row.place.start, Error::data(problem)));
        }
        let layout = Self::new(schema, *dialect, (starts, partitions), shape(best, cells), None);
        Ok(Detected { layout, data_start: *data_start, titles: 0 })
    }

    fn by_header(
        schema: &Schema,
        head: &[u8],
        candidates: &[Candidate],
        partitions: &Partitions,
    ) -> Result<Detected, LayoutError> {
        let mut nearest: Option<(Mismatch, &HeadRow)> = None;
        for (index, (dialect, rows, _)) in
            (0..HEAD_ROWS).flat_map(|index| candidates.iter().map(move |it| (index, it)))
        {
            let Some((titles, [header, below @ ..])) = rows.split_at_checked(index) else {
                continue;
            };
            let starts = match match_names(schema, &header.names()[..header.filled()], partitions) {
                Ok(starts) => starts,
                Err(mismatch) => {
                    let rank =
                        |(mismatch, row): (&Mismatch, &HeadRow)| (mismatch.found, row.filled());
                    let is_nearer = |(best, row): &(Mismatch, &HeadRow)| {
                        rank((&mismatch, header)) > rank((best, row))
                            && (index == 0 || mismatch.found > best.found)
                    };
                    if nearest.as_ref().is_none_or(is_nearer) {
                        nearest = Some((mismatch, header));
                    }
                    continue;
                }
            };
            if let Some(row) = titles.iter().find(|row| looks_like_data(row, header)) {
                let problem = "this looks like data, but the header comes later; put the header first, or leave lines out with dataset.skip_lines";
                return Err((row.place.start, Error::data(problem)));
            }
            let shape = RowShape::below(header, below, *dialect)?;
            let written = head[header.place.clone()].trim_ascii_end();
            let written = written.strip_prefix(BYTE_ORDER_MARK).unwrap_or(written);
            let repeatable = (header.filled() > 1).then(|| written.to_vec());
            let layout = Self::new(schema, *dialect, (starts, partitions), shape, repeatable);
            return Ok(Detected { layout, data_start: header.place.end, titles: titles.len() });
        }
        let (at, problem) = nearest.map_or((0, String::new()), |(mismatch, row)| {
            let hint = match separator_hint(schema, &head[row.place.clone()]) {
                _ if mismatch.found > 0 => String::new(),
                Some(hint) => format!(" ({hint})"),
                None => " (if the file has no header, set dataset.header = false)".to_owned(),
            };
            (row.place.start, mismatch.problem + &hint)
        });
        Err((at, Error::data(problem)))
    }

    fn new(
        schema: &Schema,
        dialect: Dialect,
        (places, partitions): (Vec<Option<usize>>, &Partitions),
        shape: RowShape,
        header: Option<Vec<u8>>,
    ) -> Self {
        let starts: Vec<usize> = places.iter().map(|place| place.unwrap_or(0)).collect();
        let mut decimal_commas = Vec::new();
        if schema.desc.decimal_comma.unwrap_or(dialect.separator == b';') {
            decimal_commas.resize(*shape.cells.end(), false);
            for (field, start) in schema
                .fields
                .iter()
                .zip(&places)
                .filter_map(|(it, place)| Some((it, place.as_ref()?)))
            {
                let is_text = field.kind == Kind::Skip || field.is_ins_id || field.is_content;
                if !is_text && !field.keeps_commas {
                    decimal_commas[*start..start + field.cells()].fill(true);
                }
            }
        }
        let needs_a_value =
            schema.fields.iter().any(|field| matches!(field.if_missing, IfMissing::Refuse));
        let (absent, joining_warned) =
            (places.iter().map(Option::is_none).collect(), schema.joining_warned.clone());
        Self {
            dialect,
            starts,
            absent,
            constants: partitions.constants(schema, |index| places[index].is_none()),
            shape,
            decimal_commas,
            header,
            needs_a_value,
            joining_warned,
        }
    }

    /// The value that the file's path gives the field with this index.
    #[inline]
    pub(super) fn constant(&self, field: usize) -> Option<&[u8]> {
        self.constants.iter().find(|(index, _)| *index == field).map(|(_, value)| &value[..])
    }

    /// Whether a line is data, which means neither blank nor a repeated header.
    #[inline]
    pub fn is_data(&self, row: &[u8]) -> Result<bool, Error> {
        let separator = self.dialect.separator;
        if row.iter().all(|byte| *byte == separator || byte.is_ascii_whitespace()) {
            let cells = self.dialect.count_cells(row);
            return Ok(!self.needs_a_value && cells > 1 && self.shape.cells.contains(&cells));
        }
        let row = row.trim_ascii_end();
        let Some(header) = self.header.as_ref().filter(|header| header.len() == row.len()) else {
            return Ok(true);
        };
        let sum = |text: &[u8]| text.iter().map(|byte| u64::from(byte | 0x20)).sum::<u64>();
        let names = |text: &[u8]| {
            let cells = text.split(|byte| *byte == separator);
            BTreeSet::from_iter(cells.map(|name| name.trim_ascii().to_ascii_lowercase()))
        };
        if header.eq_ignore_ascii_case(row) {
            return Ok(false);
        } else if sum(header) != sum(row) || names(header) != names(row) {
            return Ok(true);
        }
        Err(Error::data(
            "the header comes again with its columns in another order; give the files one by one instead of joining them",
        ))
    }

    /// Two stray quotes join all the lines between them into one valid row. This fails if that has
    /// clearly happened to `row`, which spans so many `lines`, and warns if it may have.
    #[cold]
    pub fn check_joined(&self, row: &[u8], lines: usize, first_line: u64) -> Result<(), Error> {
        let cells = *self.shape.cells.end();
        let is_row = |line: &&[u8]| self.dialect.count_cells(line) == cells;
        if cells == 1 || 10 * row.split(|byte| *byte == b'\n').filter(is_row).count() < 9 * lines {
            return Ok(());
        }
        let problem = format!(
            "a quoted cell runs over {lines} lines that look like rows (if quotes are plain text here, set dataset.quotes = false)"
        );
        if lines > 2 && lines * cells >= 8 {
            return Err(Error::data(problem));
        }
        self.joining_warned.give(|| format!("at line {first_line} of a file, {problem}"));
        Ok(())
    }
}

/// A file's first rows in one dialect, and the offset that follows any `sep=` line.
type Candidate = (Dialect, Vec<HeadRow>, usize);

fn match_names(
    schema: &Schema,
    names: &[String],
    partitions: &Partitions,
) -> Result<Vec<Option<usize>>, Mismatch> {
    let prefixes = schema.desc.prefix_count();
    if names.len() < prefixes {
        let problem = "the header has no room for the ins_id, content and logkey".to_owned();
        return Err(Mismatch { found: 0, problem });
    }
    Headings { names, source: "the header", prefixes, is_list: &|_| false, partitions }
        .place(schema)
}

fn has_number(row: &HeadRow) -> bool {
    row.cells.iter().any(|cell| parse_float(cell).is_some_and(f32::is_finite))
}

/// Whether a row above `header` looks like data rather than a title.
fn looks_like_data(row: &HeadRow, header: &HeadRow) -> bool {
    let values = row.cells.iter().filter(|cell| !cell.is_empty()).count();
    row.cells.len() >= header.filled() && 2 * values > header.filled() && has_number(row)
}

/// Names the separator that a row seems to use, if the config rules that one out.
pub(super) fn separator_hint(schema: &Schema, row: &[u8]) -> Option<String> {
    let count = |separator: &u8| memchr::memchr_iter(*separator, row).count();
    let given = count(&(schema.desc.separator? as u8));
    let other = b",;\t|".iter().copied().max_by_key(count).filter(|other| count(other) > given)?;
    Some(format!("the row looks separated by {:?}, so set dataset.separator", other as char))
}
