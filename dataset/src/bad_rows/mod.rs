//! Rows that cannot be used: failing on them, or skipping, counting and recording them.

mod rejects;
mod tally;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use oxteam_base::{Batch, Cancel, Error, Origin, Result};
use parking_lot::Mutex;

pub use self::rejects::Rejects;
pub use self::tally::Tally;
use crate::error::RowError;
use crate::features::MissingKeys;
use crate::files::DataFile;
use crate::schema::{OnBadRow, Schema};

/// How many skipped rows of a pass are logged one by one.
const LOGGED: usize = 10;

/// Applies `dataset.on_bad_row` during one pass.
pub(crate) struct BadRows<'a> {
    pub schema: &'a Schema,
    files: &'a [DataFile],
    /// An earlier pass has logged and written these rows, so this one only counts them.
    known: bool,
    /// The same, for only so many of the first files.
    pub known_files: u32,
    rejects: Option<&'a Rejects>,
    logged: AtomicUsize,
    by_reason: Mutex<BTreeMap<String, u64>>,
    /// The keys that the joins' tables lack, which are counted in the same passes.
    pub missing_keys: MissingKeys,
    pub cancel: Cancel,
}

impl<'a> BadRows<'a> {
    pub fn new(
        schema: &'a Schema,
        files: &'a [DataFile],
        rejects: Option<&'a Rejects>,
        known: bool,
        cancel: &Cancel,
    ) -> Self {
        let rejects = if known { None } else { rejects };
        let (logged, by_reason) = Default::default();
        Self {
            schema,
            files,
            known,
            known_files: 0,
            rejects,
            logged,
            by_reason,
            missing_keys: MissingKeys::new(schema),
            cancel: cancel.clone(),
        }
    }

    /// Removes the rows that have an error or break one of the model's rules, or fails on the
    /// first. Rules are tested on whole columns, and on single rows only if that fails.
    pub fn remove_from(
        &self,
        batch: &mut Batch,
        errors: &[Option<RowError>],
        text_of_row: impl Fn(usize) -> Vec<u8>,
    ) -> Result<()> {
        let broken = self.schema.broken_rules(batch);
        if broken.is_empty() && errors.iter().all(Option::is_none) {
            return Ok(());
        }
        let (mut keep, mut lines) = (Vec::new(), Vec::new());
        for (row, error) in errors.iter().enumerate() {
            let error =
                error.clone().or_else(|| self.schema.describe_violation(&broken, batch, row));
            if let Some(error) = &error {
                self.reject(batch.origins[row], error, || text_of_row(row), &mut lines)?;
            }
            keep.push(error.is_none());
        }
        batch.retain(&keep);
        self.rejects.map_or(Ok(()), |file| file.append(&lines, &self.cancel))
    }

    /// A row's file and line, or its position if it has no file.
    pub fn locate(&self, origin: Origin) -> String {
        match self.files.get(origin.file as usize) {
            Some(file) => file.locate(origin.line, self.schema.desc.format),
            None => format!("row {}", origin.line),
        }
    }

    pub fn assume_skipped(&self, by_reason: &BTreeMap<String, u64>) {
        self.by_reason.lock().clone_from(by_reason);
    }

    pub fn skipped_by_reason(&self) -> BTreeMap<String, u64> {
        self.by_reason.lock().clone()
    }

    #[cold]
    fn reject(
        &self,
        origin: Origin,
        error: &RowError,
        text: impl FnOnce() -> Vec<u8>,
        lines: &mut Vec<u8>,
    ) -> Result<()> {
        if self.schema.desc.on_bad_row == OnBadRow::Fail {
            // A frame's scores are matched to its rows by their places, so none can be skipped.
            let is_frame = self.files.iter().any(|file| file.frame.is_some());
            let advice = match (self.schema.is_scored, is_frame) {
                (true, true) => "fix the row, or drop it from the frame",
                (true, false) => "fix the row, or leave it out with --set dataset.on_bad_row=skip",
                (false, _) => "fix the row, or set dataset.on_bad_row = \"skip\"",
            };
            return Err(Error::data(format!("{}: {error}; {advice}", self.locate(origin))));
        }
        *self.by_reason.lock().entry(error.reason().to_owned()).or_default() += 1;
        if self.known || origin.file < self.known_files {
            return Ok(());
        }
        match self.logged.fetch_add(1, Ordering::Relaxed) {
            ..LOGGED => tracing::warn!("skipped {}: {error}", self.locate(origin)),
            LOGGED => tracing::warn!("further bad rows are not logged"),
            _ => {}
        }
        if self.rejects.is_some() {
            let file = self.files.get(origin.file as usize).map(DataFile::to_string);
            let cells = [file.unwrap_or_default(), origin.line.to_string(), error.to_string()];
            rejects::push_line(lines, cells.each_ref().map(String::as_str), &text());
        }
        Ok(())
    }
}
