//! What a model's inputs were like in training, and how other rows compare with that.

mod check;
mod example;
mod magnitudes;
mod observer;
mod sketch;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::check::{InputCheck, SlotCheck};
use self::magnitudes::Magnitudes;
pub use self::observer::Observer;
pub(crate) use self::observer::RowLookup;
use self::sketch::Sketch;

/// A summary of each slot's values, which does not depend on how workers and ranks shared the rows.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct InputProfile(BTreeMap<String, SlotProfile>);

/// Everything but `ids` counts only the sampled batches.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
struct SlotProfile {
    rows: u64,
    /// Rows with no value, or with only the slot's `default`.
    missing: u64,
    /// The number of floats in the other rows.
    values: u64,
    /// The floats that were far outside the training's range.
    outside: u64,
    /// The least and the greatest float, after the slot's transform.
    range: Option<[f32; 2]>,
    /// The floats' magnitudes before the transform.
    magnitudes: Magnitudes,
    ids: Sketch,
}

impl SlotProfile {
    fn add(&mut self, other: &Self) {
        (self.rows, self.missing) = (self.rows + other.rows, self.missing + other.missing);
        (self.values, self.outside) = (self.values + other.values, self.outside + other.outside);
        self.range = union(self.range, other.range);
        self.magnitudes.add(&other.magnitudes);
        self.ids.merge(&other.ids, u64::saturating_add);
    }

    /// The range, widened by a quarter on each side. A value beyond that counts as far outside.
    fn tolerated(&self) -> Option<[f32; 2]> {
        let [low, high] = self.range.filter(|[low, high]| low < high)?;
        Some([low - (high - low) / 4.0, high + (high - low) / 4.0])
    }
}

fn union(a: Option<[f32; 2]>, b: Option<[f32; 2]>) -> Option<[f32; 2]> {
    // Adding 0 turns -0 into 0, between which `min` may choose either.
    let both = a.into_iter().chain(b).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
    both.map(|range| range.map(|x| x + 0.0))
}

impl InputProfile {
    /// Whether it covers no rows.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Leaves out the slots that have just one value both here and in `earlier`, as a column does that
    /// names its rows' hour or day. Some late rows may have another id.
    pub fn drop_constants(&mut self, earlier: &Self) {
        let is_constant = |slot: &SlotProfile| {
            slot.missing <= slot.rows / 10
                && slot.range.map_or(slot.ids.is_dominated(), |[low, high]| low == high)
        };
        self.0.retain(|name, slot| {
            !(is_constant(slot) && earlier.0.get(name).is_none_or(is_constant))
        });
    }

    /// Adds other rows of the same pass.
    pub fn add(&mut self, other: &Self) {
        for (name, slot) in &other.0 {
            self.0.entry(name.clone()).or_default().add(slot);
        }
    }

    /// The profile of a model that has been trained further on the rows of `later`. Those may be
    /// the same rows again, so the counts of ids are not summed.
    #[must_use]
    pub fn followed_by(&self, later: &Self) -> Self {
        let mut both = self.clone();
        for (name, later) in &later.0 {
            let slot = both.0.entry(name.clone()).or_default();
            slot.ids.merge(&later.ids, u64::max);
            slot.range = union(slot.range, later.range);
            slot.magnitudes = later.magnitudes.clone();
            (slot.rows, slot.missing, slot.values) = (later.rows, later.missing, later.values);
        }
        both
    }
}
