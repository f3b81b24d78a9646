//! Laying many arrays out in one buffer, so that one copy takes them all to the GPU.

use bytemuck::Pod;

/// Hands out aligned pieces of a buffer that is known to be large enough, with their offsets.
pub(crate) struct Packer<'a> {
    rest: &'a mut [u8],
    used: usize,
}

impl<'a> Packer<'a> {
    pub const ALIGN: usize = 256;

    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { rest: buffer, used: 0 }
    }

    /// The next piece and its offset. It holds stale values.
    pub fn take<T: Pod>(&mut self, count: usize) -> (u64, &'a mut [T]) {
        let (offset, bytes) = (self.used as u64, count * size_of::<T>());
        let (piece, rest) =
            std::mem::take(&mut self.rest).split_at_mut(bytes.next_multiple_of(Self::ALIGN));
        (self.rest, self.used) = (rest, self.used + piece.len());
        (offset, bytemuck::cast_slice_mut(&mut piece[..bytes]))
    }

    pub fn push<T: Pod>(&mut self, values: &[T]) -> u64 {
        let (offset, piece) = self.take(values.len());
        piece.copy_from_slice(values);
        offset
    }

    pub fn used(&self) -> usize {
        self.used
    }
}
