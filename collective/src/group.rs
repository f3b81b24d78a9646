//! A group of ranks, and the opening exchange of each of its collectives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use oxteam_base::{Cancel, Error, Result, mix64};

use crate::mailbox::{Endpoint, Key, Message, Patience};
use crate::nccl::{self, GroupNccl, UniqueId};
use crate::{Bytes, GroupOptions, failure};

/// Kinds of traffic. Those of channels follow them.
pub(crate) const OPENING: u64 = 0;
pub(crate) const RESULT: u64 = 1;
pub(crate) const SENT: u64 = 2;
pub(crate) const RECEIVED: u64 = 3;
pub(crate) const FIRST_CHANNEL: u64 = 4;

/// Some ranks of a [`Cluster`](crate::Cluster), numbered from 0 within it. Clones are the same group.
///
/// Members must make the same collective calls in the same order, and a pair's sends and receives
/// are matched in their order. If they disagree, each gets an error that names both sides, and the
/// group goes on working. Sums over host memory take the ranks in order, and so repeat bit for bit.
#[derive(Clone)]
pub struct Group {
    pub(crate) shared: Arc<Shared>,
    pub(crate) cancel: Option<Cancel>,
    /// How this handle waits, if not as the group does: for how long, and asleep from the start.
    calm: Option<Duration>,
}

oxteam_base::opaque_debug!(Group);

pub(crate) struct Shared {
    pub endpoint: Arc<Endpoint>,
    id: u64,
    ring_id: usize,
    pub name: String,
    /// Their ranks in the cluster.
    pub members: Vec<usize>,
    rank: usize,
    /// Of those on this machine: this one's place, and their number.
    neighbours: (usize, usize),
    pub timeout: Duration,
    pub nccl: Option<GroupNccl>,
    pub calls: AtomicU64,
    /// By peer, the sends and the receives so far.
    pub transfers: Vec<[AtomicU64; 2]>,
    pub channels: AtomicU64,
    destroyed: AtomicBool,
}

/// One collective call, in its place among the group's.
pub(crate) struct Call {
    pub group: Group,
    pub number: u64,
    /// What all ranks must agree on.
    pub signature: String,
    /// What is wrong with this rank's own arguments.
    pub problem: Option<String>,
}

/// What a rank opened a call with.
pub(crate) struct Opening {
    pub numbers: Vec<usize>,
    pub body: Bytes,
}

impl Group {
    pub(crate) fn connect(
        endpoint: &Arc<Endpoint>,
        id: u64,
        (ring_id, name): (usize, String),
        members: Vec<usize>,
        options: &GroupOptions,
    ) -> Result<Self> {
        let rank = members.partition_point(|member| *member < endpoint.rank);
        let shared = |neighbours, nccl| Shared {
            endpoint: Arc::clone(endpoint),
            id,
            ring_id,
            name: name.clone(),
            members: members.clone(),
            rank,
            neighbours,
            timeout: options.timeout,
            nccl,
            calls: AtomicU64::new(2),
            transfers: members.iter().map(|_| Default::default()).collect(),
            channels: AtomicU64::new(FIRST_CHANNEL),
            destroyed: AtomicBool::new(false),
        };
        // Its calls 0 and 1 find the neighbours, and pass on NCCL's id.
        let handle = |shared| Self { shared: Arc::new(shared), cancel: None, calm: None };
        let host_only = handle(shared((0, 1), None));
        let open = |number: u64, problem: Option<&Error>, body: Vec<u8>| {
            let signature = format!(
                "the making of {name} over {}",
                if options.gpu.is_some() { "NCCL" } else { "host memory" }
            );
            let call = Call {
                group: host_only.clone(),
                number,
                signature,
                problem: problem.map(Error::to_string),
            };
            let body = Bytes::from(body);
            call.open(&[], |_| body.clone())
        };
        let hosts = open(0, None, rustix::system::uname().nodename().to_bytes().to_vec())?;
        let is_here = |opening: &&Opening| *opening.body == *hosts[rank].body;
        let neighbours =
            (hosts[..rank].iter().filter(is_here).count(), hosts.iter().filter(is_here).count());
        let Some(gpu) = options.gpu else {
            return Ok(handle(shared(neighbours, None)));
        };

        let ready = nccl::check_gpu(gpu).and_then(|()| (rank == 0).then(UniqueId::new).transpose());
        let ids =
            open(1, ready.as_ref().err(), ready.iter().flatten().flat_map(|id| id.0).collect())?;
        let nccl = GroupNccl::new(gpu, UniqueId::from_bytes(&ids[0].body)?, &host_only)?;
        Ok(handle(shared(neighbours, Some(nccl))))
    }

    /// 0 for the group of all ranks, and then 1, 2, ... in the order of their making.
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

    /// Of the members on this machine: this one's place, and their number.
    #[doc(hidden)]
    pub fn neighbours(&self) -> (usize, usize) {
        self.shared.neighbours
    }

    /// The same group, whose waits also end with `cancel`.
    #[doc(hidden)]
    #[must_use]
    pub fn until(&self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self.clone() }
    }

    /// The same group, for threads that outnumber the cores: a wait sleeps at once, and lasts up to `timeout`.
    #[doc(hidden)]
    #[must_use]
    pub fn calm(&self, timeout: Duration) -> Self {
        Self { calm: Some(timeout), ..self.clone() }
    }

    /// A group of these members, ascending, who alone call it. Each `tag` can be used once.
    #[doc(hidden)]
    pub fn subgroup(
        &self,
        members: &[usize],
        (tag, name): (u64, &str),
        options: &GroupOptions,
    ) -> Result<Self> {
        let Shared { endpoint, id, members: all, .. } = &*self.shared;
        // The ids of a cluster's own groups count up from 1.
        let id = mix64(mix64(*id) ^ tag) >> 2 | 1 << 62;
        let members = members.iter().map(|member| all[*member]).collect();
        Self::connect(endpoint, id, (0, name.to_owned()), members, options)
    }

    pub(crate) fn destroy(&self) {
        self.shared.destroyed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        match self.shared.destroyed.load(Ordering::Relaxed) {
            true => Err(Error::config(format!("{} has been destroyed", self.shared.name))),
            false => Ok(()),
        }
    }

    /// Takes the next place among the group's calls.
    pub(crate) fn call(&self, signature: String, problem: Option<String>) -> Result<Call> {
        self.check_alive().and_then(|()| self.shared.endpoint.check())?;
        Ok(Call {
            group: self.clone(),
            number: self.shared.calls.fetch_add(1, Ordering::Relaxed),
            signature,
            problem,
        })
    }

    /// Waits for all members, and fails unless they give the same signature and no problem.
    pub(crate) fn agree(&self, signature: &str, problem: Option<String>) -> Result<()> {
        let call = self.call(signature.to_owned(), problem)?;
        let _turn = call.turn();
        call.open(&[], |_| Bytes::default()).map(drop)
    }

    pub(crate) fn key(&self, kind: u64, number: u64, lane: u64) -> Key {
        [self.shared.id, kind, number, lane]
    }

    pub(crate) fn post(&self, peer: usize, key: Key, head: Bytes, body: Bytes) -> Result<()> {
        self.shared.endpoint.post(self.shared.members[peer], key, Message { head, body })
    }

    /// From one peer, or else from each member.
    pub(crate) fn take(
        &self,
        peer: Option<usize>,
        key: Key,
        waiting_in: &dyn Fn() -> String,
    ) -> Result<Vec<Message>> {
        let Shared { endpoint, members, timeout, .. } = &*self.shared;
        let senders = peer.map_or(&members[..], |peer| &members[peer..=peer]);
        endpoint.take(
            senders,
            key,
            &Patience {
                timeout: self.calm.unwrap_or(*timeout),
                eager: self.calm.is_none(),
                cancel: self.cancel.as_ref(),
                waiting_in,
            },
        )
    }
}

impl Call {
    pub fn describe(&self) -> String {
        format!(
            "{} (call {} of {})",
            self.signature,
            self.number.saturating_sub(1),
            self.group.shared.name
        )
    }

    /// On NCCL, whose calls must start in one order on every rank, waits for the earlier ones.
    pub fn turn(&self) -> Option<nccl::Turn<'_>> {
        self.group.shared.nccl.as_ref().map(|nccl| nccl.all.turn(self.number - 2))
    }

    /// Sends each member the signature, `numbers` and its `body`, and returns what each has sent.
    pub fn open(&self, numbers: &[usize], body: impl Fn(usize) -> Bytes) -> Result<Vec<Opening>> {
        let (group, key) = (&self.group, self.group.key(OPENING, self.number, 0));
        let head = Head {
            signature: &self.signature,
            problem: self.problem.as_deref().unwrap_or_default(),
            numbers: numbers.to_vec(),
        }
        .encode();
        // Each starts with another peer, so that no rank gets everybody's first message at once.
        for peer in (1..=group.size()).map(|step| (group.rank() + step) % group.size()) {
            group.post(
                peer,
                key,
                head.clone(),
                if self.problem.is_none() { body(peer) } else { Bytes::default() },
            )?;
        }
        let messages = group.take(None, key, &|| self.describe())?;
        let heads: Vec<Head<'_>> =
            messages.iter().map(|message| Head::decode(&message.head)).collect();
        let ranked = || group.ranks().iter().zip(&heads);
        if let Some((rank, head)) = ranked().find(|(_, head)| !head.problem.is_empty()) {
            return Err(failure(format!(
                "rank {rank} cannot do {}: {}",
                head.signature, head.problem
            )));
        }
        if let Some((rank, head)) = ranked().find(|(_, head)| head.signature != heads[0].signature)
        {
            let (first, name) = (group.ranks()[0], &group.shared.name);
            return Err(failure(format!(
                "the ranks of {name} disagree: rank {first} calls {}, but rank {rank} calls {}",
                heads[0].signature, head.signature
            )));
        }
        let opening = |(head, message): (Head<'_>, &Message)| Opening {
            numbers: head.numbers,
            body: message.body.clone(),
        };
        Ok(heads.into_iter().zip(&messages).map(opening).collect())
    }
}

/// What a message says of its sender's call.
pub(crate) struct Head<'a> {
    pub signature: &'a str,
    pub problem: &'a str,
    pub numbers: Vec<usize>,
}

impl<'a> Head<'a> {
    pub fn encode(&self) -> Bytes {
        let counts = [self.numbers.len(), self.signature.len()];
        let words: Vec<u64> =
            counts.iter().chain(&self.numbers).map(|number| *number as u64).collect();
        Bytes::concat(
            [bytemuck::cast_slice(&words), self.signature.as_bytes(), self.problem.as_bytes()]
                .into_iter(),
        )
    }

    pub fn decode(bytes: &'a [u8]) -> Self {
        let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]) as usize;
        let (signature, problem) = bytes[8 * (2 + word(0))..].split_at(word(1));
        let text = |bytes| str::from_utf8(bytes).unwrap_or_default();
        Self {
            signature: text(signature),
            problem: text(problem),
            numbers: (2..2 + word(0)).map(word).collect(),
        }
    }
}
