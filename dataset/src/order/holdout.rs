//! Splitting one list of files into training rows and held-out rows.

use oxteam_base::mix64;
use serde::{Deserialize, Serialize};

/// Which of the files' rows a dataset takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Part {
    /// Every row.
    #[default]
    All,
    /// All rows but this held-out share.
    Training(f64),
    /// Only this held-out share.
    HeldOut(f64),
}

/// How the values of a column decide which rows are held out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HoldoutSplit {
    /// The rows with the latest times, or the greatest numbers.
    Latest,
    /// All rows of some of the values.
    Groups,
}

/// For each file, a bit for each of its lines, which is set if that row is held out.
pub(crate) struct HeldOutLines(pub Vec<Vec<u64>>);

impl Part {
    /// Whether the part has row number `row` of file number `file`, which starts on this `line`.
    /// Unless a column has `chosen` the rows, steps of the golden ratio do. They spread the held-out
    /// rows evenly, and cannot line up with a period in the data.
    #[inline]
    pub(crate) fn has(
        self,
        file: u32,
        (row, line): (u64, u64),
        chosen: Option<&HeldOutLines>,
    ) -> bool {
        let point =
            mix64(u64::from(file) + 1).wrapping_add(row.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let held_out = |share: f64| match chosen {
            Some(lines) => lines.0[file as usize]
                .get(line as usize / 64)
                .is_some_and(|word| word >> (line % 64) & 1 == 1),
            None => point < (share * u64::MAX as f64) as u64,
        };
        match self {
            Self::All => true,
            Self::Training(share) => !held_out(share),
            Self::HeldOut(share) => held_out(share),
        }
    }
}
