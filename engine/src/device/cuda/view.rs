//! Matrices in GPU memory.

use oxteam_base::Result;

use super::{Argument, Factor, device_error};

/// Kernels index with 32 bits, as division in 64 is slow on a GPU.
const MAX_ELEMENTS: usize = 1 << 31;

/// A row-major value in device memory. As a kernel's argument it is its address.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct View {
    pub(crate) address: u64,
    /// The number of elements.
    pub(crate) len: usize,
    /// The elements of each item.
    pub(crate) width: usize,
    /// The address of a variable-length value's offsets, or 0.
    pub(crate) offsets: u64,
}

impl Argument for View {
    fn bytes(&self) -> &[u8] {
        self.address.bytes()
    }
}

impl View {
    pub(crate) fn new(address: u64, items: usize, width: usize) -> Result<Self> {
        let len = items.checked_mul(width).filter(|len| *len < MAX_ELEMENTS);
        let len = len.ok_or_else(|| {
            device_error(
                "a value has 2^31 elements or more, too many for a GPU; lower dataset.batch_size",
            )
        })?;
        Ok(Self { address, len, width, offsets: 0 })
    }

    pub(crate) fn items(self) -> usize {
        self.len / self.width
    }

    /// The same items, from this column on.
    pub(crate) fn starting_at(self, column: usize) -> Self {
        Self { address: self.address + 4 * column as u64, ..self }
    }

    pub(crate) fn items_in(self, items: std::ops::Range<usize>) -> Self {
        Self { len: items.len() * self.width, ..self.starting_at(items.start * self.width) }
    }

    /// As a matrix with this many columns.
    pub(crate) fn matrix(self, columns: usize) -> Factor {
        let (address, stored) = (self.address, [self.len / columns, columns]);
        Factor { address, stored, stride: columns, transposed: false }
    }
}
