//! `oxteam init`.

use std::path::PathBuf;

use oxteam::{ColumnType, Data, InitOptions, Result, init_config};

use crate::console;

#[derive(clap::Args)]
pub struct InitArgs {
    /// Files, folders or glob patterns, all laid out alike
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The column to predict: its name, or its number from 1. Repeat it to predict several
    #[arg(long, value_name = "COLUMN")]
    label: Vec<String>,
    /// A text of the label that means 1; all others mean 0
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    positive: Vec<String>,
    /// Take a column as a category, count, float or weight, or skip it
    #[arg(long = "type", value_name = "COLUMN=TYPE", value_parser = column_type)]
    types: Vec<(String, ColumnType)>,
    /// A side table whose columns join the rows, by a column that both have or by COLUMN. Repeat it for several
    #[arg(long, value_name = "[COLUMN=]FILE", value_parser = crate::saved::joined_table)]
    join: Vec<(Option<String>, PathBuf)>,
    /// A known model in place of the usual layers
    #[arg(long, value_name = "PRESET", value_parser = ["lr", "fm", "dnn", "wide-deep", "deepfm", "dcnv2", "dlrm", "din", "mmoe", "final-mlp", "ple", "transformer", "two-tower", "sasrec", "hstu"])]
    model: Option<String>,
    /// The files are a log of events, and this column says whose each is. The model is then sasrec by
    /// default, or with a label, din
    #[arg(long, value_name = "COLUMN", requires = "item")]
    user: Option<String>,
    /// The log's column with the item, or with a list of items in their order
    #[arg(long, value_name = "COLUMN", requires = "user")]
    item: Option<String>,
    /// The log's column that orders events; by default they are in the order of the files
    #[arg(long, value_name = "COLUMN", requires = "user")]
    time: Option<String>,
    /// How that column writes dates that are not ISO 8601, as in "%m/%d/%Y %H:%M"
    #[arg(long, value_name = "PATTERN", requires = "time")]
    time_format: Option<String>,
    /// Numbers are written 0,5; between semicolons they may be anyway
    #[arg(long)]
    decimal_comma: bool,
    /// Set dataset.pipe_command or a key of [storage], if the files cannot be read without;
    /// or, with --model, a key of [model.settings]
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
}

fn column_type(text: &str) -> Result<(String, ColumnType), String> {
    let known = |(column, name): (&str, &str)| Some((column.to_owned(), name.parse().ok()?));
    let expected = "expected COLUMN=TYPE, with one of category, count, float, weight, skip";
    text.rsplit_once('=').and_then(known).ok_or_else(|| expected.to_owned())
}

pub fn run(args: InitArgs) -> Result<()> {
    console::init_logging();
    let mut options = InitOptions::default();
    (options.label, options.positive, options.types) = (args.label, args.positive, args.types);
    (options.user, options.item, options.time) = (args.user, args.item, args.time);
    (options.time_format, options.decimal_comma) = (args.time_format, args.decimal_comma);
    (options.join, options.set) = (args.join, args.set);
    options.model = args.model.map(|name| oxteam::preset_named(&name)).transpose()?;
    console::print(&init_config(Data::Files(args.files), options)?)
}
