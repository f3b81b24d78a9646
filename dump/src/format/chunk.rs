//! The text that a worker hands to a writer.

use super::number::{self, MAX_LEN};

/// The lines of one batch.
#[derive(Default)]
pub struct Chunk {
    /// The text, followed by spare bytes into which numbers are formatted in place.
    buffer: Vec<u8>,
    len: usize,
    pub(crate) lines: u64,
}

impl Chunk {
    /// Its text.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// The bytes of memory that it takes.
    pub(crate) fn footprint(&self) -> usize {
        size_of::<Self>() + self.buffer.len()
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        (self.len, self.lines) = (0, 0);
    }

    /// Adds a tab-separated line: the `texts`, then floats that read back to the same bits.
    pub fn push_cells<'a>(
        &mut self,
        texts: impl IntoIterator<Item = &'a [u8]>,
        floats: impl Iterator<Item = &'a [f32]>,
    ) {
        let mut separator: &[u8] = b"";
        for text in texts {
            self.push(std::mem::replace(&mut separator, b"\t"));
            self.push_escaped(text);
        }
        for values in floats.filter(|values| !values.is_empty()) {
            self.push(std::mem::replace(&mut separator, b"\t"));
            self.push_each(values, b'\t', MAX_LEN, number::shortest);
        }
        self.end_line();
    }

    #[inline]
    fn room(&mut self, size: usize) -> &mut [u8] {
        if self.buffer.len() < self.len + size {
            self.buffer.resize((self.len + size).next_multiple_of(4096), 0);
        }
        &mut self.buffer[self.len..]
    }

    #[inline]
    pub(crate) fn push(&mut self, text: &[u8]) {
        self.room(text.len())[..text.len()].copy_from_slice(text);
        self.len += text.len();
    }

    #[inline]
    pub(crate) fn push_integer(&mut self, value: u64) {
        self.len += number::integer(self.room(MAX_LEN), value);
    }

    /// Adds a user's text, escaping the tabs and line breaks that would split the line.
    #[inline]
    pub(crate) fn push_escaped(&mut self, mut text: &[u8]) {
        while let Some(at) = text.iter().position(|byte| matches!(byte, b'\t' | b'\n' | b'\r')) {
            self.push(&text[..at]);
            self.push(match text[at] {
                b'\t' => br"\t",
                b'\n' => br"\n",
                _ => br"\r",
            });
            text = &text[at + 1..];
        }
        self.push(text);
    }

    /// Adds `values` with `separator` between them. `write` formats one in at most `room` bytes.
    #[inline(always)]
    pub(crate) fn push_each<T: Copy>(
        &mut self,
        values: &[T],
        separator: u8,
        room: usize,
        write: impl Fn(&mut [u8], T) -> usize,
    ) {
        for values in values.chunks(64) {
            let (out, mut at) = (self.room(values.len() * room), 0);
            for value in values {
                at += write(&mut out[at..], *value);
                out[at] = separator;
                at += 1;
            }
            self.len += at;
        }
        self.len -= usize::from(!values.is_empty());
    }

    pub(crate) fn end_line(&mut self) {
        self.push(b"\n");
        self.lines += 1;
    }
}
