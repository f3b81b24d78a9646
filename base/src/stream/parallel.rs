//! Decompressing one local file on several threads. The bytes and the errors are those that one
//! thread would give.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Stream, compression};
use crate::error::{Error, Result};
use crate::ordered_map::OrderedMap;

/// The stored bytes of one job, and the least that a gzip file has for each of its threads.
const PIECE: usize = if cfg!(test) { 1 << 10 } else { 1 << 20 };
/// Inflating from the middle of a stream takes about four times the work, so fewer gain little.
const LEAST_GZIP_THREADS: usize = 8;
/// From a zstd frame that is stored in more bytes than this, one thread goes on alone.
const MOST_FRAME: usize = 16 * PIECE;
/// A job decompresses no more than this, and leaves the rest to the reader.
const MOST_AHEAD: usize = 64 * PIECE;

/// Inflates `file`, whose bytes `stored` also gives. It keeps a guess at how many of them have been
/// used in `position`.
pub(super) fn gzip(
    stored: Stream,
    file: &File,
    threads: usize,
    position: Arc<AtomicU64>,
) -> Result<Stream> {
    let len = file.metadata()?.len();
    let threads = threads.min(len as usize / PIECE);
    let alone = compression::gzip(stored);
    if threads < LEAST_GZIP_THREADS {
        return Ok(alone);
    }
    let decoder = rapidgzip_core::Decoder::builder().decoder_threads(threads).build();
    let Ok(parallel) = decoder.map_err(Error::other)?.reader(file.try_clone()?) else {
        return Ok(alone);
    };
    let mut head = vec![0; PIECE];
    file.read_exact_at(&mut head, 0)?;
    let mut sample = Vec::new();
    // This ends in an error where the head is cut off.
    let _ = compression::gzip(Box::new(Cursor::new(head)))
        .take(MOST_AHEAD as u64)
        .read_to_end(&mut sample);
    let ratio = PIECE as f64 / sample.len().max(1) as f64;
    Ok(Box::new(Gzip { parallel: Some(parallel), alone, given: 0, ratio, len, position }))
}

struct Gzip {
    /// `None` after its first error. Whether that is one, `alone` decides: the file may only have
    /// been padded with zeros.
    parallel: Option<rapidgzip_core::DecoderReader>,
    alone: Stream,
    given: u64,
    /// The stored bytes for each one that is given, going by the file's start.
    ratio: f64,
    len: u64,
    position: Arc<AtomicU64>,
}

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.parallel.as_mut().map(|parallel| parallel.read(buffer)) {
            Some(Ok(count)) => {
                self.given += count as u64;
                let guess =
                    if count == 0 { self.len } else { (self.given as f64 * self.ratio) as u64 };
                self.position.fetch_max(guess.min(self.len), Ordering::Relaxed);
                return Ok(count);
            }
            Some(Err(_)) => {
                self.parallel = None;
                io::copy(&mut self.alone.by_ref().take(self.given), &mut io::sink())?;
            }
            None => {}
        }
        self.alone.read(buffer)
    }
}

/// Decompresses several frames at a time. A frame cannot be divided, and `zstd` writes only one;
/// `pzstd` writes many.
pub(super) fn zstd(stored: Stream, threads: usize) -> Result<Stream> {
    let decompress = |frames: Arc<[u8]>| -> Result<Stream> {
        let open = || compression::zstd(Box::new(Cursor::new(Arc::clone(&frames))));
        let (mut decoder, mut plain) = (open()?, Vec::new());
        match decoder.by_ref().take(MOST_AHEAD as u64).read_to_end(&mut plain) {
            Ok(MOST_AHEAD) => Ok(Box::new(Cursor::new(plain).chain(decoder))),
            Ok(_) => Ok(Box::new(Cursor::new(plain))),
            // The reader meets the error again, after the bytes before it.
            Err(_) => open(),
        }
    };
    let jobs = OrderedMap::new("zstd", threads, decompress)?;
    let (pending, current) = (Vec::new(), Box::new(io::empty()));
    Ok(Box::new(Frames { stored: Some(stored), pending, is_divided: true, jobs, current }))
}

struct Frames {
    stored: Option<Stream>,
    /// Stored bytes that have been read, and are not in a job.
    pending: Vec<u8>,
    /// Whether there may be more jobs.
    is_divided: bool,
    jobs: OrderedMap<Arc<[u8]>, Stream>,
    current: Stream,
}

impl Frames {
    fn next_part(&mut self) -> Result<Option<Stream>> {
        while self.is_divided
            && let Some(stored) = &mut self.stored
        {
            let more = stored.take(PIECE as u64).read_to_end(&mut self.pending)?;
            let mut whole = 0;
            while let Ok(len @ 1..) =
                zstd::zstd_safe::find_frame_compressed_size(&self.pending[whole..])
            {
                whole += len;
            }
            self.is_divided = more > 0 && self.pending.len() - whole <= MOST_FRAME;
            if whole > 0 {
                let frames = self.pending[..whole].into();
                self.pending.drain(..whole);
                if let Some(part) = self.jobs.push(frames) {
                    return part.map(Some);
                }
            }
        }
        if let Some(part) = self.jobs.pop() {
            return part.map(Some);
        }
        let rest = self.stored.take().filter(|_| !self.pending.is_empty());
        let pending = Cursor::new(std::mem::take(&mut self.pending));
        rest.map(|rest| compression::zstd(Box::new(pending.chain(rest)))).transpose()
    }
}

impl Read for Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let Some(part) = self.next_part().map_err(io::Error::other)? else { return Ok(0) };
            self.current = part;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::Cancel;
    use crate::stream::{Input, StorageDesc};

    fn text(rows: usize) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(4);
        (0..rows).flat_map(|row| format!("{row} {}\n", rng.u64(..)).into_bytes()).collect()
    }

    fn decompressed(stored: &[u8], threads: usize) -> Result<Vec<u8>> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(stored).unwrap();
        let input = Input::open(file.path(), &StorageDesc::default(), &Cancel::default())?;
        let (mut input, mut plain) = (input.decompressed_on(threads)?, Vec::new());
        input.read_to_end(&mut plain)?;
        assert_eq!(input.position(), stored.len() as u64);
        Ok(plain)
    }

    /// Whole, it gives the text. Cut off or damaged, it fails as it does on one thread.
    fn check(stored: &[u8], text: &[u8]) {
        assert!(decompressed(stored, 8).unwrap() == text);
        let mut damaged = stored.to_vec();
        damaged[stored.len() / 2..][..40].fill(0xA5);
        for bad in [&stored[..stored.len() * 2 / 3], &damaged] {
            let [alone, parallel] = [1, 8].map(|threads| decompressed(bad, threads).unwrap_err());
            assert_eq!(alone.to_string(), parallel.to_string());
        }
    }

    #[test]
    fn gzip_of_one_member_or_many_gives_the_same_as_on_one_thread() {
        let member =
            |text: &[u8]| sirocco::compress(sirocco::Format::Gzip, Default::default(), text);
        let text = text(400_000);
        check(&member(&text), &text);
        check(&text.chunks(30_000).flat_map(member).collect::<Vec<_>>(), &text);
        assert!(decompressed(&[member(&text), vec![0; 512]].concat(), 8).unwrap() == text);
    }

    #[test]
    fn zstd_frames_of_any_size_give_the_same_as_on_one_thread() {
        let frame = |text: &[u8]| {
            let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
            encoder.include_checksum(true).unwrap();
            encoder.write_all(text).and_then(|()| encoder.finish()).unwrap()
        };
        let text = [text(3000), vec![b'0'; 5 * MOST_AHEAD], text(9000)].concat();
        for size in [300, 9000, 3 * MOST_AHEAD, text.len()] {
            check(&text.chunks(size).flat_map(frame).collect::<Vec<_>>(), &text);
        }
        let (head, tail) = text.split_at(5000);
        check(&[frame(head), frame(tail), frame(head)].concat(), &[&text[..], head].concat());
        let (head, zeros) = (frame(head), vec![b'0'; 5 * MOST_AHEAD]);
        assert!(decompressed(&[frame(&zeros), head].concat(), 8).unwrap().starts_with(&zeros));
    }
}
