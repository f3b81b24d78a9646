//! A trainer's place among the ranks of a job, and what they must agree on.

use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::stream::scheme_of;
use oxteam_base::{Cancel, Error, Result};
use oxteam_collective::{Cluster, Group, GroupOptions};
use oxteam_dump::{Destination, Dump, DumpDesc, PartState, Ranks, new_run_id};
use oxteam_engine::Shard;
use oxteam_workers::{RowExchange, Team, Transfers};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sysinfo::{CpuRefreshKind, System};

use super::lifecycle::Mode;
use crate::config::{FlatConfig, TrainerDesc};

/// Keys that describe a machine and not the run. Lists of files are compared once they are found.
const PER_RANK_KEYS: [&str; 8] = [
    "trainer.device",
    "trainer.timeout",
    "dataset.readers",
    "dataset.files",
    "dataset.rejects",
    "eval.files",
    "dump.path",
    "storage",
];
/// Beyond this, a short last step would keep the ranks busy with batches that do not exist.
const MAX_BATCHES_PER_STEP: usize = 1 << 20;

pub(super) struct Distributed {
    cluster: Cluster,
    /// The ranks that train one model with this one. Those with `send` or `recv` layers each have their own.
    pub team: Arc<Team>,
    /// Those of them that read and dump, if this one does.
    pub readers: Option<Arc<Team>>,
    /// How its files are named.
    pub file_ranks: Ranks,
    pub transfers: Arc<Transfers>,
    /// Its place among the ranks on this machine.
    pub neighbours: Shard,
}

impl Distributed {
    /// Meets the other ranks, and fills in the defaults that depend on them. Without a cluster
    /// nothing is connected.
    pub fn join(
        desc: &mut TrainerDesc,
        cluster: Option<&Cluster>,
        transfers: Arc<Transfers>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (alone, timeout) = (Cluster::threads(1).remove(0), desc.trainer.rank_timeout());
        let mut team = Team::new(cluster.unwrap_or(&alone), timeout)?;
        let (rank, size, neighbours) =
            (team.group.rank(), team.group.size(), team.group.neighbours());
        require(
            size == 1 || desc.trainer.mpi_size.is_none(),
            "trainer.mpi_size",
            "cannot be set for a rank of a cluster",
        )?;
        let announced = team.share(
            "the start of the trainer",
            vec![new_run_id(), (!transfers.is_empty()).into()],
            cancel,
        )?;
        let mut ranks = match size {
            1 => Ranks {
                rank: desc.trainer.mpi_rank.unwrap_or(0),
                size: desc.trainer.mpi_size.unwrap_or(1),
                job: None,
            },
            _ => Ranks { rank, size, job: Some(announced[0].view()[0]) },
        };
        let has_transfers = announced.iter().any(|rank| rank.view::<u64>()[1] == 1);
        if has_transfers && let Some(cluster) = cluster {
            if !cluster.is_initialized() {
                cluster.init(GroupOptions::default().timeout(timeout))?;
            }
            transfers.connect(cluster).map_err(|error| error.at("model.layers"))?;
            (team, ranks) = (Team::new(&alone, timeout)?, Ranks::ALONE);
        }
        if size > 1 {
            choose_readers(desc, neighbours.1);
        }
        let neighbours = Shard { rank: neighbours.0, size: neighbours.1 };
        let (cluster, team) = (cluster.unwrap_or(&alone).clone(), Arc::new(team));
        let dist = Self {
            cluster,
            readers: Some(Arc::clone(&team)),
            team,
            file_ranks: ranks,
            transfers,
            neighbours,
        };
        if dist.team.has_peers() {
            desc.trainer.worker.get_or_insert_with(|| "sync".to_owned());
            dist.compare(desc, "", cancel)?;
        }
        Ok(dist)
    }

    /// Leaves the data and the dump to the ranks of the first stage.
    pub fn set_readers(&mut self, readers: Option<&Arc<Team>>) {
        self.readers = readers.cloned();
        if self.team.has_peers()
            && let Some(readers) = readers
        {
            (self.file_ranks.rank, self.file_ranks.size) =
                (readers.group.rank(), readers.group.size());
        }
    }

    /// Whether this rank reads data. Those that run only later stages of a pipeline do not.
    pub fn reads(&self) -> bool {
        self.readers.is_some()
    }

    /// Rank 0 writes what the job writes only once, and logs for all ranks.
    pub fn is_rank_zero(&self) -> bool {
        self.team.group.rank() == 0
    }

    /// The ranks that train this model, as a group whose calls end once `cancel` fires.
    pub fn group(&self, cancel: &Cancel) -> Group {
        self.team.group.until(cancel)
    }

    /// `stuck_step` is the size of a default step that cannot change.
    pub fn sharing_rows(
        &self,
        desc: &TrainerDesc,
        locked_step_size: Option<usize>,
    ) -> Option<oxteam_dataset::Ranks> {
        let group = &self.readers.as_ref().filter(|readers| readers.has_peers())?.group;
        Some(oxteam_dataset::Ranks {
            rank: group.rank(),
            size: group.size(),
            // By default a step has equally many batches for each rank.
            period: desc.trainer.batches_per_step.or(locked_step_size).unwrap_or(group.size()),
            peers: Arc::new(RowExchange(group.clone())),
        })
    }

    /// What a run on several ranks needs. The description may have changed since they met.
    pub fn check_run(&self, desc: &TrainerDesc, mode: Mode, cancel: &Cancel) -> Result<()> {
        let problem = match desc.trainer.worker_name() {
            "sync" | "heter" => "",
            "hogwild" if mode == Mode::Infer => "",
            "hogwild" => {
                "Hogwild cannot train on several ranks: its workers update shared memory, which ranks do not have, so each would train a model of its own; use \"sync\""
            }
            _ => {
                "a worker of the application's own cannot run on several ranks, as it would not fetch the other ranks' rows; use \"sync\""
            }
        };
        require(problem.is_empty(), "trainer.worker", problem)?;
        let fits =
            desc.trainer.batches_per_step.is_none_or(|batches| batches <= MAX_BATCHES_PER_STEP);
        require(
            fits,
            "trainer.batches_per_step",
            format!("on several ranks it is at most {MAX_BATCHES_PER_STEP}"),
        )?;
        self.compare(desc, &format!(" to {mode:?}").to_lowercase(), cancel)
    }

    /// Fails on the first key whose value differs between rank 0 and another.
    fn compare(&self, desc: &TrainerDesc, purpose: &str, cancel: &Cancel) -> Result<()> {
        let mut keys = FlatConfig::of(desc, &PER_RANK_KEYS)?;
        keys.retain(|key| !["trainer.output", "trainer.init_from"].contains(&key));
        for (key, path) in [
            ("trainer.output", &desc.trainer.output),
            ("trainer.init_from", &desc.trainer.init_from),
        ] {
            keys.set(key, path.as_ref().map(|path| path.to_string_lossy()));
        }
        keys.set("trainer.device", if desc.trainer.device == "cpu" { "cpu" } else { "cuda" });
        keys.set("the version of oxteam", env!("CARGO_PKG_VERSION"));
        let all = self.all_gather(&format!("the comparison of configs{purpose}"), &keys, cancel)?;
        let differs = |(rank, other)| Some((rank, all[0].differences(other).next()?));
        let Some((rank, (key, first, other))) = all.iter().enumerate().find_map(differs) else {
            return Ok(());
        };
        Err(Error::config(format!(
            "the ranks' configs differ: it is {first} on rank 0, but {other} on rank {rank}"
        ))
        .at(key))
    }

    /// Every rank's value.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        own: &T,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        let all = self.team.share(what, serde_json::to_vec(own).map_err(Error::other)?, cancel)?;
        all.iter().map(|text| serde_json::from_slice(text).map_err(Error::other)).collect()
    }

    /// This rank's number in the cluster.
    pub fn rank(&self) -> usize {
        self.cluster.rank().max(self.file_ranks.rank)
    }

    /// Removes an older dump, which may have had more ranks, before any rank starts its files.
    /// A resumed run has some to `keep`.
    pub fn clear_dump(
        &self,
        dump: &DumpDesc,
        to: &Destination<'_>,
        keep: &[PartState],
        cancel: &Cancel,
    ) -> Result<()> {
        let readers = self.readers.as_ref().unwrap_or(&self.team);
        let clears_itself = !readers.has_peers() && (keep.is_empty() || self.file_ranks.size > 1);
        if clears_itself || dump.append {
            return Ok(());
        }
        // A folder may be shared or be each machine's own. Rank 0 goes first, so that the others
        // find a shared one empty.
        let is_local = scheme_of(to.path).is_none();
        for clears in [
            self.file_ranks.rank == 0,
            self.file_ranks.rank > 0 && readers.group.neighbours().0 == 0 && is_local,
        ] {
            if clears {
                Dump::clear(dump, to, keep, cancel)?;
            }
            readers.share("the clearing of the dump folder", Vec::<u8>::new(), cancel)?;
        }
        Ok(())
    }

    pub fn fail(&self, cause: &Error) {
        self.cluster.fail(cause);
    }

    /// Passes an outcome on, and tells the other ranks if it is a failure.
    pub fn propagate<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.fail(error))
    }
}

/// Ranks on one machine divide its cores, unless the launcher has done so.
fn choose_readers(desc: &mut TrainerDesc, neighbours: usize) {
    let allowed = oxteam_base::cores();
    let processors = System::new().map_or(0, |mut system| {
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        system.cpus().len()
    });
    let pinned_to = oxteam_collective::allowed_cores().filter(|cores| *cores < processors);
    let own_share = if pinned_to.is_some_and(|cores| cores * neighbours <= processors) {
        allowed
    } else {
        (allowed / neighbours).max(1)
    };
    let workers = *desc.dataset.readers.get_or_insert(own_share);
    if let Some(cores) = pinned_to.filter(|cores| *cores < workers) {
        tracing::warn!(
            "this rank is pinned to {cores} core(s), and has {workers} workers; start mpirun with --bind-to none, or srun with --cpus-per-task={workers}"
        );
    }
}
