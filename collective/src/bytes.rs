//! Shared buffers, which a transport may keep for as long as it needs them.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

/// Part of a shared buffer that never changes. It is aligned for the type that it was sent as.
#[derive(Clone, Default)]
pub struct Bytes(bytes::Bytes);

impl<T: Pod + Send + Sync> From<Vec<T>> for Bytes {
    fn from(values: Vec<T>) -> Self {
        struct Owner<T>(Vec<T>);
        impl<T: Pod> AsRef<[u8]> for Owner<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        if values.is_empty() {
            return Self::default();
        }
        Self(bytes::Bytes::from_owner(Owner(values)))
    }
}

impl Bytes {
    /// A copy of the pieces, one after the other, aligned for any type.
    pub fn concat<'a>(pieces: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let length: usize = pieces.clone().map(<[u8]>::len).sum();
        let mut words = vec![0u64; length.div_ceil(8)];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        for piece in pieces {
            let target;
            (target, rest) = rest.split_at_mut(piece.len());
            target.copy_from_slice(piece);
        }
        Self::from(words).slice(0..length)
    }

    /// The bytes as a slice of `T`, which must be the type that they were sent as.
    pub fn view<T: Pod>(&self) -> &[T] {
        if self.is_empty() { &[] } else { bytemuck::cast_slice(self) }
    }

    pub(crate) fn slice(&self, part: Range<usize>) -> Self {
        Self(self.0.slice(part))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Large buffers, kept for later messages. The system takes several times longer to hand over
/// fresh pages than a message takes to fill them.
#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Vec<u64>>>>);

/// A buffer that goes back to its pool when it is dropped.
struct PooledBuffer(Vec<u64>, BufferPool);

impl BufferPool {
    /// Smaller buffers are left to the allocator.
    const MIN_WORDS: usize = 8 << 10;
    /// The most that the pool holds in all.
    const MAX_WORDS: usize = 8 << 20;

    /// An empty buffer with room for `count` words, unless memory has run out.
    pub fn take(&self, count: usize) -> Option<Vec<u64>> {
        let mut words = Vec::new();
        if !(Self::MIN_WORDS..Self::MAX_WORDS).contains(&count) {
            return words.try_reserve_exact(count).ok().map(|()| words);
        }
        let (room, mut kept) = (count.next_power_of_two(), self.0.lock());
        match kept.iter().rposition(|words| words.capacity() == room) {
            Some(index) => Some(kept.remove(index)),
            None => words.try_reserve_exact(room).ok().map(|()| words),
        }
    }

    /// The first `length` bytes of a buffer, which comes back when they are dropped.
    pub fn lend(&self, words: Vec<u64>, length: usize) -> Bytes {
        Bytes(bytes::Bytes::from_owner(PooledBuffer(words, self.clone()))).slice(0..length)
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if (BufferPool::MIN_WORDS..=BufferPool::MAX_WORDS).contains(&self.0.capacity()) {
            let mut kept = self.1.0.lock();
            kept.push_mut(std::mem::take(&mut self.0)).clear();
            while kept.iter().map(Vec::capacity).sum::<usize>() > BufferPool::MAX_WORDS {
                kept.remove(0);
            }
        }
    }
}
