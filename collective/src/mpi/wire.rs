//! Messages as MPI carries them.
//!
//! Each starts with a small block, which says who sent it and how long its head and body are, and
//! holds them if they fit. Otherwise they follow under another tag, in pieces below MPI's limit of
//! 2 GiB. MPI keeps each sender's order, so pieces find their message.

use std::ffi::c_int;
use std::ptr::slice_from_raw_parts_mut;

use oxteam_base::Result;

use super::api::{Api, Request};
use crate::bytes::Pool;
use crate::mailbox::{Key, Mailbox, Message};
use crate::{Bytes, failure};

const BLOCK_TAG: c_int = 0x0b10;
const PIECE_TAG: c_int = 0x0b11;
/// Below the size up to which MPIs send without asking the receiver first.
const BLOCK_WORDS: usize = 496;
/// The sender, the key, and the lengths of the head and the body.
const PREFIX_WORDS: usize = 7;
const PIECE: usize = 1 << 30;

/// Memory that MPI writes. It is reached through its pointer alone, and is never freed before MPI
/// has finished with it: a buffer that is dropped early is left to leak.
struct Landing {
    words: *mut u64,
    capacity: usize,
    length: usize,
    requests: Vec<Request>,
}

// SAFETY: it owns its allocation, as the `Vec` that it was made from did.
unsafe impl Send for Landing {}

impl Landing {
    fn start(
        api: &mut dyn Api,
        pool: &Pool,
        length: usize,
        from: Option<usize>,
        tag: c_int,
    ) -> Result<Self> {
        let count = length.div_ceil(8);
        let mut words = pool
            .take(count)
            .ok_or_else(|| failure(format!("out of memory for a message of {length} bytes")))?;
        // A block may be short of its room. Pieces fill theirs, but for the last word.
        let spare =
            &mut words.spare_capacity_mut()[if from.is_some() { count - 1 } else { 0 }..count];
        spare.iter_mut().for_each(|word| _ = word.write(0));
        let (words, _, capacity) = words.into_raw_parts();
        let mut landing = Self { words, capacity, length, requests: Vec::new() };
        for start in (0..length).step_by(PIECE) {
            let piece = slice_from_raw_parts_mut(
                words.cast::<u8>().wrapping_add(start),
                PIECE.min(length - start),
            );
            // SAFETY: the piece lies in the allocation, which stays untouched until `into_bytes`.
            landing.requests.push(unsafe { api.start_receive(piece, from, tag) }?);
        }
        Ok(landing)
    }

    fn into_bytes(self, pool: &Pool) -> Bytes {
        assert!(self.requests.is_empty());
        // SAFETY: the parts are a `Vec`'s, every receive has ended, and MPI or `start` wrote each word.
        let words =
            unsafe { Vec::from_raw_parts(self.words, self.length.div_ceil(8), self.capacity) };
        pool.lend(words, self.length)
    }
}

/// Whether all have ended. Those that have are removed.
fn have_ended(api: &mut dyn Api, requests: &mut Vec<Request>) -> Result<bool> {
    while let Some(last) = requests.last_mut()
        && api.test(last)?
    {
        requests.pop();
    }
    Ok(requests.is_empty())
}

enum Part {
    Here(Bytes),
    Coming(Landing),
}

struct Incoming {
    from: usize,
    key: Key,
    parts: [Part; 2],
}

/// It is never dropped, so that MPI can go on reading whatever is being sent.
pub(super) struct Wire {
    pub api: Box<dyn Api>,
    rank: usize,
    pool: Pool,
    block: Landing,
    /// In the order of their blocks.
    incoming: Vec<Incoming>,
    outgoing: Vec<(Vec<Request>, Bytes)>,
}

impl Wire {
    pub fn new(mut api: Box<dyn Api>, rank: usize) -> Result<Self> {
        let pool = Pool::default();
        let block = Landing::start(api.as_mut(), &pool, 8 * BLOCK_WORDS, None, BLOCK_TAG)?;
        Ok(Self { api, rank, pool, block, incoming: Vec::new(), outgoing: Vec::new() })
    }

    pub fn post(&mut self, to: usize, key: Key, Message { head, body }: Message) -> Result<()> {
        let mut block = vec![
            self.rank as u64,
            key[0],
            key[1],
            key[2],
            key[3],
            head.len() as u64,
            body.len() as u64,
        ];
        let mut following = Vec::new();
        for part in [head, body] {
            let (start, end) = (block.len(), block.len() + part.len().div_ceil(8));
            if end > BLOCK_WORDS {
                following.push(part);
                continue;
            }
            block.resize(end, 0);
            bytemuck::cast_slice_mut(&mut block[start..])[..part.len()].copy_from_slice(&part);
        }
        self.send(block.into(), to, BLOCK_TAG)?;
        following.into_iter().try_for_each(|part| self.send(part, to, PIECE_TAG))
    }

    fn send(&mut self, bytes: Bytes, to: usize, tag: c_int) -> Result<()> {
        let (requests, bytes) = self.outgoing.push_mut((Vec::new(), bytes));
        for piece in bytes.chunks(PIECE) {
            // SAFETY: `outgoing` keeps the bytes, which never move or change, until the request has ended.
            requests.push(unsafe { self.api.start_send(piece, to, tag) }?);
        }
        Ok(())
    }

    /// Lets MPI work, and delivers the messages that are whole.
    pub fn poll(&mut self, mailbox: &Mailbox) -> Result<()> {
        let (api, pool) = (self.api.as_mut(), &self.pool);
        while have_ended(api, &mut self.block.requests)? {
            let next = Landing::start(api, pool, 8 * BLOCK_WORDS, None, BLOCK_TAG)?;
            self.incoming.push(Incoming::open(
                api,
                pool,
                &std::mem::replace(&mut self.block, next).into_bytes(pool),
            )?);
        }
        let mut index = 0;
        while index < self.incoming.len() {
            let (earlier, rest) = self.incoming.split_at_mut(index);
            let message = &mut rest[0];
            if !message.is_whole(api)?
                || earlier
                    .iter()
                    .any(|other| (other.from, other.key) == (message.from, message.key))
            {
                index += 1;
                continue;
            }
            let Incoming { from, key, parts } = self.incoming.remove(index);
            let [head, body] = parts.map(|part| match part {
                Part::Here(bytes) => bytes,
                Part::Coming(landing) => landing.into_bytes(pool),
            });
            mailbox.deliver(from, key, Message { head, body });
        }
        let mut outcome = Ok(());
        self.outgoing.retain_mut(|(requests, _)| {
            !have_ended(api, requests).map_err(|error| outcome = Err(error)).unwrap_or(false)
        });
        outcome
    }

    /// The bytes that are on their way in or out.
    pub fn in_flight(&self) -> usize {
        let coming = self.incoming.iter().flat_map(|message| &message.parts);
        let coming =
            coming.map(|part| if let Part::Coming(landing) = part { landing.length } else { 0 });
        coming.chain(self.outgoing.iter().map(|(_, bytes)| bytes.len())).sum()
    }

    /// Ends the standing receive, as MPI_Finalize demands.
    pub fn close(&mut self) -> Result<()> {
        self.block.requests.iter_mut().try_for_each(|request| self.api.cancel(request))?;
        while !have_ended(self.api.as_mut(), &mut self.block.requests)? {}
        Ok(())
    }
}

impl Incoming {
    fn open(api: &mut dyn Api, pool: &Pool, block: &Bytes) -> Result<Self> {
        let words: &[u64] = block.view();
        let (from, mut start) = (words[0] as usize, PREFIX_WORDS);
        let mut part = |length: usize| {
            if start + length.div_ceil(8) > BLOCK_WORDS {
                return Landing::start(api, pool, length, Some(from), PIECE_TAG).map(Part::Coming);
            }
            let bytes = block.slice(8 * start..8 * start + length);
            start += length.div_ceil(8);
            Ok(Part::Here(bytes))
        };
        Ok(Self {
            from,
            key: [words[1], words[2], words[3], words[4]],
            parts: [part(words[5] as usize)?, part(words[6] as usize)?],
        })
    }

    fn is_whole(&mut self, api: &mut dyn Api) -> Result<bool> {
        self.parts.iter_mut().try_fold(true, |whole, part| match part {
            Part::Here(_) => Ok(whole),
            Part::Coming(landing) => Ok(have_ended(api, &mut landing.requests)? && whole),
        })
    }
}
