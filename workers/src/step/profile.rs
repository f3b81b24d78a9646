//! Where the workers' time went.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::Duration;

use oxteam_collective::Channel;
use oxteam_engine::Plan;
use serde::{Deserialize, Serialize};

/// The parts of a step that are not ops.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Read,
    Pull,
    Transfer,
    Metrics,
    Apply,
    Format,
    WaitForDump,
    WaitForWorkers,
    WaitForRanks,
}

const PHASES: [&str; 9] = [
    "read and parse",
    "pull weights",
    "transfer between stages",
    "metrics",
    "apply update",
    "dump: format",
    "dump: wait for writers",
    "wait for other workers",
    "wait for other ranks",
];
const TRAFFIC: [&str; 4] = ["ids", "weights", "gradients", "summed layer gradients"];
const LOCKS: [&str; 3] = ["the cursor", "a table's stripe", "a chunk of a layer"];
/// The number of phases that come before the ops in a step.
const BEFORE_OPS: usize = 2;

/// The times of one stage, over some of its workers.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct StageTimes {
    stage: usize,
    name: String,
    op_names: Vec<String>,
    pub(crate) ops: Vec<Duration>,
    pub(crate) phases: [Duration; PHASES.len()],
    pub(crate) batches: u64,
    pub(crate) rows: u64,
    /// The bytes and messages that went to other ranks, by kind.
    traffic: [[u64; 2]; TRAFFIC.len()],
    /// How long the busiest lock of each kind was held.
    locks: [Duration; LOCKS.len()],
    /// The time that the stage's threads could have worked.
    pub(crate) available: Duration,
}

impl StageTimes {
    pub(crate) fn new(plan: &Plan, stage: usize, name: String) -> Self {
        let op_names: Vec<String> =
            plan.task_names().map(|(op, value)| format!("{op} -> {value}")).collect();
        let ops = vec![Duration::ZERO; op_names.len()];
        Self { stage, name, op_names, ops, ..Self::default() }
    }

    pub(crate) fn add_locks(&mut self, held: [Duration; LOCKS.len()]) {
        self.locks.iter_mut().zip(held).for_each(|(mine, more)| *mine += more);
    }

    /// Moves the channels' counts into these. The channels are in the order of `TRAFFIC`.
    pub(crate) fn take_traffic(&mut self, channels: [&Channel; TRAFFIC.len()]) {
        for ([bytes, messages], channel) in self.traffic.iter_mut().zip(channels) {
            *bytes += channel.traffic.bytes.swap(0, Ordering::Relaxed);
            *messages += channel.traffic.messages.swap(0, Ordering::Relaxed);
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&str, Duration)> {
        let phases = || PHASES.into_iter().zip(self.phases);
        let ops = self.op_names.iter().map(String::as_str).zip(self.ops.iter().copied());
        phases().take(BEFORE_OPS).chain(ops).chain(phases().skip(BEFORE_OPS))
    }

    fn merge(&mut self, other: &Self) {
        let mine = self.ops.iter_mut().chain(&mut self.phases);
        mine.zip(other.ops.iter().chain(&other.phases)).for_each(|(mine, theirs)| *mine += *theirs);
        self.batches += other.batches;
        self.rows += other.rows;
        self.available += other.available;
        self.add_locks(other.locks);
        let counts = self.traffic.as_flattened_mut().iter_mut();
        counts.zip(other.traffic.as_flattened()).for_each(|(mine, theirs)| *mine += theirs);
    }

    /// The seconds that the threads spent busy, in transfers, and idle. The last is what is left
    /// over, since the workers of a pipeline do not time their waits.
    fn split(&self) -> [f64; 3] {
        let (worked, transfer) =
            (self.seconds(), self.phases[Phase::Transfer as usize].as_secs_f64());
        [worked - transfer, transfer, (self.available.as_secs_f64() - worked).max(0.0)]
    }

    fn seconds(&self) -> f64 {
        self.entries().map(|(_, time)| time.as_secs_f64()).sum()
    }

    fn load(&self) -> f64 {
        self.seconds() / self.available.as_secs_f64()
    }
}

impl fmt::Display for StageTimes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (total, batches) = (self.seconds(), self.batches.max(1));
        let width = self.entries().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        writeln!(f, "{:width$}    seconds    us/batch   share", "part of a step")?;
        let parts = self.entries().filter(|(_, time)| !time.is_zero());
        let parts = parts.map(|(name, time)| (name, time.as_secs_f64()));
        for (name, seconds) in parts.chain([("total", total)]) {
            let (each, share) = (1e6 * seconds / batches as f64, 100.0 * seconds / total);
            writeln!(f, "{name:width$}  {seconds:9.3}  {each:10.1}  {share:5.1}%")?;
        }
        for (name, [bytes, messages]) in
            TRAFFIC.iter().zip(self.traffic).filter(|(_, [_, messages])| *messages > 0)
        {
            let (bytes, messages) = (bytes / batches, messages as f64 / batches as f64);
            writeln!(f, "sent per batch: {bytes} bytes of {name}, in {messages:.2} message(s)")?;
        }
        for (name, held) in LOCKS.iter().zip(self.locks).filter(|(_, held)| !held.is_zero()) {
            let (each, share) =
                (1e6 * held.as_secs_f64() / batches as f64, 100.0 * held.as_secs_f64() / total);
            writeln!(f, "locked per batch: {name} for {each:.1} us, {share:.2}% of a step")?;
        }
        let Self { batches, rows, .. } = self;
        write!(f, "{batches} batches, {rows} rows, {:.0} rows/s per worker", *rows as f64 / total)
    }
}

/// The time that the workers spent reading, in each op and dumping. It prints as a table. A
/// pipeline has a table for each stage, and one more that shows how busy the stages were.
#[derive(Clone, Debug, Default)]
pub struct Profile(Vec<StageTimes>);

impl Profile {
    /// Each part of a step in order, stage after stage, with its time over all workers and batches.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.0.iter().flat_map(StageTimes::entries)
    }

    /// In a pipeline, the number (from 1) of the stage whose threads waited least.
    pub fn bottleneck(&self) -> Option<usize> {
        self.busiest().map(|times| times.stage + 1)
    }

    /// Adds the times of other workers, epochs or ranks.
    #[doc(hidden)]
    pub fn add(&mut self, more: impl IntoIterator<Item = StageTimes>) {
        for times in more {
            match self.0.binary_search_by_key(&times.stage, |known| known.stage) {
                Ok(index) => self.0[index].merge(&times),
                Err(index) => self.0.insert(index, times),
            }
        }
    }

    #[doc(hidden)]
    pub fn into_stages(self) -> Vec<StageTimes> {
        self.0
    }

    fn busiest(&self) -> Option<&StageTimes> {
        if self.0.len() < 2 {
            return None;
        }
        self.0.iter().max_by(|a, b| a.load().total_cmp(&b.load()))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(busiest) = self.busiest() else {
            return self.0.iter().try_for_each(|times| times.fmt(f));
        };
        self.0.iter().try_for_each(|times| writeln!(f, "{}\n{times}\n", times.name))?;
        let width = self.0.iter().map(|times| times.name.len()).max().unwrap_or(0);
        let headings = ["busy", "transfer", "waiting"].map(|heading| format!("{heading:>16}"));
        writeln!(f, "{:width$}  {}", "threads of", headings.join("  "))?;
        for times in &self.0 {
            let (split, whole) = (times.split(), times.split().iter().sum::<f64>());
            let cells =
                split.map(|seconds| format!("{seconds:7.3} s {:5.1}%", 100.0 * seconds / whole));
            writeln!(f, "{:width$}  {}", times.name, cells.join("  "))?;
        }
        let advice = match busiest.load() {
            0.7.. => "give it more threads or ranks, or fewer layers",
            _ => {
                "but it waits too, for free cores or for batches: in training, raise whichever of trainer.batches_per_step and trainer.staleness applies"
            }
        };
        write!(f, "the bottleneck is {}; {advice}", busiest.name)
    }
}
