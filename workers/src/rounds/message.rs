//! A message between two ranks: a header, and a section for each lane.

use oxteam_base::Result;
use oxteam_collective::{Bytes, Channel};
use oxteam_engine::Routes;
use parking_lot::Mutex;

/// What a message says of the round that it belongs to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Header {
    /// Their meaning depends on the kind of worker.
    pub flags: u64,
    pub round: u64,
    pub rows: usize,
    /// The batches that have rows.
    pub batches: usize,
    /// The batches that are to make one update of the dense weights, where the sender decides that.
    pub group_size: usize,
}

/// The header's five numbers take two words each.
const HEADER_WORDS: usize = 10;

/// The header is followed by the number of sections, the end of each, and the sections.
#[derive(Clone)]
pub(crate) struct Message(pub Bytes);

impl Message {
    pub fn new(header: Header, sections: &[Vec<u32>]) -> Self {
        let Header { flags, round, rows, batches, group_size } = header;
        let mut end = HEADER_WORDS + 2 + 2 * sections.len();
        let mut words = Vec::with_capacity(end + sections.iter().map(Vec::len).sum::<usize>());
        let sizes = [rows, batches, group_size, sections.len()].into_iter();
        let ends = sections.iter().map(|section| {
            end += section.len();
            end
        });
        let numbers = [flags, round].into_iter().chain(sizes.chain(ends).map(|size| size as u64));
        words.extend(numbers.flat_map(|number| [number as u32, (number >> 32) as u32]));
        sections.iter().for_each(|section| words.extend_from_slice(section));
        Self(words.into())
    }

    fn number(&self, index: usize) -> u64 {
        let [low, high] = self.0.view::<u32>().as_chunks().0[index];
        u64::from(high) << 32 | u64::from(low)
    }

    pub fn header(&self) -> Header {
        let [rows, batches, group_size] = [2, 3, 4].map(|index| self.number(index) as usize);
        Header { flags: self.number(0), round: self.number(1), rows, batches, group_size }
    }

    pub fn section(&self, index: usize) -> &[u32] {
        let number = |offset: usize| self.number(HEADER_WORDS / 2 + offset) as usize;
        let start = if index == 0 { HEADER_WORDS + 2 + 2 * number(0) } else { number(index) };
        &self.0.view()[start..number(index + 1)]
    }

    /// Waits for every rank's message.
    pub fn take_all(channel: &Channel, round: u64) -> Result<Vec<Self>> {
        Ok(channel.take([round, 0])?.into_iter().map(Self).collect())
    }
}

/// The messages that a rank's workers are writing, lane by lane.
pub(crate) struct Outbox {
    routes: Routes,
    /// For each rank, the number of lanes that are written, and all lanes.
    drafts: Vec<Mutex<(usize, Vec<Vec<u32>>)>>,
}

impl Outbox {
    pub fn new(routes: Routes) -> Self {
        Self { routes, drafts: (0..routes.ranks).map(|_| Mutex::default()).collect() }
    }

    /// Returns the rank and its message, if this was the last lane that it lacked.
    pub fn put(&self, route: usize, header: Header, words: Vec<u32>) -> Option<(usize, Message)> {
        let (rank, lanes) = (route / self.routes.lanes, self.routes.lanes);
        let mut draft = self.drafts[rank].lock();
        draft.1.resize_with(lanes, Vec::new);
        (draft.0, draft.1[route % lanes]) = (draft.0 + 1, words);
        let (_, sections) = (draft.0 == lanes).then(|| std::mem::take(&mut *draft))?;
        Some((rank, Message::new(header, &sections)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_leaves_once_its_lanes_have_come_in_any_order() {
        let outbox = Outbox::new(Routes { ranks: 3, lanes: 4 });
        let header = Header { flags: 1, round: 1 << 40, rows: 3, batches: 4, group_size: 5 };
        let lanes = [vec![1, 2], vec![], vec![3], vec![4, 5, 6]];
        for route in [7, 0, 4, 5] {
            assert!(outbox.put(route, header, lanes[route % 4].clone()).is_none());
        }
        let (rank, message) = outbox.put(6, header, lanes[2].clone()).unwrap();
        let Header { flags, round, rows, batches, group_size } = message.header();
        assert_eq!((rank, flags, round, [rows, batches, group_size]), (1, 1, 1 << 40, [3, 4, 5]));
        assert_eq!([0, 1, 2, 3].map(|lane| message.section(lane).to_vec()), lanes);
    }
}
