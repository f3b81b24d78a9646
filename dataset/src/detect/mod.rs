//! Finding out how files are laid out, and what their columns hold, with no description of them.

mod sample;
mod sniff;
mod table;

use std::collections::HashSet;
use std::sync::Arc;

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Cancel, Error, Result};

pub(crate) use self::sample::{ColumnSample, Sample};
pub(crate) use self::sniff::{Known, Sniffed, sniff};
use crate::files::DataFile;
use crate::parse::partitions::Partitions;
use crate::schema::{DatasetDesc, Format, JoinDesc, Schema, SlotDesc};
use crate::source::stream::BlockReader;

/// How a side table's files are written.
pub(crate) struct TableLayout {
    /// All its slots are skipped, and only give the columns their places.
    pub desc: DatasetDesc,
    pub headings: Vec<String>,
}

impl TableLayout {
    /// `key` is likely to be among the columns' names.
    pub fn of(
        files: &Arc<[DataFile]>,
        join: &JoinDesc,
        key: &str,
        storage: &StorageDesc,
        cancel: &Cancel,
    ) -> Result<Self> {
        // A model that was trained with a table without a header may get a newer one that has one.
        if !join.names.is_empty() && !join.columns.is_empty() {
            let named = JoinDesc { names: Vec::new(), ..join.clone() };
            let has_all = |layout: &Self| {
                join.key.iter().chain(&join.columns).all(|it| layout.headings.contains(it))
            };
            if let Some(layout) = Self::of(files, &named, key, storage, cancel).ok().filter(has_all)
            {
                return Ok(layout);
            }
        }
        let separator = join.separator.or(join
            .format
            .and_then(Format::separator)
            .filter(|it| *it == b'\t')
            .map(char::from));
        let known = Known {
            name: Some(key),
            format: join.format,
            separator,
            has_header: Some(join.names.is_empty()),
        };
        let Sniffed { mut desc, mut headings } =
            sniff(files, &DatasetDesc::default(), known, storage, cancel)?;
        let is_positional = !desc.names_columns();
        if desc.format.is_numbered() {
            return Err(Error::data(
                "the table looks like libsvm or libffm, which have no columns to join; write it as CSV or Parquet",
            ));
        } else if !join.names.is_empty() {
            let fits = headings.is_empty() || headings.len() == join.names.len();
            let problem = format!(
                "lists {} names, but the table has {} columns",
                join.names.len(),
                headings.len()
            );
            oxteam_base::config::require(
                is_positional,
                "names",
                "is for CSV, TSV and MultiSlot; these files name their columns",
            )?;
            oxteam_base::config::require(fits, "names", problem)?;
            headings.clone_from(&join.names);
        } else if headings.is_empty() {
            let reader = BlockReader {
                rereads: true,
                ..BlockReader::new(Arc::new(Schema::new(&desc)?), Arc::clone(files), storage)
            };
            reader.schema.absent_warned.withhold();
            headings = Sample::take(&reader, &[], cancel)?
                .columns
                .into_iter()
                .map(|it| it.heading)
                .collect();
        }
        let mut seen = HashSet::new();
        let place = |heading: &String| match SlotDesc::skip("unnamed") {
            slot if !heading.is_empty() && seen.insert(heading.clone()) => slot.column(heading),
            slot => slot,
        };
        desc.slots = if is_positional { headings.iter().map(place).collect() } else { Vec::new() };
        if desc.format.is_tabular() && !is_positional {
            let folders = Partitions::of(&files[0].path);
            headings.extend(Vec::from_iter(
                folders.names().filter(|name| !headings.contains(name)).cloned(),
            ));
        }
        Ok(Self { desc, headings })
    }
}
