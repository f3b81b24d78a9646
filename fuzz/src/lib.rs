//! Inputs for formats in which random bytes never get past the first check.

mod stored;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use oxteam_dataset::{DatasetDesc, SlotDesc};

pub use self::stored::change;

/// An id slot and a float slot, and `bytes` as the characters of numbers, so that nearly every
/// input reaches their readers.
pub fn numbers(bytes: &[u8], separator: u8, wide: bool, id_last: bool) -> (DatasetDesc, Vec<u8>) {
    let characters = b"01234567891 1 .-\n".map(|it| if it == b' ' { separator } else { it });
    let text = bytes.iter().map(|byte| characters[usize::from(*byte) % characters.len()]);
    let mut slots = [SlotDesc::id("id"), SlotDesc::float("x").width(1 + usize::from(wide))];
    slots.rotate_left(id_last.into());
    (DatasetDesc::new(slots), text.collect())
}

/// One change. Places wrap around the file's length.
#[derive(Arbitrary, Debug)]
pub enum Edit {
    Byte {
        at: u16,
        byte: u8,
    },
    Cut {
        at: u16,
        length: u8,
    },
    Truncate {
        at: u16,
    },
    Copy {
        from: u16,
        length: u8,
        to: u16,
    },
    /// Replaces a run of digits.
    Number {
        nth: u8,
        value: u64,
        shift: u8,
    },
}

impl Edit {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let all = bytes.len();
        if all == 0 {
            return;
        }
        let range = |at: u16, length: u8| {
            let start = usize::from(at) % all;
            start..all.min(start + usize::from(length))
        };
        match *self {
            Self::Byte { at, byte } => bytes[range(at, 1)].fill(byte),
            Self::Cut { at, length } => drop(bytes.drain(range(at, length))),
            Self::Truncate { at } => bytes.truncate(range(at, 0).start),
            Self::Copy { from, length, to } => {
                let copied = bytes[range(from, length)].to_vec();
                bytes.splice(range(to, 0), copied);
            }
            Self::Number { nth, value, shift } => {
                let runs = digit_runs(bytes);
                if let Some(run) = runs.iter().cycle().nth(nth.into()) {
                    bytes.splice(run.clone(), (value >> (shift % 64)).to_string().into_bytes());
                }
            }
        }
    }
}

fn digit_runs(bytes: &[u8]) -> Vec<Range<usize>> {
    let (mut runs, mut start) = (Vec::new(), 0);
    for run in bytes.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        runs.extend(run[0].is_ascii_digit().then_some(start..start + run.len()));
        start += run.len();
    }
    runs
}

/// The files under a folder, by their paths in it.
pub type Files = BTreeMap<PathBuf, Vec<u8>>;

pub fn read_files(folder: &Path) -> Files {
    let (mut files, mut folders) = (Files::new(), vec![folder.to_owned()]);
    while let Some(inner) = folders.pop() {
        for path in inner.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else {
                let bytes = std::fs::read(&path).unwrap();
                files.insert(path.strip_prefix(folder).unwrap().to_owned(), bytes);
            }
        }
    }
    files
}

/// Replaces whatever the folder holds.
pub fn write_files(folder: &Path, files: &Files) {
    let _ = std::fs::remove_dir_all(folder);
    for (path, bytes) in files.iter().map(|(path, bytes)| (folder.join(path), bytes)) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
}

/// The file that a fuzzer's number stands for.
pub fn pick(files: &mut Files, number: u8) -> (&PathBuf, &mut Vec<u8>) {
    let count = files.len();
    files.iter_mut().nth(usize::from(number) % count).unwrap()
}
