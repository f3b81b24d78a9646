//! Sends and receives between two members.
//!
//! The receiver acknowledges each send, so both learn of a mismatch, and a sender cannot run ahead.

use std::sync::atomic::Ordering;

use oxteam_base::{Error, Result};

use super::{ACKNOWLEDGEMENT, GpuCall, GpuWork, Group, SEND, TURN_OF_TRANSFER};
use crate::array::{Array, ElementType};
use crate::bytes::Bytes;
use crate::error::collective_error;
use crate::nccl::Operation;
use crate::transport::Message;

/// The shape that a receiver expects of an array. `None` allows any.
type Shape = Option<Vec<usize>>;

/// One side of a send and its receive.
struct Transfer {
    group: Group,
    peer: usize,
    /// Its position among the transfers between these two members in this direction.
    number: u64,
    sending: bool,
}

impl Group {
    fn transfer(&self, peer: usize, sending: bool) -> Result<Transfer> {
        self.check_alive().and_then(|()| self.shared.endpoint.check())?;
        if peer >= self.size() || peer == self.rank() {
            let (rank, size) = (self.rank(), self.size());
            return Err(Error::config(format!(
                "the peer must be another of the group's {size} ranks than {rank}, not {peer}"
            )));
        }
        let number =
            self.shared.transfers[peer][usize::from(sending)].fetch_add(1, Ordering::Relaxed);
        Ok(Transfer { group: self.clone(), peer, number, sending })
    }

    pub(super) fn begin_send_list(
        &self,
        arrays: &[Array],
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let (transfer, arrays) = (self.transfer(peer, true)?, arrays.to_vec());
        Ok(move || transfer.send(&arrays))
    }

    pub(super) fn begin_send(
        &self,
        array: &Array,
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<()> + use<>> {
        self.begin_send_list(std::slice::from_ref(array), peer)
    }

    pub(super) fn begin_recv(
        &self,
        of: ElementType,
        shape: Option<&[usize]>,
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (transfer, shapes) = (self.transfer(peer, false)?, [shape.map(<[usize]>::to_vec)]);
        Ok(move || Ok(transfer.receive(of, Some(&shapes))?.remove(0)))
    }

    pub(super) fn begin_recv_list(
        &self,
        of: ElementType,
        shapes: Option<&[&[usize]]>,
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<Vec<Array>> + use<>> {
        let shapes: Option<Vec<Shape>> =
            shapes.map(|shapes| shapes.iter().map(|shape| Some(shape.to_vec())).collect());
        let transfer = self.transfer(peer, false)?;
        Ok(move || transfer.receive(of, shapes.as_deref()))
    }
}

impl Transfer {
    fn describe(&self) -> String {
        let verb = if self.sending { "send" } else { "recv" };
        format!("{verb} number {} between them on {}", self.number + 1, self.group.shared.name)
    }

    fn is_on_nccl(&self) -> bool {
        self.group.shared.nccl.is_some()
    }

    /// On NCCL, does [`GpuCall::run`]. Both sides must have arrived.
    fn on_gpu(&self, bytes: usize, work: impl GpuWork<()>) -> Result<()> {
        if !self.is_on_nccl() {
            return Ok(());
        }
        let (group, own, peer) = (&self.group, self.group.rank(), self.peer);
        let goes_down = self.sending == (peer < own);
        let key = (TURN_OF_TRANSFER + u64::from(goes_down), self.number);
        let members = &[own.min(peer), own.max(peer)];
        GpuCall { group, members, key, describe: &|| self.describe() }.run(bytes, work)
    }

    fn post(&self, kind: u64, index: u64, header: Bytes, body: Bytes) -> Result<()> {
        self.group.post(self.peer, self.group.key(kind, self.number, index), header, body)
    }

    fn take(&self, kind: u64, index: u64) -> Result<Message> {
        let key = self.group.key(kind, self.number, index);
        Ok(self.group.take(Some(self.peer), key, &|| self.describe())?.remove(0))
    }

    /// The first message lists each array's type, number of dimensions and shape. Over host memory,
    /// a message for each array follows. On NCCL the arrays follow the acknowledgement.
    fn send(&self, arrays: &[Array]) -> Result<()> {
        let mut layout = Vec::new();
        for array in arrays {
            layout.extend([array.element_type as usize, array.shape.len()]);
            layout.extend(&array.shape);
        }
        self.post(SEND, 0, layout.into(), Bytes::default())?;
        if !self.is_on_nccl() {
            for (array, index) in arrays.iter().zip(1..) {
                self.post(SEND, index, Bytes::default(), array.bytes.clone())?;
            }
        }
        let mismatch = self.take(ACKNOWLEDGEMENT, 0)?.header;
        if !mismatch.is_empty() {
            return Err(collective_error(String::from_utf8_lossy(&mismatch)));
        }

        self.on_gpu(most_bytes(arrays).next_multiple_of(256), |nccl, with| {
            let send = |array| nccl.run(Operation::Send(self.peer), array, 0, with).map(drop);
            arrays.iter().try_for_each(send)
        })
    }

    /// Without `shapes`, any number of arrays of type `of` will do.
    fn receive(&self, of: ElementType, shapes: Option<&[Shape]>) -> Result<Vec<Array>> {
        let header = self.take(SEND, 0)?.header;
        let (mut layout, mut arrays) = (header.view::<usize>(), Vec::new());
        while let [element_type, dimensions, rest @ ..] = layout {
            let element_type = ElementType::ALL[*element_type];
            let bytes = match self.is_on_nccl() {
                true => Bytes::default(),
                false => self.take(SEND, arrays.len() as u64 + 1)?.body,
            };
            arrays.push(Array { element_type, shape: rest[..*dimensions].to_vec(), bytes });
            layout = &rest[*dimensions..];
        }
        let mismatch = self.mismatch(&arrays, of, shapes);
        let answer = mismatch.clone().unwrap_or_default().into_bytes();
        self.post(ACKNOWLEDGEMENT, 0, answer.into(), Bytes::default())?;
        if let Some(mismatch) = mismatch {
            return Err(collective_error(mismatch));
        }

        self.on_gpu(most_bytes(&arrays), |nccl, with| {
            arrays.iter_mut().try_for_each(|array| {
                let length = bytes_of(array);
                array.bytes = nccl.run(Operation::Receive(self.peer), array, length, with)?;
                Ok(())
            })
        })?;
        Ok(arrays)
    }

    /// The error's text, if the arrays that were sent are not those that the receiver expects.
    fn mismatch(
        &self,
        sent: &[Array],
        of: ElementType,
        shapes: Option<&[Shape]>,
    ) -> Option<String> {
        let fits =
            |(array, shape): (&Array, &Shape)| shape.as_ref().is_none_or(|it| *it == array.shape);
        let all_fit =
            |shapes: &[Shape]| shapes.len() == sent.len() && sent.iter().zip(shapes).all(fits);
        if sent.iter().all(|array| array.element_type == of) && shapes.is_none_or(all_fit) {
            return None;
        }
        let show = |shape: &Shape| match shape {
            Some(shape) => format!("{of} {shape:?}"),
            None => format!("{of} of any shape"),
        };
        let wanted = match shapes {
            Some(shapes) => shapes.iter().map(show).collect::<Vec<_>>().join(", "),
            None => format!("any arrays of {of}"),
        };
        let (sender, receiver) = (self.group.ranks()[self.peer], self.group.shared.endpoint.rank);
        let sent = sent.iter().map(|array| format!("{array:?}")).collect::<Vec<_>>().join(", ");
        Some(format!(
            "the ranks of {} disagree: rank {sender} sends ({sent}), but rank {receiver} expects ({wanted})",
            self.group.shared.name
        ))
    }
}

/// The size of an array, even of one whose bytes have yet to arrive.
fn bytes_of(array: &Array) -> usize {
    array.shape.iter().product::<usize>() * array.element_type.size()
}

fn most_bytes(arrays: &[Array]) -> usize {
    arrays.iter().map(bytes_of).max().unwrap_or(0)
}
