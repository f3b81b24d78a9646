//! Comparing two dumps, whatever their line order and file count, in bounded memory.

mod compare;
mod external_sort;
mod pairing;
mod parallel;
mod regression;
mod sorted;

use std::fmt;
use std::path::Path;

use oxteam_base::{Error, Pool, Result};

use self::compare::is_same;
use self::pairing::{Unmatched, pair_up};
use self::parallel::map_in_blocks;
pub use self::regression::{assert_dump_matches, check_dump_matches};
use self::sorted::{Record, SortedLines, parse};
use crate::read::{DumpLine, DumpReader, Place, locate};

/// The bytes of memory for sorting one dump, and also for pairing up the lines of one key.
const MEMORY: usize = 64 << 20;

/// The first way in which two dumps differ, by ins_id and then by field. It displays as a
/// sentence with both values and both places.
#[derive(Clone, Debug)]
pub struct DumpDifference {
    ins_id: String,
    field: Option<String>,
    description: String,
}

impl DumpDifference {
    /// The row's instance id; empty if it has none, and for a parameter.
    pub fn ins_id(&self) -> &str {
        &self.ins_id
    }

    /// The field or parameter, unless a whole row is missing or its content differs.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }
}

impl fmt::Display for DumpDifference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// Compares two dumps, each a folder or a file, and returns `None` if they hold the same lines.
/// Values may differ by `tolerance`, and NaN equals NaN. Large dumps whose lines come in different
/// orders are sorted in temporary files.
///
/// A dump whose run has not finished, or that lacks a rank, is an error.
pub fn diff_dumps(
    a: impl AsRef<Path>,
    b: impl AsRef<Path>,
    tolerance: f64,
) -> Result<Option<DumpDifference>> {
    if !(0.0..f64::INFINITY).contains(&tolerance) {
        return Err(Error::config(format!(
            "the tolerance must be a finite number, 0 or more, not {tolerance}"
        )));
    }
    let comparison = Comparison { paths: [a.as_ref(), b.as_ref()], tolerance, memory: MEMORY };
    Pool::default().install(|| comparison.run())
}

/// The next line of each dump, if it has one.
type Pair = [Option<(Place, Vec<u8>)>; 2];

struct Comparison<'a> {
    paths: [&'a Path; 2],
    tolerance: f64,
    memory: usize,
}

impl Comparison<'_> {
    /// This must run inside `Pool::install`.
    fn run(&self) -> Result<Option<DumpDifference>> {
        let open = |side: usize| DumpReader::open_finished(self.paths[side]);
        let mut dumps = [open(0)?, open(1)?];
        // A pipe cannot be read a second time.
        let are_files = dumps.iter().flat_map(|it| &it.files).all(|file| file.is_file());
        if !(are_files && self.match_in_order(&mut dumps)?) {
            dumps = [open(0)?, open(1)?];
            if let Some(difference) = self.compare_sorted(&mut dumps)? {
                return Ok(Some(difference));
            }
        }
        dumps.iter().try_for_each(DumpReader::check_lines).map(|()| None)
    }

    /// Whether the dumps match line by line, which needs no sorting.
    fn match_in_order(&self, [a, b]: &mut [DumpReader; 2]) -> Result<bool> {
        let files = [a.files.clone(), b.files.clone()];
        let next_pair = || match [a.next_text()?, b.next_text()?] {
            [None, None] => Ok(None),
            pair => Ok(Some(pair)),
        };
        let size = |pair: &Pair| pair.iter().flatten().map(|(_, text)| text.len()).sum();
        let matches = |pair: &Pair| {
            let [Some(left), Some(right)] = pair else { return Ok(false) };
            let line = parse(&files[0], left)?;
            if left.1 == right.1 {
                return Ok(true);
            }
            let other = parse(&files[1], right)?;
            let same_key = (line.ins_id(), line.batch()) == (other.ins_id(), other.batch());
            Ok(same_key && is_same(&line, &other, self.tolerance))
        };
        let mut outcomes = map_in_blocks(next_pair, size, matches);
        outcomes.find(|outcome| !matches!(outcome, Ok(true))).unwrap_or(Ok(true))
    }

    fn compare_sorted(&self, dumps: &mut [DumpReader; 2]) -> Result<Option<DumpDifference>> {
        let mut sort = |side: usize| SortedLines::new(&mut dumps[side], self.memory);
        let mut sides = [sort(0)?, sort(1)?];
        while let Some(key) = sides.iter().filter_map(SortedLines::next_key).min() {
            let key = key.to_vec();
            if let Some(difference) = self.compare_key(&key, &mut sides, dumps)? {
                return Ok(Some(difference));
            }
        }
        Ok(None)
    }

    /// Compares all lines of a key. If they do not fit in memory, it pairs up the lower half of
    /// those that do, whose partners are likely to have been read, and then reads on.
    fn compare_key(
        &self,
        key: &[u8],
        sides: &mut [SortedLines; 2],
        dumps: &[DumpReader; 2],
    ) -> Result<Option<DumpDifference>> {
        // About the bytes that a line takes once it is parsed.
        let weight = |record: &Record| 400 + 8 * record.text().len();
        let (mut held, mut counts, mut bytes) = ([Vec::new(), Vec::new()], [0_u64; 2], 0);
        let (mut unmatched, mut in_pieces, mut sample) = (None, false, Vec::new());
        let mut first_places = [(0, 0); 2];
        while sides.iter().any(|side| side.next_key() == Some(key)) {
            for (side, lines) in sides.iter_mut().enumerate() {
                let Some(record) = lines.next_of(key)? else { continue };
                if counts[side] == 0 {
                    (first_places[side], sample) = (record.place(), record.text().to_vec());
                }
                counts[side] += 1;
                bytes += weight(&record);
                held[side].push(record);
            }
            // Once a difference is certain, only the counts matter.
            if counts[0] != counts[1] || unmatched.is_some() {
                held.iter_mut().for_each(Vec::clear);
            } else if bytes > self.memory && sides[0].next_key() == Some(key) {
                let half = held[0].len() / 2;
                (unmatched, in_pieces) = (pair_up(&mut held, half, self.tolerance)?, true);
                bytes = held.iter().flatten().map(weight).sum();
            }
        }
        let at = |side: usize, place| locate(&dumps[side].files, place);
        if counts[0] != counts[1] {
            let [a, b] = [0, 1].map(|side| match counts[side] {
                0 => format!("no line in {}", self.paths[side].display()),
                1 => format!("a line in {}", at(side, first_places[side])),
                lines => format!("{lines} lines in {}", self.paths[side].display()),
            });
            return describe(&sample, None, &format!(": {a}, but {b}")).map(Some);
        }
        if unmatched.is_none() {
            let all = held[0].len();
            unmatched = pair_up(&mut held, all, self.tolerance)?;
        }
        let Some(Unmatched { places, mismatch }) = unmatched else { return Ok(None) };
        let [a, b] = [0, 1].map(|it| format!("{} in {}", mismatch.shown[it], at(it, places[it])));
        let caveat = if in_pieces && self.tolerance > 0.0 {
            " (of so many lines, only those that sort near each other are paired; a dump with an ins_id has no such limit)"
        } else {
            ""
        };
        describe(&sample, mismatch.field, &format!("{}: {a}, but {b}{caveat}", mismatch.what))
            .map(Some)
    }
}

/// Describes a difference among the lines that have the same key as the line `text`.
fn describe(text: &[u8], field: Option<String>, what: &str) -> Result<DumpDifference> {
    let line = DumpLine::parse_unambiguously(text)?;
    let (key, field) = match (line.batch(), line.fields(), line.ins_id()) {
        (Some(batch), [parameter], _) => {
            let name = parameter.name();
            (format!("parameter `{name}` after batch {batch}"), Some(name.to_owned()))
        }
        (.., "") => ("without an ins_id".to_owned(), field),
        (.., ins_id) => (format!("ins_id {ins_id:?}"), field),
    };
    let ins_id = DumpLine::parse(text)?.ins_id().to_owned();
    Ok(DumpDifference { ins_id, field, description: format!("{key}{what}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn little_memory_finds_what_plenty_does() {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
        let rows: Vec<[f64; 2]> = (0..4000).map(|_| [rng.f64(), rng.f64()]).collect();
        for has_ids in [true, false] {
            let mut write = |name: &str, rows: &[[f64; 2]]| {
                let line = |(number, [x, y]): (usize, &[f64; 2])| {
                    let ins_id = if has_ids { format!("r{number}\t") } else { String::new() };
                    format!("{ins_id}\tv:2:{},{y}\n", x + rng.f64() / 1e3)
                };
                let mut lines: Vec<String> = rows.iter().enumerate().map(line).collect();
                rng.shuffle(&mut lines);
                let path = folder.path().join(name);
                std::fs::write(&path, lines.concat()).map(|()| path).unwrap()
            };
            let (baseline, mut changed) = (write("baseline", &rows), rows.clone());
            changed[1234][1] = 7.0;
            for (other, field) in [
                (write("same", &rows), None),
                (write("changed", &changed), Some(Some("v"))),
                (write("short", &rows[..3999]), Some(None)),
            ] {
                for memory in [200_000, MEMORY] {
                    let paths = [baseline.as_path(), &other];
                    let comparison = Comparison { paths, tolerance: 1e-3, memory };
                    let found = Pool::default().install(|| comparison.run()).unwrap();
                    assert_eq!(found.as_ref().map(DumpDifference::field), field, "{found:?}");
                }
            }
        }
    }
}
