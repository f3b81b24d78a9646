//! The calls that all members of a group make together.
//!
//! Each takes its place in the group's order at once, and returns the work that is left.

use std::ops::Range;

use oxteam_base::Result;

use crate::group::{Call, Opening, RESULT};
use crate::nccl::Operation;
use crate::{Array, Bytes, Group, Reduce, failure};

/// Up to this many bytes from all peers together, each rank reduces whole arrays, in one exchange.
/// Beyond it each reduces a slice, and a second exchange spreads the results.
const WHOLE_BYTES: usize = 128 << 10;

/// Whether each of `size` ranks should reduce all of so many bytes.
pub(crate) fn reduces_whole(size: usize, bytes: usize) -> bool {
    size <= 2 || (size - 1) * bytes <= WHOLE_BYTES
}

/// The bytes of the slice that `rank` reduces.
pub(crate) fn slice_of(rank: usize, size: usize, bytes: usize, element: usize) -> Range<usize> {
    let border =
        |rank: usize| ((bytes / element) as u128 * rank as u128 / size as u128) as usize * element;
    border(rank)..border(rank + 1)
}

fn bodies(openings: Vec<Opening>) -> Vec<Bytes> {
    openings.into_iter().map(|opening| opening.body).collect()
}

fn joined(parts: &[Bytes]) -> Bytes {
    Bytes::concat(parts.iter().map(|part| &part[..]))
}

impl Call {
    /// On NCCL, does all of the call and returns its `length` bytes.
    fn on_gpu(
        &self,
        operation: Operation<'_>,
        array: &Array,
        length: usize,
    ) -> Result<Option<Bytes>> {
        let Some(nccl) = &self.group.shared.nccl else { return Ok(None) };
        let _turn = self.turn();
        self.open(&[], |_| Bytes::default())?;
        self.run(&nccl.all, operation, array, length).map(Some)
    }

    fn run(
        &self,
        link: &crate::nccl::Link,
        operation: Operation<'_>,
        array: &Array,
        length: usize,
    ) -> Result<Bytes> {
        link.stage(
            operation,
            array.element_type,
            &array.bytes,
            length,
            &self.group.watch(&|| self.describe()),
        )
    }
}

impl Group {
    pub(crate) fn begin_barrier(&self) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let call = self.call("barrier".to_owned(), None)?;
        Ok(move || {
            let _turn = call.turn();
            call.open(&[], |_| Bytes::default()).map(drop)
        })
    }

    pub(crate) fn begin_all_reduce(
        &self,
        array: &Array,
        how: Reduce,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (call, array) =
            (self.call(format!("all_reduce ({how:?}) of {array:?}"), None)?, array.clone());
        Ok(move || {
            let (group, length, kind) = (&call.group, array.bytes.len(), array.element_type);
            let bytes =
                if let Some(bytes) = call.on_gpu(Operation::AllReduce(how), &array, length)? {
                    bytes
                } else if reduces_whole(group.size(), length) {
                    kind.reduce(&bodies(call.open(&[], |_| array.bytes.clone())?), how)
                } else {
                    let slices = call.open(&[], |peer| {
                        array.bytes.slice(slice_of(peer, group.size(), length, kind.size()))
                    })?;
                    let (reduced, key) =
                        (kind.reduce(&bodies(slices), how), group.key(RESULT, call.number, 0));
                    (0..group.size()).try_for_each(|peer| {
                        group.post(peer, key, Bytes::default(), reduced.clone())
                    })?;
                    Bytes::concat(
                        group
                            .take(None, key, &|| call.describe())?
                            .iter()
                            .map(|message| &message.body[..]),
                    )
                };
            Ok(array.like(array.shape.clone(), bytes))
        })
    }

    pub(crate) fn begin_broadcast(
        &self,
        array: &Array,
        root: usize,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let problem = (root >= self.size()).then(|| format!("the group has {} ranks", self.size()));
        let (call, array) =
            (self.call(format!("broadcast from {root} of {array:?}"), problem)?, array.clone());
        Ok(move || {
            let own =
                if call.group.rank() == root { array.bytes.clone() } else { Bytes::default() };
            let bytes = match call.on_gpu(Operation::Broadcast(root), &array, array.bytes.len())? {
                Some(bytes) => bytes,
                None => call.open(&[], |_| own.clone())?.swap_remove(root).body,
            };
            Ok(array.like(array.shape.clone(), bytes))
        })
    }

    pub(crate) fn begin_all_gather(
        &self,
        array: &Array,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (call, array) = (self.call(format!("all_gather of {array:?}"), None)?, array.clone());
        Ok(move || {
            let size = call.group.size();
            let bytes = match call.on_gpu(Operation::AllGather, &array, size * array.bytes.len())? {
                Some(bytes) => bytes,
                None => joined(&bodies(call.open(&[], |_| array.bytes.clone())?)),
            };
            Ok(array.like(with_rows(&array, size * array.shape.first().unwrap_or(&1)), bytes))
        })
    }

    pub(crate) fn begin_reduce_scatter(
        &self,
        array: &Array,
        how: Reduce,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (size, array) = (self.size(), array.clone());
        let call = self.call(
            format!("reduce_scatter ({how:?}) of {array:?}"),
            splits(&array, None, size).err(),
        )?;
        Ok(move || {
            let each = array.bytes.len() / size;
            let bytes = match call.on_gpu(Operation::ReduceScatter(how), &array, each)? {
                Some(bytes) => bytes,
                None => array.element_type.reduce(
                    &bodies(
                        call.open(&[], |peer| array.bytes.slice(peer * each..(peer + 1) * each))?,
                    ),
                    how,
                ),
            };
            Ok(array.like(with_rows(&array, array.shape[0] / size), bytes))
        })
    }

    pub(crate) fn begin_alltoall_single(
        &self,
        array: &Array,
        in_splits: Option<&[usize]>,
        out_splits: Option<&[usize]>,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (size, array, row_shape) =
            (self.size(), array.clone(), array.shape.get(1..).unwrap_or_default());
        let sent = splits(&array, in_splits, size).and_then(|sent| match out_splits {
            Some(expected) if expected.len() != size => {
                Err(format!("out_split_sizes {expected:?} must have {size} entries"))
            }
            _ => Ok(sent),
        });
        let call = self.call(
            format!("alltoall_single of {} rows of {row_shape:?}", array.element_type),
            sent.clone().err(),
        )?;
        let numbers = [&sent.unwrap_or_default(), out_splits.unwrap_or_default()].concat();
        let row_bytes = row_shape.iter().product::<usize>() * array.element_type.size();
        Ok(move || {
            let (_turn, group) = (call.turn(), &call.group);
            let pieces = |rows: &mut dyn Iterator<Item = usize>| -> Vec<Range<usize>> {
                rows.scan(0, |start, rows| {
                    Some(std::mem::replace(start, *start + rows * row_bytes)..*start)
                })
                .collect()
            };
            let (sent, nccl) =
                (pieces(&mut numbers.iter().copied().take(size)), group.shared.nccl.as_ref());
            let openings = call.open(&numbers, |peer| {
                array.bytes.slice(if nccl.is_some() { 0..0 } else { sent[peer].clone() })
            })?;
            check_splits(group.ranks(), &openings)?;
            let rows = || openings.iter().map(|opening| opening.numbers[group.rank()]);
            let (shape, received) = (with_rows(&array, rows().sum()), pieces(&mut rows()));
            let bytes = match nccl {
                Some(nccl) => call.run(
                    &nccl.all,
                    Operation::Exchange(&sent, &received),
                    &array,
                    received[size - 1].end,
                )?,
                None => joined(&bodies(openings)),
            };
            Ok(array.like(shape, bytes))
        })
    }

    /// Gives each member its entry of `parts`, over host memory, and returns what each has given.
    #[doc(hidden)]
    pub fn exchange(&self, what: &str, part: impl Fn(usize) -> Bytes) -> Result<Vec<Bytes>> {
        let call = self.call(what.to_owned(), None)?;
        let _turn = call.turn();
        call.open(&[], part).map(bodies)
    }

    /// On NCCL, sums so many floats at an address of the group's GPU over the members, in place.
    #[doc(hidden)]
    pub fn sum_on_gpu(&self, address: u64, floats: usize) -> Result<()> {
        let call = self.call(format!("the sum of {floats} gradients on GPUs"), None)?;
        let (_turn, nccl) = (
            call.turn(),
            self.shared.nccl.as_ref().ok_or_else(|| failure("the group has no GPU"))?,
        );
        call.open(&[], |_| Bytes::default())?;
        nccl.all.sum_in_place(address, floats, &self.watch(&|| call.describe()))
    }
}

fn with_rows(array: &Array, rows: usize) -> Vec<usize> {
    [&[rows], array.shape.get(1..).unwrap_or_default()].concat()
}

/// The rows for each rank, or why the array cannot be cut so.
fn splits(array: &Array, given: Option<&[usize]>, size: usize) -> Result<Vec<usize>, String> {
    let rows = *array.shape.first().ok_or("an array with no dimension has no rows to share out")?;
    let total =
        |given: &[usize]| given.iter().try_fold(0, |sum: usize, rows| sum.checked_add(*rows));
    match given {
        None if rows.is_multiple_of(size) => Ok(vec![rows / size; size]),
        None => Err(format!("{rows} row(s) do not split evenly among {size} ranks")),
        Some(given) if given.len() == size && total(given) == Some(rows) => Ok(given.to_vec()),
        Some(given) => {
            Err(format!("in_split_sizes {given:?} must have {size} entries that add up to {rows}"))
        }
    }
}

/// Each rank's numbers are the rows that it sends to each, and perhaps those that it expects.
fn check_splits(ranks: &[usize], openings: &[Opening]) -> Result<()> {
    for (to, receiver) in openings.iter().enumerate() {
        for (from, expected) in receiver.numbers[ranks.len()..].iter().enumerate() {
            let (sent, sender, receiver) = (openings[from].numbers[to], ranks[from], ranks[to]);
            if sent != *expected {
                return Err(failure(format!(
                    "the ranks disagree on the split sizes of alltoall_single: rank {sender} sends {sent} row(s) to rank {receiver}, but rank {receiver} expects {expected}"
                )));
            }
        }
    }
    Ok(())
}
