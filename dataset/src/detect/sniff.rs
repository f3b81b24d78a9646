//! Detecting a file's format from its first lines.

use std::collections::{HashMap, HashSet};

use oxteam_base::config::require;
use oxteam_base::stream::StorageDesc;
use oxteam_base::{Cancel, Error, Result};

use super::table::sniff_table;
use crate::files::DataFile;
use crate::parse::arrow::{self, ArrowFile};
use crate::parse::parquet;
use crate::parse::parquet::ParquetFile;
use crate::schema::{DatasetDesc, Format, SlotDesc, Spelling};
use crate::source::stream::TextReader;
use crate::text::{BYTE_ORDER_MARK, is_integer, parse_float};

pub(crate) const LINES: usize = 200;

/// Enough of a description to find the rows and their cells.
pub(crate) struct Sniffed {
    /// It has a placeholder slot for each heading, and at least one.
    pub desc: DatasetDesc,
    /// Empty for the formats that have no header, whose columns are found in the rows.
    pub headings: Vec<String>,
}

impl Sniffed {
    pub fn new(mut desc: DatasetDesc, headings: Vec<String>) -> Self {
        for (index, heading) in headings.iter().enumerate() {
            let named = SlotDesc::category(format!("c{index}")).column(heading);
            let named = named.spelling(Spelling::Canonical);
            desc.slots.push(if heading.is_empty() { SlotDesc::skip("unnamed") } else { named });
        }
        if headings.is_empty() {
            desc.slots.push(SlotDesc::label("label"));
        }
        Self { desc, headings }
    }
}

/// What is known about files beforehand.
#[derive(Clone, Copy, Default)]
pub(crate) struct Known<'a> {
    /// The name or the number of one of their columns.
    pub name: Option<&'a str>,
    pub format: Option<Format>,
    pub separator: Option<char>,
    pub has_header: Option<bool>,
}

/// Detects the format of the first file that is not empty.
pub(crate) fn sniff(
    files: &[DataFile],
    given: &DatasetDesc,
    known: Known<'_>,
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<Sniffed> {
    for file in files {
        let look = || {
            let mut input = file.open(given, storage, (true, 1), cancel)?;
            if let Some(frame) = &file.frame {
                // A frame that is saved is most likely to become Parquet.
                let desc = DatasetDesc::default().format(Format::Parquet);
                return Ok(Some(Sniffed::new(desc, ArrowFile::of_frame(frame).headings())));
            } else if parquet::has_magic(&input.peek(8)?) {
                let desc = DatasetDesc::default().format(Format::Parquet);
                return Ok(Some(Sniffed::new(desc, ParquetFile::new(input)?.headings())));
            } else if arrow::has_magic(&input.peek(8)?) {
                let desc = DatasetDesc::default().format(Format::Arrow);
                return Ok(Some(Sniffed::new(desc, ArrowFile::new(input)?.headings())));
            }
            let mut text = TextReader::new(input)?;
            let head = text.head(1)?;
            let head = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head);
            (!head.trim_ascii().is_empty()).then(|| of_text(head, known)).transpose()
        };
        if let Some(sniffed) = look().map_err(|error| error.context(file))? {
            let has_cells = |format: Format| format.separator().is_some();
            let found = sniffed.desc.format;
            let fits =
                known.format.is_none_or(|it| it == found || (has_cells(it) && has_cells(found)));
            require(
                fits,
                "format",
                format!(
                    "{file} is written in another format; remove the key, and that is detected"
                ),
            )?;
            require(
                known.separator.is_none() || has_cells(found),
                "separator",
                format!("{file} is neither CSV nor TSV"),
            )?;
            return Ok(sniffed);
        }
    }
    Err(Error::data("the files are empty"))
}

fn of_text(head: &[u8], known: Known<'_>) -> Result<Sniffed> {
    let lines = head.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let lines: Vec<&[u8]> =
        lines.filter(|line| !line.is_empty() && line[0] != b'#').take(LINES).collect();
    let first = lines
        .first()
        .map(|line| line.split_at(1))
        .map(|(first, rest)| (first, rest.trim_ascii_start().first()));
    let format = match (known.format, first) {
        (Some(format), _) => {
            Some(format).filter(|it| it.separator().is_none() && !it.is_columnar())
        }
        _ if known.separator.is_some() => None,
        (_, Some((b"{", Some(b'"' | b'}')))) => Some(Format::Jsonl),
        (_, Some((b"[", Some(b'{') | None) | (b"{", None))) => {
            return Err(Error::data(
                "this is one JSON document, and oxteam reads JSON Lines, with an object on each line; `jq -c '.[]'` converts a list",
            ));
        }
        _ => token_format(&lines, known.name),
    };
    match format {
        Some(format) => Ok(Sniffed::new(DatasetDesc::default().format(format), Vec::new())),
        None => sniff_table(head, known),
    }
}

pub(crate) fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The values of each slot of a MultiSlot line.
pub(crate) fn counted_slots(line: &[u8]) -> Option<Vec<Vec<&[u8]>>> {
    let (mut words, mut slots) = (words(line), Vec::new());
    while let Some(count) = words.next() {
        let count: usize = str::from_utf8(count).ok()?.parse().ok()?;
        let values: Vec<_> = words.by_ref().take(count).collect();
        if values.len() < count {
            return None;
        }
        slots.push(values);
    }
    Some(slots)
}

/// The most frequent item and its count. A tie goes to the greatest item.
pub(crate) fn commonest(items: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = HashMap::new();
    items.for_each(|item| *counts.entry(item).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(item, count)| (*count, *item)).unwrap_or_default()
}

fn token_format(lines: &[&[u8]], label: Option<&str>) -> Option<Format> {
    let is_most = |count: usize| count > 0 && 10 * count >= 9 * lines.len();
    let most =
        |holds: &dyn Fn(&[u8]) -> bool| is_most(lines.iter().filter(|line| holds(line)).count());
    let numbered = |parts: usize| {
        let is_pair = |word: &[u8]| {
            let pieces: Vec<&[u8]> = word.split(|byte| *byte == b':').collect();
            word.starts_with(b"qid:")
                || (pieces.len() == parts
                    && is_integer(pieces[0])
                    && parse_float(pieces[parts - 1]).is_some())
        };
        // Cells that end in a date and a time of day would otherwise pass for a label and a pair.
        let has_cells = |label: &[u8]| {
            let mut labels = label.split(|byte| *byte == b',');
            label.iter().any(|byte| b":;|\x01".contains(byte))
                || (label.contains(&b',') && labels.any(|it| parse_float(it).is_none()))
        };
        let fits = |line: &[u8]| {
            words(line).next().is_some_and(|label| !has_cells(label))
                && words(line).skip(1).take_while(|word| word[0] != b'#').all(is_pair)
        };
        most(&fits)
            && lines.iter().any(|line| fits(line) && words(line).nth(1).is_some_and(is_pair))
    };
    if numbered(2) {
        return Some(Format::LibSvm);
    } else if numbered(3) {
        return Some(Format::LibFfm);
    } else if most(&|line| words(line).count() > 1 && words(line).all(|word| word.contains(&b':')))
    {
        let side = |pick: fn(&[u8]) -> Option<&[u8]>| -> HashSet<&[u8]> {
            lines.iter().flat_map(|line| words(line)).filter_map(pick).collect()
        };
        let first = side(|word| word.split(|byte| *byte == b':').next());
        let last = side(|word| word.rsplit(|byte| *byte == b':').next());
        // The side with the names has fewer distinct texts, and the label's name among them.
        let rank = |names: &HashSet<&[u8]>| {
            (label.is_some_and(|label| !names.contains(label.as_bytes())), names.len())
        };
        let names_first = rank(&first) <= rank(&last);
        return Some(if names_first { Format::SlotValue } else { Format::ValueSlot });
    }
    let (slots, lines) =
        commonest(lines.iter().filter_map(|line| Some(counted_slots(line)?.len())));
    (slots > 1 && is_most(lines)).then_some(Format::MultiSlot)
}
