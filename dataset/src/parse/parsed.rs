//! Rows that were parsed before they were cut into batches, as those of the cache are.

use oxteam_base::Batch;
use serde::{Deserialize, Serialize};

use super::block::{Content, RawRow};
use super::{Run, TILE};
use crate::error::RowError;

/// What is known of a row beyond its values. Only a row that messages may quote has one.
#[derive(Deserialize, Serialize)]
pub(crate) struct Remark {
    /// The row's index in its block.
    pub row: u32,
    pub text: Vec<u8>,
    pub is_blank: bool,
    pub error: Option<RowError>,
}

/// Appends rows of blocks with [`Content::Parsed`], which the batch has the origins of.
pub(super) fn append(runs: &[Run<'_>], batch: &mut Batch, errors: &mut [Option<RowError>]) {
    let mut first = 0;
    for (block, run) in runs {
        let Content::Parsed(remarks) = &block.content else { continue };
        let from = remarks.partition_point(|remark| (remark.row as usize) < run.start);
        for remark in remarks[from..].iter().take_while(|it| (it.row as usize) < run.end) {
            errors[first + remark.row as usize - run.start].clone_from(&remark.error);
        }
        first += run.len();
    }
    for runs in runs.chunks(TILE) {
        for (index, column) in batch.columns.iter_mut().enumerate() {
            for (block, run) in runs {
                column.push_rows_of(&block.buffers.parsed.columns[index], run.clone());
            }
        }
    }
    for (block, run) in runs {
        let Batch { ins_ids, contents, .. } = &block.buffers.parsed;
        for (to, from) in [(&mut batch.ins_ids, ins_ids), (&mut batch.contents, contents)] {
            if !from.ends.is_empty() {
                run.clone().for_each(|row| to.push(from.get(row)));
            }
        }
    }
}

impl<'a> RawRow<'a> {
    pub(super) fn remark(self) -> Option<&'a Remark> {
        let Content::Parsed(remarks) = &self.block.content else { return None };
        let found = remarks.binary_search_by_key(&self.span.start, |remark| remark.row);
        found.ok().map(|index| &remarks[index])
    }
}
