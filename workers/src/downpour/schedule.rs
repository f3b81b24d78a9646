//! Which rank may train how many batches next. Rank 0 keeps this schedule for the job.
//!
//! Batches are numbered over all ranks, in the order in which they are granted. A grant is finished
//! once every owner has applied its gradients.

use std::collections::{BTreeMap, VecDeque};

use oxteam_base::Result;
use oxteam_collective::Channel;

use crate::step::{Ramp, Segment};

/// As under Hogwild, few batches are in flight at first.
const RAMP: Ramp = Ramp::ASYNCHRONOUS;
/// The default staleness, in batches for each worker. Ranks of equal speed need six.
const STALENESS: u64 = 16;
/// A rank that reads ahead holds up to this many grants at once.
const GRANTS_AHEAD: u64 = 4;

/// What a rank asks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wish {
    /// Batches for after those that it has, if the schedule has room to spare.
    Ahead,
    /// Batches, for which it waits. It gets none only at the end of the segment.
    Wait,
    /// Nothing more in this segment, and no answer.
    Leave,
}

pub(super) struct Ask {
    pub wish: Wish,
    pub batches: u64,
    pub wants_pause: bool,
    /// The first batch of each grant that the rank has finished since it last asked.
    pub finished: Vec<u64>,
}

impl Ask {
    pub fn to_words(&self) -> Vec<u64> {
        [&[self.wish as u64, self.batches, self.wants_pause.into()], &self.finished[..]].concat()
    }

    fn from_words(words: &[u64]) -> Self {
        let wish = [Wish::Ahead, Wish::Wait, Wish::Leave][words[0] as usize];
        Self { wish, batches: words[1], wants_pause: words[2] == 1, finished: words[3..].to_vec() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Grant {
    pub first: u64,
    pub batches: u64,
    /// The batches that are to make one update of the dense weights.
    pub group_size: u64,
}

impl Grant {
    pub fn from_words(words: &[u64]) -> Self {
        Self { first: words[0], batches: words[1], group_size: words[2] }
    }
}

pub(super) struct Schedule {
    /// The workers of all ranks.
    workers: u64,
    /// A batch is granted only once those more than this far before it are finished.
    window: u64,
    /// A finished batch's dense gradient may wait for its group, so groups have the rest of the staleness.
    largest_group: u64,
    /// The batches that the model has been trained on.
    trained: u64,
    first: u64,
    next: u64,
    end: u64,
    /// The batches of each unfinished grant, by its first.
    unfinished: BTreeMap<u64, u64>,
    in_flight: u64,
    /// The ranks that wait, and how many batches each wants.
    waiting: VecDeque<(usize, u64)>,
}

impl Schedule {
    pub fn new(
        batches: std::ops::Range<u64>,
        workers: u64,
        staleness: Option<u64>,
        trained: u64,
    ) -> Self {
        let (first, staleness) = (batches.start, staleness.unwrap_or(STALENESS * workers));
        let largest_group = (staleness / 2).clamp(1, 2 * workers - 1);
        let window = staleness - (largest_group - 1);
        let (unfinished, in_flight, waiting) = Default::default();
        Self {
            workers,
            window,
            largest_group,
            trained,
            first,
            next: first,
            end: batches.end,
            unfinished,
            in_flight,
            waiting,
        }
    }

    /// Answers the ranks until all have left.
    pub fn run(
        mut self,
        ranks: usize,
        [asks, grants]: &[Channel; 2],
        segment: &Segment<'_>,
    ) -> Result<()> {
        let (mut present, tag) = (VecDeque::from_iter(0..ranks), [self.first, 0]);
        while !present.is_empty() {
            let (rank, words) = asks.take_any(&mut present, tag)?;
            let mut ask = Ask::from_words(words.view());
            ask.wants_pause |= (segment.wants_pause)();
            present.retain(|other| *other != rank || ask.wish != Wish::Leave);
            for (rank, Grant { first, batches, group_size }) in self.answer(rank, &ask) {
                grants.post(rank, tag, vec![first, batches, group_size].into())?;
            }
        }
        Ok(())
    }

    /// The grants that an ask leads to, for that rank or for others that have waited.
    fn answer(&mut self, rank: usize, ask: &Ask) -> Vec<(usize, Grant)> {
        for batches in ask.finished.iter().filter_map(|first| self.unfinished.remove(first)) {
            (self.in_flight, self.trained) =
                (self.in_flight - batches, self.trained.saturating_add(batches));
        }
        if ask.wants_pause {
            self.end = self.end.min(self.next.max(self.first + 1));
        }
        self.waiting.extend((ask.wish == Wish::Wait).then_some((rank, ask.batches)));
        let mut grants = Vec::new();
        while let Some(&(rank, wanted)) = self.waiting.front()
            && (self.room() > 0 || self.next == self.end)
        {
            grants.push((rank, self.grant(wanted)));
            self.waiting.pop_front();
        }
        if ask.wish == Wish::Ahead {
            let fits = self.reads_ahead() && self.room() >= ask.batches.min(self.end - self.next);
            grants.push((rank, self.grant(if fits { ask.batches } else { 0 })));
        }
        grants
    }

    /// Reading ahead doubles the batches that have pulled their weights and not yet changed them.
    fn reads_ahead(&self) -> bool {
        RAMP.width(self.trained) >= 2 * self.workers && self.window >= GRANTS_AHEAD * self.workers
    }

    /// The batches that can be granted now.
    fn room(&self) -> u64 {
        let oldest = self.unfinished.keys().next().map_or(self.next, |first| *first);
        let room = oldest.saturating_add(self.window).saturating_add(1).min(self.end) - self.next;
        if self.reads_ahead() {
            room
        } else {
            room.min(RAMP.width(self.trained).saturating_sub(self.in_flight))
        }
    }

    fn grant(&mut self, wanted: u64) -> Grant {
        let (first, batches) = (self.next, wanted.min(self.room()));
        let at_once = self.workers << u8::from(self.reads_ahead());
        // As under Hogwild, the batches that one misses amount to one update of the dense weights.
        let missed = (RAMP.width(self.trained).min(at_once) - 1).min(self.largest_group);
        self.unfinished.extend((batches > 0).then_some((first, batches)));
        (self.next, self.in_flight) = (first + batches, self.in_flight + batches);
        Grant { first, batches, group_size: missed.max(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each grant as [rank, first batch, batches].
    fn ask(schedule: &mut Schedule, rank: usize, wish: Wish, finished: &[u64]) -> Vec<[u64; 3]> {
        let ask = Ask { wish, batches: 2, wants_pause: false, finished: finished.to_vec() };
        let grants = schedule.answer(rank, &Ask::from_words(&ask.to_words()));
        grants.into_iter().map(|(rank, grant)| [rank as u64, grant.first, grant.batches]).collect()
    }

    #[test]
    fn a_fast_rank_passes_a_slow_one_by_no_more_than_the_staleness() {
        // Two batches may wait in a group of three, which leaves four.
        let schedule = &mut Schedule::new(10..18, 4, Some(6), 1 << 20);
        assert_eq!(ask(schedule, 0, Wish::Wait, &[]), [[0, 10, 2]]);
        assert_eq!(ask(schedule, 1, Wish::Wait, &[]), [[1, 12, 2]]);
        assert_eq!(ask(schedule, 1, Wish::Wait, &[12]), [[1, 14, 1]]);
        assert!(ask(schedule, 1, Wish::Wait, &[14]).is_empty());
        assert_eq!(ask(schedule, 0, Wish::Wait, &[10]), [[1, 15, 2], [0, 17, 1]]);
        assert_eq!(ask(schedule, 0, Wish::Wait, &[17]), [[0, 18, 0]]);
    }

    #[test]
    fn a_new_model_has_one_batch_in_flight_and_only_a_trained_one_reads_ahead() {
        let new = &mut Schedule::new(0..99, 4, None, 0);
        assert_eq!(ask(new, 0, Wish::Wait, &[]), [[0, 0, 1]]);
        assert!(ask(new, 1, Wish::Wait, &[]).is_empty());
        assert_eq!(ask(new, 0, Wish::Ahead, &[]), [[0, 1, 0]]);
        assert_eq!(ask(new, 0, Wish::Leave, &[0]), [[1, 1, 1]]);

        let trained = &mut Schedule::new(0..99, 4, None, 1 << 20);
        assert_eq!(ask(trained, 0, Wish::Wait, &[]), [[0, 0, 2]]);
        assert_eq!(ask(trained, 0, Wish::Ahead, &[]), [[0, 2, 2]]);
    }
}
