//! A file's format, separator and header, judged by its first lines.

use std::collections::{HashMap, HashSet};

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Cancel, Error, Result};

use super::heading::Heading;
use crate::files::DataFile;
use crate::parse::csv::dialect::{Dialect, HeadRow};
use crate::parse::csv::layout::{HEAD_ROWS, RowShape};
use crate::parse::parquet;
use crate::parse::parquet::ParquetFile;
use crate::schema::{DatasetDesc, Format, SlotDesc, Spelling};
use crate::source::stream::TextReader;
use crate::text::{
    BYTE_ORDER_MARK, counts_from_zero, has_decimal_comma, is_integer, is_missing, parse_float,
};

const LINES: usize = 200;
/// Where two fit equally well, the earlier is the likelier.
const SEPARATORS: [char; 6] = ['\t', ';', ',', '|', '\x01', ' '];

/// Enough of a description to find the rows and their cells.
pub(super) struct Sniffed {
    /// It has a slot for each heading that is not empty, and at least one.
    pub desc: DatasetDesc,
    /// Empty if only the rows tell which columns there are.
    pub headings: Vec<String>,
}

impl Sniffed {
    fn new(desc: DatasetDesc, headings: Vec<String>) -> Self {
        let slot = |(index, heading): (usize, &String)| match heading.is_empty() {
            true => SlotDesc::skip("unnamed"),
            false => SlotDesc::category(format!("c{index}"))
                .column(heading)
                .spelling(Spelling::Canonical),
        };
        let slots = headings
            .iter()
            .enumerate()
            .map(slot)
            .chain(headings.is_empty().then(|| SlotDesc::label("label")));
        Self { desc: DatasetDesc { slots: slots.collect(), ..desc }, headings }
    }
}

/// Goes by the first file that is not empty.
pub(super) fn sniff(
    files: &[DataFile],
    given: &DatasetDesc,
    label: Option<&str>,
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<Sniffed> {
    for file in files {
        let look = || {
            let mut input = file.open(given, storage, true, cancel)?;
            if parquet::has_magic(&input.peek(8)?) {
                let desc = DatasetDesc::default().format(Format::Parquet);
                return Ok(Some(Sniffed::new(desc, ParquetFile::new(input)?.headings())));
            }
            let mut text = TextReader::new(input)?;
            let head = text.head()?;
            let head = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head);
            (!head.trim_ascii().is_empty()).then(|| of_text(head, label)).transpose()
        };
        if let Some(sniffed) = look().map_err(|error| error.context(file))? {
            return Ok(sniffed);
        }
    }
    Err(Error::data("the files are empty"))
}

fn of_text(head: &[u8], label: Option<&str>) -> Result<Sniffed> {
    let lines = head.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let lines: Vec<&[u8]> =
        lines.filter(|line| !line.is_empty() && line[0] != b'#').take(LINES).collect();
    if lines.first().is_some_and(|line| line.starts_with(b"{\"") || line.starts_with(b"[{")) {
        return Err(Error::data(
            "this is JSON, which oxteam does not read; export it as CSV or Parquet",
        ));
    }
    match token_format(&lines, label) {
        Some(format) => Ok(Sniffed::new(DatasetDesc::default().format(format), Vec::new())),
        None => table(head, label),
    }
}

pub(super) fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The values of each slot of a MultiSlot line.
pub(super) fn counted_slots(line: &[u8]) -> Option<Vec<Vec<&[u8]>>> {
    let (mut words, mut slots) = (words(line), Vec::new());
    while let Some(count) = words.next() {
        let count: usize = str::from_utf8(count).ok()?.parse().ok()?;
        slots.push(words.by_ref().take(count).collect::<Vec<_>>());
        (slots.last()?.len() == count).then_some(())?;
    }
    Some(slots)
}

/// The most frequent item, and how often it comes. Of equals, the greatest.
pub(super) fn commonest(items: impl Iterator<Item = usize>) -> (usize, usize) {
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
        let fits = |line: &[u8]| {
            words(line).next().is_some_and(|label| !label.contains(&b':'))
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
        let (first, last) = (
            side(|word| word.split(|byte| *byte == b':').next()),
            side(|word| word.rsplit(|byte| *byte == b':').next()),
        );
        // Names are few, and the label's is among them.
        let rank = |names: &HashSet<&[u8]>| {
            (label.is_some_and(|label| !names.contains(label.as_bytes())), names.len())
        };
        return Some(if rank(&first) <= rank(&last) {
            Format::SlotValue
        } else {
            Format::ValueSlot
        });
    }
    let (slots, lines) =
        commonest(lines.iter().filter_map(|line| Some(counted_slots(line)?.len())));
    (slots > 1 && is_most(lines)).then_some(Format::MultiSlot)
}

/// The first rows, cut at one separator.
struct Candidate {
    desc: DatasetDesc,
    dialect: Dialect,
    rows: Vec<HeadRow>,
    width: usize,
    /// The rows that have that many cells.
    regular: usize,
}

impl Candidate {
    fn new(head: &[u8], separator: char, doubled: bool) -> Self {
        let format = if separator == '\t' { Format::Tsv } else { Format::Csv };
        let mut desc =
            DatasetDesc::default().format(format).separator(separator).doubled_separator(doubled);
        // A quote that is never closed, or closed within a cell, is plain text.
        let rows = |desc: &DatasetDesc| {
            Dialect::candidates(desc)[0].rows(head).take(LINES).collect::<Vec<_>>()
        };
        let whole = |rows: &[HeadRow]| {
            rows.iter().filter(|row| row.cells.len() == 1 && row.cells[0].contains(&b'"')).count()
        };
        let (quoted, plain) = (rows(&desc), rows(&desc.clone().quotes(false)));
        desc.quotes = format == Format::Csv || whole(&quoted) <= whole(&plain);
        let dialect = Dialect::candidates(&desc)[0];
        let mut rows = if desc.quotes { quoted } else { plain };
        rows.retain(|row| !row.is_separator_line(head));
        let wide = || rows.iter().filter(|row| row.filled() > 1);
        let (mut width, mut regular) = commonest(wide().map(|row| row.cells.len()));
        let filled = commonest(wide().map(HeadRow::filled));
        // Trailing tabs may come and go.
        if separator == '\t' && filled.1 > regular {
            (width, regular) = filled;
        }
        desc.separator =
            desc.separator.filter(|_| doubled || format.separator() != Some(separator as u8));
        Self { desc, dialect, rows, width, regular }
    }

    /// Semicolons between a few values of one cell are not what separates the cells.
    fn splits_lists(&self) -> bool {
        let commas =
            self.rows.iter().flat_map(|row| &row.cells).filter(|cell| !has_decimal_comma(cell));
        let commas: usize = commas.map(|cell| memchr::memchr_iter(b',', cell).count()).sum();
        self.dialect.separator == b';' && commas >= self.rows.len() * self.width
    }
}

/// Refuses rows of which too few have `width` cells.
fn check_lengths(rows: &[HeadRow], width: usize, regular: usize, separator: u8) -> Result<()> {
    let lengths = || rows.iter().map(|row| row.cells.len());
    // A row with one cell filled is regular too, if it has all the others.
    let odd = rows.len() - regular.max(lengths().filter(|length| *length == width).count());
    // Trailing tabs may come and go, and the first lines may be titles.
    let are_many = 2 * odd > rows.len() || (separator != b'\t' && odd > HEAD_ROWS + rows.len() / 4);
    if rows.len() < HEAD_ROWS || !are_many {
        return Ok(());
    }
    let filled = rows.iter().map(|row| row.cells.iter().filter(|cell| !cell.is_empty()).count());
    if separator == b' ' && 10 * commonest(filled).1 >= 9 * rows.len() {
        return Err(Error::data(
            "the columns are lined up with runs of spaces; write one separator between cells, or say --set \"dataset.pipe_command=sed -E 's/^ +//; s/ +/ /g'\"",
        ));
    }
    Err(Error::data(format!(
        "the lines differ in length, from {} to {} cells between {:?}, so they have no columns; put each list into one cell, as in `7,12|40|3`",
        lengths().min().unwrap_or(0),
        lengths().max().unwrap_or(0),
        char::from(separator)
    )))
}

fn table(head: &[u8], label: Option<&str>) -> Result<Sniffed> {
    let candidates =
        SEPARATORS.iter().rev().map(|separator| Candidate::new(head, *separator, false));
    // `::` may also stand in a cell, so it must beat the others.
    let candidates = [Candidate::new(head, ':', true)].into_iter().chain(candidates);
    // Spaces are in most text, and separate cells only if nothing else does.
    let rank = |candidate: &Candidate| {
        (
            candidate.dialect.separator != b' ' && 2 * candidate.regular > candidate.rows.len(),
            candidate.regular,
            !candidate.splits_lists(),
        )
    };
    let Some(Candidate { mut desc, dialect, mut rows, width, regular }) =
        candidates.max_by_key(rank).filter(|candidate| candidate.regular > 0)
    else {
        return Err(Error::data(
            "the format is not recognised: the lines have no comma, tab, semicolon, bar or `::` between cells, and are not MultiSlot, slot:value, libsvm or libffm",
        ));
    };
    check_lengths(&rows, width, regular, dialect.separator)?;
    // NumPy puts `# ` before each line of a header, of which the last has the names.
    let is_comment = |row: &&HeadRow| {
        row.cells.first().is_some_and(|first| first == b"#" || first.starts_with(b"# "))
    };
    let comments = rows.iter().take(HEAD_ROWS).take_while(is_comment).count();
    let lines_before = |at: usize| memchr::memchr_iter(b'\n', &head[..at]).count();
    if (2..HEAD_ROWS.min(rows.len())).contains(&comments) {
        rows.drain(..comments - 1);
        desc.skip_lines = lines_before(rows[0].place.start);
    }
    if let ([first, next, ..], false) = (&mut rows[..], label.is_some_and(|it| it.starts_with('#')))
    {
        first.uncomment(next);
    }
    let is_number =
        |cell: &[u8]| parse_float(cell).is_some_and(f32::is_finite) || has_decimal_comma(cell);
    let is_title = |row: &&HeadRow| {
        let first = row.cells.iter().find(|cell| !cell.is_empty());
        (row.filled() == 1 || row.filled() <= 3.min(width / 2))
            && !first.is_some_and(|cell| is_number(cell))
    };
    let names_label = |row: &HeadRow| {
        let label = label.filter(|label| label.parse::<usize>().is_err()).map(str::to_lowercase);
        row.filled() > 1
            && label.is_some_and(|label| {
                let is_label = |name: &str| name.to_lowercase() == label;
                row.names().iter().any(|name| is_label(name) || is_label(Heading(name).split().0))
            })
    };
    let by_label = rows.iter().take(HEAD_ROWS).position(names_label);
    let titles = by_label.unwrap_or(rows.iter().take_while(is_title).count()).min(rows.len() - 1);
    let (first, below) = (&rows[titles], &rows[titles + 1..]);

    // A header has a word above a column of numbers. Where all is text, none of its words comes
    // again below, though the labels do.
    let column = |index: usize| {
        below.iter().filter_map(move |row| row.cells.get(index)).filter(|cell| !is_missing(cell))
    };
    let cells = || first.cells.iter().enumerate().filter(|(_, cell)| !is_missing(cell));
    let has_numbers = cells().filter(|(_, cell)| is_number(cell)).count();
    let above_numbers = |(index, cell): &(usize, &Vec<u8>)| {
        !is_number(cell) && column(*index).count() > 0 && column(*index).all(|cell| is_number(cell))
    };
    let labels = label
        .and_then(|label| label.parse::<usize>().ok()?.checked_sub(1))
        .into_iter()
        .flat_map(column);
    let all_new =
        has_numbers == 0 && cells().all(|(index, cell)| column(index).all(|other| other != cell));
    let stands_out = 2 * cells().filter(above_numbers).count() > has_numbers
        || (all_new
            && (1..=labels.clone().count() / 4).contains(&labels.collect::<HashSet<_>>().len()));
    let counts_columns = first.filled() > 3 && counts_from_zero(first.names().iter());
    let is_header = by_label.is_some() || counts_columns || stands_out;
    if is_header && by_label.is_none() {
        tracing::info!(
            "the first row, which starts with {:?}, is taken as the header",
            first.names()[0]
        );
    }

    let mut headings = first.names();
    if is_header {
        RowShape::below(first, below, dialect).map_err(|(_, error)| error)?;
        headings.truncate(first.filled());
        let mut seen = HashSet::new();
        // Columns that share a name can be told apart only by their places.
        if !headings.iter().all(|name| name.is_empty() || seen.insert(name)) {
            (desc.header, desc.skip_lines) = (false, lines_before(first.place.end));
        } else if titles > 0 {
            tracing::info!("{titles} line(s) above the header are left out");
        }
    } else {
        let width = rows[titles..]
            .iter()
            .filter(|row| row.cells.len() == width)
            .map(HeadRow::filled)
            .max()
            .unwrap_or(width);
        let trailing = rows
            .iter()
            .map(|row| row.cells.len())
            .skip(titles)
            .min()
            .filter(|cells| *cells > width + 1);
        headings = (1..=trailing.unwrap_or(width)).map(|number| format!("c{number}")).collect();
        desc.header = false;
        if titles > 0 {
            desc.skip_lines = lines_before(rows[titles - 1].place.end);
            tracing::info!("{} line(s) above the first row are left out", desc.skip_lines);
        }
    }
    Ok(Sniffed::new(desc, headings))
}
