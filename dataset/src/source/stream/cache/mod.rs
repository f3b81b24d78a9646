//! `dataset.cache`: each file's parsed rows, kept on disk.
//!
//! The cache stands in for reading and parsing a file, and for nothing else. So the hold-out, the
//! order of the rows and the handling of bad rows are the same with it as without.

mod entry;
mod record;

use std::path::Path;
use std::sync::Arc;

use oxteam_base::stream::scheme_of;
use oxteam_base::{Cancel, Error, IoContext, OrderedMap, Result};

use self::entry::{Entry, EntryReader};
use self::record::Codec;
use super::BlockReader;
use super::parallel::helper_threads;
use crate::files::DataFile;
use crate::parse::block::Block;

/// A record holds whole blocks, up to this many rows or bytes of text. With few rows, each column
/// would be too short to copy quickly.
const RECORD_ROWS: usize = 256;
const RECORD_BYTES: usize = 4 << 20;

/// Creates the folder, and refuses files whose changes cannot be noticed. Error keys are relative
/// to `[dataset]`.
pub(crate) fn prepare(folder: &Path, files: &[DataFile]) -> Result<()> {
    if let Some(file) = files.iter().find(|it| it.is_stream || scheme_of(&it.path).is_some()) {
        let problem = format!(
            "{file} is not a regular file on this machine, so dataset.cache could not notice a change to it; copy it here, or remove that key"
        );
        return Err(Error::config(problem).at("files"));
    }
    std::fs::create_dir_all(folder).cannot("create", folder).map_err(|error| error.at("cache"))
}

/// Hands each parsed block of file number `index` to `take`, until that returns false. They come
/// from the cache as far as it is intact, and else from the file, whose entry is then rebuilt.
pub(super) fn read_file(
    reader: &BlockReader,
    folder: &Path,
    index: usize,
    stop: &Cancel,
    mut take: impl FnMut(Block) -> Result<bool>,
) -> Result<()> {
    let (schema, file) = (&reader.schema, &reader.files[index]);
    let entry = Entry::of(folder, schema, file).map_err(|error| file.cannot_read(error))?;
    let codec = Arc::new(Codec::new(reader, index as u32));
    let threads = helper_threads(&schema.desc, schema.readers());
    let (mut last_line, mut position) = (0, 0);
    if let Some(stored) = entry.open() {
        let mut taken = Ok(true);
        let replayed = replay(stored, &codec, threads, |block| {
            last_line = block.rows().last().map_or(last_line, |span| span.line);
            position = block.position;
            taken = take(block);
            matches!(taken, Ok(true))
        });
        let Err(damage) = replayed else { return taken.map(drop) };
        tracing::warn!("the cache of {file} is damaged ({damage}), and is being rebuilt");
    }
    build((index, stop), entry, (codec, threads), |mut block| {
        block.buffers.rows.retain(|span| span.line > last_line);
        block.position = block.position.max(position);
        take(block)
    })
}

/// Stops early, without an error, once `take` returns false.
fn replay(
    mut stored: EntryReader,
    codec: &Arc<Codec>,
    threads: usize,
    mut take: impl FnMut(Block) -> bool,
) -> Result<()> {
    let codec = Arc::clone(codec);
    let mut blocks = OrderedMap::new("cache-reader", threads, move |place| codec.load(&place))?;
    while let Some(place) = stored.next_record()? {
        if blocks.push(place).transpose()?.is_some_and(|block| !take(block)) {
            return Ok(());
        }
    }
    while blocks.pop().transpose()?.is_some_and(&mut take) {}
    Ok(())
}

fn build(
    (index, stop): (usize, &Cancel),
    entry: Entry,
    (codec, threads): (Arc<Codec>, usize),
    mut take: impl FnMut(Block) -> Result<bool>,
) -> Result<()> {
    let (mut writer, parser) =
        (entry.create(&codec.reader.schema.cache_warned), Arc::clone(&codec));
    let parse = move |blocks: Vec<Block>| parser.parse(&blocks);
    let mut records = OrderedMap::new("cache-builder", threads, parse)?;
    let mut wants_more = true;
    let mut deliver = |result: Option<Result<(Block, Vec<u64>)>>| {
        let Some((block, record)) = result.transpose()? else { return Ok(true) };
        writer.append(&record);
        codec.recycle(record);
        take(block)
    };
    let (mut group, mut failure) = (Vec::new(), Ok(()));
    let read = codec.reader.read_stored(index, stop, |block| {
        group.push(block);
        let total = |of: fn(&Block) -> usize| group.iter().map(of).sum::<usize>();
        if total(|it| it.rows().len()) >= RECORD_ROWS
            || total(|it| it.buffers.bytes.len().max(it.size)) >= RECORD_BYTES
        {
            let delivered = deliver(records.push(std::mem::take(&mut group)));
            wants_more = delivered.unwrap_or_else(|error| {
                failure = Err(error);
                false
            });
        }
        Ok(wants_more)
    });
    failure?;
    // The rows before a fault in the file come first, as they do without a cache.
    wants_more = wants_more && (group.is_empty() || deliver(records.push(group))?);
    while wants_more && let Some(result) = records.pop() {
        wants_more = deliver(Some(result))?;
    }
    if wants_more {
        read?;
        writer.finish();
    }
    Ok(())
}
