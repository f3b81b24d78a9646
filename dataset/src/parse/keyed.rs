//! Formats whose tokens say which slot they belong to: `slot:value`, `value:slot`, libsvm and
//! libffm. Tokens may come in any order.

use oxteam_base::{Batch, Tensor};

use crate::error::{RowError, quote};
use crate::parse::block::RawRow;
use crate::schema::{COMMENT, Field, Format, Kind, QUERY, Schema, Value, plain_float, plain_id};
use crate::text::{WINDOW, leading_float, leading_id, parse_unsigned};

/// For each field that holds numbers, one row's values by index, as they may come in any order.
#[derive(Default)]
pub(super) struct DenseValues(Vec<Vec<Option<f32>>>);

/// Appends the rows to the batch. A bad row gets placeholders, and its error in `errors`.
pub(super) fn parse_tile(
    schema: &Schema,
    rows: &[RawRow<'_>],
    numbers: &mut DenseValues,
    batch: &mut Batch,
    errors: &mut [Option<RowError>],
) {
    for ((row, error), number) in rows.iter().zip(errors).zip(batch.rows() - rows.len()..) {
        let mut parsed = Parsed { schema, columns: &mut batch.columns, ins_id: b"", content: b"" };
        let outcome = match schema.desc.format {
            Format::SlotValue => parsed.named::<true>(row.padded(WINDOW)),
            Format::ValueSlot => parsed.named::<false>(row.padded(WINDOW)),
            _ => parsed.numbered(row.padded(WINDOW), numbers),
        };
        let Parsed { ins_id, content, columns, .. } = parsed;
        let end_row = |field: &Field| field.end_row(columns, number);
        *error = outcome.and_then(|()| schema.fields.iter().try_for_each(end_row)).err();
        if schema.desc.has_ins_id() {
            batch.ins_ids.push(ins_id);
        }
        if schema.desc.has_content() {
            batch.contents.push(content);
        }
        if error.is_some() {
            schema.write_placeholder(batch, number);
        }
    }
}

/// A token's length, and the bytes from its start onwards, which the fast path reads ahead in.
#[derive(Clone, Copy)]
struct Token<'a> {
    onwards: &'a [u8],
    length: usize,
}

impl<'a> Token<'a> {
    #[inline(always)]
    fn text(self) -> &'a [u8] {
        &self.onwards[..self.length]
    }

    /// The parts before and after the byte at `at`.
    #[inline(always)]
    fn split(self, at: usize) -> (Self, Self) {
        let after = Self { onwards: &self.onwards[at + 1..], length: self.length - at - 1 };
        (Self { length: at, ..self }, after)
    }

    #[inline(always)]
    fn at_first_colon(self) -> Option<(Self, Self)> {
        self.text().iter().position(|byte| *byte == b':').map(|at| self.split(at))
    }

    #[inline(always)]
    fn at_last_colon(self) -> Option<(Self, Self)> {
        self.text().iter().rposition(|byte| *byte == b':').map(|at| self.split(at))
    }

    #[inline(always)]
    fn number(self) -> Option<u64> {
        plain_id(self.onwards, self.length).or_else(|| parse_unsigned(self.text()))
    }

    #[inline(always)]
    fn float(self) -> Option<f32> {
        plain_float(self.onwards, self.length).or_else(|| fast_float2::parse(self.text()).ok())
    }
}

/// Splits a row at blanks. It holds the rest, with the `WINDOW` bytes from the line ending on.
#[derive(Clone)]
struct Tokens<'a>(&'a [u8]);

/// An `index:value` of libsvm, or a `field:index:value` of libffm.
struct Entry<'a> {
    text: &'a [u8],
    /// The first part, which chooses the slot, as text and as a number.
    key: (&'a [u8], u64),
    index: Token<'a>,
    /// The index as an id, if it is plainly written.
    id: Option<u64>,
    value: f32,
}

impl<'a> Tokens<'a> {
    /// The fast path: takes an entry of plainly written numbers in a single scan.
    #[inline(always)]
    fn plain_entry(&mut self, is_ffm: bool) -> Option<Entry<'a>> {
        let rest = self.0;
        let id_at = |at: usize| {
            let (id, length) = leading_id(rest[at..].first_chunk()?)?;
            (rest[at + length] == b':').then_some((id, at + length))
        };
        let (number, key_end) = id_at(0).filter(|_| rest.len() > WINDOW)?;
        let start = if is_ffm { key_end + 1 } else { 0 };
        let (id, colon) = if is_ffm { id_at(start)? } else { (number, key_end) };
        let (value, length) = match rest[colon + 1..].first_chunk::<WINDOW>()? {
            [b'1', b' ', ..] => (1.0, 1),
            window => leading_float(window)?,
        };
        let (text, [..=b' ', after @ ..]) = rest.split_at(colon + 1 + length) else { return None };
        self.0 = after;
        let index = Token { onwards: &rest[start..], length: colon - start };
        Some(Entry { text, key: (&rest[..key_end], number), index, id: Some(id), value })
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Token<'a>> {
        const ONES: u64 = 0x0101_0101_0101_0101;
        let mut rest = self.0;
        while rest.len() > WINDOW && rest[0] <= b' ' {
            rest = &rest[1..];
        }
        if rest.len() <= WINDOW {
            return None;
        }
        let mut length = 0;
        for word in rest.as_chunks().0 {
            let word = u64::from_le_bytes(*word);
            // The first byte below 0x21 gets its top bit set; borrows only spoil later ones.
            let blanks = word.wrapping_sub(ONES * 0x21) & !word & (ONES * 0x80);
            length += blanks.trailing_zeros() as usize / 8;
            if blanks != 0 {
                break;
            }
        }
        let token = Token { onwards: rest, length };
        self.0 = &rest[length + 1..];
        Some(token)
    }
}

/// One row while its values are being appended to the columns.
struct Parsed<'a, 'b> {
    schema: &'b Schema,
    columns: &'b mut [Tensor],
    ins_id: &'a [u8],
    content: &'a [u8],
}

impl<'a> Parsed<'a, '_> {
    fn named<const NAME_FIRST: bool>(&mut self, row: &'a [u8]) -> Result<(), RowError> {
        let (fields, mut last) = (&self.schema.fields, None);
        for token in Tokens(row) {
            let parts = if NAME_FIRST {
                token.at_first_colon()
            } else {
                token.at_last_colon().map(|(value, name)| (name, value))
            };
            let expected =
                if NAME_FIRST { "expected `slot:value`" } else { "expected `value:slot`" };
            let (name, value) =
                parts.ok_or_else(|| RowError::new(expected, quote(token.text())))?;
            // Most rows list the slots in order.
            let is_named = |index: &usize| {
                fields
                    .get(*index)
                    .is_some_and(|field| field.heading.bytes().eq(name.text().iter().copied()))
            };
            let guess = last.map_or([0, 0], |last| [last + 1, last]).into_iter().find(is_named);
            match guess.or_else(|| self.schema.by_heading.get(name.text()).copied()) {
                Some(index) => {
                    last = Some(index);
                    self.push(&fields[index], value)?;
                }
                None => self.leave_out(name.text()),
            }
        }
        let other = if NAME_FIRST {
            "if values come first, set dataset.format = \"value:slot\""
        } else {
            "if names come first, set dataset.format = \"slot:value\""
        };
        let text = &row[..row.len() - WINDOW];
        last.map(drop)
            .ok_or_else(|| RowError::new("expected the name of a slot", quote(text)).hint(other))
    }

    fn numbered(&mut self, row: &'a [u8], numbers: &mut DenseValues) -> Result<(), RowError> {
        let (schema, mut tokens) = (self.schema, Tokens(row));
        let is_ffm = schema.desc.format == Format::LibFfm;
        let named =
            |name: &str| schema.by_heading.get(name.as_bytes()).map(|index| &schema.fields[*index]);
        numbers.0.resize_with(schema.fields.len(), Vec::new);
        for (field, numbers) in schema.fields.iter().zip(&mut numbers.0) {
            numbers.clear();
            if field.numbers.is_some() && field.kind.holds_numbers() {
                numbers.resize(field.cells(), None);
            }
        }
        let is_label = |token: &Token<'_>| {
            !schema.fields[0].optional
                || !(token.text().contains(&b':') || token.text().starts_with(b"#"))
        };
        if let Some(label) = tokens.clone().next().filter(is_label) {
            self.push(&schema.fields[0], label)?;
            tokens.next();
        }
        loop {
            if let Some(entry) = tokens.plain_entry(is_ffm) {
                self.push_entry(entry, numbers)?;
                continue;
            }
            let Some(token) = tokens.next() else { break };
            if let [b'#', comment @ ..] = &token.onwards[..token.onwards.len() - WINDOW] {
                let comment =
                    Token { onwards: comment.trim_ascii(), length: comment.trim_ascii().len() };
                named(COMMENT).map_or(Ok(()), |field| self.push(field, comment))?;
                break;
            }
            let expected =
                if is_ffm { "expected `field:index:value`" } else { "expected `index:value`" };
            let wrong = || RowError::new(expected, quote(token.text()));
            let (key, rest) = token.at_first_colon().ok_or_else(wrong)?;
            if key.text() == QUERY.as_bytes() {
                named(QUERY).map_or(Ok(()), |field| self.push(field, rest))?;
                continue;
            }
            let (index, value) =
                if is_ffm { rest.at_first_colon().ok_or_else(wrong)? } else { (key, rest) };
            let (number, value) = key.number().zip(value.float()).ok_or_else(wrong)?;
            let entry =
                Entry { text: token.text(), key: (key.text(), number), index, id: None, value };
            self.push_entry(entry, numbers)?;
        }
        for (field, numbers) in schema.fields.iter().zip(&numbers.0) {
            for number in numbers {
                let has_default = field.has_default();
                let value = match number.filter(|x| !(has_default && x.is_nan())) {
                    None if has_default => None,
                    number => Some(field.value_of(number.unwrap_or(0.0))?),
                };
                field.push(value, 1.0, self.columns)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn push_entry(&mut self, entry: Entry<'a>, numbers: &mut DenseValues) -> Result<(), RowError> {
        let Entry { text, key: (key, number), index, id, value } = entry;
        let Some(found) = self.schema.numbering.find(number) else {
            self.leave_out(key);
            return Ok(());
        };
        let field = &self.schema.fields[found];
        match (&field.numbers, id) {
            (Some(range), _) if field.kind.holds_numbers() => {
                let before = numbers.0[found][(number - range.start()) as usize].replace(value);
                before.map_or(Ok(()), |_| Err(field.expected("each of its numbers once", text)))
            }
            // In a slot without weights, the value 0 means that the id is absent.
            _ if value == 0.0 && !field.weighted => Ok(()),
            (_, Some(id)) if matches!(field.kind, Kind::Id) && !field.has_missing_markers() => {
                self.note_text(field, index);
                field.push(Some(Value::Id(id)), value, self.columns)
            }
            _ => self.push_weighted(field, index, value),
        }
    }

    #[inline(always)]
    fn push(&mut self, field: &Field, value: Token<'a>) -> Result<(), RowError> {
        if !field.weighted {
            return self.push_weighted(field, value, 1.0);
        }
        self.note_text(field, value);
        field.push_text(value.text(), self.columns)
    }

    #[inline(always)]
    fn push_weighted(
        &mut self,
        field: &Field,
        value: Token<'a>,
        weight: f32,
    ) -> Result<(), RowError> {
        self.note_text(field, value);
        match field.read_plain(value.onwards, value.length) {
            None => self.push_slowly(field, value.text(), weight),
            plain => field.push(plain, weight, self.columns),
        }
    }

    #[inline(never)]
    fn push_slowly(&mut self, field: &Field, text: &[u8], weight: f32) -> Result<(), RowError> {
        match field.kind {
            Kind::Skip => Ok(()),
            Kind::Text => field.push_text(text, self.columns),
            _ => field.push(field.read(text)?, weight, self.columns),
        }
    }

    #[inline(always)]
    fn note_text(&mut self, field: &Field, value: Token<'a>) {
        if field.is_ins_id {
            self.ins_id = value.text();
        }
        if field.is_content {
            self.content = value.text();
        }
    }

    fn leave_out(&self, name: &[u8]) {
        self.schema.unknown_warned.give(|| {
            format!(
                "the data has {}, which no slot takes; it and any others like it are left out",
                quote(name)
            )
        });
    }
}
