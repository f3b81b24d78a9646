//! A rank's workers going through phases together, and sharing each phase's jobs.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use oxteam_base::{Monitor, Result};

use crate::context::WorkerContext;
use crate::step::{SPIN_TIME, StageRun};

pub(crate) struct Team {
    workers: usize,
    spins: bool,
    next_job: AtomicUsize,
    arrived: AtomicUsize,
    /// The phases that have ended. It changes under the monitor, and is read without it to spin.
    phases: AtomicU64,
    monitor: Monitor<()>,
}

impl Team {
    pub fn new(stage: &StageRun<'_>) -> Self {
        let (next_job, arrived, phases) = Default::default();
        let monitor = Monitor::new((), stage.cancel);
        Self { workers: stage.workers, spins: stage.may_spin(), next_job, arrived, phases, monitor }
    }

    /// Those of the phase's `count` jobs that no other worker takes.
    pub fn jobs(&self, count: usize) -> impl Iterator<Item = usize> {
        std::iter::repeat_with(|| self.next_job.fetch_add(1, Ordering::Relaxed))
            .take_while(move |job| *job < count)
    }

    /// Ends the phase. The last worker to arrive does `between`, while the others wait.
    pub fn meet<'c>(
        &self,
        context: &mut WorkerContext<'c>,
        between: impl FnOnce(&mut WorkerContext<'c>) -> Result<()>,
    ) -> Result<()> {
        let phase = self.phases.load(Ordering::Acquire);
        if self.arrived.fetch_add(1, Ordering::AcqRel) + 1 == self.workers {
            between(context)?;
            self.arrived.store(0, Ordering::Relaxed);
            self.next_job.store(0, Ordering::Relaxed);
            self.monitor.update(|()| self.phases.store(phase + 1, Ordering::Release));
            return context.step.stage.cancel.check();
        }
        context.wait(|| {
            let (started, has_ended) =
                (Instant::now(), || self.phases.load(Ordering::Acquire) > phase);
            while self.spins && started.elapsed() < SPIN_TIME {
                if has_ended() {
                    return Ok(());
                }
                std::thread::yield_now();
            }
            self.monitor.wait_until(|()| has_ended()).map(drop)
        })
    }
}
