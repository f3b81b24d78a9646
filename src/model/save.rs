//! Writing a model folder.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use oxteam_base::IoContext;
use oxteam_engine::ParamKind;
use safetensors::Dtype;

use super::gather::Tables;
use super::tensor_file::{self, Entry};
use super::{
    DESCRIPTION, Description, FORMAT_VERSION, Layout, PIECE, Shard, WEIGHTS, keys_name, values_name,
};
use crate::collective::Group;
use crate::{DatasetDesc, Error, ErrorKind, Result, RootScope, Tensor, TrainerDesc};

/// A table with more bytes of weights than this goes into files of its own, of this size.
const SHARD_BYTES: usize = 1 << 30;

/// Fails if saving to `folder` would destroy something other than a model.
pub(crate) fn check_replaceable(folder: &Path) -> Result<()> {
    let refuse = |problem: String| {
        Err(Error::config(format!(
            "{} {problem}; move it away, or save elsewhere",
            folder.display()
        )))
    };
    if !folder.exists() {
        return Ok(());
    }
    let Ok(entries) = fs::read_dir(folder) else {
        return refuse("exists and is not a saved model".to_owned());
    };
    let is_ours = |name: &str| {
        [DESCRIPTION, WEIGHTS].contains(&name)
            || (name.starts_with("shard-") && name.ends_with(".safetensors"))
    };
    match entries
        .flatten()
        .map(|entry| entry.file_name())
        .find(|name| !name.to_str().is_some_and(is_ours))
    {
        Some(name) => refuse(format!(
            "holds {}, which is no part of a saved model and would be lost",
            name.display()
        )),
        None => Ok(()),
    }
}

pub(crate) fn save(
    folder: &Path,
    desc: &TrainerDesc,
    root: &RootScope,
    group: &Group,
) -> Result<()> {
    Tables::gather(root, group, |tables| save_in_shards(folder, desc, tables, SHARD_BYTES))
}

/// The model is written beside the folder and then takes its place, so a failure leaves the old one.
pub(super) fn save_in_shards(
    folder: &Path,
    desc: &TrainerDesc,
    tables: &Tables<'_>,
    shard_bytes: usize,
) -> Result<()> {
    check_replaceable(folder)?;
    // A link to a folder stays one.
    let folder = &folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let (draft, old) = (sibling(folder, "new")?, sibling(folder, "old")?);
    remove(&draft)?;
    fs::create_dir_all(&draft).cannot("create", &draft)?;
    if let Err(error) = write_files(&draft, desc, tables, shard_bytes) {
        // The first error is the one to report.
        let _ = remove(&draft);
        return Err(error.context(format!("cannot save the model to {}", folder.display())));
    }
    if folder.exists() {
        remove(&old)?;
        fs::rename(folder, &old).cannot("replace", folder)?;
    }
    fs::rename(&draft, folder).cannot("create", folder)?;
    remove(&old)
}

fn sibling(folder: &Path, suffix: &str) -> Result<PathBuf> {
    let name = folder.file_name().ok_or_else(|| {
        Error::config(format!("{} does not name a folder for the model", folder.display()))
    })?;
    Ok(folder.with_file_name(format!(".{}.{suffix}", name.display())))
}

fn remove(folder: &Path) -> Result<()> {
    if folder.exists() { fs::remove_dir_all(folder).cannot("remove", folder) } else { Ok(()) }
}

fn write_files(
    folder: &Path,
    desc: &TrainerDesc,
    tables: &Tables<'_>,
    shard_bytes: usize,
) -> Result<()> {
    let (root, mut entries, mut shards) = (tables.root, Vec::new(), Vec::new());
    for name in root.names() {
        let (keys, rows, dim) = match root.kind(name)? {
            ParamKind::Dense(shape) => {
                let produce = Box::new(move |put: &mut dyn FnMut(&[u8]) -> Result<()>| {
                    put(finite_bytes(name, &root.get(name)?)?)
                });
                entries.push(Entry { name: name.to_owned(), dtype: Dtype::F32, shape, produce });
                continue;
            }
            ParamKind::FixedTable { rows, dim } => (None, rows as usize, dim),
            ParamKind::GrowingTable { dim } => {
                let keys: Rc<[u64]> = tables.ids(name)?.into();
                (Some(Rc::clone(&keys)), keys.len(), dim)
            }
        };
        let table = SavedTable { tables, name, keys, dim };
        let rows_per_shard = (shard_bytes / (4 * dim)).max(1);
        if rows <= rows_per_shard {
            entries.extend(table.entries(0..rows));
            continue;
        }
        for first in (0..rows).step_by(rows_per_shard) {
            let file = format!("shard-{:05}.safetensors", shards.len());
            tensor_file::write(
                &folder.join(&file),
                table.entries(first..rows.min(first + rows_per_shard)),
            )?;
            shards.push(Shard { table: name.to_owned(), file, first_row: first as u64 });
        }
    }
    tensor_file::write(&folder.join(WEIGHTS), entries)?;

    // How rows are laid out belongs to the model; where they were and who read them does not.
    let dataset: DatasetDesc = desc.dataset.layout();
    let layout = Layout { format_version: FORMAT_VERSION, shards };
    let text = toml::to_string(&Description {
        layout,
        dataset,
        model: desc.model.clone().unwrap_or_default(),
    })
    .map_err(Error::other)?;
    let path = folder.join(DESCRIPTION);
    File::create(&path)
        .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
        .cannot("write", &path)
}

#[derive(Clone)]
struct SavedTable<'a> {
    tables: &'a Tables<'a>,
    name: &'a str,
    /// A growing table's ids, ascending.
    keys: Option<Rc<[u64]>>,
    dim: usize,
}

impl<'a> SavedTable<'a> {
    /// The tensors that hold these of the table's rows.
    fn entries(&self, rows: Range<usize>) -> Vec<Entry<'a>> {
        let (table, range) = (self.clone(), rows.clone());
        let mut entries = vec![Entry {
            name: if self.keys.is_some() { values_name(self.name) } else { self.name.to_owned() },
            dtype: Dtype::F32,
            shape: vec![rows.len(), self.dim],
            produce: Box::new(move |put| table.produce_values(range.clone(), put)),
        }];
        entries.extend(self.keys.clone().map(|keys| Entry {
            name: keys_name(self.name),
            dtype: Dtype::U64,
            shape: vec![rows.len()],
            produce: Box::new(move |put| put(bytemuck::cast_slice(&keys[rows.clone()]))),
        }));
        entries
    }

    fn produce_values(
        &self,
        rows: Range<usize>,
        put: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let step = PIECE.div_ceil(self.dim);
        for piece in rows.clone().step_by(step).map(|first| first..rows.end.min(first + step)) {
            let ids: Vec<u64> =
                piece.map(|row| self.keys.as_ref().map_or(row as u64, |keys| keys[row])).collect();
            put(finite_bytes(self.name, &self.tables.rows(self.name, &ids)?)?)?;
        }
        Ok(())
    }
}

/// The loss is checked before each update, so the last update is checked here.
fn finite_bytes<'t>(name: &str, tensor: &'t Tensor) -> Result<&'t [u8]> {
    if !tensor.floats().iter().fold(true, |all, value| all & value.is_finite()) {
        return Err(Error::new(
            ErrorKind::Numeric,
            format!("`{name}` is not finite; lower optimizer.learning_rate"),
        ));
    }
    Ok(bytemuck::cast_slice(tensor.floats()))
}
