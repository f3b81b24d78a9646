//! A trainer's place among the ranks of a job, and what they must agree on.

use std::path::Path;
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::stream::scheme_of;
use oxteam_base::{Cancel, Error, Result};
use oxteam_collective::{Cluster, Group, GroupOptions};
use oxteam_dataset::Schema;
use oxteam_dump::{Destination, Dump, DumpDesc, FolderClaim, PartState, Ranks, new_run_id};
use oxteam_engine::Shard;
use oxteam_workers::{Communicator, PeerLinks, RowExchange};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sysinfo::{CpuRefreshKind, System};

use super::Mode;
use crate::config::{FlatConfig, TrainerDesc, TrainerOptions};

/// Keys that may differ between ranks. Their lists of files are compared once they are resolved.
const PER_RANK_KEYS: [&str; 10] = [
    "trainer.device",
    "trainer.streams",
    "trainer.timeout",
    "dataset.readers",
    "dataset.cache",
    "dataset.files",
    "dataset.rejects",
    "eval.files",
    "dump.path",
    "storage",
];
/// Beyond this, a short last step would keep the ranks busy with batches that do not exist.
const MAX_BATCHES_PER_STEP: usize = 1 << 20;

/// This process's view of the job. A trainer that runs alone is a job of one rank.
pub(super) struct Distributed {
    cluster: Cluster,
    /// The ranks that train one model together. With `send` or `recv` layers, each rank is alone.
    pub comm: Arc<Communicator>,
    /// The ranks that read the data and write the dump, if this is one of them.
    pub readers: Option<Arc<Communicator>>,
    /// The rank and the number of ranks that name its dump files and its file of bad rows.
    pub file_ranks: Ranks,
    pub transfers: Arc<PeerLinks>,
    /// Its place among the ranks on this machine, like torchrun's `LOCAL_RANK` and
    /// `LOCAL_WORLD_SIZE`.
    pub local: Shard,
}

impl Distributed {
    /// Connects to the other ranks, and fills in the defaults of `desc` that depend on them.
    pub fn join(
        desc: &mut TrainerDesc,
        cluster: Option<&Cluster>,
        transfers: Arc<PeerLinks>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (alone, timeout) = (Cluster::threads(1).remove(0), desc.trainer.rank_timeout());
        let mut comm = Communicator::new(cluster.unwrap_or(&alone), timeout)?;
        let (rank, size, local) = (comm.group.rank(), comm.group.size(), local_place(&comm));
        let TrainerOptions { mpi_rank, mpi_size, .. } = desc.trainer;
        let problem = "cannot be set for a rank of a cluster";
        require(size == 1 || mpi_size.is_none(), "trainer.mpi_size", problem)?;
        // Rank 0's random number becomes the job's id.
        let own = vec![new_run_id(), (!transfers.is_empty()).into()];
        let all = comm.share("the start of the trainer", own, cancel)?;
        let mut file_ranks = match size {
            1 => Ranks { rank: mpi_rank.unwrap_or(0), size: mpi_size.unwrap_or(1), job: None },
            _ => Ranks { rank, size, job: Some(all[0].view()[0]) },
        };
        let cluster = cluster.cloned();
        let has_transfers = all.iter().any(|rank| rank.view::<u64>()[1] == 1);
        if has_transfers && let Some(cluster) = &cluster {
            if !cluster.is_initialized() {
                cluster.init(GroupOptions::default().timeout(timeout))?;
            }
            transfers.connect(cluster).map_err(|error| error.at("model.layers"))?;
            (comm, file_ranks) = (Communicator::new(&alone, timeout)?, Ranks::ALONE);
        }
        if size > 1 {
            choose_readers(desc, local.size);
        }
        let (cluster, comm) = (cluster.unwrap_or(alone), Arc::new(comm));
        let readers = Some(Arc::clone(&comm));
        let dist = Self { cluster, comm, readers, file_ranks, transfers, local };
        if dist.comm.has_peers() {
            desc.trainer.worker.get_or_insert_with(|| "sync".to_owned());
            dist.compare(desc, "", cancel)?;
        }
        Ok(dist)
    }

    /// Leaves the data and the dump to the ranks of the first stage.
    pub fn set_readers(&mut self, readers: Option<&Arc<Communicator>>) {
        self.readers = readers.cloned();
        if self.comm.has_peers()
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
        self.comm.group.rank() == 0
    }

    /// The ranks that train this model, as a group whose calls end once `cancel` fires.
    pub fn group(&self, cancel: &Cancel) -> Group {
        self.comm.group.until(cancel)
    }

    /// How the reading ranks share the rows, or `None` if this rank shares them with no other.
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
            are_asynchronous: desc.trainer.is_downpour(),
            peers: Arc::new(RowExchange(group.clone())),
        })
    }

    /// Checks that the run can use several ranks, and that their descriptions still agree.
    pub fn check_run(&self, desc: &TrainerDesc, mode: Mode, cancel: &Cancel) -> Result<()> {
        let problem = match desc.trainer.worker_name() {
            "sync" | "heter" | "downpour" => "",
            "hogwild" if mode == Mode::Infer => "",
            "hogwild" => {
                "Hogwild cannot train on several ranks: its workers update shared memory, which ranks do not have, so each would train a model of its own; use \"sync\" or \"downpour\""
            }
            _ => {
                "a worker of the application's own cannot run on several ranks, as it would not fetch the other ranks' rows; use \"sync\""
            }
        };
        require(problem.is_empty(), "trainer.worker", problem)?;
        let fits =
            desc.trainer.batches_per_step.is_none_or(|batches| batches <= MAX_BATCHES_PER_STEP);
        let problem = format!("on several ranks it is at most {MAX_BATCHES_PER_STEP}");
        require(fits, "trainer.batches_per_step", problem)?;
        self.compare(desc, &format!(" to {mode:?}").to_lowercase(), cancel)
    }

    /// Fails on the first key whose value differs between rank 0 and another.
    fn compare(&self, desc: &TrainerDesc, purpose: &str, cancel: &Cancel) -> Result<()> {
        let mut keys = FlatConfig::of(desc, &PER_RANK_KEYS)?;
        // These are compared as they were given, since ranks may have other working directories.
        let TrainerOptions { output, init_from, .. } = &desc.trainer;
        keys.set("trainer.output", output.as_deref().map(Path::to_string_lossy));
        keys.set("trainer.init_from", init_from.as_deref().map(Path::to_string_lossy));
        keys.set("trainer.device", if desc.trainer.device == "cpu" { "cpu" } else { "cuda" });
        keys.set("dataset.cache", desc.dataset.cache.as_ref().map(|_| "set"));
        // Side tables are compared by their contents.
        keys.retain(|key| !key.contains("].files["));
        keys.set(
            "trainer.init_vectors",
            Vec::from_iter(desc.trainer.init_vectors.iter().map(|it| format!("{it:?}"))),
        );
        keys.set("the version of oxteam", env!("CARGO_PKG_VERSION"));
        let all = self.all_gather(&format!("the comparison of configs{purpose}"), &keys, cancel)?;
        let differs = |(rank, other)| Some((rank, all[0].differences(other).next()?));
        let Some((rank, (key, first, other))) = all.iter().enumerate().find_map(differs) else {
            return Ok(());
        };
        let values = format!("it is {first} on rank 0, but {other} on rank {rank}");
        Err(Error::config(format!("the ranks' configs differ: {values}")).at(key))
    }

    /// Fails unless all ranks have read the same side tables, since only the first one's are saved.
    pub fn compare_tables(&self, schema: &Schema, cancel: &Cancel) -> Result<()> {
        for (join, table) in schema.tables().iter().enumerate() {
            let all = self.all_gather("the comparison of side tables", &table.hash(), cancel)?;
            if let Some(rank) = all.iter().position(|hash| *hash != all[0]) {
                let problem = format!(
                    "rank {rank} has read another table than rank 0; give all ranks the same files"
                );
                return Err(Error::config(problem).at(format!("dataset.joins[{join}].files")));
            }
        }
        Ok(())
    }

    /// Returns every rank's value. `what` names the exchange in errors.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        own: &T,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        let all = self.comm.share(what, serde_json::to_vec(own).map_err(Error::other)?, cancel)?;
        all.iter().map(|text| serde_json::from_slice(text).map_err(Error::other)).collect()
    }

    /// This rank's number in the cluster.
    pub fn rank(&self) -> usize {
        self.cluster.rank().max(self.file_ranks.rank)
    }

    /// Removes an older dump, which may have had more ranks, before any rank opens its files. A
    /// resumed run names the files to `keep`.
    pub fn clear_dump(
        &self,
        dump: &DumpDesc,
        to: &Destination<'_>,
        keep: &[PartState],
        cancel: &Cancel,
    ) -> Result<()> {
        let readers = self.readers.as_ref().unwrap_or(&self.comm);
        let clears_itself = !readers.has_peers() && (keep.is_empty() || self.file_ranks.size > 1);
        if clears_itself || dump.append {
            return Ok(());
        }
        let barrier = || readers.share("the clearing of the dump folder", Vec::<u8>::new(), cancel);
        if !readers.has_peers() || scheme_of(to.path).is_some() {
            if self.file_ranks.rank == 0 {
                Dump::clear(dump, to, keep, cancel)?;
            }
            return barrier().map(drop);
        }
        // The claim is held until all ranks have tried for it.
        let claim = FolderClaim::try_new(to)?;
        if claim.is_some() {
            Dump::clear(dump, to, keep, cancel)?;
        }
        barrier().map(drop)
    }

    pub fn fail(&self, cause: &Error) {
        self.cluster.fail(cause);
    }

    /// Passes an outcome on, and tells the other ranks if it is a failure.
    pub fn propagate<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.fail(error))
    }
}

/// This rank's place among those of `comm` that are on its machine.
pub(super) fn local_place(comm: &Communicator) -> Shard {
    let (rank, size) = comm.group.local_rank_and_size();
    Shard { rank, size }
}

/// Unless it is set, makes `dataset.readers` this rank's share of the machine's cores.
fn choose_readers(desc: &mut TrainerDesc, local_ranks: usize) {
    let allowed = oxteam_base::cores();
    let processors = System::new().map_or(0, |mut system| {
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        system.cpus().len()
    });
    let pinned_to = oxteam_collective::allowed_cores().filter(|cores| *cores < processors);
    let own_share = if pinned_to.is_some_and(|cores| cores * local_ranks <= processors) {
        allowed
    } else {
        (allowed / local_ranks).max(1)
    };
    let workers = *desc.dataset.readers.get_or_insert(own_share);
    if let Some(cores) = pinned_to.filter(|cores| *cores < workers) {
        tracing::warn!(
            "this rank is pinned to {cores} core(s), and has {workers} workers; start mpirun with --bind-to none, or srun with --cpus-per-task={workers}"
        );
    }
}
