//! What a stage's scope sends to its neighbours, and takes from them.
//!
//! A message is a list of 32-bit words. After the caller's own header, each tensor has the number of
//! its offsets, the number of its words (as two words, the low one first), the offsets and the words.

use bytemuck::{cast_slice, cast_slice_mut};
use oxteam_base::{Batch, Dtype, Origin, Result, Tensor};

use crate::exec::Scope;
use crate::graph::ValueId;

/// For the workers crate. The batch has rows, and both sides have plans from one partition.
#[doc(hidden)]
impl Scope {
    /// Appends what the next stage reads, once the forward half has run.
    pub fn pack_forward(&self, message: &mut Vec<u32>) -> Result<()> {
        self.pack(self.plan.cut_after.iter().flat_map(|cut| &cut.forward), message)
    }

    /// Fills a batch of a later stage. With no rows, there is nothing in the message.
    pub fn unpack_forward(batch: &mut Batch, rows: usize, mut message: &[u32]) {
        batch.origins.resize(rows, Origin::default());
        if rows > 0 {
            batch.columns.iter_mut().for_each(|column| unpack(&mut message, column));
        }
    }

    /// Appends what the stage before reads, once the backward half has run.
    pub fn pack_backward(&self, message: &mut Vec<u32>) -> Result<()> {
        let cut = self.plan.cut_before.iter();
        self.pack(cut.flat_map(|cut| cut.backward.iter().chain(&cut.shown)), message)
    }

    /// Takes the next stage's answer, before the backward half.
    pub fn unpack_backward(&mut self, mut message: &[u32]) -> Result<()> {
        for task in self.plan.received() {
            let floats = cast_slice(next_tensor(&mut message).1);
            self.backend.fill(task.buffer, floats)?;
        }
        self.received.iter_mut().for_each(|(_, value)| unpack(&mut message, value));
        Ok(())
    }

    fn pack<'a>(
        &self,
        ids: impl Iterator<Item = &'a ValueId>,
        message: &mut Vec<u32>,
    ) -> Result<()> {
        for id in ids {
            let tensor = self.read(*id)?;
            let offsets = tensor.offsets().unwrap_or_default();
            let words: &[u32] = match tensor.dtype() {
                Dtype::F32 => cast_slice(tensor.floats()),
                _ => cast_slice(tensor.ids()),
            };
            message.extend([
                offsets.len() as u32,
                words.len() as u32,
                (words.len() as u64 >> 32) as u32,
            ]);
            message.extend_from_slice(offsets);
            message.extend_from_slice(words);
        }
        Ok(())
    }
}

fn next_tensor<'a>(message: &mut &'a [u32]) -> (&'a [u32], &'a [u32]) {
    let (offsets, rest) = message[3..].split_at(message[0] as usize);
    let words;
    (words, *message) =
        rest.split_at((u64::from(message[2]) << 32 | u64::from(message[1])) as usize);
    (offsets, words)
}

fn unpack(message: &mut &[u32], tensor: &mut Tensor) {
    let (offsets, words) = next_tensor(message);
    offsets.clone_into(tensor.offsets_mut());
    if tensor.dtype() == Dtype::F32 {
        return cast_slice(words).clone_into(tensor.floats_mut());
    }
    // Ids in a message are aligned only to 32 bits.
    tensor.ids_mut().resize(words.len() / 2, 0);
    cast_slice_mut(tensor.ids_mut()).copy_from_slice(words);
}
