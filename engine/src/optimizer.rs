//! The `[optimizer]` section, and the update rules.

use oxteam_base::config::require;
use oxteam_base::{Result, setters};
use serde::{Deserialize, Serialize};

use crate::simd::{prefetch, specialize_width, vectorized};

/// An update rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerType {
    /// Plain gradient descent.
    Sgd,
    /// Gradient descent with a velocity.
    Momentum,
    /// A rate per weight that falls with its squared gradients.
    Adagrad,
    /// Running means of the gradient and of its square.
    Adam,
    /// FTRL-Proximal, whose `l1` makes weights exactly zero.
    Ftrl,
}

/// How gradients change the weights: the `[optimizer]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct OptimizerDesc {
    /// The rule (`type` in TOML).
    #[serde(rename = "type")]
    pub kind: OptimizerType,
    /// The step size.
    pub learning_rate: f64,
    /// Update only the table rows that a batch uses (true).
    pub lazy: Option<bool>,
    /// Momentum: the share of the velocity that is kept (0.9).
    pub momentum: Option<f64>,
    /// Adagrad and FTRL: where the sum of squared gradients starts (0).
    pub initial_accumulator: Option<f64>,
    /// Adagrad (1e-6) and Adam (1e-8): added to the divisor.
    pub epsilon: Option<f64>,
    /// Adam: the decay of the mean gradient (0.9).
    pub beta1: Option<f64>,
    /// Adam: the decay of the mean squared gradient (0.999).
    pub beta2: Option<f64>,
    /// FTRL: added to the root of the accumulator (0).
    pub beta: Option<f64>,
    /// FTRL: the L1 penalty (0).
    pub l1: Option<f64>,
    /// FTRL: the L2 penalty (0).
    pub l2: Option<f64>,
}

impl OptimizerDesc {
    /// An optimizer with its default constants.
    pub fn new(kind: OptimizerType, learning_rate: f64) -> Self {
        Self {
            kind,
            learning_rate,
            lazy: None,
            momentum: None,
            initial_accumulator: None,
            epsilon: None,
            beta1: None,
            beta2: None,
            beta: None,
            l1: None,
            l2: None,
        }
    }

    setters! {
        some lazy: bool,
        some momentum: f64,
        some initial_accumulator: f64,
        some epsilon: f64,
        some beta1: f64,
        some beta2: f64,
        some beta: f64,
        some l1: f64,
        some l2: f64,
    }
}

/// A checked optimizer. A row of `dim` weights is stored with its state right behind it.
#[derive(Clone, Copy, Debug)]
pub struct Optimizer {
    kind: OptimizerType,
    rate: f32,
    pub(crate) lazy: bool,
    momentum: f32,
    initial_accumulator: f32,
    epsilon: f32,
    beta1: f64,
    beta2: f64,
    beta: f32,
    l1: f32,
    l2: f32,
}

/// `Rule` in optimizer.cu: the constants of one update.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct DeviceRule {
    kind: u32,
    states: u32,
    constants: [f32; 6],
    adam: [[f32; 3]; 2],
}

/// A stored row, and the position of its gradient.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RowRef {
    pub row: u32,
    pub position: u32,
}

/// How many rows ahead of their use they are asked for.
pub(crate) const PREFETCH_DISTANCE: usize = 16;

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
        let optimizer = Self {
            kind: desc.kind,
            rate: at_least_zero(Some(desc.learning_rate), "learning_rate", 0.0)?,
            lazy: desc.lazy.unwrap_or(true),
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
        };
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

    /// The arrays of state that each parameter has, as checkpoints name them.
    pub fn state_names(&self) -> &'static [&'static str] {
        match self.kind {
            OptimizerType::Sgd => &[],
            OptimizerType::Momentum => &["velocity"],
            OptimizerType::Adagrad => &["accumulator"],
            OptimizerType::Adam => &["moment1", "moment2"],
            OptimizerType::Ftrl => &["ftrl_n", "ftrl_z"],
        }
    }

    fn states(&self) -> usize {
        self.state_names().len()
    }

    /// The first value of each state array.
    pub fn initial_state(&self) -> Vec<f32> {
        let accumulates = matches!(self.kind, OptimizerType::Adagrad | OptimizerType::Ftrl);
        [if accumulates { self.initial_accumulator } else { 0.0 }, 0.0][..self.states()].to_vec()
    }

    /// For each of Adam's means: the shares of its past and of the present, and its bias correction.
    fn adam_constants(&self, step: u64) -> [[f32; 3]; 2] {
        [self.beta1, self.beta2]
            .map(|beta| [beta, 1.0 - beta, 1.0 / (1.0 - beta.powf(step as f64))].map(|x| x as f32))
    }

    /// Update number `step`, from 1, for a GPU.
    pub(crate) fn device_rule(&self, step: u64) -> DeviceRule {
        let Self { rate, momentum, epsilon, beta, l1, l2, .. } = *self;
        let constants = [rate, momentum, epsilon, beta, l1, l2];
        DeviceRule {
            kind: self.kind as u32,
            states: self.states() as u32,
            constants,
            adam: self.adam_constants(step),
        }
    }

    /// Updates the listed rows of `store` from `gradients`, as update number `step`, from 1.
    pub(crate) fn update(
        &self,
        step: u64,
        store: &mut [f32],
        dim: usize,
        rows: &[RowRef],
        gradients: &[f32],
    ) {
        let Self { rate, momentum, epsilon, beta, l1, l2, .. } = *self;
        let rows = Rows { store, dim, rows, gradients };
        match self.kind {
            OptimizerType::Sgd => rows.update(
                #[inline(always)]
                move |[w], g| [w - rate * g],
            ),
            OptimizerType::Momentum => rows.update(
                #[inline(always)]
                move |[w, velocity], g| {
                    let velocity = flush(momentum * velocity + g);
                    [w - rate * velocity, velocity]
                },
            ),
            OptimizerType::Adagrad => rows.update(
                #[inline(always)]
                move |[w, squares], g| {
                    let squares = squares + g * g;
                    [w - rate * g / (squares.sqrt() + epsilon), squares]
                },
            ),
            OptimizerType::Adam => {
                let [[keep1, take1, unbias1], [keep2, take2, unbias2]] = self.adam_constants(step);
                rows.update(
                    #[inline(always)]
                    move |[w, m, v], g| {
                        let (m, v) =
                            (flush(keep1 * m + take1 * g), flush(keep2 * v + take2 * g * g));
                        [w - rate * unbias1 * m / ((v * unbias2).sqrt() + epsilon), m, v]
                    },
                );
            }
            OptimizerType::Ftrl => rows.update(
                #[inline(always)]
                move |[w, before, z], g| {
                    let squares = before + g * g;
                    let z = z + g - (squares.sqrt() - before.sqrt()) / rate * w;
                    let pulled = if z.abs() <= l1 {
                        0.0
                    } else {
                        (l1.copysign(z) - z) / ((beta + squares.sqrt()) / rate + l2)
                    };
                    // A weight that has never had a gradient keeps its first value.
                    [if squares == 0.0 { w } else { pulled }, squares, z]
                },
            ),
        }
    }
}

/// Decaying state would otherwise linger as subnormals, which many processors handle slowly.
#[inline(always)]
fn flush(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0.0 } else { x }
}

struct Rows<'a> {
    store: &'a mut [f32],
    dim: usize,
    rows: &'a [RowRef],
    gradients: &'a [f32],
}

impl Rows<'_> {
    /// `rule` maps a weight, its `K - 1` states and its gradient to the new weight and states.
    fn update<const K: usize>(self, rule: impl Fn([f32; K], f32) -> [f32; K] + Copy) {
        let Self { store, dim, rows, gradients } = self;
        vectorized(
            #[inline(always)]
            move || specialize_width!(dim => update_rows(store, dim, rows, gradients, rule)),
        );
    }
}

#[inline(always)]
fn update_rows<const K: usize>(
    store: &mut [f32],
    dim: usize,
    rows: &[RowRef],
    gradients: &[f32],
    rule: impl Fn([f32; K], f32) -> [f32; K] + Copy,
) {
    let stride = K * dim;
    for (index, at) in rows.iter().enumerate() {
        if let Some(ahead) = rows.get(index + PREFETCH_DISTANCE) {
            prefetch(store, ahead.row as usize * stride);
            prefetch(store, ahead.row as usize * stride + stride - 1);
            prefetch(gradients, ahead.position as usize * dim);
        }
        let row = &mut store[at.row as usize * stride..][..stride];
        let gradient = &gradients[at.position as usize * dim..][..dim];
        let mut done = 0;
        while done + 8 <= dim {
            update_lanes::<K, 8>(row, gradient, done, rule);
            done += 8;
        }
        if done + 4 <= dim {
            update_lanes::<K, 4>(row, gradient, done, rule);
            done += 4;
        }
        for lane in done..dim {
            update_lanes::<K, 1>(row, gradient, lane, rule);
        }
    }
}

/// Loads, computes and stores `N` weights as whole arrays, which is what makes them vectors.
#[inline(always)]
fn update_lanes<const K: usize, const N: usize>(
    row: &mut [f32],
    gradient: &[f32],
    at: usize,
    rule: impl Fn([f32; K], f32) -> [f32; K],
) {
    let dim = gradient.len();
    let (mut parts, mut g) = ([[0.0; N]; K], [0.0; N]);
    g.copy_from_slice(&gradient[at..at + N]);
    for (k, part) in parts.iter_mut().enumerate() {
        part.copy_from_slice(&row[k * dim + at..][..N]);
    }
    for lane in 0..N {
        let mut values = [0.0; K];
        for k in 0..K {
            values[k] = parts[k][lane];
        }
        let values = rule(values, g[lane]);
        for k in 0..K {
            parts[k][lane] = values[k];
        }
    }
    for (k, part) in parts.iter().enumerate() {
        row[k * dim + at..][..N].copy_from_slice(part);
    }
}
