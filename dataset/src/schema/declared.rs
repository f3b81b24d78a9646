//! The slots that a description lists, and which of them have a place of their own in a row.

use std::collections::{HashMap, HashSet};

use oxteam_base::config::require;
use oxteam_base::{Error, Result, Slot, ValueType, names};

use super::{DatasetDesc, Field, IfMissing, Kind, SlotDesc, SlotType, checks};

/// One slot, of a range or on its own.
#[derive(Clone, Debug)]
pub(crate) struct Declared {
    /// Its `column` is that of the batch.
    pub field: Field,
    /// Its entry in `dataset.slots`, and whether it is the first slot of that.
    pub entry: usize,
    pub is_first: bool,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// A row has its values at this point.
    Own,
    /// It reads the column of another slot.
    Shared,
    Joined,
    Crossed,
}

/// Expands and checks `dataset.slots`. Also returns the columns of a batch.
pub(super) fn declare(desc: &DatasetDesc) -> Result<(Vec<Declared>, Vec<Slot>)> {
    let (mut declared, mut slots, mut taken) = (Vec::new(), Vec::<Slot>::new(), HashSet::new());
    for (entry, slot) in desc.slots.iter().enumerate() {
        let mut add = || {
            let expanded = names::expand(&slot.name).map_err(|error| error.at("name"))?;
            let is_numbered = desc.format.is_numbered();
            let one_column = slot.column.is_none() || expanded.len() == 1 || is_numbered;
            require(one_column, "column", "a range of slots cannot share one column")?;
            for (index, name) in expanded.iter().enumerate() {
                let heading = slot.column.as_deref().unwrap_or(name);
                let place = match desc.supplier_of(heading)? {
                    _ if !slot.cross.is_empty() => Place::Crossed,
                    Some(_) => Place::Joined,
                    None => Place::Own,
                };
                // A table's texts are read as a CSV file's are, whichever format the rows have.
                let format = if place == Place::Own { desc.format } else { super::Format::Csv };
                let shape = checks::shape_of(slot, format)?;
                let width = shape.as_ref().map(|shape| shape.iter().product());
                let field = Field::new(slot, name, width, slots.len(), (format, desc.drop_zeros))?;
                if field.kind != Kind::Skip {
                    names::check(name).map_err(|error| error.at("name"))?;
                    let is_new = taken.insert(name.clone());
                    require(is_new, "name", format!("two slots are named `{name}`"))?;
                    let alone = slot.kind != SlotType::Weight
                        || !slots.iter().any(|slot| slot.is_row_weight);
                    require(alone, "type", "only one slot can hold the row's weight")?;
                    slots.extend(batch_slots(slot.kind, &field, shape));
                }
                declared.push(Declared { field, entry, is_first: index == 0, place });
            }
            Ok::<_, Error>(())
        };
        add().map_err(|error| error.at(format!("slots[{entry}]")))?;
    }
    find_shared(desc, &mut declared);
    for Declared { field, entry, .. } in &declared {
        let Some(other) = &desc.slots[*entry].per else { continue };
        let leads = |slot: &Slot| slot.name == *other && slot.value_type.runs_of() == Some(other);
        let is_usable =
            slots.iter().any(leads) && desc.slot_named(other).is_some_and(|it| it.per.is_none());
        let problem = format!("`{other}` is no variable-length slot, or has a `per` of its own");
        require(is_usable, &format!("slots[{entry}].per"), problem)?;
        for slot in &mut slots[field.columns()] {
            slot.value_type = slot.value_type.clone().in_runs_of(other);
        }
    }
    Ok((declared, slots))
}

/// A column's place belongs to the slot that is named like it, or else to the first that names it.
fn find_shared(desc: &DatasetDesc, declared: &mut [Declared]) {
    let slot = |it: &Declared| &desc.slots[it.entry];
    let own = declared.iter().enumerate().filter(|(_, it)| it.place == Place::Own);
    let named = own.filter(|(_, it)| slot(it).column.is_none());
    let mut owners: HashMap<String, usize> =
        named.map(|(index, it)| (it.field.heading.clone(), index)).collect();
    for (index, it) in declared.iter_mut().enumerate() {
        if it.place == Place::Own
            && slot(it).column.is_some()
            && desc.format.can_name(&it.field.heading)
            && *owners.entry(it.field.heading.clone()).or_insert(index) != index
        {
            it.place = Place::Shared;
        }
    }
}

/// A slot's column, and that of its weights if it has any.
fn batch_slots(kind: SlotType, field: &Field, shape: Option<Vec<usize>>) -> Vec<Slot> {
    let of_shape = |shape: Vec<usize>| match kind {
        SlotType::Id | SlotType::Category => ValueType::ids(shape),
        _ => ValueType::floats(shape),
    };
    let value_type = shape.map_or_else(|| of_shape(vec![1]).in_runs_of(&field.name), of_shape);
    let mut transform = field.transform.describe();
    let weights = Slot::new(format!("{}.weights", field.name), value_type.with_shape([1]));
    let weights = Slot { transform, ..weights };
    match (&field.kind, &field.if_missing) {
        (Kind::Float, IfMissing::Use(default)) => transform.default = default.float(),
        (Kind::Float, _) => {}
        _ => transform = Default::default(),
    }
    let values = Slot {
        hashed: kind == SlotType::Category,
        weighted: field.weighted,
        transform,
        is_row_weight: kind == SlotType::Weight,
        ..Slot::new(field.name.clone(), value_type)
    };
    [values].into_iter().chain(field.weighted.then_some(weights)).collect()
}

impl DatasetDesc {
    /// The join that has a column of this name, and the column's place in it.
    pub(crate) fn supplier_of(&self, heading: &str) -> Result<Option<(usize, usize)>> {
        let joins = self.joins.iter().enumerate();
        let mut found = joins.filter_map(|(index, join)| Some((index, join.supplies(heading)?)));
        let first = found.next();
        let Some(both) = first.zip(found.next()) else { return Ok(first) };
        let [a, b] = <[_; 2]>::from(both).map(|(join, _)| &self.joins[join].on);
        Err(Error::config(format!(
            "the tables joined on `{a}` and on `{b}` both have a column `{heading}`; give one of the joins a `prefix`"
        )))
    }

    /// The slot of this name.
    pub(crate) fn slot_named(&self, name: &str) -> Option<&SlotDesc> {
        let has_it = |slot: &&SlotDesc| {
            slot.name == name
                || names::expand(&slot.name).is_ok_and(|all| all.iter().any(|it| it == name))
        };
        self.slots.iter().find(has_it)
    }

    /// The slots that read this column.
    pub(crate) fn readers_of<'a>(&'a self, heading: &'a str) -> impl Iterator<Item = &'a SlotDesc> {
        self.slots.iter().filter(move |slot| slot.column.as_ref().unwrap_or(&slot.name) == heading)
    }

    /// How a column writes its times. It is enough for one of its slots to say so.
    pub(crate) fn time_format_of<'a>(&'a self, heading: &'a str) -> Option<&'a str> {
        self.readers_of(heading).find_map(|slot| slot.time_format.as_deref())
    }

    /// The column that `name` stands for: that of the slot of this name, or else itself.
    pub(crate) fn heading_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.slot_named(name).and_then(|slot| slot.column.as_deref()).unwrap_or(name)
    }
}
