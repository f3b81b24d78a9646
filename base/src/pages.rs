//! Large zeroed allocations on huge pages.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions};

use crate::error::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

/// Zeroed bytes that start on a cache line. Huge pages reduce the TLB misses of tables and the page
/// faults of in-memory datasets. A failed allocation is an error, where a `Vec` would abort.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    _mapping: Arc<MmapMut>,
}

// SAFETY: a `Pages` is the only way to its range of the mapping, as a `Box<[u8]>` is to its bytes.
unsafe impl Send for Pages {}
// SAFETY: as above; `&Pages` only hands out `&[u8]`.
unsafe impl Sync for Pages {}

impl Pages {
    /// `len` zero bytes.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self::several(1, len)?.remove(0))
    }

    /// `len` zero bytes, not rounded up to a whole huge page. The tail lies on normal pages.
    pub fn exactly(len: usize) -> Result<Self> {
        Ok(Self::map(1, len, CACHE_LINE)?.remove(0))
    }

    /// `count` separately owned pieces of `len` bytes, which share huge pages.
    pub fn several(count: usize, len: usize) -> Result<Vec<Self>> {
        Self::map(count, len, HUGE_PAGE)
    }

    fn map(count: usize, len: usize, unit: usize) -> Result<Vec<Self>> {
        let refused = |error: std::io::Error| {
            Error::from(error)
                .context(format!("cannot allocate {:.2} GB", count as f64 * len as f64 / 1e9))
        };
        let too_large = || refused(std::io::ErrorKind::OutOfMemory.into());
        let stride = len.max(1).checked_next_multiple_of(CACHE_LINE).ok_or_else(too_large)?;
        let mut total = stride.checked_mul(count).ok_or_else(too_large)?;
        if total >= HUGE_PAGE {
            total = total.checked_next_multiple_of(unit).ok_or_else(too_large)?;
        }
        // Populating normal pages in one call is far cheaper than a page fault for each.
        let mut options = MmapOptions::new();
        let options = if total < HUGE_PAGE { options.populate() } else { &mut options };
        let mut mapping = options.len(total).map_anon().map_err(refused)?;
        if total >= HUGE_PAGE {
            advise_huge_pages(&mapping);
        }
        let starts: Vec<NonNull<u8>> = mapping
            .chunks_exact_mut(stride)
            .take(count)
            .map(|piece| NonNull::from(piece).cast())
            .collect();
        let mapping = Arc::new(mapping);
        Ok(starts
            .into_iter()
            .map(|start| Self { start, len, _mapping: Arc::clone(&mapping) })
            .collect())
    }
}

/// Bytes that start on a page and can be resized. On Linux, a large one is not copied for that.
pub struct GrowingPages {
    mapping: Option<MmapMut>,
    prefers_huge: bool,
}

impl GrowingPages {
    /// No bytes yet. With `prefers_huge`, it goes on huge pages once it has the size of one, and
    /// until then takes all of its pages at once. Both save page faults, and cost up to 2 MB.
    pub fn new(prefers_huge: bool) -> Self {
        Self { mapping: None, prefers_huge }
    }

    /// Makes it at least `len` bytes long, and keeps the content of the first `kept`.
    pub fn resize(&mut self, len: usize, kept: usize) -> Result<()> {
        let is_huge = self.prefers_huge && len >= HUGE_PAGE;
        let len = len.max(1).next_multiple_of(if is_huge { HUGE_PAGE } else { CACHE_LINE });
        #[cfg(target_os = "linux")]
        if let Some(mapping) = self.mapping.as_mut().filter(|mapping| mapping.len() >= HUGE_PAGE) {
            let options = memmap2::RemapOptions::new().may_move(true);
            // SAFETY: the mapping is anonymous, so there is no file whose end it could pass.
            return Ok(unsafe { mapping.remap(len, options) }?);
        }
        let mut options = MmapOptions::new();
        let options = if self.prefers_huge && !is_huge { options.populate() } else { &mut options };
        let mut mapping = options.len(len).map_anon()?;
        if is_huge {
            advise_huge_pages(&mapping);
        }
        mapping[..kept].copy_from_slice(&self[..kept]);
        self.mapping = Some(mapping);
        Ok(())
    }
}

impl Deref for GrowingPages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.mapping.as_deref().unwrap_or(bytemuck::cast_slice::<u64, u8>(&[]))
    }
}

impl DerefMut for GrowingPages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // Even an empty slice must be aligned for the values that it is cast to.
        self.mapping.as_deref_mut().unwrap_or(bytemuck::cast_slice_mut::<u64, u8>(&mut []))
    }
}

/// Only a hint: without it the memory is the same, on normal pages.
fn advise_huge_pages(_mapping: &MmapMut) {
    #[cfg(target_os = "linux")]
    let _ = _mapping.advise(memmap2::Advice::HugePage);
}

/// Asks the kernel to back a large vector with huge pages. Call it before writing to the vector.
pub fn prefer_huge_pages<T>(values: &mut Vec<T>) {
    let (start, bytes) =
        (values.as_mut_ptr().cast::<std::ffi::c_void>(), values.capacity() * size_of::<T>());
    // For a smaller vector, the unused part of the last huge page would waste too much memory.
    if bytes >= 4 * HUGE_PAGE {
        #[cfg(target_os = "linux")]
        {
            use rustix::mm::{Advice, madvise};
            let lead = start.addr() % rustix::param::page_size();
            // SAFETY: this advice changes no content or permission, of the vector or of whatever
            // shares its first and last page.
            let _ = unsafe {
                madvise(start.wrapping_byte_sub(lead), lead + bytes, Advice::LinuxHugepage)
            };
        }
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies inside the mapping, which `_mapping` keeps alive and never
        // dereferences, and no other `Pages` overlaps it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only borrow of the range.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_zeroed_aligned_and_disjoint() {
        let mut pieces = Pages::several(3, 100).unwrap();
        pieces[1].fill(7);
        let sums: Vec<u32> = pieces.iter().map(|p| p.iter().map(|b| u32::from(*b)).sum()).collect();
        assert_eq!(sums, [0, 700, 0]);
        assert!(pieces.iter().all(|piece| piece.as_ptr().addr() % CACHE_LINE == 0));
    }

    #[test]
    fn resizing_keeps_the_content() {
        for prefers_huge in [false, true] {
            let (mut pages, mut kept) = (GrowingPages::new(prefers_huge), 0);
            for (round, len) in (1..).zip([100, 5000, 3 << 20, 9 << 20, 70, 0, 4 << 20]) {
                kept = len.min(kept);
                pages.resize(len, kept).unwrap();
                assert!(pages[..kept].iter().all(|byte| *byte == round - 1));
                pages[..len].fill(round);
                kept = len;
            }
            assert!(pages.resize(1 << 60, kept).is_err() && pages[0] == 7);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Pages::several(32, usize::MAX / 8).is_err());
        assert!(Pages::new(1 << 60).is_err());
    }
}
