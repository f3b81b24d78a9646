//! Building a profile from the batches that many threads read.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU32, Ordering};

use oxteam_base::{Batch, Dtype, Origin, Tensor};
use parking_lot::Mutex;

use super::example::Example;
use super::magnitudes::{Magnitudes, exponent};
use super::sketch::{ALWAYS_NOTED, hash};
use super::{InputProfile, SlotProfile, union};
use crate::parse::Given;
use crate::schema::{Field, IfMissing, Kind, Schema, Value};
use crate::text::counts_from_zero;

/// Every batch is sampled up to this many rows, and after that one batch in `SAMPLING`.
const FIRST_ROWS: u64 = 32_768;
const SAMPLING: u64 = 64;
/// A first row is taken for a header if the odds of so many new ids in a real row are below this.
const HEADER_ODDS: f64 = 1e-3;

/// Gives the location and the text of a batch's rows, for messages.
pub(crate) trait RowLookup {
    fn locate(&self, origin: Origin) -> String;

    /// The row as it is written, if that is at hand.
    fn text(&self, origin: Origin) -> Option<Vec<u8>>;
}

impl RowLookup for Given<'_> {
    fn locate(&self, origin: Origin) -> String {
        format!("row {}", origin.line)
    }

    fn text(&self, origin: Origin) -> Option<Vec<u8>> {
        self.text_of(origin.line as usize - 1)
    }
}

/// Makes the profile of some rows, and keeps examples of how they differ from the training's.
#[derive(Default)]
pub struct Observer {
    pub(super) slots: Vec<SlotObserver>,
    /// The location of a first line that looks like a header, and the reason.
    pub(super) header: Mutex<Option<String>>,
    /// How many rows had only separators, and the number and location of the first.
    pub(super) blank: Mutex<(u64, Option<(u64, String)>)>,
}

pub(super) struct SlotObserver {
    pub field: Field,
    pub trained: Option<SlotProfile>,
    /// The exponents of the training's usual floats, which every sampled batch is compared with.
    usual: Option<RangeInclusive<i32>>,
    /// A copy of the sketch's limit, so that most ids are ruled out without the lock.
    limit: AtomicU32,
    pub seen: Mutex<Observed>,
}

#[derive(Default)]
pub(super) struct Observed {
    pub profile: SlotProfile,
    /// The first value that is new or out of range, and the first row that has none.
    pub unusual: Option<Example>,
    pub missing: Option<Example>,
    /// The first float that is much larger or smaller than most of the training's.
    pub rescaled: Option<Example>,
}

impl Observer {
    /// Observes the slots that `is_input` picks, except for labels.
    pub fn new(schema: &Schema, trained: &InputProfile, is_input: impl Fn(&str) -> bool) -> Self {
        let has_values = |field: &&Field| !matches!(field.kind, Kind::Label(_));
        let fields = schema
            .batch_fields()
            .filter(has_values)
            .filter(|it| is_input(&it.name) && !schema.slots()[it.column].is_auxiliary);
        let watch = |field: &Field| SlotObserver {
            field: field.clone(),
            trained: trained.0.get(&field.name).cloned(),
            usual: trained.0.get(&field.name).and_then(|slot| slot.magnitudes.usual()),
            limit: AtomicU32::new(u32::MAX),
            seen: Mutex::default(),
        };
        Self { slots: fields.map(watch).collect(), ..Self::default() }
    }

    /// Takes the profile of the rows since the last call.
    pub fn take_profile(&self) -> InputProfile {
        let take = |slot: &SlotObserver| {
            (slot.field.name.clone(), std::mem::take(&mut slot.seen.lock().profile))
        };
        let slots = self.slots.iter().map(take);
        InputProfile(slots.filter(|(_, slot)| slot.rows > 0 || !slot.ids.is_empty()).collect())
    }

    /// Adds another observer's examples, and the `profile` taken from it. It has the same slots.
    pub fn absorb(&self, other: &Self, profile: &InputProfile) {
        for (own, other) in self.slots.iter().zip(&other.slots) {
            let (mut own_seen, mut seen) = (own.seen.lock(), other.seen.lock());
            if let Some(profile) = profile.0.get(&own.field.name) {
                own_seen.profile.add(profile);
            }
            own_seen.unusual = own_seen.unusual.take().or(seen.unusual.take());
            own_seen.rescaled = own_seen.rescaled.take().or(seen.rescaled.take());
            own_seen.missing = own_seen.missing.take().or(seen.missing.take());
        }
    }

    /// Whether it has a profile to compare with.
    pub fn compares(&self) -> bool {
        self.slots.iter().any(|slot| slot.trained.is_some())
    }

    /// Adds a batch that was made of `rows`. `before` is the number of batches and rows before it.
    pub fn note_rows(&self, rows: Given<'_>, batch: &Batch, before: (u64, u64)) {
        self.note(batch, before, &rows);
    }

    /// Adds the batch with this `number`, which comes after so many `rows`.
    pub(crate) fn note(&self, batch: &Batch, (number, rows): (u64, u64), source: &dyn RowLookup) {
        let (is_sampled, mut hashes) = (rows < FIRST_ROWS || number % SAMPLING == 0, Vec::new());
        for slot in &self.slots {
            let column = &batch.columns[slot.field.column];
            let most = if is_sampled { u32::MAX } else { ALWAYS_NOTED };
            let limit = most.min(slot.limit.load(Ordering::Relaxed));
            let search = SmallHashes { ids: column.ids(), limit, hashes: &mut hashes };
            pulp::Arch::new().dispatch(search);
            if is_sampled {
                slot.note_values(batch, source);
            }
            if !hashes.is_empty() {
                hashes.sort_unstable();
                let ids = &mut slot.seen.lock().profile.ids;
                ids.note(&hashes, is_sampled);
                // A store that changes nothing would still take the cache line from every reader.
                if ids.limit() < slot.limit.load(Ordering::Relaxed) {
                    slot.limit.store(ids.limit(), Ordering::Relaxed);
                }
            }
        }
    }

    /// Notes a row that has separators, and no value between them.
    pub(crate) fn note_blank(&self, origin: Origin, source: &dyn RowLookup) {
        let (count, first) = &mut *self.blank.lock();
        *count += 1;
        if first.as_ref().is_none_or(|(number, _)| origin.number < *number) {
            *first = Some((origin.number, source.locate(origin)));
        }
    }

    /// Checks whether the first row of a file that is said to have no header looks like one.
    pub(crate) fn note_first(&self, batch: &Batch, row: usize, source: &dyn RowLookup) {
        let origin = batch.origins[row];
        let note = |sign: &str| {
            self.header.lock().get_or_insert_with(|| format!("{} {sign}", source.locate(origin)));
        };
        if source.text(origin).is_some_and(|text| counts_columns(&text)) {
            return note("numbers its cells from 0, as a data frame does its columns");
        }
        let mut odds = 1.0;
        for slot in &self.slots {
            let column = &batch.columns[slot.field.column];
            let Some(SlotProfile { ids, .. }) = &slot.trained else { continue };
            if column.dtype() != Dtype::U64 {
                continue;
            }
            let own = column.ids()[column.row_range(row)].iter().map(|id| hash(*id));
            for hash in own.filter(|hash| *hash <= ids.limit()) {
                if !ids.lacks(hash) {
                    return;
                }
                odds *= ids.expected_new(u32::MAX);
            }
        }
        if odds < HEADER_ODDS {
            note("has only values that training never met");
        }
    }
}

fn counts_columns(line: &[u8]) -> bool {
    let cells = || line.split(|byte| !byte.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    cells().count() > 3 && counts_from_zero(cells())
}

/// Finds the ids whose hash is at most `limit`. It is a struct because, unlike a closure, that is
/// sure to be inlined into `pulp`'s dispatch and so to use wide vectors.
struct SmallHashes<'a> {
    ids: &'a [u64],
    limit: u32,
    hashes: &'a mut Vec<u32>,
}

impl pulp::WithSimd for SmallHashes<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let Self { ids, limit, hashes } = self;
        hashes.clear();
        for group in ids.chunks(64) {
            let mut found = 0u64;
            for (place, id) in group.iter().enumerate() {
                found |= u64::from(hash(*id) <= limit) << place;
            }
            while found != 0 {
                hashes.push(hash(group[found.trailing_zeros() as usize]));
                found &= found - 1;
            }
        }
    }
}

impl SlotObserver {
    fn note_values(&self, batch: &Batch, source: &dyn RowLookup) {
        let (column, default) = (&batch.columns[self.field.column], self.default());
        let tolerated = self.trained.as_ref().and_then(SlotProfile::tolerated);
        let mut own = SlotProfile { rows: batch.rows() as u64, ..SlotProfile::default() };
        let (transform, zero) = (self.field.transform, self.field.transform.of_one(0.0));
        let (mut unusual, mut missing, mut rescaled) = (None, None, None);
        let [mut low, mut high] = [f32::INFINITY, f32::NEG_INFINITY];
        let mut exponents = Vec::with_capacity(column.floats().len());
        for row in 0..batch.rows() {
            if is_missing(column, row, default) {
                (own.missing, missing) = (own.missing + 1, missing.or(Some((row, None))));
            } else if column.dtype() == Dtype::F32 {
                for x in column.floats()[column.row_range(row)].iter().filter(|x| x.is_finite()) {
                    (own.values, low, high) = (own.values + 1, low.min(*x), high.max(*x));
                    if tolerated.is_some_and(|[low, high]| !(low..=high).contains(x)) {
                        own.outside += 1;
                        unusual.get_or_insert((row, Some(Value::Float(*x))));
                    }
                    if *x != zero {
                        let exponent = exponent(transform.undo(*x));
                        exponents.push(exponent);
                        if self.usual.as_ref().is_some_and(|usual| !usual.contains(&exponent)) {
                            rescaled.get_or_insert((row, Some(Value::Float(*x))));
                        }
                    }
                }
            } else if let (None, Some(trained)) = (unusual, &self.trained) {
                let mut ids = column.ids()[column.row_range(row)].iter();
                let new = ids.find(|id| trained.ids.lacks(hash(**id)));
                unusual = new.map(|id| (row, Some(Value::Id(*id))));
            }
        }
        if low <= high {
            (own.range, own.magnitudes) =
                (union(None, Some([low, high])), Magnitudes::of(&exponents));
        }

        let seen = &mut *self.seen.lock();
        seen.profile.add(&own);
        for (kept, found) in [
            (&mut seen.unusual, unusual),
            (&mut seen.missing, missing),
            (&mut seen.rescaled, rescaled),
        ] {
            if let (Some((row, value)), Some(_)) = (found, &self.trained)
                && kept.as_ref().is_none_or(|kept| batch.origins[row].number < kept.origin.number)
            {
                *kept = Some(Example::new(batch.origins[row], value, source));
            }
        }
    }

    /// The slot's `default` as it appears in a batch, after the transform.
    fn default(&self) -> Option<Value> {
        match self.field.if_missing {
            IfMissing::Use(Value::Float(x)) => Some(Value::Float(self.field.transform.of_one(x))),
            IfMissing::Use(id) => Some(id),
            _ => None,
        }
    }
}

fn is_missing(column: &Tensor, row: usize, default: Option<Value>) -> bool {
    let values = column.row_range(row);
    match default {
        Some(Value::Id(default)) => column.ids()[values].iter().all(|id| *id == default),
        Some(Value::Float(default)) => column.floats()[values].iter().all(|x| *x == default),
        None => values.is_empty(),
    }
}
