//! Splitting one list of files into training rows and held-out rows.

use oxteam_base::mix64;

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

impl Part {
    /// Whether the part has row number `row` of file number `file`. Steps of the golden ratio
    /// spread the held-out rows evenly, and cannot line up with a period in the data.
    #[inline]
    pub(crate) fn has(self, file: u32, row: u64) -> bool {
        let point =
            mix64(u64::from(file) + 1).wrapping_add(row.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let held_out = |share: f64| point < (share * u64::MAX as f64) as u64;
        match self {
            Self::All => true,
            Self::Training(share) => !held_out(share),
            Self::HeldOut(share) => held_out(share),
        }
    }
}
