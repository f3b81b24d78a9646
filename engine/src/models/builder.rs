//! A model under construction, and the pieces that presets share.

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Slot, names};

use crate::desc::{
    LayerDesc, MetricDesc, MetricOp, ModelDesc, Preset, PresetSettings, PresetTask, TableDesc,
};

/// One label, and how it is predicted.
#[derive(Clone)]
pub(super) struct Head {
    pub label: String,
    task: PresetTask,
    /// The number of its logits.
    pub width: usize,
    weight: f64,
}

pub(super) struct ModelBuilder<'a> {
    pub model: ModelDesc,
    pub settings: &'a PresetSettings,
    pub heads: Vec<Head>,
    /// The slots to learn from.
    pub sparse: Vec<String>,
    pub dense: Vec<&'a Slot>,
    pub dim: usize,
    init_range: f64,
    dropout: f64,
    pub slots: &'a [Slot],
    /// `dataset.history.max_len`.
    pub history_length: Option<usize>,
    floats: Option<String>,
}

impl<'a> ModelBuilder<'a> {
    pub fn new(
        preset: Preset,
        settings: &'a PresetSettings,
        slots: &'a [Slot],
        labels: &[String],
        tables: &[TableDesc],
    ) -> Result<Self> {
        let named =
            |given: &[String], key: &str| names::resolve(given, key, |name| find(slots, name));
        let chosen = match (&settings.labels[..], preset) {
            ([], _) if preset.has_experts() => labels,
            ([], _) => &labels[..labels.len().min(1)],
            (given, _) => given,
        };
        let heads = if preset.retrieves() {
            Vec::new()
        } else {
            heads_of(preset, settings, &named(chosen, "labels")?)?
        };
        let is_input = |(index, slot): &(usize, &Slot)| {
            let is_label =
                labels.contains(&slot.name) || heads.iter().any(|head| head.label == slot.name);
            !(is_label || slot.is_row_weight || slot.is_auxiliary)
                && (*index == 0 || !slots[index - 1].weighted)
        };
        let inputs = match &settings.inputs[..] {
            [] => slots.iter().enumerate().filter(is_input).map(|(_, slot)| slot).collect(),
            given => named(given, "inputs")?,
        };
        require(!inputs.is_empty(), "inputs", "the dataset has no slot to learn from")?;
        if let Some(slot) = inputs.iter().find(|slot| slot.is_auxiliary && preset.retrieves()) {
            let problem = format!(
                "`{}` describes the item, and only what describes the user is listed here",
                slot.name
            );
            return Err(Error::config(problem).at("inputs"));
        }
        let (sparse, dense): (Vec<_>, _) =
            inputs.into_iter().partition(|slot| slot.value_type.dtype() == Dtype::U64);
        let own_dim = tables.iter().find(|table| table.name == "vectors").map(|table| table.dim);
        Ok(Self {
            model: ModelDesc::default(),
            settings,
            heads,
            sparse: sparse.into_iter().map(|slot| slot.name.clone()).collect(),
            dense,
            dim: own_dim.or(settings.dim).unwrap_or(preset.dim()),
            init_range: preset.init_range(),
            dropout: settings.dropout.unwrap_or(preset.dropout()),
            slots,
            history_length: None,
            floats: None,
        })
    }

    pub fn slot(&self, name: &str) -> Result<&'a Slot> {
        find(self.slots, name)
    }

    /// Adds a layer, under a name that no slot has, and returns that name.
    pub fn add(&mut self, mut layer: LayerDesc) -> String {
        layer.name = self.free_name(&layer.name);
        self.model.layers.push_mut(layer).name.clone()
    }

    pub fn op<S: AsRef<str>>(
        &mut self,
        name: &str,
        op: &str,
        inputs: impl IntoIterator<Item = S>,
    ) -> String {
        self.add(LayerDesc::new(
            name,
            op,
            inputs.into_iter().map(|input| input.as_ref().to_owned()),
        ))
    }

    pub fn linear(
        &mut self,
        name: &str,
        input: &str,
        units: usize,
        activation: Option<&str>,
    ) -> String {
        let layer = LayerDesc::new(name, "linear", [input]).with("units", units);
        self.add(activation.into_iter().fold(layer, |layer, it| layer.with("activation", it)))
    }

    /// Layers `NAME1`, `NAME2`, ... of these units.
    pub fn layers(&mut self, name: &str, input: &str, units: &[usize]) -> String {
        (1..).zip(units).fold(input.to_owned(), |input, (number, units)| {
            let hidden = self.hidden_layer(&format!("{name}{number}"), &input, *units);
            self.dropped_as(&format!("{name}{number}"), &hidden)
        })
    }

    /// The input after any dropout.
    pub fn dropped(&mut self, input: &str) -> String {
        self.dropped_as(input, input)
    }

    fn dropped_as(&mut self, name: &str, input: &str) -> String {
        if self.dropout == 0.0 {
            return input.to_owned();
        }
        self.add(
            LayerDesc::new(format!("{name}_dropped"), "dropout", [input])
                .with("rate", self.dropout),
        )
    }

    fn hidden_layer(&mut self, name: &str, input: &str, units: usize) -> String {
        if !self.settings.batch_norm {
            return self.linear(name, input, units, Some("relu"));
        }
        // Normalising would take a bias out again.
        let product =
            LayerDesc::new(name, "linear", [input]).with("units", units).with("bias", false);
        let normal = LayerDesc::new(format!("{name}_normal"), "batch_norm", [self.add(product)]);
        self.add(normal.with("activation", "relu"))
    }

    pub fn hidden_units(&self) -> Vec<usize> {
        self.settings.hidden.clone().unwrap_or(vec![64, 32])
    }

    /// Looks slots up in `weights`, which starts at zero, or in `vectors`.
    pub fn embed(
        &mut self,
        name: &str,
        table: &str,
        slots: &[String],
        pool: Option<&str>,
    ) -> String {
        let desc = match table {
            "weights" => TableDesc::new(self.free_name(table), self.heads[0].width).init_range(0.0),
            _ => TableDesc::new(self.free_name(table), self.dim).init_range(self.init_range),
        };
        let layer =
            LayerDesc::new(name, "embedding", names::as_ranges(slots)).with("table", &desc.name);
        if !self.model.tables.contains(&desc) {
            self.model.tables.push(desc);
        }
        self.add(pool.into_iter().fold(layer, |layer, pool| layer.with("pool", pool)))
    }

    /// Each sparse slot's vector, side by side.
    pub fn vectors(&mut self) -> Option<String> {
        (!self.sparse.is_empty())
            .then(|| self.embed("embedded", "vectors", &self.sparse.clone(), None))
    }

    /// The dense slots, side by side.
    pub fn floats(&mut self) -> Option<String> {
        if self.floats.is_none() && !self.dense.is_empty() {
            let dense = self.dense.clone();
            let fixed = |slot: &Slot| match slot.value_type.is_variable_length() {
                true => self.add(
                    LayerDesc::new(format!("{}_mean", slot.name), "pool", [&slot.name])
                        .with("pool", "mean"),
                ),
                false => slot.name.clone(),
            };
            let parts: Vec<String> = dense.into_iter().map(fixed).collect();
            let floats = self.op("floats", "concat", names::as_ranges(&parts));
            self.floats = Some(if self.settings.normalize {
                self.op("normalized", "data_norm", [floats])
            } else {
                floats
            });
        }
        self.floats.clone()
    }

    /// The width of the vectors and the floats together.
    pub fn feature_count(&self) -> usize {
        let floats: usize = self.dense.iter().map(|slot| slot.value_type.width()).sum();
        self.sparse.len() * self.dim + floats
    }

    /// Ends the model in a prediction, a loss and metrics for each head, from the terms of its logit.
    pub fn finish(&mut self, terms: Vec<Vec<String>>) {
        let (is_alone, mut losses) = (self.heads.len() == 1, Vec::new());
        for (Head { label, task, weight, .. }, terms) in self.heads.clone().into_iter().zip(terms) {
            let name =
                |base: &str| if is_alone { base.to_owned() } else { format!("{base}_{label}") };
            let logit = self.op(&name("logit"), "add", terms);
            let (pred, loss_op, metrics) = match task {
                PresetTask::Binary => (
                    self.op(&name("pred"), "sigmoid", [&logit]),
                    "sigmoid_cross_entropy",
                    &[("auc", MetricOp::Auc), ("calibration", MetricOp::Calibration)][..],
                ),
                PresetTask::Multiclass => (
                    self.op(&name("pred"), "softmax", [&logit]),
                    "softmax_cross_entropy",
                    &[("accuracy", MetricOp::Accuracy)][..],
                ),
                PresetTask::Regression => {
                    let (scale, bias) =
                        (self.settings.deviation.unwrap_or(1.0), self.settings.mean.unwrap_or(0.0));
                    let layer = LayerDesc::new(name("pred"), "scale", [&logit])
                        .with("scale", scale)
                        .with("bias", bias);
                    (
                        self.add(layer),
                        "mse",
                        &[("rmse", MetricOp::Rmse), ("mae", MetricOp::Mae)][..],
                    )
                }
            };
            let loss = self.op(
                &name("loss"),
                loss_op,
                [if task == PresetTask::Regression { &pred } else { &logit }, &label],
            );
            losses.push(match is_alone || weight == 1.0 {
                true => loss,
                false => self
                    .add(LayerDesc::new(name("weighted"), "scale", [loss]).with("scale", weight)),
            });
            let measured =
                metrics.iter().map(|(base, op)| MetricDesc::new(name(base), *op, [&pred, &label]));
            self.model.metrics.extend(measured);
            self.model.outputs.push(pred);
        }
        self.model.loss =
            if is_alone { losses.pop() } else { Some(self.op("loss", "add", losses)) };
    }

    /// About how large one row's gradient of a logit is, relative to that for a binary label.
    pub fn gradient_size(&self) -> f64 {
        let squared_error = 4.0 * self.settings.deviation.unwrap_or(1.0).powi(2);
        let size = |head: &Head| {
            head.weight * if head.task == PresetTask::Regression { squared_error } else { 1.0 }
        };
        self.heads.iter().map(size).fold(1e-10, f64::max)
    }

    fn free_name(&self, wanted: &str) -> String {
        names::free(wanted, |name| {
            let is_within = |slot: &Slot| {
                slot.name
                    .strip_prefix(name)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            self.slots.iter().any(is_within)
                || self.model.layers.iter().any(|layer| layer.name == name)
        })
    }
}

fn find<'s>(slots: &'s [Slot], name: &str) -> Result<&'s Slot> {
    let unknown = || {
        format!(
            "no slot is named `{name}`; {}",
            names::suggest(name, slots.iter().map(|slot| &slot.name))
        )
    };
    slots.iter().find(|slot| slot.name == name).ok_or_else(|| Error::config(unknown()))
}

fn heads_of(preset: Preset, settings: &PresetSettings, labels: &[&Slot]) -> Result<Vec<Head>> {
    let PresetSettings { tasks, loss_weights, classes, .. } = settings;
    require(
        !labels.is_empty(),
        "labels",
        "the dataset has no slot of type `label`; give it one, or name the slot to predict",
    )?;
    require(
        labels.len() == 1 || preset.has_experts(),
        "labels",
        "only `mmoe` and `ple` predict several",
    )?;
    let each = format!("needs an entry for each of the {} label(s)", labels.len());
    require(
        tasks.len() <= 1 || tasks.len() == labels.len(),
        "tasks",
        format!("{each}, or one for all"),
    )?;
    require(loss_weights.is_empty() || loss_weights.len() == labels.len(), "loss_weights", each)?;
    let head = |(index, slot): (usize, &&Slot)| {
        let is_number =
            slot.value_type.width() == 1 && !slot.value_type.is_variable_length() && !slot.hashed;
        require(is_number, "labels", format!("`{}` must have one number in each row", slot.name))?;
        let default = if classes.is_some() { PresetTask::Multiclass } else { PresetTask::Binary };
        let task = tasks.get(index).or(tasks.first()).copied().unwrap_or(default);
        require(
            task != PresetTask::Multiclass || classes.is_some(),
            "tasks",
            "`multiclass` needs the key `classes`",
        )?;
        let width = if task == PresetTask::Multiclass { classes.unwrap_or(1) } else { 1 };
        // Beside other losses, a squared error counts in units of the label's variance.
        let deviation = settings.deviation.unwrap_or(1.0);
        let unit = if task == PresetTask::Regression { deviation * deviation } else { 1.0 };
        let weight =
            if labels.len() > 1 { loss_weights.get(index).unwrap_or(&1.0) / unit } else { 1.0 };
        Ok(Head { label: slot.name.clone(), task, width, weight })
    };
    labels.iter().enumerate().map(head).collect()
}
