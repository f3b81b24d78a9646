//! Streams ids that never repeat into a table, and prints its memory and the longest wait for a batch.
//!
//! The argument is `growing`, `counted` or `budget`. Each needs a process of its own.

#![allow(clippy::print_stdout)]

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxteam::*;

const IDS_PER_ROW: u64 = 50;
const BATCH: usize = 256;
/// Eight weights, and Adagrad's state.
const ROW_BYTES: f64 = 64.0;
/// Below this, the process's own memory would blur the figure for each id.
const LEAST_IDS: f64 = 4e6;

/// The numbers of the rows that are still to come.
struct NewIds(std::ops::Range<u64>);

impl Reader for NewIds {
    fn start(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        let ids = |n: u64| n * IDS_PER_ROW..(n + 1) * IDS_PER_ROW;
        Ok(self.0.next().map(|n| Row::new().floats([f32::from(n.is_multiple_of(4))]).ids(ids(n))))
    }
}

#[derive(Default)]
struct Seen {
    ids: f64,
    last: Option<Instant>,
    longest: Duration,
    /// Beyond the weights, state and counts.
    bytes_per_id: Vec<f64>,
}

fn memory(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib =
        status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    1024.0 * kib.unwrap_or(f64::NAN)
}

fn main() -> Result<()> {
    let (kind, table) = (std::env::args().nth(1).unwrap_or_default(), TableDesc::new("t", 8));
    let (table, ids, row_bytes) = match kind.as_str() {
        "budget" => (table.clicks("click").memory_gb(1.0), 100_000_000, 0.0),
        "counted" => (table.clicks("click"), 60_000_000, ROW_BYTES + 12.0),
        _ => (table, 60_000_000, ROW_BYTES),
    };
    let model = ModelDesc::new([
        LayerDesc::new("vec", "embedding", ["ids"]).with("table", "t"),
        LayerDesc::new("logit", "linear", ["vec"]).with("units", 1),
        LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]),
    ]);
    let dataset = DatasetDesc::new([SlotDesc::label("click"), SlotDesc::id("ids")])
        .batch_size(BATCH)
        .readers(2);
    let desc = TrainerDesc::new(dataset)
        .model(model.tables([table]).loss("loss"))
        .optimizer(OptimizerDesc::new(OptimizerType::Adagrad, 0.05));

    let (seen, before) = (Arc::new(Mutex::new(Seen::default())), memory("VmRSS:"));
    let log = Arc::clone(&seen);
    let watch = move |event: &BatchEvent<'_>| {
        let seen = &mut *log.lock().unwrap();
        seen.ids += (event.rows as u64 * IDS_PER_ROW) as f64;
        seen.longest = seen
            .longest
            .max(seen.last.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed()));
        if seen.ids >= LEAST_IDS && event.batch.is_multiple_of(8) {
            seen.bytes_per_id.push((memory("VmRSS:") - before) / seen.ids - row_bytes);
        }
        Ok(())
    };
    let mut trainer =
        MultiTrainer::builder(desc).reader(NewIds(0..ids / IDS_PER_ROW)).on_batch(watch).build()?;
    let (seconds, peak) = (trainer.train()?.seconds, memory("VmHWM:") / 1e6);
    let Seen { longest, bytes_per_id, .. } = &mut *seen.lock().unwrap();
    bytes_per_id.sort_by(f64::total_cmp);
    let size = match kind.as_str() {
        "budget" => format!("{} ids kept", trainer.root_scope().ids("t")?.len()),
        _ => format!(
            "{:.1} more bytes an id, and {:.1} at most",
            bytes_per_id[bytes_per_id.len() / 2],
            bytes_per_id[bytes_per_id.len() - 1]
        ),
    };
    println!(
        "{kind}: {ids} ids in {seconds:.1} s, peak {peak:.0} MB, {size}; no batch ended for {longest:.1?} at most"
    );
    Ok(())
}
