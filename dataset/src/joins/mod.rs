//! Reading the side tables of `dataset.joins`, from their files or from a saved model.

mod stored;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::stream::StorageDesc;
use oxteam_base::{Batch, Cancel, Error, Result, Tensor, names};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::dataset::{Dataset, Settings};
use crate::detect::TableLayout;
use crate::error::quote;
use crate::files::{self, DataFile};
use crate::schema::{
    DatasetDesc, Format, JoinDesc, Schema, SideTable, key_hash, text_slot, texts_of,
};
use crate::text::{Heading, ROUNDED_ID, is_rounded_id};

/// Gives each join that lacks them its `key` and its `columns`, by a look at its files. Error keys
/// are relative to `[dataset]`.
pub fn resolve_joins(desc: &mut DatasetDesc, storage: &StorageDesc) -> Result<()> {
    for index in 0..desc.joins.len() {
        let join = &desc.joins[index];
        if join.key.is_some() && !join.columns.is_empty() {
            continue;
        }
        let resolved =
            resolve(desc, join, storage).map_err(|error| error.at(format!("joins[{index}]")))?;
        desc.joins[index] = resolved;
    }
    Ok(())
}

fn resolve(desc: &DatasetDesc, join: &JoinDesc, storage: &StorageDesc) -> Result<JoinDesc> {
    let (cancel, on) = (Cancel::default(), desc.heading_of(&join.on));
    let files = files::resolve(&join.files, storage, &cancel)?.into();
    let layout =
        TableLayout::of(&files, join, join.key.as_deref().unwrap_or(on), storage, &cancel)?;
    let same_table = desc.joins.iter().filter(|other| other.files == join.files);
    let guesses = same_table
        .flat_map(|other| [other.key.as_deref().unwrap_or(&other.on), desc.heading_of(&other.on)]);
    let key = match &join.key {
        Some(key) => key.clone(),
        None => key_column(&layout, [on, &join.on].into_iter().chain(guesses), &join.on)?,
    };
    let mut wanted: Vec<String> = desc.joins.iter().map(|other| other.on.clone()).collect();
    for slot in &desc.slots {
        let named = if slot.cross.is_empty() {
            std::slice::from_ref(slot.column.as_ref().unwrap_or(&slot.name))
        } else {
            &slot.cross
        };
        wanted.extend(
            named
                .iter()
                .flat_map(|name| names::expand(name).unwrap_or_else(|_| vec![name.clone()])),
        );
        wanted.extend(slot.since.clone());
    }
    let is_wanted = |column: &&String| {
        let heading = format!("{}{column}", join.prefix);
        **column != key && heading != on && wanted.contains(&heading)
    };
    let mut columns = join.columns.clone();
    if columns.is_empty() {
        columns = layout.headings.iter().filter(is_wanted).cloned().collect();
    }
    let others =
        layout.headings.iter().filter(|it| **it != key).map(|it| format!("{}{it}", join.prefix));
    let problem = format!(
        "no slot reads a column of this table, which has {:?}; add a slot, or remove the join",
        Vec::from_iter(others.take(20))
    );
    require(!columns.is_empty(), "files", problem)?;
    Ok(JoinDesc { key: Some(key), columns, ..join.clone() })
}

/// The table's column that is named like this one of the rows.
pub(crate) fn find_key_column<'a>(headings: &'a [String], name: &str) -> Option<&'a String> {
    let bare = |name: &str| Heading(name).split().0.to_lowercase();
    let alike = || headings.iter().find(|it| !it.is_empty() && bare(it) == bare(name));
    headings.iter().find(|it| *it == name && !it.is_empty()).or_else(alike)
}

/// The first of the `guesses` that is a column, or else the first column.
fn key_column<'a>(
    TableLayout { desc, headings }: &TableLayout,
    mut guesses: impl Iterator<Item = &'a str>,
    on: &str,
) -> Result<String> {
    if let Some(key) = guesses.find_map(|guess| find_key_column(headings, guess)) {
        return Ok(key.clone());
    }
    // These formats give the first place no meaning: pandas writes an index last, or not at all.
    let is_unordered = desc.format.is_columnar() || desc.format == Format::Jsonl;
    let problem = format!(
        "is needed, since the table has no column `{on}`, but {:?}; for a data frame's index, call reset_index() before saving",
        &headings[..headings.len().min(20)]
    );
    require(!is_unordered, "key", problem)?;
    let first = headings.iter().find(|it| !it.is_empty()).cloned().unwrap_or_default();
    tracing::warn!(
        "the table joined on `{on}` has no column of that name, so its keys are taken from `{first}`; give the join a `key`, or `names` if the table has no header"
    );
    Ok(first)
}

/// Reads side tables.
pub struct JoinLoader<'a> {
    /// How remote files are reached.
    pub storage: &'a StorageDesc,
    /// Stops the reading.
    pub cancel: &'a Cancel,
    /// Whether the tables may be saved with a model later.
    pub for_saving: bool,
}

impl JoinLoader<'_> {
    /// Gives the schema its tables. For a join without files, `carried` is asked for the file that a
    /// saved model has. Error keys are relative to `[dataset]`.
    pub fn load(
        &self,
        schema: Schema,
        carried: impl Fn(usize) -> Result<Option<(PathBuf, File)>>,
    ) -> Result<Schema> {
        let load = |(index, join): (usize, &JoinDesc)| {
            let read =
                schema.features.as_ref().map_or(&[][..], |features| &features.read_columns[index]);
            if read.is_empty() {
                return Ok(Arc::new(SideTable::empty(join.columns.len())));
            }
            let carried = if join.files.is_empty() { carried(index)? } else { None };
            let has_commas = |heading: &str| {
                schema.desc.readers_of(heading).any(|slot| slot.separator == Some(','))
            };
            self.table(join, read, carried, &has_commas).map(Arc::new)
        };
        let in_join = |(index, join)| {
            load((index, join)).map_err(|error: Error| error.at(format!("joins[{index}]")))
        };
        let tables = schema.desc.joins.iter().enumerate().map(in_join).collect::<Result<_>>()?;
        Ok(schema.with_tables(tables))
    }

    /// Reads the columns of a join that have these places. `has_commas` says which hold lists with commas.
    pub(crate) fn table(
        &self,
        join: &JoinDesc,
        read: &[usize],
        carried: Option<(PathBuf, File)>,
        has_commas: &dyn Fn(&str) -> bool,
    ) -> Result<SideTable> {
        let (key, mut table) =
            (join.key.as_deref().unwrap_or(&join.on), SideTable::empty(join.columns.len()));
        let (files, desc) = match carried {
            Some((path, file)) => (
                Arc::from([DataFile::opened(path, file)]),
                DatasetDesc::default().format(Format::Parquet),
            ),
            None => {
                let files = files::resolve(&join.files, self.storage, self.cancel)?.into();
                let layout = TableLayout::of(&files, join, key, self.storage, self.cancel)?;
                (files, layout.desc)
            }
        };
        let headings: Vec<&str> =
            [key].into_iter().chain(read.iter().map(|column| &join.columns[*column][..])).collect();
        let (mut texts, columns) = Schema::of_texts(&desc, &headings)?;
        texts.unknown_warned.withhold();
        for field in &mut texts.fields {
            field.keeps_commas = has_commas(&format!("{}{}", join.prefix, field.heading));
        }
        let settings = Settings { storage: self.storage.clone(), ..Settings::default() };
        let mut all = self.read(Dataset::of_files(texts, files, settings), &columns, &mut table)?;
        if self.for_saving {
            table.stored = stored::to_parquet(&headings, &all)?;
            table.hash = xxh3_64(&table.stored);
        }
        for (column, mut texts) in read.iter().zip(all.drain(1..)) {
            texts.end_row();
            table.columns[*column] = texts;
        }
        Ok(table)
    }

    /// Fills the table's index from the first of the `columns`, and returns the texts of each.
    fn read(
        &self,
        mut source: Dataset,
        columns: &[usize],
        table: &mut SideTable,
    ) -> Result<Vec<Tensor>> {
        let batches = Mutex::new(Vec::<Batch>::new());
        source.for_each_batch(self.cancel, |batch, _| {
            batches.lock().push(batch.clone());
            Ok(())
        })?;
        let mut batches = batches.into_inner();
        batches.sort_unstable_by_key(|batch| batch.number);
        let rows = batches.iter().map(Batch::rows).sum();
        let words = |column: &usize| {
            batches.iter().map(|it| it.columns[*column].ids().len()).sum::<usize>()
        };
        if columns.iter().map(words).any(|words| words >= u32::MAX as usize) {
            return Err(Error::data(
                "a column of the table takes more than 32 GiB; join it to the rows beforehand",
            ));
        }
        let mut all = vec![Tensor::empty(&text_slot("").value_type); columns.len()];
        let (mut origins, mut keyless) = (Vec::with_capacity(rows), (0, None));
        table.rows = HashMap::with_capacity_and_hasher(rows, Default::default());
        for batch in batches {
            for (row, origin) in batch.origins.iter().enumerate() {
                let refuse = |problem: String| {
                    Err(Error::data(format!("{}: {problem}", source.locate(*origin))))
                };
                let mut keys = texts_of(&batch.columns[columns[0]], row);
                let key = keys.next().unwrap_or_default().trim_ascii();
                if keys.next().is_some() {
                    return refuse(
                        "a row of a joined table must have one key, and not a list".to_owned(),
                    );
                } else if is_rounded_id(key) {
                    return refuse(format!("the key is {}: {ROUNDED_ID}", quote(key)));
                } else if key.is_empty() {
                    keyless = (keyless.0 + 1, keyless.1.or(Some(*origin)));
                    continue;
                }
                match table.rows.entry(key_hash(key)) {
                    Entry::Vacant(entry) => entry.insert(origins.len() as u32),
                    Entry::Occupied(entry) => {
                        let first = source.locate(origins[*entry.get() as usize]);
                        return refuse(format!(
                            "the key {} is a duplicate of that at {first}; keep one row for each key",
                            quote(key)
                        ));
                    }
                };
                origins.push(*origin);
                all.iter_mut()
                    .zip(columns)
                    .for_each(|(to, from)| to.push_row_of(&batch.columns[*from], row));
            }
        }
        if let (count, Some(first)) = keyless {
            tracing::warn!(
                "{count} row(s) of a joined table have no key, and are left out, the first at {}",
                source.locate(first)
            );
        }
        Ok(all)
    }
}
