//! Sends and receives between two members.
//!
//! The receiver answers each send, so both learn of a disagreement, and a sender cannot run ahead.

use std::sync::atomic::Ordering;

use oxteam_base::{Error, Result};

use crate::group::{Head, RECEIVED, SENT};
use crate::mailbox::Message;
use crate::nccl::{Operation, UniqueId};
use crate::{Array, Bytes, ElementType, Group, failure};

/// What a receiver demands of an array: its type, and its shape if that is known.
pub(crate) type Expected = (ElementType, Option<Vec<usize>>);

/// One send and its receive.
struct Transfer {
    group: Group,
    peer: usize,
    /// Among the pair's transfers in this direction.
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

    pub(crate) fn begin_send_list(
        &self,
        arrays: &[Array],
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let (transfer, arrays) = (self.transfer(peer, true)?, arrays.to_vec());
        Ok(move || transfer.send(&arrays))
    }

    pub(crate) fn begin_send(
        &self,
        array: &Array,
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<()> + use<>> {
        self.begin_send_list(std::slice::from_ref(array), peer)
    }

    pub(crate) fn begin_recv(
        &self,
        of: ElementType,
        shape: Option<&[usize]>,
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<Array> + use<>> {
        let (transfer, expected) =
            (self.transfer(peer, false)?, [(of, shape.map(<[usize]>::to_vec))]);
        Ok(move || Ok(transfer.receive(Some(&expected), of)?.remove(0)))
    }

    pub(crate) fn begin_recv_list(
        &self,
        of: ElementType,
        shapes: Option<&[&[usize]]>,
        peer: usize,
    ) -> Result<impl FnOnce() -> Result<Vec<Array>> + use<>> {
        let expected: Option<Vec<Expected>> =
            shapes.map(|shapes| shapes.iter().map(|shape| (of, Some(shape.to_vec()))).collect());
        let transfer = self.transfer(peer, false)?;
        Ok(move || transfer.receive(expected.as_deref(), of))
    }
}

impl Transfer {
    fn describe(&self) -> String {
        let verb = if self.sending { "send" } else { "recv" };
        format!("{verb} number {} between them on {}", self.number + 1, self.group.shared.name)
    }

    fn post(&self, kind: u64, lane: u64, head: Bytes, body: Bytes) -> Result<()> {
        self.group.post(self.peer, self.group.key(kind, self.number, lane), head, body)
    }

    fn take(&self, kind: u64, lane: u64) -> Result<Message> {
        Ok(self
            .group
            .take(Some(self.peer), self.group.key(kind, self.number, lane), &|| self.describe())?
            .remove(0))
    }

    /// The offer lists each array's type and shape. On NCCL its body is an id for the pair's link.
    fn send(&self, arrays: &[Array]) -> Result<()> {
        let link = self.group.shared.nccl.as_ref().map(|nccl| &nccl.pairs[self.peer][1]);
        let _turn = link.map(|link| link.turn(self.number));
        let id = link.filter(|link| !link.is_open()).map(|_| UniqueId::new()).transpose()?;
        let numbers = arrays.iter().flat_map(|array| {
            [array.element_type as usize, array.shape.len()].into_iter().chain(array.shape.clone())
        });
        let head = Head { signature: "", problem: "", numbers: numbers.collect() }.encode();
        self.post(SENT, 0, head, id.iter().flat_map(|id| id.0).collect::<Vec<u8>>().into())?;
        for (array, lane) in arrays.iter().zip(1..).filter(|_| link.is_none()) {
            self.post(SENT, lane, Bytes::default(), array.bytes.clone())?;
        }
        if let objection @ [_, ..] = &self.take(RECEIVED, 0)?.head[..] {
            return Err(failure(String::from_utf8_lossy(objection)));
        }
        let (Some(link), describe) = (link, || self.describe()) else { return Ok(()) };
        let watch = self.group.watch(&describe);
        id.into_iter().try_for_each(|id| link.open(id, (0, 2), &watch))?;
        arrays.iter().try_for_each(|array| {
            link.stage(Operation::Send(1), array.element_type, &array.bytes, 0, &watch).map(drop)
        })
    }

    /// Without `expected`, any number of arrays of type `of` will do.
    fn receive(&self, expected: Option<&[Expected]>, of: ElementType) -> Result<Vec<Array>> {
        let link = self.group.shared.nccl.as_ref().map(|nccl| &nccl.pairs[self.peer][0]);
        let _turn = link.map(|link| link.turn(self.number));
        let offer = self.take(SENT, 0)?;
        let (numbers, mut arrays) = (Head::decode(&offer.head).numbers, Vec::new());
        let mut rest = &numbers[..];
        while let [kind, dimensions, after @ ..] = rest {
            let bytes = if link.is_none() {
                self.take(SENT, arrays.len() as u64 + 1)?.body
            } else {
                Bytes::default()
            };
            arrays.push(Array {
                element_type: ElementType::ALL[*kind],
                shape: after[..*dimensions].to_vec(),
                bytes,
            });
            rest = &after[*dimensions..];
        }
        let objection = self.objection(&arrays, expected, of);
        self.post(
            RECEIVED,
            0,
            objection.clone().unwrap_or_default().into_bytes().into(),
            Bytes::default(),
        )?;
        objection.map_or(Ok(()), |objection| Err(failure(objection)))?;

        let (Some(link), describe) = (link, || self.describe()) else { return Ok(arrays) };
        let watch = self.group.watch(&describe);
        if !offer.body.is_empty() {
            link.open(UniqueId::from_bytes(&offer.body)?, (1, 2), &watch)?;
        }
        for array in &mut arrays {
            let length = array.shape.iter().product::<usize>() * array.element_type.size();
            array.bytes =
                link.stage(Operation::Receive(0), array.element_type, &[], length, &watch)?;
        }
        Ok(arrays)
    }

    fn objection(
        &self,
        arrays: &[Array],
        expected: Option<&[Expected]>,
        of: ElementType,
    ) -> Option<String> {
        let fits = |(array, (of, shape)): (&Array, &Expected)| {
            array.element_type == *of && shape.as_ref().is_none_or(|shape| *shape == array.shape)
        };
        let wanted = match expected {
            Some(expected)
                if expected.len() == arrays.len() && arrays.iter().zip(expected).all(fits) =>
            {
                return None;
            }
            None if arrays.iter().all(|array| array.element_type == of) => return None,
            Some(expected) => {
                let show = |(of, shape): &Expected| {
                    shape
                        .as_ref()
                        .map_or(format!("{of} of any shape"), |shape| format!("{of} {shape:?}"))
                };
                expected.iter().map(show).collect::<Vec<_>>().join(", ")
            }
            None => format!("any arrays of {of}"),
        };
        let (sender, receiver) =
            (self.group.ranks()[self.peer], self.group.ranks()[self.group.rank()]);
        let sent = arrays.iter().map(|array| format!("{array:?}")).collect::<Vec<_>>().join(", ");
        Some(format!(
            "the ranks of {} disagree: rank {sender} sends ({sent}), but rank {receiver} expects ({wanted})",
            self.group.shared.name
        ))
    }
}
