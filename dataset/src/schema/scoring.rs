//! The schema for scoring with a saved model, where files may lack what only training reads.

use std::collections::HashSet;

use oxteam_base::{Result, names};

use super::Schema;
use crate::schema::{Field, Kind, SlotDesc, Width};

impl Schema {
    /// The slots for the same columns, in which all are skipped but the `used` ones and those that
    /// these or the histories need.
    pub fn slots_using(&self, used: &HashSet<String>) -> Result<Vec<SlotDesc>> {
        let (mut used, mut count) = (used.clone(), 0);
        if let Some(history) = &self.desc.history {
            let features = history
                .item_features
                .iter()
                .chain(&history.event_features)
                .map(|name| names::expand(name));
            used.extend(features.collect::<Result<Vec<_>>>()?.concat());
            used.extend([&history.item].into_iter().chain(&history.when).cloned());
        }
        while std::mem::replace(&mut count, used.len()) < used.len() {
            let in_use = self.declared.iter().filter(|it| used.contains(&it.field.name));
            let crossed = in_use
                .map(|it| &self.desc.slots[it.entry])
                .flat_map(|slot| slot.cross.iter().chain(&slot.per));
            used.extend(
                crossed.map(|name| names::expand(name)).collect::<Result<Vec<_>>>()?.concat(),
            );
        }
        let mut slots = Vec::new();
        for own in self.declared.chunk_by(|a, b| a.entry == b.entry) {
            let slot = &self.desc.slots[own[0].entry];
            let own: Vec<&Field> = own.iter().map(|it| &it.field).collect();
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
                } else if !slot.cross.is_empty() {
                    continue;
                }
                let numbers = field.numbers.as_ref();
                slots.push(SlotDesc {
                    width: field.width.filter(|width| *width > 1).map(Width::Fixed),
                    separator: slot.separator,
                    spelling: slot.spelling,
                    // These also say how a join or another slot reads the column.
                    missing: slot.missing.clone(),
                    time_format: slot.time_format.clone(),
                    max_len: slot.max_len,
                    keep: slot.keep,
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

    /// The slots that are parts of a time, or crosses of those, and so have other values as time goes on.
    pub fn slots_of_time(&self) -> HashSet<String> {
        let (mut found, mut count) = (HashSet::new(), usize::MAX);
        while std::mem::replace(&mut count, found.len()) != found.len() {
            for declared in &self.declared {
                let slot = &self.desc.slots[declared.entry];
                let mut factors =
                    slot.cross.iter().flat_map(|it| names::expand(it).unwrap_or_default());
                if slot.time.is_some() || factors.any(|factor| found.contains(&factor)) {
                    found.insert(declared.field.name.clone());
                }
            }
        }
        found
    }

    /// Decides which of an application's lists of values each field reads. Where a slot reads a
    /// column whose texts are needed too, one list serves both.
    pub(super) fn place_row_inputs(&mut self) {
        let read = self.fields.iter().enumerate().filter(|(_, field)| field.kind != Kind::Skip);
        let has_values = |field: &Field| !matches!(field.kind, Kind::Skip | Kind::Text);
        let twin_of = |texts: &Field| {
            let is_twin = |field: &Field| has_values(field) && field.heading == texts.heading;
            if has_values(texts) { None } else { self.fields.iter().position(is_twin) }
        };
        let inputs: Vec<usize> =
            read.clone().filter(|(_, it)| twin_of(it).is_none()).map(|(index, _)| index).collect();
        let input_of = |(index, field): (usize, &Field)| {
            (index, inputs.partition_point(|input| *input < twin_of(field).unwrap_or(index)))
        };
        self.row_fields = read.map(input_of).collect();
        self.row_inputs = inputs;
    }

    /// The names of the slots and columns that an application's row has values for.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.row_inputs.iter().map(|field| self.fields[*field].name.as_str())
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
