//! What `init` writes for a log of events, and how it sizes the run.

use oxteam_dataset::{HistoryDesc, HistoryTask, InferredDataset, LogSize};
use oxteam_engine::Preset;

use super::model::Schedule;
use super::{list, quoted};

/// A catalogue up to this size is cheap enough to score whole.
const WHOLE_CATALOGUE: usize = 4096;
const NEGATIVES: usize = 2048;
/// At least so many users choose the best epoch, which is enough to tell epochs apart.
const VALIDATED_USERS: f64 = 8000.0;
/// A run goes on for about so many updates without a gain.
const PATIENT_UPDATES: f64 = 1700.0;
/// Training stops after about this many events at the latest, but has at least one epoch.
const MOST_EVENTS: f64 = 1e8;

/// What a preset learns from a log.
pub(super) fn task_of(preset: Option<Preset>) -> HistoryTask {
    match preset {
        Some(Preset::Sasrec | Preset::Hstu) => HistoryTask::Sequence,
        Some(Preset::TwoTower) => HistoryTask::Retrieval,
        _ => HistoryTask::Ranking,
    }
}

/// The run of a retrieval model.
pub(super) struct RetrievalRun {
    pub schedule: Schedule,
    holdout: f64,
    patience: usize,
}

impl RetrievalRun {
    /// Also sets the sizes in `dataset.history`. The files have about so many `rows`.
    pub fn new(inferred: &mut InferredDataset, rows: f64) -> Option<Self> {
        let (LogSize { rows: counted, events, users, items }, history) =
            (inferred.log?, inferred.desc.history.as_mut()?);
        if !history.retrieves() {
            return None;
        }
        history.negatives = (items > WHOLE_CATALOGUE).then_some(NEGATIVES);
        let growth = (rows / counted.max(1) as f64).max(1.0);
        let (length, events) = (events as f64 / users.max(1) as f64, events as f64 * growth);
        let targets_per_row = match history.task {
            HistoryTask::Sequence => (length - 2.0).clamp(1.0, history.max_len as f64),
            _ => 1.0,
        };
        let targets = (events / 200.0).clamp(64.0, 2048.0);
        let batch_size = 1 << (targets / targets_per_row).log2().round().max(2.0) as u32;
        let epochs = (MOST_EVENTS / events).clamp(1.0, 200.0) as usize;
        let patience = 2 * (PATIENT_UPDATES * targets / events / 2.0).clamp(2.0, 20.0) as usize;
        // The rows that were not counted may have no new users.
        let holdout = (VALIDATED_USERS / users as f64).min(0.99);
        let holdout = format!("{holdout:.1e}").parse().unwrap_or(holdout);
        Some(Self {
            schedule: Schedule { batch_size, epochs, stops_early: true },
            holdout,
            patience,
        })
    }

    pub fn eval_section(&self) -> String {
        format!(
            "\
last_item = true  # each user's last item is never trained on, and is scored once, at the end
holdout = {}  # for this share of the users, the item before that is held out too, to choose the epoch
patience = {}  # stop after this many epochs that bring no gain on those items, and keep the best
metric = \"ndcg@10\"
plateau_factor = 0.3  # the learning rate falls whenever half as many have brought none
plateau_patience = {}
",
            self.holdout,
            self.patience,
            self.patience / 2
        )
    }
}

pub(super) fn history_section(history: &HistoryDesc) -> String {
    let task = toml::Value::try_from(history.task).map(|it| it.to_string()).unwrap_or_default();
    let negatives = match history.task {
        HistoryTask::Ranking => "each event is told apart from so many random items",
        _ => {
            "each batch chooses among its own items and so many random ones; without this key, among all"
        }
    };
    let keys = [
        Some(format!("task = {task}")),
        Some(format!("user = {}", quoted(&history.user))),
        Some(format!("item = {}", quoted(&history.item))),
        history.time.as_ref().map(|time| format!("time = {}", quoted(time))),
        Some(format!(
            "max_len = {}  # the model sees at most so many earlier items",
            history.max_len
        )),
        (!history.item_features.is_empty())
            .then(|| format!("item_features = {}", list(&history.item_features))),
        (!history.event_features.is_empty()).then(|| {
            format!(
                "event_features = {}  # known only of earlier events",
                list(&history.event_features)
            )
        }),
        history
            .when
            .as_ref()
            .map(|when| format!("when = {}  # only these rows enter histories", quoted(when))),
        history.negatives.map(|count| format!("negatives = {count}  # {negatives}")),
    ];
    keys.into_iter()
        .flatten()
        .fold("\n[dataset.history]\n".to_owned(), |all, key| all + &key + "\n")
}
