//! What a table's row holds, and where a stripe keeps its rows.

use oxteam_base::{Cancel, Error, ErrorKind, GrowingPages, Pages, Result};

use super::half::{F16_LIMIT, Half, Rounding};
use super::locks::STRIPES;
use super::stripe::Counts;
use super::{INDEX_BYTES, TableSize};
use crate::device::simd::{prefetch_row, specialize_width, vectorized, zip_row};
use crate::device::{Devices, Shard};
use crate::params::{Initializer, PREFETCH_DISTANCE, RowRef, TableSpec};

/// A fixed table with fewer floats in a stripe is initialised on the calling thread.
const PARALLEL_FLOATS: usize = 1 << 13;

/// A row is its weights, then each array of the optimizer's state, then its counts if it has any.
pub(super) struct RowLayout {
    pub table: String,
    pub dim: usize,
    /// The floats of a row that its weights take.
    pub weight_words: usize,
    /// The format of the weights, unless they are floats.
    pub half: Option<Half>,
    /// The widths of the weights, and of each array of the optimizer's state.
    pub widths: Vec<usize>,
    /// A new row before its weights are initialised.
    pub template: Vec<f32>,
    pub initializer: Initializer,
    /// The table may spend some tens of megabytes on speed, for which a small budget has no room.
    pub is_roomy: bool,
}

impl RowLayout {
    pub fn new(spec: &TableSpec, seed: u64) -> Self {
        let (table, dim) = (spec.desc.name.clone(), spec.desc.dim);
        let (mut widths, mut template) = (vec![dim], vec![0.0; spec.desc.weight_words()]);
        for array in spec.optimizer.iter().flat_map(|optimizer| optimizer.state(dim)) {
            widths.push(array.width);
            template.resize(template.len() + array.width, array.first);
        }
        if spec.desc.is_counted() {
            template.extend(Counts::default());
        }
        Self {
            initializer: Initializer::new(seed, &table, spec.init_range),
            is_roomy: spec
                .desc
                .memory_gb
                .is_none_or(|gb| gb >= spec.desc.disk.as_ref().map_or(1.0, |_| 4.0)),
            table,
            dim,
            weight_words: spec.desc.weight_words(),
            half: Half::of(spec.desc.precision),
            widths,
            template,
        }
    }

    /// The floats of a row.
    #[inline]
    pub fn stride(&self) -> usize {
        self.template.len()
    }

    /// Makes it a new row, with the initial weights of `id` if one is given.
    #[inline]
    pub fn start_row(&self, row: &mut [f32], id: Option<u64>) {
        zip_row(row, &self.template, |_, first| first);
        match (id, self.half) {
            (None, _) => {}
            (Some(id), None) => self.initializer.fill(id, 0, &mut row[..self.dim]),
            (Some(id), Some(half)) => {
                let mut part = [0.0; 16];
                for first in (0..self.dim).step_by(part.len()) {
                    let part = &mut part[..(self.dim - first).min(16)];
                    self.initializer.fill(id, first, part);
                    half.narrow(part, &mut row[first / 2..], Rounding::Nearest);
                }
            }
        }
    }

    /// The weights that a new row of this id would have.
    #[inline]
    pub fn initial_weights(&self, id: u64, weights: &mut [f32]) {
        self.initializer.fill(id, 0, weights);
        if let Some(half) = self.half {
            weights.iter_mut().for_each(|weight| *weight = half.nearest(*weight));
        }
    }

    /// Fails on weights that it cannot hold.
    pub fn check_range(&self, weights: &[f32]) -> Result<()> {
        let checked = if self.half == Some(Half::F16) { weights } else { &[] };
        let Some(weight) = checked.iter().find(|it| it.abs() >= F16_LIMIT) else { return Ok(()) };
        Err(Error::config(format!(
            "table `{}` cannot hold the weight {weight} as f16; set its precision to bf16 or f32",
            self.table
        )))
    }

    /// The size of a growing table with these numbers of ids, which has evicted none.
    pub fn size_of(&self, admitted: usize, waiting: usize) -> TableSize {
        let bytes = admitted * (INDEX_BYTES + 4 * self.stride())
            + waiting * (INDEX_BYTES + size_of::<Counts>());
        TableSize { ids: admitted as u64, waiting: waiting as u64, evicted: 0, bytes: bytes as u64 }
    }

    pub fn out_of_memory(&self) -> Error {
        let advice = "bound it with `memory_gb`, raise its `min_count`, or use more ranks";
        Error::new(
            ErrorKind::Io,
            format!("out of memory while growing table `{}`; {advice}", self.table),
        )
    }
}

/// The rows of one stripe.
pub(super) enum Storage {
    Fixed(Pages),
    /// The memory, and the floats of it that are in use.
    Growing(GrowingPages, usize),
}

impl Storage {
    /// This rank's share of a fixed table of `rows` rows, initialised, for each stripe.
    pub fn fixed(rows: u64, layout: &RowLayout, devices: &Devices) -> Result<Vec<Self>> {
        let Shard { rank, size } = devices.shard;
        let floats = (rows as usize).div_ceil(STRIPES * size) * layout.stride();
        let mut stripes = Pages::several(STRIPES, 4 * floats).map_err(|error| {
            let advice = "without `rows` it would hold only the ids that occur";
            error.context(format!("table `{}` ({advice})", layout.table))
        })?;
        let mut jobs = stripes.iter_mut().enumerate().map(|(stripe, pages)| {
            move || {
                let rows = bytemuck::cast_slice_mut(pages).chunks_exact_mut(layout.stride());
                let ids = ((stripe * size + rank) as u64..).step_by(STRIPES * size);
                ids.zip(rows).for_each(|(id, row)| layout.start_row(row, Some(id)));
                Ok(())
            }
        });
        if floats < PARALLEL_FLOATS {
            jobs.try_for_each(|mut job| job())?;
        } else {
            devices.pool.run(&Cancel::default(), jobs)?;
        }
        Ok(stripes.into_iter().map(Self::Fixed).collect())
    }

    pub fn growing(layout: &RowLayout) -> Self {
        Self::Growing(GrowingPages::new(layout.is_roomy), 0)
    }

    #[inline]
    pub fn floats(&mut self) -> &mut [f32] {
        match self {
            Self::Fixed(pages) => bytemuck::cast_slice_mut(pages),
            Self::Growing(pages, len) => &mut bytemuck::cast_slice_mut(pages)[..*len],
        }
    }

    /// Makes room for `rows` more rows, so that [`push`](Self::push) cannot fail.
    pub fn reserve(&mut self, rows: usize, layout: &RowLayout) -> Result<()> {
        let Self::Growing(pages, len) = self else { return Ok(()) };
        let bytes = 4 * (*len + rows * layout.stride());
        if bytes <= pages.len() {
            return Ok(());
        }
        pages.resize(bytes.max(2 * pages.len()), 4 * *len).map_err(|_| layout.out_of_memory())
    }

    /// Appends a row, with the initial weights of `id` if one is given.
    #[inline]
    pub fn push(&mut self, id: Option<u64>, layout: &RowLayout) {
        let Self::Growing(pages, len) = self else { return };
        let row = &mut bytemuck::cast_slice_mut(pages)[*len..*len + layout.stride()];
        *len += row.len();
        layout.start_row(row, id);
    }

    /// Gives back the memory of all but the first `kept` floats.
    pub fn truncate(&mut self, kept: usize, layout: &RowLayout) -> Result<()> {
        let Self::Growing(pages, len) = self else { return Ok(()) };
        *len = kept;
        pages.resize(4 * kept, 4 * kept).map_err(|_| layout.out_of_memory())
    }
}

/// Copies the weights of each row to its position in `rows`. A row that is not in `store` gives zeros.
pub(super) fn copy_rows(
    store: &[f32],
    stride: usize,
    refs: &[RowRef],
    rows: &mut [f32],
    dim: usize,
) {
    vectorized(
        #[inline(always)]
        || specialize_width!(dim => copy_rows_of(store, stride, refs, rows, dim)),
    );
}

#[inline(always)]
fn copy_rows_of(store: &[f32], stride: usize, refs: &[RowRef], rows: &mut [f32], dim: usize) {
    let request = |at: &RowRef, rows: &[f32]| {
        for (floats, start) in
            [(store, at.row as usize * stride), (rows, at.position as usize * dim)]
        {
            prefetch_row(floats, start, dim);
        }
    };
    refs.iter().take(PREFETCH_DISTANCE).for_each(|at| request(at, rows));
    for (index, at) in refs.iter().enumerate() {
        if let Some(ahead) = refs.get(index + PREFETCH_DISTANCE) {
            request(ahead, rows);
        }
        let to = &mut rows[at.position as usize * dim..][..dim];
        if at.row as usize * stride >= store.len() {
            to.fill(0.0);
        } else {
            zip_row(to, &store[at.row as usize * stride..][..dim], |_, weight| weight);
        }
    }
}
