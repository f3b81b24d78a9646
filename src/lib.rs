//! oxteam trains click-through-rate and recommender models from files, on all cores, and dumps
//! any per-row value of the model while it runs.
//!
//! A [`MultiTrainer`] reads a [`TrainerDesc`], which comes from a TOML file
//! ([`TrainerDesc::from_file`]) or is built in code:
//!
//! ```
//! use oxteam::*;
//!
//! let dataset = DatasetDesc::new([SlotDesc::label("click"), SlotDesc::id("item")]);
//! let model = ModelDesc::new([
//!     LayerDesc::new("logit", "embedding", ["item"]).with("table", "weights"),
//!     LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]),
//! ])
//! .tables([TableDesc::new("weights", 1)])
//! .metrics([MetricDesc::new("auc", MetricOp::Auc, ["logit", "click"])])
//! .loss("loss");
//! let desc = TrainerDesc::new(dataset)
//!     .model(model)
//!     .optimizer(OptimizerDesc::new(OptimizerType::Adagrad, 0.1))
//!     .trainer(TrainerOptions::default().epochs(2));
//!
//! // Even items are clicked. Rows usually come from `DatasetDesc::files`.
//! let rows = (0..1000).map(|n| Row::new().floats([f32::from(n % 2 == 0)]).ids([n % 10]));
//! let mut trainer = MultiTrainer::builder(desc).rows(rows).build()?;
//! let report = trainer.train()?;
//!
//! assert_eq!(report.rows_used, 2000);
//! assert_eq!(report.train.get("auc"), Some(1.0));
//! assert!(trainer.root_scope().rows("weights", &[4])?.floats()[0] > 0.0);
//! # Ok::<(), Error>(())
//! ```
//!
//! [`TrainerBuilder`] takes what TOML cannot hold: a [`DataFrame`], rows from memory, a [`Reader`], [`Op`] or
//! [`DeviceWorker`] of your own, and callbacks. The library never prints or exits; it logs through
//! [`tracing`](https://docs.rs/tracing).

#![forbid(unsafe_code)]

pub mod collective;
mod config;

mod init;
mod report;

mod store;

mod predict;
mod trainer;

mod compare;

pub use {arrow_array, arrow_schema};

#[doc(hidden)]
pub use compare::Comparison;
#[doc(hidden)]
pub use config::storage_from;
pub use config::{
    CheckpointDesc, EvalDesc, FollowDesc, GateDesc, PublishDesc, RowType, TrainerDesc,
    TrainerOptions, VectorsDesc,
};
pub use init::{InitOptions, init_config};
#[doc(hidden)]
pub use init::{init_config_until, preset_named};
pub use oxteam_base::stream::{SchemeDesc, StorageDesc};
pub use oxteam_base::{Dtype, Error, ErrorKind, Result, Tensor, ValueType};
pub use oxteam_dataset::{
    ColumnType, Data, DataFrame, DatasetDesc, Format, HistoryDesc, HistoryTask, HoldoutSplit,
    InputCheck, JoinDesc, Keep, KeyCounts, OnBadRow, Reader, Row, Shard, Shuffle, SlotCheck,
    SlotDesc, SlotType, Spelling, TextColumn, TimePart, Width, category_id,
};
pub use oxteam_dump::{
    DumpDesc, DumpDifference, DumpEpochs, DumpField, DumpFormat, DumpLine, DumpReader, DumpSample,
    assert_dump_matches, diff_dumps, read_dump, read_dump_params,
};
pub use oxteam_engine::{
    Init, LayerDesc, LayerSetup, MetricDesc, MetricOp, ModelDesc, Op, OptimizerDesc,
    OptimizerOverride, OptimizerType, Precision, Preset, PresetSettings, PresetTask, RootScope,
    Schedule, Scope, Step, TableDesc, TablePrecision, WhenFull, Wire,
};
pub use oxteam_workers::{BatchEvent, DeviceWorker, Profile, WorkerContext};
#[doc(hidden)]
pub use predict::AnyModel;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use predict::ServedModel;
pub use predict::{Predictor, PredictorBuilder, Recommendation, Recommender};
#[doc(hidden)]
pub use report::ProgressMeter;
pub use report::{EpochEvent, Metrics, Report};
pub use store::{ExportFormat, SavedModel};
pub use trainer::{
    CancelHandle, CheckReport, MultiTrainer, TrainerBuilder, follow, heter, lifecycle,
};

/// Compiles and runs the Rust examples of the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/collectives.md")]
#[doc = include_str!("../docs/following.md")]
#[doc = include_str!("../docs/publishing.md")]
#[doc = include_str!("../docs/retrieval.md")]
#[doc = include_str!("../docs/serving.md")]
struct Manual;
