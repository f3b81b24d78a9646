//! A text file's bytes, whatever its encoding and line endings.

use std::fs::File;
use std::io::Read;

use oxteam_base::stream::Input;
use oxteam_base::{Error, Result};

use crate::parse::block::{FULL_BLOCK, PADDING};
use crate::parse::{arrow, parquet};

/// A file's blocks start small, so that work starts at once and tiny files stay cheap.
const FIRST_BLOCK: usize = 32 << 10;
const MAX_ROW: usize = 64 << 20;
/// The number of lines that a file's layout is detected from, unless they are very long.
const HEAD_LINES: usize = 64;

/// Reads a text file so that every line, including the last, ends in a line feed.
pub(crate) struct TextReader {
    pub(super) input: Input,
    /// Bytes that have been read and not yet used.
    pub pending: Vec<u8>,
    block_size: usize,
    /// Whether lines end in a bare carriage return, which the first bytes decide.
    carriage_returns: Option<bool>,
    pub ended: bool,
    /// The input is interactive, and has nothing more for now.
    pub(super) is_idle: bool,
}

impl TextReader {
    pub fn new(mut input: Input) -> Result<Self> {
        if parquet::has_magic(&input.peek(8)?) {
            return Err(Error::data("this is a Parquet file; set dataset.format = \"parquet\""));
        } else if arrow::has_magic(&input.peek(8)?) {
            return Err(Error::data("this is an Arrow file; set dataset.format = \"arrow\""));
        }
        let (input, block_size) = (input.text()?, FIRST_BLOCK);
        let (pending, carriage_returns, ended, is_idle) = Default::default();
        Ok(Self { input, pending, block_size, carriage_returns, ended, is_idle })
    }

    /// Reads until `pending` holds the file's first lines, and returns those that are whole. It
    /// makes do with `least` lines if an interactive input has nothing more to give.
    pub fn head(&mut self, least: usize) -> Result<&[u8]> {
        loop {
            let lines = memchr::memchr_iter(b'\n', &self.pending).take(HEAD_LINES).count();
            let enough = if self.pending.len() < 2 * FULL_BLOCK { HEAD_LINES } else { 1 };
            if self.ended || lines >= enough || (self.is_idle && lines >= least) {
                let end = memchr::memrchr(b'\n', &self.pending).map_or(0, |last| last + 1);
                return Ok(&self.pending[..end]);
            }
            check_row_length(self.pending.len())?;
            let mut bytes = std::mem::take(&mut self.pending);
            let pending = bytes.len();
            let filled = self.read_more(&mut bytes, pending, pending)?;
            bytes.truncate(filled);
            self.pending = bytes;
        }
    }

    /// Reads a block's worth after the first `pending` bytes, and returns the total length. If a
    /// line has ended after the first `searched` bytes, it does not wait for an idle input.
    pub(super) fn read_more(
        &mut self,
        bytes: &mut Vec<u8>,
        pending: usize,
        searched: usize,
    ) -> Result<usize> {
        // Doubling keeps the rescans of a long row linear in total.
        let wanted = self.block_size.max(2 * pending).min(MAX_ROW + 1);
        self.block_size = FULL_BLOCK.min(2 * self.block_size);
        if let Some(more @ 1..) = (wanted + 1 + PADDING).checked_sub(bytes.len()) {
            bytes.try_reserve_exact(more).map_err(std::io::Error::from)?;
            bytes.resize(bytes.len() + more, 0);
        }
        let mut filled = pending;
        while !self.ended {
            self.is_idle = self.input.is_idle_after(&bytes[searched..filled])?;
            if self.is_idle || filled >= wanted {
                break;
            }
            let count = self.input.read(&mut bytes[filled..wanted])?;
            filled += count;
            self.ended = count == 0;
        }
        let new = &mut bytes[pending..filled];
        let count = |byte: u8| memchr::memchr_iter(byte, new).count();
        if *self.carriage_returns.get_or_insert_with(|| count(b'\r') > 2 * count(b'\n')) {
            new.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
        if self.ended && bytes[..filled].last().is_some_and(|last| *last != b'\n') {
            bytes[filled] = b'\n';
            filled += 1;
        }
        Ok(filled)
    }

    /// If the rest can be read at any offset: the file, and the offset of the first pending byte.
    pub(super) fn seekable_rest(&self) -> Option<(&File, u64)> {
        let (file, is_usual) = (self.input.plain()?, self.carriage_returns == Some(false));
        (is_usual && !self.ended).then(|| (file, self.input.position() - self.pending.len() as u64))
    }

    /// Drops up to `count` lines, and returns how many there were.
    pub fn skip_lines(&mut self, count: usize) -> Result<usize> {
        let mut skipped = 0;
        while skipped < count
            && let ends = memchr::memchr_iter(b'\n', self.head(1)?).take(count - skipped)
            && let Some((last, end)) = ends.enumerate().last()
        {
            self.pending.drain(..=end);
            skipped += last + 1;
        }
        Ok(skipped)
    }
}

pub(super) fn check_row_length(length: usize) -> Result<()> {
    if length <= MAX_ROW {
        return Ok(());
    }
    Err(Error::data(format!(
        "the row is longer than {} MiB; is this a text file with one row per line, whose quotes are all closed?",
        MAX_ROW >> 20
    )))
}
