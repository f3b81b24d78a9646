//! How far a run has come: a bar on a terminal, and a log line now and then elsewhere.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use oxteam::ProgressMeter;

const BAR_STEPS: u64 = 1000;

pub struct Progress {
    pub bar: ProgressBar,
    pub meter: ProgressMeter,
}

impl Progress {
    pub fn new(epochs: usize, quiet: bool) -> Self {
        let visible = std::io::stderr().is_terminal() && !quiet;
        let target =
            if visible { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let style = ProgressStyle::with_template("{bar:16} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(Some(BAR_STEPS), target).with_style(style);
        Self { bar, meter: ProgressMeter::new(epochs) }
    }

    /// Called several times a second, whether or not batches are finishing.
    pub fn tick(&self) {
        if self.bar.is_hidden() {
            return self.meter.log_if_due();
        }
        let (share, line) = self.meter.status();
        self.bar.set_position((share * BAR_STEPS as f64) as u64);
        self.bar.set_message(line);
    }
}
