//! How far a run has come: a bar on a terminal, and a log line now and then elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use oxteam::{BatchEvent, EpochEvent};
use parking_lot::Mutex;

const LOG_PERIOD: Duration = Duration::from_secs(10);
const BAR_STEPS: u64 = 1000;
/// The weight of the newest batch in the loss that is shown.
const SMOOTHING: f64 = 0.02;

pub struct Progress {
    pub bar: ProgressBar,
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

impl Progress {
    pub fn new(epochs: usize, quiet: bool) -> Self {
        let visible = std::io::stderr().is_terminal() && !quiet;
        let target =
            if visible { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let style = ProgressStyle::with_template("{bar:16} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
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
        let bar = ProgressBar::with_draw_target(Some(BAR_STEPS), target).with_style(style);
        Self { bar, epochs, state: Mutex::new(state) }
    }

    /// Starts the clock, which set-up should not count towards.
    pub fn start(&self) {
        self.state.lock().started = Instant::now();
    }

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

    pub fn log_epoch(&self, event: &EpochEvent<'_>) {
        let eval = event.eval.map(|eval| format!("; eval: {eval}")).unwrap_or_default();
        let EpochEvent { epoch, seconds, train, .. } = event;
        tracing::info!("epoch {}/{} in {seconds:.2} s: {train}{eval}", epoch + 1, self.epochs);
        self.state.lock().logged = Instant::now();
    }

    /// Called several times a second, whether or not batches are finishing.
    pub fn tick(&self) {
        let state = *self.state.lock();
        if !self.bar.is_hidden() {
            self.bar.set_position((state.share.unwrap_or(0.0) * BAR_STEPS as f64) as u64);
            self.bar.set_message(self.describe(&state));
        } else if state.logged.elapsed() >= LOG_PERIOD {
            tracing::info!("{}", self.describe(&state));
            self.state.lock().logged = Instant::now();
        }
    }

    fn describe(&self, state: &State) -> String {
        let elapsed = state.started.elapsed().as_secs_f64();
        if state.rows == 0 {
            return format!("reading, {} so far", clock(elapsed));
        }
        let rate = HumanCount((state.rows as f64 / elapsed) as u64);
        let loss = state.loss.map(|loss| format!(", loss {loss:.4}")).unwrap_or_default();
        let rest = match state.share.filter(|share| *share > 0.0) {
            Some(share) => format!("{} left", clock(elapsed * (1.0 - share) / share)),
            None => format!("{} rows", HumanCount(state.rows)),
        };
        format!("epoch {}/{}, {rate} rows/s{loss}, {rest}", state.epoch + 1, self.epochs)
    }
}

fn clock(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
