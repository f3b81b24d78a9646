//! Products in bfloat16, with AVX-512's `vdpbf16ps`.
//!
//! That instruction takes two factors from each 32-bit lane, and adds both products to an `f32`.
//! So a matrix is rounded into one of half the depth, whose `f32`s each hold the bits of such a
//! pair. Packing only moves those bits, and so works as it does for real `f32`s.

use std::arch::x86_64::{
    __m512bh, _mm512_cvtne2ps_pbh, _mm512_dpbf16_ps, _mm512_permutexvar_epi16,
};
use std::mem::transmute;

use pulp::x86::V4;
use pulp::{Simd, cast, f32x16};

use super::Matrix;
use super::tile::Isa;

const LANES: usize = 16;

/// A proof that the processor has AVX-512 BF16.
#[derive(Clone, Copy)]
pub(super) struct Avx512Bf16(V4);

impl Isa for Avx512Bf16 {
    type Simd = V4;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn mul_add(self, a: f32x16, b: f32x16, sum: f32x16) -> f32x16 {
        // SAFETY: `self` proves the instruction, and any 64 bytes are a valid `__m512bh`.
        unsafe {
            let (a, b) = (transmute::<f32x16, __m512bh>(a), transmute::<f32x16, __m512bh>(b));
            cast(_mm512_dpbf16_ps(cast(sum), a, b))
        }
    }

    #[inline(always)]
    fn vectorize(self, kernel: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
        #[target_feature(enable = "bmi1,bmi2,lzcnt,popcnt")]
        fn with_features(kernel: impl FnOnce()) {
            kernel()
        }
        // SAFETY: `self` proves AVX-512 BF16, and its `V4` the rest.
        unsafe { with_features(kernel) }
    }
}

impl Avx512Bf16 {
    pub fn new() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// Rounds a matrix into `memory`, with each two columns in one. An odd one is paired with zero.
    pub fn round<'a>(self, from: Matrix<'_>, memory: &'a mut Vec<f32>) -> Matrix<'a> {
        let Matrix { values, rows, columns, transposed } = from;
        let len = rows * columns.div_ceil(2);
        memory.resize(memory.len().max(len), 0.0);
        let to = &mut memory[..len];
        self.vectorize(
            #[inline(always)]
            || {
                if len > 0 && transposed {
                    for (to, both) in to.chunks_exact_mut(rows).zip(values.chunks(2 * rows)) {
                        self.pair_lines(to, both.split_at(rows));
                    }
                } else if len > 0 {
                    let lines = to.chunks_exact_mut(columns.div_ceil(2));
                    for (to, line) in lines.zip(values.chunks_exact(columns)) {
                        self.pair_neighbours(to, line);
                    }
                }
            },
        );
        Matrix { values: to, columns: columns.div_ceil(2), rows, transposed }
    }

    #[inline(always)]
    fn pair_neighbours(self, to: &mut [f32], line: &[f32]) {
        for (index, to) in to.chunks_mut(LANES).enumerate() {
            let (low, high) = (self.load(line, 2 * index), self.load(line, 2 * index + 1));
            self.store(to, self.round_vectors(low, high));
        }
    }

    #[inline(always)]
    fn pair_lines(self, to: &mut [f32], (even, odd): (&[f32], &[f32])) {
        let order: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * LANES) as u16);
        for (index, to) in to.chunks_mut(LANES).enumerate() {
            let halves = self.round_vectors(self.load(even, index), self.load(odd, index));
            // SAFETY: `self` proves the instruction.
            self.store(to, cast(unsafe { _mm512_permutexvar_epi16(cast(order), cast(halves)) }));
        }
    }

    /// The bits of 32 bfloat16s, each rounded to the nearest, and to even in a tie.
    #[inline(always)]
    fn round_vectors(self, low: f32x16, high: f32x16) -> f32x16 {
        // SAFETY: `self` proves the instruction, and any 64 bytes are a valid `f32x16`.
        unsafe { transmute::<__m512bh, f32x16>(_mm512_cvtne2ps_pbh(cast(high), cast(low))) }
    }

    /// The line's vector of this index, with zeros beyond the line's end.
    #[inline(always)]
    fn load(self, line: &[f32], index: usize) -> f32x16 {
        let rest = line.get(index * LANES..).unwrap_or_default();
        match rest.first_chunk::<LANES>() {
            Some(whole) => cast(*whole),
            None => self.0.partial_load_f32s(rest),
        }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32], vector: f32x16) {
        match to.first_chunk_mut::<LANES>() {
            Some(whole) => *whole = cast(vector),
            None => self.0.partial_store_f32s(to, vector),
        }
    }
}
