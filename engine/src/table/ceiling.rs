//! Failing with a message before the system kills a process whose tables keep growing.

use oxteam_base::{Error, ErrorKind, Result};

/// A stripe looks at the process after so many more floats.
const FLOATS_PER_LOOK: usize = 1 << 17;

/// The bytes that the process may use, if they are known.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ceiling(pub Option<f64>);

impl Ceiling {
    /// For a stripe whose rows have grown from so many floats to so many.
    pub fn check(self, table: &str, before: usize, after: usize) -> Result<()> {
        let Some(limit) = self.0.filter(|_| after / FLOATS_PER_LOOK > before / FLOATS_PER_LOOK)
        else {
            return Ok(());
        };
        match resident_bytes().filter(|bytes| *bytes > 0.9 * limit) {
            Some(bytes) => Err(out_of_memory(table).context(format!(
                "the process has {:.2} of the {:.2} GB that it may use",
                bytes / 1e9,
                limit / 1e9
            ))),
            None => Ok(()),
        }
    }
}

pub(super) fn out_of_memory(table: &str) -> Error {
    let advice = "bound it with `memory_gb`, raise its `min_count`, or use more ranks";
    Error::new(ErrorKind::Io, format!("out of memory while growing table `{table}`; {advice}"))
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: f64 = status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(1024.0 * kib)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn growth_fails_only_near_the_limit() {
        let check =
            |limit: f64| Ceiling(Some(limit)).check("ids", FLOATS_PER_LOOK - 1, FLOATS_PER_LOOK);
        assert!(check(1e15).is_ok());
        assert!(check(1e4).unwrap_err().to_string().contains("table `ids`; bound it"));
    }
}
