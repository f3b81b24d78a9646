//! Reading and writing any row of a table, whichever rank owns it, for saving and loading.
//!
//! The ranks work in rounds, in which each may send every other a request, and answers those that
//! it gets. A request is four words, then ids, then any floats. The words are its kind, the
//! parameter's number, a bit for each array that it is about, and the number of ids.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use bytemuck::cast_slice;
use oxteam_base::{Cancel, Pool, Result};
use oxteam_collective::{Bytes, Group};
use oxteam_engine::{ParamKind, RootScope, SortedIds};

/// Asks for the first ids in a range.
const KEYS: u64 = 0;
const READ: u64 = 1;
const WRITE: u64 = 2;
/// Asks for an array of a dense parameter, whose stage the asking rank does not run.
const ARRAY: u64 = 3;

pub(super) struct GlobalTables<'a> {
    pub root: &'a RootScope,
    pub group: &'a Group,
    pub pool: &'a Pool,
    /// For each parameter, the sorted ids that this rank has to save.
    pub keys: Vec<SortedIds>,
}

impl<'a> GlobalTables<'a> {
    pub fn new(root: &'a RootScope, group: &'a Group, pool: &'a Pool) -> Self {
        Self { root, group, pool, keys: Vec::new() }
    }

    /// Calls `job` for each file number below `count`. Several ranks take the files in turn. Their
    /// jobs wait for the other ranks, and so cannot run on the pool as a single rank's do.
    pub fn for_each_file(
        &self,
        count: usize,
        job: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        if self.group.size() == 1 {
            return self.pool.run(&Cancel::default(), (0..count).map(|file| move || job(file)));
        }
        (self.group.rank()..count).step_by(self.group.size()).try_for_each(job)?;
        // Keep answering until all other ranks are done too.
        while self.round(&[])?.is_some() {}
        Ok(())
    }

    /// Sums each element over all ranks.
    pub fn sum(&self, own: Vec<u64>) -> Result<Vec<u64>> {
        let (mut sums, own) = (vec![0; own.len()], Bytes::from(own));
        for part in self.group.exchange("the counting of table rows", |_| own.clone())? {
            sums.iter_mut().zip(part.view::<u64>()).for_each(|(sum, count)| *sum += count);
        }
        Ok(sums)
    }

    /// The ids at these positions in all ranks' sorted ids. Bisection finds them, so no id is sent.
    pub fn keys_at(&self, table: &str, places: &[usize]) -> Result<Vec<u64>> {
        let (own, mut keys) = (&self.keys[self.number_of(table)], vec![0; places.len()]);
        if places.is_empty() {
            return Ok(keys);
        }
        for bit in (0..u64::BITS).rev().map(|bit| 1 << bit) {
            let below = keys.iter().map(|key| own.count_below(key | bit).map(|count| count as u64));
            let below = self.sum(below.collect::<Result<_>>()?)?;
            for ((key, below), place) in keys.iter_mut().zip(below).zip(places) {
                *key |= if below <= *place as u64 { bit } else { 0 };
            }
        }
        Ok(keys)
    }

    /// The first of all ranks' keys in a range, ascending: at least one if it has any, and about `most`
    /// at most.
    pub fn first_keys(
        &self,
        table: &str,
        range: &RangeInclusive<u64>,
        most: usize,
    ) -> Result<Cow<'_, [u64]>> {
        let (number, each) = (self.number_of(table), most.div_ceil(self.group.size()));
        let asked = [*range.start(), *range.end(), each as u64];
        if self.group.size() == 1 {
            return self.own_keys(number, asked);
        }
        let answers =
            self.round(&vec![request([KEYS, number as u64, 0], &asked, &[]); self.group.size()])?;
        let lists = || answers.iter().flatten().map(Bytes::view::<u64>);
        // Beyond the end of a full list, its rank may have more.
        let last = lists().filter_map(|list| list.get(each - 1)).min().unwrap_or(&u64::MAX);
        let mut keys: Vec<u64> = lists().flatten().filter(|key| *key <= last).copied().collect();
        keys.sort();
        Ok(keys.into())
    }

    /// Reads those ids' rows of the weights into the first array, and of their state into the
    /// others.
    pub fn read(&self, table: &str, ids: &[u64], arrays: &mut [Vec<f32>]) -> Result<()> {
        let widths = self.widths(table)?;
        for (array, width) in arrays.iter_mut().zip(&widths) {
            array.resize(ids.len() * width, 0.0);
        }
        if self.group.size() == 1 {
            let mut slices: Vec<_> = arrays.iter_mut().map(Vec::as_mut_slice).collect();
            return self.root.read_rows(table, ids, &mut slices);
        }
        let places = self.places_by_owner(table, ids)?;
        let head = [READ, self.number_of(table) as u64, (1 << arrays.len()) - 1];
        let requests: Vec<Bytes> =
            places.iter().map(|places| request(head, &pick(ids, places, 1), &[])).collect();
        for (answer, places) in self.round(&requests)?.iter().flatten().zip(&places) {
            let mut floats = answer.view::<f32>();
            for (array, &width) in arrays.iter_mut().zip(&widths) {
                let rows;
                (rows, floats) = floats.split_at(places.len() * width);
                for (place, row) in places.iter().zip(rows.chunks(width)) {
                    array[place * width..][..width].copy_from_slice(row);
                }
            }
        }
        Ok(())
    }

    /// One array of a dense parameter, from whichever rank has it.
    pub fn array(&self, name: &str, array: usize) -> Result<Vec<f32>> {
        let Some(holder) = self.root.other_holder(name)? else {
            return self.root.array(name, array);
        };
        // The other ranks get a request for nothing, as a round without requests means the end.
        let head = |rank| {
            [if rank == holder { ARRAY } else { KEYS }, self.number_of(name) as u64, array as u64]
        };
        let requests: Vec<Bytes> =
            (0..self.group.size()).map(|rank| request(head(rank), &[], &[])).collect();
        Ok(self.round(&requests)?.map_or(Vec::new(), |answers| answers[holder].view().to_vec()))
    }

    /// Sends each row to its owner. An empty array is left as it is there.
    pub fn write(&self, table: &str, ids: &[u64], arrays: &[Vec<f32>]) -> Result<()> {
        if self.group.size() == 1 {
            return self.write_own(table, ids, arrays);
        }
        let present =
            (0..).zip(arrays).map(|(bit, array)| u64::from(!array.is_empty()) << bit).sum();
        let (widths, head) = (self.widths(table)?, [WRITE, self.number_of(table) as u64, present]);
        let to_owner = |places: &Vec<usize>| {
            request(head, &pick(ids, places, 1), &pick_all(arrays, places, &widths).concat())
        };
        self.round(&self.places_by_owner(table, ids)?.iter().map(to_owner).collect::<Vec<_>>())
            .map(drop)
    }

    /// Writes those of the rows that this rank owns. All ranks are given the same rows.
    pub fn write_own(&self, table: &str, ids: &[u64], arrays: &[Vec<f32>]) -> Result<()> {
        let write = |ids: &[u64], arrays: &[Vec<f32>]| {
            self.root.write_rows(table, ids, &arrays.iter().map(Vec::as_slice).collect::<Vec<_>>())
        };
        if self.group.size() == 1 {
            return write(ids, arrays);
        }
        let own = self.places_by_owner(table, ids)?.swap_remove(self.group.rank());
        write(&pick(ids, &own, 1), &pick_all(arrays, &own, &self.widths(table)?))
    }

    /// The answers to this rank's requests, or `None` once no rank has any.
    fn round(&self, requests: &[Bytes]) -> Result<Option<Vec<Bytes>>> {
        let asked = self.group.exchange("the saving or loading of tables", |rank| {
            requests.get(rank).cloned().unwrap_or_default()
        })?;
        if asked.iter().all(|request| request.is_empty()) {
            return Ok(None);
        }
        let answers: Vec<Bytes> =
            asked.iter().map(|request| self.answer(request)).collect::<Result<_>>()?;
        self.group.exchange("the moving of table rows", |rank| answers[rank].clone()).map(Some)
    }

    fn answer(&self, request: &[u8]) -> Result<Bytes> {
        let Some((head, rest)) = request.split_first_chunk::<32>() else {
            return Ok(Bytes::default());
        };
        let [kind, number, arrays, count]: [u64; 4] = bytemuck::pod_read_unaligned(head);
        let (ids, floats) = rest.split_at(8 * count as usize);
        let (table, ids) =
            (self.root.names().nth(number as usize).unwrap_or_default(), cast_slice(ids));
        // The floats of each array that the request is about.
        let lengths =
            (0..).zip(self.widths(table)?).map(|(bit, width)| (arrays >> bit & 1) as usize * width);
        let lengths = lengths.map(|width| width * <[u64]>::len(ids));
        Ok(match kind {
            ARRAY => self.root.array(table, arrays as usize)?.into(),
            _ if count == 0 => Bytes::default(),
            KEYS => self.own_keys(number as usize, [ids[0], ids[1], ids[2]])?.into_owned().into(),
            READ => {
                let mut floats = vec![0.0; lengths.clone().sum()];
                let mut rest = &mut floats[..];
                let arrays =
                    lengths.take_while(|len| *len > 0).filter_map(|len| rest.split_off_mut(..len));
                self.root.read_rows(table, ids, &mut arrays.collect::<Vec<_>>())?;
                floats.into()
            }
            _ => {
                let mut rest: &[f32] = cast_slice(floats);
                let arrays: Vec<&[f32]> = lengths.filter_map(|len| rest.split_off(..len)).collect();
                self.root.write_rows(table, ids, &arrays).map(|()| Bytes::default())?
            }
        })
    }

    fn own_keys(&self, table: usize, [first, last, most]: [u64; 3]) -> Result<Cow<'_, [u64]>> {
        let own = &self.keys[table];
        let end = last.checked_add(1).map_or(Ok(own.count()), |next| own.count_below(next))?;
        let start = own.count_below(first)?;
        own.get(start..end.min(start + most as usize))
    }

    fn places_by_owner(&self, table: &str, ids: &[u64]) -> Result<Vec<Vec<usize>>> {
        let (mut places, owner) = (vec![Vec::new(); self.group.size()], self.root.owners(table)?);
        ids.iter().enumerate().for_each(|(place, id)| places[owner(*id)].push(place));
        Ok(places)
    }

    pub fn dim(&self, table: &str) -> Result<usize> {
        Ok(match self.root.kind(table)? {
            ParamKind::FixedTable { dim, .. } | ParamKind::GrowingTable { dim } => dim,
            ParamKind::Dense(_) => 0,
        })
    }

    /// The floats in a row of a table's weights, and then of each of its state arrays.
    pub fn widths(&self, table: &str) -> Result<Vec<usize>> {
        let state = self.root.state(table).into_iter().map(|array| array.width);
        Ok([self.dim(table)?].into_iter().chain(state).collect())
    }

    pub fn number_of(&self, table: &str) -> usize {
        self.root.names().take_while(|name| *name != table).count()
    }
}

fn request([kind, parameter, arrays]: [u64; 3], ids: &[u64], floats: &[f32]) -> Bytes {
    let head = [kind, parameter, arrays, ids.len() as u64];
    Bytes::concat([cast_slice(&head), cast_slice(ids), cast_slice(floats)].into_iter())
}

fn pick_all(arrays: &[Vec<f32>], places: &[usize], widths: &[usize]) -> Vec<Vec<f32>> {
    let picked = |(array, width): (&Vec<f32>, &usize)| {
        pick(array, if array.is_empty() { &[] } else { places }, *width)
    };
    arrays.iter().zip(widths).map(picked).collect()
}

/// The rows of `width` at these places.
fn pick<T: Copy>(all: &[T], places: &[usize], width: usize) -> Vec<T> {
    let mut picked = Vec::with_capacity(places.len() * width);
    places.iter().for_each(|place| picked.extend_from_slice(&all[place * width..][..width]));
    picked
}
