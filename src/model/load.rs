//! Reading weights from a model folder or a safetensors file.

use std::collections::BTreeSet;
use std::path::Path;

use oxteam_base::IoContext;
use oxteam_base::config::from_table;
use oxteam_engine::ParamKind;
use safetensors::Dtype;

use super::tensor_file::TensorFile;
use super::{DESCRIPTION, FORMAT_VERSION, Layout, PIECE, WEIGHTS, keys_name, values_name};
use crate::{Error, LayerDesc, Result, RootScope, SlotDesc, SlotType, TrainerDesc};

/// Sets the parameters that `path` has, and returns the names of those that it lacks.
pub(crate) fn load(path: &Path, desc: &TrainerDesc, root: &RootScope) -> Result<Vec<String>> {
    let (main, shards) = match path.is_dir() {
        true => (path.join(WEIGHTS), read_layout(path, desc)?.shards),
        false => (path.to_owned(), Vec::new()),
    };
    let main = TensorFile::open(&main)?;
    let mut unused: BTreeSet<String> =
        main.names().into_iter().chain(shards.iter().map(|shard| shard.table.clone())).collect();
    let mut missing = Vec::new();
    for name in root.names() {
        let kind = root.kind(name)?;
        let mut loaded = load_part(&main, root, name, &kind, 0)?;
        for shard in shards.iter().filter(|shard| shard.table == name) {
            let file = TensorFile::open(&path.join(&shard.file))?;
            let in_sequence = shard.first_row == loaded.unwrap_or(0);
            let rows =
                load_part(&file, root, name, &kind, shard.first_row)?.filter(|_| in_sequence);
            let rows = rows.ok_or_else(|| {
                Error::data(format!(
                    "{} does not hold the next rows of `{name}`",
                    file.path.display()
                ))
            })?;
            loaded = Some(shard.first_row + rows);
        }
        match (loaded, kind) {
            (None, _) => missing.push(name.to_owned()),
            (Some(found), ParamKind::FixedTable { rows, dim }) if found != rows => {
                return Err(mismatch(
                    name,
                    path,
                    &[found as usize, dim],
                    &format!("[{rows}, {dim}]"),
                ));
            }
            _ => unused.retain(|tensor| {
                ![name.to_owned(), keys_name(name), values_name(name)].contains(tensor)
            }),
        }
    }

    let unused: Vec<String> = unused.into_iter().collect();
    if missing.len() == root.names().count() {
        let (has, wanted) = (unused.join(", "), missing.join(", "));
        return Err(Error::config(format!(
            "{} has none of the model's parameters ({wanted}); it has {has}",
            path.display()
        )));
    }
    if !unused.is_empty() {
        tracing::warn!(
            "{} also has {}, which the model does not use",
            path.display(),
            unused.join(", ")
        );
    }
    Ok(missing)
}

fn read_layout(folder: &Path, desc: &TrainerDesc) -> Result<Layout> {
    let path = folder.join(DESCRIPTION);
    if !path.exists() {
        let inner = folder.join("model");
        let advice = if inner.is_dir() {
            format!("; did you mean {}?", inner.display())
        } else {
            String::new()
        };
        return Err(Error::config(format!(
            "{} is not a saved model, as it has no {DESCRIPTION}{advice}",
            folder.display()
        )));
    }
    let read = || {
        let table: toml::Table = std::fs::read_to_string(&path)?
            .parse()
            .map_err(|error| Error::data(format!("{error}")))?;
        match table.get("format_version").and_then(toml::Value::as_integer) {
            Some(version) if version > FORMAT_VERSION.into() => Err(Error::data(format!(
                "it has format version {version}, and this oxteam reads up to {FORMAT_VERSION}; upgrade oxteam"
            ))),
            _ => {
                warn_of_changes(&table, desc, folder);
                from_table(table).map_err(|error| Error::data(error.to_string()))
            }
        }
    };
    read().cannot("read", &path)
}

/// Weights load by name and shape, so they would also load under another namespace, scale or
/// activation, and then score nonsense.
fn warn_of_changes(saved: &toml::Table, desc: &TrainerDesc, folder: &Path) {
    let entries =
        |section: &str, key: &str| saved.get(section).and_then(|section| section.get(key)).cloned();
    let slots: Vec<SlotDesc> =
        entries("dataset", "slots").and_then(|slots| slots.try_into().ok()).unwrap_or_default();
    let layers: Vec<LayerDesc> =
        entries("model", "layers").and_then(|layers| layers.try_into().ok()).unwrap_or_default();
    let new_slots = desc.dataset.slots.iter().filter(|new| new.kind != SlotType::Skip);
    let changed_slots = new_slots
        .filter(|new| slots.iter().any(|old| old.name == new.name && !new.encodes_like(old)));
    let new_layers = desc.model.iter().flat_map(|model| &model.layers);
    let changed_layers =
        new_layers.filter(|new| layers.iter().any(|old| old.name == new.name && old != *new));
    let changed: Vec<&str> = changed_slots
        .map(|slot| slot.name.as_str())
        .chain(changed_layers.map(|layer| layer.name.as_str()))
        .collect();
    if !changed.is_empty() {
        tracing::warn!(
            "{} was trained with another definition of {}; see its {DESCRIPTION}",
            folder.display(),
            changed.join(", ")
        );
    }
}

/// Loads what `file` has of one parameter, and returns its rows there.
fn load_part(
    file: &TensorFile,
    root: &RootScope,
    name: &str,
    kind: &ParamKind,
    first_row: u64,
) -> Result<Option<u64>> {
    let (keys, values) = (keys_name(name), values_name(name));
    let (plain, keyed) = (file.shape(name, &[Dtype::F32])?, file.shape(&values, &[Dtype::F32])?);
    let (dim, limit, tensor, shape) = match (kind, plain, keyed) {
        (_, None, None) => return Ok(None),
        (ParamKind::Dense(wanted), Some(shape), _) => {
            if shape != wanted {
                return Err(mismatch(name, &file.path, shape, &format!("{wanted:?}")));
            }
            root.set(name, &file.read(name, 0..shape.iter().product())?)?;
            return Ok(Some(shape[0] as u64));
        }
        (ParamKind::FixedTable { rows, dim }, Some(shape), _) => (*dim, Some(*rows), name, shape),
        (ParamKind::GrowingTable { dim }, _, Some(shape)) => (*dim, None, values.as_str(), shape),
        _ => {
            let problem = "a table with `rows` and one without do not load from each other";
            return Err(Error::config(format!(
                "`{name}` is of another kind in {}: {problem}",
                file.path.display()
            )));
        }
    };
    let rows = match *shape {
        [rows, found]
            if found == dim
                && limit.is_none_or(|limit| first_row.saturating_add(rows as u64) <= limit) =>
        {
            rows
        }
        _ => {
            return Err(mismatch(
                tensor,
                &file.path,
                shape,
                &format!("[{}, {dim}]", limit.map_or("any".to_owned(), |rows| rows.to_string())),
            ));
        }
    };
    if limit.is_none() && file.shape(&keys, &[Dtype::U64, Dtype::I64])? != Some(&[rows]) {
        return Err(Error::data(format!(
            "{} needs a tensor `{keys}` with an id for each row of `{values}`",
            file.path.display()
        )));
    }
    let step = PIECE.div_ceil(dim);
    for piece in (0..rows).step_by(step).map(|first| first..rows.min(first + step)) {
        let ids = match limit {
            Some(_) => piece.clone().map(|row| first_row + row as u64).collect(),
            None => file.read(&keys, piece.clone())?,
        };
        root.set_rows(name, &ids, &file.read(tensor, piece.start * dim..piece.end * dim)?)?;
    }
    Ok(Some(rows as u64))
}

fn mismatch(name: &str, file: &Path, found: &[usize], wanted: &str) -> Error {
    Error::config(format!(
        "`{name}` has shape {found:?} in {}, but {wanted} in the model",
        file.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::super::gather::Tables;
    use super::super::save::save_in_shards;
    use crate::*;

    #[test]
    fn large_tables_go_through_shards_unchanged() {
        let model = ModelDesc::default()
            .tables([TableDesc::new("fixed", 3).rows(25), TableDesc::new("growing", 2)]);
        let desc = TrainerDesc::new(DatasetDesc::new([SlotDesc::id("item")])).model(model);
        let saved = MultiTrainer::new(desc.clone()).unwrap();
        let ids: Vec<u64> = (0..40).map(|n| u64::MAX - 977 * n).collect();
        saved
            .root
            .set_rows("growing", &ids, &(0..80).map(|n| n as f32).collect::<Vec<_>>())
            .unwrap();
        let temp = tempfile::tempdir().unwrap();
        let folder = temp.path().join("model");
        Tables::gather(&saved.root, &saved.job.team.group, |tables| {
            save_in_shards(&folder, &desc, tables, 120)
        })
        .unwrap();
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 2 + 3 + 3);

        let desc = desc.trainer(TrainerOptions::default().seed(9).init_from(&folder));
        let loaded = MultiTrainer::new(desc.clone()).unwrap();
        for table in ["fixed", "growing"] {
            assert_eq!(loaded.root.ids(table).unwrap(), saved.root.ids(table).unwrap());
            assert_eq!(loaded.root.get(table).unwrap(), saved.root.get(table).unwrap());
        }
        std::fs::remove_file(folder.join("shard-00004.safetensors")).unwrap();
        assert!(MultiTrainer::new(desc).err().unwrap().to_string().contains("shard-00004"));
    }
}
