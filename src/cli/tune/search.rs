//! Choosing the next trial's settings, and which trials to give up on.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::space::{Settings, Space};

/// The first trials are drawn from the whole space, and so is one in four of the later ones.
const FIRST_TRIALS: usize = 6;
/// The others start from one of this many best trials.
pub const LEADERS: usize = 3;
/// A trial is measured only against at least this many others.
const FEWEST_RIVALS: usize = 3;

/// A line of `trials.jsonl`.
#[derive(Deserialize, Serialize)]
pub struct Trial {
    /// From 1.
    pub number: usize,
    pub settings: Settings,
    /// The metric of the model that it has saved, and a number that is higher if that is better.
    pub score: Option<(f64, f64)>,
    /// The highest such number so far, after each epoch.
    pub merits: Vec<f64>,
    /// Why it has no score.
    pub ending: Option<String>,
    pub has_failed: bool,
    pub seconds: f64,
}

/// The trials with a score, the best first.
pub fn ranked(trials: &[Trial]) -> Vec<&Trial> {
    let merit = |trial: &Trial| trial.score.map_or(f64::MIN, |(_, merit)| merit);
    let mut scored = Vec::from_iter(trials.iter().filter(|trial| trial.score.is_some()));
    scored.sort_by(|a, b| merit(b).total_cmp(&merit(a)));
    scored
}

/// `None` once the space has nothing new. It depends only on its arguments, so a resumed search
/// goes on as an unbroken one would.
pub fn next_settings(space: &Space, trials: &[Trial], seed: u64) -> Option<Settings> {
    if trials.is_empty() {
        return Some(Settings::new());
    }
    let mut rng = Rng::with_seed(oxteam_base::mix64(seed) ^ trials.len() as u64);
    let leaders = Vec::from_iter(ranked(trials).into_iter().take(LEADERS));
    let draw = |_| match rng.choice(&leaders) {
        Some(leader) if trials.len() >= FIRST_TRIALS && rng.u8(..4) > 0 => {
            space.draw_near(&leader.settings, &mut rng)
        }
        _ => space.draw(&mut rng),
    };
    (0..10_000).map(draw).find(|settings| trials.iter().all(|trial| trial.settings != *settings))
}

/// For each epoch, the merit below which a trial is stopped: the median of the earlier trials'.
/// The first quarter of the best trial's epochs has none, so that a slow start is forgiven.
pub fn thresholds(trials: &[Trial]) -> Vec<f64> {
    let grace = ranked(trials).first().map_or(0, |best| best.merits.len() / 4);
    let threshold = |epoch: usize| {
        let mut rivals = Vec::from_iter(trials.iter().filter_map(|it| it.merits.get(epoch)));
        rivals.sort_by(|a, b| a.total_cmp(b));
        let counts = epoch + 1 >= grace && rivals.len() >= FEWEST_RIVALS;
        if counts { *rivals[(rivals.len() - 1) / 2] } else { f64::MIN }
    };
    (0..trials.iter().map(|trial| trial.merits.len()).max().unwrap_or(0)).map(threshold).collect()
}
