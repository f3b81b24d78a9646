//! Parsed rows, packed one by one, so that fetching them in any order costs few cache misses.
//!
//! A row is its file and line, and then its ins_id, content and slots. Each of those starts with a
//! count byte, or with `LONG` and a 32-bit count. The flag `WIDE` marks 64-bit ids.

use oxteam_base::{Batch, Dtype, Origin, Result, Tensor, Texts};

use super::arenas::{Address, Arenas};

const WIDE: u8 = 0x80;
const LONG: u8 = 0x7f;
/// Rows are unpacked slot by slot, this many at a time, so that their cache misses overlap.
const TILE: usize = 32;

pub(super) fn pack(batch: &Batch, row: usize, arenas: &mut Arenas) -> Result<Address> {
    let texts = [batch.ins_ids.get(row), batch.contents.get(row)];
    let values: usize =
        batch.columns.iter().map(|column| 5 + 8 * column.row_range(row).len()).sum();
    arenas.write(22 + texts[0].len() + texts[1].len() + values, |room| {
        let (origin, mut packer) = (batch.origins[row], Packer { room, at: 0 });
        packer.bytes(&origin.file.to_le_bytes());
        packer.bytes(&origin.line.to_le_bytes());
        for text in texts {
            packer.count(text.len(), 0);
            packer.bytes(text);
        }
        batch.columns.iter().for_each(|column| packer.slot(column, row));
        packer.at
    })
}

struct Packer<'a> {
    room: &'a mut [u8],
    at: usize,
}

impl Packer<'_> {
    #[inline]
    fn slot(&mut self, column: &Tensor, row: usize) {
        let range = column.row_range(row);
        if column.dtype() == Dtype::F32 {
            self.count(range.len(), 0);
            return column.floats()[range].iter().for_each(|x| self.bytes(&x.to_le_bytes()));
        }
        let ids = &column.ids()[range];
        if ids.iter().all(|id| *id <= u32::MAX.into()) {
            self.count(ids.len(), 0);
            ids.iter().for_each(|id| self.bytes(&(*id as u32).to_le_bytes()));
        } else {
            self.count(ids.len(), WIDE);
            ids.iter().for_each(|id| self.bytes(&id.to_le_bytes()));
        }
    }

    #[inline(always)]
    fn count(&mut self, count: usize, flag: u8) {
        self.bytes(&[count.min(LONG.into()) as u8 | flag]);
        if count >= LONG.into() {
            self.bytes(&(count as u32).to_le_bytes());
        }
    }

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        self.room[self.at..self.at + bytes.len()].copy_from_slice(bytes);
        self.at += bytes.len();
    }
}

/// The unread rest of a packed row, and whatever follows it in its arena.
#[derive(Clone, Copy)]
pub(super) struct PackedRow<'a>(pub &'a [u8]);

impl<'a> PackedRow<'a> {
    /// The bytes of just this row, which has so many `columns`.
    pub fn whole(mut self, columns: usize) -> &'a [u8] {
        let start = self.0;
        self.origin(0);
        [1, 1]
            .into_iter()
            .chain(std::iter::repeat_n(4, columns))
            .for_each(|size| _ = self.next(size));
        &start[..start.len() - self.0.len()]
    }

    pub fn ins_id(mut self) -> &'a [u8] {
        self.origin(0);
        self.next(1).0
    }

    #[inline(always)]
    fn origin(&mut self, number: u64) -> Origin {
        Origin {
            file: u32::from_le_bytes(self.array()),
            line: u64::from_le_bytes(self.array()),
            number,
        }
    }

    /// Takes the next text or slot, whose values have `size` bytes, or twice that if wide.
    #[inline(always)]
    fn next(&mut self, size: usize) -> (&'a [u8], bool) {
        let [head] = self.array();
        let count = if head & LONG == LONG {
            u32::from_le_bytes(self.array()) as usize
        } else {
            (head & LONG).into()
        };
        let wide = head & WIDE != 0;
        (self.take(count * (size << u8::from(wide))), wide)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).as_chunks().0[0]
    }

    #[inline(always)]
    fn take(&mut self, count: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(count);
        taken
    }
}

/// What a batch is to be filled with.
pub(super) struct UnpackOptions<'a> {
    /// Whether to fill in the instance ids, and the contents.
    pub texts: [bool; 2],
    /// The number of the batch's first row.
    pub first_number: u64,
    /// The columns that come from each row's donor, in ascending order.
    pub permuted: &'a [usize],
}

/// Appends the rows. Each comes with its donor for `slots_shuffle`.
pub(super) fn unpack<'a>(
    mut rows: impl Iterator<Item = [PackedRow<'a>; 2]>,
    wanted: &UnpackOptions<'_>,
    batch: &mut Batch,
) {
    loop {
        let (mut own, mut donors, mut count) = ([PackedRow(&[]); TILE], [PackedRow(&[]); TILE], 0);
        for (place, row) in (0..TILE).zip(&mut rows) {
            ([own[place], donors[place]], count) = (row, place + 1);
        }
        if count == 0 {
            return;
        }
        let (own, donors) =
            (&mut own[..count], &mut donors[..if wanted.permuted.is_empty() { 0 } else { count }]);
        let numbers = wanted.first_number + batch.rows() as u64..;
        batch.origins.extend(own.iter_mut().zip(numbers).map(|(row, number)| row.origin(number)));
        let texts: [&mut Texts; 2] = [&mut batch.ins_ids, &mut batch.contents];
        for (texts, wanted) in texts.into_iter().zip(wanted.texts) {
            for (text, _) in own.iter_mut().map(|row| row.next(1)) {
                if wanted {
                    texts.push(text);
                }
            }
        }
        donors.iter_mut().for_each(|row| _ = (row.origin(0), row.next(1), row.next(1)));
        for (index, column) in batch.columns.iter_mut().enumerate() {
            let (from, other) = match wanted.permuted.binary_search(&index) {
                Ok(_) => (&mut *donors, &mut *own),
                Err(_) => (&mut *own, &mut *donors),
            };
            from.iter_mut().for_each(|row| append(column, row.next(4)));
            other.iter_mut().for_each(|row| _ = row.next(4));
        }
    }
}

#[inline(always)]
fn append(column: &mut Tensor, (bytes, wide): (&[u8], bool)) {
    let narrow = bytes.as_chunks().0;
    match (column.dtype(), narrow) {
        (Dtype::F32, _) => {
            column.floats_mut().extend(narrow.iter().copied().map(f32::from_le_bytes))
        }
        (_, [id]) => column.ids_mut().push(u32::from_le_bytes(*id).into()),
        _ if wide => {
            column.ids_mut().extend(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes))
        }
        _ => column.ids_mut().extend(narrow.iter().map(|id| u64::from(u32::from_le_bytes(*id)))),
    }
    column.end_row();
}
