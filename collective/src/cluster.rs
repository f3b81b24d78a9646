//! A rank's handle on its job, and the groups that it has made.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxteam_base::{Error, Result, setters};
use parking_lot::Mutex;

use crate::mailbox::{Endpoint, Mailbox, Transport};
use crate::mpi::Mpi;
use crate::{Group, Launch};

/// How the groups of a [`Cluster`] work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupOptions {
    /// How long a call waits for the other ranks (ten minutes). Past it, every rank's calls fail.
    pub timeout: Duration,
    /// With a GPU's number, arrays travel through that GPU's memory and NCCL. Either all ranks
    /// give one or none does, and no two may share a GPU.
    pub gpu: Option<usize>,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(600), gpu: None }
    }
}

impl GroupOptions {
    setters! { value timeout: Duration, some gpu: usize }
}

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
    /// By ring id, those that this rank is in.
    groups: BTreeMap<usize, Group>,
    options: GroupOptions,
    next_ring: usize,
    /// All groups so far. It keeps their messages apart, even where ring ids repeat.
    made: u64,
}

impl Cluster {
    /// The ranks of a job within this process, one for each of your threads.
    pub fn threads(size: usize) -> Vec<Self> {
        let mailboxes: Arc<[Arc<Mailbox>]> = (0..size).map(|_| Arc::default()).collect();
        let endpoint = |rank: usize| {
            let (mailbox, transport) =
                (Arc::clone(&mailboxes[rank]), Transport::Threads(Arc::clone(&mailboxes)));
            Self::new(Endpoint { rank, size, mailbox, transport })
        };
        (0..size).map(endpoint).collect()
    }

    /// This process's rank under `mpirun` or `srun`. Without a launcher it is the only one, and
    /// MPI is not loaded.
    ///
    /// The first call starts MPI, which ends when the process exits. If that exit has a non-zero
    /// status, or follows a stall or another rank's failure, it aborts the whole job.
    pub fn launched() -> Result<Self> {
        Self::launched_within(GroupOptions::default().timeout)
    }

    /// As [`launched`](Self::launched), which gives the other ranks ten minutes to start.
    pub fn launched_within(timeout: Duration) -> Result<Self> {
        static LAUNCHED: OnceLock<Result<Cluster>> = OnceLock::new();
        let Some(launch) = Launch::detect() else { return Ok(Self::threads(1).remove(0)) };
        let start = || {
            let mpi = Mpi::start(launch, timeout)?;
            let mailbox = Arc::clone(&mpi.mailbox);
            Ok(Self::new(Endpoint {
                rank: mpi.rank,
                size: mpi.size,
                mailbox,
                transport: Transport::Mpi(mpi),
            }))
        };
        LAUNCHED.get_or_init(start).clone()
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
            return Err(Error::config(
                "the cluster is initialised already; call destroy_all first",
            ));
        }
        let world = self.connect(&mut registry, "ring 0", &options)?;
        (registry.options, registry.next_ring) = (options, 1);
        Ok(registry.groups.entry(0).or_insert(world).clone())
    }

    /// Whether the group of all ranks exists.
    pub fn is_initialized(&self) -> bool {
        self.0.registry.lock().groups.contains_key(&0)
    }

    /// Makes a group under the next ring id. Every rank of the cluster calls it alike, and those
    /// that are not in it get `None`. A member's rank is its place among `ranks` in ascending order.
    pub fn new_group(&self, ranks: &[usize]) -> Result<Option<Group>> {
        let (world, mut members) = (self.group(0)?, ranks.to_vec());
        members.sort_unstable();
        let distinct = members.windows(2).all(|pair| pair[0] < pair[1]);
        let usable = distinct && members.last().is_some_and(|last| *last < self.size());
        let problem = (!usable).then(|| {
            format!("a group takes one rank or more, each once and below {}", self.size())
        });
        world.agree(&format!("new_group of {members:?}"), problem)?;
        let mut registry = self.0.registry.lock();
        let ring = registry.next_ring;
        (registry.next_ring, registry.made) = (ring + 1, registry.made + 1);
        if !members.contains(&self.rank()) {
            return Ok(None);
        }
        let group = Group::connect(
            &self.0.endpoint,
            registry.made,
            (ring, format!("ring {ring}")),
            members,
            &registry.options,
        )?;
        Ok(Some(registry.groups.entry(ring).or_insert(group).clone()))
    }

    /// The group of that ring id, if this rank is in it.
    pub fn group(&self, ring_id: usize) -> Result<Group> {
        let registry = self.0.registry.lock();
        registry.groups.get(&ring_id).cloned().ok_or_else(|| match registry.groups.is_empty() {
            true => Error::config("the cluster is not initialised; call init first"),
            false => {
                Error::config(format!("rank {} is in no group with ring id {ring_id}", self.rank()))
            }
        })
    }

    /// Ends a group on this rank, and with ring 0 all of them. Tasks that have started still finish.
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
        self.connect(&mut self.0.registry.lock(), name, options)
    }

    /// Ends every rank's calls with this cause.
    #[doc(hidden)]
    pub fn fail(&self, cause: &Error) {
        self.0.endpoint.fail(cause);
    }

    fn connect(
        &self,
        registry: &mut Registry,
        name: &str,
        options: &GroupOptions,
    ) -> Result<Group> {
        registry.made += 1;
        Group::connect(
            &self.0.endpoint,
            registry.made,
            (0, name.to_owned()),
            (0..self.size()).collect(),
            options,
        )
    }
}
