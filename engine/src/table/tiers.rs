//! One stripe of a table that counts: the ids that have weights, and those that wait for them.

use super::bulk::Changes;
use super::index::{Full, Index};
use super::{INDEX_BYTES, TableSize};

/// Marks a row among those that wait.
pub(super) const WAITING: u32 = 1 << 31;
/// An id's shows, its clicks, and the shrinks since it was last shown.
pub(super) type Counts = [f32; 3];

#[derive(Default)]
pub(super) struct Tiers {
    pub index: Index,
    pub rows: Rows,
    /// By `mark_of` a row.
    pub changes: Changes,
    /// Since changes were last forgotten, rows have gone or decayed, which no list of rows can say.
    pub swept: bool,
    evicted: u64,
    /// Its place among the stripes.
    pub number: usize,
}

#[derive(Default)]
pub(super) struct Rows {
    /// Each its weights, its optimizer state and its counts.
    pub admitted: Vec<f32>,
    pub stride: usize,
    pub waiting: Vec<Counts>,
    /// The places in `waiting` that admitted ids have left.
    vacated: Vec<u32>,
}

pub(super) fn mark_of(row: u32) -> u32 {
    row.rotate_left(1)
}

impl Rows {
    pub fn new(stride: usize) -> Self {
        Self { stride, ..Self::default() }
    }

    /// A new row that waits, with no counts.
    pub fn wait(&mut self) -> u32 {
        let place = self.vacated.pop().unwrap_or_else(|| {
            self.waiting.push(Counts::default());
            self.waiting.len() as u32 - 1
        });
        self.waiting[place as usize] = Counts::default();
        place | WAITING
    }

    /// A new row with weights, which takes over the counts of the row `from`, which waited.
    pub fn admit(&mut self, from: u32, template: &[f32]) -> u32 {
        let counts = *self.counts(from);
        self.vacated.push(from - WAITING);
        self.admitted.extend(template.iter().chain(&counts));
        (self.admitted.len() / self.stride - 1) as u32
    }

    /// The weights and state of a row that has them.
    pub fn values(&mut self, row: u32) -> Option<&mut [f32]> {
        let start = row as usize * self.stride;
        (row < WAITING).then(|| &mut self.admitted[start..start + self.stride - 3])
    }

    #[inline]
    pub fn counts(&mut self, row: u32) -> &mut Counts {
        if row >= WAITING {
            return &mut self.waiting[(row - WAITING) as usize];
        }
        let end = (row as usize + 1) * self.stride;
        &mut self.admitted[end - 3..end].as_chunks_mut().0[0]
    }

    /// What a row takes, with its place in the index.
    pub fn bytes_of(&self, row: u32) -> usize {
        INDEX_BYTES + if row < WAITING { 4 * self.stride } else { size_of::<Counts>() }
    }
}

impl Tiers {
    pub fn new(number: usize, stride: usize) -> Self {
        Self { number, rows: Rows::new(stride), ..Self::default() }
    }

    /// It depends only on which ids there are, and so is the same after a resume.
    pub fn size(&self) -> TableSize {
        let ids = self.rows.admitted.len() / self.rows.stride;
        let waiting = self.index.len() - ids;
        let bytes = ids * self.rows.bytes_of(0) + waiting * self.rows.bytes_of(WAITING);
        TableSize {
            ids: ids as u64,
            waiting: waiting as u64,
            evicted: self.evicted,
            bytes: bytes as u64,
        }
    }

    /// Drops the ids that `keep` refuses, and gives their memory back. The others' rows move.
    pub fn retain(&mut self, mut keep: impl FnMut(u64, &mut Counts) -> bool) -> Result<(), Full> {
        let Self { index, rows, .. } = self;
        let (before, stride) = (index.len(), rows.stride);
        let (mut admitted, mut waiting) =
            (vec![0; rows.admitted.len() / stride], vec![None; rows.waiting.len()]);
        for (id, row) in std::mem::take(index).entries() {
            match row.checked_sub(WAITING) {
                Some(place) => waiting[place as usize] = Some(id),
                None => admitted[row as usize] = id,
            }
        }
        let (mut from, mut to) = (0, 0);
        admitted.retain(|id| {
            let stays = keep(*id, rows.counts(from as u32));
            if stays {
                rows.admitted.copy_within(from * stride..(from + 1) * stride, to * stride);
            }
            (from, to) = (from + 1, to + usize::from(stays));
            stays
        });
        rows.admitted.truncate(to * stride);
        let mut ids = waiting.iter_mut();
        rows.waiting.retain_mut(|counts| {
            ids.next()
                .is_some_and(|id| id.take_if(|id| !keep(*id, counts)).is_none() && id.is_some())
        });
        rows.vacated = Vec::new();
        rows.admitted.shrink_to_fit();
        rows.waiting.shrink_to_fit();

        *index = Index::for_ids(admitted.len() + rows.waiting.len())?;
        for (place, id) in admitted.iter().enumerate() {
            admitted.get(place + 16).inspect(|ahead| _ = index.prefetch(**ahead));
            index.set(*id, place as u32)?;
        }
        waiting
            .into_iter()
            .flatten()
            .zip(WAITING..)
            .try_for_each(|(id, row)| index.set(id, row))?;
        (self.swept, self.evicted) = (true, self.evicted + (before - self.index.len()) as u64);
        Ok(())
    }
}
