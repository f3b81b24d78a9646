//! What saved weights hold, read from their files without loading them.

use std::collections::BTreeMap;
use std::fmt;

use oxteam_base::{Error, Result, names};
use oxteam_dataset::{Schema, SlotType};
use oxteam_engine::TableDesc;

use super::format::{keys_name, values_name};
use super::row_codec::EncodedRows;
use super::saved::Metadata;
use super::tensor_file::{IDS, StoredTensor, TensorFile};
use super::weight_set::WeightSet;
use super::{InferenceModel, SavedModel};

impl SavedModel {
    /// A table's row for each id, or `None` where it has none. The first call reads the files
    /// that hold the table, and fails on one that is damaged.
    pub fn rows(&self, table: &str, ids: &[u64]) -> Result<Vec<Option<Vec<f32>>>> {
        let (mut rows, mut found) = (vec![None; ids.len()], false);
        for weight_set in &self.chain {
            weight_set.verify_table(table)?;
            let removed = weight_set.removed(table)?;
            for (id, row) in ids.iter().zip(&mut rows) {
                row.take_if(|_| removed.binary_search(id).is_ok());
            }
            let shards = weight_set.shards.iter().filter(|shard| shard.table == table);
            found |= find_rows(&weight_set.main, table, 0, ids, &mut rows)?;
            for shard in shards {
                found |=
                    find_rows(&weight_set.shard(shard)?, table, shard.first_row, ids, &mut rows)?;
            }
        }
        if !found {
            let entries = self.chain[0].entries();
            let tables = entries.iter().filter(|(_, entry)| entry.shape.len() == 2);
            let (path, nearest) =
                (self.path.display(), names::suggest(table, tables.map(|it| it.0)));
            return Err(Error::config(format!("{path} has no table `{table}`; {nearest}")));
        }
        Ok(rows)
    }

    /// The model's tables, if it has a description.
    pub fn tables(&self) -> impl Iterator<Item = &TableDesc> {
        let model = match &self.metadata {
            Metadata::Model(inference) => Some(&inference.model),
            _ => self.run().and_then(|(desc, _)| desc.model.as_ref()),
        };
        model.into_iter().flat_map(|model| &model.tables)
    }
}

/// Fills in the rows that the file has. Returns whether it has the table.
fn find_rows(
    file: &TensorFile,
    table: &str,
    first_row: u64,
    ids: &[u64],
    rows: &mut [Option<Vec<f32>>],
) -> Result<bool> {
    let keys = file.get(&keys_name(table), IDS)?;
    let values = EncodedRows::find(file, &keys.map_or(table.to_owned(), |_| values_name(table)))?;
    let Some((values, &[count, _])) = values.map(|values| (values, &values.weights.shape[..]))
    else {
        return Ok(false);
    };
    for (id, row) in ids.iter().zip(rows) {
        let place = match keys {
            Some(keys) => search(keys, count, *id)?,
            None => id.checked_sub(first_row).map(|place| place as usize).filter(|it| *it < count),
        };
        if let Some(place) = place {
            values.read_into(place..place + 1, row.get_or_insert_default())?;
        }
    }
    Ok(true)
}

/// Binary search in the file, so that only a few of the ids are read.
fn search(keys: &StoredTensor, count: usize, id: u64) -> Result<Option<usize>> {
    let mut range = 0..count;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        match keys.read::<u64>(middle..middle + 1)?[0].cmp(&id) {
            std::cmp::Ordering::Less => range.start = middle + 1,
            std::cmp::Ordering::Equal => return Ok(Some(middle)),
            std::cmp::Ordering::Greater => range.end = middle,
        }
    }
    Ok(None)
}

/// What the files of one save hold of a parameter, in total.
#[derive(Default)]
struct Entry {
    shape: Vec<usize>,
    dtype: String,
    keyed: bool,
    bytes: usize,
    shards: usize,
}

impl WeightSet {
    fn entries(&self) -> BTreeMap<String, Entry> {
        let mut entries: BTreeMap<String, Entry> = BTreeMap::new();
        let shards: Vec<TensorFile> =
            self.shards.iter().filter_map(|shard| self.shard(shard).ok()).collect();
        for (index, file) in [&self.main].into_iter().chain(&shards).enumerate() {
            for (name, stored) in &file.by_name {
                let weights = name.split('@').next().unwrap_or(name);
                let table = weights.rsplit_once('.').map(|(table, _)| table);
                let has = |name: String| file.by_name.contains_key(&name);
                let table = table.filter(|table| has(keys_name(table)) && has(values_name(table)));
                let entry = entries.entry(table.unwrap_or(weights).to_owned()).or_default();
                entry.bytes += stored.shape.iter().product::<usize>() * stored.dtype.bitsize() / 8;
                if *name == table.map_or(weights.to_owned(), values_name) {
                    let before = entry.shape.first().copied().unwrap_or(0);
                    (entry.shape, entry.dtype, entry.keyed) =
                        (stored.shape.clone(), stored.dtype.to_string(), table.is_some());
                    if let Some(rows) = entry.shape.first_mut() {
                        *rows += before;
                    }
                    entry.shards += usize::from(index > 0);
                }
            }
        }
        entries
    }
}

impl fmt::Display for SavedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match (&self.metadata, self.chain.len()) {
            _ if self.published.is_some() => "published versions of a model",
            (Metadata::Model(_), _) => "an inference model",
            (Metadata::Checkpoint { .. }, 1) => "a checkpoint",
            (Metadata::Checkpoint { .. }, _) => "a delta checkpoint",
            (Metadata::Safetensors, _) => "a safetensors file",
            (Metadata::Paddle, _) => "PaddlePaddle's parameters",
        };
        writeln!(f, "{}: {kind}", self.path.display())?;
        self.published.iter().try_for_each(|published| write!(f, "{published}"))?;
        if let Some(state) = self.state() {
            writeln!(f, "step       {}", state.updates)?;
            if let Some(progress) = &state.progress {
                writeln!(f, "position   {progress}")?;
            }
            let arrays = state.optimizer_state.join(", ");
            writeln!(f, "optimizer  {}", if arrays.is_empty() { "no state" } else { &arrays })?;
        }
        if let Ok(InferenceModel { dataset, model, .. }) = self.inference(&[]) {
            let used = dataset.slots.iter().filter(|slot| slot.kind != SlotType::Skip);
            let inputs: Vec<&str> = used.map(|slot| slot.name.as_str()).collect();
            writeln!(f, "inputs     {}", inputs.join(", "))?;
            let schema = Schema::new(&dataset).ok().filter(|schema| schema.computes());
            if let Some(schema) = schema {
                writeln!(f, "a row has  {}", Vec::from_iter(schema.input_names()).join(", "))?;
                schema
                    .recipes()
                    .iter()
                    .try_for_each(|recipe| writeln!(f, "           {recipe}"))?;
            }
            if let Some(history) = &dataset.history {
                let (item, user, most) = (&history.item, &history.user, history.max_len);
                write!(f, "history    the last {most} of `{item}` for each `{user}`")?;
                let catalogue =
                    Schema::new(&dataset).and_then(|schema| self.catalogue(&schema)).ok().flatten();
                catalogue
                    .iter()
                    .try_for_each(|it| write!(f, ", from a catalogue of {} items", it.len()))?;
                writeln!(f)?;
            }
            writeln!(f, "outputs    {}", model.outputs.join(", "))?;
        }
        let tables: Vec<&str> = self.tables().map(|table| table.name.as_str()).collect();
        for (index, weight_set) in self.chain.iter().enumerate().rev() {
            if index + 1 < self.chain.len() {
                write!(f, "\n\non {}:", weight_set.folder.display())?;
            }
            let entries = weight_set.entries();
            let width = entries.keys().map(|name| name.chars().count()).max().unwrap_or(0).max(6);
            write!(f, "\n{:width$}  type  {:20}  {:>14}", "tensor", "shape", "bytes")?;
            for (name, entry) in &entries {
                let (dtype, shape) = (&entry.dtype, format!("{:?}", entry.shape));
                write!(f, "\n{name:width$}  {dtype:4}  {shape:20}  {:14}", entry.bytes)?;
                match (entry.keyed, index) {
                    (true, 1..) => f.write_str("  changed rows")?,
                    (true, _) => f.write_str("  growing table")?,
                    _ if tables.contains(&name.as_str()) => f.write_str("  fixed table")?,
                    _ => {}
                }
                if entry.shards > 0 {
                    write!(f, ", in {} shards", entry.shards)?;
                }
            }
        }
        Ok(())
    }
}
