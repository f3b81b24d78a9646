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

/// A summary of each slot's values. It is the same however the rows were shared among workers and ranks.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct InputProfile(BTreeMap<String, SlotProfile>);

/// All but `ids` is over the sampled batches.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
struct SlotProfile {
    rows: u64,
    /// Rows with no value, or with only the slot's `default`.
    missing: u64,
    /// The floats of the other rows.
    values: u64,
    /// Those that were far outside the range of the profile that they were compared with.
    outside: u64,
    /// Of the floats, after their transform.
    range: Option<[f32; 2]>,
    /// Of the floats, as the file has them.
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

    /// What lies beyond is far outside its range.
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
    /// Whether it is of no rows.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds other rows of the same pass.
    pub fn add(&mut self, other: &Self) {
        for (name, slot) in &other.0 {
            self.0.entry(name.clone()).or_default().add(slot);
        }
    }

    /// That of a model which has been trained further on the rows of `later`. They may be the same
    /// rows again, so ids' counts are not summed.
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
