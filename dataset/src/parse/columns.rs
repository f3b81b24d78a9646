//! Rows that come input by input, as a request to the server has them, and how they become a batch.

use std::ops::Range;

use oxteam_base::{Batch, Error, Origin, Result, Tensor, Texts, names};

use super::Row;
use crate::error::RowError;
use crate::schema::{DatasetDesc, Field, Kind, Schema, Value};
use crate::text::has_decimal_comma;

/// The largest whole number that a 32-bit float is sure to hold exactly.
const EXACT: f32 = 16_777_216.0;

/// One input's values, row after row.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// NaN stands for a missing value.
    Floats(Vec<f32>),
    /// The same in 64 bits, which times need.
    Doubles(Vec<f64>),
    /// Whole numbers.
    Ids(Vec<u64>),
    /// Spelt as in a file. An empty one is a missing value.
    Texts(Texts),
}

/// One input of many rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// All rows' values.
    pub values: Values,
    /// Which of them each row has. A column with one row stands for all rows.
    pub rows: RowEnds,
    /// It is a tensor, whose shorter rows are filled up with missing values.
    pub is_padded: bool,
}

/// Where each row's values end. It takes no memory while all rows have equally many.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowEnds {
    count: usize,
    width: usize,
    uneven: Vec<usize>,
}

impl RowEnds {
    /// So many rows, each with `width` values.
    pub fn even(count: usize, width: usize) -> Self {
        Self { count, width, uneven: Vec::new() }
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Adds a row, whose values end at this place among all.
    pub fn push(&mut self, end: usize) {
        if self.count == 0 {
            self.width = end;
        } else if !self.uneven.is_empty() || end != (self.count + 1) * self.width {
            self.uneven.extend((self.uneven.len() + 1..=self.count).map(|rows| rows * self.width));
            self.uneven.push(end);
        }
        self.count += 1;
    }

    /// The places of a row's values.
    #[inline]
    pub fn range(&self, row: usize) -> Range<usize> {
        let row = if self.count == 1 { 0 } else { row };
        match self.uneven.get(row) {
            Some(end) => row.checked_sub(1).map_or(0, |before| self.uneven[before])..*end,
            None => row * self.width..(row + 1) * self.width,
        }
    }

    /// Those of each row.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        (0..self.count).map(|row| self.range(row))
    }
}

/// Rows, as columns by name.
#[derive(Debug)]
pub struct Columns {
    /// The number of rows.
    pub rows: usize,
    /// Each has that many rows, or one.
    pub columns: Vec<Column>,
    names: Texts,
    /// The columns' places, in the order of their names. It is made far sooner than a hash map.
    order: Vec<usize>,
}

/// What a model reads from each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    /// The column's name in the files.
    pub name: String,
    /// The name of its slot, by which it can be given too.
    pub slot: String,
    /// What its values are.
    pub kind: InputKind,
    /// The number of values in a row, or `None` for any number.
    pub width: Option<usize>,
}

/// The type that suits an input's values. Texts suit all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputKind {
    /// Categories, keys, times, and lists that are written as one text.
    Text,
    /// Whole numbers from 0.
    Id,
    /// Any numbers.
    Number,
}

/// An application's rows, in either form.
#[derive(Clone, Copy)]
pub enum Given<'a> {
    /// Row by row.
    Rows(&'a [Row]),
    /// A column for each of the schema's inputs, or `None` where all values are missing, and the number of rows.
    Columns(&'a [Option<&'a Column>], usize),
}

impl Given<'_> {
    /// The number of rows.
    pub fn rows(self) -> usize {
        match self {
            Self::Rows(rows) => rows.len(),
            Self::Columns(_, rows) => rows,
        }
    }

    /// A row's texts with tabs between them, for messages.
    pub(crate) fn text_of(self, row: usize) -> Option<Vec<u8>> {
        let columns = match self {
            Self::Rows(rows) => return rows.get(row).map(Row::to_text),
            Self::Columns(columns, _) => columns,
        };
        let mut texts = Vec::new();
        for column in columns.iter().flatten() {
            if let Values::Texts(all) = &column.values {
                texts.extend(column.rows.range(row).map(|at| all.get(at)));
            }
        }
        Some(texts.join(&b'\t'))
    }
}

impl Columns {
    /// There is a name for each column. It fails if one comes twice.
    pub fn new(rows: usize, names: Texts, columns: Vec<Column>) -> Result<Self> {
        let mut order = Vec::from_iter(0..columns.len());
        order.sort_unstable_by_key(|place| names.get(*place));
        if let Some(pair) = order.windows(2).find(|pair| names.get(pair[0]) == names.get(pair[1])) {
            let name = String::from_utf8_lossy(names.get(pair[0]));
            return Err(Error::data(format!(
                "`{name}` is given twice; give it once, for all rows or in each"
            )));
        }
        Ok(Self { rows, columns, names, order })
    }

    /// Whether it has a column of this name.
    pub fn has(&self, name: &str) -> bool {
        self.get(name, 0).is_some()
    }

    /// `guess` is where it is if the columns are in the model's order.
    fn get(&self, name: &str, guess: usize) -> Option<&Column> {
        if self.names.get(guess) == name.as_bytes() {
            return self.columns.get(guess);
        }
        let found =
            self.order.binary_search_by_key(&name.as_bytes(), |place| self.names.get(*place));
        found.ok().map(|at| &self.columns[self.order[at]])
    }

    /// The column of each input. It fails if one is absent, unless `may_lack` allows that.
    pub fn of_inputs(
        &self,
        inputs: &[Input],
        may_lack: impl Fn(&Input) -> bool,
    ) -> Result<Vec<Option<&Column>>> {
        let find = |(place, input): (usize, &Input)| {
            // An object that is null, or a list without objects, stands for all its members.
            let outer =
                input.name.match_indices('.').filter_map(|(at, _)| self.get(&input.name[..at], 0));
            let mut empty = outer.filter(|it| it.rows.ranges().all(|row| row.is_empty()));
            self.get(&input.name, place)
                .or_else(|| self.get(&input.slot, place))
                .or_else(|| empty.next())
        };
        let found = Vec::from_iter(inputs.iter().enumerate().map(find));
        for (input, column) in inputs.iter().zip(&found).filter(|(input, _)| input.width == Some(1))
        {
            if let Some(row) = column.and_then(|it| it.rows.ranges().position(|row| row.len() > 1))
            {
                return Err(Error::data(format!(
                    "row {}: `{}` takes one value, and has several; to score several, give each a row",
                    row + 1,
                    input.name
                )));
            }
        }
        let absent =
            inputs.iter().zip(&found).filter(|(input, found)| found.is_none() && !may_lack(input));
        let absent = Vec::from_iter(absent.map(|(input, _)| input.name.clone()));
        if absent.is_empty() {
            return Ok(found);
        }
        Err(Error::data(format!(
            "the request lacks the input(s) {}; give each, with null or an empty text where a row has no value",
            names::as_ranges(&absent).join(", ")
        )))
    }
}

impl Column {
    /// Its numbers in 64 bits, unless it has fewer, or a text that is no number.
    pub(crate) fn doubles(&self) -> Option<Vec<f64>> {
        match &self.values {
            Values::Floats(_) => None,
            Values::Doubles(doubles) => Some(doubles.clone()),
            Values::Ids(ids) => Some(ids.iter().map(|id| *id as f64).collect()),
            Values::Texts(texts) => {
                let parse = |text: &[u8]| {
                    if text.is_empty() { Some(f64::NAN) } else { fast_float2::parse(text).ok() }
                };
                (0..texts.ends.len()).map(|at| parse(texts.get(at))).collect()
            }
        }
    }

    fn is_missing(&self, at: usize) -> bool {
        match &self.values {
            Values::Floats(floats) => floats[at].is_nan(),
            Values::Doubles(doubles) => doubles[at].is_nan(),
            Values::Ids(_) => false,
            Values::Texts(texts) => texts.get(at).is_empty(),
        }
    }

    #[inline]
    fn push_row(
        &self,
        field: &Field,
        desc: &DatasetDesc,
        row: usize,
        columns: &mut [Tensor],
    ) -> Result<(), RowError> {
        let mut range = self.rows.range(row);
        if self.is_padded {
            let filled =
                range.clone().rposition(|at| !self.is_missing(at)).map_or(0, |last| last + 1);
            if field.width.is_none() || filled == 0 {
                range.end = range.start + filled;
            }
        }
        range.try_for_each(|at| match &self.values {
            Values::Texts(texts) if desc.format.separator().is_some() => {
                push_delimited(field, desc, texts.get(at), columns)
            }
            Values::Texts(texts) => field.push_cell(texts.get(at), columns),
            Values::Ids(ids) if field.kind == Kind::Id && !field.has_missing_markers() => {
                field.push(Some(Value::Id(ids[at])), 1.0, columns)
            }
            Values::Ids(ids) => {
                field.push_text(itoa::Buffer::new().format(ids[at]).as_bytes(), columns)
            }
            _ if self.is_missing(at) => field.push_text(b"", columns),
            Values::Floats(floats) if field.kind.holds_numbers() => {
                push_number(field, floats[at], columns)
            }
            Values::Doubles(doubles) if field.kind.holds_numbers() => {
                push_number(field, doubles[at] as f32, columns)
            }
            Values::Floats(floats) => {
                push_as_text(field, (floats[at], floats[at].abs() <= EXACT), columns)
            }
            Values::Doubles(doubles) => {
                push_as_text(field, (doubles[at], doubles[at].abs() <= 2f64.powi(53)), columns)
            }
        })
    }
}

/// Reads a text as the parser of CSV and TSV does: without its padding, and with any decimal comma.
fn push_delimited(
    field: &Field,
    desc: &DatasetDesc,
    text: &[u8],
    columns: &mut [Tensor],
) -> Result<(), RowError> {
    let (text, has_commas) =
        (text.trim_ascii(), desc.decimal_comma.unwrap_or(desc.separator == Some(';')));
    if has_commas && field.kind.holds_numbers() && !field.keeps_commas && has_decimal_comma(text) {
        return field.push_cell(
            &Vec::from_iter(text.iter().map(|it| if *it == b',' { b'.' } else { *it })),
            columns,
        );
    }
    field.push_cell(text, columns)
}

fn push_number(field: &Field, x: f32, columns: &mut [Tensor]) -> Result<(), RowError> {
    let is_missing = field.missing.iter().any(|mark| mark.parse() == Ok(x));
    field.push((!is_missing).then(|| field.value_of(x)).transpose()?, 1.0, columns)
}

fn push_as_text(
    field: &Field,
    (x, is_exact): (impl ToString, bool),
    columns: &mut [Tensor],
) -> Result<(), RowError> {
    if is_exact {
        return field.push_text(x.to_string().as_bytes(), columns);
    }
    let hint = "a float has lost its last digits; send it as a text or as an integer";
    Err(field.expected("an id, a key or a time", x.to_string().as_bytes()).hint(hint))
}

impl Schema {
    /// What [`input_names`](Self::input_names) names, in more detail.
    pub fn inputs(&self) -> Vec<Input> {
        self.inputs_where(|_| true)
    }

    /// `is_column` says which of the slots the files have.
    pub(crate) fn inputs_where(&self, is_column: impl Fn(&str) -> bool) -> Vec<Input> {
        let input = |(place, field): (usize, &usize)| {
            let field = &self.fields[*field];
            let has_twin = self.row_fields.iter().filter(|(_, input)| *input == place).count() > 1;
            let is_one_text = field.separator.is_some() || field.kind == Kind::Text;
            // A cell without a separator holds one value at most.
            let in_cell =
                (self.desc.format.separator().is_some() && is_column(&field.name)).then_some(1);
            let width = if is_one_text { None } else { field.width.or(in_cell) };
            let kind = match &field.kind {
                _ if is_one_text || has_twin || field.weighted => InputKind::Text,
                // Whole numbers have no missing value to pad a list with.
                Kind::Id if width.is_some() => InputKind::Id,
                kind if kind.holds_numbers() => InputKind::Number,
                _ => InputKind::Text,
            };
            let is_named = field.numbers.is_none() && self.desc.format.can_name(&field.heading);
            let name = if is_named { &field.heading } else { &field.name }.clone();
            Input { name, slot: field.name.clone(), kind, width }
        };
        self.row_inputs.iter().enumerate().map(input).collect()
    }

    /// Makes the rows the first batch, and gives `errors` an entry for each.
    pub(crate) fn parse_given(
        &self,
        given: Given<'_>,
        batch: &mut Batch,
        errors: &mut Vec<Option<RowError>>,
    ) {
        let (columns, rows) = match given {
            Given::Rows(rows) => return self.parse_rows((0..).zip(rows), 0, batch, errors),
            Given::Columns(columns, rows) => (columns, rows),
        };
        batch.reset(0);
        errors.clear();
        errors.resize_with(rows, || None);
        for (field, input) in &self.row_fields {
            let (field, column) = (&self.fields[*field], columns[*input]);
            let parsed = column.map_or(1, |column| column.rows.count()).min(rows);
            for (row, error) in errors.iter_mut().enumerate().take(parsed) {
                let push = |to: &mut [Tensor]| {
                    column.map_or(Ok(()), |it| it.push_row(field, &self.desc, row, to))
                };
                // An input that may be absent is no error, even if a row would have to have a value.
                let mut ignored = None;
                field.fill_row(
                    &mut batch.columns,
                    row,
                    if column.is_some() { error } else { &mut ignored },
                    push,
                );
            }
            for to in batch.columns[field.columns()].iter_mut().filter(|_| parsed < rows) {
                let first = to.clone();
                (1..rows).for_each(|_| to.push_row_of(&first, 0));
            }
        }
        let texts = [
            (self.desc.has_ins_id(), &mut batch.ins_ids),
            (self.desc.has_content(), &mut batch.contents),
        ];
        texts
            .into_iter()
            .filter(|(is_wanted, _)| *is_wanted)
            .for_each(|(_, it)| it.ends.resize(rows, 0));
        batch.origins.extend((0..rows as u64).map(|number| Origin {
            file: 0,
            line: number + 1,
            number,
        }));
        self.fields.iter().for_each(|field| field.finish_column(&mut batch.columns));
    }
}
