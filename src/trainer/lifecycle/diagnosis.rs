//! Telling the user that a run has learnt nothing, and why that may be.

use oxteam_base::Result;
use oxteam_engine::{Findings, Health, MetricOp, OptimizerDesc, OptimizerType, Program};

use crate::report::Report;
use crate::store::Progress;
use crate::trainer::RunContext;

/// A loss is no better than the base rate's unless it is below this share of it.
const MARGIN: f64 = 0.999;
/// An evaluation on fewer rows is too noisy to overrule training.
const LEAST_HELD_OUT: u64 = 200;
/// A model with this AUC has learnt something, whatever its loss.
const USEFUL_AUC: f64 = 0.6;
const FEW_UPDATES: u64 = 100;
/// Fewer rows than this of the rarer label are too few to learn from.
const FEW_ROWS: u64 = 500;
const LARGE_INPUT: f32 = 100.0;

/// Returns a warning if the trained model shows signs of having learnt nothing. All ranks call it.
pub(super) fn diagnose_model(
    progress: &Progress,
    report: &Report,
    workers: usize,
    context: &RunContext,
) -> Result<Option<String>> {
    let program = &context.program;
    let all = context.all_gather("the check of the model", &progress.health)?;
    let [trained, held_out] = [0, 1].map(|which| {
        let mut total = Health::default();
        all.iter().for_each(|rank| total.merge(&rank[which]));
        total.findings(program)
    });
    // The evaluation is preferred, as it is of the saved model, while training's figures mix many.
    let evaluated = report.best.as_ref().or(report.eval.as_ref());
    let is_held_out = evaluated.is_some()
        && held_out.rows >= LEAST_HELD_OUT
        && held_out.losses.is_some_and(|[_, base]| !is_zero(base));
    let (found, rows) = if is_held_out {
        (&held_out, "on the held-out rows")
    } else {
        (&trained, "at the end of training")
    };
    let failed = found.losses.filter(is_no_better);
    // Sorted rows give a low training loss to a model that only repeats the last label.
    let repeats_label = found.is_sorted && !is_held_out;
    let signs = describe_signs(found, repeats_label);
    if signs.is_empty() {
        return Ok(None);
    }
    let metrics = match evaluated {
        Some(metrics) if is_held_out => metrics,
        _ => &report.train,
    };
    let ranks_rows = found.constant.is_empty()
        && metrics.iter().any(|(name, value)| {
            program.metric_op(name) == Some(MetricOp::Auc) && value >= USEFUL_AUC
        });
    let is_doubtful = signs.len() == 1 && !is_held_out && has_few_of_a_label(&trained);
    let conclusion = match failed {
        _ if repeats_label => "the model may have learnt nothing",
        Some(_) if ranks_rows => "the model ranks rows, but its probabilities are of no use",
        Some(_) if is_doubtful => "the model may have learnt nothing",
        None if found.losses.is_some() || found.constant.is_empty() => {
            "a part of the model has learnt nothing"
        }
        _ => "the model has learnt nothing",
    };
    let cause = likely_cause(&trained, found, failed.is_some() && ranks_rows, workers, context);
    Ok(Some(format!("{conclusion}: {rows}, {}. Likely cause: {cause}", signs.join("; "))))
}

/// Returns a warning if the most popular items would be as good as the model's.
pub(super) fn diagnose_retrieval(report: &Report, program: &Program) -> Option<String> {
    let metrics = report.test.as_ref().or(report.best.as_ref()).or(report.eval.as_ref())?;
    let name = &program.ranking()?.metrics.iter().find(|it| it.op != MetricOp::Coverage)?.name;
    let (own, popular) = (metrics.get(name)?, metrics.of_most_popular()?.get(name)?);
    (own <= popular && popular < 1.0).then(|| {
        format!(
            "the model is no better than recommending the most popular items: its {name} is {own:.4}, and theirs {popular:.4}. Train longer, or check that dataset.history names the right columns"
        )
    })
}

fn describe_signs(found: &Findings, repeats_label: bool) -> Vec<String> {
    let mut signs = Vec::new();
    if !found.dead.is_empty() {
        signs.push(format!("every unit of `{}` is dead (always 0)", found.dead.join("`, `")));
    }
    if !found.constant.is_empty() {
        signs.push(format!("`{}` is the same for every row", found.constant.join("`, `")));
    }
    if let Some([loss, base]) = found.losses.filter(is_no_better) {
        signs.push(format!(
            "the loss is {loss:.4}, no better than the {base:.4} of always predicting the base rate"
        ));
    }
    if repeats_label {
        signs.push("nearly every batch has only one label".to_owned());
    }
    signs
}

fn is_no_better([loss, base]: &[f64; 2]) -> bool {
    *loss >= MARGIN * base
}

fn has_few_of_a_label(trained: &Findings) -> bool {
    trained.rarest_label.is_some_and(|rows| (1..FEW_ROWS).contains(&rows))
}

fn is_zero(loss: f64) -> bool {
    loss < 1e-9
}

/// The first cause that fits, trying the certain ones before the vague ones.
fn likely_cause(
    trained: &Findings,
    found: &Findings,
    is_miscalibrated: bool,
    workers: usize,
    RunContext { desc, program, root, .. }: &RunContext,
) -> String {
    let (options, updates) = (&desc.trainer, root.updates());
    let has_died = !found.dead.is_empty();
    let stale = match (options.worker_name(), options.staleness) {
        ("heter", Some(2..)) => Some("lower trainer.staleness"),
        _ if workers < 3 => None,
        ("downpour", _) => Some("lower trainer.staleness, or use the `sync` worker"),
        ("hogwild", _) => options.plain_hogwild.then_some("remove trainer.plain_hogwild"),
        ("sync" | "heter", _) => None,
        _ => Some("lower dataset.readers, or use a built-in worker"),
    };
    let large = trained.largest_input.as_ref().filter(|(_, size)| *size > LARGE_INPUT);
    let is_fitted = !has_died
        && trained.constant.is_empty()
        && trained.losses.is_some_and(|it| !is_no_better(&it));
    let has_l1 = |it: &OptimizerDesc| it.kind == OptimizerType::Ftrl && it.l1 > Some(0.0);
    let is_shrunk = !found.constant.is_empty() && desc.optimizer.as_ref().is_some_and(has_l1);
    let is_far_off = found.losses.is_some_and(|[loss, base]| loss > 1.1 * base);
    if trained.losses.is_some_and(|[_, base]| is_zero(base)) {
        "every training row has the same label; check the label's column and its `positive` values"
            .to_owned()
    } else if !program.can_learn() {
        "no weight can change; check optimizer.learning_rate and optimizer.frozen".to_owned()
    } else if trained.is_sorted {
        "the training rows are sorted by their label; mix them, or set dataset.in_memory = true and dataset.shuffle = \"local\"".to_owned()
    } else if is_fitted && is_miscalibrated && options.epochs == 1 {
        "the last updates were too large, or the held-out rows have another base rate; lower optimizer.learning_rate or give it a `schedule`, or compare the files".to_owned()
    } else if is_fitted {
        "it fits the training rows, so it has overfitted them, or the held-out rows are unlike them; train fewer epochs, set eval.patience, or compare the files".to_owned()
    } else if let Some(advice) = stale {
        format!("stale gradients, as {workers} workers each update the layers; {advice}")
    } else if let Some((slot, size)) = large {
        format!(
            "the slot `{slot}` has values as large as {size}; give it a `scale` or `log1p = true`"
        )
    } else if updates < FEW_UPDATES && !has_died {
        let key = match options.batches_per_step {
            Some(2..) if options.combines_batches() => "trainer.batches_per_step",
            _ => "dataset.batch_size",
        };
        format!("it has had only {updates} update(s); raise trainer.epochs, or lower {key}")
    } else if is_shrunk {
        "optimizer.l1 has set the weights to 0; lower it".to_owned()
    } else if has_died {
        "the updates are too large; lower optimizer.learning_rate, or set optimizer.warmup_steps"
            .to_owned()
    } else if is_far_off || is_miscalibrated {
        "optimizer.learning_rate is far off; lower it if the loss jumps about, and raise it if the loss is still falling".to_owned()
    } else if has_few_of_a_label(trained) {
        let rows = trained.rarest_label.unwrap_or_default();
        format!(
            "only {rows} rows have the rarer label, which is little to learn from or to judge by; train on more"
        )
    } else {
        "the inputs say nothing about the label, or optimizer.learning_rate is too low; check the slots' columns, and then raise the rate".to_owned()
    }
}
