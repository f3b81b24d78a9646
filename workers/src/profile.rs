//! Where the workers' time went.

use std::fmt;
use std::time::Duration;

use oxteam_engine::Plan;

/// The parts of a step that are not ops.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Read,
    Pull,
    Metrics,
    Apply,
    Format,
    Send,
    Wait,
    WaitForRanks,
}

const PHASES: [&str; 8] = [
    "read and parse",
    "pull weights",
    "metrics",
    "apply update",
    "dump: format",
    "dump: wait for writers",
    "wait for other workers",
    "wait for other ranks",
];
const TRAFFIC: [&str; 4] = ["ids", "table rows", "table gradients", "layer gradients"];
/// The phases that come before the ops in a step.
const BEFORE_OPS: usize = 2;

/// The time that the workers spent reading, in each op and dumping. It prints as a table.
#[derive(Clone, Debug)]
pub struct Profile {
    op_names: Vec<String>,
    pub(crate) ops: Vec<Duration>,
    pub(crate) phases: [Duration; PHASES.len()],
    pub(crate) batches: u64,
    pub(crate) rows: u64,
    /// The bytes and messages that went to other ranks, by kind.
    pub(crate) traffic: [[u64; 2]; TRAFFIC.len()],
}

impl Profile {
    pub(crate) fn new(plan: &Plan) -> Self {
        let op_names: Vec<String> =
            plan.task_names().map(|(op, value)| format!("{op} -> {value}")).collect();
        Self {
            ops: vec![Duration::ZERO; op_names.len()],
            op_names,
            phases: Default::default(),
            batches: 0,
            rows: 0,
            traffic: Default::default(),
        }
    }

    /// Each part of a step in order, with its time over all workers and batches.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Duration)> {
        let phases = || PHASES.into_iter().zip(self.phases);
        let ops = self.op_names.iter().map(String::as_str).zip(self.ops.iter().copied());
        phases().take(BEFORE_OPS).chain(ops).chain(phases().skip(BEFORE_OPS))
    }

    /// Adds the profile of another worker or epoch of the same plan.
    #[doc(hidden)]
    pub fn merge(&mut self, other: &Self) {
        let mine = self.ops.iter_mut().chain(&mut self.phases);
        mine.zip(other.ops.iter().chain(&other.phases)).for_each(|(mine, theirs)| *mine += *theirs);
        self.batches += other.batches;
        self.rows += other.rows;
        self.add_traffic(other.traffic);
    }

    pub(crate) fn add_traffic(&mut self, more: [[u64; 2]; TRAFFIC.len()]) {
        self.traffic
            .as_flattened_mut()
            .iter_mut()
            .zip(more.as_flattened())
            .for_each(|(mine, theirs)| *mine += theirs);
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.entries().map(|(_, time)| time.as_secs_f64()).sum();
        let width = self.entries().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        writeln!(
            f,
            "{:width$}  {:>9}  {:>10}  {:>6}",
            "part of a step", "seconds", "us/batch", "share"
        )?;
        let parts = self
            .entries()
            .filter(|(_, time)| !time.is_zero())
            .map(|(name, time)| (name, time.as_secs_f64()));
        for (name, seconds) in parts.chain([("total", total)]) {
            let (each, share) = (1e6 * seconds / self.batches as f64, 100.0 * seconds / total);
            writeln!(f, "{name:width$}  {seconds:9.3}  {each:10.1}  {share:5.1}%")?;
        }
        for (name, [bytes, messages]) in
            TRAFFIC.iter().zip(self.traffic).filter(|(_, [_, messages])| *messages > 0)
        {
            let batches = self.batches.max(1);
            writeln!(
                f,
                "sent per batch: {} bytes of {name}, in {:.1} message(s)",
                bytes / batches,
                messages as f64 / batches as f64
            )?;
        }
        write!(
            f,
            "{} batches, {} rows, {:.0} rows/s per worker",
            self.batches,
            self.rows,
            self.rows as f64 / total
        )
    }
}
