//! Splitting an uncompressed file into rows on several threads, as one cannot feed many readers.
//!
//! Each thread takes the rows that start in every n-th chunk of bytes. At the first chunk with a
//! quote, a very long row or an error, or if a thread cannot be started, the splitter goes on
//! alone. So the rows, their lines and all errors are the same as with one thread.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::sync_channel;
use std::thread;

use oxteam_base::{Result, catch_panic};

use super::splitter::{BlockBuilder, Splitter};
use crate::parse::block::{Block, FULL_BLOCK, PADDING};
use crate::schema::DatasetDesc;

/// One thread can keep this many readers busy, even if they only parse.
const READERS_PER_THREAD: usize = 4;
const MOST_THREADS: usize = 16;
/// How far past a chunk the first read goes, to find the end of its last row.
const OVERHANG: usize = 4 << 10;
const CHUNK: usize = FULL_BLOCK - OVERHANG;

/// The threads for each file. Interleaved files are read at the same time, and share them.
pub(super) fn split_threads(desc: &DatasetDesc, readers: usize) -> usize {
    (readers / READERS_PER_THREAD).min(MOST_THREADS) / desc.interleave.max(1)
}

/// The threads that decompress a file, or parse it for the cache. Either can be half of all work.
pub(super) fn helper_threads(desc: &DatasetDesc, readers: usize) -> usize {
    (readers / 2).min(2 * MOST_THREADS) / desc.interleave.max(1)
}

/// Hands `take` the splitter's next blocks for as long as they can be split in parallel. Returns
/// false if `take` has returned false.
pub(super) fn split_in_parallel(
    splitter: &mut Splitter<'_>,
    threads: usize,
    take: &mut impl FnMut(Block) -> Result<bool>,
) -> Result<bool> {
    // All threads must agree on what the first row decides, so that row has to be known.
    let (Some((file, first)), Some(_)) =
        (splitter.text.seekable_rest(), splitter.builder.lacks_optional)
    else {
        return Ok(true);
    };
    // The last chunk is left to the splitter, since each chunk is read past its end.
    let chunks = (file.metadata()?.len().saturating_sub(first) / CHUNK as u64).saturating_sub(1);
    if chunks < threads as u64 {
        return Ok(true);
    }
    let (builder, mut offset, mut line) = (&splitter.builder, first, splitter.builder.line);
    let wants_more = thread::scope(|scope| {
        let spawn = |number: usize| {
            let (sender, blocks) = sync_channel(1);
            let work = move || {
                (number as u64..chunks).step_by(threads).try_for_each(|chunk| {
                    let from = first + chunk * CHUNK as u64;
                    let block = catch_panic(|| Ok(read_chunk(file, from, builder.clone())));
                    sender.send(block.ok()??).ok()
                })
            };
            let named = thread::Builder::new().name(format!("splitter-{number}"));
            named.spawn_scoped(scope, work).map(|_| blocks)
        };
        let queues = (0..threads).map(spawn).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        for (mut block, lines) in queues.iter().cycle().map_while(|blocks| blocks.recv().ok()) {
            block.buffers.rows.iter_mut().for_each(|span| span.line += line);
            (offset, line) = (block.position, line + lines);
            if !take(block)? {
                return Ok(false);
            }
        }
        Ok::<_, oxteam_base::Error>(true)
    })?;
    splitter.text.pending.clear();
    splitter.builder.line = line;
    splitter.text.input.move_to(offset).map(|()| wants_more)
}

/// The rows that start in the chunk at `from`, with lines counted from 0, and its number of lines.
fn read_chunk(file: &File, from: u64, mut builder: BlockBuilder<'_>) -> Option<(Block, u64)> {
    // The byte before the chunk tells whether a row starts at the chunk's first byte.
    let (mut buffers, base, mut filled) = (builder.pool.take(), from - 1, 0);
    let bytes = &mut buffers.bytes;
    let end = [FULL_BLOCK, FULL_BLOCK + (60 << 10), 2 * CHUNK].into_iter().find_map(|wanted| {
        bytes.resize(bytes.len().max(wanted + PADDING), 0);
        file.read_exact_at(&mut bytes[filled..wanted], base + filled as u64).ok()?;
        filled = wanted;
        memchr::memchr(b'\n', &bytes[CHUNK..filled]).map(|at| CHUNK + at + 1)
    })?;
    let start = memchr::memchr(b'\n', &bytes[..end])? + 1;
    if builder.finds_quotes(&bytes[start..end]) {
        return None;
    }
    builder.line = 0;
    builder.find_rows(&bytes[..end], start, false, &mut buffers.rows).ok()?;
    Some((builder.block(buffers, end - start, false, base + end as u64), builder.line))
}
