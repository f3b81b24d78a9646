//! The update rules on the CPU. optimizer.cu has the same for GPUs.

use super::{Constants, Optimizer, UpdateInfo};
use crate::desc::OptimizerType;
use crate::device::simd::{prefetch_row, specialize_width, vectorized, zip_row};

/// Some rows of a store, and their gradients.
pub(crate) struct Rows<'a> {
    pub store: &'a mut [f32],
    /// The floats from one row to the next.
    pub stride: usize,
    pub dim: usize,
    pub rows: &'a [RowRef],
    pub gradients: &'a [f32],
    /// Multiplies the gradients.
    pub scale: f32,
}

/// A stored row, and the position of its gradient.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RowRef {
    pub row: u32,
    pub position: u32,
}

/// How many rows ahead of its use a row is prefetched.
pub(crate) const PREFETCH_DISTANCE: usize = 32;

impl Optimizer {
    pub fn update(&self, info: UpdateInfo, rows: Rows<'_>) {
        let Self { epsilon, beta, l1, l2, .. } = *self;
        let Constants { rate, keep, momentum, gain, penalty } = self.constants(info);
        let prepare =
            DecayAndClip { keep, scale: rows.scale * gain, limit: self.clip_value * gain, penalty };
        let rows = RowUpdate { prepare, rows };
        match self.kind {
            OptimizerType::Sgd => rows.update(
                #[inline(always)]
                move |[w], g| [w - rate * g],
            ),
            OptimizerType::Momentum => rows.update(
                #[inline(always)]
                move |[w, velocity], g| {
                    let velocity = flush_subnormal(momentum * velocity + g);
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
            OptimizerType::RowwiseAdagrad => rows.update_rowwise(rate, epsilon),
            OptimizerType::Adam => {
                let [[keep1, take1, unbias1], [keep2, take2, unbias2]] = self.adam_constants(info);
                rows.update(
                    #[inline(always)]
                    move |[w, m, v], g| {
                        let (m, v) = (
                            flush_subnormal(keep1 * m + take1 * g),
                            flush_subnormal(keep2 * v + take2 * g * g),
                        );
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
fn flush_subnormal(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0.0 } else { x }
}

/// What weight decay, clipping and the L2 penalty do before any rule.
#[derive(Clone, Copy)]
struct DecayAndClip {
    keep: f32,
    scale: f32,
    limit: f32,
    penalty: f32,
}

impl DecayAndClip {
    /// Scales and clips the gradient of the weight `w`, and adds its penalty. A NaN stays a NaN.
    #[inline(always)]
    fn gradient(self, w: f32, g: f32) -> f32 {
        let g = g * self.scale;
        let g = if g > self.limit { self.limit } else { g };
        self.penalty * w + if g < -self.limit { -self.limit } else { g }
    }
}

struct RowUpdate<'a> {
    rows: Rows<'a>,
    prepare: DecayAndClip,
}

impl RowUpdate<'_> {
    /// `rule` maps a weight, its `K - 1` states and its gradient to the new weight and states.
    fn update<const K: usize>(self, rule: impl Fn([f32; K], f32) -> [f32; K] + Copy) {
        let Self { rows: Rows { store, stride, dim, rows, gradients, .. }, prepare } = self;
        let prepared = move |mut values: [f32; K], g: f32| {
            let g = prepare.gradient(values[0], g);
            values[0] *= prepare.keep;
            rule(values, g)
        };
        vectorized(
            #[inline(always)]
            move || specialize_width!(dim => update_rows(store, stride, dim, rows, gradients, prepared)),
        );
    }

    fn update_rowwise(self, rate: f32, epsilon: f32) {
        let Self { rows: Rows { store, stride, dim, rows, gradients, .. }, prepare } = self;
        vectorized(
            #[inline(always)]
            move || {
                for (index, at) in rows.iter().enumerate() {
                    if let Some(ahead) = rows.get(index + PREFETCH_DISTANCE) {
                        prefetch_row(store, ahead.row as usize * stride, dim + 1);
                        prefetch_row(gradients, ahead.position as usize * dim, dim);
                    }
                    let (weights, state) = store[at.row as usize * stride..].split_at_mut(dim);
                    let gradient = &gradients[at.position as usize * dim..][..dim];
                    let square = |(w, g): (&f32, &f32)| prepare.gradient(*w, *g).powi(2);
                    state[0] += weights.iter().zip(gradient).map(square).sum::<f32>() / dim as f32;
                    let rate = rate / (state[0].sqrt() + epsilon);
                    zip_row(weights, gradient, |w, g| {
                        prepare.keep * w - rate * prepare.gradient(w, g)
                    });
                }
            },
        );
    }
}

#[inline(always)]
fn update_rows<const K: usize>(
    store: &mut [f32],
    stride: usize,
    dim: usize,
    rows: &[RowRef],
    gradients: &[f32],
    rule: impl Fn([f32; K], f32) -> [f32; K] + Copy,
) {
    for (index, at) in rows.iter().enumerate() {
        if let Some(ahead) = rows.get(index + PREFETCH_DISTANCE) {
            prefetch_row(store, ahead.row as usize * stride, K * dim);
            prefetch_row(gradients, ahead.position as usize * dim, dim);
        }
        let row = &mut store[at.row as usize * stride..][..K * dim];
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

/// Loads, computes and stores `N` weights as whole arrays, so that the compiler vectorises them.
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
