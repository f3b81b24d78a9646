//! The slots that `dataset.history` adds to a batch.

mod checks;
mod inputs;

use oxteam_base::config::require;
use oxteam_base::{Error, Result, Slot, ValueType, history as slot_names};

pub(crate) use self::inputs::LogSchema;
use super::{HistoryDesc, HistoryTask, Schema, Shard};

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
    /// These have one value each, and only histories have them.
    pub event_features: Vec<ItemFeature>,
    pub derived: Vec<Derived>,
}

/// A slot that is made from the log. A feature is given by its number, and `None` is the item's id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Derived {
    History(Option<usize>),
    Event(usize),
    Seconds,
    Candidates(Option<usize>),
    LogQ,
    Next,
    NextWeight,
    Label,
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
        // These describe the target, which a model must not see.
        let mut hidden = Vec::new();
        if layout.desc.guesses_items() {
            hidden.extend(layout.event_features.iter().map(|it| it.column));
        }
        if layout.desc.retrieves() {
            hidden.extend(layout.features.iter().map(|it| it.column).chain(layout.when));
            hidden.extend(layout.listed.iter().chain([&layout.item]));
        }
        hidden.into_iter().for_each(|column| self.slots[column].is_auxiliary = true);
        self.history = Some(layout);
        self.log_schema().map_err(|error| error.at("history"))?;
        Ok(self)
    }

    fn derived_slots(&self, layout: &HistoryLayout) -> Vec<(Derived, Slot)> {
        let (desc, item) = (&layout.desc, &self.slots[layout.item]);
        let [history, candidates] =
            [slot_names::history, slot_names::candidates].map(|name| name(&item.name));
        let of_feature = |list: &str, feature: &ItemFeature| Slot {
            name: format!("{list}.{}", feature.name),
            value_type: feature.value_type.clone().in_runs_of(list),
            is_auxiliary: true,
            ..self.slots[feature.column].clone()
        };
        let list = |list: &str, kind: fn(Option<usize>) -> Derived| {
            let ids = Slot::new(list.to_owned(), ValueType::ids([1]).in_runs_of(list));
            let mut slots = vec![(
                kind(None),
                Slot { hashed: item.hashed, is_auxiliary: list == candidates, ..ids },
            )];
            slots.extend(
                (0..)
                    .zip(&layout.features)
                    .map(|(number, it)| (kind(Some(number)), of_feature(list, it))),
            );
            slots
        };
        let number = |name: String, runs: Option<&str>| {
            let one = ValueType::floats([1]);
            Slot {
                is_auxiliary: true,
                ..Slot::new(name, runs.map_or(one.clone(), |it| one.in_runs_of(it)))
            }
        };
        let mut slots = list(&history, Derived::History);
        slots.extend(
            (0..)
                .zip(&layout.event_features)
                .map(|(number, it)| (Derived::Event(number), of_feature(&history, it))),
        );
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
}
