//! Sending rows in memory to other ranks.

use std::sync::Arc;

use oxteam_base::{Cancel, Result};

use super::rows::PackedRow;
use super::{Loaded, Store};
use crate::order::{Permutation, Ranks, derive_key};
use crate::schema::Schema;

/// Each rank sends about this much in one round, which bounds the memory of the messages.
const ROUND_BYTES: usize = 32 << 20;

impl Loaded {
    /// Spreads the rows over all ranks, evenly and at random.
    pub fn shuffle_globally(
        &mut self,
        schema: &Schema,
        ranks: &Ranks,
        key: u64,
        cancel: &Cancel,
    ) -> Result<()> {
        self.global_shuffles += 1;
        let key = derive_key(key, ranks.rank as u64);
        let order = Permutation::new(self.store.addresses.len(), Some(key));
        let target = |index, _: PackedRow<'_>| (order.at(index) + ranks.rank) % ranks.size;
        self.redistribute(schema.slots().len(), ranks, cancel, target)
    }

    /// Sends each row to the rank that `target` picks, and keeps the rows that arrive.
    pub(super) fn redistribute(
        &mut self,
        columns: usize,
        ranks: &Ranks,
        cancel: &Cancel,
        target: impl Fn(usize, PackedRow<'_>) -> usize,
    ) -> Result<()> {
        let (mut new, mut unsent) = (Store::default(), 0..self.store.addresses.len());
        let mut more = true;
        while more {
            let (mut parts, mut bytes) = (vec![Vec::new(); ranks.size], 0);
            while bytes < ROUND_BYTES
                && let Some(index) = unsent.next()
            {
                let row = self.store.row(index);
                let whole = row.whole(columns);
                parts[target(index, row)].extend_from_slice(whole);
                bytes += whole.len();
            }
            // Each part ends in a byte that says whether its sender needs another round.
            parts.iter_mut().for_each(|part| part.push(u8::from(!unsent.is_empty())));
            more = false;
            for mut part in ranks.peers.exchange("the global shuffle", parts, cancel)? {
                more |= part.pop() == Some(1);
                let mut rest = &part[..];
                while !rest.is_empty() {
                    let row = PackedRow(rest).whole(columns);
                    new.addresses.push(new.arenas.write(row.len(), |room| {
                        room[..row.len()].copy_from_slice(row);
                        row.len()
                    })?);
                    rest = &rest[row.len()..];
                }
            }
        }
        self.store = Arc::new(Store { rows: new.addresses.len() as u64, ..new });
        Ok(())
    }
}
