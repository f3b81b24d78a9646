//! A product with one column, as a model's last layer has. Tiles would be nearly all padding.

use pulp::{Simd, WithSimd};

use super::{Matrix, Onto, Product};
use crate::device::simd::zip_row;

pub(super) struct TimesVector<'a>(pub Product<'a>);

impl WithSimd for TimesVector<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Product { out, onto, a, b, epilogue } = self.0;
        times_vector(simd, out, onto, a, b.values);
        epilogue.apply(out, 0);
    }
}

#[inline(always)]
fn times_vector<S: Simd>(simd: S, out: &mut [f32], onto: Onto<'_>, a: Matrix<'_>, vector: &[f32]) {
    match onto {
        Onto::Zero => out.fill(0.0),
        Onto::Bias(bias) => out.fill(bias[0]),
        Onto::Output => {}
    }
    if a.transposed {
        for (column, factor) in a.values.chunks_exact(a.rows).zip(vector) {
            zip_row(out, column, |sum, x| sum + x * factor);
        }
        return;
    }
    let (vectors, rest) = S::as_simd_f32s(vector);
    for (out, row) in out.iter_mut().zip(a.values.chunks_exact(a.columns)) {
        let (row_vectors, row_rest) = S::as_simd_f32s(row);
        let mut sum = simd.splat_f32s(0.0);
        for (x, factor) in row_vectors.iter().zip(vectors) {
            sum = simd.mul_add_e_f32s(*x, *factor, sum);
        }
        *out += row_rest
            .iter()
            .zip(rest)
            .fold(simd.reduce_sum_f32s(sum), |sum, (x, factor)| sum + x * factor);
    }
}
