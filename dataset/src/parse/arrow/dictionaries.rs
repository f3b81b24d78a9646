//! Hashing the entries of a dictionary once, rather than each row's.

use std::sync::Arc;

use arrow_array::ArrayRef;
use oxteam_base::Result;

use super::Strings;
use super::items::{Items, Reading};
use crate::parse::parquet::Dictionary;
use crate::schema::{Field, Kind};

/// The latest dictionary of one leaf column.
pub(super) struct DictionaryCache {
    field: Field,
    entries: Option<ArrayRef>,
    /// The values that have been looked up in those entries.
    uses: usize,
    hashed: Option<Arc<Dictionary>>,
}

impl DictionaryCache {
    /// `None` unless the slot makes one id of each value.
    pub fn of(field: &Field) -> Option<Self> {
        let makes_ids = matches!(field.kind, Kind::Category { .. } | Kind::Id);
        (makes_ids && field.separator.is_none() && !field.weighted).then(|| Self {
            field: field.clone(),
            entries: None,
            uses: 0,
            hashed: None,
        })
    }

    /// The hashed `entries`, for so many more `uses`. Each small record batch may bring a large
    /// dictionary of its own, so one is hashed only once that is sure to cost little in comparison.
    pub fn get(&mut self, entries: &ArrayRef, uses: usize) -> Result<Option<Arc<Dictionary>>> {
        if self.entries.as_ref().is_none_or(|known| !known.to_data().ptr_eq(&entries.to_data())) {
            (self.entries, self.uses, self.hashed) = (Some(Arc::clone(entries)), 0, None);
        }
        self.uses += uses;
        let reads_text = || match self.field.kind {
            Kind::Category { .. } if entries.data_type().is_integer() => true,
            _ => Strings::of(entries).is_some(),
        };
        let is_worth_it = 8 * self.uses >= entries.len();
        if self.hashed.is_none() && is_worth_it && entries.null_count() == 0 && reads_text() {
            let column = Items::default().column(entries, &[], &mut Reading::default())?;
            self.hashed = Some(Arc::new(Dictionary::new(column, entries.len(), &self.field)));
        }
        Ok(self.hashed.clone())
    }
}
