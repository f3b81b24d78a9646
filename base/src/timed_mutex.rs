//! A mutex that can add up how long it is held, for profiles.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// A mutex that measures how long it is held. With timing off, it is as fast as a plain one.
#[derive(Default)]
pub struct TimedMutex<T>(Mutex<(T, Option<Duration>)>);

/// The lock of a [`TimedMutex`].
pub struct TimedGuard<'a, T> {
    guard: MutexGuard<'a, (T, Option<Duration>)>,
    since: Option<Instant>,
}

impl<T> TimedMutex<T> {
    /// A mutex with timing off.
    pub fn new(value: T) -> Self {
        Self(Mutex::new((value, None)))
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> TimedGuard<'_, T> {
        TimedGuard::new(self.0.lock())
    }

    /// The lock, if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<TimedGuard<'_, T>> {
        self.0.try_lock().map(TimedGuard::new)
    }

    /// Starts or stops the timing, and returns how long it was held since the last start.
    pub fn set_timed(&self, timed: bool) -> Duration {
        std::mem::replace(&mut self.0.lock().1, timed.then_some(Duration::ZERO)).unwrap_or_default()
    }
}

impl<'a, T> TimedGuard<'a, T> {
    #[inline]
    fn new(guard: MutexGuard<'a, (T, Option<Duration>)>) -> Self {
        Self { since: guard.1.map(|_| Instant::now()), guard }
    }
}

impl<T> Deref for TimedGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard.0
    }
}

impl<T> DerefMut for TimedGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard.0
    }
}

impl<T> Drop for TimedGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(since), Some(held)) = (self.since, &mut self.guard.1) {
            *held += since.elapsed();
        }
    }
}
