//! Characters that pass for plain ones, or for none, and come with text pasted from a page or a chat.

/// The plain text that `c` looks like, if it is such a character.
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
    let (what, cure) = match plain(c).unwrap_or_default() {
        "" => ("an invisible character".to_owned(), "remove it".to_owned()),
        " " => (
            "a no-break or other special space".to_owned(),
            "type a plain space, or remove it".to_owned(),
        ),
        plain => (format!("the character {c}"), format!("type a plain {plain} in its place")),
    };
    format!("there is {what} (U+{:04X}); {cure}", u32::from(c))
}

/// A line to go under an error about `text`, if that has a character which cannot be seen.
pub(super) fn note(text: &str) -> String {
    let unseen = text.chars().find(|c| matches!(plain(*c), Some("" | " ")));
    unseen.map(|c| format!("\nnote: {}", advice(c))).unwrap_or_default()
}
