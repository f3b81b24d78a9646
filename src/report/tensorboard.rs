//! TensorBoard's event files: TFRecords of TensorFlow's `Event` message.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use oxteam_base::{IoContext, Result};
use oxteam_engine::TableSize;
use prost::Message;

use super::history::{replace_file, unix_time};
use super::{Record, RecordKind};

/// TensorBoard reads the files that have `tfevents` in their names.
const NAME: &str = "events.out.tfevents.oxteam";
/// `SessionLog.START`.
const START: i32 = 1;

static CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// One case of a `oneof`, so a zero must be written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// An open TensorBoard reads on from where it was in the file, so a resumed run only adds to it.
pub(super) struct EventFile {
    path: PathBuf,
    file: File,
}

impl EventFile {
    /// A resumed run appends to the file, and has TensorBoard drop the points from the batch
    /// `resumed_at` on. Otherwise the file is written anew, from the `earlier` records.
    pub fn open(
        folder: &Path,
        earlier: impl Iterator<Item = Record>,
        resumed_at: Option<u64>,
    ) -> Result<Self> {
        let path = folder.join(NAME);
        if let Some(last) = resumed_at
            && let Ok(file) = File::options().read(true).append(true).open(&path)
            && let whole @ 1.. = length_of_whole_frames(&file).cannot("read", &path)?
        {
            file.set_len(whole).cannot("write", &path)?;
            let mut this = Self { path, file };
            this.write(&restart(last))?;
            earlier.filter(|it| it.batches >= last).try_for_each(|record| this.push(&record))?;
            return Ok(this);
        }
        let version = Some("brain.Event:2".to_owned());
        let head = frame(&Event { file_version: version, ..Event::default() });
        let frames = [head].into_iter().chain(earlier.map(|record| record_frame(&record)));
        Ok(Self { file: replace_file(&path, frames.map(Ok))?, path })
    }

    pub fn push(&mut self, record: &Record) -> Result<()> {
        self.write(&record_frame(record))
    }

    fn write(&mut self, frames: &[u8]) -> Result<()> {
        self.file.write_all(frames).cannot("write", &self.path)
    }
}

/// A crash or a full disk may have left half a frame, which would hide all that follow.
fn length_of_whole_frames(file: &File) -> io::Result<u64> {
    let (total, mut file) = (file.metadata()?.len(), BufReader::new(file));
    let (mut whole, mut length, mut sum) = (0, [0; 8], [0; 4]);
    while let Some(room) = total.checked_sub(whole + 16) {
        file.read_exact(&mut length).and_then(|()| file.read_exact(&mut sum))?;
        let size = u64::from_le_bytes(length);
        if checksum(&length) != sum || size > room {
            break;
        }
        file.seek_relative(size as i64 + 4)?;
        whole += 16 + size;
    }
    Ok(whole)
}

/// Makes TensorBoard drop the points from this step on. The event is written twice, because
/// TensorBoard ignores the first such event of a file.
fn restart(step: u64) -> Vec<u8> {
    let (wall_time, session_log) = (unix_time(), Some(SessionLog { status: START }));
    frame(&Event { wall_time, step: step as i64, session_log, ..Event::default() }).repeat(2)
}

fn record_frame(record: &Record) -> Vec<u8> {
    let over = record.over.name();
    let defined = record.metrics.iter().filter_map(|(name, value)| Some((name, (*value)?)));
    let mut scalars: Vec<_> =
        defined.map(|(name, value)| (format!("{over}/{name}"), value)).collect();
    scalars.extend(record.rows_per_s.map(|rate| (format!("rows_per_s/{over}"), rate)));
    let pace = [("staleness", record.staleness), ("group_size", record.group_size)];
    scalars.extend(pace.iter().filter_map(|(name, it)| Some((format!("updates/{name}"), (*it)?))));
    if record.over == RecordKind::Window {
        for (name, TableSize { ids, waiting, evicted, bytes }) in &record.tables {
            let sizes =
                [("ids", ids), ("waiting", waiting), ("evicted", evicted), ("bytes", bytes)];
            scalars
                .extend(sizes.map(|(what, count)| (format!("table_{name}/{what}"), *count as f64)));
        }
    }
    let value =
        scalars.into_iter().map(|(tag, value)| Scalar { tag, simple_value: Some(value as f32) });
    let summary = Some(Summary { value: value.collect() });
    let (wall_time, step) = (record.time, record.batches as i64);
    frame(&Event { wall_time, step, summary, ..Event::default() })
}

/// The length and the message, each followed by its masked checksum.
fn frame(event: &Event) -> Vec<u8> {
    let message = event.encode_to_vec();
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &message, &checksum(&message)].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}
