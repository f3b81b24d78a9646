//! Laying many arrays out in one allocation.

use oxteam_base::Result;

use super::{Memory, Stream};

/// Hands out the addresses of consecutive arrays, each aligned as an allocation is.
pub(crate) struct Arena(u64);

impl Arena {
    /// Calls `place` once to find the size that it needs, and again once `memory` has room. The
    /// content is lost if it has to grow, for which it waits for `user`.
    pub fn lay_out<T>(
        memory: &mut Memory,
        user: &Stream,
        mut place: impl FnMut(&mut Self) -> T,
    ) -> Result<T> {
        let mut sizes = Self(0);
        place(&mut sizes);
        memory.reserve(sizes.0 as usize, user)?;
        Ok(place(&mut Self(memory.address())))
    }

    pub fn take(&mut self, bytes: usize) -> u64 {
        let end = self.0 + bytes.next_multiple_of(256) as u64;
        std::mem::replace(&mut self.0, end)
    }
}
