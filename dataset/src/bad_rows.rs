//! What makes a parsed row bad, and what becomes of bad rows.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use oxteam_base::{Batch, Dtype, Error, Origin, Result, Rule, Tensor};

use crate::field::Complaint;
use crate::{OnBadRow, Schema};

/// How many skipped rows of a pass are logged one by one.
const LOGGED: usize = 10;

/// One pass's judge of rows.
pub(crate) struct BadRows<'a> {
    schema: &'a Schema,
    files: Arc<[PathBuf]>,
    rules: &'a [(usize, Rule)],
    logged: AtomicUsize,
}

impl<'a> BadRows<'a> {
    pub fn new(schema: &'a Schema, files: Arc<[PathBuf]>, rules: &'a [(usize, Rule)]) -> Self {
        Self { schema, files, rules, logged: AtomicUsize::new(0) }
    }

    /// Keeps the row that was just appended to the batch's columns, or takes it back.
    #[inline]
    pub fn end_row(
        &self,
        parsed: Result<(), Complaint>,
        origin: Origin,
        batch: &mut Batch,
    ) -> Result<()> {
        match parsed {
            Ok(()) => batch.origins.push(origin),
            Err(complaint) => {
                self.reject(origin, &complaint)?;
                batch.truncate(batch.rows());
                batch.skipped += 1;
            }
        }
        Ok(())
    }

    /// Holds the batch to the model's rules: whole columns first, single rows only on a breach.
    pub fn enforce_rules(&self, batch: &mut Batch) -> Result<()> {
        let kept = |(slot, rule): &(usize, Rule)| {
            keeps(rule, batch.columns[*slot].floats(), batch.columns[*slot].ids())
        };
        if self.rules.iter().all(kept) {
            return Ok(());
        }
        let mut keep = vec![true; batch.rows()];
        for (row, keep) in keep.iter_mut().enumerate() {
            let broken = |(slot, rule): &(usize, Rule)| {
                let found = breach(rule, &batch.columns[*slot], row)?;
                Some(format!(
                    "slot `{}`: expected {}, found {found}",
                    self.schema.slots()[*slot].name,
                    describe(rule)
                ))
            };
            if let Some(complaint) = self.rules.iter().find_map(broken) {
                self.reject(batch.origins[row], &complaint)?;
                *keep = false;
                batch.skipped += 1;
            }
        }
        batch.retain(&keep);
        Ok(())
    }

    /// A row's file and line, or its position if it has no file.
    pub fn locate(&self, origin: Origin) -> String {
        match self.files.get(origin.file as usize) {
            Some(file) => format!("{}:{}", file.display(), origin.line),
            None => format!("row {}", origin.line),
        }
    }

    #[cold]
    fn reject(&self, origin: Origin, complaint: &str) -> Result<()> {
        if self.schema.desc.on_bad_row == OnBadRow::Fail {
            let advice = "fix the row, or set dataset.on_bad_row = \"skip\"";
            return Err(Error::data(format!("{}: {complaint}; {advice}", self.locate(origin))));
        }
        match self.logged.fetch_add(1, Ordering::Relaxed) {
            ..LOGGED => tracing::warn!("skipped {}: {complaint}", self.locate(origin)),
            LOGGED => tracing::warn!("further bad rows are only counted"),
            _ => {}
        }
        Ok(())
    }
}

/// Folds without stopping early, so that the loops vectorise.
fn keeps(rule: &Rule, floats: &[f32], ids: &[u64]) -> bool {
    fn all<T: Copy>(values: &[T], good: impl Fn(T) -> bool) -> bool {
        values.iter().fold(true, |all, value| all & good(*value))
    }
    match *rule {
        Rule::Finite => all(floats, f32::is_finite),
        Rule::Probability => all(floats, |x| (0.0..=1.0).contains(&x)) && all(ids, |id| id <= 1),
        Rule::Class(limit) | Rule::TableRow(_, limit) => {
            all(floats, |x| x >= 0.0 && x < limit as f32 && x.fract() == 0.0)
                && all(ids, |id| id < limit)
        }
    }
}

/// The row's first value that breaks the rule.
fn breach(rule: &Rule, column: &Tensor, row: usize) -> Option<String> {
    let range = column.row_range(row);
    if column.dtype() == Dtype::F32 {
        column.floats()[range].iter().find(|x| !keeps(rule, &[**x], &[])).map(f32::to_string)
    } else {
        column.ids()[range].iter().find(|id| !keeps(rule, &[], &[**id])).map(u64::to_string)
    }
}

fn describe(rule: &Rule) -> String {
    match rule {
        Rule::Finite => "a finite number".to_owned(),
        Rule::Probability => "a label from 0 to 1".to_owned(),
        Rule::Class(classes) => format!("a class from 0 to {}", classes - 1),
        Rule::TableRow(table, rows) => {
            format!(
                "an id below {rows}, the rows of table `{table}` (a table without `rows` takes any id)"
            )
        }
    }
}
