//! Failing with a message before the system kills a process whose tables keep growing.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::locks::STRIPES;

/// A stripe measures the process each time that it has grown by this much.
const INTERVAL_BYTES: u64 = 2 << 20;

pub(super) struct MemoryLimit {
    /// The bytes that the process may use, if they are known.
    limit: Option<f64>,
    /// The stripe's size at which it next measures.
    next: u64,
}

impl MemoryLimit {
    /// All stripes grow at one pace, so they take turns to measure.
    pub fn new(limit: Option<f64>, stripe: usize) -> Self {
        Self { limit, next: INTERVAL_BYTES / 4 + INTERVAL_BYTES * stripe as u64 / STRIPES as u64 }
    }

    /// If the process is near its limit, the error says how near.
    pub fn check(&mut self, stripe_bytes: u64) -> Result<(), String> {
        if stripe_bytes < self.next {
            return Ok(());
        }
        self.next = stripe_bytes + INTERVAL_BYTES;
        match self.limit.and_then(|limit| Some((resident_bytes()? / 1e9, limit / 1e9))) {
            Some((used, limit)) if used > 0.9 * limit => {
                Err(format!("the process has {used:.2} of the {limit:.2} GB that it may use"))
            }
            _ => Ok(()),
        }
    }
}

fn resident_bytes() -> Option<f64> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory() as f64)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use crate::desc::TableDesc;
    use crate::device::Devices;
    use crate::params::{Table, TableSpec};

    #[test]
    fn growth_fails_only_near_the_limit() {
        let grow = |limit: f64| {
            let devices = Devices { memory_limit: Some(limit), ..Devices::default() };
            let table =
                Table::new(&TableSpec::new(TableDesc::new("ids", 1024), 0.0), 0, &devices, None)?;
            table.write_rows(&(0..8000).collect::<Vec<_>>(), &[])
        };
        assert!(grow(1e15).is_ok());
        assert!(grow(1e4).unwrap_err().to_string().contains("table `ids`; bound it"));
    }
}
