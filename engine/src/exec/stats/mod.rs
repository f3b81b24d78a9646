//! A worker's statistics, which merge to the same bits in any order.

mod auc;
mod exact_sum;
mod fractions;
mod gpu;
mod groups;

use std::collections::BTreeMap;

use oxteam_base::{Cancel, Pool, Result, Tensor};

use self::auc::Auc;
use self::exact_sum::ExactSum;
pub(crate) use self::gpu::MetricBuffers;
use self::groups::{Groups, groups_of};
use crate::desc::MetricOp;
use crate::graph::{MetricSpec, Program, ValueId};

/// Log loss takes a probability as at least this, so that one sure miss stays finite.
const LEAST_PROBABILITY: f64 = 1e-7;

/// In a stored count, this bit says that an optional part follows.
const MORE_FOLLOWS: u64 = 1 << 63;

#[derive(Clone, Default)]
struct Total {
    sum: ExactSum,
    count: u64,
    /// The sum of the terms' weights less their count, if they have weights.
    excess: Option<Box<ExactSum>>,
}

impl Total {
    /// A batch is summed in row order, so only the order of batches is left to vary.
    fn add_batch(&mut self, terms: impl Iterator<Item = f64>) -> f64 {
        let (sum, count) = terms.fold((0.0, 0), |(sum, count), term| (sum + term, count + 1));
        self.sum.add(sum);
        self.count += count;
        sum / count as f64
    }

    fn add_weighted(&mut self, terms: impl Iterator<Item = f64>, weights: Option<&Tensor>) {
        let Some(weights) = weights else {
            self.add_batch(terms);
            return;
        };
        self.add_batch(terms.zip(widen(weights)).map(|(term, weight)| term * weight));
        self.add_weights([widen(weights).sum()], weights.floats().len() as u64);
    }

    /// Adds sums of weights that belong to `terms` terms in all.
    fn add_weights(&mut self, sums: impl IntoIterator<Item = f64>, terms: u64) {
        let excess = self.excess.get_or_insert_default();
        sums.into_iter().chain([-(terms as f64)]).for_each(|sum| excess.add(sum));
    }

    fn merge(&mut self, other: &Self) {
        self.sum.merge(&other.sum);
        other.excess.iter().for_each(|excess| self.excess.get_or_insert_default().merge(excess));
        self.count += other.count;
    }

    fn write(&self, words: &mut Vec<u64>) {
        words.push(self.count | if self.excess.is_some() { MORE_FOLLOWS } else { 0 });
        self.sum.write(words);
        self.excess.iter().for_each(|excess| excess.write(words));
    }

    fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        let (count, sum) = (next(words), ExactSum::read(words));
        let excess = (count & MORE_FOLLOWS != 0).then(|| Box::new(ExactSum::read(words)));
        Self { count: count & !MORE_FOLLOWS, sum, excess }
    }

    fn mean(&self) -> f64 {
        let mut weight = self.excess.as_deref().cloned().unwrap_or_default();
        weight.add(self.count as f64);
        self.sum.value() / weight.value()
    }
}

/// Each kind of metric uses one or two of the fields.
#[derive(Clone, Default)]
struct MetricState {
    total: Total,
    auc: Auc,
    labels: Option<Total>,
    groups: Option<Groups>,
}

impl MetricState {
    fn new(metric: &MetricSpec) -> Self {
        let labels = matches!(metric.op, MetricOp::Calibration | MetricOp::NormalizedEntropy)
            .then(Total::default);
        Self {
            labels,
            groups: (metric.op == MetricOp::Gauc).then(Groups::default),
            ..Self::default()
        }
    }

    /// Adds a row to AUC or GAUC; `row` is its label and its weight. For these two metrics, `total`
    /// counts the labels between 0 and 1.
    #[inline]
    fn add_ranked(&mut self, group: Option<u64>, entry: u64, row: [f32; 2]) {
        self.total.count += u64::from(fractions::is_soft(row[0]));
        match &mut self.groups {
            Some(groups) => groups.add(group, entry, row),
            None => self.auc.add(entry, row),
        }
    }

    fn read(metric: &MetricSpec, words: &mut impl Iterator<Item = u64>) -> Self {
        let Self { labels, groups, .. } = Self::new(metric);
        let (total, auc) = (Total::read(words), Auc::read(words));
        Self {
            total,
            auc,
            labels: labels.map(|_| Total::read(words)),
            groups: groups.map(|_| Groups::read(words)),
        }
    }
}

/// The loss, metrics and named accumulators of the batches that one worker, or all, have seen.
#[derive(Clone, Default)]
pub struct Stats {
    loss: Total,
    metrics: Vec<MetricState>,
    accumulators: BTreeMap<String, ExactSum>,
}

impl Stats {
    /// Empty statistics for the metrics of `program`.
    pub fn new(program: &Program) -> Self {
        Self { metrics: program.metrics.iter().map(MetricState::new).collect(), ..Self::default() }
    }

    /// Counts a batch that was computed on the CPU, and returns its mean loss.
    pub(crate) fn record<'a>(
        &mut self,
        program: &Program,
        value: impl Fn(ValueId) -> &'a Tensor,
    ) -> Option<f64> {
        for (metric, state) in program.metrics.iter().zip(&mut self.metrics) {
            let Some(first) = metric.inputs.first().copied().map(&value) else { continue };
            let rows = || labelled(first, value(metric.inputs[1]));
            let (weights, total) = (metric.weights().map(&value), &mut state.total);
            match metric.op {
                MetricOp::Auc | MetricOp::Gauc => {
                    let has_groups = metric.op == MetricOp::Gauc;
                    let mut groups = has_groups.then(|| groups_of(value(metric.inputs[2])));
                    for (row, (scores, label)) in rows().enumerate() {
                        let group = groups.as_mut().and_then(|groups| groups.next()?);
                        let weight = weights.map_or(1.0, |weights| weights.floats()[row]);
                        let entry = auc::entry(scores[scores.len() - 1], label);
                        state.add_ranked(group, entry, [label, weight]);
                    }
                }
                MetricOp::Mae => total.add_weighted(rows().map(|row| error(row).abs()), weights),
                MetricOp::Rmse => total.add_weighted(rows().map(|row| error(row).powi(2)), weights),
                MetricOp::LogLoss | MetricOp::NormalizedEntropy => {
                    total.add_weighted(rows().map(log_loss), weights)
                }
                MetricOp::Accuracy => {
                    total.add_weighted(rows().map(|row| f64::from(is_correct(row))), weights)
                }
                _ => total.add_weighted(widen(first), weights),
            }
            if let Some(labels) = &mut state.labels {
                labels.add_weighted(widen(value(metric.inputs[1])), weights);
            }
        }
        program.loss.map(|loss| self.loss.add_batch(widen(value(loss))))
    }

    /// Adds to an accumulator, which starts at zero.
    pub fn accumulate(&mut self, name: &str, value: f64) {
        match self.accumulators.get_mut(name) {
            Some(sum) => sum.add(value),
            None => self.accumulators.entry(name.to_owned()).or_default().add(value),
        }
    }

    /// Merges them all, on several threads if they are many: sorting their scores takes a while.
    pub fn total(mut all: Vec<Self>, pool: &Pool) -> Result<Self> {
        const EACH_THREAD: usize = 4;
        let merge = |group: &mut [Self]| {
            if let [first, rest @ ..] = group {
                rest.iter_mut().for_each(|other| first.merge(other));
            }
            Ok(())
        };
        if all.len() >= 2 * EACH_THREAD {
            let size = all.len().div_ceil(oxteam_base::cores()).max(EACH_THREAD);
            pool.run(&Cancel::default(), all.chunks_mut(size).map(|group| || merge(group)))?;
            all = all.into_iter().step_by(size).collect();
        }
        merge(&mut all).map(|()| all.into_iter().next().unwrap_or_default())
    }

    /// Adds another worker's statistics.
    pub fn merge(&mut self, other: &mut Self) {
        self.loss.merge(&other.loss);
        for (mine, theirs) in self.metrics.iter_mut().zip(&mut other.metrics) {
            mine.total.merge(&theirs.total);
            mine.auc.merge(&mut theirs.auc);
            mine.labels
                .iter_mut()
                .zip(&theirs.labels)
                .for_each(|(mine, theirs)| mine.merge(theirs));
            mine.groups
                .iter_mut()
                .zip(&theirs.groups)
                .for_each(|(mine, theirs)| mine.merge(theirs));
        }
        for (name, sum) in &other.accumulators {
            self.accumulators.entry(name.clone()).or_default().merge(sum);
        }
    }

    /// Encodes them for a checkpoint or another rank, whose reader has the same program.
    pub fn to_words(&mut self) -> Vec<u64> {
        let mut words = Vec::new();
        self.loss.write(&mut words);
        for state in &mut self.metrics {
            state.total.write(&mut words);
            state.auc.write(&mut words);
            state.labels.iter().for_each(|labels| labels.write(&mut words));
            state.groups.iter_mut().for_each(|groups| groups.write(&mut words));
        }
        for (name, sum) in &self.accumulators {
            words.push(name.len() as u64);
            words.extend(name.bytes().map(u64::from));
            sum.write(&mut words);
        }
        words
    }

    /// Decodes the result of [`to_words`](Self::to_words).
    pub fn from_words(program: &Program, words: &[u64]) -> Self {
        let mut words = words.iter().copied();
        let loss = Total::read(&mut words);
        let metrics =
            program.metrics.iter().map(|metric| MetricState::read(metric, &mut words)).collect();
        let mut accumulators = BTreeMap::new();
        while let Some(length) = words.next() {
            let name: Vec<u8> =
                words.by_ref().take(length as usize).map(|byte| byte as u8).collect();
            accumulators
                .insert(String::from_utf8_lossy(&name).into_owned(), ExactSum::read(&mut words));
        }
        Self { loss, metrics, accumulators }
    }

    /// The mean loss per row, if there was a loss and a row.
    pub fn loss(&self) -> Option<f64> {
        (self.loss.count > 0).then(|| self.loss.mean())
    }

    /// The program's metric of this number. NaN where it is undefined, as AUC is on one class.
    pub fn metric(&mut self, program: &Program, index: usize) -> f64 {
        let state = &mut self.metrics[index];
        let mean_label = state.labels.as_ref().map_or(f64::NAN, Total::mean);
        let relative_to = |base: f64| if base > 0.0 { state.total.mean() / base } else { f64::NAN };
        match program.metrics[index].op {
            MetricOp::Auc => state.auc.value(),
            MetricOp::Sum => state.total.sum.value(),
            MetricOp::Rmse => state.total.mean().sqrt(),
            MetricOp::Gauc => state.groups.as_mut().map_or(f64::NAN, Groups::value),
            MetricOp::Calibration => relative_to(mean_label),
            MetricOp::NormalizedEntropy => {
                relative_to([mean_label, 1.0 - mean_label].map(|p| -p * p.ln()).iter().sum())
            }
            _ => state.total.mean(),
        }
    }

    /// The AUC and GAUC metrics that have met labels between 0 and 1.
    pub fn areas_with_soft_labels<'a>(&self, program: &'a Program) -> Vec<&'a str> {
        let metrics = program.metrics.iter().zip(&self.metrics);
        let areas = metrics.filter(|(it, _)| matches!(it.op, MetricOp::Auc | MetricOp::Gauc));
        areas.filter(|(_, state)| state.total.count > 0).map(|(it, _)| it.name.as_str()).collect()
    }

    /// The rows whose loss was counted.
    pub fn rows(&self) -> u64 {
        self.loss.count
    }

    /// For each AUC whose scores are probabilities: its name, and in bins of equally many rows, the
    /// mean score and the share of positives.
    pub fn calibration_curves(&mut self, program: &Program) -> Vec<(String, Vec<[f64; 2]>)> {
        let curves = program.metric_names().zip(&mut self.metrics);
        curves
            .filter_map(|(name, state)| Some((name.to_owned(), state.auc.calibration_curve()?)))
            .collect()
    }

    /// Every metric in order, then every accumulator by name.
    pub fn named_values(&mut self, program: &Program) -> Vec<(String, f64)> {
        let metrics = program.metric_names().enumerate();
        let mut values: Vec<_> =
            metrics.map(|(index, name)| (name.to_owned(), self.metric(program, index))).collect();
        values.extend(self.accumulators.iter().map(|(name, sum)| (name.clone(), sum.value())));
        values
    }
}

fn next(words: &mut impl Iterator<Item = u64>) -> u64 {
    words.next().unwrap_or(0)
}

fn widen(tensor: &Tensor) -> impl Iterator<Item = f64> {
    tensor.floats().iter().map(|value| f64::from(*value))
}

fn labelled<'a>(
    predictions: &'a Tensor,
    labels: &'a Tensor,
) -> impl Iterator<Item = (&'a [f32], f32)> {
    predictions.floats().chunks_exact(predictions.width()).zip(labels.floats().iter().copied())
}

fn error((prediction, label): (&[f32], f32)) -> f64 {
    f64::from(prediction[0]) - f64::from(label)
}

fn log_loss((prediction, label): (&[f32], f32)) -> f64 {
    let surprise = |probability: f64| -probability.clamp(LEAST_PROBABILITY, 1.0).ln();
    match prediction {
        [p] => {
            f64::from(label) * surprise((*p).into())
                + (1.0 - f64::from(label)) * surprise(1.0 - f64::from(*p))
        }
        classes => classes.get(label as usize).map_or(f64::NAN, |p| surprise((*p).into())),
    }
}

fn is_correct((prediction, label): (&[f32], f32)) -> bool {
    match prediction {
        [p] => (*p > 0.5) == (label > 0.5),
        classes => {
            (0..classes.len())
                .fold(0, |best, class| if classes[class] > classes[best] { class } else { best })
                as f32
                == label
        }
    }
}
