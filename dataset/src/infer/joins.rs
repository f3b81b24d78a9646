//! The side tables that `init` is given: finding their keys, and adding their columns to the sample.

use std::path::PathBuf;

use oxteam_base::{Error, Result};

use super::find;
use super::lists::list_separator;
use crate::detect::{ColumnSample, Known, TableLayout, sniff};
use crate::files;
use crate::joins::{JoinLoader, find_key_column};
use crate::schema::{DatasetDesc, Format, JoinDesc, key_hash, texts_of};
use crate::text::{Heading, list_items};

/// Appends the table's columns to `columns`, as each sampled row would have them. Returns the join,
/// and the place of the column that it is on.
pub(super) fn add_table(
    columns: &mut Vec<ColumnSample>,
    format: Format,
    (on, path): &(Option<String>, PathBuf),
    loader: &JoinLoader<'_>,
) -> Result<(JoinDesc, usize)> {
    let (storage, cancel) = (loader.storage, loader.cancel);
    let mut join = JoinDesc::new([path], "");
    let files = files::resolve(&join.files, storage, cancel)?.into();
    let mut headings =
        TableLayout::of(&files, &join, on.as_deref().unwrap_or_default(), storage, cancel)?
            .headings;
    let shared = |column: &ColumnSample| find_key_column(&headings, &column.heading).cloned();
    let (place, key) = match on {
        Some(on) => {
            let place = find(columns, on)?;
            (place, shared(&columns[place]))
        }
        // Of the columns that both have, the one that is named like an id or comes first in the table.
        None => {
            let candidates =
                columns.iter().enumerate().filter_map(|(place, it)| Some((place, shared(it)?)));
            let rank = |(_, key): &(usize, String)| {
                (!Heading(key).is_an_id_or_entity(), headings.iter().position(|it| it == key))
            };
            let (place, key) = candidates.min_by_key(rank).ok_or_else(|| {
                Error::config(format!("it shares no column's name with the rows; say which of theirs holds its keys, as in --join COLUMN={}", path.display()))
            })?;
            (place, Some(key))
        }
    };
    if key.is_none() {
        let guessed = sniff(&files, &DatasetDesc::default(), Known::default(), storage, cancel)?;
        if !guessed.desc.names_columns() && !guessed.headings.is_empty() {
            (join.names, headings) = (guessed.headings.clone(), guessed.headings);
        }
    }
    headings.retain(|heading| !heading.is_empty());
    let key = key.or(headings.first().cloned()).unwrap_or_default();
    headings.retain(|heading| *heading != key);
    if headings.is_empty() {
        return Err(Error::data("it has no column but its keys"));
    } else if headings
        .iter()
        .any(|heading| columns.iter().any(|it| it.heading.eq_ignore_ascii_case(heading)))
    {
        join.prefix = format!("{}_", Heading(&columns[place].heading).split().0);
    }
    (join.on, join.key, join.columns) = (columns[place].heading.clone(), Some(key), headings);

    let all: Vec<usize> = (0..join.columns.len()).collect();
    let guessed = |error: Error| match on {
        None => Error::new(
            error.kind(),
            format!(
                "{error} (or, if the join is not on `{}`, say --join COLUMN={})",
                join.on,
                path.display()
            ),
        ),
        Some(_) => error,
    };
    let table = loader.table(&join, &all, None, &|_| false).map_err(guessed)?;
    let separator = if format.is_tabular() { list_separator(&columns[place]) } else { None };
    let rows_of = |cell: &[u8]| -> Vec<usize> {
        let keys = separator.map_or(vec![cell], |separator| list_items(cell, separator).collect());
        keys.into_iter()
            .filter_map(|key| table.rows.get(&key_hash(key)))
            .map(|row| *row as usize)
            .collect()
    };
    let found: Vec<Vec<usize>> =
        columns[place].rows().map(|cells| cells.flat_map(rows_of).collect()).collect();
    if found.iter().all(Vec::is_empty) {
        let (key, on) = (join.key.unwrap_or_default(), join.on);
        return Err(Error::data(format!(
            "its column `{key}` has none of the keys in `{on}`; say which column holds them, as in --join COLUMN={}",
            path.display()
        )));
    }
    for (name, texts) in join.columns.iter().zip(&table.columns) {
        let mut column = ColumnSample::new(&format!("{}{name}", join.prefix));
        for (row, found) in found.iter().enumerate() {
            found
                .iter()
                .flat_map(|found| texts_of(texts, *found))
                .for_each(|text| column.push(row, text));
        }
        column.end_rows(found.len());
        columns.push(column);
    }
    Ok((join, place))
}
