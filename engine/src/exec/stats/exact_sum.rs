//! A sum of doubles with no rounding until it is read.

use super::next;

/// 32-bit digits from 2^-1074 to beyond the largest double.
const DIGITS: usize = 68;

/// A fixed-point total wide enough for any double, so addition is exact and its order irrelevant.
#[derive(Clone)]
pub(super) struct ExactSum {
    /// Each digit has 96 spare bits, so carries can wait until the sum is read.
    digits: [i128; DIGITS],
    /// The infinities and NaNs, which also sum alike in any order.
    not_finite: f64,
}

impl Default for ExactSum {
    fn default() -> Self {
        Self { digits: [0; DIGITS], not_finite: 0.0 }
    }
}

impl ExactSum {
    pub fn add(&mut self, value: f64) {
        if !value.is_finite() {
            self.not_finite += value;
            return;
        }
        let (exponent, fraction) =
            ((value.to_bits() >> 52) as usize & 0x7FF, value.to_bits() & ((1 << 52) - 1));
        let (mantissa, shift) =
            if exponent == 0 { (fraction, 0) } else { (fraction | (1 << 52), exponent - 1) };
        let aligned = u128::from(mantissa) << (shift % 32);
        for part in 0..3 {
            let digit = i128::from((aligned >> (32 * part)) as u32);
            self.digits[shift / 32 + part] += if value < 0.0 { -digit } else { digit };
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.digits.iter_mut().zip(other.digits).for_each(|(mine, theirs)| *mine += theirs);
        self.not_finite += other.not_finite;
    }

    pub fn write(&self, words: &mut Vec<u64>) {
        words.extend(self.digits.iter().flat_map(|digit| [*digit as u64, (*digit >> 64) as u64]));
        words.push(self.not_finite.to_bits());
    }

    pub fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        let digits =
            std::array::from_fn(|_| i128::from(next(words)) | i128::from(next(words)) << 64);
        Self { digits, not_finite: f64::from_bits(next(words)) }
    }

    /// The total, to within a unit in the last place.
    pub fn value(&self) -> f64 {
        let carried = |sign: i128| {
            let mut carry = 0;
            let digits = self.digits.map(|digit| {
                let total = sign * digit + carry;
                carry = total >> 32;
                total as u32
            });
            (digits, carry < 0)
        };
        let (sign, (digits, _)) =
            if carried(1).1 { (-1.0, carried(-1)) } else { (1.0, carried(1)) };
        // In two factors, since the lowest and highest digits' weights are not normal doubles.
        let weigh = |(digit, place): (u32, i32)| {
            f64::from(digit) * 2f64.powi(16 * place - 537) * 2f64.powi(16 * place - 537)
        };
        sign * digits.into_iter().zip(0..).map(weigh).sum::<f64>() + self.not_finite
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(values: &[f64]) -> f64 {
        let mut sum = ExactSum::default();
        values.iter().for_each(|value| sum.add(*value));
        sum.value()
    }

    #[test]
    fn nothing_is_lost_to_rounding() {
        assert_eq!(total(&[1e300, 1.5, -1e300]), 1.5);
        assert_eq!(total(&[0.25, -3.0]), -2.75);
        assert_eq!(total(&[f64::MAX, f64::MAX, -f64::MAX]), f64::MAX);
        assert_eq!(total(&[5e-324, 5e-324]), 1e-323);
        assert_eq!(total(&[]), 0.0);
        assert_eq!(total(&[1.0, f64::INFINITY]), f64::INFINITY);
    }

    #[test]
    fn order_and_grouping_change_no_bit() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut values: Vec<f64> =
            (0..1000).map(|_| (rng.f64() - 0.5) * 10f64.powi(rng.i32(-9..9))).collect();
        let expected = total(&values);
        rng.shuffle(&mut values);
        let mut parts = [ExactSum::default(), ExactSum::default()];
        values.iter().for_each(|value| parts[rng.usize(..2)].add(*value));
        let [mut first, second] = parts;
        first.merge(&second);
        assert_eq!(first.value().to_bits(), expected.to_bits());
        assert!((expected / values.iter().sum::<f64>() - 1.0).abs() < 1e-12);
    }
}
