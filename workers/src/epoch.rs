//! One pass over a dataset: a thread per reader, and their merged statistics.

use oxteam_base::{Cancel, Error, ErrorKind, Result, run_scoped};
use oxteam_dataset::{Bookmark, Pass, Tally};
use oxteam_dump::Dump;
use oxteam_engine::{Scope, Stats};
use serde::{Deserialize, Serialize};

use crate::barrier::Barrier;
use crate::{
    BatchCallback, DeviceWorker, DumpTap, FetchTap, Profile, Segment, Team, WorkerContext,
};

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
    /// The batches with rows that a worker has finished.
    pub(crate) finished: u64,
    pub(crate) reached_end: bool,
}

/// What all ranks have done of an epoch that has paused.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SoFar {
    /// The statistics, which are stored apart from the rest.
    #[serde(skip)]
    pub stats: Vec<u64>,
    /// Rows that went through the model.
    pub rows_used: u64,
    /// The batches of the first worker, which fetches and dumped parameters go by.
    first_workers_batches: u64,
    rows: Bookmark,
}

/// An epoch in progress, which runs in one segment or several.
pub struct EpochRun<'a, 'd> {
    epoch: &'a Epoch<'a>,
    pass: &'a Pass<'d>,
    scopes: &'a mut [Scope],
    totals: Vec<EpochTotals>,
}

impl<'a, 'd> EpochRun<'a, 'd> {
    /// Worker `i` will run in scope `i`.
    pub fn new(epoch: &'a Epoch<'a>, pass: &'a Pass<'d>, scopes: &'a mut [Scope]) -> Self {
        let totals = scopes.iter().map(|scope| EpochTotals::new(scope, epoch.profiled)).collect();
        Self { epoch, pass, scopes, totals }
    }

    /// Goes on after this rank's first so many batches.
    pub fn resume(&mut self, batches: u64, so_far: &SoFar) -> Result<()> {
        self.pass.resume(batches, &so_far.rows)?;
        self.epoch.dump.inspect(|(_, dump)| dump.start_at(batches));
        let first = &mut self.totals[0];
        first.finished = so_far.first_workers_batches;
        if self.epoch.team.group.rank() == 0 {
            first.stats = Stats::from_words(self.scopes[0].plan().program(), &so_far.stats);
            first.rows_used = so_far.rows_used;
        }
        Ok(())
    }

    /// Runs each worker on its own thread, with its own reader. Returns whether the epoch has ended.
    pub fn run(
        &mut self,
        segment: &Segment<'_>,
        workers: Vec<Box<dyn DeviceWorker>>,
    ) -> Result<bool> {
        let Self { epoch, pass, scopes, totals } = self;
        let (epoch, pass, alone) = (&**epoch, &**pass, !epoch.team.has_peers());
        let barrier =
            (epoch.thread_barrier && alone).then(|| Barrier::new(workers.len(), epoch.cancel));
        let crew = workers.into_iter().zip(&mut **scopes).zip(&mut *totals).enumerate();
        let jobs = crew.map(|(index, ((mut worker, scope), totals))| {
            let barrier = barrier.as_ref();
            move || {
                totals.reached_end = false;
                let mut context = WorkerContext::new(
                    epoch,
                    segment,
                    barrier,
                    index,
                    pass.reader(),
                    scope,
                    totals,
                );
                worker.run(&mut context)?;
                context.close()
            }
        });
        run_scoped(epoch.cancel, "worker", jobs)?;
        if totals.iter().all(|totals| !totals.reached_end) {
            return Err(Error::new(
                ErrorKind::Other,
                "every worker returned before the end of the data",
            ));
        }
        if alone && pass.has_ended() {
            segment.end_epoch_at(pass.reader().batches().div_ceil(segment.own_batches));
        }
        Ok(segment.ends_epoch())
    }

    /// Between two segments.
    pub fn so_far(&self) -> Result<SoFar> {
        let (mut stats, mut rows_used) = (Stats::new(self.scopes[0].plan().program()), 0);
        for totals in &self.totals {
            stats.merge(&mut totals.stats.clone());
            rows_used += totals.rows_used;
        }
        self.merge_ranks(&mut stats, &mut rows_used)?;
        let (rows, first_workers_batches) = (self.pass.bookmark()?, self.totals[0].finished);
        Ok(SoFar { stats: stats.to_words(), rows_used, first_workers_batches, rows })
    }

    /// Accounts for the rows, and merges the totals of all workers and ranks.
    pub fn finish(mut self) -> Result<EpochTotals> {
        let first = self.totals.remove(0);
        let mut merged = self.totals.drain(..).fold(first, EpochTotals::merge);
        merged.tally = self.pass.finish(merged.rows_used)?;
        self.merge_ranks(&mut merged.stats, &mut merged.rows_used).map(|()| merged)
    }

    fn merge_ranks(&self, stats: &mut Stats, rows: &mut u64) -> Result<()> {
        self.epoch.team.merge(stats, rows, self.scopes[0].plan().program(), self.epoch.cancel)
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
            finished: 0,
            reached_end: false,
        }
    }

    fn merge(mut self, mut other: Self) -> Self {
        self.stats.merge(&mut other.stats);
        self.rows_used += other.rows_used;
        if let (Some(mine), Some(theirs)) = (&mut self.profile, &other.profile) {
            mine.merge(theirs);
        }
        self
    }
}
