//! Checking the keys of `dataset.history`, and finding the slots that they name.

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Slot, ValueType, names};

use super::{HistoryLayout, ItemFeature};
use crate::schema::{Field, HistoryDesc, HistoryTask, Kind, Schema, SlotDesc, no_such_slot};

const MOST_ITEMS: usize = 1 << 16;
/// Each value of an item's list becomes a slot.
const MOST_FEATURE_VALUES: usize = 64;

impl Schema {
    pub(super) fn lay_out(&self, desc: HistoryDesc) -> Result<HistoryLayout> {
        let problem = format!("must be from 1 to {MOST_ITEMS}");
        require((1..=MOST_ITEMS).contains(&desc.max_len), "max_len", problem)?;
        let (least, most) = if desc.retrieves() { (0, 1 << 22) } else { (1, 1000) };
        let fits = desc.negatives.is_none_or(|count| (least..=most).contains(&count));
        require(fits, "negatives", format!("must be from {least} to {most} for this task"))?;
        let field = |name: &str| {
            let found = self.batch_fields().find(|field| field.name == name);
            found.ok_or_else(|| no_such_slot(name, self.batch_fields()))
        };

        let item = field(&desc.item).map_err(|error| error.at("item"))?;
        let is_plain = matches!(item.kind, Kind::Id | Kind::Category { .. })
            && item.width.is_none_or(|width| width == 1)
            && !(item.weighted || item.drop_zeros)
            && self.slot_desc(item).is_some_and(|it| it.max_len.is_none() && it.per.is_none());
        let problem = "must be a slot of ids or categories with a width of 1 or \"any\", and without weights, buckets, `max_len`, `per` or dataset.drop_zeros";
        require(is_plain, "item", problem)?;
        let is_listed = |slot: &Slot| slot.value_type.runs_of() == Some(&item.name);
        let listed: Vec<usize> =
            (0..self.slots.len()).filter(|at| is_listed(&self.slots[*at])).collect();

        let when = desc.when.as_deref().map(field).transpose().map_err(|error| error.at("when"))?;
        let is_number = |it: &Field| {
            self.slots[it.column].value_type.dtype() == Dtype::F32
                && (it.width == Some(1) || listed.contains(&it.column))
        };
        require(when.is_none_or(is_number), "when", "must be a label, or a float for each item")?;
        let problem = "makes the labels of a log that has none, so dataset.history.when has no use; remove one of them";
        require(
            desc.retrieves() || desc.negatives.is_none() || when.is_none(),
            "negatives",
            problem,
        )?;

        let mut taken = vec![item.column];
        let mut features_in = |key: &str, given: &[String]| {
            let mut features: Vec<ItemFeature> = Vec::new();
            for field in names::resolve(given, key, field)? {
                let problem = format!("`{}` is the item itself, or is listed twice", field.name);
                require(!taken.contains(&field.column), key, problem)?;
                taken.push(field.column);
                features.extend(
                    self.features_of(field, listed.contains(&field.column))
                        .map_err(|error| error.at(key))?,
                );
            }
            Ok::<_, Error>(features)
        };
        let features = features_in("item_features", &desc.item_features)?;
        let event_features = features_in("event_features", &desc.event_features)?;
        for ItemFeature { column, places, value_type, .. } in &event_features {
            let name = &self.slots[*column].name;
            let is_single = *places == 1
                && value_type.width() == 1
                && self.desc.slot_named(name).is_some_and(|it| it.cross.is_empty());
            require(
                is_single,
                "event_features",
                format!("`{name}` must have one value for each event, and be no cross"),
            )?;
        }
        let has_weights = self.slots.iter().any(|slot| slot.is_row_weight);
        let problem = "has many events in a row, so a slot of type `weight` cannot weigh them; remove it, or use \"retrieval\"";
        require(!has_weights || desc.task != HistoryTask::Sequence, "task", problem)?;
        if desc.guesses_items() {
            self.check_nothing_tells(item, &taken)?;
        }
        let (own_slots, item, when) = (self.slots.len(), item.column, when.map(|it| it.column));
        Ok(HistoryLayout {
            desc,
            own_slots,
            item,
            when,
            listed,
            features,
            event_features,
            derived: Vec::new(),
        })
    }

    /// Refuses a slot that is computed from the `item`, unless its column is among the `known` ones.
    fn check_nothing_tells(&self, item: &Field, known: &[usize]) -> Result<()> {
        let is_known = |name: &String| known.iter().any(|column| self.slots[*column].name == *name);
        for field in self.batch_fields().filter(|field| !known.contains(&field.column)) {
            let join =
                self.desc.supplier_of(&field.heading)?.map(|(join, _)| &self.desc.joins[join]);
            let tells = join.is_some_and(|join| self.desc.heading_of(&join.on) == item.heading)
                || field.heading == item.heading
                || self.slot_desc(field).is_some_and(|slot| slot.cross.iter().any(is_known));
            let problem = format!(
                "`{}` is computed from the event's item or features, and would give the target away; list it here if it describes only the item, or else remove it",
                field.name
            );
            require(!tells, "item_features", problem)?;
        }
        Ok(())
    }

    fn slot_desc(&self, field: &Field) -> Option<&SlotDesc> {
        self.desc.slot_named(&field.name)
    }

    fn features_of(&self, field: &Field, is_listed: bool) -> Result<Vec<ItemFeature>> {
        let (name, column, slot) = (&field.name, field.column, self.slot_desc(field));
        let refuse = |problem: &str| Err(Error::config(format!("`{name}` {problem}")));
        let width = if is_listed { Some(1) } else { field.width };
        if field.weighted || self.slots[column].is_row_weight {
            return refuse("has weights, which an item's feature cannot have");
        } else if self.slots[column].value_type.dtype() == Dtype::F32 {
            let Some(width) = width else {
                return refuse("holds floats, and so needs a fixed `width`");
            };
            let value_type = ValueType::floats([width]);
            return Ok(vec![ItemFeature {
                name: name.clone(),
                column,
                place: 0,
                places: 1,
                value_type,
            }]);
        }
        let places = match width.or(slot.and_then(|it| it.max_len)) {
            None if field.separator.is_none() => 1,
            Some(places @ ..=MOST_FEATURE_VALUES) => places,
            _ => {
                return refuse(&format!(
                    "is a list, and so needs a `max_len` of {MOST_FEATURE_VALUES} or less"
                ));
            }
        };
        let feature = |place: usize| {
            let name = if places == 1 { name.clone() } else { format!("{name}.{}", place + 1) };
            ItemFeature { name, column, place, places, value_type: ValueType::ids([1]) }
        };
        Ok((0..places).map(feature).collect())
    }
}
