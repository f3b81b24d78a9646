//! Finding the current version of a published folder, and the files that make it up.

use std::collections::{BTreeMap, BTreeSet};

use oxteam_base::stream::scheme_of;
use oxteam_base::{Cancel, Error, ErrorKind, IoContext, Pool, Result};

use super::{Part, Published, PublishedDir, Version, VersionFile, numbers_of};
use crate::store::SavedModel;
use crate::store::checkpoint_metadata::listed;
use crate::store::format::{
    MANIFEST, MODEL_FILE, Manifest, ModelFile, REMOVED, WEIGHTS, as_damage,
};
use crate::store::saved::Metadata;
use crate::store::weight_set::{HELD_SHARDS, WeightSet};

/// The way from the version that a reader has to the current one.
pub(crate) enum Update {
    /// It has the current one, or a better one than any that is whole.
    None,
    Deltas(Version, Deltas),
    Full(Box<SavedModel>),
}

/// Verified deltas, oldest first.
pub(crate) struct Deltas(pub(super) Vec<WeightSet>);

/// One look at the folder.
struct Search<'a> {
    dir: &'a PublishedDir,
    parts: BTreeSet<Part>,
    damaged: BTreeMap<Part, Error>,
    /// How many of a chain's newest parts have their files read, to compare their checksums.
    verified_parts: usize,
    pool: &'a Pool,
}

impl PublishedDir {
    /// The current version, or `None` if the folder has no versions.
    pub fn open(&self) -> Result<Option<SavedModel>> {
        let parts = match self.parts() {
            // A local path that cannot be listed gets its error from whatever it is taken for next.
            Err(_) if scheme_of(&self.folder).is_none() => return Ok(None),
            parts => parts?,
        };
        if parts.is_empty() {
            return Ok(None);
        }
        let (update, damage) = self.update_from(None, &Pool::default())?;
        damage.iter().for_each(|error| tracing::warn!("{error}"));
        Ok(if let Update::Full(saved) = update { Some(*saved) } else { None })
    }

    /// Also returns why newer versions were passed over.
    pub fn update_from(&self, have: Option<&Version>, pool: &Pool) -> Result<(Update, Vec<Error>)> {
        loop {
            let mut search = Search::new(self, usize::MAX, pool)?;
            let outcome = search.current(have);
            // What looks like damage may be the pruning of versions that newer ones have replaced.
            let is_clean = outcome.as_ref().is_ok_and(|(_, damage)| damage.is_empty());
            if is_clean || search.parts.is_subset(&self.parts()?) {
                return outcome;
            }
        }
    }

    /// Fails unless all files of a version are there, and those of its newest parts are intact.
    pub fn check_whole(&self, number: u64, verified_parts: usize) -> Result<()> {
        Search::new(self, verified_parts, &Pool::default())?.chain(number, None).map(drop)
    }

    /// The same with only two of the newest parts read. On another system, where that would be a
    /// download after each period, all files need only be there with their lengths.
    pub fn recheck(&self, number: u64) -> Result<()> {
        let Some(client) = self.storage.client(&self.folder) else {
            return self.check_whole(number, 2);
        };
        let (files, pool) = (client.list(&self.folder)?, Pool::default());
        for (part, _) in Search::new(self, 0, &pool)?.walk(number, None)?.1 {
            for record in Manifest::read(&self.path(part), &self.storage)? {
                let size = files.0.get(&format!("{}/{}", part.name(), record.name));
                if !size.is_some_and(|size| size.is_none_or(|size| size == record.bytes)) {
                    let path = self.path(part).join(record.name);
                    return Err(Error::data(format!("{} is missing or cut", path.display())));
                }
            }
        }
        Ok(())
    }

    /// The number of deltas since the last full version.
    pub fn depth(&self) -> Result<u64> {
        Ok(self.parts()?.iter().rev().take_while(|part| !part.is_full).count() as u64)
    }
}

impl<'a> Search<'a> {
    fn new(dir: &'a PublishedDir, verified_parts: usize, pool: &'a Pool) -> Result<Self> {
        Ok(Self { dir, parts: dir.parts()?, damaged: BTreeMap::new(), verified_parts, pool })
    }

    fn current(&mut self, have: Option<&Version>) -> Result<(Update, Vec<Error>)> {
        let (numbers, limit) = (numbers_of(&self.parts), self.dir.rolled_back_to()?);
        let mut damage = Vec::new();
        for &number in numbers.iter().rev().filter(|it| limit.is_none_or(|limit| **it <= limit)) {
            let is_usable =
                |have: &Version| have.number >= number && limit.is_none_or(|it| have.number <= it);
            if !damage.is_empty() && have.is_some_and(is_usable) {
                break;
            }
            let (current, chain, is_full) = match self.deltas_on(number, have) {
                Some((current, deltas)) => (current, deltas, false),
                None => match self.chain(number, None) {
                    Ok((current, chain)) => (current, chain, true),
                    Err(error) if error.kind() == ErrorKind::Data => {
                        damage.push(error.context(format!("version {number} is not used")));
                        continue;
                    }
                    Err(error) => return Err(error),
                },
            };
            let update = if is_full {
                let (numbers, damage) =
                    (numbers.clone(), damage.iter().map(Error::to_string).collect());
                let published =
                    Published { current, numbers, is_rolled_back: limit.is_some(), damage };
                Update::Full(Box::new(self.model(chain, published)?))
            } else if chain.is_empty() {
                Update::None
            } else {
                Update::Deltas(current, Deltas(chain))
            };
            return Ok((update, damage));
        }
        if have.is_some_and(|have| !damage.is_empty() && limit.is_none_or(|it| have.number <= it)) {
            return Ok((Update::None, damage));
        }
        let none = || {
            Error::data(limit.map_or("it is empty".to_owned(), |it| {
                format!("it is rolled back to version {it}, which is gone")
            }))
        };
        let folder = self.dir.folder.display();
        Err(damage
            .into_iter()
            .next()
            .unwrap_or_else(none)
            .context(format!("{folder} has no whole version")))
    }

    fn deltas_on(
        &mut self,
        number: u64,
        have: Option<&Version>,
    ) -> Option<(Version, Vec<WeightSet>)> {
        self.chain(number, Some(have?)).ok()
    }

    /// The version's parts, oldest first: from a full one, or else only the deltas on `base`.
    fn chain(&mut self, number: u64, base: Option<&Version>) -> Result<(Version, Vec<WeightSet>)> {
        'again: loop {
            let (version, newest_first) = self.walk(number, base)?;
            let (mut chain, mut held) = (Vec::new(), HELD_SHARDS);
            for (place, (part, file)) in newest_first.into_iter().enumerate().rev() {
                match self.weights(part, file, place < self.verified_parts, &mut held) {
                    Ok(weights) => chain.push(weights),
                    Err(error) if error.kind() == ErrorKind::Data => {
                        self.damaged.insert(part, error);
                        continue 'again;
                    }
                    Err(error) => return Err(error),
                }
            }
            return Ok((version, chain));
        }
    }

    /// Follows the bases, around the parts that are known to be damaged.
    fn walk(
        &mut self,
        number: u64,
        base: Option<&Version>,
    ) -> Result<(Version, Vec<(Part, VersionFile)>)> {
        let (mut part, mut file) = self.describe(number, base.is_none())?;
        let (version, mut newest_first) = (file.version.clone(), Vec::new());
        if base == Some(&version) {
            return Ok((version, newest_first));
        }
        loop {
            let next = file.base;
            newest_first.push((part, file));
            if next == base.map(|base| (base.number, base.id)) {
                return Ok((version, newest_first));
            }
            let other = || {
                Error::data(format!(
                    "{} is a delta on another run's version",
                    self.dir.path(part).display()
                ))
            };
            let ((number, id), other) = (next.ok_or_else(other)?, other());
            (part, file) = self.describe(number, base.is_none())?;
            if file.version.id != id {
                return Err(other);
            }
        }
    }

    /// One of a version's parts that is not known to be damaged.
    fn describe(&mut self, number: u64, prefers_full: bool) -> Result<(Part, VersionFile)> {
        let mut problem = None;
        for part in [prefers_full, !prefers_full].map(|is_full| Part { number, is_full }) {
            let known = self.damaged.get(&part).cloned();
            match self
                .parts
                .contains(&part)
                .then(|| known.map_or_else(|| self.dir.version_file(part), Err))
            {
                Some(Ok(file)) => return Ok((part, file)),
                Some(Err(error)) if error.kind() != ErrorKind::Data => return Err(error),
                Some(Err(error)) => problem = problem.or(Some(error)),
                None => {}
            }
        }
        let folder = self.dir.folder.display();
        Err(problem.unwrap_or_else(|| Error::data(format!("{folder} lacks version {number}"))))
    }

    fn weights(
        &self,
        part: Part,
        file: VersionFile,
        verifies: bool,
        held: &mut usize,
    ) -> Result<WeightSet> {
        let folder = self.dir.path(part);
        let records = Manifest::read(&folder, &self.dir.storage)?;
        let own = [WEIGHTS, if part.is_full { MODEL_FILE } else { REMOVED }];
        for name in file.shards.iter().map(|shard| shard.file.as_str()).chain(own) {
            listed(&folder, &records, name)?;
        }
        let weights = WeightSet::open(&folder, records, file.shards, held, &self.dir.storage)?;
        let files = weights.files.values().filter(|_| verifies);
        self.pool.run(&Cancel::default(), files.map(|file| || file.verify()))?;
        Ok(weights)
    }

    fn model(&self, chain: Vec<WeightSet>, published: Published) -> Result<SavedModel> {
        let unlisted = || Error::data(format!("{MANIFEST} does not list {MODEL_FILE}"));
        let (path, bytes) = chain[0].small_file(MODEL_FILE)?.ok_or_else(unlisted)?;
        let parsed = str::from_utf8(&bytes).map_err(as_damage).and_then(ModelFile::parse);
        let metadata = Metadata::Model(Box::new(parsed.cannot("read", path)?.0));
        Ok(SavedModel {
            path: self.dir.folder.clone(),
            chain,
            metadata,
            published: Some(published),
        })
    }
}
