//! Merging a partial `[optimizer]` section into the optimizer of the model's preset.

use oxteam_base::config::from_table;
use oxteam_base::{Error, Result};
use toml::{Table, Value};

use super::TrainerDesc;

const RATE: &str = "learning_rate";

/// If the model is a preset and `[optimizer]` lacks `type` or `learning_rate`, fills in the keys
/// that it does not set from the preset's optimizer.
pub(super) fn complete(mut config: Table) -> Result<Table> {
    let has_preset = config.get("model").is_some_and(|model| model.get("preset").is_some());
    let is_partial =
        |own: &&Table| has_preset && !(own.contains_key("type") && own.contains_key(RATE));
    let Some(given) = config.get("optimizer").and_then(Value::as_table).filter(is_partial).cloned()
    else {
        return Ok(config);
    };
    config.remove("optimizer");
    let mut desc: TrainerDesc = from_table(config.clone())?;
    desc.expand_quietly()?;
    let mut all = Table::try_from(&desc.optimizer).map_err(Error::other)?;

    let rate = |keys: &Table| keys.get(RATE).and_then(|it| it.clone().try_into::<f64>().ok());
    // The tables' rates keep their tuned proportion to the layers'.
    let factor = rate(&given).zip(rate(&all)).map_or(1.0, |(given, usual)| given / usual);
    let has_accumulator = |kind: &str| kind == "ftrl" || kind.ends_with("adagrad");
    let keeps_accumulator = given.get("type").and_then(Value::as_str).is_none_or(has_accumulator);
    let stays =
        |key: &str| !given.contains_key(key) && (keeps_accumulator || key != "initial_accumulator");
    let tables = all.get_mut("overrides").and_then(Value::as_table_mut).into_iter().flatten();
    for keys in tables.filter_map(|(_, keys)| keys.as_table_mut()) {
        let scaled = rate(keys).map(|rate| (RATE.to_owned(), Value::Float(rate * factor)));
        keys.retain(|key, _| stays(key));
        keys.extend(scaled);
    }
    all.retain(|key, _| key == "overrides" || stays(key));
    merge(&mut all, given);
    config.insert("optimizer".to_owned(), all.into());
    Ok(config)
}

fn merge(all: &mut Table, given: Table) {
    for (key, value) in given {
        match (all.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(given)) => merge(inner, given),
            (_, value) => _ = all.insert(key, value),
        }
    }
}
