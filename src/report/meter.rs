//! How far a run has come, for whatever shows that.

use std::time::{Duration, Instant};

use oxteam_workers::BatchEvent;
use parking_lot::Mutex;

use super::EpochEvent;

const LOG_PERIOD: Duration = Duration::from_secs(10);
/// The weight of the newest batch in the loss that is shown.
const SMOOTHING: f64 = 0.02;

/// Follows a run through its callbacks.
pub struct ProgressMeter {
    epochs: usize,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    started: Instant,
    logged: Instant,
    epoch: usize,
    batches: u64,
    rows: u64,
    loss: Option<f64>,
    /// The finished share of all epochs.
    share: Option<f64>,
}

impl ProgressMeter {
    /// For a run of so many epochs.
    pub fn new(epochs: usize) -> Self {
        let now = Instant::now();
        let state = State {
            started: now,
            logged: now,
            epoch: 0,
            batches: 0,
            rows: 0,
            loss: None,
            share: None,
        };
        Self { epochs, state: Mutex::new(state) }
    }

    /// Starts the clock, which set-up should not count towards.
    pub fn start(&self) {
        self.state.lock().started = Instant::now();
    }

    /// For `on_batch`.
    pub fn record_batch(&self, event: &BatchEvent<'_>) {
        let mut state = self.state.lock();
        state.epoch = event.epoch;
        state.batches += 1;
        state.rows += event.rows as u64;
        let weight = SMOOTHING.max(1.0 / state.batches as f64);
        state.loss =
            event.loss.map(|loss| weight * loss + (1.0 - weight) * state.loss.unwrap_or(loss));
        state.share = event.progress.map(|share| (event.epoch as f64 + share) / self.epochs as f64);
    }

    /// For `on_epoch`.
    pub fn log_epoch(&self, event: &EpochEvent<'_>) {
        let eval = event.eval.map(|eval| format!("; eval: {eval}")).unwrap_or_default();
        let EpochEvent { epoch, seconds, train, .. } = event;
        tracing::info!("epoch {}/{} in {seconds:.2} s: {train}{eval}", epoch + 1, self.epochs);
        self.state.lock().logged = Instant::now();
    }

    /// The finished share of the run, and a line about it.
    pub fn status(&self) -> (f64, String) {
        let state = *self.state.lock();
        (state.share.unwrap_or(0.0), self.describe(&state))
    }

    /// Logs that line if nothing has been logged for a while, in the place of a bar.
    pub fn log_if_due(&self) {
        if self.state.lock().logged.elapsed() >= LOG_PERIOD {
            tracing::info!("{}", self.status().1);
            self.state.lock().logged = Instant::now();
        }
    }

    fn describe(&self, state: &State) -> String {
        let elapsed = state.started.elapsed().as_secs_f64();
        if state.rows == 0 {
            return format!("reading, {} so far", clock(elapsed));
        }
        let rate = grouped((state.rows as f64 / elapsed) as u64);
        let loss = state.loss.map(|loss| format!(", loss {loss:.4}")).unwrap_or_default();
        let rest = match state.share.filter(|share| *share > 0.0) {
            Some(share) => format!("{} left", clock(elapsed * (1.0 - share) / share)),
            None => format!("{} rows", grouped(state.rows)),
        };
        format!("epoch {}/{}, {rate} rows/s{loss}, {rest}", state.epoch + 1, self.epochs)
    }
}

fn clock(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// With a comma before each three digits.
fn grouped(count: u64) -> String {
    if count < 1000 {
        count.to_string()
    } else {
        format!("{},{:03}", grouped(count / 1000), count % 1000)
    }
}
