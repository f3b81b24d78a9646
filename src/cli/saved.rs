//! `oxteam predict`, `oxteam inspect` and `oxteam export`.

use std::path::{Path, PathBuf};

use oxteam::{Error, ExportFormat, Predictor, PredictorBuilder, Result, SavedModel, category_id};
use oxteam_base::stream::scheme_of;

use crate::console;
use crate::storage::StorageArgs;

#[derive(clap::Args)]
pub struct PredictArgs {
    /// A model folder, such as OUTPUT/model, a folder of published versions, or a checkpoint
    model: PathBuf,
    /// Files, folders or patterns, laid out as the training's, with or without the label; - is standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Layers to print, in the place of the model's outputs
    #[arg(long, value_delimiter = ',', value_name = "LAYER,...")]
    outputs: Vec<String>,
    #[command(flatten)]
    layout: LayoutArgs,
}

/// How files are read for a saved model.
#[derive(clap::Args)]
pub struct LayoutArgs {
    /// Override a key of [dataset] or [storage], as in dataset.format=parquet
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
    /// Read a joined table from this file, in place of the one that the model carries
    #[arg(long, value_name = "[COLUMN=]FILE", value_parser = joined_table)]
    join: Vec<(Option<String>, PathBuf)>,
    /// Fail if a column is far from what the model was trained on
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    disk: DiskArgs,
}

/// Where the tables go that were trained with a `disk`.
#[derive(clap::Args)]
pub struct DiskArgs {
    /// The folder for the cold rows of tables that were trained with `disk`, in place of their own
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// The memory for each of those tables, in place of its `memory_gb`
    #[arg(long, value_name = "GB")]
    memory_gb: Option<f64>,
}

impl DiskArgs {
    pub fn apply(self, builder: PredictorBuilder) -> PredictorBuilder {
        let builder = self.disk.into_iter().fold(builder, PredictorBuilder::disk);
        self.memory_gb.into_iter().fold(builder, PredictorBuilder::memory_gb)
    }
}

impl LayoutArgs {
    pub fn apply(self, builder: PredictorBuilder) -> PredictorBuilder {
        let (joins, builder) = (self.join.into_iter(), self.disk.apply(builder));
        let builder = joins.fold(builder, |it, (on, file)| it.join(on.unwrap_or_default(), [file]));
        self.set.into_iter().fold(builder.strict(self.strict), PredictorBuilder::set)
    }
}

/// A path may have an equals sign too, as partitions do.
pub fn joined_table(text: &str) -> Result<(Option<String>, PathBuf), std::convert::Infallible> {
    let first_folder = text.split('/').next().filter(|folder| Path::new(folder).exists());
    Ok(match text.split_once('=') {
        Some((on, file)) if first_folder.is_none() && !on.contains('/') => {
            (Some(on.to_owned()), file.into())
        }
        _ => (None, text.into()),
    })
}

pub fn predict(args: PredictArgs) -> Result<()> {
    console::init_logging();
    let predictor =
        args.layout.apply(Predictor::builder(args.model).outputs(args.outputs)).build()?;
    predictor.predict_files(args.files, std::io::stdout()).map(drop)
}

#[derive(clap::Args)]
pub struct InspectArgs {
    /// A model folder, a folder of published versions, a checkpoint, a folder of checkpoints, a safetensors file or PaddlePaddle's parameters
    path: PathBuf,
    /// Print these ids' rows instead
    #[arg(long, value_delimiter = ',', value_name = "ID,...")]
    ids: Vec<String>,
    /// The table of --ids, if the model has several
    #[arg(long, requires = "ids")]
    table: Option<String>,
    /// Take --ids as texts of the category slot with this name or namespace
    #[arg(long, requires = "ids")]
    namespace: Option<String>,
    /// Also read every file, and compare its checksum
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn inspect(args: &InspectArgs) -> Result<()> {
    console::init_logging();
    let saved = SavedModel::open_with(&args.path, &args.storage.read()?)?;
    // The page needs every shard, and could not say that a download has failed.
    let downloads =
        scheme_of(&args.path).is_some() && args.ids.is_empty() && saved.version().is_none();
    if args.verify || downloads {
        saved.verify()?;
    }
    if args.verify {
        tracing::info!("every file matches its checksum");
    }
    if args.ids.is_empty() {
        return console::print(&saved.to_string());
    }
    let tables: Vec<_> = saved.tables().collect();
    let table = match (&args.table, &tables[..]) {
        (Some(table), _) => table,
        (None, [only]) => &only.name,
        (None, []) => return Err(Error::config("the model has no table to look ids up in")),
        (None, several) => {
            let names: Vec<&str> = several.iter().map(|table| table.name.as_str()).collect();
            let problem = "say which table the ids are of, with --table";
            return Err(Error::config(format!("{problem}: {}", names.join(", "))));
        }
    };
    let fixed_rows = tables.iter().find(|known| known.name == *table).and_then(|table| table.rows);
    let id_of = |text: &String| match &args.namespace {
        Some(namespace) => {
            let hash = category_id(namespace, text);
            Ok(fixed_rows.map_or(hash, |rows| hash % rows))
        }
        None => text.parse().map_err(|_| {
            Error::config(format!("{text:?} is no id; for a category's text, add --namespace SLOT"))
        }),
    };
    let ids: Vec<u64> = args.ids.iter().map(id_of).collect::<Result<_>>()?;
    for (text, row) in args.ids.iter().zip(saved.rows(table, &ids)?) {
        let cells =
            row.map_or(vec!["absent".to_owned()], |row| row.iter().map(f32::to_string).collect());
        console::print(&format!("{}\t{}", text.escape_debug(), cells.join("\t")))?;
    }
    Ok(())
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One file, model.onnx
    Onnx,
    /// A folder, paddle, with a file for each variable
    Paddle,
    /// The same variables in one file, model.pdiparams
    PaddleCombined,
    /// A folder, tables, with a file of ids and rows for each table
    Tsv,
    /// An inference model folder, model
    Model,
    /// A retrieval model's items and their vectors, items.parquet
    Parquet,
    /// The same as a NumPy array, items.npy, and their texts, items.txt
    Npy,
}

#[derive(clap::Args)]
pub struct ExportArgs {
    /// A model folder, such as OUTPUT/model, a folder of published versions, or a checkpoint
    model: PathBuf,
    /// What to write, and under which name unless --output gives one
    #[arg(long, default_value = "onnx")]
    format: Format,
    /// The file or folder to make, which must not exist
    #[arg(long, short)]
    output: Option<PathBuf>,
    /// Keep only what these layers need, such as the tower user_vector
    #[arg(long, value_delimiter = ',', value_name = "LAYER,...")]
    outputs: Vec<String>,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn export(args: ExportArgs) -> Result<()> {
    console::init_logging();
    let (format, name) = match args.format {
        Format::Onnx => (ExportFormat::Onnx, "model.onnx"),
        Format::Paddle => (ExportFormat::Paddle, "paddle"),
        Format::PaddleCombined => (ExportFormat::PaddleCombined, "model.pdiparams"),
        Format::Tsv => (ExportFormat::Tsv, "tables"),
        Format::Model => (ExportFormat::Model, "model"),
        Format::Parquet => (ExportFormat::Parquet, "items.parquet"),
        Format::Npy => (ExportFormat::Npy, "items.npy"),
    };
    let to = args.output.unwrap_or_else(|| name.into());
    let is_of_another =
        |ending| ["npy", "parquet", "pdiparams", "tsv"].iter().any(|it| ending == *it);
    if format == ExportFormat::Onnx && to.extension().is_some_and(is_of_another) {
        tracing::warn!("{} gets ONNX, whatever its name; --format chooses otherwise", to.display());
    }
    SavedModel::open_with(args.model, &args.storage.read()?)?.export_outputs(
        args.outputs,
        format,
        &to,
    )?;
    console::print(&to.display().to_string())
}
