//! Optimizers: their settings, and the constants of each update.

mod catch_up;
mod rules;

use oxteam_base::Result;
use oxteam_base::config::require;

pub(crate) use self::catch_up::{Clock, Decay};
pub(crate) use self::rules::{PREFETCH_DISTANCE, RowRef, Rows};
use crate::desc::{OptimizerDesc, OptimizerType, Schedule};

/// What an optimizer needs to know of the update that it makes.
#[derive(Clone, Copy)]
pub(crate) struct UpdateInfo {
    /// The number of updates so far, with this one.
    pub step: u64,
    /// The number of rows over which the gradient is the mean.
    pub rows: usize,
    /// The number of batches whose separate updates this one replaces. `step` counts each of them.
    pub batches: usize,
    /// The group size that the gradient has been smoothed for, or 1.
    pub smoothed_over: usize,
    /// Multiplies the learning rate.
    pub rate_factor: f64,
}

/// The constants of one update.
struct Constants {
    rate: f32,
    /// The share of a weight that weight decay leaves.
    keep: f32,
    momentum: f32,
    /// Multiplies the gradient, after clipping.
    gain: f32,
    /// The share of a weight that is added to its gradient, after all that.
    penalty: f32,
}

/// A checked optimizer. A row of `dim` weights is stored with its state right behind it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Optimizer {
    kind: OptimizerType,
    rate: f32,
    pub(crate) lazy: bool,
    pub(crate) catches_up: bool,
    momentum: f32,
    initial_accumulator: f32,
    epsilon: f32,
    beta1: f64,
    beta2: f64,
    beta: f32,
    l1: f32,
    l2: f32,
    weight_decay: f32,
    l2_penalty: f32,
    clip_value: f32,
    clip_norm: f32,
    warmup_steps: u64,
    /// The schedule, its `decay_steps` and its `decay_to`.
    schedule: (Schedule, u64, f64),
    /// If the parameter is a running total over rows, the share of it that an update keeps. The
    /// other settings are then unused.
    total_keeps: Option<f32>,
}

/// `Rule` in optimizer.cu: the constants of one update.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct GpuRule {
    kind: u32,
    /// The arrays of state that have a float for each weight.
    states: u32,
    constants: [f32; 6],
    adam: [[f32; 3]; 2],
    /// The share of a weight that weight decay leaves.
    keep: f32,
    clip_value: f32,
    clip_norm: f32,
    gain: f32,
}

/// One array of what a parameter keeps beside its weights.
#[derive(Clone, Copy, Debug)]
pub struct StateArray {
    /// As checkpoints name it.
    pub name: &'static str,
    /// Its floats for each row of a table.
    pub width: usize,
    pub(crate) first: f32,
}

/// The share of earlier groups in the gradient of a very large group.
const MOST_SMOOTHING: f32 = 0.8;

impl Optimizer {
    /// Checks `desc`. Error keys are relative to the section.
    ///
    /// Constants of other rules are checked and unused, so that `--set optimizer.type=sgd` works.
    pub fn new(desc: &OptimizerDesc) -> Result<Self> {
        let at_least_zero = |value: Option<f64>, key: &str, default: f32| {
            let value = value.map_or(default, |value| value as f32);
            require(value.is_finite() && value >= 0.0, key, "must be a finite number, 0 or more")
                .map(|()| value)
        };
        let below_one = |value: Option<f64>, key: &str, default: f64| {
            let value = value.unwrap_or(default);
            require((0.0..1.0).contains(&value), key, "must be at least 0 and below 1")
                .map(|()| value)
        };
        let limit = |value: Option<f64>, key: &str| {
            let value = value.map_or(f32::INFINITY, |value| value as f32);
            require(value > 0.0, key, "must be above 0").map(|()| value)
        };
        let (schedule, decay_to) =
            (desc.schedule.unwrap_or_default(), desc.decay_to.unwrap_or(0.1));
        require(
            (0.0..=1.0).contains(&decay_to),
            "decay_to",
            "is a share of the rate, from 0 to 1",
        )?;
        match (schedule, desc.decay_steps) {
            (Schedule::Constant, steps) => require(
                steps.is_none() || desc.schedule.is_some(),
                "decay_steps",
                "needs a `schedule`: linear, cosine or exponential",
            ),
            (_, steps) => require(steps > Some(0), "schedule", "needs `decay_steps`, 1 or more"),
        }?;
        limit(desc.clip_global_norm, "clip_global_norm")?;
        let optimizer = Self {
            kind: desc.kind,
            rate: at_least_zero(Some(desc.learning_rate), "learning_rate", 0.0)?,
            lazy: desc.lazy.unwrap_or(true),
            catches_up: desc.catch_up == Some(true)
                && desc.why_ignored("catch_up", Some(false)).is_none(),
            momentum: below_one(desc.momentum, "momentum", 0.9)? as f32,
            initial_accumulator: at_least_zero(
                desc.initial_accumulator,
                "initial_accumulator",
                0.0,
            )?,
            epsilon: at_least_zero(
                desc.epsilon,
                "epsilon",
                if desc.kind == OptimizerType::Adam { 1e-8 } else { 1e-6 },
            )?,
            beta1: below_one(desc.beta1, "beta1", 0.9)?,
            beta2: below_one(desc.beta2, "beta2", 0.999)?,
            beta: at_least_zero(desc.beta, "beta", 0.0)?,
            l1: at_least_zero(desc.l1, "l1", 0.0)?,
            l2: at_least_zero(desc.l2, "l2", 0.0)?,
            weight_decay: at_least_zero(desc.weight_decay, "weight_decay", 0.0)?,
            l2_penalty: at_least_zero(desc.l2_penalty, "l2_penalty", 0.0)?,
            clip_value: limit(desc.clip_value, "clip_value")?,
            clip_norm: limit(desc.clip_norm, "clip_norm")?,
            warmup_steps: desc.warmup_steps.unwrap_or(0),
            schedule: (schedule, desc.decay_steps.unwrap_or(1), decay_to),
            total_keeps: None,
        };
        require(
            optimizer.rate * optimizer.weight_decay < 1.0,
            "weight_decay",
            "times learning_rate must be below 1",
        )?;
        require(
            desc.kind != OptimizerType::Ftrl || optimizer.rate > 0.0,
            "learning_rate",
            "must be above 0 for ftrl",
        )?;
        let divisor = optimizer.epsilon > 0.0
            || (desc.kind != OptimizerType::Adam && optimizer.initial_accumulator > 0.0);
        require(divisor, "epsilon", "must be above 0, or a zero gradient would divide by zero")?;
        Ok(optimizer)
    }

    /// For a parameter that totals a statistic, and whose gradient is that statistic's mean over the rows.
    pub fn for_total(keeps: f32) -> Result<Self> {
        Ok(Self {
            total_keeps: Some(keeps),
            ..Self::new(&OptimizerDesc::new(OptimizerType::Sgd, 0.0))?
        })
    }

    /// The same optimizer for a dense parameter, which has no rows to be row-wise over.
    pub fn for_layer(self) -> Self {
        let kind = if self.is_rowwise() { OptimizerType::Adagrad } else { self.kind };
        Self { kind, catches_up: false, ..self }
    }

    pub fn is_rowwise(&self) -> bool {
        self.kind == OptimizerType::RowwiseAdagrad
    }

    /// Whether it stays stable on the sum of many batches' gradients, even stale ones. An accumulator
    /// lowers the rate for good when the weights begin to oscillate, and a running total cannot diverge.
    pub fn damps_itself(&self) -> bool {
        use OptimizerType::{Adam, Momentum, Sgd};
        self.total_keeps.is_some() || !matches!(self.kind, Sgd | Momentum | Adam)
    }

    pub fn has_rate(&self) -> bool {
        self.rate > 0.0
    }

    pub fn clips_norm(&self) -> bool {
        self.clip_norm.is_finite()
    }

    /// The arrays of state behind `dim` weights.
    pub fn state(&self, dim: usize) -> Vec<StateArray> {
        let (names, first): (&[_], _) = match self.kind {
            OptimizerType::Sgd => (&[], 0.0),
            OptimizerType::Momentum => (&["velocity"], 0.0),
            OptimizerType::Adagrad => (&["accumulator"], self.initial_accumulator),
            OptimizerType::RowwiseAdagrad => (&["row_accumulator"], self.initial_accumulator),
            OptimizerType::Adam => (&["moment1", "moment2"], 0.0),
            OptimizerType::Ftrl => (&["ftrl_n", "ftrl_z"], self.initial_accumulator),
        };
        let width = if self.is_rowwise() { 1 } else { dim };
        names
            .iter()
            .zip([first, 0.0])
            .map(|(name, first)| StateArray { name, width, first })
            .chain(self.catches_up.then_some(StateArray {
                name: "last_update",
                width: 2,
                first: 0.0,
            }))
            .collect()
    }

    /// The factor that brings a parameter's gradient within `clip_norm`.
    pub fn clip_scale(&self, gradient: &[f32]) -> f32 {
        if !self.clips_norm() {
            return 1.0;
        }
        let norm = gradient.iter().map(|g| f64::from(*g).powi(2)).sum::<f64>().sqrt() as f32;
        if norm > self.clip_norm { self.clip_norm / norm } else { 1.0 }
    }

    /// The learning rate of an update, and the share of a weight that it keeps. FTRL computes
    /// its weights from sums that are valid for only one rate, so it has no schedule.
    fn rate_and_keep(&self, info: UpdateInfo) -> (f32, f32) {
        let UpdateInfo { step, rows, rate_factor, .. } = info;
        match (self.total_keeps, self.kind) {
            (Some(keeps), _) => return (-(rows as f32), keeps),
            (_, OptimizerType::Ftrl) => return (self.rate, 1.0),
            _ => {}
        }
        let (schedule, steps, end) = self.schedule;
        let done = step.saturating_sub(self.warmup_steps.saturating_add(1)) as f64 / steps as f64;
        let share = match schedule {
            _ if step < self.warmup_steps => step as f64 / self.warmup_steps as f64,
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - (1.0 - end) * done.min(1.0),
            Schedule::Cosine => {
                end + (1.0 - end) * (1.0 + (std::f64::consts::PI * done.min(1.0)).cos()) / 2.0
            }
            Schedule::Exponential => end.powf(done),
        };
        let rate = (f64::from(self.rate) * share * rate_factor) as f32;
        (rate, 1.0 - rate * self.weight_decay)
    }

    /// One update from the mean gradient of n batches should go about as far as n separate updates
    /// would have, where that is safe, and running means decay n times. For n = 1 nothing changes.
    fn constants(&self, info: UpdateInfo) -> Constants {
        let ((rate, keep), batches) = (self.rate_and_keep(info), info.batches as f32);
        let momentum = self.momentum.powi(info.batches as i32);
        // Smoothing leaves this share of a gradient's noise, and all of its signal.
        let smoothing = self.smoothing(info.smoothed_over);
        let noise = ((1.0 - smoothing) / (1.0 + smoothing)).sqrt();
        // A rule that divides by the gradients' size would step further for that, by up to 1 / noise.
        let adaptive_rate = rate * noise.sqrt();
        // Without smoothing, a larger rate makes the rules that do not adapt diverge.
        let boost = if info.smoothed_over > 1 { batches.sqrt() } else { 1.0 };
        // Weight decay keeps its balance with the gradient, so it acts as often as that does.
        let (rate, gain, decays) = match self.kind {
            _ if self.total_keeps.is_some() => (rate, 1.0, batches),
            OptimizerType::Adagrad | OptimizerType::RowwiseAdagrad | OptimizerType::Ftrl => {
                (adaptive_rate, batches, batches)
            }
            OptimizerType::Adam => (adaptive_rate, 1.0, batches.sqrt()),
            OptimizerType::Sgd => (rate * boost, 1.0, boost),
            OptimizerType::Momentum => {
                (rate * boost, (1.0 - momentum) / (1.0 - self.momentum), boost)
            }
        };
        let keep = if decays > 1.0 { keep.powf(decays) } else { keep };
        let penalty = if self.kind == OptimizerType::Ftrl { 0.0 } else { gain * self.l2_penalty };
        Constants { rate, keep, momentum, gain, penalty }
    }

    /// The share of earlier groups in the gradient of a Hogwild group of that size. Large updates
    /// from slightly stale gradients oscillate, which this damps.
    pub fn smoothing(&self, group_size: usize) -> f32 {
        let own = match self.kind {
            // Totals and FTRL's sums must stay exact.
            _ if group_size == 1 || self.total_keeps.is_some() => return 0.0,
            OptimizerType::Ftrl => return 0.0,
            OptimizerType::Momentum => self.momentum,
            OptimizerType::Adam => self.beta1 as f32,
            _ => 0.0,
        };
        // The mean ages of the gradients add up, so a rule's own momentum is only topped up.
        let age = |share: f32| share / (1.0 - share);
        let wanted = MOST_SMOOTHING * (1.0 - 1.0 / group_size as f32);
        let lacking = (age(wanted) - age(own.powi(group_size as i32))).max(0.0);
        lacking / (1.0 + lacking)
    }

    /// For each of Adam's means: the shares of its past and of the present, and its bias correction.
    fn adam_constants(&self, UpdateInfo { step, batches, .. }: UpdateInfo) -> [[f32; 3]; 2] {
        [self.beta1, self.beta2].map(|beta| {
            let past = beta.powi(batches as i32);
            [past, 1.0 - past, 1.0 / (1.0 - beta.powf(step as f64))].map(|x| x as f32)
        })
    }

    /// The constants for the GPU's kernels.
    pub fn gpu_rule(&self, info: UpdateInfo) -> GpuRule {
        let Self { epsilon, beta, l1, l2, clip_value, clip_norm, .. } = *self;
        let Constants { rate, keep, momentum, gain, penalty } = self.constants(info);
        // No rule has both, and a launch has no room for another constant.
        let l2 = if self.kind == OptimizerType::Ftrl { l2 } else { penalty };
        let states = match self.kind {
            OptimizerType::Sgd | OptimizerType::RowwiseAdagrad => 0,
            OptimizerType::Adam | OptimizerType::Ftrl => 2,
            _ => 1,
        };
        let (constants, adam) =
            ([rate, momentum, epsilon, beta, l1, l2], self.adam_constants(info));
        let kind = self.kind as u32;
        GpuRule { kind, states, constants, adam, keep, clip_value, clip_norm, gain }
    }
}
