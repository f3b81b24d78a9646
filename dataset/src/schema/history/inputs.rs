//! The schemas that parse a log's own rows, and an application's rows that bring their history.

use std::collections::HashSet;

use oxteam_base::config::require;
use oxteam_base::{Result, Rule, history as slot_names};

use super::Derived;
use crate::schema::{
    Column, DatasetDesc, Field, Kind, Schema, Shuffle, SlotDesc, SlotType, Width, text_slot,
};

/// The schema of the log's own rows. After their slots come the texts of these columns.
pub(crate) struct LogSchema {
    pub schema: Schema,
    pub user: usize,
    pub item: usize,
    pub time: Option<usize>,
}

impl Schema {
    /// Error keys are relative to the section.
    pub(crate) fn log_schema(&self) -> Result<LogSchema> {
        let (layout, desc) = (self.layout()?, DatasetDesc { history: None, ..self.desc.clone() });
        let own = &layout.desc;
        let mut headings = Vec::new();
        for (key, name) in
            [("user", Some(&own.user)), ("item", Some(&own.item)), ("time", own.time.as_ref())]
        {
            let Some(name) = name else { continue };
            let heading = desc.heading_of(name);
            let is_own = !desc.slot_named(name).is_some_and(SlotDesc::is_computed)
                && desc.supplier_of(heading)?.is_none();
            require(
                is_own,
                key,
                format!("must be a column of the rows themselves, and `{name}` is none"),
            )?;
            require(
                !headings.contains(&heading),
                key,
                "the user, the item and the time must be different columns",
            )?;
            headings.push(heading);
        }
        let of_source = |(slot, rule): &(usize, Rule)| {
            let source = match slot.checked_sub(layout.own_slots).map(|at| layout.derived[at]) {
                None => *slot,
                Some(Derived::History(of) | Derived::Candidates(of)) => {
                    of.map_or(layout.item, |feature| layout.features[feature].column)
                }
                Some(Derived::Event(feature)) => layout.event_features[feature].column,
                Some(_) => return None,
            };
            Some((source, rule.clone()))
        };
        let rules: Vec<_> = self.rules.iter().filter_map(of_source).collect();
        let mut schema =
            Self::with_texts(&desc, &headings)?.with_rules(&rules).with_tables(self.tables.clone());
        (schema.is_scored, schema.desc.shuffle) = (self.is_scored, Shuffle::None);
        for field in &mut schema.fields {
            field.optional = !field.is_used()
                && self.fields.iter().any(|it| it.optional && it.name == field.name);
        }
        for heading in &headings {
            let is_it = |it: &&mut Field| it.kind == Kind::Text && it.heading == *heading;
            let (Some(field), Some(features)) =
                (schema.fields.iter_mut().find(is_it), &mut schema.features)
            else {
                continue;
            };
            field.keeps_commas |= desc.readers_of(heading).any(|slot| slot.separator == Some(','));
            features.outputs.push(Column::Parsed(field.column));
            schema.slots.push(text_slot(heading));
        }
        let first = layout.own_slots;
        Ok(LogSchema {
            schema,
            user: first,
            item: first + 1,
            time: own.time.as_ref().map(|_| first + 2),
        })
    }

    /// The schema of an application's rows that bring their own history. They have the `used` slots
    /// of the log, and then the history's items, their events' features and their times.
    pub fn with_given_history(&self, used: &HashSet<String>) -> Result<Self> {
        let layout = self.layout()?;
        let plain = DatasetDesc { history: None, ..self.desc.clone() };
        let mut slots = Self::new(&plain)?.slots_using(used)?;
        let (item, history) = (&layout.desc.item, slot_names::history(&layout.desc.item));
        let is_used = |wanted: fn(&Derived) -> bool| {
            let derived = layout.derived.iter().zip(&self.slots[layout.own_slots..]);
            derived.filter(|(it, _)| wanted(it)).any(|(_, slot)| used.contains(&slot.name))
        };
        let source = plain.slot_named(item).filter(|_| {
            is_used(|it| matches!(it, Derived::History(_) | Derived::Event(_) | Derived::Seconds))
        });
        slots.extend(source.map(|source| {
            let namespace = source.namespace.as_ref().unwrap_or(item).clone();
            let namespace = self.slots[layout.item].hashed.then_some(namespace);
            SlotDesc {
                namespace,
                spelling: source.spelling,
                ..SlotDesc::new(&history, source.kind)
            }
        }));
        for feature in &layout.event_features {
            let (name, source) =
                (format!("{history}.{}", feature.name), plain.slot_named(&feature.name));
            slots.extend(source.filter(|_| used.contains(&name)).map(|source| {
                let is_hashed = self.slots[feature.column].hashed;
                let namespace =
                    is_hashed.then(|| source.namespace.clone().unwrap_or(feature.name.clone()));
                let kind =
                    if source.kind == SlotType::Label { SlotType::Float } else { source.kind };
                SlotDesc {
                    default: source.default.clone(),
                    missing: source.missing.clone(),
                    offset: source.offset,
                    scale: source.scale,
                    log1p: source.log1p,
                    log_buckets: source.log_buckets,
                    boundaries: source.boundaries.clone(),
                    spelling: source.spelling,
                    namespace,
                    ..SlotDesc::new(name, kind).per(&history)
                }
            }));
        }
        if is_used(|it| *it == Derived::Seconds) {
            slots.push(
                SlotDesc::float(slot_names::seconds(&history)).width(Width::Any).per(&history),
            );
        }
        let schema = Self::with_texts(&DatasetDesc { slots, ..plain }, &[])?;
        let renumbered = |(slot, rule): &(usize, Rule)| {
            let own = schema.slots.iter().position(|it| it.name == self.slots[*slot].name);
            Some((own.filter(|_| !matches!(rule, Rule::AsManyAs(..)))?, rule.clone()))
        };
        let rules: Vec<_> = self.rules.iter().filter_map(renumbered).collect();
        Ok(schema.with_rules(&rules).with_tables(self.tables.clone()))
    }
}
