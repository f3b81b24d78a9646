//! The ways in which people and their programs write a value.

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Above this an `f64` skips whole numbers, so an id that has been through one may be rounded.
pub(crate) const EXACT_IN_A_FLOAT: u64 = 1 << 53;
pub(crate) const ROUNDED_ID: &str = "a spreadsheet or a float has rounded this id and lost its last digits; export the column again, as text";

/// Whether `text` is one of the usual markers for a missing value.
pub(crate) fn is_missing(text: &[u8]) -> bool {
    const MARKS: [&[u8]; 9] =
        [b"", b"?", b"na", b"n/a", b"#n/a", b"<na>", b"null", b"none", br"\n"];
    text.len() <= 4 && MARKS.iter().any(|mark| text.eq_ignore_ascii_case(mark))
}

/// `260.0` as `260`, and any other text as it is.
#[inline]
pub(crate) fn without_zero_fraction(text: &[u8]) -> &[u8] {
    if !matches!(text, [_, .., b'.' | b'0', b'0']) {
        return text;
    }
    let zeros = text.iter().rev().take_while(|byte| **byte == b'0').count();
    match &text[..text.len() - zeros] {
        [whole @ .., b'.'] if is_integer(whole) => whole,
        _ => text,
    }
}

/// Digits, with or without a minus sign.
pub(crate) fn is_integer(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// Whether `text` is a long whole number as spreadsheets shorten it, such as `1.53e+19`.
#[inline]
pub(crate) fn is_rounded_id(text: &[u8]) -> bool {
    let [mantissa @ .., b'e' | b'E', b'+', tens @ b'1'..=b'9', ones @ b'0'..=b'9'] = text else {
        return false;
    };
    let is_mantissa = match mantissa.strip_prefix(b"-").unwrap_or(mantissa) {
        [b'1'..=b'9'] => true,
        [b'1'..=b'9', b'.' | b',', rest @ ..] => rest.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    is_mantissa && [*tens, *ones] > *b"10"
}

/// Parses a whole token as an id. As in C's `strtoull`, `-1` is 2^64 - 1.
pub(crate) fn parse_id(text: &[u8]) -> Option<u64> {
    let plain = |text: &[u8]| {
        let text = str::from_utf8(text).ok()?;
        text.parse::<u64>().ok().or_else(|| text.parse::<i64>().ok().map(i64::cast_unsigned))
    };
    // A long `digits.0` is trusted only if no `f64` prints that way, either exactly or shortened.
    let never_a_float =
        |id: &u64| !id.is_multiple_of(100) && 64 - id.leading_zeros() - id.trailing_zeros() > 53;
    let as_float = || whole_number(fast_float2::parse(text).ok()?).map(i64::cast_unsigned);
    let exact = plain(text).or_else(|| plain(without_zero_fraction(text)).filter(never_a_float));
    if exact.is_some() || is_rounded_id(text) { exact } else { as_float() }
}

/// Like [`parse_id`], but refuses a minus sign.
pub(crate) fn parse_unsigned(text: &[u8]) -> Option<u64> {
    if text.starts_with(b"-") { None } else { parse_id(text) }
}

/// A float as the whole number that it is exactly.
fn whole_number(number: f64) -> Option<i64> {
    (number.fract() == 0.0 && number.abs() < EXACT_IN_A_FLOAT as f64).then_some(number as i64)
}

/// A number, or a truth value as 1 or 0.
pub(crate) fn parse_float(text: &[u8]) -> Option<f32> {
    let truth = || [b"false", &b"true"[..]].iter().position(|word| text.eq_ignore_ascii_case(word));
    fast_float2::parse(text).ok().or_else(|| truth().map(|truth| truth as f32))
}

/// 1 stays 1; 0 and -1 become 0.
pub(crate) fn binary_label(number: f32) -> Option<f32> {
    [1.0, 0.0, -1.0].contains(&number).then_some(f32::from(number == 1.0))
}

/// A yes or a no in any of its usual spellings.
pub(crate) fn parse_label(text: &[u8]) -> Option<f32> {
    let answer = || [b"no", &b"yes"[..]].iter().position(|word| text.eq_ignore_ascii_case(word));
    parse_float(text).and_then(binary_label).or_else(|| answer().map(|answer| answer as f32))
}

/// Strips a final `.` or `.0` from a label, which some exports add.
pub(crate) fn label_core(text: &[u8]) -> &[u8] {
    without_zero_fraction(text.strip_suffix(b".").unwrap_or(text))
}

/// Whether `text` is a number such as `0,5` or `-1,5e-3`.
pub(crate) fn has_decimal_comma(text: &[u8]) -> bool {
    let Some(comma) = memchr::memchr(b',', text) else { return false };
    let fraction = &text[comma + 1..];
    is_integer(&text[..comma])
        && fraction.first().is_some_and(u8::is_ascii_digit)
        && !fraction.contains(&b'.')
        && fast_float2::parse::<f32, _>(fraction).is_ok()
}

/// Whether the names that are not empty are 0, 1, 2 and so on, as in a data frame without names.
pub(crate) fn counts_from_zero(names: impl Iterator<Item = impl AsRef<[u8]>>) -> bool {
    let names = names.filter(|name| !name.as_ref().is_empty());
    names.zip(0..).all(|(name, n)| name.as_ref() == n.to_string().as_bytes())
}

/// The values of a cell that holds several, as in `3|4` or `['a', 'b']`.
pub(crate) fn list_items(cell: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (inside, bracketed) = match cell.trim_ascii() {
        [b'[', inside @ .., b']'] => (inside.trim_ascii(), true),
        cell => (cell, false),
    };
    let items = inside.split(move |byte| *byte == separator).map(<[u8]>::trim_ascii);
    let is_value =
        move |item: &&[u8]| !(inside.is_empty() || (separator == b' ' && item.is_empty()));
    items.filter(is_value).map(move |item| match item {
        [b'\'', text @ .., b'\''] | [b'"', text @ .., b'"'] if bracketed => text,
        _ => item,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_exact_or_refused() {
        for (text, id) in [
            ("-1", Some(u64::MAX)),
            ("+007", Some(7)),
            ("260.0", Some(260)),
            ("2.6e2", Some(260)),
            ("18446744073709551615", Some(u64::MAX)),
            ("18446744073709551616", None),
            ("15300000000000000000.0", None),
            ("9139164268605729792.0", None),
            ("9139164268605729673.0", Some(9_139_164_268_605_729_673)),
            ("1.53e+19", None),
            ("1.23457E+11", None),
            ("2.5", None),
            ("", None),
        ] {
            assert_eq!(parse_id(text.as_bytes()), id, "{text}");
        }
    }

    #[test]
    fn only_whole_numbers_lose_their_fraction() {
        let strip = |text: &'static str| str::from_utf8(without_zero_fraction(text.as_bytes()));
        assert_eq!([strip("260.0"), strip("-3.000"), strip("0.0")], [Ok("260"), Ok("-3"), Ok("0")]);
        for same in ["2600", "2.50", "v1.0", "1.0.0", ".0", "00"] {
            assert_eq!(strip(same), Ok(same));
        }
    }

    #[test]
    fn hexadecimal_categories_are_no_rounded_ids() {
        assert!(is_rounded_id(b"1E+19") && is_rounded_id(b"1,53e+19"));
        assert!(
            ![&b"1234e567"[..], b"1e19", b"2.6e+02", b"size+19"].into_iter().any(is_rounded_id)
        );
    }
}
