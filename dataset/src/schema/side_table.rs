//! A side table in memory.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};

use oxteam_base::Tensor;
use xxhash_rust::xxh3::xxh3_64;

use crate::text::{TypedValue, without_zero_fraction};

/// The rows of a join's table, as texts.
pub struct SideTable {
    /// The row of each key's hash.
    pub(crate) rows: HashMap<u64, u32, BuildHasherDefault<AlreadyHashed>>,
    /// One for each of the join's `columns`. Those that a slot reads end with an empty row.
    pub(crate) columns: Vec<Tensor>,
    /// The table as a saved model carries it, and a hash of that. Scoring needs neither.
    pub(crate) stored: Vec<u8>,
    pub(crate) hash: u64,
}

impl SideTable {
    pub(crate) fn empty(columns: usize) -> Self {
        Self {
            rows: HashMap::default(),
            columns: vec![Tensor::default(); columns],
            stored: Vec::new(),
            hash: 0,
        }
    }

    /// The bytes of a Parquet file with its keys and the columns that are read.
    pub fn stored(&self) -> &[u8] {
        &self.stored
    }

    /// A hash of its contents.
    pub fn hash(&self) -> u64 {
        self.hash
    }
}

impl fmt::Debug for SideTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a table of {} rows", self.rows.len())
    }
}

/// The same for all spellings of a whole number, a truth value, a date or a UUID. Decimals stay
/// apart, as 1.1 and 1.10 may be versions.
#[inline]
pub(crate) fn key_hash(key: &[u8]) -> u64 {
    let key = without_zero_fraction(key.trim_ascii());
    match TypedValue::parse(key) {
        None | Some(TypedValue::Decimal(_)) => xxh3_64(key),
        Some(typed) => xxh3_64(typed.to_text().as_bytes()),
    }
}

#[derive(Default)]
pub(crate) struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxh3_64(bytes);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}
