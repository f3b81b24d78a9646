//! Setting up the workers of one segment, and running each on its own thread.

use oxteam_base::{Result, run_scoped};
use oxteam_dataset::Pass;

use super::{Epoch, StageScopes, WorkerKind, WorkerScopes};
use crate::context::{DeviceWorker, Shared, WorkerContext};
use crate::heter::BoundedStalenessWorker;
use crate::hogwild::{PlainWorker, ThrottledWorker};
use crate::hooks::Hooks;
use crate::pipeline::{Link, RoundRobin, StageLinks};
use crate::step::{Barrier, Segment, Semaphore, StageRun, Step, StepSize, WorkerTotals};
use crate::store::ParameterStore;
use crate::sync::SyncWorker;

/// A segment that is about to run.
pub(super) struct Launch<'a> {
    pub epoch: &'a Epoch<'a>,
    pub size: StepSize,
    pub first_step: u64,
    pub most_steps: u64,
    pub wants_pause: &'a (dyn Fn() -> bool + Sync),
}

impl<'a> Launch<'a> {
    /// Runs the workers until they return, and gives back the segment of this rank's first stage.
    pub fn run(
        &self,
        pass: Option<&Pass<'_>>,
        scopes: &mut WorkerScopes,
        totals: &mut [Vec<WorkerTotals>],
    ) -> Result<Segment<'a>> {
        let links = self.link_stages(scopes);
        let mut stages: Vec<Shared<'a>> =
            scopes.stations.iter().map(|local| self.prepare(scopes, local, &links)).collect();
        let mut jobs = Vec::new();
        for ((local, totals), shared) in scopes.stations.iter_mut().zip(totals).zip(&stages) {
            let workers = self.make_workers(&shared.stage, local);
            let each = workers.into_iter().zip(&mut local.scopes).zip(totals).enumerate();
            jobs.extend(each.map(|(index, ((mut worker, scope), totals))| {
                move || {
                    let reader =
                        if shared.stage.index == 0 { pass.map(Pass::reader) } else { None };
                    let step = Step::new(&shared.stage, index, reader, scope, totals);
                    let mut context = WorkerContext::new(shared, step);
                    worker.run(&mut context)?;
                    context.close()
                }
            }));
        }
        run_scoped(self.epoch.cancel, "worker", jobs)?;
        Ok(stages.swap_remove(0).stage.segment)
    }

    fn link_stages(&self, scopes: &WorkerScopes) -> Vec<Link> {
        let round_robin = |ranks: &Vec<usize>| RoundRobin {
            ranks: ranks.clone(),
            period: scopes.step_size(self.size, ranks.len()).batches as u64,
        };
        let stages: Vec<RoundRobin> = scopes.ranks.iter().map(round_robin).collect();
        Link::between_stages(&scopes.partition, &stages, self.epoch.team, self.epoch.cancel)
    }

    fn prepare(&self, scopes: &WorkerScopes, local: &StageScopes, links: &[Link]) -> Shared<'a> {
        let (epoch, communicator, is_first) = (self.epoch, &local.team, local.stage == 0);
        let (workers, is_split) = (local.scopes.len(), scopes.partition.is_split());
        let (group, size) =
            (&communicator.group, scopes.step_size(self.size, communicator.group.size()));
        // A later stage goes on until the stage before it ends.
        let (steps, most_workers, wants_pause) = match is_first {
            true => (self.most_steps, scopes.most_workers, self.wants_pause),
            false => (u64::MAX, 0, &(|| false) as _),
        };
        let meets = epoch.thread_barrier && !communicator.has_peers() && !is_split;
        let stage = StageRun {
            epoch: epoch.number,
            index: local.stage,
            name: scopes.partition.describe(local.stage),
            workers,
            training: scopes.is_training(),
            staleness: epoch.staleness,
            segment: Segment::new(group, size, self.first_step, steps, most_workers, wants_pause),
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
        // Only the sync worker serves rows to other ranks.
        let store = match epoch.kind {
            WorkerKind::Sync | WorkerKind::Heter if communicator.has_peers() => {
                ParameterStore::sharded(communicator, &stage, epoch.batch_size)
            }
            _ => ParameterStore::local(communicator, epoch.cancel),
        };
        Shared { stage, hooks, store, links: StageLinks::new(links, local.stage, self.first_step) }
    }

    fn make_workers(
        &self,
        stage: &StageRun<'_>,
        local: &StageScopes,
    ) -> Vec<Box<dyn DeviceWorker>> {
        match (self.epoch.kind, stage.staleness) {
            (WorkerKind::Custom(make), _) => (0..stage.workers).map(|_| make()).collect(),
            (WorkerKind::Heter, Some(staleness)) if stage.training => {
                copies(BoundedStalenessWorker::new(stage, staleness), stage.workers)
            }
            (WorkerKind::Sync | WorkerKind::Heter, _) => {
                copies(SyncWorker::new(stage), stage.workers)
            }
            (WorkerKind::Hogwild, _) => {
                match ThrottledWorker::if_needed(stage, self.epoch.hogwild, &local.scopes[0]) {
                    Some(worker) => copies(worker, stage.workers),
                    None => copies(PlainWorker, stage.workers),
                }
            }
        }
    }
}

fn copies(worker: impl DeviceWorker + Clone + 'static, count: usize) -> Vec<Box<dyn DeviceWorker>> {
    (0..count).map(|_| Box::new(worker.clone()) as _).collect()
}
