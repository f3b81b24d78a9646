//! `oxteam importance`: how much worse a model scores when a slot's values are shuffled.

use indicatif::ProgressBar;
use oxteam::{Error, Metrics, MultiTrainer, Result, SlotType, TrainerDesc};
use oxteam_base::names;
use serde_json::json;

use crate::console;
use crate::run::ConfigArgs;

#[derive(clap::Args)]
pub struct ImportanceArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// Only these slots; by default all that model.outputs depend on
    #[arg(long, value_name = "SLOT", num_args = 1.., value_delimiter = ',')]
    slots: Vec<String>,
    /// Print the scores as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &ImportanceArgs) -> Result<()> {
    console::init_logging_around(&ProgressBar::hidden(), true, None);
    let mut desc = args.config.read()?.expanded()?;
    if desc.dataset.history.is_some() {
        return Err(Error::config(
            "importance cannot shuffle the slots of a log with [dataset.history]; train without a slot, and use `oxteam compare`",
        ));
    }
    let in_use = slots_in_use(&desc)?;
    let check = |name: &str| {
        if in_use.iter().any(|slot| slot == name) {
            return Ok(name.to_owned());
        }
        let nearest = names::suggest(name, &in_use);
        Err(Error::config(format!("the model reads no slot `{name}`; {nearest}")))
    };
    let mut slots = in_use.clone();
    if !args.slots.is_empty() {
        slots = names::resolve(&args.slots, "--slots", check)?;
    }
    let has_eval = desc.has_held_out_rows();
    let saved = desc.trainer.output.take().map(|output| output.join("model"));
    desc.trainer.init_from =
        desc.trainer
            .init_from
            .or(saved
                .filter(|model| model.exists() || oxteam_base::stream::scheme_of(model).is_some()));
    if desc.trainer.init_from.is_none() {
        return Err(Error::config(
            "there are no weights to score with; train with trainer.output first, or set trainer.init_from",
        ));
    }
    (desc.optimizer, desc.dump, desc.trainer.resume) = (None, None, false);
    (desc.dataset.in_memory, desc.dataset.slots_shuffle, desc.dataset.rejects) =
        (true, Vec::new(), None);

    let mut trainer = MultiTrainer::new(desc)?;
    let mut score = |slots: &[String]| {
        trainer.slots_shuffle(slots)?;
        if has_eval { trainer.evaluate() } else { trainer.infer().map(|report| report.train) }
    };
    let intact = score(&[])?;
    let mut shuffled = Vec::new();
    for slot in &slots {
        shuffled.push((slot.as_str(), score(std::slice::from_ref(slot))?));
    }
    shuffled.sort_by(|a, b| b.1.loss.unwrap_or(0.0).total_cmp(&a.1.loss.unwrap_or(0.0)));
    if args.json {
        let entry =
            |(slot, metrics): &(&str, Metrics)| json!({ "slot": slot, "shuffled": metrics });
        let slots: Vec<_> = shuffled.iter().map(entry).collect();
        return console::print(&json!({ "intact": intact, "slots": slots }).to_string());
    }
    console::print(&table(&intact, &shuffled))
}

fn slots_in_use(desc: &TrainerDesc) -> Result<Vec<String>> {
    let model = desc.model.as_ref().filter(|model| model.loss.is_some());
    let model = model.ok_or_else(|| {
        Error::config("slots are ranked by the loss; the config needs a model.loss")
    })?;
    let ends = if model.outputs.is_empty() { model.loss.as_slice() } else { &model.outputs };
    let is_feature = |kind| matches!(kind, SlotType::Id | SlotType::Category | SlotType::Float);
    let features = desc.dataset.slots.iter().filter(|slot| is_feature(slot.kind));
    let mut slots =
        features.map(|slot| names::expand(&slot.name)).collect::<Result<Vec<_>>>()?.concat();
    let (_, used) = model.pruned(ends)?;
    slots.retain(|slot| used.contains(slot));
    Ok(slots)
}

fn table(intact: &Metrics, shuffled: &[(&str, Metrics)]) -> String {
    let (names, values): (Vec<&str>, Vec<f64>) = intact.with_loss().unzip();
    let first = shuffled.iter().map(|(slot, _)| slot.chars().count()).fold(8, usize::max);
    let line = |title: &str, cells: Vec<String>| {
        let pad = |(cell, name): (&String, &&str)| format!("  {cell:>0$}", name.len().max(10));
        format!("{title:first$}{}", cells.iter().zip(&names).map(pad).collect::<String>())
    };
    let rows = intact.rows;
    let mut lines = vec![
        format!(
            "{rows} rows; each slot's line is the change when its values are shuffled among them"
        ),
        line("", names.iter().map(ToString::to_string).collect()),
        line("(intact)", values.iter().map(|value| format!("{value:.5}")).collect()),
    ];
    for (slot, metrics) in shuffled {
        let changes = metrics.with_loss().zip(&values).map(|((_, new), old)| new - old);
        lines.push(line(slot, changes.map(|change| format!("{change:+.5}")).collect()));
    }
    lines.join("\n")
}
