//! Reading published deltas into memory, for a model that is scoring meanwhile.

use oxteam_base::{Error, Result};
use oxteam_engine::{ParamKind, RootScope, TableChange};

use super::open::Deltas;
use crate::store::InputProfiles;
use crate::store::format::{keys_name, values_name};
use crate::store::load::check_finite;
use crate::store::row_codec::EncodedRows;
use crate::store::tensor_file::{FLOATS, IDS, TensorFile};
use crate::store::weight_set::WeightSet;

/// All that some deltas change. It has been checked against the model, so applying it finds no fault.
pub(crate) struct Delta {
    /// Each version's changes, oldest first.
    pub tables: Vec<Vec<TableChange>>,
    pub dense: Vec<(String, Vec<f32>)>,
    pub inputs: InputProfiles,
}

impl Deltas {
    pub fn read(&self, root: &RootScope) -> Result<Delta> {
        let newest = self.0.last().expect("an update has a delta");
        let mut tables = Vec::from_iter(self.0.iter().map(|_| Vec::new()));
        let mut dense = Vec::new();
        for name in root.names() {
            let (limit, dim) = match root.kind(name)? {
                ParamKind::FixedTable { rows, dim } => (Some(rows), dim),
                ParamKind::GrowingTable { dim } => (None, dim),
                ParamKind::Dense(shape) => {
                    let stored = newest.main.get(name, FLOATS)?.filter(|it| it.shape == shape);
                    let values = stored.ok_or_else(|| misfit(name, newest))?.read_all()?;
                    check_finite(name, &newest.main.path, &values)?;
                    dense.push((name.to_owned(), values));
                    continue;
                }
            };
            for (changes, delta) in tables.iter_mut().zip(&self.0) {
                let change = table_change(delta, name, dim)?;
                if !change.ids.is_sorted()
                    || change.ids.last().zip(limit).is_some_and(|(id, rows)| *id >= rows)
                {
                    return Err(misfit(name, delta));
                }
                changes.push(change);
            }
        }
        Ok(Delta { tables, dense, inputs: newest.inputs()? })
    }
}

fn table_change(delta: &WeightSet, name: &str, dim: usize) -> Result<TableChange> {
    let mut change = TableChange {
        table: name.to_owned(),
        removed: delta.removed(name)?,
        ..TableChange::default()
    };
    let mut add = |file: &TensorFile| {
        let found =
            file.get(&keys_name(name), IDS)?.zip(EncodedRows::find(file, &values_name(name))?);
        let fits = found.filter(|(keys, rows)| {
            keys.shape.len() == 1 && rows.weights.shape == [keys.shape[0], dim]
        });
        let ((keys, rows), mut floats) = (fits.ok_or_else(|| misfit(name, delta))?, Vec::new());
        rows.read_into(0..keys.shape[0], &mut floats)?;
        check_finite(name, &file.path, &floats)?;
        change.ids.extend(keys.read_all::<u64>()?);
        if change.rows.is_empty() {
            change.rows = floats;
        } else {
            change.rows.extend(floats);
        }
        Ok::<_, Error>(())
    };
    let shards = Vec::from_iter(delta.shards.iter().filter(|shard| shard.table == name));
    if shards.is_empty() {
        add(&delta.main)?;
    }
    shards.into_iter().try_for_each(|shard| add(&delta.shard(shard)?))?;
    Ok(change)
}

fn misfit(name: &str, delta: &WeightSet) -> Error {
    Error::data(format!("{} does not have `{name}` as its base has it", delta.folder.display()))
}
