//! An epoch in progress: its segments, and the totals of all its workers and ranks.

use std::time::{Duration, Instant};

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_dataset::{Pass, PassState, Tally};
use oxteam_engine::{Health, Stats};
use serde::{Deserialize, Serialize};

use super::{Epoch, EpochRun, StageScopes, WorkerScopes};
use crate::hooks::FetchHook;
use crate::step::{Profile, Segment, StageTimes, StepSize, UpdateStats, WorkerTotals};

/// What all workers of all ranks did in an epoch.
pub struct EpochTotals {
    /// The loss, metrics and accumulators.
    pub stats: Stats,
    /// Rows that went through the model, or that negative sampling left out.
    pub rows_used: u64,
    /// What became of the pass's rows. Only the ranks that read know it.
    pub tally: Tally,
    /// Where this rank's time went, if the epoch was profiled.
    pub profile: Option<Profile>,
}

/// What all ranks have done of an epoch that has paused. Checkpoints store it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct EpochProgress {
    /// The statistics, which are stored apart from the rest.
    #[serde(skip)]
    pub stats: Vec<u64>,
    /// Rows that went through the model, or that negative sampling left out.
    pub rows_used: u64,
    /// The batches of worker 0, by which fetched values and dumped parameters are numbered.
    first_workers_batches: u64,
    /// Each rank's batches, where ranks with rows of their own have gone at their own pace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    batches_by_rank: Vec<u64>,
    rows: PassState,
}

impl<'a, 'd> EpochRun<'a, 'd> {
    /// A stage's worker `i` will run in that stage's scope `i`.
    pub fn new(
        epoch: &'a Epoch<'a>,
        pass: Option<&'a Pass<'d>>,
        scopes: &'a mut WorkerScopes,
    ) -> Self {
        let (partition, program) = (&scopes.partition, &*scopes.partition.whole);
        let of_stage = |StageScopes { stage, scopes, .. }: &StageScopes| {
            let logs_metrics = epoch.fetch.get(*stage).is_some_and(FetchHook::has_metrics);
            let times = || StageTimes::new(scopes[0].plan(), *stage, partition.describe(*stage));
            let of_worker = |worker: usize| WorkerTotals {
                stats: Stats::new(program),
                earlier: (logs_metrics && worker == 0).then(|| Stats::new(program)),
                health: Health::new(epoch.probes, program),
                times: epoch.profiled.then(times),
                ..WorkerTotals::default()
            };
            (0..scopes.len()).map(of_worker).collect()
        };
        let (totals, earlier) = (scopes.stages.iter().map(of_stage).collect(), Stats::new(program));
        Self {
            epoch,
            pass,
            scopes,
            totals,
            earlier,
            size: epoch.step,
            steps: 0,
            elapsed: Duration::ZERO,
        }
    }

    /// The steps of the epoch so far.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Changes the size of later steps. The batches so far must make whole steps of the new size.
    pub fn resize_steps(&mut self, size: StepSize) {
        self.steps /= (size.batches / self.size.batches) as u64;
        self.size = size;
    }

    /// Goes on from a checkpoint that was taken after this many steps.
    pub fn resume(&mut self, steps: u64, progress: &EpochProgress) -> Result<()> {
        self.steps = steps;
        let Some(pass) = self.pass else { return Ok(()) };
        let group = &self.scopes.stages[0].comm.group;
        let (rank, size, by_rank) = (group.rank(), group.size(), &progress.batches_by_rank);
        let batches = match by_rank.len() {
            0 if self.is_downpour() => steps.saturating_sub(rank as u64).div_ceil(size as u64),
            0 => steps * self.size_on(size).own_batches(group),
            ranks if ranks == size => by_rank[rank],
            ranks => {
                return Err(Error::config(format!(
                    "cannot resume: {ranks} ranks had each come to a place of their own in the epoch; resume with {ranks} ranks, or start a new run with trainer.init_from"
                )));
            }
        };
        pass.resume(batches, &progress.rows)?;
        if let Some((_, dump)) = self.epoch.dump {
            dump.start_at(batches);
        }
        let first = &mut self.totals[0][0];
        first.finished = progress.first_workers_batches;
        if self.epoch.comm.group.rank() == 0 {
            self.earlier = Stats::from_words(&self.scopes.partition.whole, &progress.stats);
            first.rows_used = progress.rows_used;
        }
        Ok(())
    }

    /// Runs a segment of `most_steps`, or until soon after a rank that reads `wants_pause`.
    /// Returns whether the epoch has ended.
    pub fn run(
        &mut self,
        most_steps: u64,
        wants_pause: &(dyn Fn() -> bool + Sync),
    ) -> Result<bool> {
        let started = Instant::now();
        self.time_locks(true);
        let stages = self.prepare(self.epoch, most_steps, wants_pause);
        let outcome = self.run_workers(&stages);
        self.time_locks(false);
        outcome?;
        // Checkpoints and evaluations must see every batch that has been counted.
        self.scopes.root().flush()?;
        self.elapsed += started.elapsed();
        if self.totals[0].iter().all(|totals| !totals.reached_end) {
            let problem = "every worker returned before the end of the data";
            return Err(Error::new(ErrorKind::Other, problem));
        }
        self.agree_on_end(&stages[0].stage.segment)
    }

    /// Returns all ranks' statistics since the last call.
    pub fn close_window(&mut self) -> Result<Stats> {
        let program = &*self.scopes.partition.whole;
        let take = |WorkerTotals { stats, earlier, .. }: &mut WorkerTotals| {
            earlier.iter_mut().for_each(|all| all.merge(stats));
            std::mem::replace(stats, Stats::new(program))
        };
        let own = self.totals.iter_mut().flatten().map(take).collect();
        let mut window = Stats::total(own, self.scopes.root().pool())?;
        self.earlier.merge(&mut window);
        self.epoch.comm.merge_stats(&mut window, &mut 0, program, self.epoch.cancel)?;
        Ok(window)
    }

    /// Moves what the workers of this rank's first stage have noted of their updates into `stats`.
    pub fn collect_update_stats(&mut self, stats: &mut UpdateStats) {
        self.totals[0].iter_mut().for_each(|it| stats.merge(std::mem::take(&mut it.updates)));
    }

    /// Moves what this rank's workers have sampled into `health`.
    pub fn collect_health(&mut self, health: &mut Health) {
        let empty = Health::new(self.epoch.probes, &self.scopes.partition.whole);
        for totals in self.totals.iter_mut().flatten() {
            health.merge(&std::mem::replace(&mut totals.health, empty.clone()));
        }
    }

    /// What a checkpoint needs. Its statistics include the closed windows only if `whole` is set.
    pub fn progress(&self, whole: bool) -> Result<EpochProgress> {
        let open = self.totals.iter().flatten().map(|totals| &totals.stats);
        let own = whole.then_some(&self.earlier).into_iter().chain(open).cloned().collect();
        let (mut stats, rows_used) = self.merge_ranks(own)?;
        let rows = self.pass.map(Pass::state).transpose()?.unwrap_or_default();
        let first_workers_batches = self.totals[0][0].finished;
        let batches_by_rank = match self.pass {
            Some(pass) if self.is_downpour() && !pass.has_all_batches() => {
                self.places_of_ranks(pass)?.into_iter().map(|(batches, _)| batches).collect()
            }
            _ => Vec::new(),
        };
        let stats = stats.to_words();
        Ok(EpochProgress { stats, rows_used, first_workers_batches, batches_by_rank, rows })
    }

    /// Accounts for the rows, and merges the totals of all workers and ranks. An epoch that is
    /// `cut_short` counts only the rows that it has handed out as read.
    pub fn finish(mut self, cut_short: bool) -> Result<EpochTotals> {
        let mut tally = match self.pass {
            Some(pass) if !cut_short => pass.finish(self.own_rows())?,
            _ => Tally::default(),
        };
        let open = self.totals.iter_mut().flatten().map(|totals| &mut totals.stats);
        let own = [&mut self.earlier].into_iter().chain(open).map(std::mem::take).collect();
        let (stats, rows_used) = self.merge_ranks(own)?;
        if cut_short && let Some(pass) = self.pass {
            tally = pass.cut_short(rows_used)?;
        }
        let profile = self.epoch.profiled.then(|| self.take_profile());
        Ok(EpochTotals { stats, rows_used, tally, profile })
    }

    /// The size of a step on that many ranks. Without training, it is one batch each.
    pub(super) fn size_on(&self, ranks: usize) -> StepSize {
        if self.scopes.is_training() { self.size } else { StepSize::fixed(ranks) }
    }

    /// Finds the step at which the segment has ended, and returns whether that ends the epoch.
    fn agree_on_end(&mut self, segment: &Segment<'_>) -> Result<bool> {
        if let (Some(pass), true) = (self.pass, self.is_downpour()) {
            let (batches, ended): (Vec<_>, Vec<_>) =
                self.places_of_ranks(pass)?.into_iter().unzip();
            self.steps = batches.iter().sum();
            if !pass.has_all_batches() {
                return Ok(!ended.contains(&false));
            }
            return if ended.contains(&true) {
                pass.skip_to_end().map(|()| true)
            } else {
                Ok(false)
            };
        }
        // Several ranks have found the epoch's end already, from their requests for rows.
        if let Some(pass) = self.pass
            && !self.scopes.stages[0].comm.has_peers()
            && pass.has_ended()
        {
            segment.end_epoch_at(pass.reader().batches().div_ceil(segment.own_batches));
        }
        let mut end = vec![segment.end(), segment.ends_epoch().into()];
        if !self.scopes.all_read() {
            let all = self.epoch.comm.share("the end of a segment", end, self.epoch.cancel)?;
            end = all[0].view().to_vec();
        }
        self.steps = end[0];
        Ok(end[1] == 1)
    }

    /// For each rank, the batches that it has taken, and whether it has met the end of the data.
    fn places_of_ranks(&self, pass: &Pass<'_>) -> Result<Vec<(u64, bool)>> {
        let own = vec![pass.reader().batches(), pass.has_ended().into()];
        let all = self.epoch.comm.share("the end of a segment", own, self.epoch.cancel)?;
        Ok(all.iter().map(|place| (place.view()[0], place.view::<u64>()[1] == 1)).collect())
    }

    /// In a profiled run, notes how long locks have been held, and starts or stops timing them.
    fn time_locks(&mut self, timed: bool) {
        for (local, totals) in self.scopes.stages.iter().zip(&mut self.totals) {
            let Some(times) = &mut totals[0].times else { continue };
            let [stripe, chunk] = local.scopes[0].root().time_locks(timed);
            let cursor = match self.pass {
                Some(pass) if local.stage == 0 => pass.time_lock(timed),
                _ => Duration::ZERO,
            };
            times.add_locks([cursor, stripe, chunk]);
        }
    }

    fn take_profile(&mut self) -> Profile {
        let mut profile = Profile::default();
        for (local, totals) in self.scopes.stages.iter().zip(&mut self.totals) {
            if let Some(times) = &mut totals[0].times {
                times.available = self.elapsed * local.threads.min(local.scopes.len()) as u32;
            }
            profile.add(totals.iter_mut().filter_map(|totals| totals.times.take()));
        }
        profile
    }

    fn own_rows(&self) -> u64 {
        self.totals.iter().flatten().map(|totals| totals.rows_used).sum()
    }

    /// All ranks' statistics and rows, given this rank's statistics.
    fn merge_ranks(&self, own: Vec<Stats>) -> Result<(Stats, u64)> {
        let (mut stats, mut rows) =
            (Stats::total(own, self.scopes.root().pool())?, self.own_rows());
        let program = &self.scopes.partition.whole;
        self.epoch.comm.merge_stats(&mut stats, &mut rows, program, self.epoch.cancel)?;
        Ok((stats, rows))
    }
}
