//! A slot's `offset`, `scale` and `log1p`, and its buckets.

use crate::schema::SlotDesc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Transform {
    offset: f32,
    scale: f32,
    log1p: bool,
}

impl Transform {
    pub fn of(slot: &SlotDesc) -> Self {
        // Adding -0 changes no number, not even -0.
        let (offset, scale) = (slot.offset.unwrap_or(-0.0), slot.scale.unwrap_or(1.0));
        Self { offset, scale, log1p: slot.log1p }
    }

    pub fn describe(self) -> oxteam_base::Transform {
        let (offset, scale) =
            (Some(self.offset).filter(|x| *x != 0.0), Some(self.scale).filter(|x| *x != 1.0));
        oxteam_base::Transform { default: None, offset, scale, log1p: self.log1p }
    }

    pub fn apply(self, values: &mut [f32]) {
        if (self.offset, self.scale) != (0.0, 1.0) {
            values.iter_mut().for_each(|x| *x = (*x + self.offset) * self.scale);
        }
        if self.log1p {
            values.iter_mut().for_each(|x| *x = x.abs().ln_1p().copysign(*x));
        }
    }

    pub fn of_one(self, x: f32) -> f32 {
        let mut values = [x];
        self.apply(&mut values);
        values[0]
    }

    /// Inverts the transform, which gives the file's number up to rounding.
    pub fn undo(self, x: f32) -> f64 {
        let x = f64::from(x);
        let x = if self.log1p { x.abs().exp_m1().copysign(x) } else { x };
        x / f64::from(self.scale) - f64::from(self.offset)
    }

    /// How many of the `boundaries` `x` has reached.
    #[inline]
    pub fn bucket_among(self, x: f32, boundaries: &[f32]) -> i64 {
        let x = (x + self.offset) * self.scale;
        boundaries.partition_point(|boundary| *boundary <= x) as i64
    }

    /// The bucket of `x`, when each doubling of 1 + |x| is cut into `per_doubling` equal parts.
    /// It takes no logarithm, so that every machine draws the same borders.
    #[inline]
    pub fn log_bucket(self, x: f32, per_doubling: u32) -> i64 {
        let x = (x + self.offset) * self.scale;
        // The bits of a float are its exponent and then its mantissa, so they rise roughly as log2.
        let bits = (1.0 + f64::from(x.abs())).to_bits() - 1f64.to_bits();
        let bucket = ((u128::from(bits) * u128::from(per_doubling)) >> 52) as i64;
        if x < 0.0 { -1 - bucket } else { bucket }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table of docs/slots.md.
    #[test]
    fn buckets_widen_with_the_count() {
        let bucket = |x| Transform::of(&SlotDesc::category("n")).log_bucket(x, 2);
        assert_eq!(
            [0., 1., 2., 3., 4., 5., 6., 7., 1000.].map(bucket),
            [0, 2, 3, 4, 4, 5, 5, 6, 19]
        );
        assert_eq!([-0.0, -0.1, -1.0].map(bucket), [0, -1, -3]);
    }
}
