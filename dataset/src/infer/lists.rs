//! Whether a column's cells hold lists, and which character separates their items.

use std::collections::HashSet;

use crate::detect::ColumnSample;
use crate::text::Heading;
use crate::text::{is_missing, list_items, parse_float};

/// Separators that ordinary text hardly ever contains.
const SURE: &[u8] = b"|^\x01\x02";
const USUAL: &[u8] = b",; \t";
/// Separators that also occur in dates, codes and paths, which are not lists.
const RARE: &[u8] = b"#~&+*!$%@=\\/_-:";
/// With no more distinct cells than this, whole cells make good categories.
const FEW_CELLS: usize = 30;

/// The character between the values of the column's cells, if they hold lists.
pub(super) fn list_separator(column: &ColumnSample) -> Option<u8> {
    if Heading(&column.heading).is_sequence() && !column.rows().flatten().any(is_barred) {
        return Some(b' ');
    }
    let cells = some_cells(column);
    [SURE, USUAL, RARE].concat().into_iter().find(|separator| separates(&cells, *separator))
}

/// An example cell, if the column seems to hold lists in a form that `separator` does not split: a
/// database's array, a JSON object, a printed vector, or `name=0.5` pairs.
pub(super) fn unread_list(column: &ColumnSample, separator: Option<u8>) -> Option<&[u8]> {
    let cells = some_cells(column);
    let is_border = |byte: &u8| byte.is_ascii_punctuation() && !b"._-".contains(byte);
    let parts: Vec<Vec<&[u8]>> = cells
        .iter()
        .map(|cell| cell.split(is_border).map(<[u8]>::trim_ascii).filter(|it| !it.is_empty()))
        .map(Iterator::collect)
        .collect();
    let is_enclosed =
        |cell: &&[u8]| matches!(cell, [b'{', .., b'}'] | [b'(', b'0'..=b'9', .., b']', b')']);
    let has_weight = |item: &[u8]| {
        let weight = memchr::memrchr(b'=', item).map(|at| &item[at + 1..]);
        weight.is_some_and(|it| it.contains(&b'.') && parse_float(it).is_some())
    };
    let is_unread = cells.iter().all(is_enclosed)
        || match separator {
            Some(separator) => cells.iter().all(|cell| list_items(cell, separator).all(has_weight)),
            // The parts of a time or an IP address also change places, so some part must be a word.
            None => {
                parts.iter().flatten().any(|part| parse_float(part).is_none())
                    && items_change_places(&parts)
            }
        };
    let mut several = cells.iter().zip(&parts).filter(|(_, parts)| parts.len() > 1);
    let is_common = 2 * several.clone().count() > cells.len();
    let (example, _) = several.next()?;
    (is_unread && is_common && is_varied(&cells)).then_some(*example)
}

fn some_cells(column: &ColumnSample) -> Vec<&[u8]> {
    let stride = column.rows().len().div_ceil(4000).max(1);
    column.rows().step_by(stride).flatten().filter(|cell| !is_missing(cell)).collect()
}

fn is_varied(cells: &[&[u8]]) -> bool {
    cells.iter().collect::<HashSet<_>>().len() > FEW_CELLS
}

fn is_barred(cell: &[u8]) -> bool {
    cell.contains(&b'|') && !cell.contains(&b' ')
}

fn separates(cells: &[&[u8]], separator: u8) -> bool {
    if 20 * cells.iter().filter(|cell| cell.contains(&separator)).count() <= cells.len() {
        return false;
    }
    let lists: Vec<Vec<&[u8]>> =
        cells.iter().map(|cell| list_items(cell, separator).collect()).collect();
    if 20 * lists.iter().filter(|list| list.len() > 1).count() <= lists.len() {
        return false;
    }
    let items = || lists.iter().flatten().copied();
    let is_number =
        |item: &[u8]| item.split(|byte| *byte == b':').all(|part| parse_float(part).is_some());
    if SURE.contains(&separator) {
        true
    } else if USUAL.contains(&separator) {
        cells.iter().all(|cell| matches!(cell, [b'[', .., b']']))
            || items().all(is_number)
            || items().all(|item| tag(item) != item && !tag(item).contains(&b':'))
            || (is_varied(cells) && (items_change_places(&lists) || are_codes(&lists)))
    } else {
        lists.iter().map(Vec::len).collect::<HashSet<_>>().len() > 2
            && items().all(|item| !item.is_empty())
            && is_varied(cells)
            && (items().all(is_number) || items_change_places(&lists) || are_codes(&lists))
    }
}

/// An item without its weight.
fn tag(item: &[u8]) -> &[u8] {
    let colon = memchr::memrchr(b':', item).filter(|at| parse_float(&item[at + 1..]).is_some());
    &item[..colon.unwrap_or(item.len())]
}

/// Whether items that come later in one cell often come first in another. That is true of lists,
/// and not of the words of a name.
fn items_change_places(lists: &[Vec<&[u8]>]) -> bool {
    let first: HashSet<&[u8]> = lists.iter().filter_map(|list| Some(tag(list.first()?))).collect();
    let later = lists.iter().flat_map(|list| list.iter().skip(1));
    2 * later.clone().filter(|item| first.contains(tag(item))).count() > later.count()
}

/// Whether the items look like ids from a large catalogue. Those seldom repeat in a sample, but
/// each has a digit, and their lists have many lengths.
fn are_codes(lists: &[Vec<&[u8]>]) -> bool {
    let is_code = |item: &&[u8]| {
        item.iter().any(u8::is_ascii_digit)
            && item.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
    };
    lists.iter().flatten().all(is_code)
        && lists.iter().map(Vec::len).collect::<HashSet<_>>().len() > 2
}
