//! The ranks that train one model together. A process on its own is the only rank.

mod peer_links;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxteam_base::{Cancel, Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Cluster, Group, GroupOptions, LocalCommunicators};
use oxteam_dataset::Exchange;
use oxteam_engine::{Program, RootScope, Stats};

pub use self::peer_links::PeerLinks;

/// One rank's connections to the ranks of its job or stage, and between its own GPUs.
pub struct Communicator {
    /// The group for messages in host memory.
    pub group: Group,
    pub(crate) timeout: Duration,
    /// NCCL between this rank's GPUs, if it has several.
    pub(crate) own_gpus: OnceLock<LocalCommunicators>,
    /// NCCL between the ranks' first GPUs, if there are several ranks.
    pub(crate) first_gpus: OnceLock<Group>,
    /// A NCCL call that hangs uses their memory until it is aborted, so they must be dropped last.
    parameters: OnceLock<Arc<RootScope>>,
}

impl Communicator {
    /// Waits for all ranks of the cluster.
    pub fn new(cluster: &Cluster, timeout: Duration) -> Result<Self> {
        let options = GroupOptions::default().timeout(timeout);
        Ok(Self::over(cluster.private_group("the trainer", &options)?, timeout))
    }

    /// The communicator of a stage. Only that stage's ranks call this.
    pub fn of_stage(&self, stage: usize, ranks: &[usize]) -> Result<Self> {
        let (name, timeout) = (format!("stage {}", stage + 1), self.timeout);
        let options = GroupOptions::default().timeout(timeout);
        let group = self.group.subgroup(ranks, (1 + stage as u64, &name), &options)?;
        Ok(Self::over(group.without_spinning(timeout), timeout))
    }

    fn over(group: Group, timeout: Duration) -> Self {
        let (own_gpus, first_gpus, parameters) = Default::default();
        Self { group, timeout, own_gpus, first_gpus, parameters }
    }

    /// Whether there are other ranks.
    pub fn has_peers(&self) -> bool {
        self.group.size() > 1
    }

    /// Sets up NCCL, if `root` sums its gradients on GPUs and this has not been done yet.
    pub fn connect_gpus(&self, root: &Arc<RootScope>) -> Result<()> {
        self.parameters.get_or_init(|| Arc::clone(root));
        let gpus = if root.sums_on_gpus() { root.gpus() } else { &[] };
        if gpus.len() > 1 && self.own_gpus.get().is_none() {
            let _ = self.own_gpus.set(LocalCommunicators::new(gpus, self.timeout)?);
        }
        if !gpus.is_empty() && self.has_peers() && self.first_gpus.get().is_none() {
            let all: Vec<usize> = (0..self.group.size()).collect();
            let options = GroupOptions::default().timeout(self.timeout).gpu(gpus[0]);
            let group = self.group.subgroup(&all, (0, "the trainer's GPUs"), &options)?;
            let _ = self.first_gpus.set(group);
        }
        Ok(())
    }

    /// An all-gather: gives every rank these bytes, and returns what each has given.
    pub fn share(
        &self,
        what: &str,
        bytes: impl Into<Bytes>,
        cancel: &Cancel,
    ) -> Result<Vec<Bytes>> {
        let bytes = bytes.into();
        self.group.until(cancel).exchange(what, |_| bytes.clone())
    }

    /// Fails unless all ranks have the same bits in their dense weights.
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

    /// An all-reduce of the statistics and the count of rows. It goes up and down a binomial tree,
    /// so that no rank has to hold every rank's statistics.
    pub(crate) fn merge_stats(
        &self,
        stats: &mut Stats,
        rows: &mut u64,
        program: &Program,
        cancel: &Cancel,
    ) -> Result<()> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let channel = self.group.until(cancel).channel("the merging of metrics, level");
        let encode =
            |stats: &mut Stats, rows: u64| Bytes::from([vec![rows], stats.to_words()].concat());
        let decode =
            |bytes: Bytes| (Stats::from_words(program, &bytes.view()[1..]), bytes.view::<u64>()[0]);
        let children = (0..u64::from(rank.trailing_zeros()))
            .map(|level| (rank + (1 << level), level))
            .take_while(|(child, _)| *child < size);
        for (child, level) in children.clone() {
            let (mut theirs, their_rows) = decode(channel.take_from(child, [level, 0])?);
            stats.merge(&mut theirs);
            *rows += their_rows;
        }
        if rank > 0 {
            let (parent, level) = (rank & (rank - 1), rank.trailing_zeros().into());
            channel.post(parent, [level, 0], encode(stats, *rows))?;
            (*stats, *rows) = decode(channel.take_from(parent, [level, 1])?);
        }
        for (child, level) in children {
            channel.post(child, [level, 1], encode(stats, *rows))?;
        }
        Ok(())
    }
}

/// The group over which the ranks' datasets exchange rows.
pub struct RowExchange(pub Group);

impl Exchange for RowExchange {
    fn exchange(&self, what: &str, parts: Vec<Vec<u8>>, cancel: &Cancel) -> Result<Vec<Vec<u8>>> {
        let parts: Vec<Bytes> = parts.into_iter().map(Bytes::from).collect();
        let received = self.0.until(cancel).exchange(what, |peer| parts[peer].clone())?;
        Ok(received.iter().map(|part| part.to_vec()).collect())
    }
}
