//! Matrix products, on the calling thread and without allocating.
//!
//! `b` is copied, a cache-sized block at a time, into panels two vectors wide. A tile of six rows
//! by one panel then stays in registers for the block's whole depth.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use crate::device::simd::zip_row;

/// Twelve accumulators and three operands fill the sixteen registers of AVX2.
const TILE_ROWS: usize = 6;
const BLOCK_DEPTH: usize = 256;
/// Half of a small second-level cache.
const BLOCK_FLOATS: usize = 64 << 10;
/// Floats per step of a copied strip of `a`: a tile's rows, rounded up to one cheap move.
const STRIP_STEP: usize = 8;

/// A matrix over a slice, which may be viewed transposed.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    transposed: bool,
}

impl<'a> Matrix<'a> {
    /// The row-major matrix with this many columns that `values` holds.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, rows: values.len() / columns, columns, transposed: false }
    }

    pub fn transpose(self) -> Self {
        Self { rows: self.columns, columns: self.rows, transposed: !self.transposed, ..self }
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Onto<'a> {
    Zero,
    /// One value per column.
    Bias(&'a [f32]),
    /// What the output already holds.
    Output,
}

impl Onto<'_> {
    #[inline(always)]
    fn store(self, out: &mut [f32], sums: &[f32]) {
        match self {
            Self::Zero => zip_row(out, sums, |_, sum| sum),
            Self::Output => zip_row(out, sums, |before, sum| before + sum),
            Self::Bias(bias) => {
                zip_row(out, sums, |_, sum| sum);
                zip_row(out, bias, |sum, bias| sum + bias);
            }
        }
    }
}

/// A worker's memory for products.
#[derive(Default)]
pub(crate) struct Multiplier {
    packed: Vec<f32>,
}

impl Multiplier {
    /// `out = onto + a × b`, row-major.
    pub fn product(&mut self, out: &mut [f32], onto: Onto<'_>, a: Matrix<'_>, b: Matrix<'_>) {
        self.product_with(Arch::new(), out, onto, a, b);
    }

    fn product_with(
        &mut self,
        arch: Arch,
        out: &mut [f32],
        onto: Onto<'_>,
        a: Matrix<'_>,
        b: Matrix<'_>,
    ) {
        assert!(a.columns == b.rows && out.len() == a.rows * b.columns, "matrix shapes disagree");
        // With room to start on a cache line, and for a block rounded up to whole panels.
        self.packed.resize(16 + BLOCK_FLOATS + BLOCK_DEPTH * (32 + STRIP_STEP), 0.0);
        let start = self.packed.as_ptr().align_offset(64);
        arch.dispatch(Product { out, onto, a, b, packed: &mut self.packed[start..] });
    }
}

struct Product<'a> {
    out: &'a mut [f32],
    onto: Onto<'a>,
    a: Matrix<'a>,
    b: Matrix<'a>,
    packed: &'a mut [f32],
}

/// `0..total` in equal parts of about `most` at most, each a multiple of `unit`. Never no part.
#[inline(always)]
fn blocks(total: usize, most: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let size = total.div_ceil(total.div_ceil(most).max(1)).max(1).next_multiple_of(unit);
    (0..total.max(1)).step_by(size).map(move |start| start..total.min(start + size))
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { out, onto, a, b, packed } = self;
        if b.columns == 1 && a.rows > 0 && a.columns > 0 {
            return times_vector(simd, out, onto, a, b.values);
        }
        let (strip_copy, packed) = packed.split_at_mut(BLOCK_DEPTH * STRIP_STEP);
        let panel_width = 2 * S::F32_LANES;
        for depth in blocks(a.columns, BLOCK_DEPTH, 1) {
            let onto = if depth.start == 0 { onto } else { Onto::Output };
            for columns in blocks(b.columns, BLOCK_FLOATS / depth.len().max(1), panel_width) {
                let panel_floats = depth.len() * panel_width;
                for (panel, first) in columns.clone().step_by(panel_width).enumerate() {
                    let to = &mut packed[panel * panel_floats..][..panel_floats];
                    pack_panel(
                        b,
                        depth.clone(),
                        first..columns.end.min(first + panel_width),
                        to,
                        panel_width,
                    );
                }
                for row in (0..a.rows).step_by(TILE_ROWS) {
                    let rows = row..a.rows.min(row + TILE_ROWS);
                    let strip = Strip::of(
                        a,
                        rows.clone(),
                        depth.clone(),
                        columns.len() > 4 * panel_width,
                        strip_copy,
                    );
                    for (panel, first) in columns.clone().step_by(panel_width).enumerate() {
                        let tile = Tile {
                            strip,
                            panel: &packed[panel * panel_floats..][..panel_floats],
                            out: &mut out[row * b.columns + first..],
                            out_stride: b.columns,
                            width: panel_width.min(columns.end - first),
                            onto: if let Onto::Bias(bias) = onto {
                                Onto::Bias(&bias[first..])
                            } else {
                                onto
                            },
                        };
                        match (rows.len(), tile.width > S::F32_LANES) {
                            (6, true) if a.transposed => {
                                tile.with_row_stride(1).run::<S, 6, 2>(simd)
                            }
                            (6, true) => tile.with_step(1).run::<S, 6, 2>(simd),
                            (6, false) => tile.run::<S, 6, 1>(simd),
                            (5, _) => tile.run::<S, 5, 2>(simd),
                            (4, _) => tile.run::<S, 4, 2>(simd),
                            (3, _) => tile.run::<S, 3, 2>(simd),
                            (2, _) => tile.run::<S, 2, 2>(simd),
                            _ => tile.run::<S, 1, 2>(simd),
                        }
                    }
                }
            }
        }
    }
}

/// A product with one column, as a model's last layer has. Tiles would be nearly all padding.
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

/// Copies a part of `b` into rows of `width` floats, padded with zeros.
#[inline(always)]
fn pack_panel(
    b: Matrix<'_>,
    depth: Range<usize>,
    columns: Range<usize>,
    to: &mut [f32],
    width: usize,
) {
    const SQUARE: usize = 4;
    if columns.len() < width {
        to.fill(0.0);
    }
    if !b.transposed {
        for (to, k) in to.chunks_exact_mut(width).zip(depth) {
            let from = &b.values[k * b.columns + columns.start..];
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

/// A tile's rows of `a`: element `(i, k)` is `values[i * row_stride + k * step]`.
#[derive(Clone, Copy)]
struct Strip<'a> {
    values: &'a [f32],
    row_stride: usize,
    step: usize,
}

impl<'a> Strip<'a> {
    /// A transposed strip takes a cache line per step, so one that is `reused` is copied first.
    #[inline(always)]
    fn of(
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
        if !reused {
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

struct Tile<'a> {
    strip: Strip<'a>,
    panel: &'a [f32],
    /// Starts at the tile's first element.
    out: &'a mut [f32],
    out_stride: usize,
    /// The columns of the panel that are not padding.
    width: usize,
    onto: Onto<'a>,
}

impl Tile<'_> {
    /// Restates a stride that is known to be this, so that the inner loop gets it as a constant.
    #[inline(always)]
    fn with_row_stride(self, row_stride: usize) -> Self {
        Self { strip: Strip { row_stride, ..self.strip }, ..self }
    }

    /// As `with_row_stride`.
    #[inline(always)]
    fn with_step(self, step: usize) -> Self {
        Self { strip: Strip { step, ..self.strip }, ..self }
    }

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) {
        let Self { strip: Strip { values, row_stride, step }, panel, out, out_stride, width, onto } =
            self;
        let panel = S::as_simd_f32s(panel).0.as_chunks::<2>().0;
        assert!(
            panel.is_empty() || (ROWS - 1) * row_stride + (panel.len() - 1) * step < values.len()
        );
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        let mut accumulate = {
            #[inline(always)]
            |k: usize, b: &[S::f32s; 2]| {
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: `k` is an index of `panel`, and the assertion checks the largest.
                    let a = simd
                        .splat_f32s(unsafe { *values.get_unchecked(row * row_stride + k * step) });
                    for vector in 0..VECTORS {
                        sums[vector] = simd.mul_add_e_f32s(a, b[vector], sums[vector]);
                    }
                }
            }
        };
        let (unrolled, rest) = panel.as_chunks::<4>();
        for (group, [b0, b1, b2, b3]) in unrolled.iter().enumerate() {
            accumulate(4 * group, b0);
            accumulate(4 * group + 1, b1);
            accumulate(4 * group + 2, b2);
            accumulate(4 * group + 3, b3);
        }
        for (k, b) in (4 * unrolled.len()..).zip(rest) {
            accumulate(k, b);
        }
        if width == VECTORS * S::F32_LANES {
            for (row, sums) in sums.into_iter().enumerate() {
                onto.store(
                    &mut out[row * out_stride..][..VECTORS * S::F32_LANES],
                    bytemuck::cast_slice(&sums),
                );
            }
        } else {
            for (row, sums) in sums.into_iter().enumerate() {
                onto.store(&mut out[row * out_stride..][..width], bytemuck::cast_slice(&sums));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, so that every order of summation gives the same floats.
    #[test]
    fn products_of_every_layout_and_edge_are_exact() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut shapes: Vec<[usize; 3]> =
            (0..150).map(|_| [rng.usize(1..20), rng.usize(1..20), rng.usize(1..80)]).collect();
        shapes.extend([
            [7, 600, 33],
            [13, 256, 515],
            [9, 1, 70_000],
            [21, 43, 1],
            [5, 0, 3],
            [0, 5, 3],
        ]);
        let mut multiplier = Multiplier::default();
        for [m, k, n] in shapes {
            let [a, b, bias, before] = [m * k, k * n, n, m * n]
                .map(|len| (0..len).map(|_| f32::from(rng.i8(-4..=4))).collect::<Vec<_>>());
            for (a_transposed, b_transposed) in [(false, false), (true, false), (false, true)] {
                let a = Matrix { values: &a, rows: m, columns: k, transposed: a_transposed };
                let b = Matrix { values: &b, rows: k, columns: n, transposed: b_transposed };
                let at = |x: Matrix<'_>, i: usize, j: usize| {
                    x.values[if x.transposed { j * x.rows + i } else { i * x.columns + j }]
                };
                let choice = rng.usize(..3);
                let start = |cell: usize| [0.0, bias[cell % n], before[cell]][choice];
                let expected: Vec<f32> = (0..m * n)
                    .map(|cell| {
                        (0..k).fold(start(cell), |sum, x| {
                            sum + at(a, cell / n, x) * at(b, x, cell % n)
                        })
                    })
                    .collect();
                for arch in [Arch::new(), Arch::Scalar] {
                    let mut out = before.clone();
                    multiplier.product_with(
                        arch,
                        &mut out,
                        [Onto::Zero, Onto::Bias(&bias), Onto::Output][choice],
                        a,
                        b,
                    );
                    assert!(
                        out == expected,
                        "{m} x {k} x {n}, transposed {a_transposed} and {b_transposed}"
                    );
                }
            }
        }
    }
}
