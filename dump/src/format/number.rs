//! Numbers as text. Each function writes at the front of `out`, may overwrite the rest of it,
//! and returns the length.

use std::hint::select_unpredictable;
use std::io::Write;

/// The bytes of `out` that any function here may need. [`fixed`] needs its decimals on top.
pub(crate) const MAX_LEN: usize = 48;

/// `POWERS[k + BIAS]` is 10^k, exactly for k from 0 to 22.
const BIAS: i32 = 46;
const POWERS: [f64; 100] = {
    let mut powers = [1.0; 100];
    let mut k = 1;
    while BIAS as usize + k < powers.len() {
        powers[BIAS as usize + k] = 10.0 * powers[BIAS as usize + k - 1];
        if k <= BIAS as usize {
            powers[BIAS as usize - k] = 1.0 / powers[BIAS as usize + k];
        }
        k += 1;
    }
    powers
};

/// The three digits of each number below 1000, first digit in the lowest byte.
const TRIPLES: [u32; 1000] = {
    let mut triples = [0; 1000];
    let mut n = 0;
    while n < 1000 {
        triples[n as usize] = (n / 100) | ((n / 10 % 10) << 8) | ((n % 10) << 16);
        n += 1;
    }
    triples
};

#[inline(always)]
fn power(k: i32) -> f64 {
    POWERS[(k + BIAS) as usize]
}

#[inline(always)]
fn put(out: &mut [u8], text: &[u8]) -> usize {
    out[..text.len()].copy_from_slice(text);
    text.len()
}

#[inline]
pub(crate) fn integer(out: &mut [u8], value: u64) -> usize {
    put(out, itoa::Buffer::new().format(value).as_bytes())
}

#[cold]
fn not_finite(out: &mut [u8], x: f32) -> usize {
    let sign = put(out, if x.is_sign_negative() { b"-" } else { b"" });
    sign + put(&mut out[sign..], if x.is_nan() { b"nan" } else { b"inf" })
}

/// C's `%g`: six significant digits, correctly rounded, without trailing zeros.
#[inline(always)]
pub(crate) fn general(out: &mut [u8], x: f32) -> usize {
    if !x.is_finite() {
        return not_finite(out, x);
    }
    let sign = usize::from(x.is_sign_negative());
    out[0] = b'-';
    let out = &mut out[sign..][..32];
    if x == 0.0 {
        out[0] = b'0';
        return sign + 1;
    }
    let (rounded, exponent) = six_digits(x.abs());
    let digits =
        u64::from(TRIPLES[rounded / 1000 % 1000]) | (u64::from(TRIPLES[rounded % 1000]) << 24);
    let count = 8 - digits.leading_zeros() as usize / 8;
    let text = digits | 0x3030_3030_3030;

    // 0.00ddd and dd.ddd take the same three stores at different offsets, which avoids a branch.
    let (small, scientific) = ((-4..0).contains(&exponent), !(-4..6).contains(&exponent));
    let point = select_unpredictable(small | scientific, 1, (exponent + 1) as usize) % 8;
    let first = select_unpredictable(small, exponent.unsigned_abs() as usize + 1, 0) % 8;
    put(out, b"0.000000");
    put(&mut out[first..], &text.to_le_bytes());
    out[point] = b'.';
    put(
        &mut out[select_unpredictable(small, 16, point + 1)..],
        &(text >> (8 * point)).to_le_bytes(),
    );
    let length = select_unpredictable(
        small,
        first + count,
        select_unpredictable(count > point, count + 1, point),
    );
    if !scientific {
        return sign + length;
    }
    let (mark, size) = (if exponent < 0 { b'-' } else { b'+' }, exponent.unsigned_abs() as u8);
    sign + length + put(&mut out[length..], &[b'e', mark, b'0' + size / 10, b'0' + size % 10])
}

/// Rounds a positive `x` to `digits × 10^(exponent - 5)`, with exactly six digits.
#[inline(always)]
fn six_digits(x: f32) -> (usize, i32) {
    let wide = f64::from(x);
    // 1233 / 4096 is log10(2), which leaves the estimate right or one too low.
    let estimate = (((wide.to_bits() >> 52) as i32 - 1023) * 1233) >> 12;
    let exponent = estimate + i32::from(wide >= power(estimate + 1));
    let scaled = wide * power(5 - exponent);
    // Adding 2^52 rounds to a whole number, ties to even, and leaves it in the low bits.
    const SHIFTER: f64 = (1u64 << 52) as f64;
    let shifted = scaled + SHIFTER;
    let digits = shifted.to_bits() as u32 as usize;
    // The product is exact while the power of five fits in the 29 bits that f64 has over f32.
    // Elsewhere it is a few units in the last place off, which matters only next to a tie.
    if !(-7..=5).contains(&exponent) && ((shifted - SHIFTER) - scaled).abs() > 0.499_999 {
        return six_digits_slowly(x);
    }
    if digits == 1_000_000 { (100_000, exponent + 1) } else { (digits, exponent) }
}

#[cold]
fn six_digits_slowly(x: f32) -> (usize, i32) {
    let text = format!("{x:.5e}").replace('.', "");
    let parsed = text
        .split_once('e')
        .and_then(|(digits, exponent)| digits.parse().ok().zip(exponent.parse().ok()));
    parsed.expect("a finite float is formatted as digits and an exponent")
}

/// The fewest digits that read back to the same bits.
#[inline]
pub(crate) fn shortest(out: &mut [u8], x: f32) -> usize {
    if !x.is_finite() {
        return not_finite(out, x);
    }
    let mut buffer = zmij::Buffer::new();
    let text = buffer.format_finite(x).as_bytes();
    put(out, text.strip_suffix(b".0").unwrap_or(text))
}

/// C's `%.Nf`, except that anything below 1e-8 is `0`, as in PaddlePaddle's simple mode.
#[inline]
pub(crate) fn fixed(out: &mut [u8], x: f32, decimals: usize) -> usize {
    let size = f64::from(x.abs());
    if size < 1e-8 {
        return put(out, b"0");
    }
    if !x.is_finite() {
        return not_finite(out, x);
    }
    if decimals > 12 || size >= 1e6 {
        let (room, mut rest) = (out.len(), out);
        write!(rest, "{x:.decimals$}").expect("the caller leaves room for the largest float");
        return room - rest.len();
    }
    // This product is exact, for the same reason as in `six_digits`.
    let mut scaled = (size * power(decimals as i32)).round_ties_even() as u64;
    let sign = put(out, if x < 0.0 { b"-" } else { b"" });
    let whole = (scaled.checked_ilog10().unwrap_or(0) as usize).saturating_sub(decimals) + 1;
    let length = whole + decimals + usize::from(decimals > 0);
    for (at, byte) in out[sign..sign + length].iter_mut().enumerate().rev() {
        if at == whole {
            *byte = b'.';
        } else {
            (*byte, scaled) = (b'0' + (scaled % 10) as u8, scaled / 10);
        }
    }
    sign + length
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn c_format(format: &CStr, precision: usize, x: f32) -> String {
        let mut buffer = [0u8; 128];
        // SAFETY: the size is the buffer's, and both formats take an int and then a double.
        let length = unsafe {
            libc::snprintf(
                buffer.as_mut_ptr().cast(),
                buffer.len(),
                format.as_ptr(),
                precision as libc::c_int,
                f64::from(x),
            )
        };
        String::from_utf8_lossy(&buffer[..length as usize]).into_owned()
    }

    fn ours(write: impl Fn(&mut [u8]) -> usize, room: usize) -> String {
        let mut buffer = vec![b'?'; room];
        let length = write(&mut buffer);
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    }

    /// Random bit patterns, ties, and the neighbours of each power of ten.
    fn awkward_floats() -> impl Iterator<Item = f32> {
        let mut rng = fastrand::Rng::with_seed(5);
        let random: Vec<f32> =
            (0..100_000).map(|_| f32::from_bits(rng.u32(..))).filter(|x| !x.is_nan()).collect();
        let ties =
            (0..30_000).map(move |_| rng.u32(1..1 << 24) as f32 / 2f32.powi(rng.i32(-4..24)));
        let edges = (-45..39).flat_map(|k| [1.0, 0.999_999_5].map(|m| (m * 10f64.powi(k)) as f32));
        let edges = edges.flat_map(|x| [x.next_down(), x, x.next_up()]);
        random.into_iter().chain(ties).chain(edges).chain([
            0.0,
            -0.0,
            f32::MAX,
            f32::MIN,
            f32::INFINITY,
            f32::NAN,
        ])
    }

    #[test]
    fn general_matches_c() {
        for x in awkward_floats() {
            assert_eq!(ours(|out| general(out, x), MAX_LEN), c_format(c"%.*g", 6, x), "{x:e}");
        }
    }

    #[test]
    fn fixed_matches_c() {
        for (x, decimals) in
            awkward_floats().zip((0..16).cycle()).filter(|(x, _)| f64::from(x.abs()) >= 1e-8)
        {
            assert_eq!(
                ours(|out| fixed(out, x, decimals), MAX_LEN + decimals),
                c_format(c"%.*f", decimals, x),
                "{x:e}"
            );
        }
    }

    #[test]
    fn shortest_reads_back_to_the_same_bits() {
        for x in awkward_floats().filter(|x| !x.is_nan()) {
            assert_eq!(
                ours(|out| shortest(out, x), MAX_LEN).parse::<f32>().unwrap().to_bits(),
                x.to_bits()
            );
        }
    }
}
