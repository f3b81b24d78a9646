//! Sorting on a GPU, with the kernels of sort.cu.

use oxteam_base::Result;

use super::{Arena, Queue, WARP};

/// `MOST_DIGITS` in sort.cu.
const MOST_DIGITS: usize = 256;
/// One thread sums over the tiles, so they are few. Small ones would be mostly overhead.
const MOST_TILES: usize = 1024;
const SMALLEST_TILE: usize = 256;

/// The memory for sorting some 32-bit keys, each with its position as its value.
#[derive(Clone, Copy)]
pub(crate) struct Sort {
    pub count: usize,
    pub tiles: usize,
    pub tile_size: usize,
    /// The keys and their values. The caller writes the keys, and `queue` sorts both.
    pub items: [u64; 2],
    spare: [u64; 2],
    /// A row of counts for each tile, and their sums over the earlier tiles.
    pub counts: u64,
    pub before: u64,
}

impl Sort {
    pub fn new(count: usize, arena: &mut Arena) -> Self {
        let tile_size = count.div_ceil(MOST_TILES).next_multiple_of(WARP).max(SMALLEST_TILE);
        let tiles = count.div_ceil(tile_size);
        let [items, spare] = [(); 2].map(|()| [(); 2].map(|()| arena.take(4 * count)));
        let [counts, before] = [(); 2].map(|()| arena.take(4 * MOST_DIGITS * (tiles + 1)));
        Self { count, tiles, tile_size, items, spare, counts, before }
    }

    /// Sorts keys that are all below `limit`. Equal keys keep their order.
    pub fn queue(&mut self, queue: &Queue, limit: usize) -> Result<()> {
        let bits = limit.next_power_of_two().max(WARP).ilog2();
        let passes = bits.div_ceil(MOST_DIGITS.ilog2());
        let (digits, grid) = ((1 << bits.div_ceil(passes)).max(WARP), [self.tiles, 1]);
        for pass in 0..passes {
            let Self { count, tile_size, items: [keys, values], spare, counts, before, .. } = *self;
            let (shift, values) = (pass * digits.ilog2(), if pass == 0 { 0 } else { values });
            let arguments: [&dyn super::Argument; _] =
                [&count, &tile_size, &shift, &digits, &keys, &counts];
            queue.run_grid("sort_count", grid, WARP, &arguments)?;
            self.sum_counts(queue, digits)?;
            queue.run_grid(
                "sort_move",
                grid,
                WARP,
                &[
                    &count, &tile_size, &shift, &digits, &before, &keys, &values, &spare[0],
                    &spare[1],
                ],
            )?;
            std::mem::swap(&mut self.items, &mut self.spare);
        }
        Ok(())
    }

    /// Fills `before` from `counts`, where each tile has this many.
    pub fn sum_counts(&self, queue: &Queue, columns: usize) -> Result<()> {
        queue.run("sum_earlier_rows", columns, &[&columns, &self.tiles, &self.counts, &self.before])
    }
}
