//! Shared buffers, which a transport may keep for as long as it needs them.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];
}

impl<T: Pod + Send + Sync> Storage for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// Large buffers, kept for later messages. The system takes several times longer to hand over
/// fresh pages than a message takes to fill them.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Vec<Vec<u64>>>>);

struct Borrowed(Vec<u64>, Pool);

impl Pool {
    const SMALLEST_WORDS: usize = 8 << 10;
    const MOST_WORDS: usize = 8 << 20;

    /// An empty buffer with room for so many words, unless memory has run out.
    pub fn take(&self, count: usize) -> Option<Vec<u64>> {
        let mut words = Vec::new();
        if !(Self::SMALLEST_WORDS..Self::MOST_WORDS).contains(&count) {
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
        Bytes { storage: Some(Arc::new(Borrowed(words, self.clone()))), range: 0..length }
    }
}

impl Storage for Borrowed {
    fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if (Pool::SMALLEST_WORDS..=Pool::MOST_WORDS).contains(&self.0.capacity()) {
            let mut kept = self.1.0.lock();
            kept.push_mut(std::mem::take(&mut self.0)).clear();
            while kept.iter().map(Vec::capacity).sum::<usize>() > Pool::MOST_WORDS {
                kept.remove(0);
            }
        }
    }
}

/// Part of a buffer that nobody changes. It is aligned for the type that it was sent as.
#[derive(Clone, Default)]
pub struct Bytes {
    storage: Option<Arc<dyn Storage>>,
    range: Range<usize>,
}

impl<T: Pod + Send + Sync> From<Vec<T>> for Bytes {
    fn from(values: Vec<T>) -> Self {
        let range = 0..size_of_val(&values[..]);
        Self { storage: (!values.is_empty()).then(|| Arc::new(values) as _), range }
    }
}

impl Bytes {
    /// A copy of the pieces, one after the other, aligned for any type.
    pub fn concat<'a>(pieces: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let length: usize = pieces.clone().map(<[u8]>::len).sum();
        let mut words = vec![0u64; length.div_ceil(8)];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        for piece in pieces {
            let place;
            (place, rest) = rest.split_at_mut(piece.len());
            place.copy_from_slice(piece);
        }
        Self::from(words).slice(0..length)
    }

    /// As the type that it was sent as.
    pub fn view<T: Pod>(&self) -> &[T] {
        if self.is_empty() { &[] } else { bytemuck::cast_slice(self) }
    }

    pub(crate) fn slice(&self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.len());
        Self {
            storage: self.storage.clone(),
            range: self.range.start + part.start..self.range.start + part.end,
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.storage.as_ref().map_or(&[], |storage| &storage.bytes()[self.range.clone()])
    }
}
