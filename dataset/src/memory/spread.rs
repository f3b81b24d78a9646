//! Sending rows in memory to other ranks.

use oxteam_base::{Cancel, Result};

use super::Loaded;
use super::arenas::Arenas;
use super::rows::Packed;
use crate::Ranks;

/// Rows travel in rounds of about this much from each rank, which bounds the messages' memory.
const ROUND_BYTES: usize = 32 << 20;

impl Loaded {
    /// Sends each row to its `target`, given its place and itself, and keeps those that arrive.
    pub(super) fn spread(
        &mut self,
        columns: usize,
        ranks: &Ranks,
        cancel: &Cancel,
        target: impl Fn(usize, Packed<'_>) -> usize,
    ) -> Result<()> {
        let (mut arenas, mut places) = (Arenas::default(), Vec::new());
        let mut rows =
            self.places.iter().map(|place| Packed(self.arenas.get(*place))).enumerate().peekable();
        loop {
            // Each part ends in a byte that says whether more rounds follow.
            let (mut parts, mut bytes) = (vec![Vec::new(); ranks.size], 0);
            while let Some((place, row)) = rows.next_if(|_| bytes < ROUND_BYTES) {
                let whole = row.whole(columns);
                parts[target(place, row)].extend_from_slice(whole);
                bytes += whole.len();
            }
            parts.iter_mut().for_each(|part| part.push(rows.peek().is_some().into()));
            let mut more = false;
            for mut part in ranks.peers.exchange("the global shuffle", parts, cancel)? {
                more |= part.pop() == Some(1);
                let mut rest = &part[..];
                while !rest.is_empty() {
                    let row = Packed(rest).whole(columns);
                    places.push(arenas.write(row.len(), |room| {
                        room[..row.len()].copy_from_slice(row);
                        row.len()
                    })?);
                    rest = &rest[row.len()..];
                }
            }
            if !more {
                break;
            }
        }
        (self.rows, self.arenas, self.places) = (places.len() as u64, arenas, places);
        Ok(())
    }
}
