//! Unicode characters that are invisible or look like ASCII, as come with text pasted from the web.

/// The ASCII text that `c` is mistaken for, or `None` for an ordinary character.
pub(super) fn plain(c: char) -> Option<&'static str> {
    match c {
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}' => {
            Some("")
        }
        '“' | '”' | '„' => Some("\""),
        '‘' | '’' => Some("'"),
        '−' | '–' | '‑' => Some("-"),
        '，' => Some(","),
        '＝' => Some("="),
        _ if c.is_whitespace() && !c.is_ascii() => Some(" "),
        _ => None,
    }
}

/// Names the character, and says what to do about it.
pub(super) fn advice(c: char) -> String {
    let code = format!("U+{:04X}", u32::from(c));
    match plain(c).unwrap_or_default() {
        "" => format!("there is an invisible character ({code}); remove it"),
        " " => format!(
            "there is a no-break or other special space ({code}); type a plain space, or remove it"
        ),
        plain => format!("there is the character {c} ({code}); type a plain {plain} in its place"),
    }
}

/// A line to go under an error about `text`, if that has a character which cannot be seen.
pub(super) fn note(text: &str) -> String {
    let unseen = text.chars().find(|c| matches!(plain(*c), Some("" | " ")));
    unseen.map(|c| format!("\nnote: {}", advice(c))).unwrap_or_default()
}
