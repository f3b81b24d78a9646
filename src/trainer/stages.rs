//! A trainer's stages: which ranks, threads and devices run each.

use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Error, ErrorKind, Pool, Result};
use oxteam_engine::{Devices, Partition, Plan, Program, RootScope, Scope, Shard, StageRoot};
use oxteam_workers::{Communicator, StageScopes, WorkerScopes};

use super::Distributed;
use super::distributed::local_place;
use super::memory::memory_limit;
use crate::config::TrainerOptions;

/// For each of its threads, a stage has at most this many more batches in later stages.
const MOST_AHEAD: usize = 4;
/// The default of `trainer.streams`. One stream queues a step while the other's runs. With tables in
/// host memory, the streams' threads also do all the work on those.
const STREAMS: usize = 2;
const STREAMS_WITH_HOST_TABLES: usize = 4;

/// The pipeline stages of the model. A model that is not split has one.
pub(super) struct Stages {
    pub partition: Arc<Partition>,
    pub all: Vec<StagePlacement>,
    rank: usize,
}

pub(super) struct StagePlacement {
    /// The stage's ranks, ascending.
    pub ranks: Vec<usize>,
    /// Their communicator, if this rank is one of them.
    pub comm: Option<Arc<Communicator>>,
    pub devices: Devices,
    threads: Option<usize>,
    /// The streams of all its GPUs on this rank, if its readers are apart from its workers.
    streams: Option<usize>,
}

/// Makes `heter` the worker of a program that is split, and refuses any other.
pub(super) fn choose_worker(options: &mut TrainerOptions, partition: &Partition) -> Result<()> {
    let count = partition.stages.len();
    let stages: Vec<String> = (0..count).map(|stage| partition.describe(stage)).collect();
    let stages = stages.join(", ");
    if options.staleness.is_some() || partition.is_split() {
        options.worker.get_or_insert_with(|| "heter".to_owned());
    }
    let is_heter = options.worker_name() == "heter";
    if partition.is_split() {
        let problem = format!(
            "the layers' devices make {stages}, which only `heter` can run; remove this key, or theirs"
        );
        require(is_heter, "trainer.worker", problem)?;
    } else if is_heter {
        warn_of_single_stage();
    }
    let listed = options.stages.len();
    let problem = format!("has {listed} entries, but the layers' devices make {stages}");
    require(listed == 0 || listed == count, "trainer.stages", problem)?;
    let problem =
        "applies only to the `heter` and `downpour` workers; remove this key or trainer.worker";
    let is_bounded = is_heter || options.is_downpour();
    require(options.staleness.is_none() || is_bounded, "trainer.staleness", problem)
}

pub(super) fn warn_of_single_stage() {
    tracing::warn!(
        "no layer is on another device than the others, so the program is not split; for `heter`, trainer.stages or trainer.staleness, give some layers a `device`"
    );
}

impl Stages {
    /// Places the stages. All ranks call it together, as it creates their communicators.
    pub fn new(
        options: &TrainerOptions,
        partition: Partition,
        dist: &Distributed,
        pool: &Pool,
    ) -> Result<Self> {
        let (rank, size) = (dist.comm.group.rank(), dist.comm.group.size());
        let ranks = ranks_of(options, partition.stages.len(), size)?;
        let mut all = Vec::new();
        for (stage, own) in ranks.iter().enumerate() {
            let comm = if !own.contains(&rank) {
                None
            } else if partition.is_split() {
                Some(Arc::new(dist.comm.of_stage(stage, own)?))
            } else {
                Some(Arc::clone(&dist.comm))
            };
            let mut devices = Devices::of_stage(&partition.stages[stage].device, options.tf32)?;
            devices.shard =
                Shard { rank: own.partition_point(|other| *other < rank), size: own.len() };
            devices.memory_limit = memory_limit();
            (devices.precision, devices.pool) = (options.precision, pool.clone());
            (devices.plain_gpu, devices.wire) = (options.plain_gpu, options.wire);
            devices.neighbours = match &comm {
                Some(comm) if own.len() < size => local_place(comm),
                _ => dist.local,
            };
            devices.sums_on_gpus = options.nccl && options.combines_batches();
            let threads = options.stages.get(stage).and_then(|stage| stage.threads);
            let has_streams = devices.are_gpus() && options.has_streams() && !partition.is_split();
            let streams = has_streams.then(|| streams_of(options, &partition.whole, &devices));
            all.push(StagePlacement { ranks: own.clone(), comm, devices, threads, streams });
        }
        Ok(Self { partition: Arc::new(partition), all, rank })
    }

    /// The communicator of the first stage, which reads the data, if this rank is in it.
    pub fn readers(&self) -> Option<&Arc<Communicator>> {
        self.all[0].comm.as_ref()
    }

    /// The stages that this rank runs.
    pub fn own(&self) -> impl Iterator<Item = (usize, &Arc<Communicator>)> {
        self.all.iter().enumerate().filter_map(|(stage, it)| Some((stage, it.comm.as_ref()?)))
    }

    /// Gives the parameters of this rank's stages their first values.
    pub fn new_root(&self, seed: u64, dist: &Distributed) -> Result<Arc<RootScope>> {
        let (partition, group) = (&self.partition, &dist.comm.group);
        let root_of = |stage: usize| {
            let (program, devices) = (&partition.stages[stage].program, &self.all[stage].devices);
            RootScope::new(program, seed, devices).map(Arc::new)
        };
        if !partition.is_split() {
            return root_of(0);
        }
        let part = |(stage, placement): (usize, &StagePlacement)| {
            let root = placement.comm.as_ref().map(|_| root_of(stage)).transpose();
            let in_stage = |error: Error| {
                let (kind, stage) = (error.kind(), partition.describe(stage));
                let advice = " (a layer's own `device` overrides that key; \"cpu:1\" keeps the split without a GPU)";
                let advice = if kind == ErrorKind::Device { advice } else { "" };
                Error::new(kind, format!("{stage}: {}{advice}", error.without_key()))
            };
            Ok(StageRoot { root: root.map_err(in_stage)?, ranks: placement.ranks.clone() })
        };
        let parts = self.all.iter().enumerate().map(part).collect::<Result<_>>()?;
        let shard = Shard { rank: group.rank(), size: group.size() };
        Ok(Arc::new(RootScope::of_stages(partition, shard, parts)))
    }

    pub fn threads(&self, stage: usize, readers: usize) -> usize {
        self.all[stage].threads.unwrap_or(readers)
    }

    /// The number of a stage's workers on a rank, given each rank's number of readers. In a
    /// pipeline a worker holds one batch in flight. So beyond its threads, a stage has enough to
    /// occupy the later stages (at least one for each of their ranks), and one more to read ahead.
    pub fn workers(&self, stage: usize, rank: usize, readers: &[usize]) -> usize {
        let threads = self.threads(stage, readers[rank]);
        if !self.partition.is_split() {
            return threads.min(self.all[stage].streams.unwrap_or(threads));
        }
        let later = || {
            let stages = self.all.iter().enumerate().skip(stage + 1);
            stages.flat_map(|(stage, it)| {
                it.ranks.iter().map(move |rank| self.threads(stage, readers[*rank]))
            })
        };
        let [least, wanted] =
            [later().count(), later().sum()].map(|all| all.div_ceil(self.all[stage].ranks.len()));
        threads + least.max(wanted.min(MOST_AHEAD * threads)) + 1
    }

    /// Gives each worker of this rank its scope.
    pub fn new_scopes(
        &self,
        root: &Arc<RootScope>,
        plans: &[Arc<Plan>],
        readers: &[usize],
    ) -> Result<WorkerScopes> {
        let rank = self.rank;
        let of_stage = |(stage, comm): (usize, &Arc<Communicator>)| {
            let workers = 0..self.workers(stage, rank, readers);
            let scopes = workers.map(|worker| Scope::in_stage(root, stage, &plans[stage], worker));
            let threads = self.threads(stage, readers[rank]);
            let scopes = scopes.collect::<Result<_>>()?;
            Ok(StageScopes { stage, comm: Arc::clone(comm), threads, scopes })
        };
        let first = self.all[0]
            .ranks
            .iter()
            .map(|rank| self.workers(0, *rank, readers).max(self.threads(0, readers[*rank])));
        Ok(WorkerScopes {
            partition: Arc::clone(&self.partition),
            ranks: self.all.iter().map(|stage| stage.ranks.clone()).collect(),
            stages: self.own().map(of_stage).collect::<Result<_>>()?,
            all_workers: first.clone().sum(),
            most_workers: first.max().unwrap_or(1),
        })
    }

    /// Checks that the stages' ranks can train with steps of this many batches.
    pub fn check_steps(&self, options: &TrainerOptions, batches: Option<usize>) -> Result<()> {
        self.check_ranks(options, self.all.iter().map(|stage| stage.ranks.len()), batches)
    }

    /// As `check_steps`, for a job that has just the ranks that the config lists.
    pub fn check_listed_ranks(&self, options: &TrainerOptions) -> Result<()> {
        let size =
            options.stages.iter().flat_map(|stage| &stage.ranks).max().map_or(1, |last| last + 1);
        let ranks = ranks_of(options, self.all.len(), size)?;
        self.check_ranks(options, ranks.iter().map(Vec::len), options.batches_per_step)
    }

    fn check_ranks(
        &self,
        options: &TrainerOptions,
        counts: impl Iterator<Item = usize>,
        batches: Option<usize>,
    ) -> Result<()> {
        let (stage, count) = counts.enumerate().max_by_key(|(_, count)| *count).unwrap_or_default();
        let name = self.partition.describe(stage);
        let problem = format!(
            "{name} has {count} ranks, whose weights would drift apart; give each stage one in trainer.stages, or remove this key"
        );
        let drifts = options.staleness.is_some() && !options.is_downpour();
        require(!drifts || count == 1, "trainer.staleness", problem)?;
        let batches = batches.unwrap_or(count);
        let kept = if options.resume { "; a resumed run keeps its checkpoint's" } else { "" };
        let problem = format!(
            "is {batches}, and must be {count} or more, so that each rank of {name} has a batch{kept}"
        );
        require(batches >= count || !self.partition.is_split(), "trainer.batches_per_step", problem)
    }
}

fn streams_of(options: &TrainerOptions, program: &Program, devices: &Devices) -> usize {
    let has_host_tables = !program.host_tables(devices).is_empty();
    let default = if has_host_tables { STREAMS_WITH_HOST_TABLES } else { STREAMS };
    options.streams.unwrap_or(default) * devices.gpu_count()
}

/// Each stage's ranks in a job of `size`.
fn ranks_of(options: &TrainerOptions, stages: usize, size: usize) -> Result<Vec<Vec<usize>>> {
    let mut all = vec![(0..size).collect::<Vec<usize>>(); stages];
    let given =
        options.stages.iter().enumerate().filter(|(_, it)| size > 1 && !it.ranks.is_empty());
    for (stage, desc) in given {
        let ranks = &mut all[stage];
        desc.ranks.clone_into(ranks);
        ranks.sort_unstable();
        let problem = format!("the job has ranks 0 to {}; start more, or list others", size - 1);
        require(ranks[ranks.len() - 1] < size, &format!("trainer.stages[{stage}].ranks"), problem)?;
    }
    if let Some(rank) = (0..size).find(|rank| all.iter().all(|ranks| !ranks.contains(rank))) {
        let problem =
            format!("rank {rank} of {size} is in no stage; list it, or start fewer ranks");
        return Err(Error::config(problem).at("trainer.stages"));
    }
    Ok(all)
}
