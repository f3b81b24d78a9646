//! A steady-state step allocates nothing. A test binary of its own, as it replaces the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use oxteam::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, and the counter never allocates.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts what the phases of the second epoch allocate.
struct Counted;

impl DeviceWorker for Counted {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        let mut allocating_steps = 0.0;
        while context.read()? {
            let before = ALLOCATIONS.get();
            context.pull()?;
            context.compute()?;
            context.apply()?;
            context.finish_batch()?;
            allocating_steps += f64::from(ALLOCATIONS.get() > before);
        }
        context.accumulate("allocating_steps", allocating_steps);
        Ok(())
    }
}

#[test]
fn a_step_allocates_nothing_once_its_buffers_have_grown() {
    let overrides = [
        "trainer.worker=counted",
        "trainer.epochs=2",
        "dataset.readers=1",
        "model.metrics=[]",
        "model.layers.hidden.units=200",
    ];
    let mut desc = TrainerDesc::from_file_with(
        concat!(env!("CARGO_MANIFEST_DIR"), "/configs/quickstart.toml"),
        overrides,
    )
    .unwrap();
    (desc.trainer.output, desc.dump) = (None, None);
    let report =
        MultiTrainer::builder(desc).worker("counted", || Counted).build().unwrap().train().unwrap();
    assert_eq!(report.train.get("allocating_steps"), Some(0.0));
}
