//! The calls that all members of a group make together.
//!
//! Each `begin_` function numbers its call at once, and returns the work that is left, which may
//! then run on another thread.

use std::ops::Range;

use oxteam_base::Result;

use super::call::{Call, Handshake};
use super::{Group, REDUCED_SLICE};
use crate::array::{Array, ElementType, Reduce};
use crate::bytes::Bytes;
use crate::error::collective_error;
use crate::nccl::{Communicator, Operation};

/// Up to this many bytes from all peers together, each rank reduces whole arrays, in one exchange.
/// Beyond it each reduces a slice, and a second exchange spreads the results.
const WHOLE_BYTES: usize = 128 << 10;

/// Whether each of `size` ranks should reduce the whole of an array of this many bytes.
pub(super) fn reduces_whole(size: usize, bytes: usize) -> bool {
    size <= 2 || (size - 1) * bytes <= WHOLE_BYTES
}

/// The part of an array of `bytes` that `rank` reduces, where an element has `element` bytes.
pub(super) fn slice_of(rank: usize, size: usize, bytes: usize, element: usize) -> Range<usize> {
    let border =
        |rank: usize| ((bytes / element) as u128 * rank as u128 / size as u128) as usize * element;
    border(rank)..border(rank + 1)
}

pub(super) fn joined(parts: &[Bytes]) -> Bytes {
    Bytes::concat(parts.iter().map(|part| &part[..]))
}

impl Call {
    /// If the group is on NCCL, makes the whole call there, and returns its `length` bytes.
    fn on_nccl(&self, operation: Operation, array: &Array, length: usize) -> Result<Option<Bytes>> {
        if self.group.shared.nccl.is_none() {
            return Ok(None);
        }
        self.handshake(&[], |_| Bytes::default())?;
        self.through_gpu(operation, array, length).map(Some)
    }

    fn through_gpu(&self, operation: Operation, array: &Array, length: usize) -> Result<Bytes> {
        let bytes = Communicator::staging_bytes(array.bytes.len(), length);
        self.on_gpu(bytes, |nccl, with| nccl.run(operation, array, length, with))
    }

    /// An all-reduce over host memory, as a reduce-scatter and then an all-gather.
    fn reduce_by_slices(&self, array: &Array, how: Reduce) -> Result<Bytes> {
        let (group, of) = (&self.group, array.element_type);
        let slice = |peer| slice_of(peer, group.size(), array.bytes.len(), of.size());
        let reduced = of.reduce(&self.exchange(|peer| array.bytes.slice(slice(peer)))?, how);
        let key = group.key(REDUCED_SLICE, self.number, 0);
        for peer in 0..group.size() {
            group.post(peer, key, Bytes::default(), reduced.clone())?;
        }
        let messages = group.take(None, key, &|| self.describe())?;
        Ok(Bytes::concat(messages.iter().map(|message| &message.body[..])))
    }
}

impl Group {
    pub(super) fn begin_barrier(&self) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let call = self.call("barrier".to_owned(), None)?;
        Ok(move || call.exchange(|_| Bytes::default()).map(drop))
    }

    pub(super) fn begin_all_reduce(
        &self,
        array: &Array,
        how: Reduce,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let call = self.call(format!("all_reduce ({how:?}) of {array:?}"), None)?;
        let (array, length) = (array.clone(), array.bytes.len());
        Ok(move || {
            let bytes = match call.on_nccl(Operation::AllReduce(how), &array, length)? {
                Some(bytes) => bytes,
                None if reduces_whole(call.group.size(), length) => {
                    array.element_type.reduce(&call.exchange(|_| array.bytes.clone())?, how)
                }
                None => call.reduce_by_slices(&array, how)?,
            };
            Ok(array.with_bytes(bytes))
        })
    }

    pub(super) fn begin_broadcast(
        &self,
        array: &Array,
        root: usize,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let problem = (root >= self.size()).then(|| format!("the group has {} ranks", self.size()));
        let call = self.call(format!("broadcast from {root} of {array:?}"), problem)?;
        let own = if self.rank() == root { array.bytes.clone() } else { Bytes::default() };
        let array = array.clone();
        Ok(move || {
            let bytes = match call.on_nccl(Operation::Broadcast(root), &array, array.bytes.len())? {
                Some(bytes) => bytes,
                None => call.exchange(|_| own.clone())?.swap_remove(root),
            };
            Ok(array.with_bytes(bytes))
        })
    }

    pub(super) fn begin_all_gather(
        &self,
        array: &Array,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let call = self.call(format!("all_gather of {array:?}"), None)?;
        let (array, size) = (array.clone(), self.size());
        Ok(move || {
            let bytes =
                match call.on_nccl(Operation::AllGather, &array, size * array.bytes.len())? {
                    Some(bytes) => bytes,
                    None => joined(&call.exchange(|_| array.bytes.clone())?),
                };
            Ok(array.with_rows(size * array.shape.first().unwrap_or(&1), bytes))
        })
    }

    pub(super) fn begin_reduce_scatter(
        &self,
        array: &Array,
        how: Reduce,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (array, size) = (array.clone(), self.size());
        let problem = splits(&array, None, size).err();
        let call = self.call(format!("reduce_scatter ({how:?}) of {array:?}"), problem)?;
        Ok(move || {
            let each = array.bytes.len() / size;
            let share = |peer| array.bytes.slice(peer * each..(peer + 1) * each);
            let bytes = match call.on_nccl(Operation::ReduceScatter(how), &array, each)? {
                Some(bytes) => bytes,
                None => array.element_type.reduce(&call.exchange(share)?, how),
            };
            Ok(array.with_rows(array.shape[0] / size, bytes))
        })
    }

    pub(super) fn begin_alltoall_single(
        &self,
        array: &Array,
        in_splits: Option<&[usize]>,
        out_splits: Option<&[usize]>,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (of, row_shape, size) = (array.element_type, array.row_shape(), self.size());
        let sent = splits(array, in_splits, size).and_then(|sent| match out_splits {
            Some(expected) if expected.len() != size => {
                Err(format!("out_split_sizes {expected:?} must have {size} entries"))
            }
            _ => Ok(sent),
        });
        let signature = format!("alltoall_single of {of} rows of {row_shape:?}");
        let call = self.call(signature, sent.clone().err())?;
        let sent = sent.unwrap_or_default();
        let numbers = [&sent, out_splits.unwrap_or_default()].concat();
        let (array, row_bytes) = (array.clone(), row_shape.iter().product::<usize>() * of.size());
        Ok(move || {
            let (group, sent) = (&call.group, byte_ranges(&sent, row_bytes));
            let handshakes = call.handshake(&numbers, |peer| match group.shared.nccl {
                Some(_) => Bytes::default(),
                None => array.bytes.slice(sent[peer].clone()),
            })?;
            check_splits(group.ranks(), &handshakes)?;
            let rows: Vec<_> = handshakes.iter().map(|each| each.numbers[group.rank()]).collect();
            let bytes = if group.shared.nccl.is_some() {
                let received = byte_ranges(&rows, row_bytes);
                let (operation, length) =
                    (Operation::AllToAll(&sent, &received), received[size - 1].end);
                call.through_gpu(operation, &array, length)?
            } else {
                Bytes::concat(handshakes.iter().map(|handshake| &handshake.body[..]))
            };
            Ok(array.with_rows(rows.iter().sum(), bytes))
        })
    }

    /// An all-to-all over host memory. It sends each member its `part`, and returns what came.
    #[doc(hidden)]
    pub fn exchange(&self, what: &str, part: impl Fn(usize) -> Bytes) -> Result<Vec<Bytes>> {
        self.call(what.to_owned(), None)?.exchange(part)
    }

    /// On NCCL, sums this many floats at an address on the group's GPU over the members, in place.
    #[doc(hidden)]
    pub fn sum_on_gpu(&self, address: u64, floats: usize) -> Result<()> {
        let call = self.call(format!("the sum of {floats} gradients on GPUs"), None)?;
        let (sum, buffers) = (Operation::AllReduce(Reduce::Sum), [(address, 4 * floats); 2]);
        call.handshake(&[], |_| Bytes::default())?;
        call.on_gpu(0, |nccl, (_, watchdog)| nccl.call(sum, ElementType::F32, buffers, watchdog))
    }
}

/// The number of rows for each rank, or why the array cannot be split in that way.
fn splits(array: &Array, given: Option<&[usize]>, size: usize) -> Result<Vec<usize>, String> {
    let rows = *array.shape.first().ok_or("an array with no dimension has no rows to share out")?;
    let total = |given: &[usize]| given.iter().copied().try_fold(0, usize::checked_add);
    match given {
        None if rows.is_multiple_of(size) => Ok(vec![rows / size; size]),
        None => Err(format!("{rows} row(s) do not split evenly among {size} ranks")),
        Some(given) if given.len() == size && total(given) == Some(rows) => Ok(given.to_vec()),
        Some(given) => {
            Err(format!("in_split_sizes {given:?} must have {size} entries that add up to {rows}"))
        }
    }
}

/// Where parts with these numbers of rows lie, if they follow one another.
fn byte_ranges(rows: &[usize], row_bytes: usize) -> Vec<Range<usize>> {
    let mut end = 0;
    let next = |rows: &usize| {
        end += rows * row_bytes;
        end - rows * row_bytes..end
    };
    rows.iter().map(next).collect()
}

/// A rank's numbers are the rows that it sends to each member, and then, if it was given
/// `out_split_sizes`, those that it expects from each.
fn check_splits(ranks: &[usize], handshakes: &[Handshake]) -> Result<()> {
    for (to, receiver) in handshakes.iter().enumerate() {
        for (from, expected) in receiver.numbers[ranks.len()..].iter().enumerate() {
            let (sent, sender, receiver) = (handshakes[from].numbers[to], ranks[from], ranks[to]);
            if sent != *expected {
                return Err(collective_error(format!(
                    "the ranks disagree on the split sizes of alltoall_single: rank {sender} sends {sent} row(s) to rank {receiver}, but rank {receiver} expects {expected}"
                )));
            }
        }
    }
    Ok(())
}
