//! Known models, written out as ordinary layers over a dataset's slots.

mod builder;
mod histories;
mod mixtures;
mod networks;
mod retrieval;

use oxteam_base::config::require;
use oxteam_base::{Error, Result, Slot};

use self::builder::ModelBuilder;
use crate::desc::{ModelDesc, OptimizerDesc, OptimizerOverride, OptimizerType, Preset};

impl ModelDesc {
    /// Replaces its preset by layers, and returns the optimizer that suits them. `labels` are the
    /// slots of type `label`, and `history_length` is `dataset.history.max_len`. Error keys are relative to the section.
    #[doc(hidden)]
    pub fn expand(
        &mut self,
        slots: &[Slot],
        labels: &[String],
        batch_size: usize,
        history_length: Option<usize>,
    ) -> Result<Option<OptimizerDesc>> {
        let Some(preset) = self.preset else {
            return require(
                self.settings.is_default(),
                "settings",
                "has no use without a model.preset; remove the section",
            )
            .map(|()| None);
        };
        let settings = std::mem::take(&mut self.settings);
        let in_settings = |error: Error| error.at("settings");
        settings.check().map_err(in_settings)?;
        let mut builder = ModelBuilder::new(preset, &settings, slots, labels, &self.tables)
            .map_err(in_settings)?;
        builder.history_length = history_length;
        let optimizer = if preset.retrieves() {
            retrieval::build(preset, &mut builder).map_err(in_settings)?;
            retrieval::suitable_optimizer()
        } else {
            networks::build(preset, &mut builder).map_err(in_settings)?;
            suitable_optimizer(preset, &builder, batch_size)
        };
        let mut own = std::mem::replace(self, builder.model);

        for given in &mut own.tables {
            let preset = self.tables.iter().find(|table| table.name == given.name);
            given.init_range = given.init_range.or(preset.and_then(|table| table.init_range));
        }
        self.tables.retain(|table| own.tables.iter().all(|given| given.name != table.name));
        self.metrics.retain(|metric| own.metrics.iter().all(|given| given.name != metric.name));
        // The user's entries come first where they can, so that an error's index is theirs.
        self.tables.splice(..0, own.tables);
        self.metrics.splice(..0, own.metrics);
        self.layers.extend(own.layers);
        (self.loss, self.negative_sampling) =
            (own.loss.or(self.loss.take()), own.negative_sampling);
        if !own.outputs.is_empty() {
            self.outputs = own.outputs;
        }
        Ok(Some(optimizer))
    }
}

/// Adagrad's learning rate, and its initial accumulator in units of one row's squared gradient. The
/// latter holds back the weights of ids that have been seen only a few times.
type Tuning = (f64, f64);

/// The tunings and ranges were found by search on the benchmarks' click data and on UCI Adult.
const LINEAR: Tuning = (0.07, 0.5);

impl Preset {
    /// The tuning for the layers, and that for the vectors.
    fn tunings(self) -> [Tuning; 2] {
        match self {
            Self::Lr => [LINEAR; 2],
            Self::Fm => [(0.15, 0.5), (0.05, 8.0)],
            Self::WideDeep => [(0.04, 0.1), (0.03, 0.05)],
            Self::Deepfm => [(0.04, 0.1), (0.03, 3.0)],
            Self::Dcnv2 => [(0.02, 0.1), (0.05, 0.1)],
            Self::Dlrm => [(0.015, 0.3), (0.06, 0.02)],
            _ => [(0.02, 0.05), (0.03, 0.02)],
        }
    }

    /// The vectors' initial range. Products of small vectors have almost no gradient, and `dlrm` uses
    /// nothing but their products.
    fn init_range(self) -> f64 {
        match self {
            Self::Fm | Self::Deepfm => 0.001,
            Self::Dlrm => 0.05,
            Self::Transformer | Self::TwoTower | Self::Sasrec | Self::Hstu => 0.03,
            _ => 0.003,
        }
    }

    fn dim(self) -> usize {
        match self {
            Self::Dlrm | Self::Transformer => 16,
            Self::TwoTower | Self::Sasrec | Self::Hstu => 64,
            _ => 8,
        }
    }

    fn dropout(self) -> f64 {
        if self.retrieves() { 0.3 } else { 0.0 }
    }
}

fn suitable_optimizer(
    preset: Preset,
    builder: &ModelBuilder<'_>,
    batch_size: usize,
) -> OptimizerDesc {
    // A mean over the batch shrinks each row's gradient by its size.
    let one_row = (builder.gradient_size() / batch_size as f64).powi(2);
    let accumulator =
        |rows: f64| format!("{:.1e}", (rows * one_row).clamp(1e-30, 1e30)).parse().unwrap_or(rows);
    let [(rate, rows), vectors] = preset.tunings();
    let mut optimizer =
        OptimizerDesc::new(OptimizerType::Adagrad, rate).initial_accumulator(accumulator(rows));
    for table in &builder.model.tables {
        let (rate, rows) = if table.name.starts_with("vectors") { vectors } else { LINEAR };
        let keys = OptimizerOverride::default()
            .with("learning_rate", rate)
            .with("initial_accumulator", accumulator(rows));
        optimizer.overrides.extend((preset != Preset::Lr).then(|| (table.name.clone(), keys)));
    }
    optimizer
}
