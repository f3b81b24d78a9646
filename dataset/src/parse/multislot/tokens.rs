//! Reading lists of ids with vector instructions.
//!
//! Where rows have different counts, they cannot be read side by side. So each row is split at its
//! spaces, 64 bytes at a time, and all of its tokens are read as ids, four at a time. A slot then
//! only copies as many as its count says.

use std::arch::x86_64::{__m256i, _MM_HINT_T1};

use pulp::cast;
use pulp::x86::V3;

use super::Lines;
use crate::parse::numbers::PerRow;
use crate::parse::simd::with_avx2;
use crate::text::{WINDOW, leading_id};

/// The value of a token that is not a plainly written id. The id itself takes the slow path.
const OTHER: u64 = u64::MAX;
/// Tokens take up to six times the memory of their text.
const MOST_BYTES: usize = 32 << 20;
/// A list up to this long is copied at a fixed length, which needs no branch.
pub(super) const SHORT_LIST: usize = 16;

/// The tokens of a tile's rows, from where each row stood when they were split.
#[derive(Default)]
pub(super) struct Tokens {
    /// For each row, the offset before its first token, and then that of each token's end.
    ends: Vec<u32>,
    /// The id of the token with each end.
    values: Vec<u64>,
    rows: PerRow<Cursor>,
}

/// Places in a row's tokens.
#[derive(Clone, Copy, Default)]
struct Cursor {
    next: usize,
    /// No token from `next` up to here is `OTHER`.
    plain_until: usize,
    /// Nor is any from here on.
    plain_from: usize,
    end: usize,
}

impl Tokens {
    /// Returns false if this processor or this tile does not suit.
    pub fn split(&mut self, lines: &Lines<'_>) -> bool {
        lines.bytes_left() <= MOST_BYTES
            && with_avx2(
                #[inline(always)]
                |simd| {
                    let mut first = 0;
                    for row in 0..lines.len {
                        let text = lines.starts[row] as usize..lines.ends[row] as usize;
                        self.ends.resize(self.ends.len().max(first + text.len() + 80), 0);
                        let count = find_ends(simd, lines.text, text, &mut self.ends[first..]);
                        let end = first + 1 + count;
                        self.values.resize(self.values.len().max(end + SHORT_LIST), 0);
                        let values = &mut self.values[first + 1..][..count.next_multiple_of(4)];
                        read_ids(simd, lines.text, &self.ends[first..], values);
                        let has_other = |group: &[u64]| {
                            group.iter().fold(false, |any, it| any | (*it == OTHER))
                        };
                        let groups = values[..count]
                            .chunks(16)
                            .rposition(has_other)
                            .map_or(0, |last| last + 1);
                        let plain_from = first + 1 + 16 * groups;
                        self.rows[row] =
                            Cursor { next: first + 1, plain_until: 0, plain_from, end };
                        first = end;
                    }
                    true
                },
            )
    }

    /// Takes a count and that many ids from a row, if all are plainly written. Returns the count,
    /// and at least `SHORT_LIST` values that start with the ids.
    #[inline(always)]
    pub fn take_list(&mut self, row: usize, start: &mut u32) -> Option<(usize, &[u64])> {
        let Cursor { next, plain_until, plain_from, end } = &mut self.rows[row];
        // Other slots have been read from the text meanwhile.
        while *next < *end && self.ends[*next] < *start {
            *next += 1;
        }
        if *plain_until <= *next {
            let other = (*next..*end.min(plain_from)).find(|at| self.values[*at] == OTHER);
            *plain_until = other.unwrap_or(*end);
        }
        let (first, count) = (*next + 1, self.values[*next]);
        let is_in_step = self.ends[*next - 1].wrapping_add(1) == *start;
        if !is_in_step || count >= (*plain_until - *next) as u64 {
            return None;
        }
        *next = first + count as usize;
        *start = self.ends[*next - 1] + 1;
        Some((count as usize, &self.values[first..]))
    }
}

/// Writes the offset before the row, those of its spaces, and that of its end. Returns the number
/// of tokens. At least three valid offsets follow.
#[inline(always)]
fn find_ends(simd: V3, text: &[u8], row: std::ops::Range<usize>, ends: &mut [u32]) -> usize {
    let spaces_in = |bytes: [u8; 32]| {
        let spaces = simd.avx2._mm256_cmpeq_epi8(cast(bytes), cast([b' '; 32]));
        u64::from(simd.avx2._mm256_movemask_epi8(spaces).cast_unsigned())
    };
    ends[0] = (row.start as u32).wrapping_sub(1);
    let mut count = 1;
    for at in row.clone().step_by(64) {
        simd.sse._mm_prefetch::<_MM_HINT_T1>(text.as_ptr().wrapping_add(at + 4096).cast());
        let halves = text[at..at + 64].as_chunks().0;
        let within = u64::MAX >> (64 - (row.end - at).min(64));
        let mut spaces = (spaces_in(halves[0]) | spaces_in(halves[1]) << 32) & within;
        let mut written = count;
        count += spaces.count_ones() as usize;
        // Offsets beyond the last space are overwritten by the next round.
        loop {
            for end in &mut ends[written..written + 6] {
                *end = at as u32 + spaces.trailing_zeros();
                spaces &= spaces.wrapping_sub(1);
            }
            if spaces == 0 {
                break;
            }
            written += 6;
        }
    }
    ends[count..count + 4].fill(row.end as u32);
    if row.is_empty() { 0 } else { count }
}

/// Fills `values` with the ids of the tokens between `ends`.
#[inline(always)]
fn read_ids(simd: V3, text: &[u8], ends: &[u32], values: &mut [u64]) {
    let V3 { avx, avx2, .. } = simd;
    let each = |value: i64| avx._mm256_set1_epi64x(value);
    for (group, values) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let at = &ends[4 * group..4 * group + 5];
        let [a, b, c, d] = [
            quads(simd, text, at[0], at[1]),
            quads(simd, text, at[1], at[2]),
            quads(simd, text, at[2], at[3]),
            quads(simd, text, at[3], at[4]),
        ];
        let (first, second) = (sixteens(simd, a.0, b.0), sixteens(simd, c.0, d.0));
        let high = avx2._mm256_permute2x128_si256::<0x20>(first, second);
        let low = avx2._mm256_permute2x128_si256::<0x31>(first, second);
        const UNIT: u64 = 10_u64.pow(16);
        let upper = avx2._mm256_mul_epu32(high, each(UNIT as i64 >> 32));
        let lower = avx2._mm256_add_epi64(avx2._mm256_mul_epu32(high, each(UNIT as i64)), low);
        let ids = avx2._mm256_add_epi64(avx2._mm256_slli_epi64::<32>(upper), lower);
        // A comparison gives -1 for true.
        let carry = avx2._mm256_cmpgt_epi64(low, each((u64::MAX % UNIT) as i64));
        let high = avx2._mm256_sub_epi64(high, carry);
        let overflows = avx2._mm256_cmpgt_epi64(high, each((u64::MAX / UNIT) as i64));
        let others = avx2._mm256_or_si256(overflows, cast([a.1, b.1, c.1, d.1]));
        *values = cast(avx2._mm256_or_si256(ids, others));
    }
    // At the very start of the text, no whole window ends with a token.
    for (value, at) in values.iter_mut().zip(ends.windows(2)).take_while(|(_, at)| at[1] < 32) {
        let start = at[0].wrapping_add(1) as usize;
        let id = text[start..].first_chunk::<WINDOW>().and_then(leading_id);
        *value = id.filter(|(_, length)| start + length == at[1] as usize).map_or(OTHER, |id| id.0);
    }
}

/// The token after the offset `before`, as eight numbers of four digits. Also returns `OTHER` if it
/// is not all digits, and else 0.
#[inline(always)]
fn quads(V3 { avx, avx2, .. }: V3, text: &[u8], before: u32, end: u32) -> (__m256i, u64) {
    const MASKS: [[u8; 32]; 2] = [[0; 32], [0xFF; 32]];
    let window = |bytes: &[u8], at: usize| cast::<[u8; 32], _>(bytes[at..at + 32].as_chunks().0[0]);
    let length = end.wrapping_sub(before).wrapping_sub(1);
    let digits = window(text, end.saturating_sub(32) as usize);
    let digits = avx2._mm256_xor_si256(digits, cast([b'0'; 32]));
    let digits = avx2._mm256_and_si256(digits, window(MASKS.as_flattened(), length as usize % 32));
    // A byte above 9 gets its top bit set.
    let others = avx2._mm256_movemask_epi8(avx2._mm256_adds_epu8(digits, cast([0x76_u8; 32])));
    let pairs = avx2._mm256_maddubs_epi16(digits, avx._mm256_set1_epi16(1 << 8 | 10));
    let quads = avx2._mm256_madd_epi16(pairs, avx._mm256_set1_epi32(1 << 16 | 100));
    (quads, u64::from((others != 0) | !(1..32).contains(&length)) * OTHER)
}

/// The upper sixteen digits of two tokens, and then their lower sixteen.
#[inline(always)]
fn sixteens(V3 { avx, avx2, .. }: V3, first: __m256i, second: __m256i) -> __m256i {
    let both = avx2._mm256_packus_epi32(first, second);
    let eights = avx2._mm256_madd_epi16(both, avx._mm256_set1_epi32(1 << 16 | 10_000));
    let upper = avx2._mm256_mul_epu32(eights, avx._mm256_set1_epi64x(100_000_000));
    avx2._mm256_add_epi64(upper, avx2._mm256_srli_epi64::<32>(eights))
}
