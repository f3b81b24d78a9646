//! The `[dataset.history]` section.

use oxteam_base::setters;
use serde::{Deserialize, Serialize};

/// What a model learns from the histories, and so what one of its rows is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HistoryTask {
    /// A row is a stretch of one user's items, each of which has the next one as its target.
    Sequence,
    /// A row is one event with the items before it, and its own item is the target.
    Retrieval,
    /// A row is one event with the items before it, and has a label.
    Ranking,
}

/// Makes the rows a log of events, from which each user's history is built: `[dataset.history]`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct HistoryDesc {
    /// What a model learns from them.
    pub task: HistoryTask,
    /// The slot or column that says whose event a row is.
    pub user: String,
    /// The slot with the row's item, or with a list of items in their order.
    pub item: String,
    /// The slot or column with the time, or any number that orders events. By default they come in
    /// the order of the files.
    pub time: Option<String>,
    /// The most items in one history.
    #[serde(default = "usual_length")]
    pub max_len: usize,
    /// The slots that describe the item. Histories and candidates have them too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub item_features: Vec<String>,
    /// The slots that describe an event, such as its rating, with one value each. Histories have them too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub event_features: Vec<String>,
    /// A slot with one number, such as a click. Only rows where it is above 0 enter histories.
    pub when: Option<String>,
    /// For `sequence` and `retrieval`: a batch's candidates are its own targets and so many random
    /// items, and not the whole catalogue. For `ranking` without a label: the random items that each
    /// event is told apart from.
    pub negatives: Option<usize>,
}

fn usual_length() -> usize {
    50
}

impl HistoryDesc {
    /// Histories of these users and items, in the order of the files.
    pub fn new(task: HistoryTask, user: impl Into<String>, item: impl Into<String>) -> Self {
        Self {
            task,
            user: user.into(),
            item: item.into(),
            time: None,
            max_len: usual_length(),
            item_features: Vec::new(),
            event_features: Vec::new(),
            when: None,
            negatives: None,
        }
    }

    setters! {
        some_into time: String,
        value max_len: usize,
        list item_features: String,
        list event_features: String,
        some_into when: String,
        some negatives: usize,
    }

    /// Whether a model picks the next item out of the catalogue.
    #[doc(hidden)]
    pub fn retrieves(&self) -> bool {
        self.task != HistoryTask::Ranking
    }

    /// Whether a model tells an event's item from others, and so must see nothing else of that event.
    pub(crate) fn guesses_items(&self) -> bool {
        self.retrieves() || self.negatives.is_some()
    }
}
