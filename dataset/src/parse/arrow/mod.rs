//! Apache Arrow's record batches, in IPC files and streams or in memory. Their arrays become the
//! columns that Parquet's do.

mod data_frame;
mod dictionaries;
mod items;
mod leaves;
mod strings;

use std::cell::Cell;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::rc::Rc;

use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_schema::ArrowError;
use oxteam_base::stream::Input;
use oxteam_base::{Error, ErrorKind, Result, catch_panic};

pub use self::data_frame::DataFrame;
use self::dictionaries::DictionaryCache;
use self::items::Reading;
use self::leaves::Leaf;
pub(crate) use self::strings::Strings;
use super::block::{Block, BufferPool};
use super::headings::Headings;
use super::parquet::{ColumnBlocks, Columns};
use super::partitions::Partitions;
use crate::schema::{Kind, Schema, Shuffle};

const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
/// Each message of a stream starts so.
const CONTINUATION: &[u8] = &[0xFF; 4];

pub(crate) fn has_magic(start: &[u8]) -> bool {
    start.starts_with(FILE_MAGIC) || start.starts_with(CONTINUATION)
}

pub(crate) struct ArrowFile {
    batches: Box<dyn RecordBatchReader>,
    leaves: Vec<Leaf>,
    /// What messages call it.
    source: &'static str,
    /// For each field, the leaves that it reads.
    projections: Vec<Vec<(Leaf, Reading)>>,
    /// The current batch, and its rows that are left.
    current: Option<(RecordBatch, Range<usize>)>,
    /// Where that batch starts in the stored file, and how far the file has been read.
    batch_start: u64,
    position: Rc<Cell<u64>>,
    blocks: ColumnBlocks,
}

/// Notes how far a file has been read, for the progress of a pass.
struct Tracked<R> {
    inner: R,
    position: Rc<Cell<u64>>,
    position_of: fn(&mut R) -> io::Result<u64>,
}

impl<R: Read> Read for Tracked<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(to)?;
        self.position.set((self.position_of)(&mut self.inner)?);
        Ok(count)
    }
}

impl<R: Seek> Seek for Tracked<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

impl ArrowFile {
    /// Opens the file, with no columns chosen yet.
    pub fn new(mut input: Input) -> Result<Self> {
        let (start, position) = (input.peek(FILE_MAGIC.len())?, Rc::default());
        let batches: Box<dyn RecordBatchReader> = if start == FILE_MAGIC {
            let mut file = input.into_file()?;
            guarded(|| check_footer(&mut file))?;
            let file = Tracked {
                inner: file,
                position: Rc::clone(&position),
                position_of: Seek::stream_position,
            };
            Box::new(guarded(|| FileReader::try_new(file, None))?)
        } else if has_magic(&start) {
            let stream = Tracked {
                inner: input,
                position: Rc::clone(&position),
                position_of: |input| Ok(input.position()),
            };
            Box::new(guarded(|| StreamReader::try_new(BufReader::new(stream), None))?)
        } else {
            return Err(Error::data(
                "this is no Arrow IPC file; check dataset.format and dataset.files",
            ));
        };
        Ok(Self::of_batches(batches, position, "the file"))
    }

    /// Reads a data frame as a file of [`DataFrame::bytes_per_row`], with no columns chosen yet.
    pub fn of_frame(frame: &DataFrame) -> Self {
        let (reader, position) = (frame.reader(), Rc::<Cell<u64>>::default());
        let (schema, end, row) = (reader.schema(), Rc::clone(&position), frame.bytes_per_row());
        let batches = reader.inspect(move |batch| {
            end.set(end.get() + row * batch.as_ref().map_or(0, RecordBatch::num_rows) as u64);
        });
        Self::of_batches(
            Box::new(RecordBatchIterator::new(batches, schema)),
            position,
            "the data frame",
        )
    }

    fn of_batches(
        batches: Box<dyn RecordBatchReader>,
        position: Rc<Cell<u64>>,
        source: &'static str,
    ) -> Self {
        Self {
            leaves: Leaf::all_of(&batches.schema()),
            batches,
            source,
            projections: Vec::new(),
            current: None,
            batch_start: 0,
            position,
            blocks: ColumnBlocks::default(),
        }
    }

    /// Chooses the columns that the slots take.
    pub fn select(self, schema: &Schema, partitions: &Partitions) -> Result<Self> {
        let (names, is_list) = (self.headings(), |leaf: usize| self.leaves[leaf].is_list);
        let headings =
            Headings { source: self.source, ..Headings::of_leaves(&names, &is_list, partitions) };
        let starts = headings.place(schema).map_err(|mismatch| Error::data(mismatch.problem))?;
        // Out of order, a text costs a reader two misses of the cache, and its id only one.
        let is_shuffled = schema.desc.shuffle != Shuffle::None && !schema.desc.in_memory;
        let projections = schema.fields.iter().zip(&starts).map(|(field, start)| {
            let leaves = start
                .filter(|_| field.is_used())
                .map_or(0..0, |start| start..start + headings.width(field, start));
            let reading = |leaf: &Leaf| Reading {
                is_canonical: field.is_canonical,
                is_uuid: leaf.is_uuid,
                dictionaries: DictionaryCache::of(field),
                seed: match field.kind {
                    Kind::Category { seed }
                        if is_shuffled && field.is_plain() && !field.is_canonical =>
                    {
                        Some(seed)
                    }
                    _ => None,
                },
            };
            self.leaves[leaves].iter().map(|leaf| (leaf.clone(), reading(leaf))).collect()
        });
        let (projections, constants) =
            (projections.collect(), partitions.constants(schema, |index| starts[index].is_none()));
        Ok(Self {
            projections,
            blocks: ColumnBlocks { constants, ..ColumnBlocks::default() },
            ..self
        })
    }

    pub fn headings(&self) -> Vec<String> {
        self.leaves.iter().map(|leaf| leaf.name.clone()).collect()
    }

    /// The next rows, or `None` at the end.
    pub fn next_block(&mut self, file: u32, pool: &BufferPool) -> Result<Option<Block>> {
        while self.current.as_ref().is_none_or(|(_, left)| left.is_empty()) {
            self.batch_start =
                if self.current.is_some() { self.batch_start.max(self.position.get()) } else { 0 };
            let Some(batch) = guarded(|| self.batches.next().transpose())? else { return Ok(None) };
            self.current = Some((batch.clone(), 0..batch.num_rows()));
        }
        let Some((batch, left)) = &mut self.current else { return Ok(None) };
        let rows = left.start..left.end.min(left.start + self.blocks.rows);
        left.start = rows.end;
        let convert = |leaves: &mut Vec<(Leaf, Reading)>| {
            leaves
                .iter_mut()
                .map(|(leaf, how)| leaf.read(batch, (rows.start, rows.len()), how))
                .collect()
        };
        let columns = Columns(self.projections.iter_mut().map(convert).collect::<Result<_>>()?);
        let bytes = self.position.get().saturating_sub(self.batch_start) as f64;
        let position =
            self.batch_start + (bytes * (rows.end as f64 / batch.num_rows() as f64)) as u64;
        Ok(Some(self.blocks.next((columns, rows.len()), position, file, pool)))
    }
}

/// Refuses a footer whose blocks are larger than the file. `FileReader` would first fill that much
/// memory with zeros, which can get the process killed. It reports any other damage itself.
fn check_footer(file: &mut (impl Read + Seek)) -> Result<(), ArrowError> {
    let mut tail = [0; 10];
    let end = file.seek(SeekFrom::End(-10))?;
    file.read_exact(&mut tail)?;
    let (length, mut bytes) = (read_footer_length(tail)? as u64, Vec::new());
    file.seek(SeekFrom::Start(end.saturating_sub(length)))?;
    file.take(length).read_to_end(&mut bytes)?;
    let Ok(footer) = arrow_ipc::root_as_footer(&bytes) else { return Ok(()) };
    let mut blocks = footer.recordBatches().into_iter().chain(footer.dictionaries()).flatten();
    let fits = |length: i64| u64::try_from(length).is_ok_and(|length| length <= end);
    if blocks.all(|block| fits(block.bodyLength()) && fits(block.metaDataLength().into())) {
        return Ok(());
    }
    Err(ArrowError::IpcError("its footer lists a block that is larger than the file".to_owned()))
}

/// Turns the decoder's errors into ours, and its panics too, which some damaged files cause.
fn guarded<T>(decode: impl FnOnce() -> Result<T, ArrowError>) -> Result<T> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::data(format!(
            "the Arrow file is truncated, damaged or of a kind that is not supported ({cause}); copy or export it again"
        ))
    };
    catch_panic(|| decode().map_err(|error| damaged(&error))).map_err(|error| match error.kind() {
        ErrorKind::Panic => damaged(&"its buffers cannot be decoded"),
        _ => error,
    })
}
