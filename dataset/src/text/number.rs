//! Decimal numbers, read eight digits at a time.
//!
//! The `leading_*` functions take the common spellings from the front of a fixed window, with no
//! branch on a number's length. They return `None` for anything else, which the caller then
//! gives to a general parser.

/// The bytes that a `leading_*` function may look at.
pub(crate) const WINDOW: usize = 32;

pub(crate) const POWERS_OF_TEN: [u64; 9] =
    [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];

/// The value and the count of the digits at `window[at..]`, of which it reads up to eight.
#[inline(always)]
fn eight_digits(window: &[u8; WINDOW], at: usize) -> (u64, usize) {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let word = window[at..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    let digits = word ^ (ONES * 0x30);
    // A byte above 9 gets its top bit set. Carries only spoil the bytes after the first such one.
    let others = (digits.wrapping_add(ONES * 0x76) | digits) & (ONES * 0x80);
    let count = others.trailing_zeros() as usize / 8;
    let digits = digits.unbounded_shl(64 - 8 * count as u32);
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
    let quads = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
    (quads.wrapping_mul(10_000 << 32 | 1) >> 32, count)
}

/// The unsigned integer at the front of `window`, and its length.
#[inline(always)]
pub(crate) fn leading_id(window: &[u8; WINDOW]) -> Option<(u64, usize)> {
    let (high, count) = eight_digits(window, 0);
    if count < 8 {
        return (count > 0).then_some((high, count));
    }
    let (middle, count) = eight_digits(window, 8);
    let value = high * POWERS_OF_TEN[count] + middle;
    if count < 8 {
        return Some((value, 8 + count));
    }
    let (low, count) = eight_digits(window, 16);
    Some((value.checked_mul(POWERS_OF_TEN[count])?.checked_add(low)?, 16 + count))
}

/// The correctly rounded `[-]digits[.digits]` at the front of `window`, and its length.
#[inline(always)]
pub(crate) fn leading_float(window: &[u8; WINDOW]) -> Option<(f32, usize)> {
    // This is a branch so that, where signs are rare, reading the digits does not wait for it.
    if window[0] == b'-' {
        unsigned_float(window, 1).map(|(value, length)| (-value, length))
    } else {
        unsigned_float(window, 0)
    }
}

#[inline(always)]
fn unsigned_float(window: &[u8; WINDOW], start: usize) -> Option<(f32, usize)> {
    if window[start].is_ascii_digit() && window[start + 1] == b'.' {
        return with_fraction(window, u64::from(window[start] - b'0'), start + 2);
    }
    match eight_digits(window, start) {
        (_, 0 | 8) => None,
        (whole, count) if window[start + count] == b'.' => {
            with_fraction(window, whole, start + count + 1)
        }
        (whole, count) => Some((whole as i32 as f32, start + count)),
    }
}

/// Both operands of each division are exact, so its quotient is correctly rounded.
#[inline(always)]
fn with_fraction(window: &[u8; WINDOW], whole: u64, at: usize) -> Option<(f32, usize)> {
    let (fraction, count) = eight_digits(window, at);
    let (mut digits, mut divisor, mut end) =
        (whole * POWERS_OF_TEN[count] + fraction, POWERS_OF_TEN[count], at + count);
    if count < 8 && digits <= 1 << 24 {
        return Some((digits as i32 as f32 / divisor as i32 as f32, end));
    }
    if count == 8 {
        let (fraction, count) = eight_digits(window, end);
        digits = digits
            .checked_mul(POWERS_OF_TEN[count])?
            .checked_add(fraction)
            .filter(|all| *all < 1 << 53)?;
        (end, divisor) = (end + count, divisor * POWERS_OF_TEN[count]);
    }
    // Rounding a second time, to f32, can only go wrong exactly between two floats.
    let value = digits as i64 as f64 / divisor as i64 as f64;
    (value.to_bits() & 0x1FFF_FFFF != 0x1000_0000).then_some((value as f32, end))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(text: &str, filler: u8) -> [u8; WINDOW] {
        let mut window = [filler; WINDOW];
        window[..text.len()].copy_from_slice(text.as_bytes());
        window[text.len()] = b' ';
        window
    }

    #[test]
    fn ids_of_every_length_match_std() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let text: String = (0..rng.usize(1..=23)).map(|_| rng.digit(10)).collect();
            let expected = text.parse::<u64>().ok().map(|id| (id, text.len()));
            assert_eq!(leading_id(&window(&text, rng.u8(..))), expected, "{text}");
        }
        assert_eq!(leading_id(&window("18446744073709551615", 0)), Some((u64::MAX, 20)));
        assert_eq!(leading_id(&window("18446744073709551616", 0)), None);
        assert_eq!(leading_id(&window("x1", 0)), None);
    }

    #[test]
    fn floats_have_the_same_bits_as_std() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut taken = 0;
        for _ in 0..200_000 {
            let sign = ["", "-"][rng.usize(..2)];
            let whole: String = (0..rng.usize(1..=8)).map(|_| rng.digit(10)).collect();
            let fraction: String = (0..rng.usize(0..=16)).map(|_| rng.digit(10)).collect();
            let text = format!(
                "{sign}{whole}{}{fraction}",
                if fraction.is_empty() && rng.bool() { "" } else { "." }
            );
            if let Some((value, length)) = leading_float(&window(&text, rng.u8(..))) {
                assert_eq!(
                    (value.to_bits(), length),
                    (text.parse::<f32>().unwrap().to_bits(), text.len()),
                    "{text}"
                );
                taken += 1;
            }
        }
        assert!(taken > 100_000, "the fast path took only {taken}");
        // Exactly between two floats, and so left to the general parser.
        assert_eq!(leading_float(&window("8388608.5", 0)), None);
    }
}
