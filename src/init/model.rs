//! The `[model]` and `[optimizer]` sections that `init` prints: a linear model, and beside it a
//! small network that learns how the columns act together.

use std::ops::Range;

use oxteam_base::{Error, Result, names};
use oxteam_dataset::{InferredDataset, SlotType, Task};
use oxteam_engine::{Preset, PresetSettings, PresetTask};

use super::{list, quoted};

/// With these many rows, the hold-out is large enough to tell epochs apart, and epochs are quick.
const ROWS_TO_STOP_EARLY: Range<f64> = 5e4..1e7;
/// The L2 penalty on a vector each time that a batch uses it, against one row's loss.
const PENALTY: f64 = 0.03;

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub batch_size: usize,
    pub epochs: usize,
    /// The held-out rows decide the number of epochs, so the model can be larger without overfitting.
    pub stops_early: bool,
}

impl Schedule {
    /// Few rows need small batches, and more than one epoch, to make enough updates. A preset's
    /// optimizer is tuned for one epoch.
    pub fn new(rows: f64, has_preset: bool) -> Self {
        let batch_size = ((rows / 1000.0) as usize).next_power_of_two().clamp(32, 512);
        let stops_early = !has_preset && ROWS_TO_STOP_EARLY.contains(&rows);
        let epochs =
            if stops_early { 50 } else { (2000.0 / rows).ceil().clamp(1.0, 10.0) as usize };
        Self { batch_size, epochs, stops_early }
    }
}

/// Layers as lines of TOML, under names that no slot has.
struct Layers<'a> {
    inferred: &'a InferredDataset,
    lines: String,
}

impl Layers<'_> {
    fn free_name(&self, wanted: &str) -> String {
        let slots = || self.inferred.desc.slots.iter().map(|slot| &slot.name);
        names::free(wanted, |name| {
            slots().any(|it| it == name || it.starts_with(&format!("{name}.")))
        })
    }

    fn add(&mut self, wanted: &str, op: &str, inputs: &[String], keys: &str) -> String {
        let name = self.free_name(wanted);
        let inputs = list(inputs);
        self.lines +=
            &format!("  {{ name = \"{name}\", op = \"{op}\", inputs = {inputs}{keys} }},\n");
        name
    }
}

/// The `[model]` section for a preset, with the user's settings and those that the labels need.
pub(super) fn preset(
    inferred: &InferredDataset,
    preset: Preset,
    mut settings: PresetSettings,
) -> Result<String> {
    let name = |(place, _): &(usize, Task)| inferred.desc.slots[*place].name.clone();
    // Labels that the settings list keep their order, which `tasks` and `loss_weights` follow.
    let mut labels = inferred.labels.clone();
    labels.retain(|_| inferred.desc.history.as_ref().is_none_or(|it| !it.retrieves()));
    labels.sort_by_key(|label| {
        settings.labels.iter().position(|given| *given == name(label)).unwrap_or(usize::MAX)
    });
    settings.labels = labels.iter().map(name).collect();
    if settings.tasks.is_empty() && labels.iter().any(|(_, task)| *task != Task::Binary) {
        for (_, task) in labels {
            let kind = match task {
                Task::Binary => PresetTask::Binary,
                Task::Classes(classes) => {
                    settings.classes = settings.classes.max(Some(classes));
                    PresetTask::Multiclass
                }
                Task::Regression { mean, spread } => {
                    // Going through text avoids the stray digits that a cast from f32 to f64 would
                    // add.
                    let [mean, spread] = [mean, spread].map(|value| value.to_string().parse().ok());
                    settings.mean = settings.mean.or(mean);
                    settings.deviation = settings.deviation.or(spread);
                    PresetTask::Regression
                }
            };
            settings.tasks.push(kind);
        }
    }
    let preset = toml::Value::try_from(preset).map_err(Error::other)?;
    let mut keys = toml::Table::try_from(settings).map_err(Error::other)?;
    keys.retain(|_, value| {
        value.as_bool() != Some(false) && value.as_array().is_none_or(|list| !list.is_empty())
    });
    let keys = if keys.is_empty() { String::new() } else { format!("\n[model.settings]\n{keys}") };
    Ok(format!(
        "\
# `oxteam check CONFIG --expand` prints layers and an optimizer that can replace the sections below.
[model]
preset = {preset}
{keys}"
    ))
}

pub(super) fn sections(inferred: &InferredDataset, schedule: &Schedule) -> String {
    let (slots, (label, task)) = (&inferred.desc.slots, inferred.labels[0]);
    let features = |kinds: &[SlotType]| {
        let others = slots.iter().enumerate().filter(|(index, _)| *index != label);
        let chosen = others.filter(|(_, slot)| kinds.contains(&slot.kind));
        names::as_ranges(&chosen.map(|(_, slot)| slot.name.clone()).collect::<Vec<_>>())
    };
    let (sparse, dense) =
        (features(&[SlotType::Id, SlotType::Category]), features(&[SlotType::Float]));
    let label = slots[label].name.clone();
    let outputs = if let Task::Classes(classes) = task { classes } else { 1 };

    let (dim, units) = if schedule.stops_early { (16, 128) } else { (8, 64) };
    let mut layers = Layers { inferred, lines: String::new() };
    let (weights, vectors) = (layers.free_name("weights"), layers.free_name("vectors"));
    let (mut tables, mut inputs, mut parts) = (Vec::new(), dense, Vec::new());
    if !sparse.is_empty() {
        tables.push(format!("{{ name = \"{vectors}\", dim = {dim} }}"));
        let table = format!(", table = \"{vectors}\"");
        inputs.insert(0, layers.add("embedded", "embedding", &sparse, &table));
    }
    if !sparse.is_empty() && outputs == 1 {
        tables.push(format!("{{ name = \"{weights}\", dim = 1, init_range = 0.0 }}"));
        let each =
            layers.add("wide_terms", "embedding", &sparse, &format!(", table = \"{weights}\""));
        parts.push(layers.add("wide", "row_sum", &[each], ""));
    }
    let features = layers.add("inputs", "concat", &inputs, "");
    let hidden = layers.add(
        "hidden",
        "linear",
        &[features],
        &format!(", units = {units}, activation = \"relu\""),
    );
    parts.push(layers.add("deep", "linear", &[hidden], &format!(", units = {outputs}")));
    let sum = [layers.add("logit", "add", &parts, "")];
    let (op, keys, loss_op, metric) = match task {
        Task::Binary => ("sigmoid", String::new(), "sigmoid_cross_entropy", Some("auc")),
        Task::Classes(_) => ("softmax", String::new(), "softmax_cross_entropy", Some("accuracy")),
        Task::Regression { mean, spread } => {
            ("scale", format!(", scale = {spread:?}, bias = {mean:?}"), "mse", None)
        }
    };
    let pred = layers.add("pred", op, &sum, &keys);
    let loss_input = if metric.is_some() { sum[0].clone() } else { pred.clone() };
    let loss = layers.add("loss", loss_op, &[loss_input, label.clone()], "");
    let inputs = list([&pred, &label]);
    let metrics = metric
        .map(|op| format!("metrics = [{{ name = \"{op}\", op = \"{op}\", inputs = {inputs} }}]\n"));
    let mut tables = tables.join(", ");
    if !tables.is_empty() {
        let note = "# Without `rows`, a table grows a row for each id that it meets.";
        tables = format!("{note}\ntables = [{tables}]\n");
    }

    // A mean over the batch shrinks each row's gradient by its size, and a squared error grows it.
    let gradient =
        if let Task::Regression { spread, .. } = task { 4.0 * spread * spread } else { 1.0 };
    let accumulator =
        0.5 * (f64::from(gradient) / schedule.batch_size as f64).powi(2).clamp(1e-30, 1e30);
    let mut penalty = String::new();
    if schedule.stops_early && !sparse.is_empty() {
        let size = PENALTY * f64::from(gradient) / schedule.batch_size as f64;
        penalty = format!(
            "overrides.{vectors}.l2_penalty = {size:.1e}  # keeps the vectors from fitting noise\n"
        );
    }
    let every_epoch =
        if schedule.stops_early { "# epochs = \"all\"  # since any may be the last\n" } else { "" };
    format!(
        "\
# A linear model (`wide`) plus a small network (`deep`).
[model]
loss = \"{loss}\"
outputs = [{pred}]
{tables}layers = [
{layers}]
{metrics}
[optimizer]
type = \"adagrad\"
learning_rate = 0.05
initial_accumulator = {accumulator:.1e}  # holds back ids that are seen only a few times
{penalty}
# To write each row's prediction to out/dump:
# [dump]
# fields = [{pred}]
{every_epoch}",
        pred = quoted(&pred),
        layers = layers.lines,
        metrics = metrics.unwrap_or_default(),
    )
}
