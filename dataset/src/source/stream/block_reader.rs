//! Reading one file, from its stored bytes to blocks of rows.

use std::sync::Arc;

use oxteam_base::stream::{Input, StorageDesc, scheme_of};
use oxteam_base::{Cancel, Error, ErrorKind, Result};

use super::cache;
use super::parallel::{helper_threads, split_in_parallel, split_threads};
use super::splitter::Splitter;
use super::text::TextReader;
use crate::files::DataFile;
use crate::order::{HeldOutLines, Part};
use crate::parse::arrow::ArrowFile;
use crate::parse::block::{Block, BufferPool};
use crate::parse::parquet::ParquetFile;
use crate::parse::partitions::Partitions;
use crate::schema::{Format, Schema};
use crate::warning::Warning;

/// The files of a pass, and all that the read-ahead threads need to read them.
#[derive(Clone)]
pub(crate) struct BlockReader {
    pub schema: Arc<Schema>,
    pub files: Arc<[DataFile]>,
    pub storage: StorageDesc,
    pub part: Part,
    pub held_out: Option<Arc<HeldOutLines>>,
    /// The files will be read again, so a pipe has to be copied.
    pub rereads: bool,
    /// Makes sure that only one warning mentions title lines.
    pub titles_warned: Warning,
    pub buffers: BufferPool,
}

impl BlockReader {
    /// A reader of all rows, for files that are read only once.
    pub fn new(schema: Arc<Schema>, files: Arc<[DataFile]>, storage: &StorageDesc) -> Self {
        let (storage, titles_warned) = (storage.clone(), Warning::default());
        let buffers = BufferPool::default();
        Self {
            schema,
            files,
            storage,
            part: Part::All,
            held_out: None,
            rereads: false,
            titles_warned,
            buffers,
        }
    }

    pub fn open(&self, index: usize, cancel: &Cancel) -> Result<Input> {
        let desc = &self.schema.desc;
        let threads = helper_threads(desc, self.schema.readers());
        self.files[index].open(desc, &self.storage, (self.rereads, threads), cancel)
    }

    /// Sends each block of a file with its stored size, less the rows outside the dataset's part.
    pub(super) fn read_part(
        &self,
        index: usize,
        stop: &Cancel,
        mut send: impl FnMut(Block, u64) -> Result<bool>,
    ) -> Result<()> {
        let (mut numbers, mut position) = (0.., 0);
        let take = |mut block: Block| {
            if self.part != Part::All {
                let in_part =
                    |row, line| self.part.has(index as u32, (row, line), self.held_out.as_deref());
                block
                    .buffers
                    .rows
                    .retain(|span| numbers.next().is_some_and(|row| in_part(row, span.line)));
            }
            let bytes = block.position - std::mem::replace(&mut position, block.position);
            send(block, bytes)
        };
        match &self.schema.desc.cache {
            Some(folder) => cache::read_file(self, folder, index, stop, take),
            None => self.read_stored(index, stop, take),
        }
    }

    /// Opens file number `index`, and reads it as [`read_file`](Self::read_file) does.
    pub(super) fn read_stored(
        &self,
        index: usize,
        stop: &Cancel,
        take: impl FnMut(Block) -> Result<bool>,
    ) -> Result<()> {
        let file = &self.files[index];
        let input =
            self.open(index, stop).and_then(|input| match (file.size, scheme_of(&file.path)) {
                (Some(listed), None) if file.frame.is_none() => {
                    input.check_length(listed).map(|()| input)
                }
                _ => Ok(input),
            });
        let input = input.map_err(|error| file.cannot_read(error))?;
        let input = input.interactive(self.schema.is_scored && !self.schema.desc.in_memory);
        self.read_file(index, input, take)
    }

    /// Hands each block of file number `index` to `take`, until that returns false.
    pub fn read_file(
        &self,
        index: usize,
        mut input: Input,
        mut take: impl FnMut(Block) -> Result<bool>,
    ) -> Result<()> {
        let (schema, file, pool) = (&*self.schema, &self.files[index], &self.buffers);
        let cannot_read = |error: Error| file.cannot_read(error);
        let partitions = &Partitions::of(&file.path);
        if schema.desc.format.is_columnar() || file.frame.is_some() {
            // Hive and Spark leave empty files for tasks that had no rows.
            if file.frame.is_none() && input.peek(1).map_err(cannot_read)?.is_empty() {
                return Ok(());
            }
            let is_arrow = schema.desc.format == Format::Arrow || file.frame.is_some();
            let mut next_block: Box<dyn FnMut() -> _> = if is_arrow {
                let source = file
                    .frame
                    .as_ref()
                    .map_or_else(|| ArrowFile::new(input), |it| Ok(ArrowFile::of_frame(it)));
                let mut source =
                    source.and_then(|it| it.select(schema, partitions)).map_err(cannot_read)?;
                Box::new(move || source.next_block(index as u32, pool))
            } else {
                let mut source =
                    ParquetFile::open(schema, input, partitions).map_err(cannot_read)?;
                Box::new(move || source.next_block(index as u32, pool))
            };
            while let Some(block) = next_block().map_err(cannot_read)?
                && take(block)?
            {}
            return Ok(());
        }
        let at_line = |error: Error, line: u64| match error.kind() {
            ErrorKind::Data => error.context(format!("{file}:{line}")),
            _ => cannot_read(error),
        };
        let text = TextReader::new(input).map_err(cannot_read)?;
        let mut splitter = Splitter::new(schema, text, index as u32, pool.clone());
        let titles = splitter
            .skip_head(partitions)
            .map_err(|error| at_line(error, splitter.builder.line))?;
        if titles > 0 {
            self.titles_warned.give(|| {
                format!("{file} has {titles} line(s) above its header, which are left out")
            });
        }
        let mut threads = split_threads(&schema.desc, schema.readers());
        while let Some(block) =
            splitter.next_block().map_err(|error| at_line(error, splitter.builder.line))?
        {
            // The parallel split is tried once, after the first block.
            let threads = std::mem::take(&mut threads);
            if !take(block)?
                || (threads > 1 && !split_in_parallel(&mut splitter, threads, &mut take)?)
            {
                break;
            }
        }
        Ok(())
    }
}
