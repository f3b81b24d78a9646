//! Saying in words how the computed slots are made, for those who feed an exported model.

use super::{Declared, Keep, Kind, Place, Schema, SlotDesc};

impl Schema {
    /// Whether any slot is computed after the rows have been parsed.
    pub fn computes(&self) -> bool {
        self.features.is_some()
    }

    /// A sentence for each slot that is more than the values of a column.
    pub fn recipes(&self) -> Vec<String> {
        let used = self.declared.iter().filter(|it| it.field.kind != Kind::Skip);
        used.filter_map(|it| self.recipe(it, &self.desc.slots[it.entry])).collect()
    }

    fn recipe(&self, Declared { field, place, .. }: &Declared, slot: &SlotDesc) -> Option<String> {
        let (name, namespace) = (&field.name, slot.namespace.as_ref().unwrap_or(&field.name));
        let is_plain = matches!(place, Place::Own | Place::Shared)
            && !slot.reads_times()
            && !slot.has_buckets();
        if is_plain && slot.max_len.is_none() {
            return None;
        }
        let column = self.column_in_words(&field.heading);
        let mut steps = vec![match (&slot.time, &slot.since) {
            (Some(part), _) => {
                let part = serde_json::to_string(part).unwrap_or_default();
                format!(
                    "the part {part} of the time in {column}, in {}",
                    slot.zone.as_deref().unwrap_or("UTC")
                )
            }
            (_, Some(earlier)) => format!(
                "the time in {column}, less that in {}, in seconds",
                self.column_in_words(self.desc.heading_of(earlier))
            ),
            _ if *place == Place::Crossed => {
                let factor = |name: &String| match self.desc.supplier_of(self.desc.heading_of(name))
                {
                    Ok(Some(_)) => {
                        format!("`{name}` ({})", self.column_in_words(self.desc.heading_of(name)))
                    }
                    _ => format!("`{name}`"),
                };
                format!(
                    "the cross of the ids of {}",
                    Vec::from_iter(slot.cross.iter().map(factor)).join(" and ")
                )
            }
            _ => column,
        }];
        if slot.has_buckets() {
            steps.extend(slot.offset.map(|offset| format!("plus {offset}")));
            steps.extend(slot.scale.map(|scale| format!("times {scale}")));
            steps.push(match slot.log_buckets {
                Some(parts) => format!("as its log bucket, with {parts} for each doubling"),
                None => format!("as its bucket among the boundaries {:?}", slot.boundaries),
            });
        }
        if matches!(field.kind, Kind::Category { .. } | Kind::Buckets { .. }) {
            steps.push(format!("hashed in the namespace `{namespace}`"));
        }
        steps.extend(list_in_words(slot));
        steps.extend(slot.default.as_ref().map(|it| format!("with `{it}` for a missing value")));
        if !slot.has_buckets() && (slot.offset.is_some() || slot.scale.is_some() || slot.log1p) {
            steps.push("and goes in unscaled, since the model scales it".to_owned());
        }
        Some(format!("`{name}` is {}", steps.join(", ")))
    }

    fn column_in_words(&self, heading: &str) -> String {
        let Ok(Some((index, column))) = self.desc.supplier_of(heading) else {
            return format!("the column `{heading}`");
        };
        let join = &self.desc.joins[index];
        let key = join.key.as_ref().unwrap_or(&join.on);
        let list = self.desc.slot_named(&join.on).map(list_in_words).unwrap_or_default();
        let keys = match &list[..] {
            [] => format!("the value of `{}`", join.on),
            steps => format!("each value of `{}` ({})", join.on, steps.join(", ")),
        };
        format!(
            "the column `{}` of join-{index}.parquet in the model's folder, in the row whose `{key}` is {keys}",
            join.columns[column]
        )
    }
}

fn list_in_words(slot: &SlotDesc) -> Vec<String> {
    let end = if slot.keep == Some(Keep::First) { "first" } else { "last" };
    let split = slot.separator.map(|it| format!("in a list with {it:?} between its values"));
    split
        .into_iter()
        .chain(slot.max_len.map(|it| format!("cut to its {end} {it} values")))
        .collect()
}
