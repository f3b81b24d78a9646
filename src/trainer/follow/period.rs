//! One period, from its files to its published version.

use std::time::Instant;

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_dataset::{JoinLoader, Schema, Shuffles, Source, Tally};

use super::judge::{Fault, Verdict};
use super::queue::Task;
use super::state::{Outcome, PeriodRecord};
use super::{Decision, Follower};
use crate::report::{Metrics, Record, RecordKind, Report, unix_time};
use crate::store::{InferenceModel, PublishedDir, SavedModel, Version};
use crate::trainer::lifecycle::table_sizes;
use crate::trainer::{Datasets, RunContext};

impl Follower {
    /// Returns the period's record, or `None` if it is to be tried again.
    pub(super) fn handle(&mut self, task: &Task) -> Result<Option<PeriodRecord>> {
        let (mut record, started) = (PeriodRecord::new(&task.name, task.stamp), Instant::now());
        (record.report.late, record.identity) = (task.is_late, task.identity);
        record.report.reason = match task.decision {
            Some(Decision::Skip) => Some("it was skipped with `oxteam periods --skip`".to_owned()),
            None if task.is_late && task.is_new && self.section.skip_late => {
                Some("it is late, and follow.skip_late is set".to_owned())
            }
            _ => None,
        };
        record.is_skipped = record.report.reason.is_some();
        if !record.is_skipped && !self.judge_and_train(task, &mut record)? {
            return Ok(None);
        }
        if !record.report.is_trained() {
            // An earlier try may have left a part of a dump.
            self.remove_outputs_of(&[&task.name])?;
        }
        (record.report.time, record.report.seconds) =
            (unix_time(), started.elapsed().as_secs_f64());
        Ok(Some(record))
    }

    /// Returns whether the `record` has its outcome.
    fn judge_and_train(&mut self, task: &Task, record: &mut PeriodRecord) -> Result<bool> {
        let (accepted, name, started) =
            (task.decision == Some(Decision::Accept), task.name.escape_debug(), Instant::now());
        if task.entries.is_empty() {
            record.report.reason = Some("it has no files".to_owned());
            return Ok(true);
        }
        self.open(task)?;
        let (verdict, seconds) = (self.judge(accepted)?, started.elapsed().as_secs_f64());
        self.state.seconds[1] += seconds;
        let score = match verdict {
            Verdict::Good(score) => score,
            Verdict::Failed(Fault { reason, may_pass: true }) if !task.is_last_try => {
                RunContext::new(&self.trainer)
                    .warn(&[format!("period {name} will be tried again: {reason}")]);
                return Ok(false);
            }
            Verdict::Failed(Fault { reason, may_pass }) => {
                let before = self.state.find(&task.name).map_or(0, |it| it.failed_reads);
                record.failed_reads = if may_pass { before.saturating_add(1) } else { 0 };
                record.report.reason = Some(reason);
                return Ok(true);
            }
            Verdict::Refused(score, reason) => {
                record.report.set_metrics(&score);
                (record.report.reason, record.is_refused) = (Some(reason), true);
                return Ok(true);
            }
        };
        score.iter().for_each(|score| record.report.set_metrics(score));
        if RunContext::new(&self.trainer)
            .all_gather("the start of a period", &self.trainer.cancel.stops_following())?
            .contains(&true)
        {
            return Ok(false);
        }

        let (report, version) = match self.train_and_publish(task) {
            Ok(Some(both)) => both,
            Ok(None) => {
                tracing::warn!(
                    "period {name} has changed while it was read, and will be tried again"
                );
                return self.restore().map(|()| false);
            }
            Err(error) if !matches!(error.kind(), ErrorKind::Data | ErrorKind::Numeric) => {
                return Err(error);
            }
            Err(error) if self.outlives_failures() => {
                record.report.reason =
                    Some(format!("training on it has failed, and was undone: {error}"));
                return self.restore().map(|()| true);
            }
            Err(error) => {
                let advice = format!(
                    "to go on without it, run `oxteam periods {} --skip {name}`",
                    self.output.display()
                );
                return Err(Error::new(error.kind(), format!("{error}; {advice}")));
            }
        };
        let own = &mut record.report;
        (own.outcome, own.version, own.accepted) =
            (Outcome::Trained, Some(version.number), accepted);
        (own.rows, own.rows_skipped) = (report.rows_used, report.rows_skipped);
        self.state.version = Some(version);
        self.note_training(score.as_ref().map(|score| (score, seconds)), report).map(|()| true)
    }

    /// Points the trainer at the period's files, and at its folders for dumps and bad rows.
    fn open(&mut self, task: &Task) -> Result<()> {
        let (schema, files) = (
            self.schema_for(task)?,
            Vec::from_iter(task.entries.iter().map(|it| self.root.join(it))),
        );
        let (dump, rejects) = (self.dump_root(), self.rejects_root());
        let trainer = &mut self.trainer;
        if let Some((desc, root)) = trainer.desc.dump.as_mut().zip(dump) {
            desc.path = Some(root.join(&task.name));
        }
        if let Some(root) = rejects {
            trainer.desc.dataset.rejects = Some(root.join(&task.name).join("rejects.tsv"));
        }
        let shuffles = trainer.datasets.main.shuffles();
        trainer.datasets = Datasets::new(
            (&trainer.desc, &trainer.output_folder),
            &trainer.dist,
            &trainer.pool,
            None,
            schema,
            (Source::Files, None),
        )?;
        trainer.datasets.main.restore(Shuffles { spreads: 0, ..shuffles });
        trainer.batches_so_far = self.state.batches;
        trainer.set_files(files);
        Ok(())
    }

    /// The schema, with the side tables read again if their files have changed and all ranks find the same.
    fn schema_for(&mut self, task: &Task) -> Result<Schema> {
        let (schema, context) =
            (self.trainer.datasets.main.schema().clone(), RunContext::new(&self.trainer));
        let Some(stamp) = task.tables_stamp.filter(|stamp| *stamp != self.tables_stamp) else {
            return Ok(schema);
        };
        let loader =
            JoinLoader { storage: &self.desc.storage, cancel: &context.cancel, for_saving: true };
        let newer = loader.load(schema.clone(), |_| Ok(None));
        let hashes = |it: &Schema| Vec::from_iter(it.tables().iter().map(|table| table.hash()));
        let all = context.all_gather(
            "the comparison of side tables",
            &newer.as_ref().map(hashes).map_err(Error::to_string),
        )?;
        let problem = match (newer, all.iter().find_map(|it| it.as_ref().err())) {
            (Ok(newer), None) if all.iter().all(|it| *it == all[0]) => {
                tracing::info!("the side tables have changed, and were read again");
                self.tables_stamp = stamp;
                return Ok(newer);
            }
            (_, problem) => problem.map_or("the ranks have read different files", String::as_str),
        };
        context.warn(&[format!("the side tables stay as they were: {problem}")]);
        Ok(schema)
    }

    /// `None` if the period has changed meanwhile, so that rows may have been trained on which nobody has judged.
    fn train_and_publish(&mut self, task: &Task) -> Result<Option<(Report, Version)>> {
        let report = self.trainer.train()?;
        let (context, started) = (RunContext::new(&self.trainer), Instant::now());
        let has_changed =
            self.queue.as_ref().is_some_and(|queue| queue.has_changed(task, &context.cancel));
        if context.all_gather("the end of a period", &has_changed)?[0] {
            return Ok(None);
        }
        let (model, last) = (InferenceModel::of(&self.desc, &[])?, self.state.version.as_ref());
        let saver = context.saver(&self.trainer.inputs);
        let version = saver.publish(
            &PublishedDir::of(&self.output, &context.storage),
            (&model, &self.section.publish),
            last,
            &task.name,
        )?;
        self.state.seconds[2] += started.elapsed().as_secs_f64();
        Ok(Some((report, version)))
    }

    /// Goes back to the weights of the last checkpoint.
    fn restore(&mut self) -> Result<()> {
        let (trainer, lost) =
            (&mut self.trainer, || Error::other("there is no checkpoint to go back to"));
        let saved = SavedModel::open_checkpoint(
            &trainer.base.as_ref().ok_or_else(lost)?.folder,
            &trainer.storage,
        );
        let saved = SavedModel::open_on_all_ranks(
            || saved,
            &trainer.dist.group(&trainer.cancel.current()),
            &trainer.pool,
        )??;
        trainer.scopes = None;
        trainer.root = trainer.stages.new_root(self.desc.trainer.seed, &trainer.dist)?;
        trainer.root.record_removals();
        let report = trainer.load(&saved, None)?;
        report.require_all(&saved)?;
        trainer.note_loaded(report);
        Ok(())
    }

    /// Adds the period to the totals and to the history. `score` comes with the seconds that it took.
    fn note_training(&mut self, score: Option<(&Metrics, f64)>, report: Report) -> Result<()> {
        let (epoch, state) = (self.state.trained as usize, &mut self.state);
        let scored = score.map(|(score, seconds)| {
            Record::new(RecordKind::Eval, epoch, state.batches, score, seconds)
        });
        state.batches = self.trainer.batches_so_far;
        let trained = Record {
            tables: table_sizes(&RunContext::new(&self.trainer))?,
            ..Record::new(RecordKind::Epoch, epoch, state.batches, &report.train, report.seconds)
        };
        let Report { rows_read: read, rows_used, rows_sampled_out, skipped_by_reason, .. } = report;
        state.tally.add(&Tally {
            read,
            used: rows_used + rows_sampled_out,
            skipped_by_reason,
            joins: Vec::new(),
        });
        state.seconds[0] += report.seconds;
        if let Some(history) = &mut self.history {
            for record in scored.into_iter().chain([trained]) {
                state.records = history.push(record)?;
            }
        }
        Ok(())
    }
}
