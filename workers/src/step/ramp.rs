//! How many batches may work on the same weights, as training goes on.
//!
//! Early updates are large, and each changes what the next should be, so they must follow one
//! another. Later gradients are mostly noise, and lose little by being taken together.

/// A schedule that allows one batch at first, and one more with each level.
#[derive(Clone, Copy)]
pub struct Ramp {
    /// The batches of training from one level to the next, at the start.
    pub batches_per_level: u64,
}

/// Later levels take longer: level n is not reached before this many times n² batches.
const SQUARES: u64 = 4;

impl Ramp {
    /// That of Hogwild and `downpour`.
    pub(crate) const ASYNCHRONOUS: Self = Self { batches_per_level: 128 };

    /// How many batches may work together, once the model has been `trained` on that many batches.
    pub fn width(self, trained: u64) -> u64 {
        1 + (trained / self.batches_per_level).min((trained / SQUARES).isqrt())
    }

    /// The batches of training after which that width is first allowed.
    pub fn start_of(self, width: u64) -> u64 {
        (width - 1).saturating_mul(self.batches_per_level.max(SQUARES * (width - 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_linear_and_then_a_root_and_each_width_starts_where_it_says() {
        let ramp = Ramp { batches_per_level: 128 };
        assert_eq!([2, 16, 33, 64].map(|width| ramp.start_of(width)), [128, 1920, 4096, 15_876]);
        for width in 2..300 {
            let start = ramp.start_of(width);
            assert_eq!([ramp.width(start - 1), ramp.width(start)], [width - 1, width]);
        }
    }
}
