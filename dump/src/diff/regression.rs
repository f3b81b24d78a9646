//! The assertion of a dump-file regression test.

use std::fs;
use std::path::Path;

use oxteam_base::{Error, IoContext, Result};

use super::diff_dumps;
use crate::marker::{APPENDING, INCOMPLETE, SUCCESS};
use crate::read::{DumpReader, starting_with};

const BLESS: &str = "OXTEAM_BLESS";

/// Panics unless the dump holds the lines of `baseline`, in any order, with values that differ by
/// `tolerance` at most. The message names the first ins_id, field and value that differ. It also
/// panics on a dump whose run has not finished, or that lacks a rank.
///
/// With `OXTEAM_BLESS=1` in the environment, the dump's part files replace those in the folder
/// `baseline` instead.
#[track_caller]
pub fn assert_dump_matches(dump: impl AsRef<Path>, baseline: impl AsRef<Path>, tolerance: f64) {
    if let Err(problem) = check_dump_matches(dump.as_ref(), baseline.as_ref(), tolerance) {
        panic!("{problem}");
    }
}

/// As [`assert_dump_matches`], but returns the message instead of panicking.
#[doc(hidden)]
pub fn check_dump_matches(dump: &Path, baseline: &Path, tolerance: f64) -> Result<(), String> {
    let blessing = std::env::var_os(BLESS).is_some_and(|value| value == "1");
    let compare = || {
        if blessing {
            bless(dump, baseline)?;
        }
        diff_dumps(dump, baseline, tolerance)
    };
    let advice = format!("If the dump is right, make it the baseline: run the test with {BLESS}=1");
    match compare() {
        Ok(None) => Ok(()),
        Ok(Some(difference)) => {
            Err(format!("the dump differs from its baseline: {difference}\n{advice}"))
        }
        Err(error) if !blessing && !baseline.exists() => Err(format!("{error}\n{advice}")),
        Err(error) => Err(error.to_string()),
    }
}

fn bless(dump: &Path, baseline: &Path) -> Result<()> {
    let mut finished = DumpReader::open_finished(dump)?;
    finished.try_for_each(|line| line.map(drop))?;
    finished.check_lines()?;
    let files = finished.files;
    fs::create_dir_all(baseline).cannot("create the baseline folder", baseline)?;
    let folder = baseline.canonicalize().cannot("read", baseline)?;
    if files.iter().any(|file| file.canonicalize().is_ok_and(|file| file.starts_with(&folder))) {
        return Err(Error::config(format!(
            "the dump is inside its baseline {}",
            baseline.display()
        )));
    }
    // A baseline that was copied with its markers must lose them, as they describe the old files.
    for start in [SUCCESS, APPENDING, INCOMPLETE, "part-"] {
        let old = starting_with(baseline, start)?;
        old.iter().try_for_each(|old| fs::remove_file(old).cannot("remove", old))?;
    }
    for file in files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let copy = baseline.join(format!("part-{}", name.trim_start_matches("part-")));
        fs::copy(&file, &copy).cannot("write", &copy)?;
    }
    Ok(())
}
