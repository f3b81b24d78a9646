//! Adding a version to a published folder.

use std::path::Path;

use oxteam_base::{Error, Result};
use oxteam_collective::Bytes;
use oxteam_dump::new_run_id;
use oxteam_engine::ParamKind;
use safetensors::Dtype;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Part, PublishedDir, Version, VersionFile};
use crate::config::PublishDesc;
use crate::report::unix_time;
use crate::store::format::{
    COMPRESSED_INPUTS, MODEL_FILE, Manifest, ModelFile, REMOVED, VERSION, to_compressed_json,
    to_json,
};
use crate::store::tensor_file::{FileRecord, TensorWriter};
use crate::store::write_weights::Contents;
use crate::store::{InferenceModel, Saver};

/// A delta's base, and on rank 0 the ids that have left each table since.
struct Changes<'a> {
    base: &'a Version,
    removed: Vec<(&'a str, Vec<u64>)>,
}

impl<'a> Saver<'a> {
    /// Publishes the weights. The tables must count their changes from the version `last`, if one is given.
    ///
    /// A delta comes first even where a full version is due, as readers can take it at once.
    pub fn publish(
        &self,
        dir: &PublishedDir,
        (inference, desc): (&InferenceModel, &PublishDesc),
        last: Option<&'a Version>,
        period: &str,
    ) -> Result<Version> {
        let model = ModelFile::text(inference, Vec::new(), Vec::new())?;
        let side_files = self
            .side_files()?
            .into_iter()
            .fold(0, |all, (.., hash)| xxh3_64_with_seed(&hash.to_le_bytes(), all));
        let number = self.first_rank_says(|| {
            let newest = dir.numbers()?.last().copied().max(last.map(|it| it.number));
            Ok(newest.unwrap_or(0).saturating_add(1))
        })?;
        let version = Version {
            number,
            id: self.first_rank_says(|| Ok(new_run_id()))?,
            time: unix_time(),
            period: period.to_owned(),
            rows: desc.precision,
            layout: xxh3_64_with_seed(model.as_bytes(), side_files),
        };
        let names: Vec<&str> = self.root.names().filter(|name| inference.uses(name)).collect();
        let base = last.filter(|it| (it.layout, it.rows) == (version.layout, version.rows));
        let changes = base.map(|base| self.changes_since(base, &names)).transpose()?.flatten();
        let write = |changes: Option<&Changes<'_>>| {
            let folder = dir.path(Part { number, is_full: changes.is_none() });
            self.storage
                .publish(&folder, (&self.group, self.pool), &|staging| {
                    self.write_version((staging, &folder), (&version, &model), &names, changes)
                })
                .map_err(|error| error.context(format!("cannot publish {}", folder.display())))
        };
        // Damage makes the version a full one, so that readers do not wait for the next that is due.
        let needs_full = || {
            let warn =
                |error: &Error| tracing::warn!("{error}; so version {number} is published in full");
            Ok(u64::from(
                dir.depth()? >= desc.full_every || dir.recheck(number).inspect_err(warn).is_err(),
            ))
        };
        if changes.is_some() {
            write(changes.as_ref())?;
        }
        if changes.is_none() || self.first_rank_says(needs_full)? == 1 {
            write(None)?;
        }
        if self.group.rank() == 0 {
            dir.prune(desc.keep);
        }
        Ok(version)
    }

    fn first_rank_says(&self, choose: impl Fn() -> Result<u64>) -> Result<u64> {
        let own = Bytes::from(vec![if self.group.rank() == 0 { choose()? } else { 0 }]);
        Ok(self.group.exchange("the naming of a version", |_| own.clone())?[0].view()[0])
    }

    /// `None` if some rank does not know all ids that it has removed.
    fn changes_since(&self, base: &'a Version, names: &[&'a str]) -> Result<Option<Changes<'a>>> {
        let mut removed = Vec::new();
        for &name in names {
            if !matches!(self.root.kind(name)?, ParamKind::GrowingTable { .. }) {
                continue;
            }
            // The last word says that the list is whole. Only rank 0 needs the ids.
            let own = self.root.removed_ids(name)?;
            let message = |rank| {
                own.as_ref()
                    .map_or(Vec::new(), |ids| {
                        [if rank == 0 { &ids[..] } else { &[] }, &[1]].concat()
                    })
                    .into()
            };
            let all = self.group.exchange("the listing of removed ids", message)?;
            if all.iter().any(|list| list.is_empty()) {
                return Ok(None);
            }
            let mut ids = Vec::from_iter(
                all.iter().flat_map(|list| list.view::<u64>().iter().rev().skip(1).copied()),
            );
            ids.sort_unstable();
            ids.dedup();
            removed.push((name, ids));
        }
        Ok(Some(Changes { base, removed }))
    }

    fn write_version(
        &self,
        (folder, destination): (&Path, &Path),
        (version, model): (&Version, &str),
        names: &[&str],
        changes: Option<&Changes<'_>>,
    ) -> Result<()> {
        let contents = Contents {
            names: names.to_vec(),
            with_state: false,
            only_changed: changes.is_some(),
            rows: version.rows,
        };
        let (shards, mut files) = self.write_weights(folder, destination, contents)?;
        if self.group.rank() > 0 {
            return Ok(());
        }
        if let Some(Changes { removed, .. }) = changes {
            let shapes =
                removed.iter().map(|(name, ids)| (name.to_string(), Dtype::U64, vec![ids.len()]));
            let mut file = TensorWriter::create(&folder.join(REMOVED), shapes.collect())?;
            removed.iter().try_for_each(|(name, ids)| file.append(name, ids))?;
            files.push(file.finish()?);
        } else {
            files.extend(self.write_side_files(folder, &[])?);
            files.push(FileRecord::write(&folder.join(MODEL_FILE), model.as_bytes())?);
        }
        files.push(FileRecord::write(
            &folder.join(COMPRESSED_INPUTS),
            &to_compressed_json(&self.inputs.merged())?,
        )?);
        let base = changes.map(|it| (it.base.number, it.base.id));
        let file = VersionFile { version: version.clone(), base, shards };
        files.push(FileRecord::write(&folder.join(VERSION), &to_json(&file)?)?);
        Manifest::write(folder, files)
    }
}
