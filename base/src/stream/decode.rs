//! Undoing compression and UTF-16, both recognised by a stream's first bytes.

use std::io::{self, Cursor, Read};

use super::Stream;
use super::compression::{self, BUFFER, Chunked};
use crate::error::{Error, Result};

/// Codecs that need a `pipe_command`: their magic bytes, their name and that command.
const UNSUPPORTED_CODECS: [(&[u8], &str, &str); 6] = [
    (b"\x1f\x8b\x08", "gzip twice", "gzip -d"),
    (b"\xfd7zXZ\0", "xz", "xz -d"),
    (b"\x04\x22\x4d\x18", "LZ4", "lz4 -d"),
    (b"BZh91AY&SY", "bzip2", "bzip2 -d"),
    (b"\x89LZO\0", "lzop", "lzop -d"),
    (b"\xff\x06\0\0sNaPpY", "framed Snappy", "snzip -d"),
];
/// A file whose start has this many of the 27 control bytes is binary. Random bytes have about 17.
const BINARY_CONTROLS: usize = 9;
const EXPORT: &str = "oxteam does not read it, so export it as Parquet or CSV";
const EXTRACT: &str = "unpack it and name the folder, so that every file in it is read";
/// Binary files that hold no rows of text: their magic bytes, what they are, and what to do.
const UNREADABLE: [(&[u8], &str, &str); 12] = [
    (b"ARROW1\0", "an Arrow or Feather file", EXPORT),
    (b"ORC", "an ORC file", EXPORT),
    (b"Obj\x01", "an Avro file", EXPORT),
    (b"SEQ\x06", "a Hadoop SequenceFile", EXPORT),
    (b"\x93NUMPY", "a NumPy array", EXPORT),
    (b"\x80\x04\x95", "a Python pickle", EXPORT),
    (b"\x80\x05\x95", "a Python pickle", EXPORT),
    (b"\x89HDF", "an HDF5 file", EXPORT),
    (b"SQLite format 3\0", "an SQLite database", EXPORT),
    (b"7z\xbc\xaf", "a 7z archive", EXTRACT),
    (b"Rar!\x1a", "a RAR archive", EXTRACT),
    (
        b"PK\x03\x04",
        "a zip archive or a spreadsheet",
        "unzip an archive and name the folder, or save a spreadsheet as CSV",
    ),
];

/// How many bytes at a file's start are enough to recognise its kind. tar needs the most.
pub(super) const SNIFF_BYTES: usize = 263;

/// Returns up to `count` bytes from the start of the stream without consuming them. It stops
/// early once `enough` accepts the bytes so far.
pub(super) fn peek(
    stream: &mut Stream,
    count: usize,
    enough: impl Fn(&[u8]) -> io::Result<bool>,
) -> io::Result<Vec<u8>> {
    let (mut first, mut filled, mut ended) = (vec![0; count], 0, false);
    while filled < count && !ended && !enough(&first[..filled])? {
        let more = stream.read(&mut first[filled..])?;
        (filled, ended) = (filled + more, more == 0);
    }
    first.truncate(filled);
    let rest = std::mem::replace(stream, Box::new(io::empty()));
    // A terminal would wait for a second end of input.
    let rest = rest.take(if ended { 0 } else { u64::MAX });
    *stream = Box::new(Cursor::new(first.clone()).chain(rest));
    Ok(first)
}

/// The codecs that are undone before any `pipe_command`.
pub(super) enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    /// The codec of a stream that starts with these four bytes.
    pub fn of(first: &[u8]) -> Option<Self> {
        match first {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // A zstd frame, or a skippable frame, which parallel compressors put first.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// Decodes UTF-16 and Hadoop's codecs to UTF-8, and refuses binary data. `first` is the start of
/// the stream. Also returns whether anything was decoded.
///
/// This runs after any `pipe_command`, so such a command gets Hadoop's files still compressed.
pub(super) fn as_text(stream: Stream, first: &[u8]) -> Result<(Stream, bool)> {
    // Text has at most a few distinct control bytes, as separators.
    let controls = (0..=8).chain(14..=31).filter(|control| first.contains(control)).count();
    if first.get(257..262) == Some(b"ustar") && first[99] == 0 {
        return Err(Error::data(
            "this is a tar archive; unpack it, or set dataset.pipe_command = \"tar -xO\"",
        ));
    }
    let known = UNREADABLE.iter().find(|(magic, ..)| controls > 0 && first.starts_with(magic));
    if let Some((_, what, advice)) = known {
        return Err(Error::data(format!("this is {what}; {advice}")));
    }
    // bzip2's fourth byte is its block size.
    let is = |magic: &[u8]| {
        first.len() >= magic.len()
            && first.iter().zip(magic).all(|(a, b)| a == b || (*b == b'9' && a.is_ascii_digit()))
    };
    if let Some((_, name, command)) = UNSUPPORTED_CODECS.iter().find(|(magic, ..)| is(magic)) {
        return Err(Error::data(format!(
            "the file is compressed with {name}; save it as plain text, or set dataset.pipe_command = \"{command}\""
        )));
    }
    // Text can start as zlib's header does, but then its first bytes do not inflate.
    let inflates = || {
        let mut plain = Vec::with_capacity(1 << 20);
        let flush = flate2::FlushDecompress::None;
        flate2::Decompress::new(true).decompress_vec(first, &mut plain, flush).is_ok()
    };
    let is_odd = |byte: &u8| !matches!(byte, 1..=3 | 9..=13 | 32..=126);
    let unit: fn([u8; 2]) -> u16 = match first[..] {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Error::data("the file is UTF-32; save it as UTF-8"));
        }
        [0x78, ..] if str::from_utf8(first).is_err() && inflates() => {
            return Ok((compression::zlib(stream), true));
        }
        // Hadoop's block and chunk lengths, the second too small to be UTF-16 text. An empty
        // Hadoop file is four zeros.
        [0, _, _, _, 0, 0..=8, a, b, ..] if first[..4] != [0; 4] && [first[5], a, b] != [0; 3] => {
            return Ok((compression::hadoop_blocks(stream), true));
        }
        [0, 0, 0, 0] => return Ok((compression::hadoop_blocks(stream), true)),
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => u16::from_be_bytes,
        // A MultiSlot line may start with an ins_id of raw bytes.
        [b'1', b' ', ..] => return Ok((stream, false)),
        _ if first.starts_with(&[0; 16])
            || (controls >= BINARY_CONTROLS && first[..16.min(first.len())].iter().any(is_odd)) =>
        {
            return Err(Error::data(
                "this is binary data of a kind that oxteam does not know; export it as Parquet or CSV, or set dataset.pipe_command to a program that prints it as text",
            ));
        }
        _ => return Ok((stream, false)),
    };
    Ok((from_utf16(stream, unit), true))
}

/// `unit` reads a code unit in the stream's byte order.
fn from_utf16(mut stream: Stream, unit: fn([u8; 2]) -> u16) -> Stream {
    let damaged =
        || io::Error::other(Error::data("the UTF-16 text is truncated or damaged; save it again"));
    // Between chunks, this holds the start of a character whose rest has not been read.
    let mut undecoded = Vec::new();
    let next_chunk = move |decoded: &mut Vec<u8>| {
        if stream.by_ref().take(BUFFER as u64).read_to_end(&mut undecoded)? == 0 {
            return if undecoded.is_empty() { Ok(false) } else { Err(damaged()) };
        }
        let (mut pairs, _) = undecoded.as_chunks::<2>();
        if let [whole @ .., last] = pairs
            && (0xD800..0xDC00).contains(&unit(*last))
        {
            pairs = whole;
        }
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        *decoded = text.map_err(|_| damaged())?.into_bytes();
        undecoded.drain(..2 * pairs.len());
        Ok(true)
    };
    Box::new(Chunked(next_chunk, Cursor::default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: Vec<u8>) -> Result<String> {
        Ok(io::read_to_string(crate::stream::Input::from_bytes(bytes).decompressed()?.text()?)?)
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

    fn rows() -> String {
        (0..3000).map(|n| format!("{},shop{}\n", n % 2, n * n % 977)).collect()
    }

    fn read_all(mut stream: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    fn assert_refused(bytes: Vec<u8>, saying: &str) {
        let error = decoded(bytes).unwrap_err().to_string();
        assert!(error.contains(saying) && error.is_ascii(), "{error}");
    }

    #[test]
    fn zstd_may_have_a_long_window() {
        let mut encoder = zstd::stream::read::Encoder::new(Cursor::new(rows()), 1).unwrap();
        encoder.window_log(28).unwrap();
        let bytes = read_all(encoder);
        assert!(zstd::decode_all(&bytes[..]).is_err());
        assert_eq!(decoded(bytes).unwrap(), rows());
    }

    #[test]
    fn gzip_may_end_in_zeros_but_have_no_gap() {
        let member = read_all(flate2::read::GzEncoder::new(rows().as_bytes(), Default::default()));
        for zeros in [0, 1, 512, 2 * BUFFER] {
            let padded = [&member[..], &member, &vec![0; zeros]].concat();
            assert_eq!(decoded(padded).unwrap(), rows().repeat(2));
        }
        assert_refused([&member[..], &[0; 512], &member].concat(), "after a run of zeros");
        assert_refused([&member[..member.len() - 99], &[0; 512]].concat(), "damaged");
    }

    #[test]
    fn hadoops_codecs_are_read_and_no_cut_passes() {
        let text = rows();
        let in_blocks = |compress: fn(&[u8]) -> Vec<u8>| {
            let with_length = |bytes: &[u8], body: Vec<u8>| {
                [(bytes.len() as u32).to_be_bytes().to_vec(), body].concat()
            };
            let chunk = |plain: &[u8]| with_length(&compress(plain), compress(plain));
            let block =
                |plain: &[u8]| with_length(plain, plain.chunks(9000).flat_map(chunk).collect());
            text.as_bytes().chunks(20_000).flat_map(block).collect::<Vec<u8>>()
        };
        let deflate = |level: u32| {
            let level = flate2::Compression::new(level);
            read_all(flate2::read::ZlibEncoder::new(text.as_bytes(), level))
        };
        let snappy = in_blocks(|plain| snap::raw::Encoder::new().compress_vec(plain).unwrap());
        for bytes in [snappy, in_blocks(lz4_flex::block::compress), deflate(1), deflate(6)] {
            assert_eq!(decoded(bytes.repeat(2)).unwrap(), text.repeat(2));
            for cut in [1, 5, 900] {
                assert_refused(bytes[..bytes.len() - cut].to_vec(), "truncated");
            }
        }
        assert_eq!(decoded(vec![0; 4]).unwrap(), "");
        for text in ["x\x01y\n1\x012\n", "x^2,y\n4,1\n", "ORC,y\n1,0\n", &"é\x05b\0c\n".repeat(99)]
        {
            assert_eq!(decoded(text.into()).unwrap(), text);
        }
    }

    #[test]
    fn binary_files_are_named_and_never_quoted() {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = (0..999).map(|_| rng.u8(..)).collect();
        for (start, saying) in [
            (&b"ORC"[..], "an ORC file"),
            (b"Obj\x01", "an Avro file"),
            (b"PK\x03\x04", "unzip an archive and name the folder"),
            (b"\x80\x05\x95", "a Python pickle"),
            (b"\x81", "binary data"),
        ] {
            assert_refused([start, &noise].concat(), saying);
        }
        assert_refused(vec![0; 999], "binary data");
    }
}
