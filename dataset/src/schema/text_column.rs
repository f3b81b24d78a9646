//! Columns that hold texts as the file has them, for the features that are computed from them.
//!
//! Such a column is a list of words, so it is cached and filtered as any list of ids is. Each text is
//! its length, and then its bytes.

use oxteam_base::{Slot, Tensor, ValueType};

pub(crate) fn text_slot(heading: &str) -> Slot {
    Slot::new(heading.to_owned(), ValueType::ids([1]).in_runs_of(heading))
}

#[inline]
pub(crate) fn push_text(column: &mut Tensor, text: &[u8]) {
    let (words, (whole, rest)) = (column.ids_mut(), text.as_chunks());
    words.push(text.len() as u64);
    words.extend(whole.iter().map(|word| u64::from_ne_bytes(*word)));
    if !rest.is_empty() {
        let last = rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
        words.push(last.to_le());
    }
}

/// The texts of one row. A missing one is empty.
#[inline]
pub(crate) fn texts_of(column: &Tensor, row: usize) -> impl Iterator<Item = &[u8]> + Clone {
    let mut words = &column.ids()[column.row_range(row)];
    std::iter::from_fn(move || {
        let length = *words.split_off_first()? as usize;
        Some(&bytemuck::cast_slice(words.split_off(..length.div_ceil(8))?)[..length])
    })
}
