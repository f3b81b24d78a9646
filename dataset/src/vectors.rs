//! Reading pretrained vectors: on each row, an id or a text and then its numbers.

use std::path::PathBuf;
use std::sync::Arc;

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Cancel, Error, Origin, Result, names};
use parking_lot::Mutex;

use crate::dataset::{Dataset, Settings};
use crate::detect::{Known, Sniffed, TableLayout, sniff};
use crate::error::quote;
use crate::files::{self, DataFile};
use crate::joins::find_key_column;
use crate::schema::{DatasetDesc, Field, JoinDesc, Kind, Schema, texts_of};
use crate::source::stream::TextReader;
use crate::text::{is_integer, parse_float};

/// Files of vectors for the values of one slot.
pub struct VectorFiles {
    source: Dataset,
    field: Field,
    /// The batch's column of keys, and then those of the numbers.
    columns: Vec<usize>,
    /// Whether the keys may be a data frame's index, which is not among the first columns.
    may_lack_keys: bool,
}

impl VectorFiles {
    /// Detects how the files are written. Errors have the key `files` or `slot`.
    pub fn open(
        schema: &Schema,
        slot: &str,
        files: &[PathBuf],
        storage: &StorageDesc,
        cancel: &Cancel,
    ) -> Result<Self> {
        let has_ids = |field: &&Field| matches!(field.kind, Kind::Id | Kind::Category { .. });
        let field = schema
            .batch_fields()
            .filter(has_ids)
            .find(|field| field.name == slot)
            .ok_or_else(|| {
                let nearest =
                    names::suggest(slot, schema.batch_fields().filter(has_ids).map(|it| &it.name));
                Error::config(format!("`{slot}` is no slot of ids or texts; {nearest}")).at("slot")
            })?;
        let files: Arc<[DataFile]> = files::resolve(files, storage, cancel)?.into();
        let (desc, mut headings) = layout(&files, &field.heading, storage, cancel)
            .map_err(|error| error.without_key().at("files"))?;
        let key = find_key_column(&headings, &field.heading)
            .and_then(|key| headings.iter().position(|it| it == key));
        headings[..=key.unwrap_or(0)].rotate_right(1);
        let (texts, columns) =
            Schema::of_texts(&desc, &Vec::from_iter(headings.iter().map(String::as_str)))?;
        let settings = Settings { storage: storage.clone(), ..Settings::default() };
        Ok(Self {
            source: Dataset::of_files(texts, files, settings),
            field: field.clone(),
            columns,
            may_lack_keys: key.is_none() && desc.format.is_columnar(),
        })
    }

    /// Gives `take` some ids at a time with their vectors, which all have one length. It calls that in
    /// the files' order, and returns the number of vectors.
    pub fn read(
        mut self,
        cancel: &Cancel,
        take: impl FnMut(&[u64], &[f32]) -> Result<()> + Send,
    ) -> Result<usize> {
        self.source.set_readers(1);
        let state = Mutex::new((take, None, std::collections::HashMap::<u64, Origin>::new()));
        self.source.for_each_batch(cancel, |batch, locate| {
            let ((take, dim, seen), mut ids, mut floats) = (&mut *state.lock(), Vec::new(), Vec::new());
            for (row, origin) in batch.origins.iter().enumerate() {
                let refuse = |problem: String| Err(Error::data(format!("{}: {problem}", locate(*origin))));
                let key = texts_of(&batch.columns[self.columns[0]], row).next().unwrap_or_default();
                if self.may_lack_keys && parse_float(key).is_some_and(|x| x.fract() != 0.0) {
                    return refuse(format!("the first column has {}, which is no key; name the column of keys `{}`", quote(key), self.field.heading));
                }
                match self.field.read(key) {
                    Ok(Some(value)) => ids.extend(value.id()),
                    Ok(None) => return refuse("the row has no key".to_owned()),
                    Err(error) => return refuse(error.to_string()),
                }
                if let Some(first) = ids.last().and_then(|id| seen.insert(*id, *origin)) {
                    return refuse(format!("the key {} is a duplicate of that at {}", quote(key), locate(first)));
                }
                let (before, cells) = (floats.len(), self.columns[1..].iter().flat_map(|it| texts_of(&batch.columns[*it], row)));
                for text in cells.flat_map(|cell| cell.split(|byte| b" ,;|[]".contains(byte))).filter(|it| !it.is_empty()) {
                    match parse_float(text).filter(|x| x.is_finite()) {
                        Some(x) => floats.push(x),
                        None => return refuse(format!("expected a finite number, found {}; the file must hold only keys and their vectors", quote(text))),
                    }
                }
                let (length, usual) = (floats.len() - before, *dim.get_or_insert(floats.len() - before));
                if length != usual || length == 0 {
                    return refuse(format!("the vector has {length} numbers, and the first has {usual}"));
                }
            }
            take(&ids, &floats)
        })?;
        Ok(state.into_inner().2.len())
    }
}

fn layout(
    files: &Arc<[DataFile]>,
    key: &str,
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<(DatasetDesc, Vec<String>)> {
    let usual = DatasetDesc::default();
    let Sniffed { desc, mut headings } =
        sniff(files, &usual, Known { name: Some(key), ..Known::default() }, storage, cancel)?;
    let mut join = JoinDesc::new([""; 0], key);
    if desc.format.separator().is_none() {
        let layout = TableLayout::of(files, &join, key, storage, cancel)?;
        return Ok((layout.desc, layout.headings));
    }
    // Columns are taken by their places, since a data frame's index has no name.
    join.names = (0..headings.len()).map(|place| format!("column {}", place + 1)).collect();
    let mut desc = DatasetDesc {
        slots: join.names.iter().map(crate::schema::SlotDesc::skip).collect(),
        ..desc
    };
    if std::mem::take(&mut desc.header) {
        desc.skip_lines += 1;
        if let Some(place) =
            find_key_column(&headings, key).and_then(|key| headings.iter().position(|it| it == key))
        {
            join.names[..=place].rotate_right(1);
        }
    } else if desc.separator == Some(' ') {
        // word2vec starts with the numbers of rows and of columns, and its words may be quotes.
        let mut text = TextReader::new(files[0].open(&usual, storage, (true, 1), cancel)?)?;
        let first =
            text.head(1)?.split(|byte| *byte == b'\n').next().unwrap_or_default().trim_ascii();
        let counts: Vec<&[u8]> = first.split(|byte| *byte == b' ').collect();
        desc.skip_lines = usize::from(
            headings.len() > 2 && counts.len() == 2 && counts.iter().all(|it| is_integer(it)),
        );
        desc.quotes = false;
    }
    headings = join.names;
    Ok((desc, headings))
}
