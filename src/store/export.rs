//! A saved model in other systems' formats.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use oxteam_base::stream::{StorageDesc, scheme_of};
use oxteam_base::{Error, IoContext, Pool, Result, names};
use oxteam_dump::Chunk;
use oxteam_engine::{OnnxData, ParamKind, Program, RootScope, builtin_ops, to_onnx};

use super::folder::{publish, sibling};
use super::inference::single_rank;
use super::items::{is_of_candidates, item_vectors, write_npy};
use super::{CHUNK_FLOATS, SavedModel, Saver, paddle};

/// Tables that together take more than this go into a file beside an ONNX model.
const ONNX_TABLE_BYTES: u64 = 256 << 20;

/// What [`SavedModel::export`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// An ONNX file and, for large tables, `FILE.data` beside it.
    Onnx,
    /// A folder with a PaddlePaddle file for each variable, and for a checkpoint's optimizer state.
    Paddle,
    /// The same variables in one file.
    PaddleCombined,
    /// A folder with `TABLE.tsv` for each table: a line for each id, with its row.
    Tsv,
    /// An inference model, as a run saves it.
    Model,
    /// A retrieval model's items as a Parquet file, with the columns `item` and `vector`.
    Parquet,
    /// Their vectors as a NumPy array, and their texts in a file beside it whose name ends in `.txt`.
    Npy,
}

impl SavedModel {
    /// Writes it to a path that does not exist yet. The weights must fit in memory.
    pub fn export(&self, format: ExportFormat, to: impl AsRef<Path>) -> Result<()> {
        self.export_to(&[], format, to.as_ref())
    }

    /// As [`export`](Self::export), with only what these layers need, such as one tower of a retrieval model.
    pub fn export_outputs(
        &self,
        layers: impl IntoIterator<Item = impl Into<String>>,
        format: ExportFormat,
        to: impl AsRef<Path>,
    ) -> Result<()> {
        self.export_to(&Vec::from_iter(layers.into_iter().map(Into::into)), format, to.as_ref())
    }

    fn export_to(&self, outputs: &[String], format: ExportFormat, to: &Path) -> Result<()> {
        if scheme_of(to).is_some() {
            let problem = "is on another system; export to this machine, and copy the result";
            return Err(Error::config(format!("{} {problem}", to.display())));
        }
        refuse_existing(to)?;
        let (mut inference, mut optimizer) = (self.inference(outputs)?, None);
        // The other formats take all of a checkpoint's parameters, not only those of the outputs.
        if matches!(format, ExportFormat::Paddle | ExportFormat::PaddleCombined | ExportFormat::Tsv)
            && outputs.is_empty()
            && let Some((desc, _)) = self.run()
        {
            inference.dataset = desc.dataset.layout();
            inference.model = desc.model.clone().unwrap_or_default();
            if format != ExportFormat::Tsv {
                optimizer = desc.optimizer.as_ref();
            }
        }
        let (pool, group) = (Pool::default(), single_rank()?);
        let (schema, program, root) = inference.load(self, &builtin_ops(), optimizer, &pool)?;
        let recipes = schema.recipes();
        if !recipes.is_empty()
            && matches!(
                format,
                ExportFormat::Onnx | ExportFormat::Paddle | ExportFormat::PaddleCombined
            )
        {
            tracing::info!("the exported model's caller must compute these inputs:");
            recipes.iter().for_each(|recipe| tracing::info!("  {recipe}"));
        }
        match format {
            ExportFormat::Onnx => {
                export_onnx(&root, &program, (&inference.model.outputs, &recipes), to)
            }
            ExportFormat::Paddle => publish(to, &group, &|staging| {
                paddle::write(&root, optimizer, &mut |name, write| {
                    write_file(&file_in(staging, name)?, |out| write(out))
                })
            }),
            ExportFormat::PaddleCombined => {
                write_file(to, |out| paddle::write(&root, optimizer, &mut |_, write| write(out)))
            }
            ExportFormat::Tsv if inference.model.tables.is_empty() => {
                Err(Error::config("the model has no table"))
            }
            ExportFormat::Tsv => publish(to, &group, &|staging| {
                for table in &inference.model.tables {
                    let path = file_in(staging, &format!("{}.tsv", table.name))?;
                    write_file(&path, |out| write_rows(&root, &table.name, table.dim, out))?;
                }
                Ok(())
            }),
            ExportFormat::Model => {
                let schema = self.load_side_tables(schema, &StorageDesc::default(), true)?;
                Saver::new(&root, (&self.inputs()?, schema.tables()), group, &pool)
                    .with_catalogue(self.catalogue(&schema)?)
                    .save_model(to, &inference)
            }
            ExportFormat::Parquet | ExportFormat::Npy => {
                let outputs = inference.model.outputs.iter().filter_map(|name| program.find(name));
                let of_items: Vec<_> =
                    outputs.filter(|id| is_of_candidates(&program, *id, &schema)).collect();
                let ([vectors], Some((histories, catalogue))) =
                    (&of_items[..], inference.histories(self, &schema)?)
                else {
                    return Err(Error::config(
                        "this format is for the items of a retrieval model, which has one output with a vector for each candidate; for a table's rows, use --format tsv",
                    ));
                };
                let vectors = item_vectors(&root, *vectors, (&histories, catalogue.len()), &pool)?;
                match format {
                    ExportFormat::Npy => write_npy(&vectors, &catalogue, to),
                    _ => write_file(to, |out| {
                        catalogue.write_parquet(vectors.values(), vectors.dim(), out)
                    }),
                }
            }
        }
    }
}

fn export_onnx(
    root: &RootScope,
    program: &Program,
    (outputs, recipes): (&[String], &[String]),
    to: &Path,
) -> Result<()> {
    let outputs = names::resolve(outputs, "model.outputs", |name| {
        program.find(name).ok_or_else(|| Error::data(format!("there is no `{name}`")))
    })?;
    if outputs.is_empty() {
        return Err(Error::config("the model has no outputs; train with model.outputs set"));
    }
    let manual = if recipes.is_empty() {
        String::new()
    } else {
        format!("The caller computes these inputs:\n{}", recipes.join("\n"))
    };
    let table_bytes = |name: &str| {
        Ok(match root.kind(name)? {
            ParamKind::FixedTable { rows, dim } => 4 * rows * dim as u64,
            ParamKind::GrowingTable { dim } => 4 * (root.ids(name)?.len() * dim) as u64,
            ParamKind::Dense(_) => 0,
        })
    };
    if root.names().map(table_bytes).sum::<Result<u64>>()? <= ONNX_TABLE_BYTES {
        return write_file(to, |out| Ok(out.write_all(&to_onnx(root, &outputs, &manual, None)?)?));
    }
    let name = &format!("{}.data", to.file_name().unwrap_or_default().display());
    refuse_existing(&to.with_file_name(name))?;
    write_file(to, |model| {
        write_file(&to.with_file_name(name), |out| {
            Ok(model.write_all(&to_onnx(root, &outputs, &manual, Some(OnnxData { name, out }))?)?)
        })
    })
}

fn write_rows(root: &RootScope, table: &str, dim: usize, out: &mut dyn Write) -> Result<()> {
    let mut lines = Chunk::default();
    for ids in root.ids(table)?.chunks(CHUNK_FLOATS.div_ceil(dim)) {
        lines.clear();
        for (id, row) in ids.iter().zip(root.rows(table, ids)?.floats().chunks(dim)) {
            lines.push_cells(Some(id.to_string().as_bytes()), [row].into_iter());
        }
        out.write_all(lines.bytes())?;
    }
    Ok(())
}

pub(super) fn refuse_existing(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        let path = path.display();
        return Err(Error::config(format!("{path} exists; remove it, or export to another place")));
    }
    Ok(())
}

/// Parameters' names come from the user, and must not lead out of the folder.
fn file_in(folder: &Path, name: &str) -> Result<PathBuf> {
    if name.contains(['/', '\0']) || [".", ".."].contains(&name) {
        return Err(Error::config(format!("`{name}` cannot be the name of a file")));
    }
    Ok(folder.join(name))
}

/// The file appears whole or not at all.
pub(crate) fn write_file(
    path: &Path,
    write: impl FnOnce(&mut (dyn Write + Send)) -> Result<()>,
) -> Result<()> {
    let staging = sibling(path, "new")?;
    let attempt = || {
        staging.parent().into_iter().try_for_each(fs::create_dir_all)?;
        let mut out = BufWriter::new(File::create(&staging)?);
        write(&mut out)?;
        out.flush().and_then(|()| out.get_ref().sync_all())?;
        Ok::<_, Error>(fs::rename(&staging, path)?)
    };
    attempt().inspect_err(|_| _ = fs::remove_file(&staging)).cannot("write", path)
}
