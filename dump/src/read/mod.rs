//! Reading dumps back: ours in every format, and PaddlePaddle's.

mod arrow;
mod finished;
mod line;

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use oxteam_base::stream::{Input, StorageDesc, scheme_of};
use oxteam_base::{Cancel, Error, IoContext, Result};

pub use self::arrow::{read_dump, read_dump_params, read_dump_until};
pub(crate) use self::line::Number;
pub use self::line::{DumpField, DumpLine};
use crate::marker::{Marker, SUCCESS};

/// The longest line, in bytes. It is enough for a parameter of a hundred million values.
const MAX_LINE: u64 = 1 << 30;

/// A file's index in [`DumpReader::files`], and a line's number in that file.
pub(crate) type Place = (usize, u64);

/// The lines of a dump, file by file. It takes every `dump.format` and PaddlePaddle's own files,
/// plain or compressed with gzip or zstd.
///
/// ```no_run
/// # use oxteam_dump::DumpReader;
/// for line in DumpReader::open("out/dump")? {
///     let line = line?;
///     let pred: Vec<f32> = line.field("pred").unwrap().floats();
///     assert!(pred[0] > 0.0, "{}", line.ins_id());
/// }
/// # Ok::<(), oxteam_base::Error>(())
/// ```
pub struct DumpReader {
    pub(crate) files: Vec<PathBuf>,
    /// The folder's `_SUCCESS` markers. A damaged one is an error only for a comparison.
    markers: Vec<Result<Marker>>,
    /// Where the last line came from.
    place: Place,
    /// The number of lines in each file that has been read to its end.
    line_counts: Vec<u64>,
    input: Option<BufReader<Input>>,
}

oxteam_base::opaque_debug!(DumpReader);

impl DumpReader {
    /// Opens one file, or all the `part-*` files of a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if scheme_of(path).is_some() {
            let path = path.display();
            return Err(Error::config(format!(
                "{path} is on another system; copy it to this machine first"
            )));
        }
        let metadata = path.metadata().map_err(|error| Error::config(error.to_string()));
        let is_dir = metadata.cannot("read", path)?.is_dir();
        let files = if is_dir { starting_with(path, "part-")? } else { vec![path.to_owned()] };
        if files.is_empty() {
            return Err(Error::config(format!(
                "{} is no dump, as it has no part-* file",
                path.display()
            )));
        }
        let markers = if is_dir { read_markers(path, &files)? } else { Vec::new() };
        Ok(Self { files, markers, place: (0, 0), line_counts: Vec::new(), input: None })
    }

    /// The next line that is not empty, without its line ending.
    pub(crate) fn next_text(&mut self) -> Result<Option<(Place, Vec<u8>)>> {
        while let Some(path) = self.files.get(self.place.0) {
            let mut line = Vec::new();
            let mut read = || -> Result<usize> {
                let input = match &mut self.input {
                    Some(input) => input,
                    none => none.insert(BufReader::new(
                        Input::open(path, &StorageDesc::default(), &Cancel::default())?
                            .decompressed()?,
                    )),
                };
                match input.take(MAX_LINE).read_until(b'\n', &mut line)? {
                    length if length as u64 == MAX_LINE => {
                        Err(Error::data("a line is longer than 1 GiB"))
                    }
                    length => Ok(length),
                }
            };
            if read().cannot("read", path)? == 0 {
                self.line_counts.push(self.place.1);
                (self.place, self.input) = ((self.place.0 + 1, 0), None);
                continue;
            }
            self.place.1 += 1;
            for ending in [b'\n', b'\r'] {
                line.pop_if(|last| *last == ending);
            }
            if !line.is_empty() {
                return Ok(Some((self.place, line)));
            }
        }
        Ok(None)
    }
}

/// The iterator ends after its first error.
impl Iterator for DumpReader {
    type Item = Result<DumpLine>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = self.next_text().transpose()?.and_then(|(place, text)| {
            DumpLine::parse(&text).map_err(|error| error.context(locate(&self.files, place)))
        });
        Some(line.inspect_err(|_| self.files.clear()))
    }
}

/// A place as `path:line`.
pub(crate) fn locate(files: &[PathBuf], (file, line): Place) -> String {
    format!("{}:{line}", files[file].display())
}

/// Reads the `_SUCCESS` markers, and fails if a file that one of them lists is gone.
fn read_markers(folder: &Path, files: &[PathBuf]) -> Result<Vec<Result<Marker>>> {
    let read = |path: &PathBuf| {
        let marker = Marker::parse(&std::fs::read(path).cannot("read", path)?).cannot("read", path);
        // A file that was compressed later has a suffix.
        let is_there = |name: &str| files.iter().any(|file| name_starts_with(file, name));
        if let Some(lost) = marker.iter().flat_map(|it| &it.files).find(|it| !is_there(&it.name)) {
            let problem = format!("{} lists {}, which is missing", path.display(), lost.name);
            return Err(Error::data(problem));
        }
        Ok(marker)
    };
    starting_with(folder, SUCCESS)?.iter().map(read).collect()
}

/// The files in `folder` whose names begin with `start`, sorted by name.
pub(crate) fn starting_with(folder: &Path, start: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir().cannot("list", folder)? {
        files.push(entry.cannot("list", folder)?.path());
    }
    files.retain(|file| name_starts_with(file, start));
    files.sort();
    Ok(files)
}

fn name_starts_with(file: &Path, start: &str) -> bool {
    file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}
