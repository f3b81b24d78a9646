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

    /// Rejects, in order, the rows that have a complaint or break one of the model's rules.
    /// The rules are tried on whole columns first, and on single rows only after a breach.
    pub fn sift(&self, batch: &mut Batch, complaints: &[Option<Complaint>]) -> Result<()> {
        let column = |slot: &usize| &batch.columns[*slot];
        let broken: Vec<_> = self
            .rules
            .iter()
            .filter(|(slot, rule)| !keeps(rule, column(slot).floats(), column(slot).ids()))
            .collect();
        if broken.is_empty() && complaints.iter().all(Option::is_none) {
            return Ok(());
        }
        let mut keep = Vec::new();
        for (row, complaint) in complaints.iter().enumerate() {
            let describe_breach = |(slot, rule): &&(usize, Rule)| {
                let (name, found) =
                    (&self.schema.slots()[*slot].name, breach(rule, column(slot), row)?);
                Some(format!("slot `{name}`: expected {}, found {found}", describe(rule)).into())
            };
            let complaint = complaint.clone().or_else(|| broken.iter().find_map(describe_breach));
            complaint
                .iter()
                .try_for_each(|complaint| self.reject(batch.origins[row], complaint))?;
            keep.push(complaint.is_none());
        }
        batch.retain(&keep);
        batch.skipped = keep.len() - batch.rows();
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
