//! Name ranges such as `C1..C26`, and suggestions for misspelt names.

use crate::error::{Error, Result};

const MAX_RANGE: u64 = 100_000;
/// A name that is at least this similar to another, from 0 to 1, counts as a misspelling of it.
const MIN_SIMILARITY: f64 = 0.55;

/// Expands `C1..C26` to `C1`, `C2`, ... `C26`, keeping zero padding. Other names stay as they are.
pub fn expand(name: &str) -> Result<Vec<String>> {
    let Some((first, last)) = name.split_once("..") else {
        return Ok(vec![name.to_owned()]);
    };
    match (split_number(first), split_number(last)) {
        (Some((prefix, from)), Some((same, to))) if prefix == same && from <= to => {
            if to - from >= MAX_RANGE {
                return Err(Error::config(format!("`{name}` names more than {MAX_RANGE} values")));
            }
            let digits = first.len() - prefix.len();
            Ok((from..=to).map(|number| format!("{prefix}{number:0digits$}")).collect())
        }
        _ => Err(Error::config(format!(
            "`{name}` is not a range; write both ends in full and ascending, as in `C1..C26`"
        ))),
    }
}

/// The inverse of [`expand`]: `c2`, `c3` and `c4` become `c2..c4`.
pub fn as_ranges(names: &[String]) -> Vec<String> {
    let range = |run: &[String]| format!("{}..{}", run[0], run[run.len() - 1]);
    let is_range = |run: &[String]| expand(&range(run)).is_ok_and(|expanded| expanded == run);
    let spell = |run: &[String]| {
        if run.len() > 2 && is_range(run) { vec![range(run)] } else { run.to_vec() }
    };
    names.chunk_by(|a, b| is_range(&[a.clone(), b.clone()])).flat_map(spell).collect()
}

/// Expands the ranges in `given`, the value of the config key `key`, and looks up each name.
pub fn resolve<T>(
    given: &[String],
    key: &str,
    mut find: impl FnMut(&str) -> Result<T>,
) -> Result<Vec<T>> {
    let mut found = Vec::new();
    for (index, entry) in given.iter().enumerate() {
        let at = |error: Error| error.at(format!("{key}[{index}]"));
        for name in expand(entry).map_err(at)? {
            found.push(find(&name).map_err(at)?);
        }
    }
    Ok(found)
}

fn split_number(name: &str) -> Option<(&str, u64)> {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    Some((prefix, name[prefix.len()..].parse().ok()?))
}

/// Refuses a name that would be ambiguous in a dump line or among generated names.
pub fn check(name: &str) -> Result<()> {
    let reserved = |c: char| c.is_control() || matches!(c, ':' | ',' | '@' | '(' | ')');
    if name.is_empty() || name.contains(reserved) {
        return Err(Error::config(format!(
            "{name:?} cannot be a name: it must not be empty or hold : , @ ( ) or a control character"
        )));
    }
    Ok(())
}

/// `wanted`, with as many `_` after it as it takes to be free.
pub fn free(wanted: &str, mut is_taken: impl FnMut(&str) -> bool) -> String {
    let mut name = wanted.to_owned();
    while is_taken(&name) {
        name.push('_');
    }
    name
}

/// The end of an error message, which offers the valid names that are nearest to `wrong`.
pub fn suggest<S: AsRef<str>>(wrong: &str, valid: impl IntoIterator<Item = S>) -> String {
    const SHOWN: usize = 16;
    let wrong = wrong.to_lowercase();
    let mut scored: Vec<(f64, String)> = valid
        .into_iter()
        .map(|name| {
            (similarity(&wrong, &name.as_ref().to_lowercase()), format!("`{}`", name.as_ref()))
        })
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let Some(best) = scored.first().map(|(score, _)| *score) else {
        return "there are none".to_owned();
    };
    let list = |count: usize, separator: &str| {
        let names: Vec<&str> = scored.iter().take(count).map(|(_, name)| name.as_str()).collect();
        names.join(separator)
    };
    if best >= MIN_SIMILARITY {
        let close = scored.iter().take(3).take_while(|(score, _)| *score >= best - 0.1).count();
        format!("did you mean {}?", list(close, " or "))
    } else if scored.len() <= SHOWN {
        format!("choose from {}", list(SHOWN, ", "))
    } else {
        format!("the nearest of {} are {}", scored.len(), list(5, ", "))
    }
}

/// Whether `wrong` looks like a misspelling of `valid`.
pub fn is_near(wrong: &str, valid: &str) -> bool {
    similarity(&wrong.to_lowercase(), valid) >= MIN_SIMILARITY
}

fn similarity(wrong: &str, valid: &str) -> f64 {
    let edits = strsim::normalized_damerau_levenshtein(wrong, valid);
    let contained =
        wrong.len().min(valid.len()) >= 3 && (valid.contains(wrong) || wrong.contains(valid));
    if contained { 0.5 + edits / 2.0 } else { edits }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_expand() {
        assert_eq!(expand("C9..C11").unwrap(), ["C9", "C10", "C11"]);
        assert_eq!(expand("f08..f10").unwrap(), ["f08", "f09", "f10"]);
        assert_eq!(expand("1..2").unwrap(), ["1", "2"]);
        assert_eq!(expand("plain").unwrap(), ["plain"]);
        for bad in ["C3..C1", "C1..26", "a..b", "C1..C4000000000"] {
            assert!(expand(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn suggestions_prefer_the_nearest_name() {
        let valid = ["batch_size", "readers", "files"];
        assert_eq!(suggest("batchsize", valid), "did you mean `batch_size`?");
        assert_eq!(suggest("batch", valid), "did you mean `batch_size`?");
        assert!(suggest("zzz", valid).starts_with("choose from"));
    }
}
