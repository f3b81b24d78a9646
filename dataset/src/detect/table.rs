//! The separator, title lines and header of a CSV or TSV file.

use std::collections::HashSet;

use oxteam_base::{Error, Result};

use super::sniff::{Known, LINES, Sniffed, commonest};
use crate::parse::csv::dialect::{Dialect, HeadRow};
use crate::parse::csv::layout::{HEAD_ROWS, RowShape};
use crate::schema::{DatasetDesc, Format};
use crate::text::Heading;
use crate::text::{counts_from_zero, has_decimal_comma, is_missing, parse_float};

/// If two separators fit equally well, the earlier one wins.
const SEPARATORS: [char; 6] = ['\t', ';', ',', '|', '\x01', ' '];

/// The first rows, split at one candidate separator.
struct Candidate {
    desc: DatasetDesc,
    dialect: Dialect,
    rows: Vec<HeadRow>,
    width: usize,
    /// The number of rows that have `width` cells.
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
        desc.quotes = match separator {
            '\t' => whole(&quoted) <= whole(&plain),
            ' ' => quoted.len() >= plain.len(),
            _ => true,
        };
        let dialect = Dialect::candidates(&desc)[0];
        let mut rows = if desc.quotes { quoted } else { plain };
        rows.retain(|row| !row.is_separator_line(head));
        let wide = || rows.iter().filter(|row| row.filled() > 1);
        let (mut width, mut regular) = commonest(wide().map(|row| row.cells.len()));
        let filled = commonest(wide().map(HeadRow::filled));
        // Rows of TSV may differ in their number of trailing tabs.
        if separator == '\t' && filled.1 > regular {
            (width, regular) = filled;
        }
        if !doubled && format.separator() == Some(separator as u8) {
            desc.separator = None;
        }
        Self { desc, dialect, rows, width, regular }
    }

    /// Whether semicolons only separate the items of a list, while commas separate the cells.
    fn splits_lists(&self) -> bool {
        let commas =
            self.rows.iter().flat_map(|row| &row.cells).filter(|cell| !has_decimal_comma(cell));
        let commas: usize = commas.map(|cell| memchr::memchr_iter(b',', cell).count()).sum();
        self.dialect.separator == b';' && commas >= self.rows.len() * self.width
    }
}

/// Fails if too few of the rows have `width` cells.
fn check_lengths(rows: &[HeadRow], width: usize, regular: usize, separator: u8) -> Result<()> {
    let lengths = || rows.iter().map(|row| row.cells.len());
    // A row with `width` cells is regular even if only its first one is filled.
    let odd = rows.len() - regular.max(lengths().filter(|length| *length == width).count());
    // Rows may differ in their trailing tabs, and the first lines may be titles.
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

pub(crate) fn sniff_table(head: &[u8], known: Known<'_>) -> Result<Sniffed> {
    // `::` may also occur within a cell, so it loses a tie.
    let usual = [(':', true)].into_iter().chain(SEPARATORS.iter().rev().map(|it| (*it, false)));
    let separators = known.separator.map_or(usual.collect(), |separator| vec![(separator, false)]);
    let candidates = separators.into_iter().map(|(it, doubled)| Candidate::new(head, it, doubled));
    let label = known.name;
    // Most text has spaces, so they separate cells only if nothing else does.
    let rank = |candidate: &Candidate| {
        let fits_most = 2 * candidate.regular > candidate.rows.len();
        let is_space = candidate.dialect.separator == b' ';
        (fits_most && !is_space, candidate.regular, !candidate.splits_lists())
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

    // A header has words above columns of numbers. If all columns are text, none of a header's
    // words comes again below it, although the labels repeat.
    let column = |index: usize| {
        below.iter().filter_map(move |row| row.cells.get(index)).filter(|cell| !is_missing(cell))
    };
    let cells = || first.cells.iter().enumerate().filter(|(_, cell)| !is_missing(cell));
    let has_numbers = cells().filter(|(_, cell)| is_number(cell)).count();
    let above_numbers = |(index, cell): &(usize, &Vec<u8>)| {
        !is_number(cell) && column(*index).count() > 0 && column(*index).all(|cell| is_number(cell))
    };
    let label_index = label.and_then(|label| label.parse::<usize>().ok()?.checked_sub(1));
    let labels = label_index.into_iter().flat_map(column);
    let all_new =
        has_numbers == 0 && cells().all(|(index, cell)| column(index).all(|other| other != cell));
    let stands_out = 2 * cells().filter(above_numbers).count() > has_numbers
        || (all_new
            && (1..=labels.clone().count() / 4).contains(&labels.collect::<HashSet<_>>().len()));
    let counts_columns = first.filled() > 3 && counts_from_zero(first.names().iter());
    let is_header = known.has_header.unwrap_or(by_label.is_some() || counts_columns || stands_out);
    if is_header && by_label.is_none() && known.has_header.is_none() {
        let name = &first.names()[0];
        tracing::info!("the first row, which starts with {name:?}, is taken as the header");
    }

    let mut headings = first.names();
    if is_header {
        RowShape::below(first, below, dialect).map_err(|(_, error)| error)?;
        headings.truncate(first.filled());
        let mut seen = HashSet::new();
        // Columns that share a name can be told apart only by position.
        if !headings.iter().all(|name| name.is_empty() || seen.insert(name)) {
            (desc.header, desc.skip_lines) = (false, lines_before(first.place.end));
        } else if titles > 0 {
            tracing::info!("{titles} line(s) above the header are left out");
        }
    } else {
        let full = rows[titles..].iter().filter(|row| row.cells.len() == width);
        let width = full.map(HeadRow::filled).max().unwrap_or(width);
        let fewest_cells = rows[titles..].iter().map(|row| row.cells.len()).min();
        let trailing = fewest_cells.filter(|cells| *cells > width + 1);
        headings = (1..=trailing.unwrap_or(width)).map(|number| format!("c{number}")).collect();
        desc.header = false;
        if titles > 0 {
            desc.skip_lines = lines_before(rows[titles - 1].place.end);
            tracing::info!("{} line(s) above the first row are left out", desc.skip_lines);
        }
    }
    Ok(Sniffed::new(desc, headings))
}
