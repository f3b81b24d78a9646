//! A group of ranks, and the calls that its members make.

mod api;
mod call;
mod channel;
mod collectives;
mod on_gpu;
mod point_to_point;
mod task;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use oxteam_base::{Cancel, Error, Result, mix64, setters};

use self::call::{Call, SETUP_CALLS};
pub use self::channel::{Channel, Sum, Traffic};
use self::on_gpu::{GpuCall, GpuWork, GroupGpu};
pub use self::task::Task;
use crate::bytes::Bytes;
use crate::transport::{Endpoint, Key, Message, WaitOptions};

// The kinds of traffic in a message's key. Each channel has two kinds of its own, after these.
const HANDSHAKE: u64 = 0;
const REDUCED_SLICE: u64 = 1;
const SEND: u64 = 2;
const ACKNOWLEDGEMENT: u64 = 3;
const TURN_OF_CALL: u64 = 4;
/// This one is for transfers to a higher rank, and the next for those to a lower one.
const TURN_OF_TRANSFER: u64 = 5;
const FIRST_CHANNEL: u64 = 8;

/// How the groups of a [`Cluster`](crate::Cluster) work.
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

/// Some ranks of a [`Cluster`](crate::Cluster), numbered from 0. Clones are the same group.
///
/// Members must make the same collective calls in the same order, and a pair's sends and receives
/// are matched in their order. If they disagree, each gets an error that names both sides, and the
/// group goes on working. Sums over host memory take the ranks in order, and so repeat bit for bit.
#[derive(Clone)]
pub struct Group {
    shared: Arc<Shared>,
    cancel: Option<Cancel>,
    /// If it is set, this handle's waits never spin, and have this timeout in place of the group's.
    sleep_timeout: Option<Duration>,
}

oxteam_base::opaque_debug!(Group);

struct Shared {
    endpoint: Arc<Endpoint>,
    /// Keeps this group's messages apart from those of every other.
    id: u64,
    ring_id: usize,
    name: String,
    /// The members' ranks in the cluster.
    members: Vec<usize>,
    rank: usize,
    local_rank_and_size: (usize, usize),
    timeout: Duration,
    nccl: Option<GroupGpu>,
    next_call: AtomicU64,
    /// For each peer, the numbers of receives and of sends so far.
    transfers: Vec<[AtomicU64; 2]>,
    next_channel: AtomicU64,
    destroyed: AtomicBool,
}

impl Group {
    /// Waits for all of `members`, which must be in ascending order.
    pub(crate) fn connect(
        endpoint: &Arc<Endpoint>,
        id: u64,
        ring_id: usize,
        name: &str,
        members: Vec<usize>,
        options: &GroupOptions,
    ) -> Result<Self> {
        let (rank, size) = (members.partition_point(|rank| *rank < endpoint.rank), members.len());
        let shared = Shared {
            endpoint: Arc::clone(endpoint),
            id,
            ring_id,
            name: name.to_owned(),
            members,
            rank,
            local_rank_and_size: (0, 1),
            timeout: options.timeout,
            nccl: None,
            next_call: AtomicU64::new(SETUP_CALLS),
            transfers: (0..size).map(|_| Default::default()).collect(),
            next_channel: AtomicU64::new(FIRST_CHANNEL),
            destroyed: AtomicBool::new(false),
        };
        let mut group = Self { shared: Arc::new(shared), cancel: None, sleep_timeout: None };
        let all_gather = |number: u64, body: Bytes, problem: Option<String>| {
            let medium = if options.gpu.is_some() { "NCCL" } else { "host memory" };
            let signature = format!("the making of {name} over {medium}");
            Call { group: group.clone(), number, signature, problem }.exchange(|_| body.clone())
        };

        let host = rustix::system::uname().nodename().to_bytes().to_vec();
        let hosts = all_gather(0, host.into(), None)?;
        if size == endpoint.size && !endpoint.is_threads() {
            let name = |host: &Bytes| String::from_utf8_lossy(host).into_owned();
            endpoint.hosts.get_or_init(|| hosts.iter().map(name).collect());
        }
        let count_local = |of: &[Bytes]| of.iter().filter(|host| host[..] == *hosts[rank]).count();
        let mut nccl = None;
        if let Some(gpu) = options.gpu {
            let (members, describe) =
                (&Vec::from_iter(0..size), &|| format!("the making of {name}"));
            let call = GpuCall { group: &group, members, key: (TURN_OF_CALL, 1), describe };
            nccl = Some(call.connect(gpu, |body, problem| all_gather(1, body, problem))?);
        }
        let shared = Arc::get_mut(&mut group.shared).expect("the calls have dropped their clones");
        shared.local_rank_and_size = (count_local(&hosts[..rank]), count_local(&hosts));
        shared.nccl = nccl;
        Ok(group)
    }

    /// 0 for the group of all ranks, and then 1, 2, ... in the order in which groups were made.
    pub fn ring_id(&self) -> usize {
        self.shared.ring_id
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.shared.members.len()
    }

    /// The members' ranks in the cluster, ascending.
    pub fn ranks(&self) -> &[usize] {
        &self.shared.members
    }

    /// This rank's number among the members on its machine, and how many of those there are.
    #[doc(hidden)]
    pub fn local_rank_and_size(&self) -> (usize, usize) {
        self.shared.local_rank_and_size
    }

    /// The same group, whose waits also end when `cancel` fails.
    #[doc(hidden)]
    #[must_use]
    pub fn until(&self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self.clone() }
    }

    /// The same group, whose waits sleep from the start and last up to `timeout`. It is for threads
    /// that outnumber the cores, where spinning would take a core from one that has work.
    #[doc(hidden)]
    #[must_use]
    pub fn without_spinning(&self, timeout: Duration) -> Self {
        Self { sleep_timeout: Some(timeout), ..self.clone() }
    }

    /// A group of some members, in ascending order. Only they call it, and each `tag` is used once.
    #[doc(hidden)]
    pub fn subgroup(
        &self,
        members: &[usize],
        (tag, name): (u64, &str),
        options: &GroupOptions,
    ) -> Result<Self> {
        // Bit 62 keeps it apart from the ids of a cluster's own groups, which count up from 1.
        let id = mix64(mix64(self.shared.id) ^ tag) >> 2 | 1 << 62;
        let members = members.iter().map(|member| self.ranks()[*member]).collect();
        Self::connect(&self.shared.endpoint, id, 0, name, members, options)
    }

    pub(crate) fn destroy(&self) {
        self.shared.destroyed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.shared.destroyed.load(Ordering::Relaxed) {
            return Err(Error::config(format!("{} has been destroyed", self.shared.name)));
        }
        Ok(())
    }

    /// All members, from the next one round to this one. If all ranks send in this order, none of
    /// them gets everybody's first message at once.
    fn send_order(&self) -> impl Iterator<Item = usize> {
        (1..=self.size()).map(|step| (self.rank() + step) % self.size())
    }

    fn key(&self, kind: u64, number: u64, index: u64) -> Key {
        [self.shared.id, kind, number, index]
    }

    fn post(&self, peer: usize, key: Key, header: Bytes, body: Bytes) -> Result<()> {
        self.shared.endpoint.post(self.ranks()[peer], key, Message { header, body })
    }

    /// Waits for a message from `peer`, or without one, from each member.
    fn take(
        &self,
        peer: Option<usize>,
        key: Key,
        waiting_in: &dyn Fn() -> String,
    ) -> Result<Vec<Message>> {
        let senders = peer.map_or(self.ranks(), |peer| &self.ranks()[peer..=peer]);
        self.shared.endpoint.take(senders, key, &self.wait_options(waiting_in))
    }

    fn wait_options<'a>(&'a self, waiting_in: &'a dyn Fn() -> String) -> WaitOptions<'a> {
        let timeout = self.sleep_timeout.unwrap_or(self.shared.timeout);
        WaitOptions {
            timeout,
            spins: self.sleep_timeout.is_none(),
            cancel: self.cancel.as_ref(),
            waiting_in,
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // After a failure, the other ranks may never close their ends.
        if let (Some(gpu), Err(_)) = (&mut self.nccl, self.endpoint.check()) {
            gpu.communicator.get_mut().abort();
        }
    }
}
