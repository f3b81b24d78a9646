//! Comparing two lines.

use std::cmp::Ordering;

use crate::read::{DumpField, DumpLine, Number};

/// The first difference between two lines.
pub(super) struct Mismatch {
    pub field: Option<String>,
    /// Where in the line it is, as a part of a sentence.
    pub what: String,
    /// What each side has there.
    pub shown: [String; 2],
}

pub(super) fn values(line: &DumpLine) -> impl Iterator<Item = Number> {
    line.fields().iter().flat_map(|field| field.values.iter().copied())
}

pub(super) fn order(a: &DumpLine, b: &DumpLine) -> Ordering {
    let mut by_value = values(a).zip(values(b)).map(|(a, b)| a.as_float().total_cmp(&b.as_float()));
    a.content().cmp(b.content()).then_with(|| {
        by_value
            .find(|order| order.is_ne())
            .unwrap_or_else(|| values(a).count().cmp(&values(b).count()))
    })
}

fn is_close(a: Number, b: Number, tolerance: f64) -> bool {
    match (a, b, a.as_float(), b.as_float()) {
        (Number::Whole(a), Number::Whole(b), ..) => a.abs_diff(b) as f64 <= tolerance,
        (.., a, b) => a == b || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan()),
    }
}

pub(super) fn is_same(a: &DumpLine, b: &DumpLine, tolerance: f64) -> bool {
    let shape =
        |(a, b): (&DumpField, &DumpField)| a.name() == b.name() && a.values.len() == b.values.len();
    values(a).zip(values(b)).all(|(a, b)| is_close(a, b, tolerance))
        && a.content() == b.content()
        && a.fields().len() == b.fields().len()
        && a.fields().iter().zip(b.fields()).all(shape)
}

pub(super) fn mismatch(a: &DumpLine, b: &DumpLine, tolerance: f64) -> Option<Mismatch> {
    if a.content() != b.content() {
        let shown = [a, b].map(|line| format!("{:?}", line.content()));
        return Some(Mismatch { field: None, what: ", content".to_owned(), shown });
    }
    (0..a.fields().len().max(b.fields().len())).find_map(|index| {
        let fields = [a, b].map(|line| line.fields().get(index));
        let name = fields[0].or(fields[1])?.name();
        let of_field =
            if a.batch().is_some() { String::new() } else { format!(", field `{name}`") };
        let (what, shown) = match fields {
            [Some(a), Some(b)] if a.name() == b.name() && a.values.len() == b.values.len() => {
                let mut pairs = a.values.iter().zip(&b.values);
                let at = pairs.position(|(a, b)| !is_close(*a, *b, tolerance))?;
                let what = format!("{of_field}, value {} of {}", at + 1, a.values.len());
                (what, [a, b].map(|field| field.values[at].to_string()))
            }
            [Some(a), Some(b)] if a.name() == b.name() => {
                (of_field, [a, b].map(|field| format!("{} value(s)", field.values.len())))
            }
            _ => (
                format!(", field {}", index + 1),
                fields.map(|it| it.map_or("none".to_owned(), |it| format!("`{}`", it.name()))),
            ),
        };
        Some(Mismatch { field: Some(name.to_owned()), what, shown })
    })
}
