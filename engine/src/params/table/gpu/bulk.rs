//! Listing, reading and writing the rows of a table on GPUs from the host. All of it waits for them.

use bytemuck::Zeroable;
use oxteam_base::Result;

use super::shard::Shard;
use super::{GpuIds, GpuTable, Part};
use crate::device::cuda::{Arena, Argument, Queue, Utility};
use crate::params::UpdateInfo;
use crate::params::table::policy::Retention;
use crate::params::table::{BULK, Distinct, TableSize, Which};

/// The slots that one launch lists.
const LISTED_SLOTS: usize = 1 << 22;

/// One array of a table: its width, its first column in a row, and the mode of a part for it.
type Array = (usize, usize, u32);

/// `Listing` in table.cu.
#[derive(Clone, Copy)]
pub(super) enum Listing {
    AdmittedIds,
    AllIds,
    ChangedIds,
    /// Those of the rule's stripe.
    Priorities,
}

/// Inside the GPU's `read` or `write`, lists a shard's ids or their priorities, in any order.
pub(super) fn list(
    queue: &Queue,
    shard: &Shard,
    what: Listing,
    rule: &Retention,
) -> Result<Vec<u64>> {
    let (out, mut all) = (queue.allocate(8 * (1 + shard.slots().min(LISTED_SLOTS)))?, Vec::new());
    let (since, what) = (shard.unchanged_at.unwrap_or(0), what as u32);
    for first in (0..shard.slots()).step_by(LISTED_SLOTS) {
        let (slots, start, mut count) = (LISTED_SLOTS.min(shard.slots() - first), all.len(), [0]);
        let arguments: [&dyn Argument; _] =
            [&slots, &first, &shard.address(), &what, &since, &shard.stamp, rule, &out.address()];
        let queued = queue.stream.fill(out.address(), 2, 0);
        let queued = queued.and_then(|()| queue.run("table_list", slots, &arguments));
        queued.and(queue.read::<u64>(&mut count, out.address()))?;
        all.resize(start + count[0] as usize, 0);
        queue.read(&mut all[start..], out.address() + 8)?;
    }
    Ok(all)
}

/// Some of the ids of a call, all of one shard, which have been uploaded to its GPU.
struct Upload<'a> {
    gpu: usize,
    queue: &'a Queue,
    ids: GpuIds,
    /// Each one's position among the call's ids.
    positions: &'a [usize],
    /// Room for some floats of each.
    values: u64,
}

impl Upload<'_> {
    /// The rows of these ids, from arrays of the given widths that have a row for each of the call's.
    fn write(&self, arrays: &[(&[f32], usize)]) -> Result<()> {
        let mut floats = Vec::<f32>::new();
        for (array, width) in arrays {
            self.positions.iter().for_each(|at| floats.extend(&array[at * width..][..*width]));
        }
        self.queue.stream.write(self.values, &floats)
    }
}

impl GpuTable {
    /// Calls `work` for each shard with those of the `positions` whose ids it holds.
    fn upload(
        &self,
        ids: &[u64],
        positions: impl Iterator<Item = usize>,
        mut work: impl FnMut(&Upload<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut by_shard = vec![Vec::new(); self.shards.len()];
        positions.for_each(|at| by_shard[self.shard_of(ids[at])].push(at));
        for (gpu, positions) in by_shard.iter().enumerate() {
            let Utility { queue, buffer } = &mut *self.gpus[gpu].utility();
            // No array is wider than a row or than the counts, and a gradient has two counts.
            let sizes = [8, 4, 4 * (self.layout.dim + 4)].map(|each| each * positions.len());
            let [own, slots, values] =
                Arena::lay_out(buffer, &queue.stream, |arena| sizes.map(|size| arena.take(size)))?;
            queue.stream.write(own, &Vec::from_iter(positions.iter().map(|at| ids[*at])))?;
            let ids = GpuIds { ids: own, slots, ..GpuIds::default() };
            work(&Upload { gpu, queue, ids, positions, values }).and(queue.stream.synchronize())?;
        }
        Ok(())
    }

    /// The arrays of a row, and then the counts.
    fn arrays(&self) -> impl Iterator<Item = Array> {
        let columns = self
            .layout
            .widths
            .iter()
            .scan(0, |end, width| Some((*width, std::mem::replace(end, *end + width), 0)));
        columns.chain([(4, 0, Part::COUNTS)])
    }

    pub fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        self.read(ids, arrays, &Vec::from_iter(self.arrays()))
    }

    pub fn read_counts(&self, ids: &[u64], pairs: &mut [f32]) -> Result<()> {
        self.read(ids, &mut [pairs], &[(2, 0, Part::COUNTS)])
    }

    fn read(&self, ids: &[u64], arrays: &mut [&mut [f32]], kinds: &[Array]) -> Result<()> {
        let mut floats = Vec::new();
        (0..ids.len()).step_by(BULK).try_for_each(|first| {
            self.upload(ids, first..ids.len().min(first + BULK), |upload| {
                let &Upload { gpu, queue, positions, values, .. } = upload;
                for (array, &(width, column, mode)) in arrays.iter_mut().zip(kinds) {
                    let part = Part::new(positions.len(), width, values, mode | Part::COPIES);
                    let part = self.on(gpu, Part { column: column as u32, ..part }).by_id();
                    self.gpus[gpu]
                        .read(queue, || upload.ids.launch(queue, "table_pull", [part]))?;
                    floats.resize(positions.len() * width, 0.0);
                    queue.read(&mut floats, values)?;
                    for (at, row) in positions.iter().zip(floats.chunks(width)) {
                        array[at * width..][..width].copy_from_slice(row);
                    }
                }
                Ok(())
            })
        })
    }

    pub fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        let given = arrays.iter().zip(self.arrays()).filter(|(array, _)| !array.is_empty());
        let mut writes: Vec<_> = given.map(|(array, kind)| (*array, kind)).collect();
        // The counts say which ids have rows, and so go first. Without them, all do.
        match writes.last() {
            Some((_, (.., Part::COUNTS))) => writes.rotate_right(1),
            Some(_) => writes[0].1.2 = Part::ADMITS,
            None => writes.push((&[], (0, 0, Part::ADMITS))),
        }
        self.write(ids, &writes, true)
    }

    pub fn write_counts(&self, ids: &[u64], pairs: &[f32]) -> Result<()> {
        self.write(ids, &[(pairs, (2, 0, Part::COUNTS))], false)
    }

    fn write(&self, ids: &[u64], writes: &[(&[f32], Array)], evicts: bool) -> Result<()> {
        let mut distinct = Distinct::default();
        for (chunk, first) in ids.chunks(BULK).zip((0..).step_by(BULK)) {
            // Of an id that is repeated, the last row counts.
            distinct.reset(chunk.len());
            distinct.add(chunk.iter().copied());
            distinct.number();
            let mut last = vec![0; distinct.ids().len()];
            (first..).zip(distinct.positions()).for_each(|(at, id)| last[*id as usize] = at);
            self.upload(ids, last.into_iter(), |upload| {
                let &Upload { gpu, queue, positions, values, .. } = upload;
                for &(array, (width, column, mode)) in writes {
                    upload.write(&[(array, width)])?;
                    let part = self.on(gpu, Part::new(positions.len(), width, values, mode));
                    self.gpus[gpu].write(queue, || {
                        self.begin_write(gpu, queue, part)?;
                        let (stamp, column) = (self.shards[gpu].lock().stamp, column as u32);
                        upload.ids.launch(queue, "table_find", [part.by_id()])?;
                        upload.ids.launch(
                            queue,
                            "table_write",
                            [Part { stamp, column, ..part }.by_row()],
                        )
                    })?;
                }
                let evict =
                    || if evicts { self.keep_to_budget(gpu, queue, chunk[0]) } else { Ok(()) };
                self.gpus[gpu].write(queue, evict)
            })?;
        }
        Ok(())
    }

    /// Updates the rows of distinct ids from their gradients and, if the table keeps them, counts.
    pub fn apply(
        &self,
        info: UpdateInfo,
        ids: &[u64],
        gradients: &[f32],
        counts: &[[f32; 2]],
    ) -> Result<()> {
        let (dim, mode) = (self.layout.dim, self.mode(true) | Part::SUMMED);
        let arrays = [(gradients, dim), (counts.as_flattened(), 2)];
        self.upload(ids, 0..ids.len(), |upload| {
            let &Upload { gpu, queue, positions, values, .. } = upload;
            upload.write(&arrays[..1 + usize::from(self.policy.is_some())])?;
            let parts = std::iter::once((self, Part::new(positions.len(), dim, values, mode)));
            self.gpus[gpu]
                .write(queue, || Self::queue_updates((gpu, queue), &upload.ids, parts, info))
        })
    }

    /// Gives `work` each shard, after all earlier reads and writes.
    fn each_shard(&self, mut work: impl FnMut(&Queue, &mut Shard) -> Result<()>) -> Result<()> {
        self.gpus.iter().zip(&self.shards).try_for_each(|(gpu, shard)| {
            let queue = &gpu.utility().queue;
            gpu.write(queue, || work(queue, &mut shard.lock())).map_err(|error| self.named(error))
        })
    }

    /// In any order.
    pub fn ids(&self, which: Which) -> Result<Vec<u64>> {
        let mut ids = Vec::new();
        self.each_shard(|queue, shard| {
            let what = match which {
                Which::Admitted => Listing::AdmittedIds,
                Which::Changed | Which::ChangedAdmitted
                    if self.is_lazy() && shard.unchanged_at.is_some() =>
                {
                    Listing::ChangedIds
                }
                _ => Listing::AllIds,
            };
            list(queue, shard, what, &Retention::zeroed()).map(|own| ids.extend(own))
        })?;
        Ok(ids)
    }

    pub fn forget_changes(&self) {
        for mut shard in self.shards.iter().map(|shard| shard.lock()) {
            (shard.unchanged_at, shard.has_shrunk) = (Some(shard.stamp), false);
        }
    }

    pub fn has_shrunk(&self) -> bool {
        self.shards.iter().any(|shard| shard.lock().has_shrunk)
    }

    pub fn reserve(&self, ids: usize) -> Result<()> {
        self.each_shard(|queue, shard| shard.expect(queue, ids / self.shards.len()))
    }

    pub fn shrink(&self) -> Result<()> {
        let Some(policy) = &self.policy else { return Ok(()) };
        self.each_shard(|queue, shard| shard.retain(queue, &policy.shrinking()))
    }

    /// The bytes are those that the table would take on the host, as its budget counts them.
    pub fn size(&self) -> TableSize {
        // A GPU that cannot be asked fails the run's next step, so the last tally will do.
        let _ = self.each_shard(|queue, shard| shard.read_tally(queue).map(drop));
        let size_of = |shard: &Shard| {
            let size = self.layout.size_of(shard.tally.rows as usize, shard.tally.all_waiting());
            TableSize { evicted: shard.evicted, ..size }
        };
        self.shards
            .iter()
            .map(|shard| size_of(&shard.lock()))
            .fold(TableSize::default(), |a, b| a + b)
    }
}
