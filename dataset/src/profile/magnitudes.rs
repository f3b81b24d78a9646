//! The usual order of magnitude of a slot's floats, which a few outliers do not change.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Exponents are clamped to this range.
const EXPONENTS: RangeInclusive<i32> = -64..=63;
/// The usual magnitudes leave out the smallest and the largest `1 / TAIL` of the values.
const TAIL: u64 = 20;

/// A histogram of binary exponents. Zeros are left out, since they are the same in any unit.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct Magnitudes(BTreeMap<i32, u64>);

pub(super) fn exponent(x: f64) -> i32 {
    ((x.abs().to_bits() >> 52) as i32 - 1023).clamp(*EXPONENTS.start(), *EXPONENTS.end())
}

impl Magnitudes {
    pub fn of(exponents: &[i32]) -> Self {
        let mut counts = [0; (*EXPONENTS.end() - *EXPONENTS.start()) as usize + 1];
        exponents.iter().for_each(|exponent| counts[(exponent - EXPONENTS.start()) as usize] += 1);
        Self(EXPONENTS.zip(counts).filter(|(_, count)| *count > 0).collect())
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(exponent, count)| *self.0.entry(*exponent).or_default() += count);
    }

    pub fn count(&self) -> u64 {
        self.0.values().sum()
    }

    /// The range of exponents without the two tails, widened by one at each end.
    pub fn usual(&self) -> Option<RangeInclusive<i32>> {
        let tail = self.count() / TAIL;
        Some(first_past(tail, self.0.iter())? - 1..=first_past(tail, self.0.iter().rev())? + 1)
    }

    pub fn share_outside(&self, exponents: &RangeInclusive<i32>) -> f64 {
        let inside: u64 = self.0.range(exponents.clone()).map(|(_, count)| count).sum();
        (self.count() - inside) as f64 / self.count().max(1) as f64
    }
}

/// The exponent of the value that comes after so many `values`, in the order of `bins`.
fn first_past<'a>(values: u64, mut bins: impl Iterator<Item = (&'a i32, &'a u64)>) -> Option<i32> {
    let mut passed = 0;
    bins.find_map(|(exponent, count)| {
        passed += count;
        (passed > values).then_some(*exponent)
    })
}
