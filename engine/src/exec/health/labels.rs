//! What the labels say of the loss that a constant would have, and of the order of the rows.

use serde::{Deserialize, Serialize};

use super::probes::Head;
use crate::exec::Scope;
use crate::graph::{Loss, Program};

/// Weighted totals of one head's labels.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Labels {
    weight: f64,
    /// By column, or by class.
    sums: Vec<f64>,
    squares: f64,
    pub order: Order,
}

impl Labels {
    pub fn new(head: &Head, program: &Program) -> Self {
        let width = program.value_type(head.label).width();
        let sums = if let Loss::Classes(count) = head.loss { count } else { width };
        Self { sums: vec![0.0; sums], ..Self::default() }
    }

    pub fn add(&mut self, head: &Head, scope: &Scope, recency: f64) {
        let (labels, weights) = (scope.value(head.label), head.weight.map(|id| scope.value(id)));
        let width = labels.width();
        self.order.add((0..labels.items()).map(|row| labels.number(row * width) > 0.5));
        for row in 0..labels.items() {
            let weight = recency * weights.map_or(1.0, |weights| weights.number(row).into());
            self.weight += weight;
            if let Loss::Classes(_) = head.loss {
                let class = labels.number(row) as usize;
                if let Some(sum) = self.sums.get_mut(class) {
                    *sum += weight;
                }
                continue;
            }
            for (column, sum) in self.sums.iter_mut().enumerate() {
                let label = f64::from(labels.number(row * width + column));
                *sum += weight * label;
                self.squares += weight * label * label;
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        (self.weight, self.squares) = (self.weight + other.weight, self.squares + other.squares);
        self.order.merge(other.order);
        self.sums.resize(self.sums.len().max(other.sums.len()), 0.0);
        self.sums.iter_mut().zip(&other.sums).for_each(|(mine, theirs)| *mine += theirs);
    }

    /// The weighted sum of the losses that the best constant prediction would have had.
    pub fn least_loss(&self, head: &Head) -> f64 {
        let surprise = |share: f64| if share > 0.0 { -share * share.ln() } else { 0.0 };
        let (means, columns) =
            (self.sums.iter().map(|sum| sum / self.weight), self.sums.len() as f64);
        let mean_loss = match head.loss {
            _ if self.weight == 0.0 => 0.0,
            Loss::Binary => means.map(|p| surprise(p) + surprise(1.0 - p)).sum::<f64>() / columns,
            Loss::Classes(_) => means.map(surprise).sum(),
            Loss::Squared => {
                (self.squares / self.weight - means.map(|mean| mean * mean).sum::<f64>()) / columns
            }
        };
        head.factor * self.weight * mean_loss
    }
}

/// Counts of the rows whose label is positive, or any class but the first, and of their neighbours.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(super) struct Order {
    rows: u64,
    positives: u64,
    /// Of neighbours in a batch: all pairs, and those whose labels differ.
    pairs: u64,
    changes: u64,
}

impl Order {
    fn add(&mut self, batch: impl Iterator<Item = bool>) {
        let mut before = None;
        for label in batch {
            (self.rows, self.positives) = (self.rows + 1, self.positives + u64::from(label));
            self.pairs += u64::from(before.is_some());
            self.changes += u64::from(before.replace(label) == Some(!label));
        }
    }

    fn merge(&mut self, other: Self) {
        self.rows = self.rows.saturating_add(other.rows);
        self.positives = self.positives.saturating_add(other.positives);
        self.pairs = self.pairs.saturating_add(other.pairs);
        self.changes = self.changes.saturating_add(other.changes);
    }

    pub fn rarer(self) -> u64 {
        self.positives.min(self.rows.saturating_sub(self.positives))
    }

    /// Whether the label changes a hundredth as often as it would in shuffled rows.
    pub fn is_sorted(self) -> bool {
        let share = self.positives as f64 / self.rows as f64;
        let if_shuffled = self.pairs as f64 * 2.0 * share * (1.0 - share);
        if_shuffled > 100.0 * (self.changes as f64 + 1.0)
    }
}
