//! The signals that ask a run to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use oxteam::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::flag;

/// Signals this close together are one request: `timeout` signals a process and then its group.
const SAME_REQUEST: Duration = Duration::from_secs(1);

pub struct StopSignals {
    /// A scheduler's warning has come, which it sends ahead of its SIGTERM.
    warned: Arc<AtomicBool>,
    terminated: Arc<AtomicBool>,
    terminated_at: Option<Instant>,
    /// The next SIGINT or SIGTERM ends the process.
    exits: Arc<AtomicBool>,
}

impl StopSignals {
    pub fn register() -> Result<Self> {
        let [warned, terminated, exits] = [(); 3].map(|()| Arc::default());
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, 1, Arc::clone(&exits))?;
            flag::register(signal, Arc::clone(&terminated))?;
        }
        for signal in [SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU] {
            if !is_ignored(signal) {
                flag::register(signal, Arc::clone(&warned))?;
            }
        }
        Ok(Self { warned, terminated, terminated_at: None, exits })
    }

    /// Whether a stop has been asked for. It must be called regularly, for a second signal to work.
    pub fn poll(&mut self) -> bool {
        if self.terminated.load(Ordering::Relaxed) {
            let first = self.terminated_at.get_or_insert_with(Instant::now);
            self.exits.store(first.elapsed() >= SAME_REQUEST, Ordering::Relaxed);
        }
        self.terminated_at.is_some() || self.warned.load(Ordering::Relaxed)
    }
}

/// Whether the parent process has set the signal to be ignored, as `nohup` does with SIGHUP.
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
