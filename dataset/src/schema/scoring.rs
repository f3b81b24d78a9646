//! The schema for scoring with a saved model, where files may lack what only training reads.

use std::collections::HashSet;

use oxteam_base::{Result, names};

use super::Schema;
use crate::schema::{Field, Kind, SlotDesc, Width};

impl Schema {
    /// The slots for the same columns, in which all but the `used` ones are skipped.
    pub fn slots_using(&self, used: &HashSet<String>) -> Result<Vec<SlotDesc>> {
        let (mut slots, mut fields) = (Vec::new(), self.fields.iter());
        for slot in &self.desc.slots {
            let own: Vec<&Field> = fields.by_ref().take(names::expand(&slot.name)?.len()).collect();
            let stays = |field: &&Field| field.kind == Kind::Skip || used.contains(&field.name);
            if own.iter().all(stays) {
                slots.push(slot.clone());
                continue;
            }
            for (place, field) in own.iter().enumerate() {
                let name = field.name.clone();
                let column = if place == 0 { slot.column.clone() } else { None };
                if stays(field) {
                    slots.push(SlotDesc { name, column, ..slot.clone() });
                    continue;
                }
                let numbers = field.numbers.as_ref();
                slots.push(SlotDesc {
                    width: field.width.filter(|width| *width > 1).map(Width::Fixed),
                    separator: slot.separator,
                    spelling: slot.spelling,
                    column: numbers.map(|it| format!("{}..{}", it.start(), it.end())).or(column),
                    ..SlotDesc::skip(name)
                });
            }
        }
        Ok(slots)
    }

    /// Marks the skipped slots in `names` as optional: a file may have all of them or none. It may
    /// also lack every column that is not an input.
    #[must_use]
    pub fn for_scoring(mut self, names: &[String]) -> Self {
        self.is_scored = true;
        self.fields
            .iter_mut()
            .for_each(|field| field.optional = !field.is_used() && names.contains(&field.name));
        self
    }

    /// The names of the slots that are not skipped.
    pub fn used_names(&self) -> impl Iterator<Item = &str> {
        self.batch_fields().map(|field| field.name.as_str())
    }

    /// Each field, and whether a file has it, given whether the file `lacks` the optional ones.
    pub(crate) fn present(&self, lacks: bool) -> impl Iterator<Item = (&Field, bool)> {
        self.fields.iter().map(move |field| (field, !(lacks && field.optional)))
    }

    /// Whether a file may lack the field, even if it supplies the ins_id or the content.
    pub(crate) fn can_do_without(&self, field: &Field) -> bool {
        self.is_scored && field.kind == Kind::Skip && !self.desc.merge_by_lineid
    }

    pub(crate) fn has_optional(&self) -> bool {
        self.fields.iter().any(|field| field.optional)
    }
}
