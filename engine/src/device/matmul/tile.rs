//! The innermost loop of a product, compiled for each instruction set.

use std::ops::Range;

use pulp::Simd;

use super::pack::Strip;
use super::{Epilogue, Onto};
use crate::device::simd::{prefetch, prefetch_row, zip_row};

/// The largest tile that an instruction set's registers hold.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub lanes: usize,
    pub rows: usize,
    pub vectors: usize,
    /// Half of the smallest second-level cache that such processors have.
    pub block_floats: usize,
}

impl Shape {
    /// Sixteen registers hold 12 sums and 3 operands, and thirty-two hold 24 sums and 4 operands.
    const fn of<S: Simd>() -> Self {
        let (rows, vectors) = if S::REGISTER_COUNT >= 32 { (8, 3) } else { (6, 2) };
        let block_floats = if S::F32_LANES >= 16 { 128 << 10 } else { 64 << 10 };
        Self { lanes: S::F32_LANES, rows, vectors, block_floats }
    }

    /// The columns of each panel. The last two share evenly, as a narrow one would be slow.
    pub fn panels(self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
        let (mut start, mut left) = (columns.start, columns.len().div_ceil(self.lanes));
        std::iter::from_fn(move || {
            let vectors = if left == self.vectors + 1 { 2 } else { left.min(self.vectors) };
            let panel = start..columns.end.min(start + vectors * self.lanes);
            (start, left) = (panel.end, left - vectors);
            (vectors > 0).then_some(panel)
        })
    }

    /// The rows of each tile. What is left over goes in tiles of 4, 2 and 1.
    pub fn strips(self, rows: usize) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let count = [self.rows, 4, 2, 1].into_iter().find(|count| start + count <= rows)?;
            start += count;
            Some(start - count..start)
        })
    }
}

/// An instruction set, and what its multiplication takes a lane to hold.
pub(super) trait Isa: Copy {
    type Simd: Simd;

    fn simd(self) -> Self::Simd;

    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;

    /// Runs an `#[inline(always)]` closure, compiled for these instructions.
    fn vectorize(self, kernel: impl FnOnce());
}

pub(super) type Vector<I> = <<I as Isa>::Simd as Simd>::f32s;

macro_rules! multiplies_f32 {
    ($simd:ty) => {
        impl Isa for $simd {
            type Simd = Self;

            #[inline(always)]
            fn simd(self) -> Self {
                self
            }

            #[inline(always)]
            fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
                self.mul_add_e_f32s(a, b, sum)
            }

            #[inline(always)]
            fn vectorize(self, kernel: impl FnOnce()) {
                Simd::vectorize(self, kernel)
            }
        }
    };
}

multiplies_f32!(pulp::Scalar);
#[cfg(target_arch = "x86_64")]
multiplies_f32!(pulp::x86::V3);
#[cfg(target_arch = "x86_64")]
multiplies_f32!(pulp::x86::V4);
#[cfg(target_arch = "aarch64")]
multiplies_f32!(pulp::aarch64::Neon);

/// An [`Isa`] without its types, so that the loops around a tile are compiled only once.
pub(super) trait Kernels {
    fn shape(&self) -> Shape;

    fn multiply(&self, tile: &mut Tile<'_>);
}

impl<I: Isa> Kernels for I {
    fn shape(&self) -> Shape {
        Shape::of::<I::Simd>()
    }

    fn multiply(&self, tile: &mut Tile<'_>) {
        match tile.width.div_ceil(I::Simd::F32_LANES) {
            3 if const { Shape::of::<I::Simd>().vectors == 3 } => tile.run_rows::<I, 3>(*self),
            2 => tile.run_rows::<I, 2>(*self),
            _ => tile.run_rows::<I, 1>(*self),
        }
    }
}

pub(super) struct Tile<'a> {
    pub strip: Strip<'a>,
    /// Row `k` of the panel starts at `panel[k * panel_step]`, and has whole vectors.
    pub panel: &'a [f32],
    pub panel_step: usize,
    pub depth: usize,
    /// Of a transposed matrix: what to prefetch meanwhile, and the stride of its `depth / 2` lines.
    pub ahead: (&'a [f32], usize),
    pub rows: usize,
    /// The columns of the panel that are not padding.
    pub width: usize,
    /// Starts at the tile's first element, as the slices in `onto` and `epilogue` do.
    pub out: &'a mut [f32],
    pub out_stride: usize,
    pub onto: Onto<'a>,
    pub epilogue: Epilogue<'a>,
}

impl Tile<'_> {
    #[inline(always)]
    fn run_rows<I: Isa, const VECTORS: usize>(&mut self, isa: I) {
        match self.rows {
            8 if const { Shape::of::<I::Simd>().rows == 8 } => self.run_full::<I, 8, VECTORS>(isa),
            6 if const { Shape::of::<I::Simd>().rows == 6 } => self.run_full::<I, 6, VECTORS>(isa),
            4 => self.run::<I, 4, VECTORS>(isa, |strip| (strip, false)),
            2 => self.run::<I, 2, VECTORS>(isa, |strip| (strip, false)),
            _ => self.run::<I, 1, VECTORS>(isa, |strip| (strip, false)),
        }
    }

    /// Restates the stride that is 1, so that the inner loop gets it as a constant. Only a transposed
    /// strip has the next one prefetched, as the processor foresees the other kind.
    #[inline(always)]
    fn run_full<I: Isa, const ROWS: usize, const VECTORS: usize>(&mut self, isa: I) {
        if self.strip.row_stride == 1 {
            self.run::<I, ROWS, VECTORS>(isa, |strip| (Strip { row_stride: 1, ..strip }, true))
        } else {
            self.run::<I, ROWS, VECTORS>(isa, |strip| (Strip { step: 1, ..strip }, false))
        }
    }

    #[inline(always)]
    fn run<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        restate: impl FnOnce(Strip<'_>) -> (Strip<'_>, bool),
    ) {
        isa.vectorize(
            #[inline(always)]
            move || {
                self.prefetch_result::<ROWS>(VECTORS * I::Simd::F32_LANES);
                let sums = self.sums::<I, ROWS, VECTORS>(isa, restate(self.strip));
                if self.width == VECTORS * I::Simd::F32_LANES {
                    self.store(isa.simd(), sums);
                } else {
                    // A copy, so that the sums themselves never need an address.
                    let copy = sums;
                    self.store_ragged(bytemuck::cast_slice(copy.as_flattened()));
                }
            },
        );
    }

    #[inline(always)]
    fn prefetch_result<const ROWS: usize>(&self, width: usize) {
        for start in (0..ROWS).map(|row| row * self.out_stride) {
            prefetch_row(self.out, start, width);
            if let Epilogue::ReluGradient(y) = self.epilogue {
                prefetch_row(y, start, width);
            }
        }
    }

    #[inline(always)]
    fn sums<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        (Strip { values, row_stride, step }, prefetches): (Strip<'_>, bool),
    ) -> [[Vector<I>; VECTORS]; ROWS] {
        let (simd, &Self { panel, panel_step, depth, .. }) = (isa.simd(), self);
        let width = VECTORS * I::Simd::F32_LANES;
        assert!(depth == 0 || (ROWS - 1) * row_stride + (depth - 1) * step < values.len());
        assert!(depth == 0 || (depth - 1) * panel_step + width <= panel.len());
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        let mut accumulate = {
            #[inline(always)]
            |k: usize| {
                // SAFETY: `k` is below `depth`, and the second assertion checks the largest.
                let b = unsafe { panel.get_unchecked(k * panel_step..k * panel_step + width) };
                let b = I::Simd::as_simd_f32s(b).0;
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: likewise, by the first assertion.
                    let a = unsafe { *values.get_unchecked(row * row_stride + k * step) };
                    for vector in 0..VECTORS {
                        sums[vector] = isa.mul_add(simd.splat_f32s(a), b[vector], sums[vector]);
                    }
                }
            }
        };
        for pair in 0..depth / 2 {
            if prefetches {
                prefetch(self.ahead.0, pair * self.ahead.1);
            }
            accumulate(2 * pair);
            accumulate(2 * pair + 1);
        }
        if depth % 2 == 1 {
            accumulate(depth - 1);
        }
        sums
    }

    #[inline(always)]
    fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: [[S::f32s; VECTORS]; ROWS],
    ) {
        let (width, zero) = (VECTORS * S::F32_LANES, simd.splat_f32s(0.0));
        for (row, mut sums) in sums.into_iter().enumerate() {
            let out = &mut self.out[row * self.out_stride..][..width];
            let before = match self.onto {
                Onto::Zero => None,
                Onto::Bias(bias) => Some(&bias[..width]),
                Onto::Output => Some(&*out),
            };
            if let Some(before) = before {
                for (sum, before) in sums.iter_mut().zip(S::as_simd_f32s(before).0) {
                    *sum = simd.add_f32s(*sum, *before);
                }
            }
            match self.epilogue {
                Epilogue::None => {}
                Epilogue::Relu => {
                    for sum in &mut sums {
                        *sum = simd.select_f32s(simd.less_than_f32s(*sum, zero), zero, *sum);
                    }
                }
                Epilogue::ReluGradient(y) => {
                    let y = S::as_simd_f32s(&y[row * self.out_stride..][..width]).0;
                    for (sum, y) in sums.iter_mut().zip(y) {
                        let is_active = simd.less_than_f32s(zero, *y);
                        let slope = simd.select_f32s(is_active, simd.splat_f32s(1.0), zero);
                        *sum = simd.mul_f32s(*sum, slope);
                    }
                }
            }
            S::as_mut_simd_f32s(out).0.copy_from_slice(&sums);
        }
    }

    /// For a tile whose last vector is partly padding.
    #[inline(never)]
    fn store_ragged(&mut self, sums: &[f32]) {
        for (row, sums) in sums.chunks_exact(sums.len() / self.rows).enumerate() {
            let out = &mut self.out[row * self.out_stride..][..self.width];
            match self.onto {
                Onto::Output => zip_row(out, sums, |before, sum| before + sum),
                _ => zip_row(out, sums, |_, sum| sum),
            }
            if let Onto::Bias(bias) = self.onto {
                zip_row(out, bias, |sum, bias| sum + bias);
            }
            self.epilogue.apply(out, row * self.out_stride);
        }
    }
}

impl Epilogue<'_> {
    /// Applies it to elements that have been stored, of which the first has this index.
    #[inline(always)]
    pub(crate) fn apply(self, out: &mut [f32], first: usize) {
        match self {
            Self::None => {}
            // Not `max`, which would turn a NaN into 0 and hide a run that has diverged.
            Self::Relu => out.iter_mut().for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
            // A product, since an `if` compiles to masked stores, which are slow on AMD.
            Self::ReluGradient(y) => zip_row(out, &y[first..], |g, y| g * f32::from(y > 0.0)),
        }
    }
}
