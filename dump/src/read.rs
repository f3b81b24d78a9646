//! Reading dumps back: ours in every format, and PaddlePaddle's.

use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use oxteam_base::stream::{Input, StorageDesc};
use oxteam_base::{Cancel, Error, IoContext, Result};

use crate::marker;

/// Far above a row's line, and enough for a parameter of a hundred million values.
const MAX_LINE: u64 = 1 << 30;

/// The lines of a dump, file by file. It takes every `dump.format` and PaddlePaddle's own files,
/// plain or packed with gzip or zstd.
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
    /// The open file's number and the lines that it has given.
    pub(crate) place: (usize, u64),
    input: Option<BufReader<Input>>,
}

oxteam_base::opaque_debug!(DumpReader);

impl DumpReader {
    /// Opens one file, or all the `part-*` files of a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_dir = path
            .metadata()
            .map_err(|error| Error::config(error.to_string()))
            .cannot("read", path)?
            .is_dir();
        let files = if is_dir { part_files(path)? } else { vec![path.to_owned()] };
        if files.is_empty() {
            return Err(Error::config(format!(
                "{} is no dump, as it has no part-* file",
                path.display()
            )));
        }
        if is_dir {
            check_markers(path, &files)?;
        }
        Ok(Self { files, place: (0, 0), input: None })
    }

    /// The next line that is not empty, without its line ending.
    pub(crate) fn next_text(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(path) = self.files.get(self.place.0) {
            let mut line = Vec::new();
            let mut read = || -> Result<usize> {
                let input = match &mut self.input {
                    Some(input) => input,
                    none => none.insert(BufReader::new(
                        Input::open(path, &StorageDesc::default(), &Cancel::default())?
                            .unpacked()?,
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
                (self.place, self.input) = ((self.place.0 + 1, 0), None);
                continue;
            }
            self.place.1 += 1;
            for ending in [b'\n', b'\r'] {
                line.pop_if(|last| *last == ending);
            }
            if !line.is_empty() {
                return Ok(Some(line));
            }
        }
        Ok(None)
    }

    pub(crate) fn locate(&self, (file, line): (usize, u64)) -> String {
        format!("{}:{line}", self.files[file].display())
    }

    /// Parses the line that was just read.
    pub(crate) fn parse(&self, text: &[u8]) -> Result<DumpLine> {
        DumpLine::parse(text).map_err(|error| error.context(self.locate(self.place)))
    }
}

/// It ends after its first error.
impl Iterator for DumpReader {
    type Item = Result<DumpLine>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = self.next_text().transpose()?.and_then(|text| self.parse(&text));
        Some(line.inspect_err(|_| self.files.clear()))
    }
}

/// Fails if a file that a marker lists is gone. One that was packed later has a longer name.
fn check_markers(folder: &Path, files: &[PathBuf]) -> Result<()> {
    for marker in starting_with(folder, "_SUCCESS-")? {
        let listed =
            marker::files_of(&std::fs::read(&marker).cannot("read", &marker)?).unwrap_or_default();
        let is_there = |name: &str| {
            files.iter().any(|file| {
                file.file_name()
                    .is_some_and(|found| found.as_encoded_bytes().starts_with(name.as_bytes()))
            })
        };
        if let Some(lost) = listed.iter().find(|state| !is_there(&state.name)) {
            return Err(Error::data(format!(
                "{} lists {}, which is missing",
                marker.display(),
                lost.name
            )));
        }
    }
    Ok(())
}

/// In the order of their names.
pub(crate) fn part_files(folder: &Path) -> Result<Vec<PathBuf>> {
    starting_with(folder, "part-")
}

fn starting_with(folder: &Path, start: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir().cannot("list", folder)? {
        let entry = entry.cannot("list", folder)?;
        files.extend(
            entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(start.as_bytes())
                .then(|| entry.path()),
        );
    }
    files.sort();
    Ok(files)
}

/// One line of a dump: a row's fields, or one parameter after one batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DumpLine {
    ins_id: String,
    content: String,
    batch: Option<u64>,
    fields: Vec<DumpField>,
}

/// A named list of values. In the `simple` format the names are `1`, `2` and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct DumpField {
    name: String,
    pub(crate) values: Vec<Number>,
}

/// Whole numbers are kept apart, since a float cannot hold every id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Whole(u64),
    Float(f64),
}

impl DumpLine {
    /// The row's instance id, as it is written; empty if it has none.
    pub fn ins_id(&self) -> &str {
        &self.ins_id
    }

    /// The row's content, as it is written; empty if it has none.
    pub fn content(&self) -> &str {
        &self.content
    }

    /// For a parameter's line, the batch that it follows. Its one field is the parameter.
    pub fn batch(&self) -> Option<u64> {
        self.batch
    }

    /// All fields, in their order.
    pub fn fields(&self) -> &[DumpField] {
        &self.fields
    }

    /// The field of that name.
    pub fn field(&self, name: &str) -> Option<&DumpField> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// Reads a line without its line ending.
    #[doc(hidden)]
    pub fn parse(text: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(text);
        let cells: Vec<&str> = text.split('\t').collect();
        let line = |prefix: &[&str], fields| Self {
            ins_id: prefix.first().copied().unwrap_or_default().to_owned(),
            // PaddlePaddle does not escape a content's tabs.
            content: prefix.get(1..).unwrap_or_default().join("\t"),
            batch: None,
            fields,
        };
        let first = if cells
            .get(1)
            .is_some_and(|cell| cells[0].is_empty() && DumpField::parse(cell).is_ok())
        {
            1
        } else {
            2
        };
        if let Some(first) = (first..cells.len()).find(|cell| named(cells[*cell]).is_some()) {
            let fields =
                cells[first..].iter().map(|cell| DumpField::parse(cell)).collect::<Result<_>>()?;
            return Ok(line(&cells[..first], fields));
        }
        let bare = |first: usize| {
            let field = |(cell, name): (&&str, usize)| {
                Some(DumpField { name: name.to_string(), values: numbers(cell, &[' ']).ok()? })
            };
            let fields =
                cells.get(first..).filter(|cells| !cells.is_empty())?.iter().zip(1..).map(field);
            Some(line(&cells[..first], fields.collect::<Option<_>>()?))
        };
        let parsed = Self::parameter(&text).or_else(|| bare(0)).or_else(|| bare(2));
        parsed
            .ok_or_else(|| Error::data(format!("expected a dump's line, found {}", shorten(&text))))
    }

    /// `(device,batch,name)v,v`, or `(batch,name):v:v`.
    fn parameter(text: &str) -> Option<Self> {
        let (head, values) = text.strip_prefix('(')?.split_once(')')?;
        let mut head = head.rsplit(',');
        let (name, batch) = (head.next()?.to_owned(), head.next()?.parse().ok()?);
        let values = numbers(values.trim_start_matches(':'), &[',', ':']).ok()?;
        Some(Self {
            batch: Some(batch),
            fields: vec![DumpField { name, values }],
            ..Self::default()
        })
    }
}

/// The name, count and values of `name:count:values`.
fn named(cell: &str) -> Option<(&str, usize, &str)> {
    let mut parts = cell.splitn(3, ':');
    let (name, count) =
        (parts.next().filter(|name| !name.is_empty())?, parts.next()?.parse().ok()?);
    Some((name, count, parts.next().or((count == 0).then_some(""))?))
}

fn numbers<'a>(text: &'a str, separators: &[char]) -> Result<Vec<Number>, &'a str> {
    let number = |text: &'a str| {
        text.parse()
            .map(Number::Whole)
            .or_else(|_| text.parse().map(Number::Float))
            .map_err(|_| text)
    };
    text.split(separators).filter(|_| !text.is_empty()).map(number).collect()
}

fn shorten(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(60)])
}

impl DumpField {
    /// The slot, layer or parameter.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its values as floats.
    pub fn floats(&self) -> Vec<f32> {
        // By way of the text, since rounding to 64 bits and then to 32 can end on another float.
        self.values.iter().map(|value| value.to_string().parse().unwrap_or(f32::NAN)).collect()
    }

    /// Its values as ids, if all are whole numbers from 0 to 2^64 - 1.
    pub fn ids(&self) -> Option<Vec<u64>> {
        self.values
            .iter()
            .map(|value| if let Number::Whole(id) = value { Some(*id) } else { None })
            .collect()
    }

    fn parse(cell: &str) -> Result<Self> {
        let wrong = |expected: &str, found: &str| {
            Error::data(format!("expected {expected}, found {}", shorten(found)))
        };
        let (name, count, text) = named(cell).ok_or_else(|| wrong("`name:count:values`", cell))?;
        // PaddlePaddle writes this for a tensor that it cannot print.
        if text == "unsupported type" {
            return Ok(Self { name: name.to_owned(), values: Vec::new() });
        }
        let values = numbers(text, &[',', ':'])
            .map_err(|found| wrong(&format!("a number in field `{name}`"), found))?;
        // Early PaddlePaddle, which wrote colons, counted one item of a longer run.
        if values.len() != count && !(text.contains(':') && values.len().is_multiple_of(count)) {
            return Err(Error::data(format!(
                "field `{name}` says that it has {count} value(s), and has {}",
                values.len()
            )));
        }
        Ok(Self { name: name.to_owned(), values })
    }
}

impl Number {
    pub fn as_float(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Float(x) => x,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(whole) => whole.fmt(f),
            Self::Float(x) => write!(f, "{x:?}"),
        }
    }
}
