//! Signs that a model has learnt nothing: dead layers, constant predictions, and a loss that a
//! constant would match.

mod labels;
mod probes;

use std::collections::BTreeMap;

use oxteam_base::{Result, Tensor};
use serde::{Deserialize, Serialize};

use self::labels::{Labels, Order};
pub use self::probes::Probes;
use crate::exec::Scope;
use crate::graph::{Loss, Program, ValueId};

/// No conclusion is drawn from fewer rows than this.
const LEAST_ROWS: u64 = 32;
/// A value counts as dead once it has shown no life for a tenth of the rows, or for this many.
const ENOUGH_ROWS: u64 = 10_000;
/// Predictions are constant if they differ by no more than this share.
const ROUNDING: f32 = 1e-6;

/// What some batches have shown. It describes the end of training: later batches weigh more.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Health {
    layers: BTreeMap<String, Streak>,
    predictions: BTreeMap<String, Streak>,
    /// The rows whose loss is counted, the sum of their weights, and that of their weighted losses.
    rows: u64,
    weight: f64,
    loss: f64,
    /// For each term of the loss.
    labels: Vec<Labels>,
    /// Each slot's largest magnitude, in a sample of the batches.
    inputs: BTreeMap<String, f32>,
}

/// The conclusions from a [`Health`].
#[derive(Debug, Default)]
pub struct Findings {
    /// ReLU layers that gave nothing but 0.
    pub dead: Vec<String>,
    /// Layers that gave the loss the same prediction for every row.
    pub constant: Vec<String>,
    /// The mean loss, and that of the best constant prediction for the same rows.
    pub losses: Option<[f64; 2]>,
    /// The number of rows behind those losses.
    pub rows: u64,
    /// The rows that have the rarer kind of label, in the head that has fewest.
    pub rarest_label: Option<u64>,
    /// The rows come sorted by a label, or in long runs of one.
    pub is_sorted: bool,
    /// The slot with the largest magnitude, and that magnitude.
    pub largest_input: Option<(String, f32)>,
}

impl Health {
    /// Empty, with room for all that the probes of a whole program will show.
    pub fn new(probes: &Probes, program: &Program) -> Self {
        fn by_name<T: Default>(ids: &[ValueId], program: &Program) -> BTreeMap<String, T> {
            ids.iter().map(|id| (program.name(*id).to_owned(), T::default())).collect()
        }
        Self {
            layers: by_name(&probes.layers, program),
            predictions: by_name(&probes.predictions, program),
            labels: probes.heads.iter().map(|head| Labels::new(head, program)).collect(),
            inputs: by_name(&probes.inputs, program),
            ..Self::default()
        }
    }

    /// Counts a batch's mean loss and its labels, in the stage that has them.
    pub fn add_loss(&mut self, probes: &Probes, scope: &Scope, loss: f64) {
        let sources =
            || probes.heads.iter().flat_map(|head| head.weight.iter().chain([&head.label]));
        let has_all = scope.plan().program.loss.is_some() && sources().all(|id| scope.has(*id));
        if probes.heads.is_empty() || !has_all {
            return;
        }
        // With this weight, about the last sixth of a run counts as much as all the rest.
        let (recency, rows) = ((scope.updates() as f64 + 1.0).powi(3), scope.rows());
        self.rows += rows as u64;
        self.weight += recency * rows as f64;
        self.loss += recency * rows as f64 * loss;
        for (labels, head) in self.labels.iter_mut().zip(&probes.heads) {
            labels.add(head, scope, recency);
        }
    }

    /// Looks at a batch's layers, which stand for `rows` rows. On a GPU, this waits for the device.
    pub fn add_layers(&mut self, probes: &Probes, scope: &Scope, rows: u64) -> Result<()> {
        let (program, now) = (scope.plan().program(), scope.updates() + 1);
        let kinds: [(_, _, LifeSign); 2] = [
            (&probes.layers, &mut self.layers, is_active),
            (&probes.predictions, &mut self.predictions, varies),
        ];
        for (ids, streaks, is_alive) in kinds {
            for id in ids.iter().filter(|id| scope.has(**id)) {
                if let Some(alive) = is_alive(&*scope.read(*id)?) {
                    change(streaks, program.name(*id), |streak| streak.add(alive, now, rows));
                }
            }
        }
        Ok(())
    }

    /// Looks at a batch's slots of floats.
    pub fn add_inputs(&mut self, probes: &Probes, scope: &Scope) {
        for id in probes.inputs.iter().filter(|id| scope.has(**id)) {
            let sizes = scope.value(*id).floats().iter().map(|x| x.abs().min(f32::MAX));
            let name = scope.plan().program().name(*id);
            change(&mut self.inputs, name, |largest| *largest = sizes.fold(*largest, f32::max));
        }
    }

    /// Adds what another worker, or a later part of the run, has seen.
    pub fn merge(&mut self, other: &Self) {
        let kinds =
            [(&mut self.layers, &other.layers), (&mut self.predictions, &other.predictions)];
        for (mine, theirs) in kinds {
            theirs.iter().for_each(|(name, streak)| change(mine, name, |own| own.merge(streak)));
        }
        self.rows = self.rows.saturating_add(other.rows);
        (self.weight, self.loss) = (self.weight + other.weight, self.loss + other.loss);
        self.labels.resize_with(self.labels.len().max(other.labels.len()), Labels::default);
        self.labels.iter_mut().zip(&other.labels).for_each(|(mine, theirs)| mine.merge(theirs));
        for (name, size) in &other.inputs {
            change(&mut self.inputs, name, |largest| *largest = largest.max(*size));
        }
    }

    /// `program` is the whole model, not one of its stages.
    pub fn findings(&self, program: &Program) -> Findings {
        let dead = |streaks: &BTreeMap<String, Streak>| {
            let names = streaks.iter().filter(|(_, streak)| streak.is_dead());
            let mut names: Vec<String> = names.map(|(name, _)| name.clone()).collect();
            names.sort_by_key(|name| program.find(name));
            names
        };
        let heads = Probes::new(program).heads;
        let each = heads.iter().zip(&self.labels).map(|(head, labels)| labels.least_loss(head));
        let losses = [self.loss, each.sum()].map(|sum| sum / self.weight);
        let kinds =
            heads.iter().zip(&self.labels).filter(|(head, _)| !matches!(head.loss, Loss::Squared));
        let orders = || kinds.clone().map(|(_, labels)| labels.order);
        let largest = self.inputs.iter().max_by(|a, b| a.1.total_cmp(b.1));
        Findings {
            dead: dead(&self.layers),
            constant: dead(&self.predictions),
            losses: (self.rows >= LEAST_ROWS && losses[1].is_finite()).then_some(losses),
            rows: self.rows,
            rarest_label: orders().map(Order::rarer).min(),
            is_sorted: orders().any(Order::is_sorted),
            largest_input: largest.map(|(name, size)| (name.clone(), *size)),
        }
    }
}

impl Scope {
    fn has(&self, id: ValueId) -> bool {
        self.plan().readable[id.0].is_some()
    }
}

/// Changes an entry, and allocates only if its name is new.
fn change<T: Default>(map: &mut BTreeMap<String, T>, name: &str, change: impl FnOnce(&mut T)) {
    match map.get_mut(name) {
        Some(value) => change(value),
        None => change(map.entry(name.to_owned()).or_default()),
    }
}

/// Whether a batch's value is alive, if that can be told.
type LifeSign = fn(&Tensor) -> Option<bool>;

/// In a healthy model, this and `varies` stop after a few values.
fn is_active(layer: &Tensor) -> Option<bool> {
    (layer.items() > 0).then(|| layer.floats().iter().any(|x| *x != 0.0))
}

fn varies(predictions: &Tensor) -> Option<bool> {
    let (first, others) = predictions.floats().split_at_checked(predictions.width())?;
    let differs = |(x, first): (&f32, &f32)| (x - first).abs() > ROUNDING * first.abs();
    (!others.is_empty()).then(|| others.iter().zip(first.iter().cycle()).any(differs))
}

/// For how long a value has shown no sign of life. Times are counted in updates, from 1.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
struct Streak {
    alive_at: u64,
    dead_since: u64,
    dead_rows: u64,
    rows: u64,
}

impl Streak {
    fn add(&mut self, alive: bool, now: u64, rows: u64) {
        self.merge(&match alive {
            true => Self { alive_at: now, rows, ..Self::default() },
            false => Self { alive_at: 0, dead_since: now, dead_rows: rows, rows },
        });
    }

    fn merge(&mut self, other: &Self) {
        let alive_at = self.alive_at.max(other.alive_at);
        let lasting = [*self, *other].into_iter().filter(|it| it.dead_since > alive_at);
        *self = Self {
            alive_at,
            dead_since: lasting.clone().map(|it| it.dead_since).min().unwrap_or(0),
            dead_rows: lasting.map(|it| it.dead_rows).fold(0, u64::saturating_add),
            rows: self.rows.saturating_add(other.rows),
        };
    }

    fn is_dead(&self) -> bool {
        self.dead_rows >= (self.rows / 10).clamp(LEAST_ROWS, ENOUGH_ROWS)
    }
}
