//! Checking a config for `--follow`, and going on from where an earlier run has stopped.

use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::config::require;
use oxteam_base::stream::{STDIN, real_path, scheme_of};
use oxteam_base::{Error, IoContext, Result, names};
use oxteam_dataset::{PeriodFolders, RowStream, Schema, Shard};
use oxteam_engine::{OpRegistry, Program};

use super::Follower;
use super::cleanup::REJECTS;
use super::history::PeriodHistory;
use super::queue::Queue;
use super::spool::Spool;
use super::state::FollowState;
use crate::config::{CheckpointDesc, FlatConfig, FollowDesc, TrainerDesc, write_resolved};
use crate::store::{CheckpointDir, PublishedDir, check_parameter_names};
use crate::trainer::gate::Gate;
use crate::trainer::outputs::Outputs;
use crate::trainer::resume::newest_whole;
use crate::trainer::{Mode, MultiTrainer};

/// Without a `[checkpoint]` section, so many deltas follow each full checkpoint.
const DELTAS: usize = 15;

fn warn_of_ignored_keys(desc: &TrainerDesc) {
    let Some(follow) = &desc.follow else { return };
    if !follow.check_inputs && !follow.unchecked.is_empty() {
        tracing::warn!("follow.unchecked has no effect while follow.check_inputs is false");
    }
    if reads_stream(desc) && follow.poll_seconds != FollowDesc::default().poll_seconds {
        tracing::warn!("follow.poll_seconds has no effect on standard input");
    }
}

fn reads_stream(desc: &TrainerDesc) -> bool {
    desc.dataset.files.iter().any(|entry| entry == Path::new(STDIN))
}

/// Refuses what cannot be followed, and takes out of `desc` what has no meaning for periods.
pub(in crate::trainer) fn adapt(desc: &mut TrainerDesc, warns: bool) -> Result<()> {
    if warns {
        warn_of_ignored_keys(desc);
    }
    let (reads_stream, has_peer_layers) = (reads_stream(desc), desc.has_peer_layers());
    let TrainerDesc { trainer, dataset, eval, dump, checkpoint, follow, .. } = desc;
    let section = follow.get_or_insert_default();
    section.check(reads_stream).map_err(|error| error.at("follow"))?;
    if reads_stream {
        RowStream::check(dataset).map_err(|error| error.at("dataset"))?;
    }
    let is_remote = trainer.output.as_deref().and_then(scheme_of).is_some();
    let has_other_gate =
        eval.as_ref().is_some_and(|it| it.gate.is_some()) && section.gate.is_none();
    for (is_refused, key, problem) in [
        (
            trainer.output.is_none(),
            "trainer.output",
            "is missing; --follow needs a folder for its checkpoints and published versions",
        ),
        (
            dataset.files.len() != 1,
            "dataset.files",
            "--follow needs exactly one entry: the folder in which periods appear, or \"-\"",
        ),
        (
            dataset.history.is_some(),
            "dataset.history",
            "--follow cannot build histories across periods; give each row its history as a list, or train on the whole log",
        ),
        (
            dataset.shard == Some(Shard::None),
            "dataset.shard",
            "with --follow all ranks share each period; remove it",
        ),
        (
            trainer.mpi_size.is_some(),
            "trainer.mpi_size",
            "with --follow all ranks train one model; remove it, and start them with a launcher",
        ),
        (
            has_peer_layers,
            "model.layers",
            "the other side of a `send` or `recv` layer would not follow the same periods",
        ),
        (
            dump.as_ref().is_some_and(|it| it.append),
            "dump.append",
            "with --follow each period has a folder of its own; remove it",
        ),
        (
            is_remote && reads_stream,
            "trainer.output",
            "must be on this machine when --follow reads standard input, since rows are kept there as they arrive",
        ),
        (
            has_other_gate,
            "eval.gate",
            "--follow judges each period, and no held-out rows; give the bounds in follow.gate",
        ),
        (
            trainer.strict && !section.check_inputs,
            "trainer.strict",
            "contradicts follow.check_inputs = false; remove one",
        ),
    ] {
        require(!is_refused, key, problem)?;
    }
    let checkpoint = checkpoint.get_or_insert_with(|| CheckpointDesc::default().deltas(DELTAS));
    checkpoint.check().map_err(|error| error.at("checkpoint"))?;
    let ignored = [
        ("trainer.epochs", std::mem::replace(&mut trainer.epochs, 1) != 1),
        ("trainer.log_every", trainer.log_every.take().is_some()),
        ("trainer.overwrite", trainer.overwrite),
        ("[eval]", eval.take().is_some()),
        ("dataset.cache", dataset.cache.take().is_some()),
        ("checkpoint.every_batches", checkpoint.every_batches.take().is_some()),
        ("checkpoint.every_seconds", checkpoint.every_seconds.take().is_some()),
    ];
    let ignored =
        Vec::from_iter(ignored.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key));
    if warns && !ignored.is_empty() {
        tracing::warn!(
            "--follow scores each period, trains on it once and then saves, and so ignores {}",
            ignored.join(", ")
        );
    }
    if warns && checkpoint.deltas == 0 {
        tracing::info!(
            "each period saves a full checkpoint; with large tables, set checkpoint.deltas = {DELTAS}"
        );
    }
    // It always goes on from its checkpoints, and a period that is unlike the others is set aside.
    (trainer.resume, trainer.overwrite, trainer.strict) = (false, false, false);
    Ok(())
}

/// Checks the keys of `[follow]` as a run would, though the rest of `desc` may be for a plain one.
pub(in crate::trainer) fn check_section(
    desc: &TrainerDesc,
    program: &Program,
    schema: &Schema,
) -> Result<()> {
    let Some(section) = &desc.follow else { return Ok(()) };
    // `check` is given files, where the run may read standard input.
    let cuts_stream = section.period_rows.is_some() || section.period_seconds.is_some();
    section.check(cuts_stream || reads_stream(desc)).map_err(|error| error.at("follow"))?;
    check_against_model(section, program, schema).map(drop)
}

/// Checks the names that the section uses, and returns its gate.
fn check_against_model(
    section: &FollowDesc,
    program: &Program,
    schema: &Schema,
) -> Result<Option<Gate>> {
    let gate = section.gate.as_ref().map(|it| Gate::new(it, program));
    let gate = gate.transpose().map_err(|error| error.at("follow.gate"))?;
    check_parameter_names(program, true).map_err(|error| error.at("model.tables"))?;
    let slots = Vec::from_iter(schema.used_names());
    names::resolve(&section.unchecked, "follow.unchecked", |name| {
        let unknown = || {
            Error::config(format!("no slot is named `{name}`; {}", names::suggest(name, &slots)))
        };
        slots.contains(&name).then_some(()).ok_or_else(unknown)
    })?;
    Ok(gate)
}

impl Follower {
    pub(super) fn start(mut trainer: MultiTrainer, ops: &OpRegistry) -> Result<Self> {
        let desc = trainer.desc.clone();
        let (section, output) = (
            desc.follow.clone().unwrap_or_default(),
            desc.trainer.output.clone().unwrap_or_default(),
        );
        let (program, spool) = (
            &trainer.stages.partition.whole,
            reads_stream(&desc).then(|| Spool::folder_of(&output)),
        );
        let gate = check_against_model(&section, program, trainer.datasets.main.schema())?;
        (trainer.desc.follow, trainer.desc.checkpoint) = (None, None);
        Outputs::new(&trainer.desc, &trainer.stages.partition, Mode::Train, &trainer.storage)?;
        if let Some(spool) = &spool {
            fs::create_dir_all(spool).cannot("create", spool)?;
        }
        let folders = PeriodFolders::new(
            spool.as_ref().unwrap_or(&desc.dataset.files[0]),
            &section.marker,
            &desc.storage,
        );
        let folders = folders.map_err(|error| error.at("dataset.files"))?;

        let (checkpoints, root) =
            (CheckpointDir::of(&output, &trainer.storage), folders.root.clone());
        let state = FollowState::default();
        let mut this = Self {
            trainer,
            desc,
            section,
            output,
            root,
            gate,
            state,
            checkpoints,
            tables_stamp: 0,
            has_swept: false,
            queue: None,
            history: None,
        };
        this.check_folders()?;
        if this.trainer.dist.is_rank_zero() {
            this.lock_output()?;
        }
        let is_saved = this.resume(ops)?;
        // A run that is refused leaves the folder, and any run in it, alone.
        if this.trainer.dist.is_rank_zero() {
            this.take_output()?;
        }
        (this.trainer.desc.trainer.output, this.trainer.follows) = (None, true);
        let cancel = this.trainer.cancel.current();
        let mut stamp = 0;
        if this.trainer.dist.is_rank_zero() {
            let local = &this.local_output();
            write_resolved(&this.desc, local, "config")?;
            this.history = Some(PeriodHistory::open(local, &mut this.state)?);
            if let Some(mirror) = &this.trainer.output_folder.mirror {
                mirror.open();
                mirror.push()?;
            }
            this.state.write_list(&this.output, &this.trainer.storage)?;
            let spool = spool
                .map(|folder| {
                    Spool::start(
                        folder,
                        &this.desc,
                        this.trainer.datasets.main.schema().clone(),
                        &this.state,
                    )
                })
                .transpose()?;
            stamp = this
                .queue
                .insert(Queue::new(folders, spool, &this.desc, &this.output, &this.trainer.storage))
                .tables_stamp(&cancel)?;
        }
        this.tables_stamp =
            this.trainer.dist.all_gather("the stamping of side tables", &stamp, &cancel)?[0];
        if !is_saved {
            this.commit()?;
        }
        Ok(this)
    }

    /// Where the run writes its small files.
    fn local_output(&self) -> PathBuf {
        self.trainer.output_folder.local(&self.desc.trainer).unwrap_or(&self.output).to_owned()
    }

    /// The folder with a folder of dumps for each period.
    pub(super) fn dump_root(&self) -> Option<PathBuf> {
        self.desc
            .dump
            .as_ref()
            .map(|dump| dump.path.clone().unwrap_or_else(|| self.output.join("dump")))
    }

    /// The same for bad rows, unless `dataset.rejects` is a device or a pipe.
    pub(super) fn rejects_root(&self) -> Option<PathBuf> {
        match &self.desc.dataset.rejects {
            Some(path) if path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) => None,
            Some(path) => Some(path.with_extension("")),
            None => Some(self.local_output().join(REJECTS)),
        }
    }

    /// Where the bad rows end up, which for a remote output folder is not where they are written.
    pub(super) fn final_rejects_root(&self) -> Option<PathBuf> {
        let (root, mirror) = (self.rejects_root()?, &self.trainer.output_folder.mirror);
        Some(mirror.iter().fold(root, |root, mirror| mirror.remote_path(root)))
    }

    /// A period's dump and bad rows are removed by its name, which must never reach its data.
    fn check_folders(&self) -> Result<()> {
        let real = |path: &Path| real_path(path).unwrap_or_else(|_| path.to_owned());
        for (key, folder) in
            [("dump.path", self.dump_root()), ("dataset.rejects", self.final_rejects_root())]
        {
            let holds_data =
                folder.is_some_and(|folder| real(&self.root).starts_with(real(&folder)));
            require(
                !holds_data,
                key,
                "gets a folder for each period, and so cannot be or hold the folder of the data",
            )?;
        }
        Ok(())
    }

    fn lock_output(&mut self) -> Result<()> {
        if self.trainer.output_folder.mirror.is_none() {
            let published = PublishedDir::of(&self.output, &self.trainer.storage).folder;
            fs::create_dir_all(&published).cannot("create", &published)?;
        }
        self.trainer.output_folder.lock(&self.desc.trainer)
    }

    fn take_output(&mut self) -> Result<()> {
        let published = PublishedDir::of(&self.output, &self.trainer.storage);
        self.trainer.output_folder.claim(&self.output, true)?;
        if let Some(version) = published.rolled_back_to()? {
            tracing::warn!(
                "{} is rolled back to version {version}, so new versions are not used until `oxteam rollback --release`",
                published.folder.display()
            );
        }
        self.checkpoints.remove_leftovers().and_then(|()| published.remove_leftovers())
    }

    /// Takes the weights and the state of the newest checkpoint, or else those that the config starts from.
    /// Returns whether a checkpoint has all that the run has now.
    fn resume(&mut self, ops: &OpRegistry) -> Result<bool> {
        let Self { trainer, output, .. } = self;
        let (cancel, is_first) = (trainer.cancel.current(), trainer.dist.is_rank_zero());
        let advice = "give this run another trainer.output, and name the weights to start from in trainer.init_from";
        let published = PublishedDir::of(output, &trainer.storage);
        trainer.root.record_removals();
        let found = newest_whole(&self.checkpoints, true, &trainer.dist, &trainer.pool, &cancel)?;
        let Some((saved, damaged)) = found else {
            let is_used = !published.numbers()?.is_empty() || !self.checkpoints.list()?.is_empty();
            let problem = format!(
                "{} has been used by a run, but has no whole checkpoint to say which periods that has trained on; {advice}, and the first new period in follow.start",
                output.display()
            );
            require(!is_used, "trainer.output", problem)?;
            let options = &self.desc.trainer;
            let starts_from_it = options.model_path().is_some_and(|it| options.starts_in(&it));
            let problem =
                format!("{} holds the model of a run without --follow; {advice}", output.display());
            let is_free = starts_from_it || !trainer.output_folder.has_model(options)?;
            require(is_free, "trainer.output", problem)?;
            trainer.init_as_described(ops)?;
            trainer.base = None;
            return trainer.init_vectors().map(|()| false);
        };
        let (Some(state), Some((before, _))) = (saved.follow_state()?, saved.run()) else {
            return Err(Error::config(format!(
                "{} holds the checkpoints of a run without --follow; {advice}",
                output.display()
            ))
            .at("trainer.output"));
        };
        self.state = state;
        let report = trainer.load(&saved, Some(ops))?;
        if self.state.trained > 0 && !report.ignored.is_empty() && !report.missing.is_empty() {
            let (ignored, missing) = (report.ignored.join(", "), report.missing.join(", "));
            return Err(Error::config(format!("what {ignored} have learnt would be lost, while {missing} start afresh; undo that, or {advice}")).at("model"));
        }
        let is_unchanged = FlatConfig::of(before, &[])?
            .differences(&FlatConfig::of(&self.desc, &[])?)
            .next()
            .is_none();
        if is_first {
            damaged
                .iter()
                .try_for_each(|path| CheckpointDir::mark_damaged(path, &trainer.storage))?;
            tracing::info!(
                "going on from {}, after {} trained period(s)",
                saved.path().display(),
                self.state.trained
            );
            if !is_unchanged {
                report.log(&saved, &self.desc);
            }
            if before.dataset.files != self.desc.recorded().dataset.files {
                tracing::warn!(
                    "dataset.files has changed; periods are known by their paths below it, so one with an earlier one's path is not trained on, and a copy under another path is"
                );
            }
        }
        trainer.note_loaded(report);
        trainer.init_vectors()?;
        if !is_unchanged {
            self.state.retry_latest();
        }
        self.state.periods.iter_mut().for_each(|it| it.is_due_again |= it.failed_reads > 0);
        let is_intact = |number| !is_first || published.check_whole(number, usize::MAX).is_ok();
        let keeps = trainer.base.is_some()
            && self.state.version.as_ref().is_some_and(|it| is_intact(it.number));
        if !trainer.dist.all_gather("the checking of published versions", &keeps, &cancel)?[0] {
            self.state.version = None;
        }
        Ok(is_unchanged && trainer.base.is_some())
    }
}
