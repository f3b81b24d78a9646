//! A numbered batch of parsed rows, and the slots that describe it.

use crate::tensor::{Tensor, ValueType};

/// One input column, as the dataset offers it to a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    /// The name that layers and dumps refer to.
    pub name: String,
    /// What a row holds.
    pub value_type: ValueType,
    /// Whether the ids are hashes of text. A table of fixed size takes them modulo its row count.
    pub hashed: bool,
    /// Whether the next slot holds a weight for each id of this one.
    pub weighted: bool,
    /// Whether the slot holds each row's weight in the loss.
    pub is_row_weight: bool,
    /// Whether it serves certain layers, and is no feature for a preset to learn from.
    pub is_auxiliary: bool,
    /// How the dataset has transformed the slot's floats.
    pub transform: Transform,
}

/// The steps that turn a number in a file into a slot's value. They apply in the fields' order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Transform {
    /// The value that replaces a NaN.
    pub default: Option<f32>,
    /// Added to the value.
    pub offset: Option<f32>,
    /// Multiplies the value.
    pub scale: Option<f32>,
    /// Whether x becomes ln(1 + |x|), with the sign of x.
    pub log1p: bool,
}

impl Slot {
    /// A slot whose values are taken as they are.
    pub fn new(name: String, value_type: ValueType) -> Self {
        Self {
            name,
            value_type,
            hashed: false,
            weighted: false,
            is_row_weight: false,
            is_auxiliary: false,
            transform: Transform::default(),
        }
    }
}

/// What a model demands of a slot's values. A row that breaks a rule is a bad row.
#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// No NaN or infinity.
    Finite,
    /// From 0 to 1.
    Probability,
    /// Finite, and 0 or more.
    Weight,
    /// A whole number below this many classes.
    Class(u64),
    /// An index into a table of fixed size, given by the table's name and its row count.
    TableRow(String, u64),
    /// As many values in each row as the slot of this number has.
    AsManyAs(usize),
}

/// Where a row came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The position in the dataset's file list.
    pub file: u32,
    /// The line on which the row starts, or its place in a file that has no lines, from 1.
    pub line: u64,
    /// The position in the epoch's canonical order, from 0; skipped rows count.
    pub number: u64,
}

/// One byte string per row. A dataset without such a column leaves it empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Texts {
    /// The strings, back to back.
    pub bytes: Vec<u8>,
    /// Where each one ends.
    pub ends: Vec<u32>,
}

impl Texts {
    /// Appends a row.
    #[inline]
    pub fn push(&mut self, text: &[u8]) {
        self.bytes.extend_from_slice(text);
        self.ends.push(self.bytes.len() as u32);
    }

    /// A row's text; empty if the column is absent.
    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        let Some(end) = self.ends.get(row) else { return &[] };
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..*end as usize]
    }

    /// Keeps the first `rows` rows.
    pub fn truncate(&mut self, rows: usize) {
        self.ends.truncate(rows);
        self.bytes.truncate(self.ends.last().map_or(0, |end| *end as usize));
    }

    fn retain(&mut self, keep: &[bool]) {
        let old = std::mem::take(self);
        (0..old.ends.len()).filter(|row| keep[*row]).for_each(|row| self.push(old.get(row)));
    }
}

/// Consecutive rows of the canonical order, by column.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The position in the epoch, from 0.
    pub number: u64,
    /// One tensor per slot.
    pub columns: Vec<Tensor>,
    /// Each row's instance id.
    pub ins_ids: Texts,
    /// Each row's content, which only dumps use.
    pub contents: Texts,
    /// Each row's file, line and number.
    pub origins: Vec<Origin>,
    /// The fraction of the epoch's input that is done after this batch, if that is known.
    pub progress: Option<f64>,
}

impl Batch {
    /// A batch of no rows.
    pub fn new(slots: &[Slot]) -> Self {
        let columns = slots.iter().map(|slot| Tensor::empty(&slot.value_type)).collect();
        Self { columns, ..Self::default() }
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.origins.len()
    }

    /// Empties the batch for reuse under another number, keeping its memory.
    pub fn reset(&mut self, number: u64) {
        self.columns.iter_mut().for_each(|column| column.truncate(0));
        self.ins_ids.truncate(0);
        self.contents.truncate(0);
        self.origins.clear();
        (self.number, self.progress) = (number, None);
    }

    /// Removes the rows for which `keep` is false.
    pub fn retain(&mut self, keep: &[bool]) {
        self.columns.iter_mut().for_each(|column| column.retain(keep));
        self.ins_ids.retain(keep);
        self.contents.retain(keep);
        let mut keep = keep.iter();
        self.origins.retain(|_| keep.next() == Some(&true));
    }
}
