//! Which models and evaluations go with `dataset.history`.

use oxteam_base::config::require;
use oxteam_base::{Error, Result, history as slot_names};
use oxteam_dataset::{HistoryDesc, HistoryTask};
use oxteam_engine::{ModelDesc, Preset, Program};

use super::TrainerDesc;

/// Checks that a preset suits the histories, and tells it their slots.
pub(super) fn connect_history(model: &mut ModelDesc, history: Option<&HistoryDesc>) -> Result<()> {
    let Some(preset) = model.preset else { return Ok(()) };
    let Some(history) = history else {
        let problem = "learns from a log of events; add [dataset.history], as `oxteam init --user --item` does";
        return require(!preset.retrieves(), "model.preset", problem);
    };
    let (task, name) = match preset {
        Preset::Sasrec | Preset::Hstu => (HistoryTask::Sequence, "sequence"),
        Preset::TwoTower => (HistoryTask::Retrieval, "retrieval"),
        _ => (HistoryTask::Ranking, "ranking"),
    };
    require(
        history.task == task,
        "dataset.history.task",
        format!("must be \"{name}\" for this preset"),
    )?;
    if preset.reads_history() {
        let settings = &mut model.settings;
        let is_free = settings.history.is_none() && settings.target.is_none();
        let problem =
            "`history` and `target` come from [dataset.history] for this preset; remove them";
        require(is_free || !preset.retrieves(), "model.settings", problem)?;
        settings.history.get_or_insert(slot_names::history(&history.item));
        settings.target.get_or_insert(history.item.clone());
    }
    Ok(())
}

/// Refuses what needs histories that the dataset does not have.
pub(crate) fn check_history(desc: &TrainerDesc, program: &Program) -> Result<()> {
    let history = desc.dataset.history.as_ref();
    require(
        history.is_some() || !desc.holds_last_items(),
        "eval.last_item",
        "needs [dataset.history]",
    )?;
    let Some(ranking) = program.ranking() else { return Ok(()) };
    let candidates = history.filter(|it| it.retrieves()).map(|it| slot_names::candidates(&it.item));
    if candidates.is_some()
        && program.value_type(ranking.towers[1]).runs_of() == candidates.as_deref()
    {
        return Ok(());
    }
    let problem = format!(
        "`{}` ranks a catalogue, so its second input must be made from the candidates of a [dataset.history] whose task is \"sequence\" or \"retrieval\"",
        ranking.metrics[0].name
    );
    Err(Error::config(problem).at("model.metrics"))
}
