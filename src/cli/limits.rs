//! Ending with an error, and not by a signal, at the limits that `ulimit` sets.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use oxteam::Result;
use signal_hook::consts::{SIGABRT, SIGXFSZ};
use signal_hook::low_level;

const OUT_OF_MEMORY: &[u8] = b"error: out of memory; allow the process more (as with ulimit -v), or lower dataset.batch_size or dataset.readers. `oxteam check` estimates what a run needs\n";

static WAS_REFUSED: AtomicBool = AtomicBool::new(false);

/// Records that an allocation failed, and leaves the failure to the caller, which may handle it.
struct NotingAllocator;

#[global_allocator]
static ALLOCATOR: NotingAllocator = NotingAllocator;

#[inline]
fn noted(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        WAS_REFUSED.store(true, Ordering::Relaxed);
    }
    memory
}

// SAFETY: every call goes to `System` as it came, and returns what that does.
unsafe impl GlobalAlloc for NotingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        noted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        noted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above, and the memory is `System`'s.
        noted(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

pub fn report_as_errors() -> Result<()> {
    // With a handler, a write beyond the limit fails as it would on a full disk.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    let on_abort = || {
        // A new thread's own allocations go to the C library directly, and only leave their errno.
        let errno = std::io::Error::last_os_error().raw_os_error();
        if WAS_REFUSED.load(Ordering::Relaxed) || errno == Some(libc::ENOMEM) {
            let _ = rustix::io::write(rustix::stdio::stderr(), OUT_OF_MEMORY);
            low_level::exit(1);
        }
        let _ = low_level::emulate_default_handler(SIGABRT);
    };
    // SAFETY: the handler only reads an atomic and errno, writes, and ends the process, all of which
    // is async-signal-safe.
    unsafe { low_level::register(SIGABRT, on_abort) }?;
    Ok(())
}
