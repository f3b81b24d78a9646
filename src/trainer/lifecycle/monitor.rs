//! Recording a training run's metrics, and saving its best model for early stopping.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use oxteam_base::Result;
use oxteam_engine::{Stats, TableSize};

use super::evaluation::Evaluation;
use crate::config::TrainerDesc;
use crate::report::{Calibration, History, Metrics, Record, RecordKind, Report, Summary};
use crate::store::Progress;
use crate::trainer::RunContext;
use crate::trainer::early_stopping::EarlyStopping;
use crate::trainer::gate::Gate;
use crate::trainer::outputs::Outputs;

/// While a run goes on, its page is written no more often than this.
const PAGE_PERIOD: Duration = Duration::from_secs(10);

/// The default one, which a forward-only run has, does nothing.
#[derive(Default)]
pub(super) struct TrainingMonitor {
    /// The least number of batches in a window, and whether it grows. `None` without an output
    /// folder.
    window: Option<(u64, bool)>,
    eval_every: Option<u64>,
    pub stopping: Option<EarlyStopping>,
    pub gate: Option<Gate>,
    /// Only rank 0 has it.
    pub history: Option<History>,
    page_written: Option<Instant>,
    calibration: Option<Calibration>,
    eval_seconds: f64,
    pub saving_seconds: f64,
}

impl TrainingMonitor {
    pub fn new(desc: &TrainerDesc, outputs: &mut Outputs, workers: usize) -> Self {
        let least = (4 * workers as u64).next_power_of_two();
        let window = desc.trainer.log_every.map_or((least, true), |batches| (batches, false));
        Self {
            window: desc.trainer.output.is_some().then_some(window),
            eval_every: desc.eval.as_ref().and_then(|eval| eval.every_batches),
            stopping: outputs.stopping.take(),
            gate: outputs.gate.take(),
            page_written: Some(Instant::now()),
            ..Self::default()
        }
    }

    pub fn has_history(&self) -> bool {
        self.window.is_some()
    }

    /// The batch at which the next window ends, and that at which the next evaluation is due.
    pub fn next_stops(&self, batches: u64) -> [u64; 2] {
        // Each pause costs about a millisecond, so there are few in a long run.
        let length = |(least, grows): (u64, bool)| {
            if grows { least.max((batches + 1).next_power_of_two() / 16) } else { least }
        };
        let next = |period: u64| (batches / period + 1).saturating_mul(period);
        [self.window.map(length), self.eval_every].map(|period| period.map_or(u64::MAX, next))
    }

    pub fn end_window(
        &mut self,
        mut stats: Stats,
        progress: &mut Progress,
        context: &RunContext,
    ) -> Result<()> {
        let seconds =
            progress.seconds - progress.window_start.replace(progress.seconds).unwrap_or(0.0);
        let updates = std::mem::take(&mut progress.update_stats);
        let Progress { epoch, batches, .. } = *progress;
        let metrics = Metrics::new(0, &mut stats, &context.program);
        if metrics.rows == 0 {
            return Ok(());
        }
        let record = Record {
            staleness: updates.staleness(),
            group_size: updates.group_size(),
            ..Record::new(RecordKind::Window, epoch, batches, &metrics, seconds)
        };
        self.add(record, progress, context)
    }

    pub fn end_epoch(
        &mut self,
        stats: &mut Stats,
        progress: &mut Progress,
        context: &RunContext,
    ) -> Result<()> {
        if !self.has_history() {
            return Ok(());
        }
        if self.calibration.as_ref().is_none_or(|it| it.over == RecordKind::Epoch) {
            let curves = stats.calibration_curves(&context.program);
            self.calibration = Some(Calibration { over: RecordKind::Epoch, curves });
        }
        let metrics = Metrics::new(0, stats, &context.program);
        let seconds = progress.seconds - progress.epoch_start;
        let record =
            Record::new(RecordKind::Epoch, progress.epoch, progress.batches, &metrics, seconds);
        self.add(record, progress, context)
    }

    /// Records an evaluation, and saves the model if it is the best. Returns whether to stop.
    pub fn add_evaluation(
        &mut self,
        evaluation: &mut Evaluation,
        progress: &mut Progress,
        context: &RunContext,
    ) -> Result<bool> {
        if self.stopping.is_none() {
            progress.health[1] = std::mem::take(&mut evaluation.health);
        }
        // A periodic evaluation that falls on the end of an epoch comes twice, but counts once.
        if !self.has_history()
            || std::mem::replace(&mut progress.evaluated_at, progress.batches) == progress.batches
        {
            return Ok(self.should_stop(progress));
        }
        let (Progress { epoch, batches, .. }, seconds) = (&*progress, evaluation.seconds);
        let record = Record::new(RecordKind::Eval, *epoch, *batches, &evaluation.metrics, seconds);
        let passed =
            self.gate.as_ref().is_none_or(|it| it.objection(&evaluation.metrics).is_none());
        let is_best =
            self.stopping.as_ref().map(|it| it.update_best(&record, passed, &mut progress.best));
        if is_best == Some(true) {
            progress.health[1] = std::mem::take(&mut evaluation.health);
            if let Some(path) = context.desc.trainer.model_path() {
                let started = Instant::now();
                context.save_model(&path, &progress.inputs)?;
                self.saving_seconds += started.elapsed().as_secs_f64();
            }
        }
        if self.stopping.as_ref().is_some_and(|it| it.is_on_plateau(progress.best.as_ref())) {
            progress.plateaus = progress.plateaus.saturating_add(1);
            let factor = self.set_rates(progress, context);
            tracing::info!(
                "on a plateau, so learning rates are now {factor:.1e} times the config's"
            );
        }
        if is_best != Some(false) {
            let curves = evaluation.stats.calibration_curves(&context.program);
            self.calibration = Some(Calibration { over: RecordKind::Eval, curves });
        }
        self.eval_seconds += evaluation.seconds;
        self.add(record, progress, context)?;
        Ok(self.should_stop(progress))
    }

    /// Lowers the learning rates for the plateaus so far, and returns the factor.
    pub fn set_rates(&self, progress: &Progress, context: &RunContext) -> f64 {
        let factor = self.stopping.as_ref().map_or(1.0, |it| it.rate_factor(progress.plateaus));
        context.root.set_rate_factor(factor);
        factor
    }

    pub fn should_stop(&self, progress: &Progress) -> bool {
        self.stopping.as_ref().is_some_and(|stopping| stopping.should_stop(progress.best.as_ref()))
    }

    pub fn write_page(
        &mut self,
        state: &str,
        progress: &Progress,
        desc: &TrainerDesc,
        report: Option<&Report>,
    ) -> Result<Option<PathBuf>> {
        let summary = Summary {
            desc,
            state,
            best: progress.best.as_ref().map(|(record, _)| record),
            calibration: self.calibration.as_ref(),
            tally: &progress.tally,
            sampled_out: progress.sampled_out,
            seconds: [
                ("training", progress.seconds),
                ("evaluation", self.eval_seconds),
                ("saving", self.saving_seconds),
            ],
            profile: report.and_then(|report| report.profile.as_ref()),
            warnings: report.map_or(&[], |report| &report.warnings),
        };
        self.page_written = Some(Instant::now());
        self.history.as_ref().map(|history| history.write_page(&summary)).transpose()
    }

    fn add(
        &mut self,
        mut record: Record,
        progress: &mut Progress,
        context: &RunContext,
    ) -> Result<()> {
        if record.over != RecordKind::Eval {
            record.tables = table_sizes(context)?;
        }
        let Some(history) = &mut self.history else { return Ok(()) };
        history.push(record)?;
        progress.records = history.count;
        if self.page_written.is_some_and(|written| written.elapsed() >= PAGE_PERIOD) {
            let (batches, epoch) = (progress.batches, progress.epoch + 1);
            let state = format!("Not finished: at batch {batches}, in epoch {epoch}.");
            self.write_page(&state, progress, &context.desc, None)?;
        }
        Ok(())
    }
}

/// The sizes of the growing tables, summed over all ranks.
pub(in crate::trainer) fn table_sizes(context: &RunContext) -> Result<BTreeMap<String, TableSize>> {
    let root = &context.root;
    let own: Vec<_> =
        root.names().filter_map(|name| Some((name.to_owned(), root.table_size(name)?))).collect();
    let mut sizes = BTreeMap::<String, TableSize>::new();
    for (name, size) in context.all_gather("the sizes of tables", &own)?.into_iter().flatten() {
        let sum = sizes.entry(name).or_default();
        *sum = *sum + size;
    }
    Ok(sizes)
}
