//! What a training run has left in its output folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::{Error, IoContext, Result};
use oxteam_dataset::{Fingerprint, SlotType};
use oxteam_engine::{MetricDesc, MetricOp, Precision};
use oxteam_workers::BatchEvent;
use parking_lot::Mutex;
use serde::Serialize;

use super::delong::{OTHER_ROWS, Placements};
use crate::config::{EvalDesc, TrainerDesc, TrainerOptions, resolved_path};
use crate::report::{LINES, Record, RecordKind};
use crate::trainer::{MultiTrainer, is_better};

/// Scoring again may give an AUC this far from the recorded one, and further if that one came from
/// factors that were rounded.
const AUC_SLACK: f64 = 5e-5;
const ROUNDED_AUC_SLACK: f64 = 1e-3;

#[derive(Debug, Serialize)]
pub(super) struct StoredRun {
    pub name: String,
    /// That of the saved model: its evaluation if there is one, and else its last epoch.
    pub result: Record,
    #[serde(skip)]
    pub desc: TrainerDesc,
    #[serde(skip)]
    pub records: Vec<Record>,
    #[serde(skip)]
    folder: PathBuf,
}

impl StoredRun {
    pub fn read(folder: &Path) -> Result<Self> {
        let (name, history) = (folder.display().to_string(), folder.join(LINES));
        if oxteam_base::stream::scheme_of(folder).is_some() {
            return Err(Error::config(format!(
                "{name} is on another system; copy its config.toml and {LINES} to a folder here"
            )));
        }
        let Some(config) = resolved_path(folder).filter(|_| history.is_file()) else {
            return Err(Error::config(format!(
                "{name} has no training run; name the folder that was the run's trainer.output"
            )));
        };
        let (desc, text) = (TrainerDesc::from_file(config)?, fs::read_to_string(&history));
        let text = text.cannot("read", &history)?;
        // A run that goes on may be in the middle of a line.
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let parse = |(line, number): (&str, u64)| {
            serde_json::from_str(line).map_err(|error| {
                Error::other(format!("line {number} of {} is damaged: {error}", history.display()))
            })
        };
        let records: Vec<Record> = lines.zip(1..).map(parse).collect::<Result<_>>()?;
        let last = |over| records.iter().rfind(|record| record.over == over);
        let result = best(&desc, &records).or(last(RecordKind::Eval)).or(last(RecordKind::Epoch));
        let unfinished =
            || Error::other(format!("{name} has not finished an epoch or an evaluation"));
        let result = result.ok_or_else(unfinished)?.clone();
        Ok(Self { name, result, desc, records, folder: folder.to_owned() })
    }

    /// The names of its AUCs on held-out rows.
    pub fn aucs(&self) -> impl Iterator<Item = &str> {
        let is_held_out = self.result.over == RecordKind::Eval;
        let aucs = metrics(&self.desc).filter(move |it| is_held_out && it.op == MetricOp::Auc);
        aucs.map(|metric| metric.name.as_str())
    }

    /// Fails unless both runs hold out the same rows of files with the same names and content.
    pub fn check_same_rows(&self, other: &Self) -> Result<()> {
        let [own, theirs] = [self, other].map(|Self { name, desc, .. }| {
            let EvalDesc { files, holdout, by, split, .. } = desc.eval.clone().unwrap_or_default();
            if files.is_empty() && (desc.dataset.files.is_empty() || !desc.has_held_out_rows() && !desc.holds_last_items()) {
                return Err(Error::other(format!(
                    "{name} has no held-out files to score again, as when it has run on a data frame or with --follow"
                )));
            }
            let (files, share) = if files.is_empty() {
                (&desc.dataset.files, Some((holdout, by, split)))
            } else {
                (&files, None)
            };
            Fingerprint::of_entries(files, &desc.storage).map(|files| (files, share))
        });
        let (own, theirs) = (own?, theirs?);
        let is_same = own.1 == theirs.1 && Fingerprint::compare(&own.0, &theirs.0).is_ok();
        if is_same { Ok(()) } else { Err(Error::other(OTHER_ROWS)) }
    }

    /// Scores the held-out rows with the saved model, on the CPU.
    pub fn scores(&self, metric: &str) -> Result<Placements> {
        let Self { name, desc, folder, .. } = self;
        if !folder.join("model").exists() {
            return Err(Error::other(format!("{name} has no model")));
        }
        if desc.dataset.slots.iter().any(|slot| slot.kind == SlotType::Weight) {
            return Err(Error::other(format!("the rows of {name} have weights")));
        }
        let is_rounded = desc.trainer.tf32 || desc.trainer.precision != Precision::F32;
        let slack = if is_rounded { ROUNDED_AUC_SLACK } else { AUC_SLACK };
        let found = self.score_again(metric).map_err(|error| error.context(&self.name))?;
        if self.result.get(metric).is_some_and(|auc| (auc - found.auc()).abs() <= slack) {
            return Ok(found);
        }
        Err(Error::other(format!(
            "the saved model of {} now scores {:.5}, so it or its rows have changed",
            self.name,
            found.auc()
        )))
    }

    fn score_again(&self, metric: &str) -> Result<Placements> {
        let mut desc = self.desc.clone();
        let inputs = metrics(&desc).find(|it| it.name == metric).map(|it| it.inputs.clone());
        let Some(Ok([score, label])) = inputs.map(<[String; 2]>::try_from) else {
            return Err(Error::config(format!("`{metric}` must have a score and a label")));
        };
        desc.trainer =
            TrainerOptions::default().seed(desc.trainer.seed).init_from(self.folder.join("model"));
        desc.eval = desc.eval.map(|it| EvalDesc {
            holdout: it.holdout,
            by: it.by,
            split: it.split,
            ..EvalDesc::new(it.files)
        });
        for layer in desc.model.iter_mut().flat_map(|model| &mut model.layers) {
            *layer = layer.clone().with("device", "cpu");
        }
        (desc.optimizer, desc.dump, desc.checkpoint) = (None, None, None);
        (desc.dataset.cache, desc.dataset.rejects) = (None, None);

        let rows = Arc::new(Mutex::new(Vec::new()));
        let all = Arc::clone(&rows);
        let collect = move |event: &BatchEvent<'_>| {
            let (scores, labels) = (event.scope.get(&score)?, event.scope.get(&label)?);
            if scores.items() != event.rows || labels.items() != event.rows {
                return Err(Error::other("the test takes one score for each row"));
            }
            let mut all = all.lock();
            for (row, origin) in event.scope.batch().origins.iter().enumerate() {
                let (score, label) =
                    (scores.number(scores.row_range(row).end - 1), labels.number(row));
                if label > 0.0 && label < 1.0 {
                    return Err(Error::other("the test takes labels of 0 and 1"));
                }
                all.extend(
                    (label >= 0.0).then_some(((origin.file, origin.line), (label > 0.0, score))),
                );
            }
            Ok(())
        };
        MultiTrainer::new(desc)?.evaluate_with(&[Box::new(collect)])?;
        let mut rows = std::mem::take(&mut *rows.lock());
        rows.sort_unstable_by_key(|(place, _)| *place);
        Ok(Placements::new(&Vec::from_iter(rows.into_iter().map(|(_, row)| row))))
    }
}

fn metrics(desc: &TrainerDesc) -> impl Iterator<Item = &MetricDesc> {
    desc.model.iter().flat_map(|model| &model.metrics)
}

/// The evaluation whose model early stopping has kept.
fn best<'a>(desc: &TrainerDesc, records: &'a [Record]) -> Option<&'a Record> {
    let eval = desc.eval.as_ref().filter(|eval| eval.patience.is_some())?;
    let name = desc.deciding_metric();
    let (op, min_delta) = (desc.ordered_metric(name).ok()?, eval.min_delta.unwrap_or(0.0));
    records.iter().filter(|record| record.over == RecordKind::Eval).fold(None, |best, record| {
        if is_better(record, best, (name, op), min_delta) { Some(record) } else { best }
    })
}
