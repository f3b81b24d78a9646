//! One collective call, and the handshake that it starts with.

use std::sync::atomic::Ordering;

use oxteam_base::Result;

use super::{GpuCall, GpuWork, Group, HANDSHAKE, TURN_OF_CALL};
use crate::bytes::Bytes;
use crate::error::collective_error;

/// A group's first two calls exchange the members' host names, and NCCL's id.
pub(super) const SETUP_CALLS: u64 = 2;

pub(super) struct Call {
    pub group: Group,
    /// Its position among the group's calls.
    pub number: u64,
    /// The call and its arguments in words, which must be the same on all ranks.
    pub signature: String,
    /// What is wrong with this rank's own arguments.
    pub problem: Option<String>,
}

/// What one rank has sent in a handshake.
pub(super) struct Handshake {
    pub numbers: Vec<usize>,
    pub body: Bytes,
}

impl Group {
    /// Numbers the group's next call.
    pub(super) fn call(&self, signature: String, problem: Option<String>) -> Result<Call> {
        self.check_alive().and_then(|()| self.shared.endpoint.check())?;
        let number = self.shared.next_call.fetch_add(1, Ordering::Relaxed);
        Ok(Call { group: self.clone(), number, signature, problem })
    }

    /// Waits for all members, and fails unless they give the same signature and no problem.
    pub(crate) fn agree(&self, signature: String, problem: Option<String>) -> Result<()> {
        self.call(signature, problem)?.exchange(|_| Bytes::default()).map(drop)
    }
}

impl Call {
    pub fn describe(&self) -> String {
        let number = (self.number + 1).saturating_sub(SETUP_CALLS);
        format!("{} (call {number} of {})", self.signature, self.group.shared.name)
    }

    /// After the handshake, does [`GpuCall::run`].
    pub fn on_gpu<T>(&self, bytes: usize, work: impl GpuWork<T>) -> Result<T> {
        let (group, key) = (&self.group, (TURN_OF_CALL, self.number));
        let members = &Vec::from_iter(0..group.size());
        GpuCall { group, members, key, describe: &|| self.describe() }.run(bytes, work)
    }

    /// A call that is only a handshake: it sends each member a body, and returns those that came.
    pub fn exchange(&self, body: impl Fn(usize) -> Bytes) -> Result<Vec<Bytes>> {
        Ok(self.handshake(&[], body)?.into_iter().map(|handshake| handshake.body).collect())
    }

    /// Sends each member the signature, `numbers` and its `body`, and returns what each has sent.
    /// It fails on all ranks if their signatures differ, or any of them has a problem.
    pub fn handshake(
        &self,
        numbers: &[usize],
        body: impl Fn(usize) -> Bytes,
    ) -> Result<Vec<Handshake>> {
        let (group, key) = (&self.group, self.group.key(HANDSHAKE, self.number, 0));
        let problem = self.problem.as_deref().unwrap_or_default();
        let own = Header { signature: &self.signature, problem, numbers }.encode();
        for peer in group.send_order() {
            let body = if self.problem.is_none() { body(peer) } else { Bytes::default() };
            group.post(peer, key, own.clone(), body)?;
        }
        let messages = group.take(None, key, &|| self.describe())?;
        let headers: Vec<_> = messages.iter().map(|each| Header::decode(&each.header)).collect();
        let ranked = || group.ranks().iter().zip(&headers);
        if let Some((rank, header)) = ranked().find(|(_, header)| !header.problem.is_empty()) {
            let Header { signature, problem, .. } = header;
            return Err(collective_error(format!("rank {rank} cannot do {signature}: {problem}")));
        }
        let (first, expected) = (group.ranks()[0], headers[0].signature);
        if let Some((rank, header)) = ranked().find(|(_, header)| header.signature != expected) {
            return Err(collective_error(format!(
                "the ranks of {} disagree: rank {first} calls {expected}, but rank {rank} calls {}",
                group.shared.name, header.signature
            )));
        }
        let handshakes = headers.iter().zip(&messages).map(|(header, message)| Handshake {
            numbers: header.numbers.to_vec(),
            body: message.body.clone(),
        });
        Ok(handshakes.collect())
    }
}

/// A handshake's header. It is sent as the lengths of its first two fields, and then the fields.
struct Header<'a> {
    numbers: &'a [usize],
    signature: &'a str,
    problem: &'a str,
}

impl<'a> Header<'a> {
    fn encode(&self) -> Bytes {
        let lengths = [size_of_val(self.numbers), self.signature.len()];
        let words = [&lengths, self.numbers].map(bytemuck::cast_slice);
        Bytes::concat(words.into_iter().chain([self.signature, self.problem].map(str::as_bytes)))
    }

    fn decode(bytes: &'a Bytes) -> Self {
        let (lengths, rest) = bytes.split_at(size_of::<[usize; 2]>());
        let lengths: &[usize] = bytemuck::cast_slice(lengths);
        let (numbers, texts) = rest.split_at(lengths[0]);
        let (signature, problem) = str::from_utf8(texts).unwrap_or_default().split_at(lengths[1]);
        Self { numbers: bytemuck::cast_slice(numbers), signature, problem }
    }
}
