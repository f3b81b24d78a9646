//! Functions without branches or calls, so that loops over them compile to vector instructions.

const LANES: usize = 16;

/// `e^x`, within two units of the last place. Below -60 it is 0, so that products with it are never
/// subnormal, which some processors are slow with.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, which then stands in the sum's lowest bits.
    const ROUNDING: f32 = 12_582_912.0;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDING;
    let whole = rounded - ROUNDING;
    let rest = bounded - whole * LN_2[0] - whole * LN_2[1];
    let terms = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = terms.iter().fold(1.0 / 5040.0, |sum, term| sum * rest + term);
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub(crate) fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The derivative of `x × logistic(x)`.
#[inline(always)]
pub(crate) fn silu_slope(x: f32) -> f32 {
    let gate = logistic(x);
    gate * (1.0 + x * (1.0 - gate))
}

/// The standard normal distribution at `x`, and its density. The error of the first is below 3e-7:
/// it is formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
pub(crate) fn normal(x: f32) -> [f32; 2] {
    let (t, density) = (1.0 / (1.0 + 0.231_641_9 * x.abs()), 0.398_942_3 * exp(-0.5 * x * x));
    let terms = [-1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53, 0.0];
    let tail = density * terms.iter().fold(1.330_274_4, |sum, term| sum * t + term);
    [if x < 0.0 { tail } else { 1.0 - tail }, density]
}

/// Combines `term(a, b)` over all pairs. The lanes are kept apart until the end, so the result has
/// the same bits on any processor.
#[inline(always)]
fn reduce(
    [a, b]: [&[f32]; 2],
    neutral: f32,
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [neutral; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], term(a[lane], b[lane])));
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let four: [f32; 4] = std::array::from_fn(|lane| combine(eight[lane], eight[lane + 4]));
    let whole = combine(combine(four[0], four[2]), combine(four[1], four[3]));
    a_rest.iter().zip(b_rest).fold(whole, |total, (a, b)| combine(total, term(*a, *b)))
}

#[inline(always)]
pub(crate) fn sum_of(pairs: [&[f32]; 2], term: impl Fn(f32, f32) -> f32) -> f32 {
    reduce(pairs, 0.0, term, |sum, term| sum + term)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of([a, b], |a, b| a * b)
}

#[inline(always)]
pub(crate) fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Turns logits into probabilities. If all are minus infinity, they become zeros.
#[inline(always)]
pub(crate) fn softmax(values: &mut [f32]) {
    let top = reduce([values, values], f32::MIN, |x, _| x, larger);
    values.iter_mut().for_each(|x| *x = exp(*x - top));
    let sum = sum_of([values, values], |x, _| x);
    let scale = if sum == 0.0 { 0.0 } else { 1.0 / sum };
    values.iter_mut().for_each(|x| *x *= scale);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_as_exact_as_it_says() {
        for x in (-5999..8800).map(|step| step as f32 / 100.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert_eq!([-61.0, f32::MIN, f32::NEG_INFINITY].map(exp), [0.0; 3]);
        assert!(exp(f32::NAN).is_nan() && exp(f32::MAX).is_finite());
    }
}
