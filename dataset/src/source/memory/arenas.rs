//! Memory for packed rows, which is allocated in large arenas and never moves.

use oxteam_base::{Pages, Result};

const FIRST_ARENA: usize = 256 << 10;
const FULL_ARENA: usize = 16 << 20;
const OFFSET_BITS: u32 = 40;

/// An arena's number, and an offset in it.
#[derive(Clone, Copy)]
pub(super) struct Address(u64);

#[derive(Default)]
pub(super) struct Arenas {
    arenas: Vec<Pages>,
    /// Bytes of the last arena that are taken.
    used: usize,
}

impl Arenas {
    /// Gives `write` room for at least `most` bytes. It must return how many it has used.
    pub fn write(
        &mut self,
        most: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<Address> {
        if self.arenas.last().is_none_or(|arena| arena.len() - self.used < most) {
            let size =
                self.arenas.last().map_or(FIRST_ARENA, |arena| FULL_ARENA.min(4 * arena.len()));
            self.arenas.push(Pages::new(size.max(4 * most)).map_err(|error| {
                error.context(
                    "the rows do not fit in memory (set dataset.in_memory = false to stream them)",
                )
            })?);
            self.used = 0;
        }
        let (arena, start) = (self.arenas.len() - 1, self.used);
        self.used += write(&mut self.arenas[arena][start..]);
        Ok(Address((arena as u64) << OFFSET_BITS | start as u64))
    }

    /// What was written at `address`, and all that follows it in its arena.
    #[inline]
    pub fn get(&self, address: Address) -> &[u8] {
        &self.arenas[(address.0 >> OFFSET_BITS) as usize]
            [(address.0 & ((1 << OFFSET_BITS) - 1)) as usize..]
    }

    /// Takes over the arenas of `other`, and returns the function that updates their addresses.
    pub fn absorb(&mut self, other: Self) -> impl Fn(Address) -> Address + use<> {
        let shift = (self.arenas.len() as u64) << OFFSET_BITS;
        if !other.arenas.is_empty() {
            self.used = other.used;
        }
        self.arenas.extend(other.arenas);
        move |address| Address(address.0 + shift)
    }
}
