//! Matrix products, on the calling thread.
//!
//! `b` is copied, a cache-sized block at a time, into panels a few vectors wide. A tile of several
//! rows by one panel then stays in registers for the block's whole depth.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod pack;
#[cfg(test)]
mod tests;
mod tile;
mod vector;

use std::ops::Range;

use pulp::Arch;
use serde::{Deserialize, Serialize};

use self::pack::{STRIP_STEP, Strip, pack_panel};
use self::tile::{Kernels, Tile};

const BLOCK_DEPTH: usize = 512;

/// The number format in which matrices are multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// 32-bit floats.
    #[default]
    F32,
    /// Factors are rounded to bfloat16. Sums and stored weights stay 32-bit floats.
    Bf16,
}

impl Precision {
    /// Whether this processor has instructions for it. If not, products use 32-bit floats.
    pub fn is_supported(self) -> bool {
        cfg_select! {
            target_arch = "x86_64" => self == Self::F32 || bf16::Avx512Bf16::new().is_some(),
            _ => self == Self::F32,
        }
    }
}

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

/// What is done to each element of a result, while it is still in a register.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    None,
    Relu,
    /// The result is a gradient, and goes back through the ReLU that had this output.
    ReluGradient(&'a [f32]),
}

/// A worker's memory for products.
#[derive(Default)]
pub(crate) struct Multiplier {
    pub precision: Precision,
    packed: Vec<f32>,
    /// Both factors in bfloat16.
    #[cfg(target_arch = "x86_64")]
    rounded: [Vec<f32>; 2],
}

impl Multiplier {
    /// `out = onto + a × b`, row-major.
    pub fn product(&mut self, out: &mut [f32], onto: Onto<'_>, a: Matrix<'_>, b: Matrix<'_>) {
        self.run(Product { out, onto, a, b, epilogue: Epilogue::None });
    }

    pub fn run(&mut self, product: Product<'_>) {
        self.run_with(Arch::new(), product);
    }

    fn run_with(&mut self, arch: Arch, product: Product<'_>) {
        let Product { a, b, .. } = product;
        let agree = a.columns == b.rows && product.out.len() == a.rows * b.columns;
        assert!(agree, "matrix shapes disagree");
        if b.columns == 1 && a.rows > 0 && a.columns > 0 {
            return arch.dispatch(vector::TimesVector(product));
        }
        #[cfg(target_arch = "x86_64")]
        if let (Precision::Bf16, Some(isa)) = (self.precision, bf16::Avx512Bf16::new()) {
            let [left, right] = &mut self.rounded;
            let (a, b) = (isa.round(a, left), isa.round(b.transpose(), right).transpose());
            return Product { a, b, ..product }.by_tiles(&isa, &mut self.packed);
        }
        match arch {
            #[cfg(target_arch = "x86_64")]
            Arch::V4(isa) => product.by_tiles(&isa, &mut self.packed),
            #[cfg(target_arch = "x86_64")]
            Arch::V3(isa) => product.by_tiles(&isa, &mut self.packed),
            #[cfg(target_arch = "aarch64")]
            Arch::Neon(isa) => product.by_tiles(&isa, &mut self.packed),
            _ => product.by_tiles(&pulp::Scalar::new(), &mut self.packed),
        }
    }
}

/// `out = epilogue(onto + a × b)`, row-major.
pub(crate) struct Product<'a> {
    pub out: &'a mut [f32],
    pub onto: Onto<'a>,
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub epilogue: Epilogue<'a>,
}

impl Product<'_> {
    fn by_tiles(mut self, kernels: &dyn Kernels, memory: &mut Vec<f32>) {
        let (shape, Self { a, b, onto, epilogue, .. }) = (kernels.shape(), &self);
        let (depth, width, onto, epilogue) = (a.columns, b.columns, *onto, *epilogue);
        let panel_width = shape.lanes * shape.vectors;
        // With room to start on a cache line, and for a block rounded up to whole panels.
        memory.resize(16 + shape.block_floats + BLOCK_DEPTH * (panel_width + STRIP_STEP), 0.0);
        let start = memory.as_ptr().align_offset(64);
        for part in blocks(depth, BLOCK_DEPTH, 1) {
            self.onto = if part.start == 0 { onto } else { Onto::Output };
            self.epilogue = if part.end == depth { epilogue } else { Epilogue::None };
            for columns in blocks(width, shape.block_floats / part.len().max(1), panel_width) {
                self.block(kernels, part.clone(), columns, &mut memory[start..]);
            }
        }
    }

    /// Multiplies all rows of `a` by one block of `b`.
    fn block(
        &mut self,
        kernels: &dyn Kernels,
        depth: Range<usize>,
        columns: Range<usize>,
        memory: &mut [f32],
    ) {
        let (shape, &mut Self { a, b, onto, epilogue, .. }) = (kernels.shape(), &mut *self);
        let (strip_copy, packed) = memory.split_at_mut(BLOCK_DEPTH * STRIP_STEP);
        let panels = shape.panels(columns.clone());
        let packed_at = |panel: &Range<usize>| (panel.start - columns.start) * depth.len();
        // With so few rows, as when one request is scored, copying would take most of the time.
        let is_read_in_place = |panel: &Range<usize>| {
            a.rows <= 2 * shape.rows && !b.transposed && panel.len().is_multiple_of(shape.lanes)
        };
        for panel in panels.clone().filter(|panel| !is_read_in_place(panel)) {
            let width = panel.len().next_multiple_of(shape.lanes);
            let to = &mut packed[packed_at(&panel)..][..depth.len() * width];
            pack_panel(b, depth.clone(), panel, to, width);
        }
        let is_reused = columns.len() > 2 * shape.lanes * shape.vectors;
        for rows in shape.strips(a.rows) {
            let strip = Strip::of(a, rows.clone(), depth.clone(), is_reused, strip_copy);
            for (number, panel) in panels.clone().enumerate() {
                // The first two tiles share the lines of a later strip.
                let later = a.values.get((depth.start + number) * a.rows + rows.end + 16..);
                let ahead =
                    later.filter(|_| number < 2).map_or((a.values, 0), |it| (it, 2 * a.rows));
                let first = rows.start * b.columns + panel.start;
                let (values, panel_step) = if is_read_in_place(&panel) {
                    let from = b.values.get(depth.start * b.columns + panel.start..);
                    (from.unwrap_or_default(), b.columns)
                } else {
                    (&packed[packed_at(&panel)..], panel.len().next_multiple_of(shape.lanes))
                };
                kernels.multiply(&mut Tile {
                    strip,
                    panel: values,
                    panel_step,
                    depth: depth.len(),
                    ahead,
                    rows: rows.len(),
                    width: panel.len(),
                    out: &mut self.out[first..],
                    out_stride: b.columns,
                    onto: match onto {
                        Onto::Bias(bias) => Onto::Bias(&bias[panel.start..]),
                        other => other,
                    },
                    epilogue: match epilogue {
                        Epilogue::ReluGradient(y) => Epilogue::ReluGradient(&y[first..]),
                        other => other,
                    },
                });
            }
        }
    }
}

/// `0..total` in equal parts of about `most` at most, each a multiple of `unit`. Never no part.
fn blocks(total: usize, most: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let size = total.div_ceil(total.div_ceil(most).max(1)).max(1).next_multiple_of(unit);
    (0..total.max(1)).step_by(size).map(move |start| start..total.min(start + size))
}
