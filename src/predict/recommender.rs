//! Finding each user's best items with a saved retrieval model.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_array::builder::LargeBinaryBuilder;
use arrow_array::{Float32Array, RecordBatch};
use oxteam_base::{Cancel, Error, Result, cores};
use oxteam_dataset::{Catalogue, Data, Given, Pasts, Row};
use oxteam_dump::Chunk;
use oxteam_engine::{Found, InvertedFile, ItemVectors, Query, Scope, ValueId};

use super::arrow::text_array;
use super::scorer::Scorer;
use super::{Predictor, PredictorBuilder};
use crate::store::{SavedModel, is_of_candidates, item_vectors};

/// The floats that a search must multiply for another thread to be worth its start.
const FLOATS_PER_JOB: usize = 1 << 20;
/// An approximate search is compared with the exact one for about so many users.
const CHECKED_USERS: u64 = 1000;
/// A lower recall than this gets a warning.
const LOW_RECALL: f64 = 0.8;

/// One item for a user.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recommendation<'a> {
    /// The item, as the training's log has it.
    pub item: &'a [u8],
    /// The dot product of the user's vector and the item's.
    pub score: f32,
}

/// A saved retrieval model in memory, which any number of threads can ask for users' best items.
///
/// Items that the model does not know are left out of histories. Equal scores go to the more popular
/// item, so a user whose vector is zeros, as without any history, gets the most popular ones.
pub struct Recommender {
    pub(super) scorer: Scorer,
    user_vector: ValueId,
    catalogue: Arc<Catalogue>,
    items: ItemVectors,
    allows_repeats: bool,
    index: Option<InvertedFile>,
    /// The users whose approximate answers were checked, their exact items, and those that were found.
    checked: [AtomicU64; 3],
}

oxteam_base::opaque_debug!(Recommender);

impl PredictorBuilder {
    /// Loads the model as a [`Recommender`]. Its outputs must be the user's vector and the candidates'.
    pub fn recommender(self) -> Result<Recommender> {
        Recommender::new(self.load(&SavedModel::open_path(&self.path, &self.storage()?)?)?)
    }
}

impl Recommender {
    pub(super) fn new(mut scorer: Scorer) -> Result<Self> {
        let (Scorer { schema, root, plan, outputs, pool, .. }, program) =
            (&scorer, scorer.plan.program());
        let (of_items, of_users): (Vec<ValueId>, Vec<_>) =
            outputs.iter().partition(|id| is_of_candidates(program, **id, schema));
        let are_towers = |user: ValueId, items: ValueId| {
            let [user, items] = [user, items].map(|id| plan.program().value_type(id));
            !user.is_variable_length() && user.width() == items.width()
        };
        let (histories, catalogue, user_vector, items) =
            match (&scorer.histories, &of_users[..], &of_items[..]) {
                (Some((histories, catalogue)), [user], [items]) if are_towers(*user, *items) => {
                    (histories, catalogue, *user, *items)
                }
                _ => {
                    return Err(not_for_retrieval());
                }
            };
        let (items, catalogue) =
            (item_vectors(root, items, (histories, catalogue.len()), pool)?, Arc::clone(catalogue));
        scorer.outputs = vec![user_vector];
        scorer.schema = scorer.schema.with_batch_size(ItemVectors::BLOCK);
        let checked = Default::default();
        Ok(Self {
            scorer,
            user_vector,
            catalogue,
            items,
            allows_repeats: false,
            index: None,
            checked,
        })
    }

    /// Loads a model folder or a checkpoint. For more choices, see [`PredictorBuilder::recommender`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Predictor::builder(path).recommender()
    }

    /// Whether a user may get items that are in their history. By default they do not.
    #[must_use]
    pub fn repeats(self, allows_repeats: bool) -> Self {
        Self { allows_repeats, ..self }
    }

    /// Clusters the items, which makes searches in a large catalogue quick but inexact. A search looks
    /// at the `probes` most promising clusters: more is slower, and misses fewer. There are about twice
    /// the square root of the number of items.
    pub fn approximate(self, probes: usize) -> Result<Self> {
        if probes == 0 {
            return Err(Error::config("an approximate search must probe 1 cluster or more"));
        }
        let index = InvertedFile::new(&self.items, probes, &self.scorer.pool)?;
        Ok(Self { index: Some(index), ..self })
    }

    /// The share of the exact answers that an approximate search has found, for its first thousand or so
    /// users. `None` before any.
    pub fn approximate_recall(&self) -> Option<f64> {
        let [_, exact, found] = self.checked.each_ref().map(|count| count.load(Ordering::Relaxed));
        (exact > 0).then(|| found as f64 / exact as f64)
    }

    /// The slots that each [`Row`] must have, in order: the user's features, the history's items from
    /// the oldest on, and if the model reads them, their events' features and their times in seconds from any recent start.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.scorer.row_schema().input_names()
    }

    /// The `top` items for each row's user, the best first.
    pub fn recommend(&self, users: &[Row], top: usize) -> Result<Vec<Vec<Recommendation<'_>>>> {
        self.recommend_given(Given::Rows(users), top)
    }

    pub(super) fn recommend_given(
        &self,
        users: Given<'_>,
        top: usize,
    ) -> Result<Vec<Vec<Recommendation<'_>>>> {
        check_top(top)?;
        let mut had = Vec::new();
        let vectors = self.scorer.predict(users, &[], &mut had)?.remove(0);
        let queries = self.queries(vectors.floats(), had.iter().map(Vec::as_slice));
        let recommendation = |(item, score): (u32, f32)| Recommendation {
            item: self.catalogue.text(item as usize),
            score,
        };
        let found = self.search_on_all_cores(&queries, top)?.into_iter();
        Ok(found.map(|found| found.top.into_iter().map(recommendation).collect()).collect())
    }

    /// Reads a log that is laid out as the training's, and writes the `top` items of each of its users,
    /// the best first. A line has the user, the item and the score, separated by tabs. Returns the
    /// number of users.
    pub fn recommend_files(
        &self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        top: usize,
        mut out: impl Write + Send,
    ) -> Result<u64> {
        check_top(top)?;
        let files = files.into_iter().map(Into::into).collect();
        let served = AtomicU64::new(0);
        let format = |scope: &Scope, pasts: Option<&Pasts>, lines: &mut Chunk| {
            served.fetch_add(self.format_lines(scope, pasts, top, lines)?, Ordering::Relaxed);
            Ok(())
        };
        let users = self.scorer.score_files(files, &[], &format, &mut out)?;
        self.report(users - served.into_inner(), top);
        Ok(users)
    }

    /// As [`recommend_files`](Self::recommend_files), for a data frame too. It returns the columns
    /// `user`, `item` and `score`. The first two are strings, or bytes if they are not UTF-8.
    pub fn recommend_data(&self, log: impl Into<Data>, top: usize) -> Result<RecordBatch> {
        self.recommend_until(log.into(), top, &Cancel::default())
    }

    pub(super) fn recommend_until(
        &self,
        log: Data,
        top: usize,
        cancel: &Cancel,
    ) -> Result<RecordBatch> {
        check_top(top)?;
        let (mut users, mut items) = (LargeBinaryBuilder::new(), LargeBinaryBuilder::new());
        let (mut scores, mut without) = (Vec::new(), 0);
        let search = |scope: &Scope, pasts: Option<&Pasts>, found: &mut Vec<Found>| {
            self.search_batch(scope, pasts, top).map(|new| *found = new)
        };
        let take = |scope: &Scope, found: &Vec<Found>| {
            for (row, found) in found.iter().enumerate() {
                without += u64::from(found.top.is_empty());
                for (item, score) in &found.top {
                    users.append_value(scope.ins_id(row));
                    items.append_value(self.catalogue.text(*item as usize));
                    scores.push(*score);
                }
            }
            Ok(())
        };
        self.scorer.score_data(log, &[], cancel, search, take)?;
        self.report(without, top);
        let scores = Arc::new(Float32Array::from(scores));
        let columns = [("user", text_array(users)), ("item", text_array(items)), ("score", scores)];
        RecordBatch::try_from_iter(columns).map_err(Error::other)
    }

    /// Logs what a pass over a log has met. So many users were left `without` any item.
    fn report(&self, without: u64, top: usize) {
        if without > 0 {
            tracing::warn!(
                "{without} user(s) have had every item, and get no line unless repeats are allowed"
            );
        }
        if let Some(recall) = self.approximate_recall() {
            let checked = self.checked[0].load(Ordering::Relaxed);
            let found = format!(
                "the approximate search found {:.1}% of the exact top {top}, for {checked} users",
                100.0 * recall
            );
            if recall < LOW_RECALL {
                tracing::warn!("{found}; probe more clusters, or search exactly");
            } else {
                tracing::info!("{found}");
            }
        }
    }

    /// Returns the number of users who got any.
    fn format_lines(
        &self,
        scope: &Scope,
        pasts: Option<&Pasts>,
        top: usize,
        lines: &mut Chunk,
    ) -> Result<u64> {
        let found = self.search_batch(scope, pasts, top)?;
        for (row, found) in found.iter().enumerate() {
            for (item, score) in &found.top {
                lines.push_cells(
                    [scope.ins_id(row), self.catalogue.text(*item as usize)],
                    [&[*score][..]].into_iter(),
                );
            }
        }
        Ok(found.iter().filter(|it| !it.top.is_empty()).count() as u64)
    }

    fn search_batch(&self, scope: &Scope, pasts: Option<&Pasts>, top: usize) -> Result<Vec<Found>> {
        let had = pasts.map_or(Ok(Vec::new()), |pasts| pasts.of_batch(scope.batch()))?;
        let queries =
            self.queries(scope.value(self.user_vector).floats(), had.iter().map(|it| &it.had[..]));
        // With few users, the readers alone would leave cores idle.
        let are_few = pasts.is_some_and(|it| it.rows() < (cores() * ItemVectors::BLOCK) as u64);
        if are_few {
            self.search_on_all_cores(&queries, top)
        } else {
            Ok(self.search(&queries, top))
        }
    }

    fn queries<'a>(
        &self,
        vectors: &'a [f32],
        had: impl Iterator<Item = &'a [u32]>,
    ) -> Vec<Query<'a>> {
        let query = |(vector, had)| Query {
            vector,
            excluded: if self.allows_repeats { &[] } else { had },
            target: None,
        };
        vectors.chunks_exact(self.items.dim()).zip(had).map(query).collect()
    }

    /// On the calling thread.
    fn search(&self, queries: &[Query<'_>], top: usize) -> Vec<Found> {
        let exact = || self.items.search(queries, 0..self.items.count(), top);
        let Some(index) = &self.index else { return exact() };
        let (found, [users, wanted, hits]) =
            (index.search(&self.items, queries, top), &self.checked);
        let claim = |users: u64| (users < CHECKED_USERS).then_some(users + queries.len() as u64);
        if users.try_update(Ordering::Relaxed, Ordering::Relaxed, claim).is_ok() {
            for (exact, found) in exact().iter().zip(&found) {
                let is_found = |(item, _): &&(u32, f32)| found.top.iter().any(|it| it.0 == *item);
                wanted.fetch_add(exact.top.len() as u64, Ordering::Relaxed);
                hits.fetch_add(exact.top.iter().filter(is_found).count() as u64, Ordering::Relaxed);
            }
        }
        found
    }

    /// Threads share the users of an approximate search, and the items of an exact one.
    fn search_on_all_cores(&self, queries: &[Query<'_>], top: usize) -> Result<Vec<Found>> {
        let (count, pool) = (self.items.count(), &self.scorer.pool);
        let jobs = (queries.len() * self.items.values().len() / FLOATS_PER_JOB).min(cores());
        let mut parts = vec![Vec::new(); jobs];
        if jobs < 2 {
            return Ok(self.search(queries, top));
        }
        let search = |job: usize, found: &mut Vec<Found>| {
            let share = |all: usize| job * all / jobs..(job + 1) * all / jobs;
            *found = match self.index {
                Some(_) => self.search(&queries[share(queries.len())], top),
                None => self.items.search(queries, share(count), top),
            };
            Ok(())
        };
        pool.run(
            &Cancel::default(),
            parts.iter_mut().enumerate().map(|(job, found)| move || search(job, found)),
        )?;
        if self.index.is_some() {
            return Ok(parts.concat());
        }
        let mut all = parts.swap_remove(0);
        parts.iter().for_each(|part| {
            all.iter_mut().zip(part).for_each(|(found, other)| found.merge(other, top))
        });
        Ok(all)
    }
}

pub(super) fn not_for_retrieval() -> Error {
    Error::config(
        "the model's outputs are not a user's vector and the candidates' vectors; train a model for retrieval, such as the preset `sasrec`, or score rows with `predict`",
    )
}

fn check_top(top: usize) -> Result<()> {
    if top == 0 {
        Err(Error::config("the number of items for each user must be 1 or more"))
    } else {
        Ok(())
    }
}
