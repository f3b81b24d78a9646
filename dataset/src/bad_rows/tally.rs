//! Counting the rows of a pass, so that none is lost unnoticed.

use std::collections::BTreeMap;

use oxteam_base::{Error, Result};

use crate::features::KeyCounts;

/// The row counts of one pass, or of several.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Tally {
    /// Rows found in the input. They are counted before parsing, as a check on the other counts.
    pub read: u64,
    /// Rows that reached a worker, on their own or merged into another.
    pub used: u64,
    /// Bad rows, by what was wrong with them.
    pub skipped_by_reason: BTreeMap<String, u64>,
    /// For each join, how many of the rows' keys its table lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub joins: Vec<KeyCounts>,
}

impl Tally {
    /// The number of bad rows.
    pub fn skipped(&self) -> u64 {
        self.skipped_by_reason.values().sum()
    }

    /// Adds the counts of another pass or rank.
    pub fn add(&mut self, other: &Self) {
        self.read += other.read;
        self.used += other.used;
        KeyCounts::add_all(&mut self.joins, &other.joins);
        for (reason, count) in &other.skipped_by_reason {
            *self.skipped_by_reason.entry(reason.clone()).or_default() += count;
        }
    }

    /// A copy with so many more `rows` used.
    pub(crate) fn with_used(&self, rows: u64) -> Self {
        Self { used: self.used + rows, ..self.clone() }
    }

    /// Fails unless every row is accounted for, and enough of them were good.
    pub(crate) fn check(&self, max_bad_share: f64) -> Result<()> {
        let (read, used, skipped) = (self.read, self.used, self.skipped());
        if read != used + skipped {
            return Err(Error::data(format!(
                "{read} rows were read, but {used} were used and {skipped} skipped; ranks that share batches must see the same rows, and a worker of your own must finish each batch"
            )));
        }
        let commonest = self.skipped_by_reason.iter().max_by_key(|(_, count)| **count);
        let Some((reason, count)) = commonest else { return Ok(()) };
        let advice = if used == 0 {
            "check dataset.slots"
        } else if skipped as f64 > max_bad_share * read as f64 {
            "fix them, or raise dataset.max_bad_share"
        } else {
            return Ok(());
        };
        Err(Error::data(format!(
            "{skipped} of {read} rows are bad, and the limit is a share of {max_bad_share}; {advice} ({count} times: {reason})"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_that_is_neither_used_nor_skipped_is_an_error() {
        let tally = |used| Tally {
            read: 10,
            used,
            skipped_by_reason: [("why".into(), 2)].into(),
            joins: Vec::new(),
        };
        assert!(tally(8).check(0.2).is_ok());
        assert!(tally(7).check(1.0).unwrap_err().to_string().contains("10 rows were read"));
    }
}
