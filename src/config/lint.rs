//! Warnings about settings that have no effect, and about models that cannot be what was meant.
//! They are not errors, because released versions accept such configs.

use std::path::PathBuf;

use oxteam_base::{Result, names};
use oxteam_dataset::{DatasetDesc, Format, OnBadRow, Shuffle, SlotDesc, SlotType};
use oxteam_dump::{DumpDesc, DumpFormat};
use oxteam_engine::{
    LayerDesc, MetricDesc, MetricOp, ModelDesc, OptimizerType, Precision, Preset, Program,
};

use super::{TrainerDesc, TrainerOptions};

/// A smaller batch gives `batch_norm` too noisy statistics.
const FEWEST_NORMALISED: usize = 16;

/// The warnings about a description whose preset has been expanded, and whose model is `program`.
pub(crate) fn config_warnings(desc: &TrainerDesc, program: &Program) -> Result<Vec<String>> {
    let mut found = Vec::new();
    let mut warn = |is_ignored: bool, key: &str, why: &str| {
        if is_ignored {
            found.push(format!("{key} has no effect {why}"));
        }
    };
    ignored_dataset_keys(&desc.dataset, &mut warn);
    ignored_run_keys(desc, program, &mut warn);
    found.extend(tilde_warnings(desc));
    if let Some(optimizer) = &desc.optimizer {
        let keys = program.ignored_optimizer_keys(optimizer)?.into_iter();
        found.extend(keys.map(|(key, why)| format!("optimizer.{key} has no effect: {why}")));
    }
    if let Some(model) = &desc.model {
        for layer in &model.layers {
            let shares = |other: &&LayerDesc| other.owner() == layer.owner();
            if layer.owner() != layer.name && model.layers.iter().filter(shares).count() == 1 {
                let known = names::suggest(layer.owner(), model.layers.iter().map(|it| &it.name));
                found.push(format!(
                    "layer `{}` shares its parameters with no other; {known}",
                    layer.name
                ));
            }
            let problem = layer_problem(layer, model, program)?;
            found.extend(problem.map(|problem| format!("layer `{}` {problem}", layer.name)));
        }
        found.extend(metric_warnings(model, program));
        let rows = desc.dataset.batch_size;
        let normalises = model.layers.iter().find(|layer| layer.op == "batch_norm");
        if let Some(layer) =
            normalises.filter(|_| desc.optimizer.is_some() && rows < FEWEST_NORMALISED)
        {
            found.push(format!(
                "layer `{}` takes its means and variances from only {rows} row(s); raise dataset.batch_size to {FEWEST_NORMALISED} or more, or use `layer_norm`",
                layer.name
            ));
        }
    }
    Ok(found)
}

/// Only a shell expands `~`. An input is then not found, but an output would make such a folder.
fn tilde_warnings(desc: &TrainerDesc) -> impl Iterator<Item = String> {
    let tables = desc.model.iter().flat_map(|model| &model.tables);
    let outputs = [
        ("trainer.output", desc.trainer.output.as_ref()),
        ("dataset.cache", desc.dataset.cache.as_ref()),
        ("dataset.rejects", desc.dataset.rejects.as_ref()),
        ("dump.path", desc.dump.as_ref().and_then(|dump| dump.path.as_ref())),
    ];
    let disks = tables.map(|table| ("a table's `disk`", table.disk.as_ref()));
    let has_tilde = |path: &PathBuf| path.iter().any(|part| part == "~");
    let found = outputs.into_iter().chain(disks).filter(move |it| it.1.is_some_and(has_tilde));
    found.map(|(key, _)| {
        format!("{key} is in a folder named `~`, and not in your home; write that path in full")
    })
}

/// The warnings about a preset's settings, which must be found before it is expanded.
pub(crate) fn preset_warnings(desc: &TrainerDesc) -> Vec<String> {
    let Some(ModelDesc { preset: Some(preset), settings, tables, .. }) = &desc.model else {
        return Vec::new();
    };
    let unused = settings.unused_by(*preset);
    let mut found: Vec<String> = unused
        .map(|key| format!("model.settings.{key} has no effect on this preset and task"))
        .collect();
    let vectors = tables.iter().find(|table| table.name == "vectors");
    if settings.dim.zip(vectors).is_some_and(|(dim, table)| dim != table.dim) {
        let warning = "model.settings.dim has no effect beside the `dim` of the table `vectors`";
        found.push(warning.to_owned());
    }
    let namespace = |name: &String| {
        let has_it = |slot: &&SlotDesc| names::expand(&slot.name).is_ok_and(|it| it.contains(name));
        let slot =
            desc.dataset.slots.iter().find(has_it).filter(|it| it.kind == SlotType::Category);
        slot.map(|slot| slot.namespace.clone().unwrap_or(name.clone()))
    };
    if let (Preset::Din | Preset::Transformer, Some(history), Some(target)) =
        (preset, &settings.history, &settings.target)
        && namespace(history) != namespace(target)
    {
        found.push(format!(
            "an item has one id in `{history}` and another in `{target}`, so attention cannot match them; give both slots the same type and `namespace`"
        ));
    }
    found
}

/// Takes whether a key is set but ignored, the key, and the words after "has no effect".
type Warn<'a> = &'a mut dyn FnMut(bool, &str, &str);

fn ignored_dataset_keys(own: &DatasetDesc, warn: Warn<'_>) {
    let usual = DatasetDesc::default();
    if own.shuffle_buffer != usual.shuffle_buffer {
        let (key, shuffles) = ("dataset.shuffle_buffer", own.shuffle != Shuffle::None);
        warn(!shuffles, key, "without dataset.shuffle");
        warn(
            shuffles && own.history.is_some(),
            key,
            "with dataset.history, where all rows are mixed",
        );
        warn(shuffles && own.in_memory, key, "in memory, where all rows are mixed");
    }
    if !own.merge_by_lineid {
        let why = "without dataset.merge_by_lineid";
        warn(own.merge_size != usual.merge_size, "dataset.merge_size", why);
    }
    if own.pipe_command.is_none() {
        let why = "without dataset.pipe_command";
        warn(own.pipe_timeout != usual.pipe_timeout, "dataset.pipe_timeout", why);
    }
    if own.on_bad_row == OnBadRow::Fail {
        let why = "without on_bad_row = \"skip\"";
        warn(own.max_bad_share != usual.max_bad_share, "dataset.max_bad_share", why);
        warn(own.rejects.is_some(), "dataset.rejects", why);
    }
    if !matches!(own.format, Format::Csv | Format::Tsv) {
        warn(own.quotes != usual.quotes, "dataset.quotes", "outside CSV and TSV");
        warn(own.header != usual.header, "dataset.header", "outside CSV and TSV");
    }
}

fn ignored_run_keys(desc: &TrainerDesc, program: &Program, warn: Warn<'_>) {
    let own = &desc.trainer;
    let devices = desc.layers().iter().flat_map(|it| &it.device);
    let has_gpu = devices.chain([&own.device]).any(|device| !device.starts_with("cpu"));
    warn(own.tf32 && !has_gpu, "trainer.tf32", "on the CPU");
    warn(!own.nccl && !has_gpu, "trainer.nccl", "on the CPU");
    warn(own.plain_gpu && !has_gpu, "trainer.plain_gpu", "on the CPU");
    let device_of = |layer: &LayerDesc| layer.device.clone().unwrap_or(own.device.clone());
    if own.streams.is_some() {
        let is_split =
            desc.layers().windows(2).any(|pair| device_of(&pair[0]) != device_of(&pair[1]));
        let why = match () {
            () if !has_gpu => "on the CPU",
            () if is_split => "in a pipeline, where trainer.stages gives each stage its threads",
            () => "on `downpour` or an application's own worker, of which each reader has one",
        };
        warn(!has_gpu || is_split || !own.has_streams(), "trainer.streams", why);
    }
    if own.precision != Precision::F32 {
        let multiplies = |layer: &&LayerDesc| {
            ["attention", "bpr", "candidate_softmax"].contains(&layer.op.as_str())
                || (["linear", "cross", "conv2d"].contains(&layer.op.as_str())
                    && width_of(program, &layer.name) > Some(1))
        };
        let products = desc.layers().iter().filter(multiplies);
        let [on_cpu, on_gpu] =
            ["cpu", "cuda"].map(|kind| products.clone().any(|it| device_of(it).starts_with(kind)));
        let why = "without a layer that multiplies matrices, such as a `linear` of several units";
        warn(!on_cpu && !on_gpu, "trainer.precision", why);
        warn(on_gpu && own.plain_gpu, "trainer.precision", "on GPUs under trainer.plain_gpu");
        let why = "on this processor, which lacks AVX-512 BF16, so products stay in f32";
        warn(on_cpu && !own.precision.is_supported(), "trainer.precision", why);
    }
    let has_period = own.print_period != TrainerOptions::default().print_period;
    warn(has_period && own.fetch.is_empty(), "trainer.print_period", "without trainer.fetch");
    if own.output.is_none() {
        warn(own.log_every.is_some(), "trainer.log_every", "without trainer.output");
    }
    if ["sync", "heter", "downpour"].contains(&own.worker_name()) {
        warn(own.thread_barrier, "trainer.thread_barrier", "on this kind of worker");
    }
    if let Some(ranking) = program.ranking() {
        let is_evaluated = desc.has_held_out_rows() || desc.holds_last_items();
        let why = "without eval.holdout, eval.files or eval.last_item, since only an evaluation ranks the catalogue";
        warn(
            !is_evaluated && desc.preset.is_none(),
            &format!("metric `{}`", ranking.metrics[0].name),
            why,
        );
    }
    if let Some(eval) = &desc.eval {
        warn(
            eval.repeats && program.ranking().is_none(),
            "eval.repeats",
            "without a metric of retrieval",
        );
        let why = "beside eval.files, so every row of the dataset is trained on; remove it or set it to 0";
        warn(eval.holdout > Some(0.0) && !eval.files.is_empty(), "eval.holdout", why);
        // Turning the hold-out off on purpose leaves these keys in place.
        warn(eval.by.is_some() && eval.holdout.is_none(), "eval.by", "without eval.holdout");
        warn(
            eval.by.is_some() && eval.holdout.is_some() && !eval.files.is_empty(),
            "eval.by",
            "beside eval.files",
        );
        warn(eval.split.is_some() && eval.by.is_none(), "eval.split", "without eval.by");
        let is_ftrl = desc.optimizer.as_ref().is_some_and(|it| it.kind == OptimizerType::Ftrl);
        warn(
            eval.plateau_factor.is_some() && is_ftrl,
            "eval.plateau_factor",
            "on what FTRL trains",
        );
    }
    if let Some(dump) = &desc.dump {
        let (usual, is_simple) = (DumpDesc::default(), dump.format == DumpFormat::Simple);
        let why = "without dump.format = \"simple\"";
        warn(dump.decimals != usual.decimals && !is_simple, "dump.decimals", why);
        let (has_timeout, why) =
            (dump.converter_timeout != usual.converter_timeout, "without dump.converter");
        warn(has_timeout && dump.converter.is_none(), "dump.converter_timeout", why);
    }
}

/// The op that computes a layer's output, or its activation if it has one.
fn final_op<'a>(model: &'a ModelDesc, name: &str) -> Option<&'a str> {
    let layer = model.layers.iter().find(|layer| layer.name == name)?;
    Some(layer.activation().unwrap_or(&layer.op))
}

fn width_of(program: &Program, name: &str) -> Option<usize> {
    program.find(name).map(|id| program.value_type(id).width())
}

fn layer_problem(
    layer: &LayerDesc,
    model: &ModelDesc,
    program: &Program,
) -> Result<Option<String>> {
    let Some(input) = layer.inputs.first() else { return Ok(None) };
    let (is_single, last) = (width_of(program, input) == Some(1), final_op(model, input));
    let takes_logits = layer.op.ends_with("_cross_entropy");
    let label = if takes_logits { layer.inputs.get(1) } else { None };
    Ok(Some(match (layer.op.as_str(), last) {
        ("softmax", _) if is_single => format!(
            "is always 1: softmax works across the columns of each item, and `{input}` has one; for a probability or a weight, use `sigmoid`, and across a row's items, `sequence_softmax`"
        ),
        ("layer_norm", _) if is_single => {
            format!(
                "is the same for every row: it normalises across columns, and `{input}` has one"
            )
        }
        ("softmax_cross_entropy", _) if is_single => format!(
            "is always 0, as `{input}` has the logit of only one class; use `sigmoid_cross_entropy`"
        ),
        (_, Some(step @ ("sigmoid" | "softmax"))) if takes_logits => format!(
            "takes logits, but `{input}` has been through `{step}` already; give it the value before that"
        ),
        ("sigmoid_cross_entropy", Some("relu")) => format!(
            "takes logits, but `{input}` has been through `relu`, so no prediction can be below 0.5"
        ),
        _ => match label {
            Some(label) if model.pruned(std::slice::from_ref(input))?.1.contains(label) => {
                format!("predicts `{label}` from `{input}`, which itself reads `{label}`")
            }
            _ => return Ok(None),
        },
    }))
}

/// Warnings about metrics that take probabilities, but are given logits.
fn metric_warnings(model: &ModelDesc, program: &Program) -> Vec<String> {
    let is_logit = |name: &String| {
        let mut losses = model.layers.iter().filter(|layer| layer.op.ends_with("_cross_entropy"));
        losses.any(|loss| loss.inputs.first() == Some(name))
            && !matches!(final_op(model, name), Some("sigmoid" | "softmax"))
    };
    let problem = |metric: &MetricDesc| {
        let input = metric.inputs.first().filter(|input| is_logit(input))?;
        let takes_probabilities = match metric.op {
            MetricOp::LogLoss | MetricOp::Calibration | MetricOp::NormalizedEntropy => true,
            MetricOp::Accuracy => width_of(program, input) == Some(1),
            _ => false,
        };
        takes_probabilities.then(|| {
            format!(
                "metric `{}` takes probabilities, but `{input}` holds logits; put a `sigmoid` or `softmax` layer between them",
                metric.name
            )
        })
    };
    model.metrics.iter().filter_map(problem).collect()
}
