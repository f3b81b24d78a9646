//! Cutting each user's events into examples for training, evaluation and scoring.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Cancel, Result, mix64};

use super::catalogue::Catalogue;
use super::events::{Event, EventLog, RowPlace, time_of};
use super::sorter::Sorter;
use super::spool::Spool;
use crate::bad_rows::Tally;
use crate::order::{HeldOutLines, Part};
use crate::schema::{HistoryDesc, HistoryTask};

/// Which of a log's examples a dataset has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Examples {
    /// Those to train on, or to score.
    Main,
    /// Those of `eval.holdout` or `eval.files`.
    HeldOut,
    /// Those of `eval.last_item`.
    Last,
}

/// Which events are not trained on.
#[derive(Clone, Default)]
pub(crate) struct Split {
    pub share: Option<f64>,
    /// The rows that `eval.by` has chosen for that share.
    pub chosen: Option<Arc<HeldOutLines>>,
    /// The events in the files from this one on are held out.
    pub first_held_file: Option<u32>,
    pub last_item: bool,
    /// Nothing has a target or a random item: each user, or for `ranking` each event, is scored.
    pub is_scored: bool,
    /// The items that a trained model knows. Any others are left out of the histories.
    pub known: Option<Arc<Catalogue>>,
}

/// One item of a history.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub item: u64,
    pub time: f64,
    pub row: RowPlace,
}

/// An event, and its user's entries before it. Examples are ordered as their events are in the log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Example {
    pub row: RowPlace,
    pub item: u64,
    pub first: u64,
    pub end: u64,
    /// Its history starts here.
    pub start: u64,
}

/// A log's histories, and its examples.
pub(crate) struct Histories {
    pub catalogue: Arc<Catalogue>,
    pub(super) is_scored: bool,
    /// Each event's slots.
    pub(super) rows: Spool,
    pub(super) entries: Spool,
    /// By the kind of [`Examples`].
    pub(super) examples: [Spool; 3],
    /// The events that the main examples are about.
    pub(super) main_events: u64,
    pub(super) tally: Tally,
    pub(super) hash: u64,
    /// The model knows the items of fewer than half of the events.
    pub is_mostly_unknown: bool,
}

/// What the user of an example had before it, and then chose, as numbers in the catalogue.
pub struct Past {
    /// All earlier items in ascending order, however long the history is.
    pub had: Vec<u32>,
    /// `None` if the catalogue lacks it, or the example has no target.
    pub target: Option<u32>,
}

/// Makes the examples of one user after the other.
struct Cutter<'a> {
    log: &'a EventLog<'a>,
    split: &'a Split,
    entries: Spool,
    examples: [Sorter<Example>; 3],
    main_events: u64,
    found: Found,
}

/// What a log has, for messages.
#[derive(Default)]
struct Found {
    users: usize,
    events: usize,
    rows_without_item: usize,
    /// The events whose item is unknown, and those with the same time as their user's previous one.
    unknown: usize,
    tied: usize,
    /// The training's events that come after one of their user's in the evaluation's files.
    after_held_out: usize,
}

impl Found {
    fn report(&self, items: usize, desc: &HistoryDesc, split: &Split) {
        let Self { users, events, rows_without_item, unknown, tied, after_held_out } = *self;
        if split.first_held_file.is_some() {
            if after_held_out > 0 {
                tracing::warn!(
                    "{after_held_out} events that are trained on are later than one of their user's in eval.files, so the model has seen the future of those"
                );
            }
            return;
        }
        tracing::info!("the log has {events} events of {users} users, with {items} items");
        if rows_without_item > 0 && !split.is_scored {
            tracing::warn!(
                "{rows_without_item} row(s) have no item in `{}`, and are left out",
                desc.item
            );
        }
        if unknown > 0 {
            tracing::warn!(
                "{unknown} of {events} events have an item that the model does not know, and are left out"
            );
        }
        if desc.time.is_some() && desc.retrieves() && 2 * tied > events {
            tracing::warn!(
                "{tied} of {events} events have the same time as their user's previous one, and keep the order of the files"
            );
        }
    }
}

impl Cutter<'_> {
    fn desc(&self) -> &HistoryDesc {
        &self.log.layout.desc
    }

    fn is_held_out(&self, RowPlace { file, line, .. }: RowPlace) -> bool {
        let Split { share, chosen, first_held_file, .. } = self.split;
        let by_row = share.filter(|_| chosen.is_some() || !self.desc().retrieves());
        first_held_file.is_some_and(|first| file >= first)
            || by_row.is_some_and(|share| {
                Part::HeldOut(share).has(file, (line, line), chosen.as_deref())
            })
    }

    fn add_user(&mut self, events: &mut Vec<Event>) -> Result<()> {
        let Some(latest) = events.last().copied() else { return Ok(()) };
        let with_item = events.iter().filter(|it| it.row.has_item()).count();
        self.found.users += 1;
        self.found.events += with_item;
        self.found.rows_without_item += events.len() - with_item;
        if let (Some(known), false) = (&self.split.known, self.split.first_held_file.is_some()) {
            let is_unknown = |it: &Event| it.row.has_item() && known.number_of(it.item).is_none();
            self.found.unknown += events.extract_if(.., |it| is_unknown(it)).count();
        }
        let is_scored_row = self.split.is_scored && !self.desc().retrieves();
        let counts = |it: &Event| match self.desc().task {
            HistoryTask::Ranking => it.row.has_item() || is_scored_row,
            _ => it.row.enters_histories(),
        };
        events.retain(counts);
        let is_tied = |pair: &&[Event]| pair[0].time == pair[1].time && pair[1].row.place == 0;
        self.found.tied += events.windows(2).filter(is_tied).count();
        if let Some(held) = self.split.first_held_file {
            let later = events.iter().skip_while(|it| it.row.file < held);
            self.found.after_held_out += later.filter(|it| it.row.file < held).count();
        }
        let first = self.entries.len::<Entry>();
        for event in events.iter().filter(|it| it.row.enters_histories()) {
            self.entries.append(&[Entry {
                item: event.item,
                time: time_of(event.time),
                row: event.row,
            }])?;
        }
        match self.desc().task {
            HistoryTask::Ranking => self.add_ranked(events, first),
            _ if self.split.is_scored => {
                self.main_events += 1;
                self.add(Examples::Main, &latest, [first, first + events.len() as u64])
            }
            _ => self.add_retrieved(events, first),
        }
    }

    /// Rows of one time may have been shown together, so none of them is in another's history.
    fn add_ranked(&mut self, events: &[Event], first: u64) -> Result<()> {
        let (has_times, mut end, mut left) = (self.desc().time.is_some(), first, events.len());
        for moment in events.chunk_by(|a, b| has_times && a.time == b.time && b.row.place == 0) {
            for event in moment {
                left -= 1;
                let kind = match () {
                    () if self.split.last_item && left == 0 && events.len() > 1 => Examples::Last,
                    () if self.is_held_out(event.row) => Examples::HeldOut,
                    () => Examples::Main,
                };
                self.count(kind, event);
                self.add(kind, event, [first, end])?;
            }
            end += moment.iter().filter(|it| it.row.enters_histories()).count() as u64;
        }
        Ok(())
    }

    /// Nothing after a held-out event is trained on, so the model never sees a user's future.
    fn add_retrieved(&mut self, events: &[Event], first: u64) -> Result<()> {
        let Split { share, chosen, last_item, .. } = self.split;
        let before_last = events.len() - usize::from(*last_item && events.len() > 1);
        let is_sampled = |share: f64| {
            chosen.is_none()
                && before_last > 1
                && (mix64(events[0].user) as f64) < share * u64::MAX as f64
        };
        let held = events[..before_last].iter().position(|it| self.is_held_out(it.row));
        let trained = held.unwrap_or(before_last - usize::from(share.is_some_and(is_sampled)));
        for (place, event) in events.iter().enumerate() {
            let kind = match () {
                () if place < trained => Examples::Main,
                () if place >= before_last => Examples::Last,
                () => Examples::HeldOut,
            };
            self.count(kind, event);
            // Stretches are cut from the end, and each target is in one of them.
            let is_example = match (kind, self.desc().task) {
                (Examples::Main, HistoryTask::Sequence) => {
                    place > 0 && (trained - 1 - place).is_multiple_of(self.desc().max_len)
                }
                (Examples::HeldOut, _) => {
                    self.split.first_held_file.is_none_or(|it| event.row.file >= it)
                }
                _ => true,
            };
            if is_example {
                self.add(kind, event, [first, first + place as u64])?;
            }
        }
        Ok(())
    }

    fn count(&mut self, kind: Examples, event: &Event) {
        if kind != Examples::Main {
            return;
        }
        self.main_events += 1;
        let key = mix64(event.item);
        if let Some(item) = self.log.shard_of(key).lock().get_mut(&key) {
            item.count += u64::from(event.row.enters_histories());
        }
    }

    fn add(&self, kind: Examples, event: &Event, [first, end]: [u64; 2]) -> Result<()> {
        let start = end.saturating_sub(self.desc().max_len as u64).max(first);
        self.examples[kind as usize].add(&[Example {
            row: event.row,
            item: event.item,
            first,
            end,
            start,
        }])
    }
}

impl Histories {
    /// `tally` is that of the log's rows. With `reports`, it logs what it has found.
    pub fn new(
        mut log: EventLog<'_>,
        split: &Split,
        tally: Tally,
        reports: bool,
        cancel: &Cancel,
    ) -> Result<Self> {
        log.check_times()?;
        let (sorted, mut user) = (std::mem::take(&mut log.events), Vec::<Event>::new());
        let (entries, examples, found) = Default::default();
        let mut cutter = Cutter { log: &log, split, entries, examples, main_events: 0, found };
        sorted.drain(cancel, |event| {
            if user.last().is_some_and(|last| last.user != event.user) {
                cutter.add_user(&mut user)?;
                user.clear();
            }
            user.push(event);
            Ok(())
        })?;
        cutter.add_user(&mut user)?;
        let Cutter { entries, examples: sorters, main_events, found, .. } = cutter;
        let mut examples: [Spool; 3] = Default::default();
        for (spool, sorter) in examples.iter_mut().zip(sorters) {
            sorter.drain(cancel, |example| spool.append(&[example]))?;
        }
        let items: Vec<_> =
            log.items.into_iter().flat_map(|shard| shard.into_inner().into_values()).collect();
        if reports {
            found.report(items.len(), &log.layout.desc, split);
        }
        let catalogue = match &split.known {
            Some(known) => Arc::clone(known),
            None => Arc::new(Catalogue::new(items, &log.layout.features)?),
        };
        let (rows, hash, is_scored) =
            (log.rows.into_inner(), log.hash.load(Ordering::Relaxed), split.is_scored);
        Ok(Self {
            catalogue,
            is_scored,
            rows,
            entries,
            examples,
            main_events,
            tally,
            hash,
            is_mostly_unknown: 2 * found.unknown > found.events,
        })
    }

    pub fn count(&self, kind: Examples) -> u64 {
        self.examples[kind as usize].len::<Example>()
    }

    /// For the example of this number.
    pub fn past(&self, kind: Examples, number: u64) -> Result<Past> {
        let (mut examples, mut entries) = (Vec::<Example>::new(), Vec::<Entry>::new());
        self.examples[kind as usize].read(number, 1, &mut examples)?;
        let Example { item, first, end, .. } = examples[0];
        self.entries.read(first, (end - first) as usize, &mut entries)?;
        let mut had: Vec<u32> =
            entries.iter().filter_map(|it| self.catalogue.number_of(it.item)).collect();
        had.sort_unstable();
        had.dedup();
        Ok(Past { had, target: if self.is_scored { None } else { self.catalogue.number_of(item) } })
    }
}
