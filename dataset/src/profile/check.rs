//! Judging whether rows are like those that a model was trained on.

use oxteam_base::Origin;
use serde::Serialize;

use super::example::{Example, rounded};
use super::observer::SlotObserver;
use super::sketch::Novelty;
use super::{InputProfile, Observer, SlotProfile};
use crate::features::KeyCounts;

/// A share is far off only if it exceeds the training's by this much.
const GAP: f64 = 0.3;
/// A difference is significant if the odds of it by chance are below `exp(-EVIDENCE)`.
const EVIDENCE: f64 = 8.0;
/// A change of spelling is reported once it affects this share of the rows.
const RESPELT: f64 = 0.05;

/// How some rows compare with those that a model was trained on.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct InputCheck {
    /// The counts of each input that has been seen and that the model has a profile of.
    pub slots: Vec<SlotCheck>,
    /// A sentence for each input that is far off, and for lines that seem not to be rows.
    pub warnings: Vec<String>,
    /// For each join, how many of the rows' keys its table lacks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub joins: Vec<KeyCounts>,
}

/// The counts of one input. Beyond the first 32,768 rows, they are estimated from a sample.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SlotCheck {
    /// The slot's name.
    pub name: String,
    /// The rows that were looked at.
    pub rows: u64,
    /// The share of them with no value, or with the slot's `default`.
    pub missing: f64,
    /// That share in training.
    pub missing_in_training: f64,
    /// The share of the ids that training never met. It is `None` for floats, and with too few rows
    /// to tell.
    pub new_ids: Option<f64>,
    /// How often an id was new at the end of training.
    pub new_ids_in_training: Option<f64>,
    /// The share of the floats that are far outside the training's range.
    pub out_of_range: Option<f64>,
    /// That range, as a file would have it.
    pub range_in_training: Option<(f64, f64)>,
    /// Whether one of the shares is much larger than in training, and not by chance.
    pub is_far_off: bool,
}

impl Observer {
    /// Compares `seen`, the profile of all ranks' rows, with the training's. `reread` fetches the
    /// text of a row that was in memory.
    pub fn check(
        &self,
        seen: &InputProfile,
        reread: &dyn Fn(Origin) -> Option<Vec<u8>>,
    ) -> InputCheck {
        let mut check = InputCheck::default();
        for slot in &self.slots {
            if let (Some(trained), Some(seen)) = (&slot.trained, seen.0.get(&slot.field.name)) {
                let (counts, problem) = slot.judge(trained, seen, reread);
                check.warnings.extend(problem.map(|it| format!("slot `{}`: {it}", counts.name)));
                check.slots.push(counts);
            }
        }
        if let (Some(line), []) = (&*self.header.lock(), &check.warnings[..]) {
            check.warnings.push(format!("{line}; if it is a header, set dataset.skip_lines = 1"));
        }
        if let (count, Some((_, place))) = &*self.blank.lock() {
            check.warnings.push(format!(
                "{count} line(s) of nothing but separators were scored as rows with every value missing, the first at {place}; remove them if they are no rows"
            ));
        }
        check
    }
}

impl SlotObserver {
    fn judge(
        &self,
        trained: &SlotProfile,
        seen: &SlotProfile,
        reread: &dyn Fn(Origin) -> Option<Vec<u8>>,
    ) -> (SlotCheck, Option<String>) {
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let novelty = seen.ids.novelty(&trained.ids);
        let range = trained.range.map(|range| range.map(|x| self.field.transform.undo(x)));
        let mut counts = SlotCheck {
            name: self.field.name.clone(),
            rows: seen.rows,
            missing: share(seen.missing, seen.rows),
            missing_in_training: share(trained.missing, trained.rows),
            new_ids: novelty.as_ref().map(|novelty| novelty.share),
            new_ids_in_training: novelty.as_ref().map(|novelty| novelty.expected),
            out_of_range: range.map(|_| share(seen.outside, seen.values)),
            range_in_training: range.map(|[a, b]| (a.min(b), a.max(b))),
            is_far_off: false,
        };
        let examples = self.seen.lock();
        let such_as = |example: &Option<Example>| {
            let described = example.as_ref().map(|it| it.describe(&self.field, reread));
            described.map_or(String::new(), |text| format!(", such as {text}"))
        };
        // What training never had is given the odds of once in twice as many rows.
        let rare = |whole: u64| 0.5 / (whole + 1) as f64;
        let usual = counts.missing_in_training;
        // A column that is mostly missing in training cannot rise by the whole `GAP`.
        let gap = GAP.min(0.95 * (1.0 - usual));
        let is_lost = counts.missing > usual + gap
            && is_unlikely(counts.missing, usual.max(rare(trained.rows)), seen.rows);
        let problem = if is_lost {
            Some(format!(
                "{} of the rows have no value{}{}, against {} in training; check the column's name and place",
                percent(counts.missing),
                if self.field.has_default() { " or the slot's `default`" } else { "" },
                such_as(&examples.missing),
                percent(usual)
            ))
        } else if let Some(new) = novelty.filter(|it| {
            is_far_above(it.share, it.expected, it.distinct) || is_respelt(it, seen.rows)
        }) {
            Some(format!(
                "{} of the values are new to the model{}, against {} at the end of training; check the column's spelling and place",
                percent(new.share),
                such_as(&examples.unusual),
                percent(new.expected)
            ))
        } else if let Some((outside, (low, high))) =
            counts.out_of_range.zip(counts.range_in_training)
            && is_far_above(outside, rare(trained.rows), seen.rows - seen.missing)
        {
            Some(format!(
                "{} of the values are far outside the training's range of {} to {}{}; check the column's unit and place",
                percent(outside),
                rounded(low),
                rounded(high),
                such_as(&examples.unusual)
            ))
        } else if let Some((outside, [low, high])) = rescaled(trained, seen) {
            Some(format!(
                "{} of the values other than 0 are not between {} and {} in size{}, though most of the training's were; check the column's unit and place",
                percent(outside),
                rounded(low),
                rounded(high),
                such_as(&examples.rescaled)
            ))
        } else {
            None
        };
        counts.is_far_off = problem.is_some();
        (counts, problem)
    }
}

/// Whether new values have replaced old ones, as when `Yes` has become `yes`.
fn is_respelt(new: &Novelty, rows: u64) -> bool {
    new.share > new.expected + RESPELT
        && new.vanished.is_some_and(|gone| 2.0 * gone > new.share && gone * rows as f64 > EVIDENCE)
        // Rows that all have one value may come from one request, which says little.
        && new.distinct > 1
}

/// If far too many floats are unusually large or small: their share, and the usual bounds.
fn rescaled(trained: &SlotProfile, seen: &SlotProfile) -> Option<(f64, [f64; 2])> {
    // The rows of one request repeat one user's number, which may be unusual by chance.
    seen.range.filter(|[low, high]| low < high)?;
    let usual = trained.magnitudes.usual()?;
    let [before, now] = [trained, seen].map(|it| it.magnitudes.share_outside(&usual));
    let trials = seen.magnitudes.count().min(trained.magnitudes.count()).min(seen.rows);
    let bounds = [*usual.start(), usual.end() + 1].map(|exponent| 2f64.powi(exponent));
    is_far_above(now, before.max(0.1), trials).then_some((now, bounds))
}

fn is_far_above(share: f64, usual: f64, trials: u64) -> bool {
    share > usual + GAP && is_unlikely(share, usual, trials)
}

/// Whether `share` of so many independent `trials` is significant, by the Chernoff bound.
fn is_unlikely(share: f64, usual: f64, trials: u64) -> bool {
    let term = |p: f64, q: f64| if p > 0.0 { p * (p / q).ln() } else { 0.0 };
    let divergence = term(share, usual) + term(1.0 - share, 1.0 - usual);
    divergence * trials as f64 > EVIDENCE
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
