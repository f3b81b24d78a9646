//! What the config sections of all crates have in common.

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::names;

/// Reads a config struct. An error carries the offending key and the nearest valid names.
pub fn from_table<T: DeserializeOwned>(table: toml::Table) -> Result<T> {
    serde_path_to_error::deserialize(table).map_err(|error| {
        let key = error.path().to_string();
        let error = Error::config(reword(error.inner().message()));
        if key == "." { error } else { error.at(key) }
    })
}

/// Rewords a serde error for a config's author, with a suggestion in place of all valid names.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let wrong = quoted.next().unwrap_or_default();
    if message.starts_with("unknown field") {
        format!("unknown key `{wrong}`; {}", names::suggest(wrong, quoted))
    } else if message.starts_with("unknown variant") {
        format!("unknown value `{wrong}`; {}", names::suggest(wrong, quoted))
    } else if message.starts_with("missing field") {
        format!("the key `{wrong}` is missing")
    } else {
        const PLAIN_WORDS: [(&str, &str); 8] = [
            ("expected usize", "expected a whole number, 0 or more"),
            ("expected u64", "expected a whole number, 0 or more"),
            ("expected f32", "expected a number"),
            ("expected f64", "expected a number"),
            ("expected a sequence", "expected a list in [brackets]"),
            ("expected a boolean", "expected true or false"),
            ("expected path string", "expected a path in quotes"),
            ("invalid type: map", "invalid type: table"),
        ];
        PLAIN_WORDS.iter().fold(message.to_owned(), |text, (from, to)| text.replace(from, to))
    }
}

/// Fails with `problem` as an error of the config key `key`, unless the condition `holds`.
pub fn require(holds: bool, key: &str, problem: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::config(problem).at(key)) }
}

/// For serde's `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Writes a chaining setter for each listed field of a config struct.
///
/// `value` sets the field, `some` an `Option`, `into` and `some_into` convert their argument, and
/// `list` fills a `Vec` from any iterator.
#[macro_export]
macro_rules! setters {
    ($($how:ident $field:ident: $type:ty),* $(,)?) => {
        $($crate::setters!(@ $how $field $type);)*
    };
    (@ value $field:ident $type:ty) => {
        $crate::setters!(@ define $field, value: $type => value);
    };
    (@ some $field:ident $type:ty) => {
        $crate::setters!(@ define $field, value: $type => Some(value));
    };
    (@ into $field:ident $type:ty) => {
        $crate::setters!(@ define $field, value: impl Into<$type> => value.into());
    };
    (@ some_into $field:ident $type:ty) => {
        $crate::setters!(@ define $field, value: impl Into<$type> => Some(value.into()));
    };
    (@ list $field:ident $type:ty) => {
        $crate::setters!(@ define $field, values: impl IntoIterator<Item = impl Into<$type>>
            => values.into_iter().map(Into::into).collect());
    };
    (@ define $field:ident, $argument:ident: $type:ty => $value:expr) => {
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $argument: $type) -> Self {
            self.$field = $value;
            self
        }
    };
}
pub(crate) use setters;
