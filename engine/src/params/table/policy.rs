//! Admitting and evicting a growing table's ids by their shows and clicks.
//!
//! Under a policy a pull changes nothing, and an update finds its rows again by id if any have moved
//! since. So a stripe can drop and move rows during any update, while other workers' batches are
//! under way. Decisions depend only on a stripe's ids and their counts, never on where rows lie.

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Error, ErrorKind, Result, mix64};

use super::StripeUpdate;
use super::locks::STRIPES;
use super::stripe::{Counts, Stripe, Unseen, WAITING};
use crate::desc::{TableDesc, WhenFull};
use crate::device::simd::prefetch;
use crate::params::{RowRef, TableSpec, UpdateInfo};

/// The share of `memory_gb` that rows may fill. The rest is for the batch that goes over it, and for
/// the working memory of an eviction.
const FULL: f64 = 0.9;
/// A table on disk loses nothing by a smaller share, and leaves room for the rest of the process.
const FULL_WITH_DISK: f64 = 0.7;
/// The stripes' shares differ by up to this much, so that they do not all evict within one batch.
const STAGGER: f64 = 0.1;
/// An eviction leaves a stripe this full, so that the next is not needed at once.
const AFTER_EVICTION: f64 = 0.85;

/// Which ids a pass over a stripe keeps. It is also `Retention` in table.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Retention {
    /// An eviction drops the ids of `stripe` whose priority, under `salt`, is not above `threshold`.
    salt: u64,
    threshold: u64,
    /// Whether it is a shrink instead.
    shrinks: u32,
    stripe: u32,
    decay: f32,
    min_score: f32,
    max_age: f32,
    show_score: f32,
}

impl Retention {
    /// Keeps every id as it is.
    pub const ALL: Self = Self {
        salt: 0,
        threshold: 0,
        shrinks: 0,
        stripe: STRIPES as u32,
        decay: 1.0,
        min_score: f32::NEG_INFINITY,
        max_age: f32::INFINITY,
        show_score: 0.0,
    };

    fn score(&self, [shows, clicks, _]: Counts) -> f32 {
        self.show_score * (shows - clicks) + clicks
    }

    /// Of ids with equal scores the older goes first. Then a hash decides, which the salt varies.
    fn priority(&self, id: u64, counts: Counts) -> u64 {
        let tie_breaker = mix64(id ^ mix64(self.salt)) >> 40;
        u64::from(self.score(counts).max(0.0).to_bits()) << 32
            | u64::from(!(counts[2] as u8)) << 24
            | tie_breaker
    }

    /// Makes an eviction drop this share of the ids, which have these priorities.
    pub fn evict_share(&mut self, mut priorities: Vec<u64>, share: f64) {
        let last = ((share * priorities.len() as f64) as usize).min(priorities.len() - 1);
        self.threshold = *priorities.select_nth_unstable(last).1;
    }

    fn keeps(&self, id: u64, counts: &mut Counts) -> bool {
        if self.shrinks == 0 {
            return self.priority(id, *counts) > self.threshold;
        }
        *counts = [counts[0] * self.decay, counts[1] * self.decay, counts[2] + 1.0];
        self.score(*counts) >= self.min_score && counts[2] <= self.max_age
    }
}

pub(super) struct Policy {
    desc: TableDesc,
    is_trained: bool,
}

impl Policy {
    pub fn of(spec: &TableSpec) -> Option<Self> {
        spec.desc
            .is_counted()
            .then(|| Self { desc: spec.desc.clone(), is_trained: spec.optimizer.is_some() })
    }

    /// Whether an id gets weights at its first show.
    pub fn admits_all(&self) -> bool {
        self.min_count() <= 1.0
    }

    pub fn shrinks_at(&self, info: UpdateInfo) -> bool {
        self.desc.shrink_every.is_some_and(|every| info.step.is_multiple_of(every))
    }

    pub fn shrinks_by_epoch(&self) -> bool {
        self.desc.shrinks() && self.desc.shrink_every.is_none() && self.is_trained
    }

    pub fn min_count(&self) -> f32 {
        self.desc.min_count.unwrap_or(1) as f32
    }

    /// Adds the update's counts, and admits the ids that reach `min_count`. Appends to `trained` the
    /// rows whose weights the batch has used, as only their gradients mean anything.
    pub fn count_and_admit(
        &self,
        stripe: &mut Stripe,
        update: &mut StripeUpdate<'_>,
        trained: &mut Vec<RowRef>,
    ) -> Result<()> {
        let (min_count, admits_all) = (self.min_count(), self.admits_all());
        // An id without weights may have got some since the pull, from another worker's batch.
        let mut unsure = update.refs.len();
        let mut is_found = update.found_in == Some(stripe.generation);
        // If no row has moved since the pull, none has gone to the disk either.
        if !is_found && stripe.disk.is_some() {
            stripe.fetch_all(update.ids, update.refs)?;
            is_found = true;
        }
        if is_found {
            unsure = 0;
            for index in 0..update.refs.len() {
                let is_unsure = update.refs[index].row >= WAITING;
                update.refs.swap(unsure, index);
                unsure += usize::from(is_unsure);
            }
        }
        let unseen = if admits_all { Unseen::Initialized } else { Unseen::Waiting };
        stripe.find(update.ids, &mut update.refs[..unsure], unseen)?;
        for at in &*update.refs {
            stripe.prefetch(at.row);
            prefetch(update.counts, at.position as usize);
        }
        for at in update.refs.iter_mut() {
            let (known, [shows, clicks]) =
                (stripe.counts(at.row), update.counts[at.position as usize]);
            // If every id is admitted, a new one was pulled with its initial weights.
            let had_weights = at.row < WAITING || (admits_all && known[0] == 0.0);
            *known = [known[0] + shows, known[1] + clicks, 0.0];
            if at.row >= WAITING && known[0] >= min_count {
                stripe.admit(update.ids[at.position as usize], at);
            }
            if had_weights {
                trained.push(*at);
            }
        }
        stripe.mark(update.refs);
        Ok(())
    }

    /// Drops the ids that must go after an update.
    pub fn evict(&self, stripe: &mut Stripe, info: UpdateInfo) -> Result<()> {
        if self.shrinks_at(info) {
            self.shrink(stripe)?;
        }
        self.keep_to_budget(stripe, info.step)
    }

    /// Decays the counts, and drops the ids that are too old or score too low.
    pub fn shrink(&self, stripe: &mut Stripe) -> Result<()> {
        let rule = self.shrinking();
        stripe.retain(|id, counts| rule.keeps(id, counts))
    }

    /// Evicts the ids with the lowest scores until the stripe is within its share of `memory_gb`,
    /// unless it has a disk to move rows to.
    pub fn keep_to_budget(&self, stripe: &mut Stripe, salt: u64) -> Result<()> {
        if stripe.disk.is_some() {
            return stripe.make_room();
        }
        // The evicted ids may have been ones without weights, which free little.
        while let Some(share) = self.share_to_evict(stripe.number, stripe.size().bytes)? {
            let mut rule = self.evicting(stripe.number, salt);
            rule.evict_share(stripe.keys(|id, counts| rule.priority(id, counts)), share);
            stripe.retain(|id, counts| rule.keeps(id, counts))?;
        }
        Ok(())
    }

    pub fn shrinking(&self) -> Retention {
        let (TableDesc { decay, min_score, max_age, .. }, all) = (&self.desc, Retention::ALL);
        Retention {
            shrinks: 1,
            decay: decay.map_or(all.decay, |decay| decay as f32),
            min_score: min_score.map_or(all.min_score, |least| least as f32),
            max_age: max_age.map_or(all.max_age, |most| most as f32),
            ..self.evicting(STRIPES, 0)
        }
    }

    /// An eviction from a stripe, which has yet to be told its share.
    pub fn evicting(&self, stripe: usize, salt: u64) -> Retention {
        let show_score = self.desc.show_score.unwrap_or(0.1) as f32;
        Retention { stripe: stripe as u32, salt, show_score, ..Retention::ALL }
    }

    /// The bytes that a stripe may take.
    pub fn limit_of(&self, stripe: usize) -> f64 {
        let full = if self.desc.disk.is_some() { FULL_WITH_DISK } else { FULL };
        let own_share = full + STAGGER * (stripe as f64 / STRIPES as f64 - 0.5);
        own_share * self.desc.memory_gb.unwrap_or(f64::INFINITY) * 1e9 / STRIPES as f64
    }

    pub fn is_within_budget(&self, stripe: usize, bytes: u64) -> bool {
        bytes as f64 <= self.limit_of(stripe)
    }

    /// The share of its ids that a stripe of this size must evict, if any.
    pub fn share_to_evict(&self, stripe: usize, bytes: u64) -> Result<Option<f64>> {
        let (Some(gb), false) = (self.desc.memory_gb, self.is_within_budget(stripe, bytes)) else {
            return Ok(None);
        };
        if self.desc.when_full == Some(WhenFull::Fail) || !self.is_trained {
            let advice = if self.is_trained {
                "raise that or `min_count`, or set when_full = \"evict\""
            } else {
                "raise that, since only a table that is being trained evicts"
            };
            let problem =
                format!("table `{}` has reached its memory_gb of {gb}; {advice}", self.desc.name);
            return Err(Error::new(ErrorKind::Io, problem));
        }
        Ok(Some(1.0 - AFTER_EVICTION * self.limit_of(stripe) / bytes as f64))
    }
}
