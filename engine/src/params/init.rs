//! The initial values of parameters.

use oxteam_base::mix64;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How a parameter starts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f32),
    /// Uniform in plus or minus this, or the layer's `init_range` if it has one.
    Uniform(f32),
}

impl Init {
    /// Glorot's range, which keeps the variance of activations and of gradients level.
    pub fn glorot(fan_in: usize, fan_out: usize) -> Self {
        Self::Uniform((6.0 / (fan_in as f32 + fan_out as f32)).sqrt())
    }
}

/// Uniform initial values that depend only on the seed, the parameter's name and the position.
#[derive(Clone, Copy)]
pub(crate) struct Initializer {
    key: u64,
    /// What one step of a 24-bit signed integer is worth.
    unit: f32,
}

impl Initializer {
    pub fn new(seed: u64, name: &str, limit: f32) -> Self {
        Self { key: xxh3_64_with_seed(name.as_bytes(), seed), unit: limit / (1 << 23) as f32 }
    }

    /// For table.cu, which computes the same values.
    pub fn constants(&self) -> (u64, f32) {
        (self.key, self.unit)
    }

    /// Fills `values` with the elements of row `id`, from column `first` on.
    #[inline]
    pub fn fill(&self, id: u64, first: usize, values: &mut [f32]) {
        const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        let row = mix64(self.key ^ mix64(id));
        for (value, column) in values.iter_mut().zip(first as u64 + 1..) {
            let bits = mix64(row.wrapping_add(column.wrapping_mul(STEP)));
            // Adding zero turns the -0 of an empty range into 0.
            *value = (bits as i64 >> 40) as f32 * self.unit + 0.0;
        }
    }
}
