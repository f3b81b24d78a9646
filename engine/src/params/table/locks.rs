//! Lock stripes, which a worker visits one at a time.

use std::ops::Range;
use std::time::Duration;

use oxteam_base::{Result, TimedGuard, TimedMutex};

pub(super) const STRIPES: usize = 32;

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
        mut each: impl FnMut(&mut T, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let range = |stripe: usize| {
            stripe.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[stripe] as usize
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
