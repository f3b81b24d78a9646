//! Undoing compression and UTF-16, both recognised by a stream's first bytes.

use std::io::{self, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

use super::Stream;
use crate::{Error, Result};

const BUFFER: usize = 128 << 10;
/// Packings that need a `pipe_command`: their first bytes, their name and that command.
const FOREIGN: [(&[u8], &str, &str); 5] = [
    (b"\x1f\x8b\x08", "gzip twice", "gzip -d"),
    (b"\xfd7zXZ\0", "xz", "xz -d"),
    (b"\x04\x22\x4d\x18", "LZ4", "lz4 -d"),
    (b"BZh91AY&SY", "bzip2", "bzip2 -d"),
    (b"PK\x03\x04", "zip, as a spreadsheet also is", "funzip"),
];

/// Up to `count` first bytes, which the stream will still give.
pub(super) fn peek(stream: &mut Stream, count: usize) -> io::Result<Vec<u8>> {
    let mut first = Vec::new();
    stream.take(count as u64).read_to_end(&mut first)?;
    let rest = std::mem::replace(stream, Box::new(io::empty()));
    // A terminal would wait for a second end of input.
    let rest = rest.take(if first.len() < count { 0 } else { u64::MAX });
    *stream = Box::new(Cursor::new(first.clone()).chain(rest));
    Ok(first)
}

/// The stream without its gzip or zstd, and whether it had either.
pub(super) fn unpack(mut stream: Stream) -> Result<(Stream, bool)> {
    let unpacked: Stream = match peek(&mut stream, 4)?[..] {
        [0x1f, 0x8b, ..] => Box::new(Unpacked(
            "gzip",
            MultiGzDecoder::new(BufReader::with_capacity(BUFFER, stream)),
        )),
        // A frame, or a skippable one, which parallel compressors put first.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(Unpacked("zstd", zstd::Decoder::new(stream)?))
        }
        _ => return Ok((stream, false)),
    };
    Ok((unpacked, true))
}

/// Gives a decompressor's errors a cause that a user can act on.
struct Unpacked<R>(&'static str, R);

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            let from_below = error.raw_os_error().is_some()
                || error.get_ref().is_some_and(|inner| inner.is::<Error>());
            if from_below {
                return error;
            }
            io::Error::other(Error::data(format!(
                "the {} data is truncated or damaged ({error}); copy the file again",
                self.0
            )))
        })
    }
}

/// The stream as UTF-8, and whether it was UTF-16. What is plainly no text is refused.
pub(super) fn as_text(mut stream: Stream) -> Result<(Stream, bool)> {
    let first = peek(&mut stream, 263)?;
    if first.get(257..262) == Some(b"ustar") && first[99] == 0 {
        return Err(Error::data(
            "this is a tar archive; unpack it, or set dataset.pipe_command = \"tar -xO\"",
        ));
    } else if first.starts_with(b"ARROW1\0") {
        return Err(Error::data(
            "this is an Arrow or Feather file, which oxteam does not read; save it as Parquet",
        ));
    }
    // bzip2's fourth byte is its block size.
    let is = |magic: &[u8]| {
        first.len() >= magic.len()
            && first.iter().zip(magic).all(|(a, b)| a == b || (*b == b'9' && a.is_ascii_digit()))
    };
    if let Some((_, name, command)) = FOREIGN.iter().find(|(magic, ..)| is(magic)) {
        return Err(Error::data(format!(
            "the file is packed with {name}; save it as plain text, or set dataset.pipe_command = \"{command}\""
        )));
    }
    let unit: fn([u8; 2]) -> u16 = match first[..] {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Error::data("the file is UTF-32; save it as UTF-8"));
        }
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => u16::from_be_bytes,
        _ => return Ok((stream, false)),
    };
    Ok((Box::new(Utf16 { stream, unit, undecoded: Vec::new(), decoded: Cursor::default() }), true))
}

struct Utf16 {
    stream: Stream,
    unit: fn([u8; 2]) -> u16,
    /// Part of a character, whose rest has not been read.
    undecoded: Vec<u8>,
    decoded: Cursor<Vec<u8>>,
}

impl Utf16 {
    /// Returns false at the end.
    fn decode_more(&mut self) -> io::Result<bool> {
        let damaged = || {
            io::Error::other(Error::data("the UTF-16 text is truncated or damaged; save it again"))
        };
        if self.stream.by_ref().take(BUFFER as u64).read_to_end(&mut self.undecoded)? == 0 {
            return if self.undecoded.is_empty() { Ok(false) } else { Err(damaged()) };
        }
        let (mut pairs, _) = self.undecoded.as_chunks::<2>();
        if let [whole @ .., last] = pairs
            && (0xD800..0xDC00).contains(&(self.unit)(*last))
        {
            pairs = whole;
        }
        let text: Result<String, _> =
            char::decode_utf16(pairs.iter().copied().map(self.unit)).collect();
        self.decoded = Cursor::new(text.map_err(|_| damaged())?.into_bytes());
        self.undecoded.drain(..2 * pairs.len());
        Ok(true)
    }
}

impl Read for Utf16 {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.decoded.read(buffer)?;
            if count > 0 || buffer.is_empty() || !self.decode_more()? {
                return Ok(count);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: Vec<u8>) -> Result<String> {
        Ok(io::read_to_string(as_text(unpack(Box::new(Cursor::new(bytes)))?.0)?.0)?)
    }

    #[test]
    fn utf16_survives_any_cut_between_reads_and_shows_truncation() {
        let mut rng = fastrand::Rng::with_seed(5);
        let body: String = (0..200_000).map(|_| ['a', 'é', '呆', '🔧'][rng.usize(..4)]).collect();
        for text in [format!("\u{feff}{body}🔧"), format!("id{body}🔧")] {
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<u8> = text.encode_utf16().flat_map(unit).collect();
                assert!(decoded(bytes.clone()).unwrap() == text);
                for cut in 1..=3 {
                    let error = decoded(bytes[..bytes.len() - cut].to_vec()).unwrap_err();
                    assert!(error.to_string().contains("truncated"));
                }
            }
        }
    }

    #[test]
    fn zstd_frames_follow_each_other_and_no_cut_passes() {
        let frames = ["one\n", "two\n"].map(|text| zstd::encode_all(text.as_bytes(), 1).unwrap());
        let skippable = b"\x50\x2a\x4d\x18\x01\0\0\0x".to_vec();
        assert_eq!(decoded([skippable, frames.concat()].concat()).unwrap(), "one\ntwo\n");
        for length in 4..frames[0].len() {
            let error = decoded(frames[0][..length].to_vec()).unwrap_err();
            assert!(error.to_string().contains("zstd data is truncated"), "{error}");
        }
    }
}
