//! Writing parameters into safetensors files. The bytes are the same on any number of ranks.

use std::ops::{Range, RangeInclusive};
use std::path::Path;

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_collective::Bytes;
use oxteam_engine::{ParamKind, SortedIds, StateArray};
use parking_lot::Mutex;
use safetensors::Dtype;

use super::exchange::GlobalTables;
use super::format::{ShardFile, WEIGHTS, array_names, keys_name, to_json, values_name};
use super::tensor_file::{FileRecord, TensorWriter};
use super::{CHUNK_FLOATS, all_finite};
use crate::config::RowType;

/// Which parameters a save writes, and how much of each.
pub(super) struct Contents<'a> {
    pub names: Vec<&'a str>,
    /// Also write the optimizer's state, the tables' counts, and the ids that wait to be admitted.
    pub with_state: bool,
    /// Write only the table rows that have changed since the last checkpoint.
    pub only_changed: bool,
    pub rows: RowType,
}

/// The files of a save and what goes into each. All ranks work out the same plan.
#[derive(Default)]
struct FilePlan<'a> {
    /// The names and shapes of the dense parameters, which all go into the main file.
    dense: Vec<(&'a str, Vec<usize>)>,
    /// The tables that are small enough for the main file.
    small_tables: Vec<TablePart<'a>>,
    shards: Vec<(ShardFile, TablePart<'a>)>,
}

/// Consecutive rows of a table, among its saved ones sorted by id.
struct TablePart<'a> {
    table: &'a str,
    rows: Range<usize>,
    /// The range of their ids, or `None` if the ids are the row numbers.
    keys: Option<RangeInclusive<u64>>,
}

/// One rank's share of writing the weights.
pub(super) struct WeightWriter<'a> {
    pub tables: GlobalTables<'a>,
    pub contents: Contents<'a>,
    /// A larger table goes into shard files of this size.
    pub shard_bytes: usize,
    /// All ranks write into one folder, and not each into its own for an upload.
    pub shares_folder: bool,
}

impl<'a> WeightWriter<'a> {
    /// Rank 0 writes the main file, and all ranks take turns at the shards. Returns the shards, and
    /// the records of all ranks' files.
    pub fn write(mut self, folder: &Path) -> Result<(Vec<ShardFile>, Vec<FileRecord>)> {
        let (plan, written) = (self.plan()?, Mutex::new(Vec::new()));
        let write = |index: usize| {
            let record = if index == 0 {
                self.write_file(&folder.join(WEIGHTS), &plan.dense, &plan.small_tables)?
            } else {
                let (shard, part) = &plan.shards[index - 1];
                self.write_file(&folder.join(&shard.file), &[], std::slice::from_ref(part))?
            };
            written.lock().push(record);
            Ok(())
        };
        if let Err(error) = self.tables.for_each_file(1 + plan.shards.len(), &write) {
            let rank = self.tables.group.rank();
            let cannot_see_folder = rank > 0 && error.kind() == ErrorKind::Io && !folder.exists();
            return Err(if cannot_see_folder { not_shared(rank) } else { error });
        }
        let records = self.gather_records(folder, written.into_inner())?;
        Ok((plan.shards.into_iter().map(|(shard, _)| shard).collect(), records))
    }

    /// Also lists this rank's ids of each table, for the other ranks to ask for.
    fn plan(&mut self) -> Result<FilePlan<'a>> {
        let (root, mut plan) = (self.tables.root, FilePlan::default());
        let Contents { with_state, only_changed, .. } = self.contents;
        for name in root.names() {
            let keys = self.tables.keys.push_mut(SortedIds::default());
            let parts = match root.kind(name)? {
                _ if !self.contents.names.contains(&name) => continue,
                ParamKind::Dense(shape) => {
                    plan.dense.push((name, shape));
                    continue;
                }
                ParamKind::FixedTable { rows, .. } if !only_changed => {
                    self.split(name, rows as usize, false)?
                }
                _ => {
                    *keys = root.ids_to_save(name, with_state, only_changed)?;
                    let own = vec![keys.count() as u64];
                    self.split(name, self.tables.sum(own)?[0] as usize, true)?
                }
            };
            if parts.len() == 1 {
                plan.small_tables.extend(parts);
                continue;
            }
            for part in parts {
                let file = format!("shard-{:05}.safetensors", plan.shards.len());
                let (first_row, rows) = (part.rows.start as u64, part.rows.len() as u64);
                plan.shards
                    .push((ShardFile { table: name.to_owned(), file, first_row, rows }, part));
            }
        }
        Ok(plan)
    }

    /// Cuts a table into parts that each fit a shard. An empty table has one part too.
    fn split(&self, table: &'a str, rows: usize, keyed: bool) -> Result<Vec<TablePart<'a>>> {
        let state: usize = self.state(table).iter().map(|array| array.width).sum();
        let row_bytes = 4 * (self.tables.dim(table)? + state) + if keyed { 8 } else { 0 };
        let shard_rows = (self.shard_bytes / row_bytes).max(1);
        let starts: Vec<usize> = (0..rows.max(1)).step_by(shard_rows).collect();
        let borders = if keyed { self.tables.keys_at(table, &starts[1..])? } else { Vec::new() };
        let keys = |index: usize| {
            let first = if index == 0 { 0 } else { borders[index - 1] };
            first..=borders.get(index).map_or(u64::MAX, |next| next - 1)
        };
        let part = |(index, start): (usize, &usize)| TablePart {
            table,
            rows: *start..rows.min(start + shard_rows),
            keys: keyed.then(|| keys(index)),
        };
        Ok(starts.iter().enumerate().map(part).collect())
    }

    fn write_file(
        &self,
        path: &Path,
        dense: &[(&str, Vec<usize>)],
        parts: &[TablePart<'_>],
    ) -> Result<FileRecord> {
        let mut tensors = Vec::new();
        for part in parts {
            let rows = part.rows.len();
            if part.keys.is_some() {
                tensors.push((keys_name(part.table), Dtype::U64, vec![rows]));
            }
            let arrays = self.names_of(part).into_iter().zip(self.tables.widths(part.table)?);
            let stored = self.row_type(part.table)?;
            tensors.extend(arrays.flat_map(|(name, width)| stored.tensors(&name, [rows, width])));
        }
        for (param, shape) in dense {
            let names = array_names(param, &self.state(param));
            tensors.extend(names.into_iter().map(|name| (name, Dtype::F32, shape.clone())));
        }
        let mut file = TensorWriter::create(path, tensors)?;
        for part in parts {
            self.write_part(&mut file, part)?;
        }
        for (param, _) in dense {
            for (array, name) in array_names(param, &self.state(param)).iter().enumerate() {
                let values = self.tables.array(param, array)?;
                if array == 0 {
                    check_finite(param, &values)?;
                }
                file.append(name, &values)?;
            }
        }
        file.finish()
    }

    fn write_part(&self, file: &mut TensorWriter, part: &TablePart<'_>) -> Result<()> {
        let (table, names) = (part.table, self.names_of(part));
        let (mut arrays, mut rows) = (vec![Vec::new(); names.len()], part.rows.clone());
        let (dim, stored) = (self.tables.dim(table)?, self.row_type(table)?);
        let (mut keys, chunk) = (part.keys.clone(), CHUNK_FLOATS.div_ceil(dim));
        while !rows.is_empty() {
            let ids = match &mut keys {
                Some(range) => {
                    let ids = self.tables.first_keys(table, range, chunk)?;
                    // The file then finds that rows are missing.
                    let Some(last) = ids.last() else { break };
                    *range = last.saturating_add(1)..=*range.end();
                    file.append(&keys_name(table), &ids)?;
                    ids
                }
                None => rows.clone().take(chunk).map(|row| row as u64).collect(),
            };
            rows.start += ids.len();
            self.tables.read(table, &ids, &mut arrays)?;
            check_finite(table, &arrays[0])?;
            names
                .iter()
                .zip(&arrays)
                .try_for_each(|(name, values)| stored.append(file, name, values, dim))?;
        }
        Ok(())
    }

    /// The records of all ranks' files, sorted by name.
    fn gather_records(&self, folder: &Path, own: Vec<FileRecord>) -> Result<Vec<FileRecord>> {
        let (group, mut files) = (self.tables.group, Vec::new());
        let own = Bytes::from(to_json(&own)?);
        let lists = group.exchange("the listing of saved files", |_| own.clone())?;
        for (rank, list) in lists.iter().enumerate() {
            let list: Vec<FileRecord> = serde_json::from_slice(list).map_err(Error::other)?;
            if self.shares_folder
                && group.rank() == 0
                && list.iter().any(|file| !folder.join(&file.name).exists())
            {
                return Err(not_shared(rank));
            }
            files.extend(list);
        }
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    /// Counts can be far larger than any weight, and stay as they are.
    fn row_type(&self, table: &str) -> Result<RowType> {
        let rows =
            if self.tables.root.is_counts(table) { RowType::F32 } else { self.contents.rows };
        Ok(rows.for_dim(self.tables.dim(table)?))
    }

    /// The state arrays that are saved with a parameter.
    fn state(&self, name: &str) -> Vec<StateArray> {
        if self.contents.with_state { self.tables.root.state(name) } else { Vec::new() }
    }

    fn names_of(&self, part: &TablePart<'_>) -> Vec<String> {
        let weights = if part.keys.is_some() { &values_name(part.table) } else { part.table };
        array_names(weights, &self.state(part.table))
    }
}

fn not_shared(rank: usize) -> Error {
    Error::config(format!(
        "ranks 0 and {rank} do not see the same folder; large tables need one on a file system that all share"
    ))
}

/// Training checks the loss before each update, so only the last update can have gone unnoticed.
fn check_finite(name: &str, weights: &[f32]) -> Result<()> {
    let problem = || format!("`{name}` is not finite; lower optimizer.learning_rate");
    if all_finite(weights) { Ok(()) } else { Err(Error::new(ErrorKind::Numeric, problem())) }
}
