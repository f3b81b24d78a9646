//! Giving a root scope the weights, and any optimizer state, that were saved.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use oxteam_base::{Error, Pool, Result};
use oxteam_collective::Group;
use oxteam_engine::{OptimizerDesc, ParamKind, RootScope, StateArray, WarmStart};
use parking_lot::Mutex;

use super::exchange::GlobalTables;
use super::format::{
    ShardFile, array_names, is_optimizer_state, keys_name, optimizer_state, values_name,
};
use super::row_codec::EncodedRows;
use super::saved::Metadata;
use super::tensor_file::{FLOATS, IDS, StoredTensor, TensorFile};
use super::weight_set::WeightSet;
use super::{DeltaBase, LoadReport, SavedModel, all_finite, paddle, row_chunks};

/// Loads `saved`, which must have been verified, into `root`. Ranks read the shards in turn, and
/// pass each row on to its owner.
pub(crate) fn load_weights(
    saved: &SavedModel,
    root: &RootScope,
    group: &Group,
    pool: &Pool,
) -> Result<LoadReport> {
    load_weights_with(saved, root, group, pool, None, WarmStart::default())
}

/// The same for a model whose inputs may differ from those of `saved`. `optimizer` is needed only to
/// make sense of PaddlePaddle's state.
pub(crate) fn load_weights_with(
    saved: &SavedModel,
    root: &RootScope,
    group: &Group,
    pool: &Pool,
    optimizer: Option<&OptimizerDesc>,
    warm_start: WarmStart,
) -> Result<LoadReport> {
    let full = &saved.chain[0];
    let renamed;
    let (main, saved_state, updates) = match &saved.metadata {
        Metadata::Checkpoint { state, .. } => {
            (&full.main, &state.optimizer_state[..], Some(state.updates))
        }
        Metadata::Paddle => {
            renamed = paddle::Renamed::new(&full.main, root, optimizer)?;
            (&renamed.tensors, &renamed.state[..], renamed.updates)
        }
        _ => (&full.main, &[][..], None),
    };
    let catches_up = |state: &[String]| state.iter().any(|array| array == "last_update");
    if catches_up(saved_state) && !catches_up(&optimizer_state(root)) {
        return Err(Error::config(format!(
            "the tables in {} have yet to catch up with their decay, which only training with optimizer.catch_up does; use the model that its run saves",
            saved.path.display()
        )));
    }
    let loader = Loader {
        tables: GlobalTables::new(root, group, pool),
        warm_start,
        lacks_state: AtomicBool::new(false),
        uncounted: Mutex::default(),
    };
    let mut report = loader.load_chain(&saved.chain, main)?;
    report.ignored = unused_parameters(main, &full.shards, root);
    if report.loaded.is_empty() && !report.missing.is_empty() {
        let (has, wanted) = (report.ignored.join(", "), report.missing.join(", "));
        return Err(Error::config(format!(
            "{} has none of the model's parameters ({wanted}); it has {has}",
            saved.path.display()
        )));
    }
    report.inputs = saved.inputs()?;
    (report.uncounted, report.warm_start) = (loader.uncounted.into_inner(), loader.warm_start);

    let own_state = optimizer_state(root);
    report.other_optimizer = saved_state.iter().any(|array| !own_state.contains(array));
    let state_fits = !report.other_optimizer && !loader.lacks_state.into_inner();
    if state_fits && let Some(updates) = updates {
        root.set_updates(updates);
        report.step = Some(updates);
    }
    if let Some(state) = saved.state() {
        report.passes = state.passes;
        let is_exact = state_fits
            && report.missing.is_empty()
            && report.ignored.is_empty()
            && report.dropped.is_empty()
            && report.warm_start.carried.is_empty();
        // Its run may have removed the checkpoint by now, and then nothing can be a delta on it.
        if is_exact && let Ok(folder) = oxteam_base::stream::real_path(&saved.path) {
            report.base = Some(DeltaBase {
                folder,
                id: state.id,
                side_files: Vec::new(),
                depth: saved.chain.len() - 1,
            });
        }
        root.forget_changes();
    }
    Ok(report)
}

/// The sorted names of the parameters that the files have and the model does not.
fn unused_parameters(main: &TensorFile, shards: &[ShardFile], root: &RootScope) -> Vec<String> {
    let mut names: BTreeSet<&str> = shards.iter().map(|shard| shard.table.as_str()).collect();
    for name in main.by_name.keys().filter(|name| !name.contains('@') && !name.ends_with(".keys")) {
        names.insert(match name.strip_suffix(".values") {
            Some(table) if main.by_name.contains_key(&keys_name(table)) => table,
            _ => name,
        });
    }
    names.retain(|name| root.names().all(|own| own != *name));
    names.into_iter().map(str::to_owned).collect()
}

struct Loader<'a> {
    tables: GlobalTables<'a>,
    warm_start: WarmStart,
    /// Some parameter was saved without the state that its optimizer needs.
    lacks_state: AtomicBool,
    /// The tables that count their ids, but were saved without counts.
    uncounted: Mutex<BTreeSet<String>>,
}

/// The tensors of one file that hold rows of a table.
struct StoredRows<'a> {
    keys: Option<&'a StoredTensor>,
    weights: EncodedRows<'a>,
    state: Vec<Option<&'a StoredTensor>>,
    /// The saved counts, if the model's table has none. Only the ids that they show as admitted
    /// load.
    admission_counts: Option<&'a StoredTensor>,
    count: usize,
}

/// Takes ids, and their rows of the weights and of each state array.
type PutRows<'a> = dyn Fn(&[u64], &[Vec<f32>]) -> Result<()> + 'a;

impl Loader<'_> {
    /// Loads a full save, whose main file is `main`, and then each delta on it.
    fn load_chain(&self, chain: &[WeightSet], main: &TensorFile) -> Result<LoadReport> {
        let (root, mut report) = (self.tables.root, LoadReport::default());
        let evicted =
            || root.names().map(|name| root.table_size(name).map_or(0, |size| size.evicted));
        let evicted_before: Vec<u64> = evicted().collect();
        for name in root.names() {
            if self.load(name, chain, main, false)? {
                report.loaded.push(name.to_owned());
            } else {
                report.missing.push(name.to_owned());
            }
        }
        for (place, delta) in chain.iter().enumerate().skip(1) {
            for name in &report.loaded {
                self.load(name, &chain[place..], &delta.main, true)?;
            }
        }
        let own = evicted().zip(evicted_before).map(|(now, before)| now - before);
        let dropped = root.names().map(str::to_owned).zip(self.tables.sum(own.collect())?);
        report.dropped = dropped.filter(|(_, count)| *count > 0).collect();
        Ok(report)
    }

    /// Loads one parameter from the first of `saves`, without the rows that the others remove. Returns
    /// whether that save has it.
    fn load(
        &self,
        name: &str,
        saves: &[WeightSet],
        main: &TensorFile,
        is_delta: bool,
    ) -> Result<bool> {
        let weights = &saves[0];
        let (limit, dim) = match self.tables.root.kind(name)? {
            ParamKind::Dense(shape) => return self.load_dense(name, &shape, main),
            ParamKind::FixedTable { rows, dim } => (Some(rows), dim),
            ParamKind::GrowingTable { dim } => (None, dim),
        };
        let keyed = limit.is_none() || is_delta;
        let wanted =
            format!("[{}, {dim}]", limit.map_or("any".to_owned(), |rows| rows.to_string()));
        let in_main = self.find_rows(main, name, keyed, dim, &wanted)?;
        let shards: Vec<_> = weights.shards.iter().filter(|shard| shard.table == name).collect();
        if in_main.is_none() && shards.is_empty() {
            return Ok(false);
        }
        let mut count = in_main.as_ref().map_or(0, |rows| rows.count as u64);
        for ShardFile { file, first_row, rows, .. } in &shards {
            if *first_row != count {
                let folder = weights.folder.display();
                return Err(Error::data(format!("{folder} lacks rows of `{name}` before {file}")));
            }
            count = count.saturating_add(*rows);
        }
        if !keyed && limit != Some(count) {
            return Err(mismatch(name, &weights.folder, &[count as usize, dim], &wanted));
        }
        if !is_delta {
            self.tables.root.expect_rows(name, count.min(1 << 40) as usize)?;
        }
        let mut removed =
            saves[1..].iter().map(|it| it.removed(name)).collect::<Result<Vec<_>>>()?.concat();
        removed.sort();
        if let Some(rows) = in_main {
            rows.for_each_chunk(name, (0, limit), &removed, &|ids, arrays| {
                self.tables.write_own(name, ids, arrays)
            })?;
        }
        self.tables.for_each_file(shards.len(), &|index| {
            let (shard, file) = (shards[index], weights.shard(shards[index])?);
            let rows = self.find_rows(&file, name, keyed, dim, &wanted)?;
            let Some(rows) = rows.filter(|rows| rows.count as u64 == shard.rows) else {
                let path = file.path.display();
                return Err(Error::data(format!("{path} does not hold the next rows of `{name}`")));
            };
            rows.for_each_chunk(name, (shard.first_row, limit), &removed, &|ids, arrays| {
                self.tables.write(name, ids, arrays)
            })
        })?;
        Ok(true)
    }

    fn load_dense(&self, name: &str, shape: &[usize], file: &TensorFile) -> Result<bool> {
        let Some(weights) = file.get(name, FLOATS)? else { return Ok(false) };
        let carried = self.warm_start.carried.get(name);
        let shape = carried.map_or(shape, |it| &it.saved_shape);
        if weights.shape != shape {
            return Err(mismatch(name, &weights.path, &weights.shape, &format!("{shape:?}")));
        }
        let state = self.find_state(file, name, name, |_| shape.to_vec())?;
        for (array, stored) in [Some(weights)].into_iter().chain(state).enumerate() {
            let Some(values) = stored.map(StoredTensor::read_all).transpose()? else { continue };
            if array == 0 {
                check_finite(name, &weights.path, &values)?;
            }
            match carried {
                Some(how) => self.tables.root.carry_array(name, array, &values, how)?,
                None => self.tables.root.set_array(name, array, &values)?,
            }
        }
        Ok(true)
    }

    /// Finds the tensor of each of a parameter's state arrays. One of the wrong shape counts as
    /// missing.
    fn find_state<'t>(
        &self,
        file: &'t TensorFile,
        parameter: &str,
        weights: &str,
        shape: impl Fn(usize) -> Vec<usize>,
    ) -> Result<Vec<Option<&'t StoredTensor>>> {
        let state = self.tables.root.state(parameter);
        let find = |(name, array): (&String, &StateArray)| {
            let found = file.get(name, FLOATS)?.filter(|stored| stored.shape == shape(array.width));
            if found.is_none() && is_optimizer_state(array) {
                self.lacks_state.store(true, Ordering::Relaxed);
            } else if found.is_none() {
                self.uncounted.lock().insert(parameter.to_owned());
            }
            Ok(found)
        };
        array_names(weights, &state)[1..].iter().zip(&state).map(find).collect()
    }

    fn find_rows<'t>(
        &self,
        file: &'t TensorFile,
        table: &str,
        keyed: bool,
        dim: usize,
        wanted: &str,
    ) -> Result<Option<StoredRows<'t>>> {
        let (keys, values) = (keys_name(table), values_name(table));
        let (weights, other_kind) =
            if keyed { (values.as_str(), table) } else { (table, values.as_str()) };
        let stored = EncodedRows::find(file, weights)?;
        let (stored, count) = match stored.map(|stored| (stored, &stored.weights.shape[..])) {
            None if file.by_name.contains_key(other_kind) => {
                return Err(Error::config(format!(
                    "`{table}` is of another kind in {}: a table with `rows` and one without do not load from each other",
                    file.path.display()
                )));
            }
            None => return Ok(None),
            Some((stored, &[count, found])) if found == dim => (stored, count),
            Some((_, shape)) => return Err(mismatch(weights, &file.path, shape, wanted)),
        };
        let found = file.get(&keys, IDS)?.filter(|keys| keyed && keys.shape == [count]);
        if keyed && found.is_none() {
            return Err(Error::data(format!(
                "{} needs a tensor `{keys}` with an id for each row of `{values}`",
                file.path.display()
            )));
        }
        let state = self.find_state(file, table, weights, |width| vec![count, width])?;
        let counts =
            file.get(&format!("{weights}@counts"), FLOATS)?.filter(|it| it.shape == [count, 4]);
        let table_counts = !self.tables.root.state(table).iter().all(is_optimizer_state);
        let admission_counts = if table_counts { None } else { counts };
        Ok(Some(StoredRows { keys: found, weights: stored, state, admission_counts, count }))
    }
}

impl StoredRows<'_> {
    /// Reads the rows in chunks, and gives each to `put`. The ids of a fixed table must be below
    /// `limit`. The sorted ids in `removed` are left out.
    fn for_each_chunk(
        &self,
        table: &str,
        (first_row, limit): (u64, Option<u64>),
        removed: &[u64],
        put: &PutRows<'_>,
    ) -> Result<()> {
        let StoredTensor { path, shape, .. } = self.weights.weights;
        let (mut ids, mut arrays) = (Vec::new(), vec![Vec::new(); 1 + self.state.len()]);
        for chunk in row_chunks(self.count, shape[1]) {
            match self.keys {
                Some(keys) => keys.read_into(chunk.clone(), &mut ids)?,
                None => ids = chunk.clone().map(|row| first_row + row as u64).collect(),
            }
            if let Some(id) = limit.and_then(|limit| ids.iter().find(|id| **id >= limit)) {
                let path = path.display();
                return Err(Error::config(format!(
                    "`{table}` has no row {id}, which {path} holds"
                )));
            }
            self.weights.read_into(chunk.clone(), &mut arrays[0])?;
            for (stored, values) in self.state.iter().zip(&mut arrays[1..]) {
                let Some(stored) = stored else { continue };
                let width = stored.shape[1];
                stored.read_into(chunk.start * width..chunk.end * width, values)?;
            }
            check_finite(table, path, &arrays[0])?;
            if self.admission_counts.is_some() || !removed.is_empty() {
                let mut kept =
                    Vec::from_iter(ids.iter().map(|id| removed.binary_search(id).is_err()));
                if let Some(counts) = self.admission_counts {
                    // The last of an id's four counts says whether it was admitted.
                    let counts: Vec<f32> = counts.read(4 * chunk.start..4 * chunk.end)?;
                    kept.iter_mut()
                        .zip(counts.chunks(4))
                        .for_each(|(kept, it)| *kept &= it[3] == 1.0);
                }
                keep_rows(&mut ids, &kept);
                arrays.iter_mut().for_each(|array| keep_rows(array, &kept));
            }
            put(&ids, &arrays)?;
        }
        Ok(())
    }
}

fn keep_rows<T: Copy>(values: &mut Vec<T>, kept: &[bool]) {
    let rows = values.chunks((values.len() / kept.len()).max(1)).zip(kept);
    *values = rows.filter(|(_, kept)| **kept).flat_map(|(row, _)| row).copied().collect();
}

pub(super) fn check_finite(name: &str, file: &Path, weights: &[f32]) -> Result<()> {
    let error = || Error::data(format!("`{name}` is not finite in {}", file.display()));
    if all_finite(weights) { Ok(()) } else { Err(error()) }
}

fn mismatch(name: &str, file: &Path, found: &[usize], wanted: &str) -> Error {
    Error::config(format!(
        "`{name}` has shape {found:?} in {}, but {wanted} in the model; undo the change, or rename that layer or table in the config, which then starts afresh while the others load",
        file.display()
    ))
}
