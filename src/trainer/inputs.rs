//! Profiling the rows of a run, to compare them with those that the model was trained on.

use std::collections::HashSet;

use oxteam_base::{Cancel, Result};
use oxteam_dataset::{Dataset, InputProfile, Observer, Schema};

use super::RunContext;
use crate::config::TrainerDesc;
use crate::report::truncate_warnings;
use crate::store::InferenceModel;

/// An observer of the slots that the model's outputs need, or `None` if there is nothing to check.
pub(super) fn observer(
    desc: &TrainerDesc,
    schema: &Schema,
    trained: &InputProfile,
) -> Result<Option<Observer>> {
    // Shuffling a slot leaves its values as they were, so it would only repeat the same warnings.
    if desc.model.is_none() || (!desc.dataset.slots_shuffle.is_empty() && !trained.is_empty()) {
        return Ok(None);
    }
    let inputs = scored_slots(desc)?;
    Ok(Some(Observer::new(schema, trained, |name| inputs.contains(name))))
}

/// The slots that the model's outputs need.
pub(super) fn scored_slots(desc: &TrainerDesc) -> Result<HashSet<String>> {
    Ok(Schema::new(&InferenceModel::of(desc, &[])?.dataset)?
        .used_names()
        .map(str::to_owned)
        .collect())
}

/// Adds to `profile` what all ranks' observers have seen since the last call.
pub(super) fn collect(
    observer: &Observer,
    profile: &mut InputProfile,
    context: &RunContext,
) -> Result<()> {
    let all = context.all_gather("the profile of the inputs", &observer.take_profile())?;
    all.iter().for_each(|own| profile.add(own));
    Ok(())
}

/// The drift warnings about the rows of `dataset`, which the messages call `name`.
pub(super) fn warnings(
    name: &str,
    observer: &Observer,
    seen: &InputProfile,
    dataset: &Dataset,
    cancel: &Cancel,
) -> Vec<String> {
    let found = observer.check(seen, &|origin| dataset.reread(origin, cancel)).warnings;
    truncate_warnings(found).iter().map(|warning| format!("in {name}, {warning}")).collect()
}
