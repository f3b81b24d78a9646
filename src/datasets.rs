//! A trainer's rows: those that it trains on, those that it evaluates on, and the next pass's.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::Cancel;
use oxteam_base::config::require;
use oxteam_dataset::{Dataset, Part, Preload, Rejects, Schema, Settings, Source, Stamper};
use oxteam_dump::Ranks;

use crate::checkpoint::Progress;
use crate::job::Job;
use crate::lifecycle::Mode;
use crate::{DatasetDesc, Error, OnBadRow, Result, Shuffle, TrainerDesc};

pub(crate) struct Datasets {
    pub main: Dataset,
    eval: Option<Dataset>,
    /// The share of the main files' rows that `eval` takes in training, if it has none of its own.
    pub holdout: Option<f64>,
    /// The size of a checkpoint's default step, if the ranks' shares of the rows are bound to it.
    pub stuck_step: Option<usize>,
    preload: Option<Preload>,
    pub rejects: Option<Arc<Rejects>>,
}

impl Datasets {
    /// `eval_source` is the application's own, which replaces `[eval]`.
    pub fn new(
        desc: &TrainerDesc,
        job: &Job,
        stuck_step: Option<usize>,
        schema: Schema,
        source: Source,
        eval_source: Option<Source>,
    ) -> Result<Self> {
        desc.storage.check().map_err(|error| error.at("storage"))?;
        let section = desc.eval.clone().unwrap_or_default();
        let share = section.holdout.unwrap_or(0.0);
        require(
            (0.0..1.0).contains(&share),
            "eval.holdout",
            "is a share of the rows, from 0 to below 1",
        )?;
        let own_rows = eval_source.or((!section.files.is_empty()).then_some(Source::Files));
        let holdout = (share > 0.0 && own_rows.is_none()).then_some(share);
        require(
            holdout.is_none() || !desc.dataset.merge_by_lineid,
            "eval.holdout",
            "would part the rows that dataset.merge_by_lineid joins; give eval.files instead",
        )?;

        let skips = desc.dataset.on_bad_row == OnBadRow::Skip;
        let rejects = rejects_path(desc, job.ranks)
            .filter(|_| skips)
            .map(|path| Arc::new(Rejects::new(path)));
        let settings = Settings {
            pool: oxteam_base::Pool::default(), // SHIM: pass the pool of the trainer
            seed: desc.trainer.seed,
            storage: desc.storage.clone(),
            rejects: rejects.clone(),
            ranks: job.sharing_rows(desc, stuck_step),
        };
        let main = Dataset::new(schema, source, settings);
        let mut eval = own_rows
            .or(holdout.map(|_| Source::Files))
            .map(|source| main.with_source(source, section.files));
        eval.iter_mut().try_for_each(|eval| eval.change(|desc| desc.shuffle = Shuffle::None))?;
        Ok(Self { main, eval, holdout, stuck_step, preload: None, rejects })
    }

    /// The rows that a run of this kind is evaluated on. A forward-only run holds none out.
    pub fn eval(&mut self, mode: Mode) -> Option<&mut Dataset> {
        self.eval.as_mut().filter(|_| mode == Mode::Train || self.holdout.is_none())
    }

    /// The rows to train on and those to evaluate on, for use side by side.
    pub fn both(&mut self) -> (&mut Dataset, Option<&mut Dataset>) {
        (&mut self.main, self.eval.as_mut())
    }

    /// Lists the files of a run that goes through them so many times.
    pub fn prepare(&mut self, mode: Mode, epochs: usize, cancel: &Cancel) -> Result<()> {
        self.main.prepare(self.part(mode), epochs, cancel).map_err(|error| error.at("dataset"))?;
        self.prepare_eval(epochs, cancel)
    }

    pub fn prepare_eval(&mut self, epochs: usize, cancel: &Cancel) -> Result<()> {
        match (&mut self.eval, self.holdout) {
            (None, _) => Ok(()),
            (Some(_), Some(_)) if self.main.paths().len() == 0 => {
                self.prepare(Mode::Train, epochs, cancel)
            }
            (Some(eval), Some(share)) => {
                eval.hold_out_of(&self.main, share);
                Ok(())
            }
            (Some(eval), None) => {
                eval.prepare(Part::All, epochs, cancel).map_err(|error| error.at("eval"))
            }
        }
    }

    /// For the rows to train on, and for the evaluation's own. Only a rank that `reads` has any.
    pub fn stampers(&self, reads: bool) -> [Stamper; 2] {
        let eval = if self.holdout.is_none() { self.eval.as_ref() } else { None };
        [Some(&self.main), eval].map(|dataset| match dataset {
            Some(dataset) if reads => dataset.stamper(),
            _ => Box::new(|_: &Cancel| Ok(Vec::new())),
        })
    }

    /// Goes on with the rows as a checkpoint has left them, once they are prepared.
    pub fn resume(&mut self, progress: &Progress, same_eval: bool) {
        self.main.restore(progress.shuffles);
        if progress.epoch > 0 || progress.epoch_ended || self.main.schema().desc().in_memory {
            self.main.assume_bad_rows_known();
        }
        self.eval
            .iter_mut()
            .filter(|_| same_eval && (progress.epoch > 0 || progress.evaluated_at > 0))
            .for_each(Dataset::assume_bad_rows_known);
    }

    /// Cuts the files of bad rows back to a checkpoint's `lengths`. Without them, it removes those
    /// that an earlier run with other ranks has left.
    pub fn open_rejects(
        &self,
        desc: &TrainerDesc,
        ranks: Ranks,
        lengths: Option<&[(String, u64)]>,
    ) -> Result<()> {
        let Some(own) = &self.rejects else { return Ok(()) };
        let length = |file: &Rejects| {
            lengths
                .into_iter()
                .flatten()
                .find(|(name, _)| *name == file.name())
                .map_or(0, |(_, length)| *length)
        };
        lengths.map_or(Ok(()), |_| own.resume(length(own)))?;
        if ranks.rank > 0 || desc.trainer.mpi_size.is_some() {
            return Ok(());
        }
        let path_of =
            |rank: usize, size: usize| rejects_path(desc, Ranks { rank, size, job: Some(0) });
        let folder =
            own.path().parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let path = own.path().with_file_name(entry.file_name());
            let number = path
                .file_stem()
                .and_then(|stem| stem.to_str()?.rsplit_once('-')?.1.parse::<usize>().ok());
            let is_stale = match number.filter(|rank| path_of(*rank, 2).as_ref() == Some(&path)) {
                Some(rank) => rank >= ranks.size || ranks.size == 1,
                None => ranks.size > 1 && path_of(0, 1).as_ref() == Some(&path),
            };
            if is_stale && !self.inputs().contains(&path.as_path()) {
                let file = Rejects::new(path);
                // One that holds no rejected rows is somebody else's, and stays.
                let _ = file.resume(length(&file));
            }
        }
        Ok(())
    }

    /// Every file that was listed.
    pub fn inputs(&self) -> Vec<&Path> {
        [&self.main].into_iter().chain(&self.eval).flat_map(Dataset::paths).collect()
    }

    /// Changes keys that say how rows are dealt.
    pub fn change(&mut self, change: impl Fn(&mut DatasetDesc)) -> Result<()> {
        self.all()
            .try_for_each(|dataset| dataset.change(&change))
            .map_err(|error| error.at("dataset"))
    }

    /// Returns the rows that were loaded.
    pub fn load(&mut self, cancel: &Cancel) -> Result<u64> {
        self.require_in_memory()?;
        self.main
            .prepare(self.part(Mode::Train), 1, cancel)
            .map_err(|error| error.at("dataset"))?;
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
        self.holdout.filter(|_| mode == Mode::Train).map_or(Part::All, Part::Training)
    }

    fn require_in_memory(&self) -> Result<()> {
        require(
            self.main.schema().desc().in_memory,
            "dataset.in_memory",
            "must be true for rows to be loaded",
        )
    }
}

/// Trainers that share an output folder have a file each.
fn rejects_path(desc: &TrainerDesc, ranks: Ranks) -> Option<PathBuf> {
    let given = desc.dataset.rejects.clone();
    let is_shared = ranks.size > 1 && (given.is_none() || ranks.job.is_some());
    let path = given.or_else(|| Some(desc.trainer.output.as_ref()?.join("rejects.tsv")))?;
    if !is_shared || path.metadata().is_ok_and(|file| !file.is_file()) {
        return Some(path);
    }
    let mut name = path.file_stem()?.to_owned();
    name.push(format!("-{:03}", ranks.rank));
    name.extend(path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
    Some(path.with_file_name(name))
}
