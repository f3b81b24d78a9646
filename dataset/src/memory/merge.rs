//! `merge_by_lineid`: rows with one instance id become one row.

use std::collections::HashMap;

use oxteam_base::{Batch, Dtype, Result, Tensor};

use super::arenas::{Arenas, Place};
use super::rows::{self, Packed, Wanted};
use crate::Schema;
use crate::bad_rows::BadRows;
use crate::complaint::{Complaint, quote};
use crate::field::Kind;

/// The merged rows, in the order of their first members, and the number of those members. The
/// members of a group that cannot be merged are bad rows.
pub(super) fn merge(
    schema: &Schema,
    arenas: &Arenas,
    places: &[Place],
    bad_rows: &BadRows<'_>,
) -> Result<(Arenas, Vec<Place>, u64)> {
    let packed = |row: usize| Packed(arenas.get(places[row]));
    let mut first_members = HashMap::new();
    let mut members: Vec<(usize, usize)> = (0..places.len())
        .map(|row| (*first_members.entry(packed(row).ins_id()).or_insert(row), row))
        .collect();
    drop(first_members);
    members.sort_unstable();

    let (mut merged_arenas, mut merged_places, mut used) = (Arenas::default(), Vec::new(), 0);
    let (mut group, mut merged) = (Batch::new(schema.slots()), Batch::new(schema.slots()));
    for members in members.chunk_by(|a, b| a.0 == b.0) {
        bad_rows.cancel.check()?;
        group.reset(0);
        let wanted = Wanted { texts: [true; 2], first_number: 0, borrowed: &[] };
        rows::unpack(members.iter().map(|(_, row)| [packed(*row); 2]), &wanted, &mut group);
        match unite(schema, &group, &mut merged) {
            Ok(()) => {
                merged_places.push(rows::pack(&merged, 0, &mut merged_arenas)?);
                used += members.len() as u64;
            }
            Err(complaint) => {
                let ins_id = group.ins_ids.get(0).to_vec();
                bad_rows
                    .sift(&mut group, &vec![Some(complaint); members.len()], |_| ins_id.clone())?;
            }
        }
    }
    Ok((merged_arenas, merged_places, used))
}

/// A slot of any length comes from the one member that has values, and one of fixed width from
/// the last that has more than zeros. The rest is the first member's.
fn unite(schema: &Schema, group: &Batch, merged: &mut Batch) -> Result<(), Complaint> {
    let (size, ins_id) = (schema.desc.merge_size, group.ins_ids.get(0));
    if size > 0 && group.rows() != size {
        let reason = format!("expected {size} rows with each ins_id, as dataset.merge_size says");
        return Err(Complaint::new(reason, format!("{} with {}", group.rows(), quote(ins_id))));
    }
    merged.reset(0);
    merged.origins.push(group.origins[0]);
    merged.ins_ids.push(ins_id);
    merged.contents.push(group.contents.get(0));
    for field in schema.fields.iter().filter(|field| field.kind != Kind::Skip) {
        let column = &group.columns[field.column];
        // Files made for PaddlePaddle, which refuses empty slots, hold a single 0 instead.
        let has_values = |row: &usize| {
            let count = column.row_range(*row).len();
            !is_zeros(column, *row) || (field.width.is_none() && count > 1)
        };
        let mut givers = (0..group.rows()).rev().filter(has_values);
        let giver = givers.next().unwrap_or(0);
        if field.width.is_none() && givers.next().is_some() {
            let reason = field.expectation("values in only one of the rows that are merged");
            return Err(Complaint::new(reason, format!("them in several with {}", quote(ins_id))));
        }
        for index in field.column..=field.column + usize::from(field.weighted) {
            merged.columns[index].push_row_of(&group.columns[index], giver);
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
