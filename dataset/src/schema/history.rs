//! The slots that `dataset.history` adds to a batch, and the schema that parses its log.

use std::collections::HashSet;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Rule, Slot, ValueType, history as slot_names, names};

use super::{
    Column, DatasetDesc, Field, HistoryDesc, HistoryTask, Kind, Schema, Shard, SlotDesc, Width,
    no_such_slot, text_slot,
};

const MOST_ITEMS: usize = 1 << 16;
/// Each value of an item's list becomes a slot.
const MOST_FEATURE_VALUES: usize = 64;

/// One value of each item, which has a slot in the histories and one among the candidates.
#[derive(Clone, Debug)]
pub(crate) struct ItemFeature {
    /// What follows the name of the history or the candidates.
    pub name: String,
    /// The batch column that it comes from.
    pub column: usize,
    /// For ids, its place in the row's list, and the most that a list may have.
    pub place: usize,
    pub places: usize,
    /// Its value for one item.
    pub value_type: ValueType,
}

/// Where things are in a batch. The rows' own slots come first, and then those of `Derived`.
#[derive(Clone, Debug)]
pub(crate) struct HistoryLayout {
    pub desc: HistoryDesc,
    pub own_slots: usize,
    pub item: usize,
    pub when: Option<usize>,
    /// The columns that have a value for each item of the row's list.
    pub listed: Vec<usize>,
    pub features: Vec<ItemFeature>,
    pub derived: Vec<Derived>,
}

/// A slot that is made from the log. A feature is given by its number, and `None` is the item's id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Derived {
    History(Option<usize>),
    Seconds,
    Candidates(Option<usize>),
    LogQ,
    Next,
    NextWeight,
    Label,
}

/// The schema of the log's own rows. After their slots come the texts of these columns.
pub(crate) struct LogSchema {
    pub schema: Schema,
    pub user: usize,
    pub item: usize,
    pub time: Option<usize>,
}

impl Schema {
    /// Checks `dataset.history`, and adds its slots. Error keys are relative to `[dataset]`.
    pub(super) fn with_history(mut self) -> Result<Self> {
        let Some(desc) = self.desc.history.clone() else { return Ok(self) };
        let problem =
            "has no use beside dataset.history, which reads the log once and keeps it; remove it";
        require(!self.desc.in_memory, "in_memory", problem)?;
        let problem = "must be \"batches\" with dataset.history, since every rank needs all of a user's events";
        require(self.desc.shard.is_none_or(|it| it == Shard::Batches), "shard", problem)?;
        let mut layout = self.lay_out(desc).map_err(|error| error.at("history"))?;
        for (derived, slot) in self.derived_slots(&layout) {
            let is_free = self.slots.iter().all(|other| other.name != slot.name);
            require(
                is_free,
                "history",
                format!("makes the slot `{}`, whose name is taken", slot.name),
            )?;
            layout.derived.push(derived);
            self.slots.push(slot);
        }
        // They describe the target, which a model must not see.
        if layout.desc.retrieves() {
            let features = layout.features.iter().map(|it| it.column);
            for column in features
                .chain(layout.when)
                .chain(layout.listed.iter().copied())
                .chain([layout.item])
            {
                self.slots[column].is_auxiliary = true;
            }
        }
        self.history = Some(layout);
        self.log_schema().map_err(|error| error.at("history"))?;
        Ok(self)
    }

    fn lay_out(&self, desc: HistoryDesc) -> Result<HistoryLayout> {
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

        let mut features: Vec<ItemFeature> = Vec::new();
        for field in names::resolve(&desc.item_features, "item_features", field)? {
            let is_new =
                field.column != item.column && features.iter().all(|it| it.column != field.column);
            require(
                is_new,
                "item_features",
                format!("`{}` is the item itself, or is listed twice", field.name),
            )?;
            let own = self.features_of(field, listed.contains(&field.column));
            features.extend(own.map_err(|error| error.at("item_features"))?);
        }
        let describes_item = |name: &String| {
            let is_it = |column: usize| self.slots[column].name == *name;
            is_it(item.column) || features.iter().any(|it| is_it(it.column))
        };
        let is_stale =
            |slot: &&SlotDesc| slot.cross.iter().any(describes_item) && !describes_item(&slot.name);
        if let (false, Some(_), Some(slot)) =
            (desc.retrieves(), desc.negatives, self.desc.slots.iter().find(is_stale))
        {
            let problem = format!(
                "cannot compute the cross `{}` for a random item; remove one of them",
                slot.name
            );
            return Err(Error::config(problem).at("negatives"));
        }
        let (own_slots, item, when) = (self.slots.len(), item.column, when.map(|it| it.column));
        Ok(HistoryLayout { desc, own_slots, item, when, listed, features, derived: Vec::new() })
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

    fn derived_slots(&self, layout: &HistoryLayout) -> Vec<(Derived, Slot)> {
        let (desc, item) = (&layout.desc, &self.slots[layout.item]);
        let [history, candidates] =
            [slot_names::history, slot_names::candidates].map(|name| name(&item.name));
        let list = |list: &str, kind: fn(Option<usize>) -> Derived| {
            let ids = Slot::new(list.to_owned(), ValueType::ids([1]).in_runs_of(list));
            let features = layout.features.iter().enumerate().map(|(number, feature)| {
                let (name, source) =
                    (format!("{list}.{}", feature.name), &self.slots[feature.column]);
                let value_type = feature.value_type.clone().in_runs_of(list);
                (
                    kind(Some(number)),
                    Slot { name, value_type, is_auxiliary: true, ..source.clone() },
                )
            });
            Vec::from_iter(
                [(
                    kind(None),
                    Slot { hashed: item.hashed, is_auxiliary: list == candidates, ..ids },
                )]
                .into_iter()
                .chain(features),
            )
        };
        let number = |name: String, runs: Option<&str>| {
            let one = ValueType::floats([1]);
            Slot {
                is_auxiliary: true,
                ..Slot::new(name, runs.map_or(one.clone(), |it| one.in_runs_of(it)))
            }
        };
        let mut slots = list(&history, Derived::History);
        if desc.time.is_some() {
            slots.push((Derived::Seconds, number(slot_names::seconds(&history), Some(&history))));
        }
        if desc.retrieves() {
            let queries = (desc.task == HistoryTask::Sequence).then_some(&history[..]);
            slots.push((Derived::Next, number(slot_names::next(&item.name), queries)));
            slots.push((Derived::NextWeight, number(slot_names::next_weight(&item.name), queries)));
            slots.extend(list(&candidates, Derived::Candidates));
            let log_q = number(slot_names::log_q(&candidates), Some(&candidates));
            slots.extend(desc.negatives.map(|_| (Derived::LogQ, log_q)));
        } else if desc.negatives.is_some() {
            slots.push((Derived::Label, number(slot_names::label(&item.name), None)));
        }
        slots
    }

    /// The slot that `dataset.history` makes as the label of a log without one.
    pub fn made_label(&self) -> Option<&str> {
        let layout = self.history.as_ref()?;
        let place = layout.derived.iter().position(|it| *it == Derived::Label)?;
        Some(&self.slots[layout.own_slots + place].name)
    }

    pub(crate) fn layout(&self) -> Result<&HistoryLayout> {
        self.history.as_ref().ok_or_else(|| Error::config("the dataset has no [dataset.history]"))
    }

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
                Some(Derived::History(of) | Derived::Candidates(of))
                    if !matches!(rule, Rule::AsManyAs(..)) =>
                {
                    of.map_or(layout.item, |feature| layout.features[feature].column)
                }
                Some(_) => return None,
            };
            Some((source, rule.clone()))
        };
        let rules: Vec<_> = self.rules.iter().filter_map(of_source).collect();
        let mut schema =
            Self::with_texts(&desc, &headings)?.with_rules(&rules).with_tables(self.tables.clone());
        (schema.is_scored, schema.desc.shuffle) = (self.is_scored, super::Shuffle::None);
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
    /// of the log, and then the history's items and their times.
    pub fn with_given_history(&self, used: &HashSet<String>) -> Result<Self> {
        let layout = self.layout()?;
        let plain = DatasetDesc { history: None, ..self.desc.clone() };
        let mut slots = Self::new(&plain)?.slots_using(used)?;
        let (item, history) = (&layout.desc.item, slot_names::history(&layout.desc.item));
        let is_used = |wanted: fn(&Derived) -> bool| {
            let derived = layout.derived.iter().zip(&self.slots[layout.own_slots..]);
            derived.filter(|(it, _)| wanted(it)).any(|(_, slot)| used.contains(&slot.name))
        };
        let source = plain
            .slot_named(item)
            .filter(|_| is_used(|it| matches!(it, Derived::History(_) | Derived::Seconds)));
        slots.extend(source.map(|source| {
            let namespace = source.namespace.as_ref().unwrap_or(item).clone();
            let namespace = self.slots[layout.item].hashed.then_some(namespace);
            SlotDesc {
                namespace,
                spelling: source.spelling,
                ..SlotDesc::new(&history, source.kind)
            }
        }));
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
