//! `merge_by_lineid`: rows with one instance id become one row.

use std::collections::HashMap;
use std::sync::Arc;

use oxteam_base::{Batch, Dtype, Result, Tensor};
use xxhash_rust::xxh64::xxh64;

use super::rows::{self, PackedRow, UnpackOptions};
use super::{Loaded, Store};
use crate::bad_rows::{BadRows, Tally};
use crate::error::{RowError, quote};
use crate::order::Ranks;
use crate::schema::Schema;

impl Loaded {
    /// Brings the rows of each ins_id to one rank, and merges them. A merged row takes the position
    /// of its first member. The members of a group that cannot be merged are bad rows.
    pub fn merge(&mut self, ranks: Option<&Ranks>, bad_rows: &BadRows) -> Result<()> {
        let BadRows { schema, cancel, .. } = bad_rows;
        if let (Some(ranks), false) = (ranks, self.has_all_rows) {
            let by_id = |_, row: PackedRow| (xxh64(row.ins_id(), 0) % ranks.size as u64) as usize;
            self.redistribute(schema.slots().len(), ranks, cancel, by_id)?;
        }
        let (store, mut first_members) = (&*self.store, HashMap::new());
        let mut members: Vec<(usize, usize)> = (0..store.addresses.len())
            .map(|row| (*first_members.entry(store.row(row).ins_id()).or_insert(row), row))
            .collect();
        drop(first_members);
        members.sort_unstable();

        let (mut new, mut used) = (Store::default(), 0);
        let (mut group, mut merged) = (Batch::new(schema.slots()), Batch::new(schema.slots()));
        let options = UnpackOptions { texts: [true; 2], first_number: 0, permuted: &[] };
        for members in members.chunk_by(|a, b| a.0 == b.0) {
            cancel.check()?;
            group.reset(0);
            rows::unpack(members.iter().map(|(_, row)| [store.row(*row); 2]), &options, &mut group);
            if let Err(error) = merge_group(schema, &group, &mut merged) {
                let (ins_id, errors) =
                    (group.ins_ids.get(0).to_vec(), vec![Some(error); members.len()]);
                bad_rows.remove_from(&mut group, &errors, |_| ins_id.clone())?;
            } else {
                new.addresses.push(rows::pack(&merged, 0, &mut new.arenas)?);
                (new.rows, used) = (new.rows + 1, used + members.len() as u64 - 1);
            }
        }
        self.store = Arc::new(new);
        self.tally.add(&Tally {
            used,
            skipped_by_reason: bad_rows.skipped_by_reason(),
            ..Tally::default()
        });
        Ok(())
    }
}

/// A variable-length slot comes from the one member that has values, and a fixed-width slot from
/// the last member that is not all zeros. Everything else comes from the first member.
fn merge_group(schema: &Schema, group: &Batch, merged: &mut Batch) -> Result<(), RowError> {
    let (size, ins_id) = (schema.desc.merge_size, group.ins_ids.get(0));
    if size > 0 && group.rows() != size {
        let reason = format!("expected {size} rows with each ins_id, as dataset.merge_size says");
        return Err(RowError::new(reason, format!("{} with {}", group.rows(), quote(ins_id))));
    }
    merged.reset(0);
    merged.origins.push(group.origins[0]);
    merged.ins_ids.push(ins_id);
    merged.contents.push(group.contents.get(0));
    for field in schema.batch_fields() {
        let column = &group.columns[field.column];
        // Files made for PaddlePaddle, which refuses empty slots, hold a single 0 instead.
        let has_values = |row: &usize| {
            let count = column.row_range(*row).len();
            !is_zeros(column, *row) || (field.width.is_none() && count > 1)
        };
        let mut holders = (0..group.rows()).rev().filter(has_values);
        let holder = holders.next().unwrap_or(0);
        if field.width.is_none() && holders.next().is_some() {
            let reason = field.expectation("values in only one of the rows that are merged");
            return Err(RowError::new(reason, format!("them in several with {}", quote(ins_id))));
        }
        for index in field.columns() {
            merged.columns[index].push_row_of(&group.columns[index], holder);
        }
    }
    Ok(())
}

fn is_zeros(column: &Tensor, row: usize) -> bool {
    match column.dtype() {
        Dtype::F32 => column.floats()[column.row_range(row)].iter().all(|x| *x == 0.0),
        _ => column.ids()[column.row_range(row)].iter().all(|id| *id == 0),
    }
}
