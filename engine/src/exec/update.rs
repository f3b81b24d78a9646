//! One update from the gradients of several batches, in jobs that any worker can take.
//!
//! Each job sums its part of the gradients in the order of the batches, so the result does not
//! depend on who does which.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use oxteam_base::Result;

use crate::device::simd::zip_row;
use crate::exec::{Bucket, Gradients, Parameters, Plan, RankGradients};
use crate::params::{
    GpuDense, GpuRoutes, HostDense, Merger, Optimizer, UpdateInfo, WeightedGradient,
};

/// What an update makes of its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// One large batch.
    AsOne,
    /// Each batch updates the tables separately, in order, or each rank if it has merged its batches.
    /// The dense parameters get one update for the whole group.
    AsGroup,
}

enum Job {
    /// One of a table's own jobs.
    Table { table: usize, job: usize },
    /// A chunk of a dense parameter on the host, whose gradient starts at `offset` of `bucket`.
    Chunk { param: usize, chunk: usize, bucket: usize, offset: usize },
    /// All dense parameters, on a GPU.
    GpuDense(Arc<GpuDense>),
}

/// A worker's memory for jobs.
#[derive(Default)]
pub(crate) struct UpdateScratch {
    merger: Merger,
    mean: Vec<f32>,
}

/// An update that is under way.
pub struct Update {
    params: Arc<Parameters>,
    plan: Arc<Plan>,
    /// The gradients, in the order in which they are summed.
    pub parts: Vec<Gradients>,
    /// If the ranks have merged their table gradients, these, and `parts` has only the dense ones.
    pub ranks: Vec<RankGradients>,
    pub(super) info: UpdateInfo,
    how: Combine,
    /// Each dense parameter's factor for `clip_norm`, which the first job to need it computes.
    scales: Vec<OnceLock<f32>>,
    jobs: Vec<Job>,
    taken: AtomicUsize,
    done: AtomicUsize,
}

impl Update {
    /// The last `batches` parts are one batch's each, and together have all the update's rows. The
    /// weight of any part is its share of those rows.
    pub(crate) fn new(
        params: &Arc<Parameters>,
        plan: &Arc<Plan>,
        parts: Vec<Gradients>,
        batches: usize,
        how: Combine,
    ) -> Self {
        let sizes = parts[parts.len() - batches..].iter().map(|part| part.rows);
        let (rows, batches) = (sizes.clone().sum(), sizes.filter(|rows| *rows > 0).count());
        Self::start(params, plan, Some(parts), [rows, batches], how)
    }

    /// Without `dense`, it leaves the dense parameters alone.
    pub(crate) fn of_ranks(
        params: &Arc<Parameters>,
        plan: &Arc<Plan>,
        dense: Option<Vec<Gradients>>,
        ranks: Vec<RankGradients>,
        how: Combine,
    ) -> Self {
        let size =
            ranks.iter().fold([0, 0], |[rows, batches], it| [rows + it.rows, batches + it.batches]);
        Self { ranks, ..Self::start(params, plan, dense, size, how) }
    }

    fn start(
        params: &Arc<Parameters>,
        plan: &Arc<Plan>,
        parts: Option<Vec<Gradients>>,
        [rows, batches]: [usize; 2],
        how: Combine,
    ) -> Self {
        let mut jobs = if rows > 0 { list_jobs(params, plan) } else { Vec::new() };
        jobs.retain(|job| parts.is_some() || matches!(job, Job::Table { .. }));
        let replaced = if how == Combine::AsGroup { batches } else { batches.min(1) };
        let info = params.next_update(replaced, rows);
        let (taken, done) = Default::default();
        Self {
            params: Arc::clone(params),
            plan: Arc::clone(plan),
            parts: parts.unwrap_or_default(),
            ranks: Vec::new(),
            info,
            how,
            scales: vec![OnceLock::new(); plan.program.params.len()],
            jobs,
            taken,
            done,
        }
    }

    /// Whether it changes anything.
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Whether a job is still to be taken.
    pub fn has_jobs_left(&self) -> bool {
        self.taken.load(Ordering::Relaxed) < self.jobs.len()
    }

    /// Does jobs until none is left. Returns true to the one caller that finishes the last.
    pub(crate) fn run_jobs(
        &self,
        scratch: &mut UpdateScratch,
        routes: &dyn GpuRoutes,
    ) -> Result<bool> {
        let mut finished = false;
        while let Some(job) = self.jobs.get(self.taken.fetch_add(1, Ordering::Relaxed)) {
            self.run(job, scratch, routes)?;
            finished = self.done.fetch_add(1, Ordering::AcqRel) + 1 == self.jobs.len();
        }
        Ok(finished)
    }

    fn weighted(&self) -> impl Iterator<Item = (&Gradients, f32)> + Clone {
        self.parts
            .iter()
            .filter(|part| part.rows > 0)
            .map(|part| (part, part.rows as f32 / self.info.rows as f32))
    }

    /// Calls `update` for each update of a table, with the gradients that it sums.
    fn update_table(
        &self,
        table: usize,
        mut update: impl FnMut(UpdateInfo, &[WeightedGradient<'_>]) -> Result<()>,
    ) -> Result<()> {
        if self.how == Combine::AsOne {
            let parts = self.weighted().map(|(part, weight)| (&part.tables[table], weight));
            return update(self.info, &parts.collect::<Vec<_>>());
        }
        let UpdateInfo { step: last, batches, .. } = self.info;
        let parts = self.weighted().skip(self.weighted().count() - batches);
        parts.zip(last + 1 - batches as u64..).try_for_each(|((part, _), step)| {
            update(
                UpdateInfo { step, rows: part.rows, batches: 1, ..self.info },
                &[(&part.tables[table], 1.0)],
            )
        })
    }

    /// As `update_table`, for one stripe of the gradients that the ranks have merged.
    fn update_stripe(
        &self,
        [table, stripe]: [usize; 2],
        mut update: impl FnMut(UpdateInfo, &[WeightedGradient<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut parts = Vec::new();
        let lanes_of = |rank: usize, weight: f32| {
            let lanes =
                self.ranks[rank].lanes.iter().map(move |lane| (&lane.tables[table], weight));
            lanes.filter(|(lane, _)| !lane.in_stripe(stripe).is_empty())
        };
        let spec = &self.plan.program.tables[table].1;
        let counts_updates =
            spec.desc.shrink_every.is_some() || spec.optimizer.is_some_and(|it| !it.lazy);
        let mut info =
            UpdateInfo { step: self.info.step - self.info.batches as u64, batches: 1, ..self.info };
        for (number, rank) in self.ranks.iter().enumerate().filter(|(_, rank)| rank.rows > 0) {
            if self.how == Combine::AsOne {
                parts.extend(lanes_of(number, rank.rows as f32 / self.info.rows as f32));
                continue;
            }
            // The sum counts as the last of the batches' updates, and the others have no gradient.
            let last = info.step + rank.batches as u64;
            for step in (info.step + 1..last).take_while(|_| counts_updates) {
                update(UpdateInfo { step, ..info }, &[])?;
            }
            (info.step, info.rows) = (last, rank.rows);
            parts.clear();
            parts.extend(lanes_of(number, 1.0));
            update(info, &parts)?;
        }
        if self.how == Combine::AsOne { update(self.info, &parts) } else { Ok(()) }
    }

    fn run(&self, job: &Job, scratch: &mut UpdateScratch, routes: &dyn GpuRoutes) -> Result<()> {
        match *job {
            Job::Table { table, job } => {
                let update = |info: UpdateInfo, parts: &[WeightedGradient<'_>]| {
                    self.params.tables[table].apply_sum(info, job, parts, &mut scratch.merger)
                };
                match self.ranks.is_empty() {
                    true => self.update_table(table, update),
                    false => self.update_stripe([table, job], update),
                }
            }
            Job::Chunk { param, chunk, bucket, offset } => {
                let (dense, mean) = (&self.params.dense.on_host()[param], &mut scratch.mean);
                let (range, spec) = (dense.chunk_range(chunk), &self.plan.program.params[param].1);
                let scale = *self.scales[param].get_or_init(|| {
                    let Some(optimizer) = spec.optimizer.filter(Optimizer::clips_norm) else {
                        return 1.0;
                    };
                    let len: usize = spec.shape.iter().product();
                    self.mean_of(bucket, offset..offset + len, mean);
                    optimizer.clip_scale(mean)
                });
                self.mean_of(bucket, offset + range.start..offset + range.end, mean);
                dense.apply_chunk(self.info, chunk, mean, scale);
                Ok(())
            }
            Job::GpuDense(ref dense) if dense.gpus.sums_gradients => {
                let on_gpu = |(part, weight): (&Gradients, f32)| {
                    Some((part.gpu?, part.on_gpus[part.gpu?].as_ref()?.address(), weight))
                };
                let parts: Vec<_> = self.weighted().filter_map(on_gpu).collect();
                dense.apply_parts(self.info, &parts, routes)
            }
            Job::GpuDense(ref dense) => dense.apply(self.info, &self.means()?),
        }
    }

    fn mean_of(&self, bucket: usize, range: Range<usize>, mean: &mut Vec<f32>) {
        mean.clear();
        mean.resize(range.len(), 0.0);
        for (part, weight) in self.weighted().filter(|(part, _)| !part.dense[bucket].is_empty()) {
            zip_row(mean, &part.dense[bucket][range.clone()], |sum, g| sum + weight * g);
        }
    }

    /// The gradient that each of the layers' parameters was updated with.
    pub(crate) fn means(&self) -> Result<Vec<Vec<f32>>> {
        let mut means = vec![Vec::new(); self.plan.program.params.len()];
        for (index, bucket) in self.plan.buckets.iter().enumerate() {
            for (param, _, place) in &bucket.params {
                match self.params.dense.on_gpu() {
                    Some(dense) if dense.gpus.sums_gradients => {
                        means[*param] = dense.last_sum(*param)?
                    }
                    _ => self.mean_of(index, place.clone(), &mut means[*param]),
                }
            }
        }
        Ok(means)
    }
}

/// The GPU's job comes first, so that the others overlap with it.
fn list_jobs(params: &Parameters, plan: &Plan) -> Vec<Job> {
    let mut jobs = Vec::new();
    if !plan.buckets.is_empty() {
        jobs.extend(params.dense.on_gpu().cloned().map(Job::GpuDense));
    }
    for table in (0..params.tables.len()).filter(|table| plan.trains(*table)) {
        jobs.extend((0..params.tables[table].jobs()).map(|job| Job::Table { table, job }));
    }
    for (bucket, Bucket { params: members, .. }) in plan.buckets.iter().enumerate() {
        for &(param, _, Range { start: offset, .. }) in members {
            let chunks = params.dense.on_host().get(param).map_or(0, HostDense::chunks);
            jobs.extend((0..chunks).map(|chunk| Job::Chunk { param, chunk, bucket, offset }));
        }
    }
    jobs
}
