//! DeLong's test of the difference between two AUCs on the same rows.

use oxteam_base::{Error, Result};
use serde::Serialize;

/// 95% of a normal distribution lies within this many deviations of its mean.
const DEVIATIONS: f64 = 1.96;
pub(super) const OTHER_ROWS: &str = "the two runs have different held-out rows";

/// Each row's label, and the share of the other class's rows that it is ranked rightly against. Either
/// class's mean of those shares is the AUC.
pub(super) struct Placements(Vec<(bool, f64)>);

#[derive(Debug, Serialize)]
pub(super) struct AucDifference {
    pub difference: f64,
    /// Half the width of its 95% confidence interval.
    pub margin: f64,
    pub beyond_noise: bool,
}

impl Placements {
    /// From each row's label and score.
    pub fn new(rows: &[(bool, f32)]) -> Self {
        let count = |rows: &mut dyn Iterator<Item = &(bool, f32)>| {
            rows.fold(
                [0.0; 2],
                |[no, yes], (label, _)| if *label { [no, yes + 1.0] } else { [no + 1.0, yes] },
            )
        };
        let mut order = Vec::from_iter(0..rows.len());
        order.sort_unstable_by(|a, b| rows[*a].1.total_cmp(&rows[*b].1));
        let (all, mut below) = (count(&mut rows.iter()), [0.0; 2]);
        let mut placements = vec![(false, 0.0); rows.len()];
        for tied in order.chunk_by(|a, b| rows[*a].1 == rows[*b].1) {
            let here = count(&mut tied.iter().map(|at| &rows[*at]));
            let [negatives, positives] = [0, 1].map(|it| (below[it] + here[it] / 2.0) / all[it]);
            for &at in tied {
                placements[at] =
                    if rows[at].0 { (true, negatives) } else { (false, 1.0 - positives) };
            }
            below = [below[0] + here[0], below[1] + here[1]];
        }
        Self(placements)
    }

    pub fn auc(&self) -> f64 {
        mean_and_error(self.0.iter().filter(|(label, _)| *label).map(|(_, share)| *share)).0
    }

    pub fn minus(&self, other: &Self) -> Result<AucDifference> {
        let pairs = self.0.iter().zip(&other.0);
        if self.0.len() != other.0.len() || pairs.clone().any(|(a, b)| a.0 != b.0) {
            return Err(Error::other(OTHER_ROWS));
        }
        let [(_, of_negatives), (difference, of_positives)] = [false, true].map(|class| {
            mean_and_error(pairs.clone().filter(move |(a, _)| a.0 == class).map(|(a, b)| a.1 - b.1))
        });
        let margin = DEVIATIONS * (of_negatives + of_positives).sqrt();
        if !margin.is_finite() {
            return Err(Error::other("it takes two held-out rows of each class"));
        }
        Ok(AucDifference { difference, margin, beyond_noise: difference.abs() > margin })
    }
}

/// The mean, and the variance of that estimate.
fn mean_and_error(values: impl Iterator<Item = f64> + Clone) -> (f64, f64) {
    let count = values.clone().count() as f64;
    let mean = values.clone().sum::<f64>() / count;
    (mean, values.map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0) / count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_count_half() {
        let rows = [(true, 0.9), (false, 0.5), (true, 0.5), (false, -0.0), (true, 0.0)];
        assert!((Placements::new(&rows).auc() - 4.0 / 6.0).abs() < 1e-12);
    }

    #[test]
    fn equally_good_models_differ_beyond_noise_one_time_in_twenty() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut is_beyond_noise = |second_signal: f32| {
            let rows = Vec::from_iter((0..300).map(|n| (n % 4 == 0, 3.0 * rng.f32())));
            let [first, second] = [1.0, second_signal].map(|signal| {
                let score = |&(label, shared): &(bool, f32)| {
                    (label, signal * f32::from(label) + shared + rng.f32())
                };
                Placements::new(&Vec::from_iter(rows.iter().map(score)))
            });
            second.minus(&first).unwrap().beyond_noise
        };
        let [equal, better] =
            [1.0, 1.4].map(|it| (0..1000).filter(|_| is_beyond_noise(it)).count());
        assert!((30..=70).contains(&equal) && better > 950, "{equal}, {better}");
    }
}
