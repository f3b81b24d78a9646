//! A trainer's rows: those that it trains on, those that it evaluates on, and any being preloaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Cancel, Error, Pool, Result};
use oxteam_dataset::{
    Dataset, DatasetDesc, Fingerprinter, HoldoutBy, LatestCatalogue, OnBadRow, Part, Preload,
    Rejects, Schema, Settings, Shuffle, Source,
};

use super::rejects::rejects_path;
use super::{Distributed, Mode, OutputFolder};
use crate::config::TrainerDesc;
use crate::store::Progress;

pub(super) struct Datasets {
    pub main: Dataset,
    eval: Option<Dataset>,
    /// The share of the main files' rows that `eval` takes in training, if it has none of its own.
    pub holdout: Option<f64>,
    /// The step size of a resumed run that cannot change it. The ranks' shares of the rows depend
    /// on it.
    pub locked_step_size: Option<usize>,
    preload: Option<Preload>,
    pub rejects: Option<Arc<Rejects>>,
    pub catalogue: LatestCatalogue,
    holds_last_items: bool,
}

impl Datasets {
    /// `eval_source` is the application's own, which replaces `[eval]`.
    pub fn new(
        (desc, output): (&TrainerDesc, &OutputFolder),
        dist: &Distributed,
        pool: &Pool,
        locked_step_size: Option<usize>,
        schema: Schema,
        (source, eval_source): (Source, Option<Source>),
    ) -> Result<Self> {
        let section = desc.eval.clone().unwrap_or_default();
        let share = section.holdout.unwrap_or(0.0);
        let is_share = (0.0..1.0).contains(&share);
        require(is_share, "eval.holdout", "is a share of the rows, from 0 to below 1")?;
        if share > 0.0 && matches!(eval_source, Some(Source::Frame(..))) && dist.is_rank_zero() {
            tracing::warn!(
                "eval.holdout has no effect beside eval_data, so every row of the dataset is trained on; remove it or set it to 0"
            );
        }
        let own_rows = eval_source.or((!section.files.is_empty()).then_some(Source::Files));
        let holdout = (share > 0.0 && own_rows.is_none()).then_some(share);
        let problem =
            "would part the rows that dataset.merge_by_lineid joins; give eval.files instead";
        require(holdout.is_none() || !desc.dataset.merge_by_lineid, "eval.holdout", problem)?;

        let rejects = match desc.dataset.on_bad_row {
            OnBadRow::Skip => rejects_path(desc, output.local(&desc.trainer), dist.file_ranks)
                .map(Rejects::new)
                .map(Arc::new),
            _ => None,
        };
        let catalogue = LatestCatalogue::default();
        let settings = Settings {
            catalogue: Arc::clone(&catalogue),
            pool: pool.clone(),
            seed: desc.trainer.seed,
            storage: desc.storage.clone(),
            rejects: rejects.clone(),
            ranks: dist.sharing_rows(desc, locked_step_size),
            holdout_by: section.by.map(|name| HoldoutBy { name, split: section.split }),
        };
        let main = Dataset::new(schema, source, settings);
        let mut eval = own_rows
            .or(holdout.map(|_| Source::Files))
            .map(|source| main.with_source(source, section.files));
        if let Some(eval) = &mut eval {
            eval.change(|desc| desc.shuffle = Shuffle::None)?;
        }
        Ok(Self {
            main,
            eval,
            holdout,
            locked_step_size,
            preload: None,
            rejects,
            catalogue,
            holds_last_items: section.last_item,
        })
    }

    /// The rows that a run of this kind is evaluated on. A forward-only run holds none out.
    pub fn eval(&mut self, mode: Mode) -> Option<&mut Dataset> {
        if mode == Mode::Train || self.holdout.is_none() { self.eval.as_mut() } else { None }
    }

    /// The rows to train on and those to evaluate on, for use side by side.
    pub fn both(&mut self) -> (&mut Dataset, Option<&mut Dataset>) {
        (&mut self.main, self.eval.as_mut())
    }

    /// Lists the files for a run of this many epochs.
    pub fn prepare(&mut self, mode: Mode, epochs: usize, cancel: &Cancel) -> Result<()> {
        self.prepare_main(mode, epochs, cancel)?;
        self.prepare_eval(epochs, cancel)
    }

    fn prepare_main(&mut self, mode: Mode, epochs: usize, cancel: &Cancel) -> Result<()> {
        self.main.prepare(self.part(mode), epochs, cancel).map_err(|error| error.at("dataset"))?;
        self.main.split(cancel).map_err(|error| error.at("eval.by"))?;
        self.main.take_examples(self.holds_last_items && mode == Mode::Train);
        Ok(())
    }

    pub fn prepare_eval(&mut self, epochs: usize, cancel: &Cancel) -> Result<()> {
        match (&mut self.eval, self.holdout) {
            (None, _) => Ok(()),
            (Some(_), holdout)
                if self.main.lacks_log() || (holdout.is_some() && self.main.paths().len() == 0) =>
            {
                self.prepare(Mode::Train, epochs, cancel)
            }
            (Some(eval), Some(share)) => {
                eval.hold_out_of(&self.main, share);
                Ok(())
            }
            (Some(eval), None) => {
                let prepared = eval.prepare(Part::All, epochs, cancel);
                prepared
                    .and_then(|()| eval.continue_log_of(&self.main))
                    .map_err(|error| error.at("eval"))
            }
        }
    }

    /// For the training files and the evaluation's own. A rank that `reads` no data has no files.
    pub fn fingerprinters(&self, reads: bool) -> [Fingerprinter; 2] {
        let eval = if self.holdout.is_none() { self.eval.as_ref() } else { None };
        [Some(&self.main), eval].map(|dataset| match dataset {
            Some(dataset) if reads => dataset.fingerprinter(),
            _ => Box::new(|_: &Cancel| Ok(Vec::new())),
        })
    }

    /// Restores the shuffles from a checkpoint, and avoids reporting the same bad rows twice.
    pub fn resume(&mut self, progress: &Progress, same_eval: bool) {
        self.main.restore(progress.shuffles);
        if progress.epoch > 0 || progress.epoch_ended || self.main.schema().desc().in_memory {
            self.main.assume_bad_rows_known();
        }
        let was_evaluated = same_eval && (progress.epoch > 0 || progress.evaluated_at > 0);
        if was_evaluated && let Some(eval) = &mut self.eval {
            eval.assume_bad_rows_known();
        }
    }

    /// Every file that was listed.
    pub fn inputs(&self) -> Vec<&Path> {
        let tables = self.main.schema().desc().joins.iter().flat_map(|join| &join.files);
        let rows = [&self.main].into_iter().chain(&self.eval).flat_map(Dataset::paths);
        rows.chain(tables.map(PathBuf::as_path)).collect()
    }

    /// Changes keys of both datasets that decide how their rows are read.
    pub fn change(&mut self, change: impl Fn(&mut DatasetDesc)) -> Result<()> {
        self.all()
            .try_for_each(|dataset| dataset.change(&change))
            .map_err(|error| error.at("dataset"))
    }

    /// Loads the training rows into memory, and returns their number.
    pub fn load(&mut self, cancel: &Cancel) -> Result<u64> {
        self.require_in_memory()?;
        self.prepare_main(Mode::Train, 1, cancel)?;
        self.main.load(0, cancel)
    }

    pub fn start_preload(&mut self, files: Vec<PathBuf>) -> Result<()> {
        self.require_in_memory()?;
        if self.preload.is_some() {
            return Err(Error::config("a preload is under way; call wait_preload_done first"));
        }
        let preload =
            Preload::start(self.main.with_source(Source::Files, files), self.part(Mode::Train));
        self.preload = Some(preload.map_err(|error| error.at("dataset"))?);
        Ok(())
    }

    pub fn finish_preload(&mut self, cancel: &Cancel) -> Result<u64> {
        let none = || Error::config("no preload is under way; call preload_into_memory first");
        self.preload.take().ok_or_else(none)?.replace(&mut self.main, cancel)?;
        self.load(cancel)
    }

    pub fn release(&mut self) {
        self.all().for_each(Dataset::release);
    }

    pub fn keep_no_rejects(&mut self) {
        self.all().for_each(Dataset::keep_no_rejects);
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Dataset> {
        [&mut self.main].into_iter().chain(&mut self.eval)
    }

    fn part(&self, mode: Mode) -> Part {
        match self.holdout {
            Some(share) if mode == Mode::Train => Part::Training(share),
            _ => Part::All,
        }
    }

    fn require_in_memory(&self) -> Result<()> {
        let in_memory = self.main.schema().desc().in_memory;
        require(in_memory, "dataset.in_memory", "must be true for rows to be loaded")
    }
}
