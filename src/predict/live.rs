//! A model that follows its folder while it scores.
//!
//! A delta goes live as soon as it has been read: calls take its rows from it, and not from the tables,
//! until those have them too. So no call waits for a table, and none sees a part of a version.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_engine::TableChange;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::PredictorBuilder;
use super::scorer::{Pending, Scorer};
use crate::store::{Delta, PublishedDir, SavedModel, Storage, Update, Version, stamp_of};

/// Checks a model that has been loaded, and makes of it what its user needs.
type Make<'a, M> = dyn Fn(Scorer) -> Result<M> + 'a;

pub(super) struct Live<M> {
    builder: Arc<PredictorBuilder>,
    storage: Storage,
    /// A call holds this from its first row to its last.
    current: RwLock<Current<M>>,
    /// Long jobs hold this instead, as a refresh that waits for `current` would stop all calls.
    long_jobs: RwLock<()>,
    last_look: Mutex<Look>,
    /// How often a version has been found damaged.
    pub refusals: AtomicU64,
}

pub(super) struct Current<M> {
    pub model: Arc<M>,
    pub pending: Arc<Vec<Vec<TableChange>>>,
    /// `None` for a model that was not published.
    pub version: Option<Version>,
}

/// What the last look at the folder has found.
struct Look {
    /// The folder's stamp from the version of this number on.
    stamp: (u64, u64),
    warnings: Vec<String>,
}

impl<M: AsRef<Scorer>> Live<M> {
    pub fn new(builder: Arc<PredictorBuilder>, make: &Make<'_, M>) -> Result<Self> {
        let storage = builder.storage()?;
        let stamp = (0, stamp_of(&builder.path, 0, &storage)?);
        let saved = SavedModel::open_path(&builder.path, &storage)?;
        let warnings = saved.passed_over().to_vec();
        Ok(Self {
            current: RwLock::new(load(&builder, &saved, make)?),
            builder,
            storage,
            long_jobs: RwLock::default(),
            refusals: AtomicU64::new(warnings.len() as u64),
            last_look: Mutex::new(Look { stamp, warnings }),
        })
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Current<M>> {
        self.current.read()
    }

    pub fn without_refresh<T>(&self, job: impl FnOnce(&M, &Pending) -> T) -> T {
        let (_held, current) = (self.long_jobs.read(), self.read());
        let (model, pending) = (Arc::clone(&current.model), Arc::clone(&current.pending));
        drop(current);
        job(&model, &pending)
    }

    /// Returns whether it has taken another model.
    pub fn refresh(&self, make: &Make<'_, M>) -> Result<bool> {
        let (mut look, path) = (self.last_look.lock(), &self.builder.path);
        if stamp_of(path, look.stamp.0, &self.storage)? == look.stamp.1 {
            return Ok(false);
        }
        let have = self.read().version.clone();
        let first = have.as_ref().map_or(0, |version| version.number);
        let stamp = (first, stamp_of(path, first, &self.storage)?);
        let outcome = self.update(have.as_ref(), &mut look.warnings, make);
        // Only a failure of the system may pass without a change in the folder.
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Io) {
            look.stamp = stamp;
        }
        outcome.inspect_err(|_| _ = self.refusals.fetch_add(1, Ordering::Relaxed))
    }

    fn update(
        &self,
        have: Option<&Version>,
        warned: &mut Vec<String>,
        make: &Make<'_, M>,
    ) -> Result<bool> {
        let (dir, model) =
            (PublishedDir::new(&self.builder.path, &self.storage), Arc::clone(&self.read().model));
        let scorer: &Scorer = (*model).as_ref();
        let (update, damage) = match have {
            Some(_) if !dir.numbers()?.is_empty() => dir.update_from(have, &scorer.pool)?,
            _ => (
                Update::Full(Box::new(SavedModel::open_path(&dir.folder, &self.storage)?)),
                Vec::new(),
            ),
        };
        let before = std::mem::replace(warned, damage.iter().map(Error::to_string).collect());
        for warning in warned.iter().filter(|warning| !before.contains(warning)) {
            self.refusals.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("{warning}");
        }
        let saved = match update {
            Update::None => return Ok(false),
            Update::Full(saved) => *saved,
            Update::Deltas(version, deltas) => match deltas.read(&scorer.root) {
                Ok(delta) => return self.apply(scorer, version, delta).map(|()| true),
                // A full version may have come since the delta that does not fit.
                Err(_) => SavedModel::open_path(&dir.folder, &self.storage)?,
            },
        };
        let new = load(&self.builder, &saved, make)?;
        // The old model is freed only once the lock has been given back.
        let old = std::mem::replace(&mut *self.current.write(), new);
        drop(old);
        Ok(true)
    }

    fn apply(
        &self,
        scorer: &Scorer,
        version: Version,
        Delta { tables, dense, inputs }: Delta,
    ) -> Result<()> {
        let _no_long_job = self.long_jobs.write();
        let mut current = self.current.write();
        dense.iter().try_for_each(|(name, values)| scorer.root.set_array(name, 0, values))?;
        // Changes are left over only if the tables could not take them.
        Arc::make_mut(&mut current.pending).extend(tables);
        current.version = Some(version);
        let pending = Arc::clone(&current.pending);
        drop(current);

        *scorer.trained.lock() = inputs.merged().before;
        pending.iter().try_for_each(|changes| scorer.root.change_tables(changes))?;
        self.current.write().pending = Arc::default();
        Ok(())
    }
}

fn load<M>(
    builder: &PredictorBuilder,
    saved: &SavedModel,
    make: &Make<'_, M>,
) -> Result<Current<M>> {
    let model = Arc::new(make(builder.load(saved)?)?);
    Ok(Current { model, pending: Arc::default(), version: saved.published_version().cloned() })
}
