//! How messages are sent over MPI.
//!
//! Each starts with a small envelope, which says who sent it and how long its header and body are,
//! and holds them if they fit. Otherwise they follow under another tag, in chunks below MPI's limit
//! of 2 GiB. MPI keeps each sender's order, so chunks arrive in the order of their envelopes.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::slice_from_raw_parts_mut;

use oxteam_base::Result;

use super::api::{Api, Request};
use crate::bytes::{BufferPool, Bytes};
use crate::error::collective_error;
use crate::transport::mailbox::{Key, Mailbox, Message, PING, PONG};

const ENVELOPE_TAG: c_int = 0x0b10;
const CHUNK_TAG: c_int = 0x0b11;
/// Below MPI's eager limit, up to which it sends without waiting for the receiver.
const ENVELOPE_WORDS: usize = 496;
/// An envelope starts with the sender, the key, and the lengths of the header and the body.
const PREFIX_WORDS: usize = 7;
const CHUNK_BYTES: usize = 1 << 30;

/// A posted receive, with the memory that MPI writes. That is reached through its pointer alone,
/// and is never freed before MPI has finished with it: if this is dropped early, it leaks.
struct Receive {
    words: *mut u64,
    capacity: usize,
    length: usize,
    requests: Vec<Request>,
}

// SAFETY: it owns its allocation, as the `Vec` that it was made from did.
unsafe impl Send for Receive {}

impl Receive {
    /// Starts to receive `length` bytes of chunks from a rank, or with `None`, anybody's envelope.
    fn start(
        api: &mut dyn Api,
        pool: &BufferPool,
        length: usize,
        from: Option<usize>,
    ) -> Result<Self> {
        let count = length.div_ceil(8);
        let no_memory =
            || collective_error(format!("out of memory for a message of {length} bytes"));
        let mut words = pool.take(count).ok_or_else(no_memory)?;
        // An envelope may be shorter than its buffer, so all of that is zeroed. Chunks fill theirs,
        // except for part of the last word.
        let (tag, filled) = if from.is_some() { (CHUNK_TAG, count - 1) } else { (ENVELOPE_TAG, 0) };
        words.spare_capacity_mut()[filled..count].fill(MaybeUninit::new(0));
        let (words, _, capacity) = words.into_raw_parts();
        let mut receive = Self { words, capacity, length, requests: Vec::new() };
        for start in (0..length).step_by(CHUNK_BYTES) {
            let address = words.cast::<u8>().wrapping_add(start);
            let chunk = slice_from_raw_parts_mut(address, CHUNK_BYTES.min(length - start));
            // SAFETY: the chunk lies in the allocation, which stays untouched until `into_bytes`.
            receive.requests.push(unsafe { api.start_receive(chunk, from, tag) }?);
        }
        Ok(receive)
    }

    fn into_bytes(self, pool: &BufferPool) -> Bytes {
        assert!(self.requests.is_empty());
        // SAFETY: the parts are a `Vec`'s, MPI has finished, and it or `start` wrote each word.
        let words =
            unsafe { Vec::from_raw_parts(self.words, self.length.div_ceil(8), self.capacity) };
        pool.lend(words, self.length)
    }
}

/// Whether all requests have ended, like `MPI_Testall`. Those that have ended are removed.
fn have_ended(api: &mut dyn Api, requests: &mut Vec<Request>) -> Result<bool> {
    while let Some(last) = requests.last_mut()
        && api.test(last)?
    {
        requests.pop();
    }
    Ok(requests.is_empty())
}

/// A message's header or its body.
enum Part {
    Inline(Bytes),
    Chunked(Receive),
}

struct Incoming {
    from: usize,
    key: Key,
    parts: [Part; 2],
}

/// The messages in flight. It is never dropped, so that MPI can go on reading those being sent.
pub(super) struct Protocol {
    pub api: Box<dyn Api>,
    rank: usize,
    pool: BufferPool,
    /// A receive for the next envelope is always posted.
    envelope: Receive,
    /// In the order in which their envelopes arrived.
    incoming: Vec<Incoming>,
    outgoing: Vec<(Vec<Request>, Bytes)>,
}

impl Protocol {
    pub fn new(mut api: Box<dyn Api>, rank: usize) -> Result<Self> {
        let pool = BufferPool::default();
        let envelope = Receive::start(api.as_mut(), &pool, 8 * ENVELOPE_WORDS, None)?;
        Ok(Self { api, rank, pool, envelope, incoming: Vec::new(), outgoing: Vec::new() })
    }

    pub fn post(&mut self, to: usize, key: Key, Message { header, body }: Message) -> Result<()> {
        let lengths = [header.len() as u64, body.len() as u64];
        let mut envelope = [&[self.rank as u64][..], &key, &lengths].concat();
        let mut following = Vec::new();
        for part in [header, body] {
            let (start, end) = (envelope.len(), envelope.len() + part.len().div_ceil(8));
            if end > ENVELOPE_WORDS {
                following.push(part);
                continue;
            }
            envelope.resize(end, 0);
            bytemuck::cast_slice_mut(&mut envelope[start..])[..part.len()].copy_from_slice(&part);
        }
        self.send(envelope.into(), to, ENVELOPE_TAG)?;
        following.into_iter().try_for_each(|part| self.send(part, to, CHUNK_TAG))
    }

    fn send(&mut self, bytes: Bytes, to: usize, tag: c_int) -> Result<()> {
        let (requests, bytes) = self.outgoing.push_mut((Vec::new(), bytes));
        for chunk in bytes.chunks(CHUNK_BYTES) {
            // SAFETY: the bytes never move or change, and `outgoing` keeps them until the send ends.
            requests.push(unsafe { self.api.start_send(chunk, to, tag) }?);
        }
        Ok(())
    }

    /// Lets MPI make progress, and delivers the messages that are complete.
    pub fn poll(&mut self, mailbox: &Mailbox) -> Result<()> {
        let (api, pool) = (self.api.as_mut(), &self.pool);
        while have_ended(api, &mut self.envelope.requests)? {
            let next = Receive::start(api, pool, 8 * ENVELOPE_WORDS, None)?;
            let envelope = std::mem::replace(&mut self.envelope, next).into_bytes(pool);
            self.incoming.push(Incoming::open(api, pool, &envelope)?);
        }
        let (mut index, mut pinged_by) = (0, Vec::new());
        while index < self.incoming.len() {
            let (earlier, rest) = self.incoming.split_at_mut(index);
            let message = &mut rest[0];
            // A message must not overtake an earlier one with the same sender and key.
            if !message.is_complete(api)?
                || earlier.iter().any(|it| (it.from, it.key) == (message.from, message.key))
            {
                index += 1;
                continue;
            }
            let Incoming { from, key, parts } = self.incoming.remove(index);
            let [header, body] = parts.map(|part| match part {
                Part::Inline(bytes) => bytes,
                Part::Chunked(receive) => receive.into_bytes(pool),
            });
            if key == PING {
                pinged_by.push(from);
            } else {
                mailbox.deliver(from, key, Message { header, body });
            }
        }
        let mut outcome = Ok(());
        self.outgoing.retain_mut(|(requests, _)| {
            // A send that has failed keeps its bytes, since MPI may still be reading them.
            !have_ended(api, requests).map_err(|error| outcome = Err(error)).unwrap_or(false)
        });
        outcome?;
        pinged_by.into_iter().try_for_each(|from| self.post(from, PONG, Message::default()))
    }

    /// The bytes that are on their way in or out.
    pub fn in_flight(&self) -> usize {
        let incoming = self.incoming.iter().flat_map(|message| &message.parts);
        let incoming =
            incoming.map(|part| if let Part::Chunked(it) = part { it.length } else { 0 });
        incoming.chain(self.outgoing.iter().map(|(_, bytes)| bytes.len())).sum()
    }

    /// Cancels the receive for the next envelope, as `MPI_Finalize` demands.
    pub fn close(&mut self) -> Result<()> {
        self.envelope.requests.iter_mut().try_for_each(|request| self.api.cancel(request))?;
        while !have_ended(self.api.as_mut(), &mut self.envelope.requests)? {}
        Ok(())
    }
}

impl Incoming {
    fn open(api: &mut dyn Api, pool: &BufferPool, envelope: &Bytes) -> Result<Self> {
        let words: &[u64] = envelope.view();
        let (from, mut start) = (words[0] as usize, PREFIX_WORDS);
        let mut part = |length: usize| {
            if start + length.div_ceil(8) > ENVELOPE_WORDS {
                return Receive::start(api, pool, length, Some(from)).map(Part::Chunked);
            }
            let bytes = envelope.slice(8 * start..8 * start + length);
            start += length.div_ceil(8);
            Ok(Part::Inline(bytes))
        };
        Ok(Self {
            from,
            key: [words[1], words[2], words[3], words[4]],
            parts: [part(words[5] as usize)?, part(words[6] as usize)?],
        })
    }

    fn is_complete(&mut self, api: &mut dyn Api) -> Result<bool> {
        self.parts.iter_mut().try_fold(true, |complete, part| match part {
            Part::Inline(_) => Ok(complete),
            Part::Chunked(receive) => Ok(have_ended(api, &mut receive.requests)? && complete),
        })
    }
}
