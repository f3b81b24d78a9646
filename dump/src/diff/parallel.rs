//! Parsing lines on all cores, while one thread reads them.

use std::iter::from_fn;

use oxteam_base::{Error, Result};
use rayon::iter::{IntoParallelRefIterator, ParallelIterator};

/// How much text is read ahead. It bounds the memory, and is enough to keep the cores busy.
const BLOCK_BYTES: usize = 512 << 10;

/// Applies `f` to the items that `next` returns, a block at a time, and yields the results and any
/// error in their order. `size` gives an item's bytes. It must run inside `Pool::install`.
pub(super) fn map_in_blocks<T: Sync, U: Send>(
    mut next: impl FnMut() -> Result<Option<T>>,
    size: impl Fn(&T) -> usize,
    f: impl Fn(&T) -> Result<U> + Sync,
) -> impl Iterator<Item = Result<U>> {
    let next_block = move || {
        let (mut block, mut bytes) = (Vec::new(), 0);
        while bytes < BLOCK_BYTES
            && let Some(item) = next().transpose()
        {
            // An error ends the block.
            bytes += size_of::<T>() + item.as_ref().map_or(BLOCK_BYTES, &size);
            block.push(item);
        }
        // By reference, because freeing the items on other threads would contend in the allocator.
        let results = block.par_iter().map(|item| f(item.as_ref().map_err(Error::clone)?));
        (!block.is_empty()).then(|| results.collect::<Vec<_>>())
    };
    from_fn(next_block).flatten()
}
