//! Lock stripes, which a worker visits one at a time.

use std::ops::Range;
use std::time::Duration;

use oxteam_base::{Result, TimedGuard, TimedMutex};

pub(super) const STRIPES: usize = 32;

/// About the most ids for which a batch holds a stripe's lock at a time.
pub(super) const VISIT_IDS: usize = if cfg!(test) { 4 } else { 256 };

/// One of the sweeps in which a batch with many ids visits the stripes. Each takes the next part of
/// every stripe's ids. Those lie close together in the batch, so their rows stay in the cache.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    number: usize,
    count: usize,
}

impl Sweep {
    const ONLY: Self = Self { number: 0, count: 1 };

    pub fn all(ids: usize) -> impl Iterator<Item = Self> {
        let count = (ids / (STRIPES * VISIT_IDS)).max(1);
        (0..count).map(move |number| Self { number, count })
    }

    pub fn is_last(self) -> bool {
        self.number + 1 == self.count
    }

    /// The last sweep's part is empty only if `whole` is.
    pub fn part_of(self, whole: Range<usize>) -> Range<usize> {
        let border = |number: usize| whole.start + whole.len() * number / self.count;
        border(self.number)..border(self.number + 1)
    }
}

/// Keeps neighbouring locks off each other's cache lines.
#[repr(align(128))]
struct Locked<T>(TimedMutex<T>);

pub(super) struct Stripes<T>(Vec<Locked<T>>);

impl<T> Stripes<T> {
    pub fn new(stripes: impl IntoIterator<Item = T>) -> Self {
        Self(stripes.into_iter().map(|stripe| Locked(TimedMutex::new(stripe))).collect())
    }

    pub fn lock(&self, stripe: usize) -> TimedGuard<'_, T> {
        self.0[stripe].0.lock()
    }

    pub fn each(&self) -> impl Iterator<Item = TimedGuard<'_, T>> {
        self.0.iter().map(|stripe| stripe.0.lock())
    }

    /// As [`TimedMutex::set_timed`], for the stripe that was held longest.
    pub fn set_timed(&self, timed: bool) -> Duration {
        self.0.iter().map(|stripe| stripe.0.set_timed(timed)).max().unwrap_or_default()
    }

    /// Locks each stripe that has ids, or `all` stripes, once. It starts at `first_lock`, and leaves
    /// busy stripes until last. `each` gets the stripe and its range among the ids.
    pub fn visit(
        &self,
        ends: &[u32; STRIPES],
        first_lock: usize,
        all: bool,
        each: impl FnMut(&mut T, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.visit_part(ends, Sweep::ONLY, first_lock, all, each)
    }

    /// As [`visit`](Self::visit), for one sweep's part of the ids.
    pub fn visit_part(
        &self,
        ends: &[u32; STRIPES],
        sweep: Sweep,
        first_lock: usize,
        all: bool,
        mut each: impl FnMut(&mut T, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let range = |stripe: usize| {
            let start = stripe.checked_sub(1).map_or(0, |before| ends[before]);
            sweep.part_of(start as usize..ends[stripe] as usize)
        };
        let mut done = [false; STRIPES];
        for waits in [false, true] {
            for stripe in (0..STRIPES).map(|offset| (first_lock + offset) % STRIPES) {
                if done[stripe] || (range(stripe).is_empty() && !all) {
                    continue;
                }
                let lock = &self.0[stripe].0;
                if let Some(mut locked) = if waits { Some(lock.lock()) } else { lock.try_lock() } {
                    each(&mut locked, range(stripe))?;
                    done[stripe] = true;
                }
            }
        }
        Ok(())
    }
}
