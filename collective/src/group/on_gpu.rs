//! How the members of a call on NCCL agree that it may start.

use std::sync::Arc;

use oxteam_base::Result;
use oxteam_cuda::{Context, Memory};
use parking_lot::Mutex;

use super::Group;
use crate::bytes::Bytes;
use crate::error::{collective_error, device_error};
use crate::nccl::{self, Communicator, Turn, UniqueId, Watchdog};

/// What a group has on its GPU.
pub(super) struct GroupGpu {
    pub communicator: Mutex<Communicator>,
    /// Memory for arrays from the host, which no call is using.
    staging: Mutex<Vec<Memory>>,
    context: Arc<Context>,
}

/// Work on a group's communicator. It gets the address of its staging memory, and its watchdog.
pub(super) trait GpuWork<T>:
    FnOnce(&mut Communicator, (u64, &Watchdog)) -> Result<T>
{
}

impl<T, F: FnOnce(&mut Communicator, (u64, &Watchdog)) -> Result<T>> GpuWork<T> for F {}

/// A call on NCCL, for which all of its members have arrived.
pub(super) struct GpuCall<'a> {
    pub group: &'a Group,
    /// The members that take part, ascending.
    pub members: &'a [usize],
    /// The kind and the number under which its messages go.
    pub key: (u64, u64),
    pub describe: &'a dyn Fn() -> String,
}

impl GpuCall<'_> {
    /// Does `work` with that much staging memory, once it is this call's turn on every member's GPU.
    pub fn run<T>(&self, bytes: usize, work: impl GpuWork<T>) -> Result<T> {
        let gpu = self.group.shared.nccl.as_ref();
        let gpu = gpu.ok_or_else(|| collective_error("the group has no GPU"))?;
        // This comes first. Later it would wait for a member in this process that has begun the call.
        let kept = gpu.staging.lock().pop();
        let kept = kept.filter(|memory| memory.bytes() >= bytes);
        let staging = kept.map_or_else(|| Memory::new(&gpu.context, bytes.max(1 << 20)), Ok);
        let staging = staging.inspect_err(|error| self.group.shared.endpoint.fail(error))?;
        let outcome = self.in_turn(gpu.context.ordinal, |watchdog| {
            work(&mut gpu.communicator.lock(), (staging.address(), watchdog))
        });
        gpu.staging.lock().push(staging);
        outcome
    }

    /// Makes the communicator of a group. `exchange` is an all-gather that fails on every member
    /// if any has a problem.
    pub fn connect(
        &self,
        gpu: usize,
        exchange: impl FnOnce(Bytes, Option<String>) -> Result<Vec<Bytes>>,
    ) -> Result<GroupGpu> {
        let (rank, size, shared) = (self.group.rank(), self.group.size(), &self.group.shared);
        let prepared = Communicator::unconnected(gpu, shared.timeout).and_then(|communicator| {
            Ok((communicator, if rank == 0 { UniqueId::new()?.into() } else { Bytes::default() }))
        });
        let id = prepared.as_ref().map_or(&[][..], |(_, id)| id);
        let problem = prepared.as_ref().err().map(ToString::to_string);
        let all = exchange(Bytes::concat([&gpu.to_le_bytes()[..], id].into_iter()), problem)?;
        let (gpus, ids): (Vec<_>, Vec<_>) =
            all.iter().map(|bytes| bytes.split_at(size_of::<usize>())).unzip();
        // NCCL would say so too, but these threads would never both get their turn.
        if shared.endpoint.is_threads() && (1..size).any(|at| gpus[..at].contains(&gpus[at])) {
            return Err(device_error(format!("NCCL cannot connect; {}", nccl::SHARED_GPU)));
        }
        let ((mut communicator, _), id) = (prepared?, UniqueId::from_bytes(ids[0])?);
        self.in_turn(gpu, |watchdog| {
            Communicator::connect([(rank, &mut communicator)], id, size, watchdog)
        })?;
        let context = Arc::clone(communicator.context());
        Ok(GroupGpu { communicator: Mutex::new(communicator), staging: Mutex::default(), context })
    }

    fn in_turn<T>(&self, gpu: usize, work: impl FnOnce(&Watchdog) -> Result<T>) -> Result<T> {
        let Group { shared, cancel, .. } = self.group;
        let (timeout, cancel, endpoint) = (shared.timeout, cancel.as_ref(), &*shared.endpoint);
        let watchdog =
            Watchdog { timeout, cancel, endpoint: Some(endpoint), waiting_in: self.describe };
        let outcome = self.take_turn(gpu, &watchdog).and_then(|_turn| work(&watchdog));
        // The other members are in the same call, and would wait for this one.
        outcome.inspect_err(|error| endpoint.fail(error))
    }

    /// Mostly every GPU is free. If one is not, the members take theirs one after the other.
    fn take_turn(&self, gpu: usize, watchdog: &Watchdog) -> Result<Turn> {
        let (group, members) = (self.group, self.members);
        let key = |round: u64| group.key(self.key.0, self.key.1, round);
        let post = |peer: &usize, round: u64, is_ready: bool| {
            group.post(*peer, key(round), vec![u8::from(is_ready)].into(), Bytes::default())
        };
        let take = |peer: &usize, round: u64| {
            Result::<bool>::Ok(
                group.take(Some(*peer), key(round), self.describe)?[0].header[0] == 1,
            )
        };
        let all_are_ready = |round: u64, is_ready: bool| {
            let mut others = members.iter().filter(|member| **member != group.rank());
            others.clone().try_for_each(|peer| post(peer, round, is_ready))?;
            others.try_fold(is_ready, |all, peer| Result::<bool>::Ok(take(peer, round)? && all))
        };

        let turn = Turn::try_take(gpu);
        if let (true, Some(turn)) = (all_are_ready(0, turn.is_some())?, turn) {
            return Ok(turn);
        }
        let place = members.partition_point(|member| *member < group.rank());
        members[..place].last().map(|before| take(before, 1)).transpose()?;
        let turn = Turn::take(gpu, watchdog)?;
        members.get(place + 1).map(|after| post(after, 1, true)).transpose()?;
        all_are_ready(2, true).map(|_| turn)
    }
}
