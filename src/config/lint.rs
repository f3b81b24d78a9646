//! Settings that have no effect, and models that cannot be what was meant. Configs with them have
//! always run, so they get warnings.

use oxteam_base::{Result, names};
use oxteam_dataset::{DatasetDesc, Format, OnBadRow, Shuffle, SlotDesc, SlotType};
use oxteam_dump::{DumpDesc, DumpFormat};
use oxteam_engine::{LayerDesc, MetricDesc, MetricOp, ModelDesc, Preset, Program};

use super::desc::TrainerDesc;
use super::options::TrainerOptions;

/// Of a description whose preset has been written out as `program`.
pub(crate) fn config_warnings(desc: &TrainerDesc, program: &Program) -> Result<Vec<String>> {
    let mut found = Vec::new();
    let keys = [of_dataset(&desc.dataset), of_run(desc)].concat();
    for (key, _, why) in keys.into_iter().filter(|(_, is_ignored, _)| *is_ignored) {
        found.push(format!("{key} has no effect {why}"));
    }
    if let Some(optimizer) = &desc.optimizer {
        let keys = program.ignored_optimizer_keys(optimizer)?.into_iter();
        found.extend(keys.map(|(key, why)| format!("optimizer.{key} has no effect: {why}")));
    }
    if let Some(model) = &desc.model {
        for layer in &model.layers {
            let problem = of_layer(layer, model, program)?;
            found.extend(problem.map(|problem| format!("layer `{}` {problem}", layer.name)));
        }
        found.extend(of_metrics(model, program));
    }
    Ok(found)
}

/// Of a description that still has its preset.
pub(crate) fn preset_warnings(desc: &TrainerDesc) -> Vec<String> {
    let Some(ModelDesc { preset: Some(preset), settings, .. }) = &desc.model else {
        return Vec::new();
    };
    let unused = settings.unused_by(*preset);
    let mut found: Vec<String> = unused
        .map(|key| format!("model.settings.{key} has no effect on this preset and task"))
        .collect();
    let namespace = |name: &String| {
        let has_it = |slot: &&SlotDesc| names::expand(&slot.name).is_ok_and(|it| it.contains(name));
        let slot =
            desc.dataset.slots.iter().find(has_it).filter(|it| it.kind == SlotType::Category);
        slot.map(|slot| slot.namespace.clone().unwrap_or(name.clone()))
    };
    if let (Preset::Din, Some(history), Some(target)) =
        (preset, &settings.history, &settings.target)
        && namespace(history) != namespace(target)
    {
        found.push(format!(
            "an item has one id in `{history}` and another in `{target}`, so attention cannot match them; give both slots the same type and `namespace`"
        ));
    }
    found
}

/// A key, whether it is set and ignored, and how the sentence goes on.
type Finding = (&'static str, bool, &'static str);

fn of_dataset(own: &DatasetDesc) -> Vec<Finding> {
    let usual = DatasetDesc::default();
    let has_buffer = own.shuffle_buffer != usual.shuffle_buffer;
    let (fails, has_cells) =
        (own.on_bad_row == OnBadRow::Fail, matches!(own.format, Format::Csv | Format::Tsv));
    let (unless_skipping, unless_cells) = ("without on_bad_row = \"skip\"", "outside CSV and TSV");
    vec![
        (
            "dataset.shuffle_buffer",
            has_buffer && own.shuffle == Shuffle::None,
            "without dataset.shuffle",
        ),
        (
            "dataset.shuffle_buffer",
            has_buffer && own.shuffle != Shuffle::None && own.in_memory,
            "in memory, where all rows are mixed",
        ),
        (
            "dataset.merge_size",
            own.merge_size != usual.merge_size && !own.merge_by_lineid,
            "without dataset.merge_by_lineid",
        ),
        (
            "dataset.pipe_timeout",
            own.pipe_timeout != usual.pipe_timeout && own.pipe_command.is_none(),
            "without dataset.pipe_command",
        ),
        (
            "dataset.max_bad_share",
            own.max_bad_share != usual.max_bad_share && fails,
            unless_skipping,
        ),
        ("dataset.rejects", own.rejects.is_some() && fails, unless_skipping),
        ("dataset.quotes", own.quotes != usual.quotes && !has_cells, unless_cells),
    ]
}

fn of_run(desc: &TrainerDesc) -> Vec<Finding> {
    let (own, usual) = (&desc.trainer, TrainerOptions::default());
    let (dump, usual_dump) = (desc.dump.clone().unwrap_or_default(), DumpDesc::default());
    let eval = desc.eval.clone().unwrap_or_default();
    let devices = desc.model.iter().flat_map(|model| &model.layers).flat_map(|it| &it.device);
    let has_gpu = devices.chain([&own.device]).any(|device| !device.starts_with("cpu"));
    vec![
        ("trainer.tf32", own.tf32 && !has_gpu, "on the CPU"),
        (
            "trainer.print_period",
            own.print_period != usual.print_period && own.fetch.is_empty(),
            "without trainer.fetch",
        ),
        (
            "trainer.log_every",
            own.log_every.is_some() && own.output.is_none(),
            "without trainer.output",
        ),
        (
            "trainer.thread_barrier",
            own.thread_barrier && ["sync", "heter"].contains(&own.worker_name()),
            "on this kind of worker",
        ),
        (
            "eval.holdout",
            eval.holdout.is_some_and(|share| share > 0.0) && !eval.files.is_empty(),
            "beside eval.files, so every row of the dataset is trained on; remove it or set it to 0",
        ),
        (
            "dump.decimals",
            dump.decimals != usual_dump.decimals && dump.format != DumpFormat::Simple,
            "without dump.format = \"simple\"",
        ),
        (
            "dump.converter_timeout",
            dump.converter_timeout != usual_dump.converter_timeout && dump.converter.is_none(),
            "without dump.converter",
        ),
    ]
}

/// The op or activation that has the last word on a value.
fn last_step<'a>(model: &'a ModelDesc, name: &str) -> Option<&'a str> {
    let layer = model.layers.iter().find(|layer| layer.name == name)?;
    Some(layer.activation().unwrap_or(&layer.op))
}

fn width_of(program: &Program, name: &str) -> Option<usize> {
    program.find(name).map(|id| program.value_type(id).width())
}

fn of_layer(layer: &LayerDesc, model: &ModelDesc, program: &Program) -> Result<Option<String>> {
    let Some(input) = layer.inputs.first() else { return Ok(None) };
    let (is_single, last) = (width_of(program, input) == Some(1), last_step(model, input));
    let takes_logits = layer.op.ends_with("_cross_entropy");
    let label = layer.inputs.get(1).filter(|_| takes_logits);
    Ok(Some(match (layer.op.as_str(), last) {
        ("softmax", _) if is_single => format!(
            "is always 1: softmax works across the columns of each item, and `{input}` has one; for a probability or a weight, use `sigmoid`"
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

/// Those that take probabilities, and are given logits.
fn of_metrics(model: &ModelDesc, program: &Program) -> Vec<String> {
    let is_logit = |name: &String| {
        let mut losses = model.layers.iter().filter(|layer| layer.op.ends_with("_cross_entropy"));
        losses.any(|loss| loss.inputs.first() == Some(name))
            && !matches!(last_step(model, name), Some("sigmoid" | "softmax"))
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
