//! A rank's handle on its job, and the groups that it has made.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxteam_base::{Error, Result};
use parking_lot::Mutex;

use crate::group::{Group, GroupOptions};
use crate::launcher::Launch;
use crate::transport::Endpoint;

/// One rank of a job: a thread or a process. Clones are the same rank.
///
/// All ranks must call [`init`](Self::init) and [`new_group`](Self::new_group) in the same order.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

oxteam_base::opaque_debug!(Cluster);

struct Shared {
    endpoint: Arc<Endpoint>,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// The groups that this rank is in, by ring id.
    groups: BTreeMap<usize, Group>,
    options: GroupOptions,
    next_ring: usize,
    /// The id of the latest group. Unlike ring ids, these are never used again.
    last_id: u64,
}

impl Cluster {
    /// The ranks of a job within this process, one for each of your threads.
    pub fn threads(size: usize) -> Vec<Self> {
        Endpoint::threads(size).map(Self::new).collect()
    }

    /// This process's rank under `mpirun` or `srun`. Without a launcher it is the only one, and
    /// MPI is not loaded.
    ///
    /// The first call starts MPI, which ends when the process exits. If that exit has a non-zero
    /// status, or follows a stall or another rank's failure, it aborts the whole job.
    pub fn launched() -> Result<Self> {
        Self::launched_within(GroupOptions::default().timeout)
    }

    /// Like [`launched`](Self::launched), but waits `timeout` for the other ranks, not ten minutes.
    pub fn launched_within(timeout: Duration) -> Result<Self> {
        static LAUNCHED: OnceLock<Result<Cluster>> = OnceLock::new();
        let Some(launch) = Launch::detect() else { return Ok(Self::threads(1).remove(0)) };
        LAUNCHED.get_or_init(|| Endpoint::mpi(launch, timeout).map(Self::new)).clone()
    }

    fn new(endpoint: Endpoint) -> Self {
        Self(Arc::new(Shared { endpoint: Arc::new(endpoint), registry: Mutex::default() }))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.endpoint.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.endpoint.size
    }

    /// Makes the group of all ranks, whose ring id is 0. It waits for them.
    pub fn init(&self, options: GroupOptions) -> Result<Group> {
        let mut registry = self.0.registry.lock();
        if !registry.groups.is_empty() {
            let problem = "the cluster is initialised already; call destroy_all first";
            return Err(Error::config(problem));
        }
        let world = self.connect_all(&mut registry, "ring 0", &options)?;
        (registry.options, registry.next_ring) = (options, 1);
        Ok(registry.groups.entry(0).or_insert(world).clone())
    }

    /// Whether the group of all ranks exists.
    pub fn is_initialized(&self) -> bool {
        self.0.registry.lock().groups.contains_key(&0)
    }

    /// Makes a group under the next ring id. Every rank of the cluster calls it with the same
    /// `ranks`, and those not among them get `None`. Members are numbered in ascending order.
    pub fn new_group(&self, ranks: &[usize]) -> Result<Option<Group>> {
        let (world, mut members) = (self.group(0)?, ranks.to_vec());
        members.sort_unstable();
        let distinct = members.windows(2).all(|pair| pair[0] < pair[1]);
        let usable = distinct && members.last().is_some_and(|last| *last < self.size());
        let problem = (!usable).then(|| {
            format!("a group takes one rank or more, each once and below {}", self.size())
        });
        world.agree(format!("new_group of {members:?}"), problem)?;
        let mut registry = self.0.registry.lock();
        let ring = registry.next_ring;
        (registry.next_ring, registry.last_id) = (ring + 1, registry.last_id + 1);
        if !members.contains(&self.rank()) {
            return Ok(None);
        }
        let (id, name) = (registry.last_id, format!("ring {ring}"));
        let group = Group::connect(&self.0.endpoint, id, ring, &name, members, &registry.options)?;
        Ok(Some(registry.groups.entry(ring).or_insert(group).clone()))
    }

    /// The group of that ring id, if this rank is in it.
    pub fn group(&self, ring_id: usize) -> Result<Group> {
        let registry = self.0.registry.lock();
        if registry.groups.is_empty() {
            return Err(Error::config("the cluster is not initialised; call init first"));
        }
        registry.groups.get(&ring_id).cloned().ok_or_else(|| {
            Error::config(format!("rank {} is in no group with ring id {ring_id}", self.rank()))
        })
    }

    /// Ends a group on this rank, or all groups if it is ring 0. Running tasks still finish.
    pub fn destroy_group(&self, group: &Group) -> Result<()> {
        group.check_alive()?;
        let mut registry = self.0.registry.lock();
        let ends = |ring: &usize, _: &mut Group| group.ring_id() == 0 || *ring == group.ring_id();
        registry.groups.extract_if(.., ends).for_each(|(_, group)| group.destroy());
        Ok(())
    }

    /// Ends all groups on this rank. [`init`](Self::init) may follow.
    pub fn destroy_all(&self) {
        std::mem::take(&mut self.0.registry.lock().groups).values().for_each(Group::destroy);
    }

    /// A group of all ranks that has no ring id, and needs no `init`.
    #[doc(hidden)]
    pub fn private_group(&self, name: &str, options: &GroupOptions) -> Result<Group> {
        self.connect_all(&mut self.0.registry.lock(), name, options)
    }

    /// Ends every rank's calls with this cause.
    #[doc(hidden)]
    pub fn fail(&self, cause: &Error) {
        self.0.endpoint.fail(cause);
    }

    fn connect_all(
        &self,
        registry: &mut Registry,
        name: &str,
        options: &GroupOptions,
    ) -> Result<Group> {
        registry.last_id += 1;
        let members = (0..self.size()).collect();
        Group::connect(&self.0.endpoint, registry.last_id, 0, name, members, options)
    }
}
