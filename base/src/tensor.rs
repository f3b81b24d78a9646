//! Host tensors.

use std::fmt;
use std::ops::Range;

/// What a tensor's elements are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    /// 32-bit floats.
    #[default]
    F32,
    /// Unsigned 64-bit ids.
    U64,
}

/// What one row of a value holds: one item of a given shape, or a variable-length list of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ValueType {
    dtype: Dtype,
    shape: Vec<usize>,
    runs_of: Option<String>,
}

impl ValueType {
    /// Floats, one item of this shape per row.
    pub fn floats(shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), runs_of: None }
    }

    /// Ids, one item of this shape per row.
    #[doc(hidden)]
    pub fn ids(shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype: Dtype::U64, ..Self::floats(shape) }
    }

    /// Makes the type variable-length: a row has as many items as `slot` has values in that row.
    #[doc(hidden)]
    pub fn in_runs_of(self, slot: &str) -> Self {
        Self { runs_of: Some(slot.to_owned()), ..self }
    }

    /// Floats of another shape, with as many items per row as this type has.
    pub fn with_shape(&self, shape: impl Into<Vec<usize>>) -> Self {
        Self { runs_of: self.runs_of.clone(), ..Self::floats(shape) }
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The shape of one item.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements in one item.
    pub fn width(&self) -> usize {
        self.shape.iter().fold(1, |product, size| product.saturating_mul(*size))
    }

    /// Whether a row holds any number of items, not exactly one.
    pub fn is_variable_length(&self) -> bool {
        self.runs_of.is_some()
    }

    /// For a variable-length type, the slot that gives each row its number of items.
    #[doc(hidden)]
    pub fn runs_of(&self) -> Option<&str> {
        self.runs_of.as_deref()
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = if self.dtype == Dtype::F32 { "floats" } else { "ids" };
        write!(f, "{elements} {:?}", self.shape)?;
        self.runs_of.iter().try_for_each(|slot| write!(f, " per value of `{slot}`"))
    }
}

/// A row-major array of floats or ids: a batch's slot, an activation, a gradient or a parameter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tensor {
    dtype: Dtype,
    item_shape: Vec<usize>,
    width: usize,
    floats: Vec<f32>,
    ids: Vec<u64>,
    /// Row `i` holds items `offsets[i]..offsets[i + 1]`. Empty when every row holds one item.
    offsets: Vec<u32>,
}

impl Tensor {
    /// A tensor of no rows.
    #[doc(hidden)]
    pub fn empty(of: &ValueType) -> Self {
        let offsets = if of.is_variable_length() { vec![0] } else { Vec::new() };
        let item_shape = of.shape.clone();
        Self { dtype: of.dtype, item_shape, width: of.width(), offsets, ..Self::default() }
    }

    /// A float tensor whose first dimension counts as its rows.
    #[doc(hidden)]
    pub fn from_floats(shape: &[usize], floats: Vec<f32>) -> Self {
        debug_assert_eq!(shape.iter().product::<usize>(), floats.len());
        Self { floats, ..Self::empty(&ValueType::floats(&shape[1..])) }
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of items, followed by the shape of one item.
    pub fn shape(&self) -> Vec<usize> {
        [&[self.items()], self.item_shape()].concat()
    }

    /// The shape of one item.
    #[inline]
    pub fn item_shape(&self) -> &[usize] {
        &self.item_shape
    }

    /// The number of elements in one item.
    #[inline]
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of items: one per row, unless the tensor is variable-length.
    #[inline]
    pub fn items(&self) -> usize {
        (self.floats.len() + self.ids.len()).checked_div(self.width).unwrap_or(0)
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.offsets.len().checked_sub(1).unwrap_or_else(|| self.items())
    }

    /// All elements; empty for a tensor of ids.
    #[inline]
    pub fn floats(&self) -> &[f32] {
        &self.floats
    }

    /// All elements; empty for a tensor of floats.
    #[inline]
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// Where a row lies in [`floats`](Self::floats) or [`ids`](Self::ids).
    #[inline]
    pub fn row_range(&self, row: usize) -> Range<usize> {
        match self.offsets() {
            Some(at) => at[row] as usize * self.width..at[row + 1] as usize * self.width,
            None => row * self.width..(row + 1) * self.width,
        }
    }

    /// For a variable-length tensor, row `i` holds items `offsets[i]..offsets[i + 1]`.
    #[doc(hidden)]
    #[inline]
    pub fn offsets(&self) -> Option<&[u32]> {
        (!self.offsets.is_empty()).then_some(&self.offsets)
    }
}

/// For oxteam's own crates, which keep the vectors consistent with each other.
#[doc(hidden)]
impl Tensor {
    #[inline]
    pub fn floats_mut(&mut self) -> &mut Vec<f32> {
        &mut self.floats
    }

    #[inline]
    pub fn ids_mut(&mut self) -> &mut Vec<u64> {
        &mut self.ids
    }

    #[inline]
    pub fn offsets_mut(&mut self) -> &mut Vec<u32> {
        &mut self.offsets
    }

    /// The element at this index as a float, even if it is an id.
    #[inline]
    pub fn number(&self, at: usize) -> f32 {
        if self.dtype == Dtype::F32 { self.floats[at] } else { self.ids[at] as f32 }
    }

    /// Whether every row holds exactly one element.
    pub fn has_one_value_per_row(&self) -> bool {
        // Unlike `all`, a fold does not stop early, so the compiler can vectorise it.
        self.width == 1
            && self.offsets.iter().zip(0..).fold(true, |all, (at, row)| all & (*at == row))
    }

    /// Ends the row whose values were just pushed. Only a variable-length tensor needs this.
    #[inline]
    pub fn end_row(&mut self) {
        if !self.offsets.is_empty() {
            self.offsets.push((self.floats.len() + self.ids.len()) as u32);
        }
    }

    /// Keeps the first `rows` rows, and nothing of a half-written one.
    pub fn truncate(&mut self, rows: usize) {
        self.offsets.truncate(rows + 1);
        let items = self.offsets.last().map_or(rows, |end| *end as usize);
        self.floats.truncate(items * self.width);
        self.ids.truncate(items * self.width);
    }

    /// Makes `row` the last row, and replaces what was written of it with zeros, or with no items
    /// in a variable-length tensor.
    pub fn write_placeholder(&mut self, row: usize) {
        self.truncate(row);
        match self.dtype {
            _ if !self.offsets.is_empty() => self.end_row(),
            Dtype::F32 => self.floats.resize((row + 1) * self.width, 0.0),
            Dtype::U64 => self.ids.resize((row + 1) * self.width, 0),
        }
    }

    /// Removes the rows for which `keep` is false.
    pub fn retain(&mut self, keep: &[bool]) {
        let old = self.clone();
        self.truncate(0);
        (0..keep.len()).filter(|row| keep[*row]).for_each(|row| self.push_row_of(&old, row));
    }

    /// Appends at least one row of a tensor of the same type.
    #[inline]
    pub fn push_rows_of(&mut self, other: &Self, rows: Range<usize>) {
        let values = other.row_range(rows.start).start..other.row_range(rows.end - 1).end;
        if let (Some(&end), Some(offsets)) = (self.offsets.last(), other.offsets()) {
            let moved = |offset: &u32| offset - offsets[rows.start] + end;
            self.offsets.extend(offsets[rows.start + 1..=rows.end].iter().map(moved));
        }
        match self.dtype {
            Dtype::F32 => self.floats.extend_from_slice(&other.floats[values]),
            Dtype::U64 => self.ids.extend_from_slice(&other.ids[values]),
        }
    }

    /// Appends a row of a tensor of the same type.
    pub fn push_row_of(&mut self, other: &Self, row: usize) {
        self.push_rows_of(other, row..row + 1);
    }
}
