//! One pass over a dataset: a thread per reader, and their merged statistics.

use oxteam_base::{Cancel, Error, ErrorKind, Result, run_scoped};
use oxteam_dataset::{Pass, Tally};
use oxteam_dump::Dump;
use oxteam_engine::{Scope, Stats};

use crate::barrier::Barrier;
use crate::{BatchCallback, DeviceWorker, DumpTap, FetchTap, Profile, Team, WorkerContext};

/// What the workers of one epoch share.
pub struct Epoch<'a> {
    /// From 0.
    pub number: usize,
    /// What to dump and where, if this epoch is dumped.
    pub dump: Option<(&'a DumpTap, &'a Dump)>,
    /// What worker 0 logs.
    pub fetch: Option<&'a FetchTap>,
    /// Called after each batch.
    pub on_batch: &'a [Box<BatchCallback>],
    /// Workers meet after each batch.
    pub thread_barrier: bool,
    /// Time every part of a step.
    pub profiled: bool,
    /// The ranks that share the epoch.
    pub team: &'a Team,
    /// The run's stop signal.
    pub cancel: &'a Cancel,
}

/// What one worker, or all of them on all ranks, did in an epoch.
// Workers' totals lie side by side, and each is written on every batch.
#[repr(align(128))]
pub struct EpochTotals {
    /// The loss, metrics and accumulators.
    pub stats: Stats,
    /// Rows that went through the model.
    pub rows_used: u64,
    /// Where the pass's rows went, once all workers have ended.
    pub tally: Tally,
    /// Where the time went, if that was asked for.
    pub profile: Option<Profile>,
    pub(crate) reached_end: bool,
}

impl Epoch<'_> {
    /// Runs worker `i` in scope `i`, each on its own thread and with its own reader of `pass`.
    pub fn run(
        &self,
        pass: &Pass<'_>,
        workers: Vec<Box<dyn DeviceWorker>>,
        scopes: &mut [Scope],
    ) -> Result<EpochTotals> {
        let barrier = (self.thread_barrier && !self.team.has_peers())
            .then(|| Barrier::new(workers.len(), self.cancel));
        let mut totals: Vec<EpochTotals> =
            scopes.iter().map(|scope| EpochTotals::new(scope, self.profiled)).collect();
        let crew = workers.into_iter().zip(&mut *scopes).zip(&mut totals).enumerate();
        let jobs = crew.map(|(index, ((mut worker, scope), totals))| {
            let barrier = barrier.as_ref();
            move || {
                let mut context =
                    WorkerContext::new(self, barrier, index, pass.reader(), scope, totals);
                worker.run(&mut context)?;
                context.close()
            }
        });
        run_scoped(self.cancel, "worker", jobs)?;

        let merged =
            totals.into_iter().reduce(EpochTotals::merge).filter(|merged| merged.reached_end);
        let mut merged = merged.ok_or_else(|| {
            Error::new(ErrorKind::Other, "every worker returned before the end of the data")
        })?;
        merged.tally = pass.finish(merged.rows_used)?;
        self.team.merge(
            &mut merged.stats,
            &mut merged.rows_used,
            scopes[0].plan().program(),
            self.cancel,
        )?;
        Ok(merged)
    }
}

impl EpochTotals {
    fn new(scope: &Scope, profiled: bool) -> Self {
        let profile = profiled.then(|| Profile::new(scope.plan()));
        Self {
            stats: Stats::new(scope.plan().program()),
            rows_used: 0,
            tally: Tally::default(),
            profile,
            reached_end: false,
        }
    }

    fn merge(mut self, mut other: Self) -> Self {
        self.stats.merge(&mut other.stats);
        self.rows_used += other.rows_used;

        self.reached_end |= other.reached_end;
        if let (Some(mine), Some(theirs)) = (&mut self.profile, &other.profile) {
            mine.merge(theirs);
        }
        self
    }
}
