//! Run-time choice of vector instructions, and loops over short rows that compile to them.

/// The vector instructions that kernels use on this processor.
pub fn vector_instructions() -> &'static str {
    match pulp::Arch::new() {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V3(_) => "AVX2 and FMA",
        #[cfg(target_arch = "aarch64")]
        pulp::Arch::Neon(_) => "NEON",
        _ => "no vector extensions, which is several times slower",
    }
}

/// Runs `kernel`, compiled for the best instructions that this processor has. Mark the closure
/// `#[inline(always)]`, or it is compiled once, for the baseline.
#[inline(always)]
pub(crate) fn vectorized<R>(kernel: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(kernel)
}

/// Evaluates `$body` with `$width` as a constant if it is a small power of two, so that the
/// loops over a table's row vanish.
macro_rules! specialize_width {
    ($width:ident => $body:expr) => {
        $crate::device::simd::specialize_width!($width in [1, 2, 4, 8, 16] => $body)
    };
    ($width:ident in [$($constant:literal),*] => $body:expr) => {
        match $width {
            $($constant => {
                let $width: usize = $constant;
                $body
            })*
            _ => $body,
        }
    };
}
pub(crate) use specialize_width;

/// Calls `each` on pairs of elements, in groups of 8, 4, 2 and 1. Unlike a plain loop, this has no
/// set-up cost, which on a row of ten floats would be most of the time.
#[inline(always)]
pub(crate) fn zip_row(to: &mut [f32], from: &[f32], each: impl Fn(f32, f32) -> f32) {
    #[inline(always)]
    fn groups<'t, 'f, const N: usize>(
        (to, from): (&'t mut [f32], &'f [f32]),
        each: &impl Fn(f32, f32) -> f32,
    ) -> (&'t mut [f32], &'f [f32]) {
        let (mut to, mut from) = (to, from);
        while to.len() >= N {
            let ((head, rest), (source, source_rest)) = (to.split_at_mut(N), from.split_at(N));
            let group: [f32; N] = std::array::from_fn(|lane| each(head[lane], source[lane]));
            head.copy_from_slice(&group);
            (to, from) = (rest, source_rest);
            if N < 8 {
                break;
            }
        }
        (to, from)
    }
    let from = &from[..to.len()];
    groups::<1>(groups::<2>(groups::<4>(groups::<8>((to, from), &each), &each), &each), &each);
}

/// `to += from`, for whole buffers.
pub(crate) fn add_to(to: &mut [f32], from: &[f32]) {
    vectorized(
        #[inline(always)]
        || to.iter_mut().zip(from).for_each(|(to, from)| *to += from),
    );
}

/// Asks for the cache lines of `len` floats, which need not exist. Beyond the first few, the
/// processor's own prefetcher takes over.
#[inline(always)]
pub(crate) fn prefetch_row(floats: &[f32], start: usize, len: usize) {
    let len = len.min(128);
    (0..len.div_ceil(16)).for_each(|line| prefetch(floats, start + 16 * line));
    prefetch(floats, start + len - 1);
}

/// Asks for the cache line of `values[at]`, which need not exist. It goes to the second-level cache,
/// which can wait for more lines at a time than the first.
#[inline(always)]
pub(crate) fn prefetch<T>(values: &[T], at: usize) {
    let address = values.as_ptr().wrapping_add(at);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults, whatever the address; x86-64 always has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
