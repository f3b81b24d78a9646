//! Copying parts of the factors into the order in which tiles read them.

use std::ops::Range;

use super::Matrix;
use crate::device::simd::{prefetch_row, specialize_width, vectorized, zip_row};

/// Floats per step of a copied strip of `a`: a tile's rows, rounded up to one cheap move.
pub(super) const STRIP_STEP: usize = 8;

/// Copies a part of `b` into rows of `width` floats, padded with zeros.
pub(super) fn pack_panel(
    b: Matrix<'_>,
    depth: Range<usize>,
    columns: Range<usize>,
    to: &mut [f32],
    width: usize,
) {
    vectorized(
        #[inline(always)]
        || specialize_width!(width in [16, 32, 48] => pack(b, depth, columns, to, width)),
    );
}

#[inline(always)]
fn pack(b: Matrix<'_>, depth: Range<usize>, columns: Range<usize>, to: &mut [f32], width: usize) {
    const SQUARE: usize = 4;
    if columns.len() < width {
        to.fill(0.0);
    }
    if !b.transposed {
        for (to, k) in to.chunks_exact_mut(width).zip(depth) {
            let from = &b.values[k * b.columns + columns.start..];
            prefetch_row(from, 12 * b.columns, width);
            if columns.len() == width {
                to.copy_from_slice(&from[..width]);
            } else {
                zip_row(&mut to[..columns.len()], from, |_, x| x);
            }
        }
        return;
    }
    let column = |at: usize| &b.values[(columns.start + at) * b.rows..][depth.clone()];
    // Whole squares, which compile to vector shuffles; then the edges.
    let (square_columns, square_depth) =
        (columns.len() / SQUARE * SQUARE, depth.len() / SQUARE * SQUARE);
    for at in (0..square_columns).step_by(SQUARE) {
        let [c0, c1, c2, c3] = [column(at), column(at + 1), column(at + 2), column(at + 3)]
            .map(|column| column.as_chunks::<SQUARE>().0);
        for (to, ((c0, c1), (c2, c3))) in
            to.chunks_exact_mut(SQUARE * width).zip(c0.iter().zip(c1).zip(c2.iter().zip(c3)))
        {
            let square = [*c0, *c1, *c2, *c3];
            for k in 0..SQUARE {
                to[k * width + at..][..SQUARE].copy_from_slice(&[
                    square[0][k],
                    square[1][k],
                    square[2][k],
                    square[3][k],
                ]);
            }
        }
    }
    for at in 0..columns.len() {
        for k in if at < square_columns { square_depth } else { 0 }..depth.len() {
            to[k * width + at] = column(at)[k];
        }
    }
}

/// A tile's rows of `a`: element `(i, k)` is `values[i * row_stride + k * step]`. One of the two
/// strides is 1.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub step: usize,
}

impl<'a> Strip<'a> {
    /// A transposed strip takes a cache line per step. If it is `reused`, and those lines would evict
    /// each other, it is copied first.
    pub fn of(
        a: Matrix<'a>,
        rows: Range<usize>,
        depth: Range<usize>,
        reused: bool,
        copy: &'a mut [f32],
    ) -> Self {
        if !a.transposed {
            return Self {
                values: &a.values[rows.start * a.columns + depth.start..],
                row_stride: a.columns,
                step: 1,
            };
        }
        let values = a.values.get(depth.start * a.rows + rows.start..).unwrap_or_default();
        if !reused || !a.rows.is_multiple_of(256) {
            return Self { values, row_stride: 1, step: a.rows };
        }
        for (k, to) in copy.as_chunks_mut::<STRIP_STEP>().0[..depth.len()].iter_mut().enumerate() {
            match values[k * a.rows..].first_chunk() {
                Some(from) => *to = *from,
                None => to[..rows.len()].copy_from_slice(&values[k * a.rows..][..rows.len()]),
            }
        }
        Self { values: copy, row_stride: 1, step: STRIP_STEP }
    }
}
