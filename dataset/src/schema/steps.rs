//! The steps that compute a batch's slots from its parsed columns.

use oxteam_base::ValueType;

use super::{Field, Keep, TimePart};
use crate::text::{TimeFormat, Zone};

/// What a schema with joins, crosses, times, shared columns or `max_len` does after parsing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Features {
    /// Each appends its result to the computed columns.
    pub steps: Vec<Step>,
    /// The types of those, and the first column of each step.
    pub types: Vec<ValueType>,
    pub starts: Vec<usize>,
    /// Where each of the batch's columns comes from.
    pub outputs: Vec<Column>,
    /// For each join, the places of the columns that are read.
    pub read_columns: Vec<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Column {
    Parsed(usize),
    Computed(usize),
}

/// Where a column's texts are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Texts {
    Parsed(usize),
    /// In a side table, at the `rows` that a `Find` has computed.
    Joined {
        join: usize,
        column: usize,
        rows: usize,
    },
}

/// A list's `max_len` and `keep`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub length: usize,
    pub keep: Keep,
}

impl Limit {
    /// Which items stay of so many.
    pub fn kept(self, count: usize) -> std::ops::Range<usize> {
        let length = count.min(self.length);
        if self.keep == Keep::First { 0..length } else { count - length..count }
    }
}

/// A step with a `field` makes a slot. The field's `column` is 0.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// For each key, its row in a side table.
    Find {
        join: usize,
        keys: Texts,
        separator: Option<u8>,
        limit: Option<Limit>,
    },
    /// For each text, its microseconds since 1970 or `NO_TIME`. `field` is the first slot that needs them.
    Times {
        texts: Texts,
        format: TimeFormat,
        field: Field,
    },
    Read {
        texts: Texts,
        field: Field,
    },
    TimePart {
        times: usize,
        part: TimePart,
        zone: Zone,
        field: Field,
    },
    Since {
        times: usize,
        earlier: usize,
        field: Field,
    },
    Cross {
        factors: Vec<Column>,
        field: Field,
    },
    Truncate {
        list: Column,
        limit: Limit,
    },
}

impl Step {
    pub const NO_TIME: u64 = 1 << 63;

    pub fn field_mut(&mut self) -> Option<&mut Field> {
        match self {
            Self::Read { field, .. }
            | Self::TimePart { field, .. }
            | Self::Since { field, .. }
            | Self::Cross { field, .. } => Some(field),
            _ => None,
        }
    }
}
