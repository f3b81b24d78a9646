//! The ranks that train one model together. A process on its own is a team of one.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxteam_base::{Cancel, Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Cluster, GpuLinks, Group, GroupOptions};
use oxteam_dataset::Exchange;
use oxteam_engine::{GpuRoutes, Program, RootScope, Stats};

/// One rank of a team.
pub struct Team {
    /// Over host memory.
    pub group: Group,
    pub(crate) timeout: Duration,
    /// NCCL between this rank's GPUs, and between the ranks' first ones, where there are several.
    nccl: (OnceLock<GpuLinks>, OnceLock<Group>),
    /// A call that NCCL never ends uses their memory until it is aborted, so they are dropped later.
    parameters: OnceLock<Arc<RootScope>>,
}

impl Team {
    /// Waits for all ranks of the cluster.
    pub fn new(cluster: &Cluster, timeout: Duration) -> Result<Self> {
        let group =
            cluster.private_group("the trainer", &GroupOptions::default().timeout(timeout))?;
        Ok(Self { group, timeout, nccl: Default::default(), parameters: OnceLock::new() })
    }

    /// The team of a stage's ranks, who alone call it.
    pub fn of_stage(&self, stage: usize, ranks: &[usize]) -> Result<Self> {
        let (name, timeout) = (format!("stage {}", stage + 1), self.timeout);
        let options = GroupOptions::default().timeout(timeout);
        let group = self.group.subgroup(ranks, (1 + stage as u64, &name), &options)?.calm(timeout);
        Ok(Self { group, timeout, nccl: Default::default(), parameters: OnceLock::new() })
    }

    /// Whether there are other ranks.
    pub fn has_peers(&self) -> bool {
        self.group.size() > 1
    }

    /// Sets up NCCL for the sums of `root`, unless it has none to make on GPUs or this has been done.
    pub fn connect_gpus(&self, root: &Arc<RootScope>) -> Result<()> {
        self.parameters.get_or_init(|| Arc::clone(root));
        let (gpus, timeout) = (if root.sums_on_gpus() { root.gpus() } else { &[] }, self.timeout);
        if gpus.len() > 1 && self.nccl.0.get().is_none() {
            let _ = self.nccl.0.set(GpuLinks::new(gpus, timeout)?);
        }
        if let ([home, ..], true, None) = (gpus, self.has_peers(), self.nccl.1.get()) {
            let all: Vec<usize> = (0..self.group.size()).collect();
            let options = GroupOptions::default().timeout(timeout).gpu(*home);
            let _ =
                self.nccl.1.set(self.group.subgroup(&all, (0, "the trainer's GPUs"), &options)?);
        }
        Ok(())
    }

    /// Gives every rank these bytes, and returns what each has given.
    pub fn share(
        &self,
        what: &str,
        bytes: impl Into<Bytes>,
        cancel: &Cancel,
    ) -> Result<Vec<Bytes>> {
        let bytes = bytes.into();
        self.group.until(cancel).exchange(what, |_| bytes.clone())
    }

    /// Fails unless all ranks have the same bits in the layers' parameters.
    pub fn check_replicas(&self, root: &RootScope, when: &str, cancel: &Cancel) -> Result<()> {
        if !self.has_peers() {
            return Ok(());
        }
        let all = self.share("the comparison of replicas", vec![root.fingerprint()?], cancel)?;
        let Some(rank) = all.iter().position(|other| **other != *all[0]) else { return Ok(()) };
        let advice = "all ranks must start from the same weights, change them alike, and run on one kind of processor";
        Err(Error::new(
            ErrorKind::Collective,
            format!("{when}, the weights of rank {rank} differ from those of rank 0; {advice}"),
        ))
    }

    /// Makes each rank's statistics and row count those of all. They climb a tree, so that no rank
    /// has to hold everybody's.
    pub(crate) fn merge(
        &self,
        stats: &mut Stats,
        rows: &mut u64,
        program: &Program,
        cancel: &Cancel,
    ) -> Result<()> {
        let (group, channel) =
            (&self.group, self.group.until(cancel).channel("the merging of metrics, level"));
        let encode =
            |stats: &mut Stats, rows: u64| Bytes::from([vec![rows], stats.to_words()].concat());
        let decode =
            |bytes: Bytes| (Stats::from_words(program, &bytes.view()[1..]), bytes.view::<u64>()[0]);
        let levels = (0..u64::from(usize::BITS))
            .take_while(|level| 1 << level < group.size() && group.rank() & (1 << level) == 0);
        let children: Vec<(usize, u64)> = levels
            .map(|level| (group.rank() + (1 << level), level))
            .filter(|(child, _)| *child < group.size())
            .collect();
        for (child, level) in &children {
            let (mut theirs, their_rows) = decode(channel.take_from(*child, [*level, 0])?);
            stats.merge(&mut theirs);
            *rows += their_rows;
        }
        if group.rank() > 0 {
            let (parent, level) =
                (group.rank() & (group.rank() - 1), group.rank().trailing_zeros().into());
            channel.post(parent, [level, 0], encode(stats, *rows))?;
            (*stats, *rows) = decode(channel.take_from(parent, [level, 1])?);
        }
        children
            .iter()
            .try_for_each(|(child, level)| channel.post(*child, [*level, 1], encode(stats, *rows)))
    }

    pub(crate) fn gpu_routes<'a>(&'a self, cancel: &'a Cancel) -> impl GpuRoutes {
        Routes(self, cancel)
    }
}

struct Routes<'a>(&'a Team, &'a Cancel);

impl GpuRoutes for Routes<'_> {
    fn gather(&self, moves: &[(usize, u64, u64)], floats: usize) -> Result<()> {
        let unconnected = || Error::new(ErrorKind::Device, "the GPUs are not connected by NCCL");
        self.0.nccl.0.get().ok_or_else(unconnected)?.gather(moves, floats, self.1)
    }

    fn sum_over_ranks(&self, address: u64, floats: usize) -> Result<()> {
        self.0.nccl.1.get().map_or(Ok(()), |group| group.until(self.1).sum_on_gpu(address, floats))
    }
}

/// A group, as a dataset reaches it.
pub struct RowExchange(pub Group);

impl Exchange for RowExchange {
    fn exchange(&self, what: &str, parts: Vec<Vec<u8>>, cancel: &Cancel) -> Result<Vec<Vec<u8>>> {
        let parts: Vec<Bytes> = parts.into_iter().map(Bytes::from).collect();
        let received = self.0.until(cancel).exchange(what, |peer| parts[peer].clone())?;
        Ok(received.iter().map(|part| part.to_vec()).collect())
    }
}
