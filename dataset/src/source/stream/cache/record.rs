//! A record of the cache: one block of parsed rows, as 64-bit words.
//!
//! It has the block's position and size in the file, and the length of its JSON. Then come the
//! JSON, with the remarks on rows and the file's warnings so far, and the packed rows.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use oxteam_base::{Batch, Error, Result};
use parking_lot::Mutex;

use super::entry::Place;
use crate::parse::block::{Block, BufferPool, Buffers, Content, Span};
use crate::parse::{Parser, Remark};
use crate::source::packed_batch;
use crate::source::stream::BlockReader;
use crate::warning::Warning;

const HEAD: usize = 3;

/// Turns one file's rows into records and back. It keeps memory for the threads that do so.
pub(super) struct Codec {
    /// It reads the file with warnings of its own, which are quiet.
    pub reader: BlockReader,
    /// Each of those, and the run's warning that it stands for.
    warnings: Vec<(Warning, Warning)>,
    file: u32,
    blocks: BufferPool,
    parsers: Mutex<Vec<Parser>>,
    records: Mutex<Vec<Vec<u64>>>,
}

/// The texts of the warnings that have been given, each with its place among all.
type Warnings = Vec<(usize, String)>;

impl Codec {
    pub fn new(reader: &BlockReader, file: u32) -> Self {
        let (mut reader, mut schema) = (reader.clone(), reader.schema.as_parsed());
        let quieten = |warning: &mut Warning| {
            let of_run = std::mem::replace(warning, Warning::quiet());
            (warning.clone(), of_run)
        };
        let warnings = schema.warnings().chain([&mut reader.titles_warned]).map(quieten).collect();
        reader.schema = Arc::new(schema);
        let (blocks, parsers, records) = Default::default();
        Self { reader, warnings, file, blocks, parsers, records }
    }

    /// Parses consecutive blocks into one, and also returns its record.
    pub fn parse(&self, blocks: &[Block]) -> Result<(Block, Vec<u64>)> {
        let (schema, rows) = (&*self.reader.schema, || blocks.iter().flat_map(Block::raw_rows));
        let (mut buffers, mut errors) = (self.buffers(), Vec::new());
        let mut parser = self.parsers.lock().pop().unwrap_or_default();
        parser.parse(schema, rows(), 0, &mut buffers.parsed, &mut errors);
        self.parsers.lock().push(parser);

        let (batch, mut remarks) = (&buffers.parsed, Vec::new());
        let broken = schema.broken_rules(batch);
        for (index, (row, error)) in rows().zip(errors).enumerate() {
            let (is_blank, breaks) =
                (row.is_blank(), schema.describe_violation(&broken, batch, index));
            // A first line may turn out to be a header, and the warning about that quotes it.
            if error.is_some() || is_blank || breaks.is_some() || row.span.line == 1 {
                remarks.push(Remark { row: index as u32, text: row.to_text(), is_blank, error });
            }
        }
        let size: usize = blocks.iter().map(|block| block.size).sum();
        let texts = self.warnings.iter().enumerate();
        let given: Warnings =
            texts.filter_map(|(at, (own, _))| Some((at, own.text()?.into()))).collect();
        let json = serde_json::to_vec(&(&remarks, &given)).map_err(Error::other)?;
        let position = blocks.last().map_or(0, |block| block.position);

        let mut record = self.records.lock().pop().unwrap_or_default();
        let rows_at = HEAD + json.len().div_ceil(8);
        record.clear();
        record.resize(rows_at + packed_batch::most_words(batch), 0);
        record[..HEAD].copy_from_slice(&[position, size as u64, json.len() as u64]);
        cast_slice_mut(&mut record[HEAD..])[..json.len()].copy_from_slice(&json);
        let packed = packed_batch::pack(batch, &mut record[rows_at..]);
        record.truncate(rows_at + packed);
        Ok((self.block(buffers, size, (remarks, given), position), record))
    }

    pub fn recycle(&self, record: Vec<u64>) {
        self.records.lock().push(record);
    }

    /// Reads a record, and fails if it is damaged.
    pub fn load(&self, place: &Place) -> Result<Block> {
        let mut memory = self.records.lock().pop().unwrap_or_default();
        let (record, mut buffers) = (place.read(&mut memory)?, self.buffers());
        let (position, size, json) = (record[0], record[1] as usize, record[2] as usize);
        let notes = serde_json::from_slice(&cast_slice(&record[HEAD..])[..json]);
        packed_batch::unpack(&record[HEAD + json.div_ceil(8)..], &mut buffers.parsed);
        let block = self.block(buffers, size, notes.map_err(Error::other)?, position);
        self.recycle(memory);
        Ok(block)
    }

    fn buffers(&self) -> Buffers {
        let mut buffers = self.blocks.take();
        if buffers.parsed.columns.is_empty() {
            buffers.parsed = Batch::new(self.reader.schema.slots());
        }
        buffers.parsed.reset(0);
        buffers
    }

    fn block(
        &self,
        mut buffers: Buffers,
        size: usize,
        (remarks, given): (Vec<Remark>, Warnings),
        position: u64,
    ) -> Block {
        given.into_iter().for_each(|(at, text)| self.warnings[at].1.give(|| text));
        let rows = (0..).zip(&buffers.parsed.origins);
        buffers.rows.extend(rows.map(|(start, row)| Span { start, end: start, line: row.line }));
        let (content, file, pool) = (Content::Parsed(remarks), self.file, self.blocks.clone());
        Block { buffers, content, file, size, position, flushes: false, pool }
    }
}
