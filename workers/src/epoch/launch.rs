//! Setting up the workers of one segment, and running each on its own thread.

use oxteam_base::{Result, run_scoped};
use oxteam_dataset::Pass;
use parking_lot::Mutex;

use super::{Epoch, EpochRun, StageScopes, WorkerKind};
use crate::context::{Shared, WorkerContext, WorkerLoop};
use crate::hogwild::HogwildOptions;
use crate::hooks::Hooks;
use crate::pipeline::{StageLinks, StageRanks};
use crate::step::{Barrier, ReaderPool, Segment, Semaphore, StageRun, WorkerStep};
use crate::store::ParameterStore;
use crate::{downpour, heter, hogwild, sync};

impl EpochRun<'_, '_> {
    /// Runs the workers of this rank's stages until they return.
    pub(super) fn run_workers(&mut self, stages: &[Shared<'_>]) -> Result<()> {
        let locals = self.scopes.stages.iter().zip(stages);
        let loops: Vec<_> =
            locals.map(|(local, it)| self.worker_loop(&it.stage, local)).collect::<Result<_>>()?;
        let mut jobs = Vec::new();
        let locals = self.scopes.stages.iter_mut().zip(&mut self.totals);
        for ((local, totals), (shared, run)) in locals.zip(stages.iter().zip(&loops)) {
            let pass = if local.stage == 0 { self.pass } else { None };
            for (index, (scope, totals)) in local.scopes.iter_mut().zip(totals).enumerate() {
                jobs.push(move || {
                    let reader = pass.map(Pass::reader);
                    let step = WorkerStep::new(&shared.stage, index, reader, scope, totals);
                    let mut context = WorkerContext::new(shared, step);
                    run(&mut context)?;
                    context.close()
                });
            }
        }
        let (StageRun { readers, segment, cancel, .. }, pass) = (&stages[0].stage, self.pass);
        let (Some(readers), Some(pass)) = (readers, pass) else {
            return run_scoped(cancel, "worker", jobs);
        };
        let reading = (0..readers.readers).map(|_| || readers.read(pass, segment, cancel));
        let groups: [Box<dyn FnOnce() -> Result<()> + Send>; 2] = [
            Box::new(|| run_scoped(cancel, "worker", jobs)),
            Box::new(|| run_scoped(cancel, "reader", reading)),
        ];
        run_scoped(cancel, "group", groups)
    }

    /// Prepares this rank's stages for the next segment. All ranks call this together.
    pub(super) fn prepare<'s>(
        &self,
        epoch: &'s Epoch<'s>,
        most_steps: u64,
        wants_pause: &'s (dyn Fn() -> bool + Sync),
    ) -> Vec<Shared<'s>> {
        let (scopes, links) = (&*self.scopes, self.link_stages());
        let prepare = |local: &StageScopes| {
            let (communicator, group, is_first) =
                (&local.comm, &local.comm.group, local.stage == 0);
            let (workers, is_split) = (local.scopes.len(), scopes.partition.is_split());
            let size = self.size_on(group.size());
            // A later stage goes on until the stage before it ends.
            let (steps, most_workers, wants_pause) = match is_first {
                true => (most_steps, scopes.most_workers, wants_pause),
                false => (u64::MAX, 0, &(|| false) as _),
            };
            let is_alone = !communicator.has_peers() && !matches!(epoch.kind, WorkerKind::Downpour);
            let meets = epoch.thread_barrier && is_alone && !is_split;
            let stage = StageRun {
                epoch: epoch.number,
                index: local.stage,
                name: scopes.partition.describe(local.stage),
                workers,
                training: scopes.is_training(),
                staleness: epoch.staleness,
                segment: Segment::new(group, size, self.steps, steps, most_workers, wants_pause),
                readers: self.reader_pool(local),
                barrier: meets.then(|| Barrier::new(workers, epoch.cancel)),
                threads: is_split.then(|| Semaphore::new(local.threads, epoch.cancel)),
                cancel: epoch.cancel,
            };
            let hooks = Hooks {
                dump: if is_first { epoch.dump } else { None },
                fetch: epoch.fetch.get(local.stage),
                callbacks: if is_first { epoch.on_batch } else { &[] },
                probes: epoch.probes,
            };
            let mut store = ParameterStore::local(communicator.clone(), epoch.cancel);
            // An application's own loop would not serve rows to the other ranks.
            let is_custom = matches!(epoch.kind, WorkerKind::Custom(_));
            if communicator.has_peers() && !is_custom && !self.has_rounds() {
                store.shard(size, epoch.batch_size);
            }
            Shared { stage, hooks, store, links: links[local.stage].clone() }
        };
        scopes.stages.iter().map(prepare).collect()
    }

    fn reader_pool(&self, local: &StageScopes) -> Option<ReaderPool> {
        let (readers, workers) = (local.threads, local.scopes.len());
        let fetcher = local.scopes[0].row_fetcher().filter(|_| !self.scopes.partition.is_split());
        // An application's own worker may return before the end of the data.
        if (readers <= workers && fetcher.is_none())
            || matches!(self.epoch.kind, WorkerKind::Custom(_))
        {
            return None;
        }
        // Ranks agree on a pause on the ground that none has read more batches than it has readers.
        let ahead = if local.comm.has_peers() { readers - workers } else { readers + workers };
        let mut pool = ReaderPool::new(self.pass?, readers, ahead, self.epoch.cancel);
        pool.fetcher = fetcher;
        Some(pool)
    }

    fn link_stages(&self) -> Vec<StageLinks> {
        let Epoch { comm, cancel, .. } = self.epoch;
        let of_stage = |ranks: &Vec<usize>| {
            let index = ranks.partition_point(|rank| *rank < comm.group.rank());
            let shard = self.size_on(ranks.len()).shard(index, ranks.len());
            StageRanks { ranks: ranks.clone(), shard }
        };
        let stages: Vec<StageRanks> = self.scopes.ranks.iter().map(of_stage).collect();
        StageLinks::connect(&self.scopes.partition, &stages, self.steps, comm, cancel)
    }

    /// Whether ranks train without waiting for each other's steps.
    pub(super) fn is_downpour(&self) -> bool {
        matches!(self.epoch.kind, WorkerKind::Downpour)
            && self.scopes.is_training()
            && self.epoch.comm.has_peers()
    }

    /// Whether each rank merges its batches' ids and gradients. A stage of a pipeline cannot wait
    /// for all batches of a step, since the stage before it may wait for the first.
    fn has_rounds(&self) -> bool {
        let (ranks, scopes) = (self.epoch.comm.group.size(), &self.scopes);
        let has_several = ranks > 1 && self.size_on(ranks).batches > ranks;
        self.is_downpour() || (has_several && !scopes.partition.is_split())
    }

    fn worker_loop(&self, stage: &StageRun<'_>, local: &StageScopes) -> Result<WorkerLoop> {
        let (epoch, most_workers, scope) = (self.epoch, self.scopes.most_workers, &local.scopes[0]);
        Ok(match (epoch.kind, stage.staleness) {
            (WorkerKind::Custom(make), _) => {
                let workers: Vec<_> =
                    (0..stage.workers).map(|_| Mutex::new(Some(make()))).collect();
                // Each thread takes its worker out, and so drops it as soon as it returns.
                Box::new(move |context| {
                    workers[context.index()].lock().take().map_or(Ok(()), |mut it| it.run(context))
                })
            }
            _ if self.is_downpour() => downpour::worker_loop(
                stage,
                &local.comm,
                [most_workers, self.scopes.all_workers],
                scope,
            )?,
            _ if self.has_rounds() => {
                sync::loop_by_rank(stage, &local.comm.group, most_workers, scope)
            }
            (WorkerKind::Heter, Some(bound)) if stage.training => heter::worker_loop(stage, bound),
            // On several ranks these only score, which takes the sync loop to serve the rows.
            (WorkerKind::Hogwild, _) if !local.comm.has_peers() => {
                hogwild::worker_loop(stage, epoch.hogwild, scope)
            }
            (WorkerKind::Downpour, _) if !local.comm.has_peers() => {
                hogwild::worker_loop(stage, HogwildOptions::default(), scope)
            }
            _ => sync::worker_loop(stage),
        })
    }
}
