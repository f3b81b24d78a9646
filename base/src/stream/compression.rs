//! Decompressors that read a stream to its end, and report one that is truncated or damaged.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use sirocco::Format;
use sirocco::inflate::Reader;

use super::Stream;
use crate::error::{Error, ErrorKind, Result};

pub(super) const BUFFER: usize = 128 << 10;
/// What `zstd --long=31` needs, and the format's own limit.
const ZSTD_WINDOW_LOG: u32 = if usize::BITS < 64 { 30 } else { 31 };
/// Hadoop's buffer for one chunk has 256 KiB by default.
const MAX_CHUNK: usize = 16 << 20;

type Buffered = BufReader<Stream>;

pub(super) fn gzip(stream: Stream) -> Stream {
    Box::new(Explained("gzip", Members::new(stream, Format::Gzip)))
}

pub(super) fn zstd(stream: Stream) -> Result<Stream> {
    let mut decoder = zstd::Decoder::new(stream)?;
    decoder.window_log_max(ZSTD_WINDOW_LOG)?;
    Ok(Box::new(Explained("zstd", decoder)))
}

/// Hadoop's `.deflate` files.
pub(super) fn zlib(stream: Stream) -> Stream {
    Box::new(Explained("deflate", Members::new(stream, Format::Zlib)))
}

/// Hadoop's `.snappy` and `.lz4` files. A block starts with its decompressed length, and has one or
/// more chunks, each of which starts with its compressed length.
pub(super) fn hadoop_blocks(stream: Stream) -> Stream {
    let mut stream = BufReader::with_capacity(BUFFER, stream);
    let read_length = |stream: &mut Buffered| {
        let mut bytes = [0; 4];
        stream.read_exact(&mut bytes).map(|()| u32::from_be_bytes(bytes) as usize)
    };
    let (mut left_in_block, mut is_snappy) = (0, None);
    let next_chunk = move |plain: &mut Vec<u8>| {
        while left_in_block == 0 {
            if stream.fill_buf()?.is_empty() {
                return Ok(false);
            }
            left_in_block = read_length(&mut stream)?;
        }
        let length = read_length(&mut stream)?;
        if length > MAX_CHUNK {
            return Err(io::Error::other("a chunk is too long"));
        }
        let mut compressed = vec![0; length];
        stream.read_exact(&mut compressed)?;
        plain.resize(left_in_block.min(MAX_CHUNK), 0);
        let mut snappy = || snap::raw::Decoder::new().decompress(&compressed, plain);
        // The format does not name its codec, so the first chunk decides.
        let count = if *is_snappy.get_or_insert_with(|| snappy().is_ok()) {
            snappy()?
        } else {
            lz4_flex::block::decompress_into(&compressed, plain).map_err(io::Error::other)?
        };
        plain.truncate(count);
        left_in_block -= count;
        Ok(true)
    };
    Box::new(Explained("Hadoop Snappy or LZ4", Chunked(next_chunk, Cursor::default())))
}

/// Rewrites a decompressor's errors to name the codec and to say what the user can do.
struct Explained<R>(&'static str, R);

impl<R: Read> Read for Explained<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            let is_from_source = error.raw_os_error().is_some()
                || error.get_ref().is_some_and(|inner| inner.is::<Error>());
            if is_from_source {
                return error;
            }
            // zstd's crate gives only the text of an error.
            let cause = error.to_string();
            io::Error::other(if cause.contains("memory") {
                let problem = "the zstd data needs more memory than can be had";
                Error::new(
                    ErrorKind::Io,
                    format!("{problem} ({cause}); compress it again without --long"),
                )
            } else {
                Error::data(format!(
                    "the {} data is truncated or damaged ({cause}); copy the file again",
                    self.0
                ))
            })
        })
    }
}

/// Reads concatenated compressed streams, which gzip calls members. It accepts the trailing zeros
/// that tapes and block devices pad with.
struct Members {
    current: Option<Reader<Buffered>>,
    format: Format,
}

impl Members {
    fn new(stream: Stream, format: Format) -> Self {
        Self {
            current: Some(Reader::new(format, BufReader::with_capacity(BUFFER, stream))),
            format,
        }
    }
}

impl Read for Members {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.current {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let Some(mut rest) = self.current.take().map(Reader::into_inner) else { break };
            if rest.fill_buf()?.first().is_some_and(|byte| *byte != 0) {
                self.current = Some(Reader::new(self.format, rest));
            } else if rest.bytes().find(|byte| !matches!(byte, Ok(0))).transpose()?.is_some() {
                // A failed copy leaves such a gap where members should be.
                return Err(io::Error::other("it goes on after a run of zeros"));
            }
        }
        Ok(0)
    }
}

/// A stream that is decoded a chunk at a time. The function replaces the content of its argument
/// with the next chunk, or returns false at the end.
pub(super) struct Chunked<F>(pub F, pub Cursor<Vec<u8>>);

impl<F: FnMut(&mut Vec<u8>) -> io::Result<bool>> Read for Chunked<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(next, chunk) = self;
        loop {
            let count = chunk.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let mut bytes = std::mem::take(chunk).into_inner();
            if !next(&mut bytes)? {
                return Ok(0);
            }
            *chunk = Cursor::new(bytes);
        }
    }
}
