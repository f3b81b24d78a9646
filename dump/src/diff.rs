//! Comparing two dumps, whatever their line order and file count.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::Path;

use oxteam_base::{Error, Result};

use crate::parse::Number;
use crate::{DumpLine, DumpReader};

/// Comparisons that pairing may spend on lines with one ins_id, beyond a few for each line.
const PAIRING_BUDGET: usize = 20_000_000;

/// The first way in which two dumps differ, by ins_id and then by field. It displays as a
/// sentence with both values and both places.
#[derive(Clone, Debug)]
pub struct DumpDifference {
    ins_id: String,
    field: Option<String>,
    description: String,
}

impl DumpDifference {
    /// The row's instance id; empty if it has none, and for a parameter.
    pub fn ins_id(&self) -> &str {
        &self.ins_id
    }

    /// The field or parameter, unless a whole row is missing or its content differs.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }
}

impl fmt::Display for DumpDifference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// Compares two dumps, each a folder or a file, and returns `None` if they hold the same lines.
/// Values may differ by `tolerance`, and NaN equals NaN. Both dumps are held in memory.
pub fn diff_dumps(
    a: impl AsRef<Path>,
    b: impl AsRef<Path>,
    tolerance: f64,
) -> Result<Option<DumpDifference>> {
    if !(0.0..f64::INFINITY).contains(&tolerance) {
        return Err(Error::config(format!(
            "the tolerance must be a finite number, 0 or more, not {tolerance}"
        )));
    }
    let paths = [a.as_ref(), b.as_ref()];
    let mut readers = [DumpReader::open(paths[0])?, DumpReader::open(paths[1])?];
    let mut groups: BTreeMap<Key, [Vec<Text>; 2]> = BTreeMap::new();
    for (side, reader) in readers.iter_mut().enumerate() {
        while let Some(bytes) = reader.next_text()? {
            let key = Key::of(&reader.parse(&bytes)?);
            let lines = &mut groups.entry(key).or_default()[side];
            // Most keys have one line.
            lines.reserve_exact(usize::from(lines.is_empty()));
            lines.push(Text { bytes: bytes.into(), place: reader.place });
        }
    }
    for (key, mut sides) in groups {
        let at = |side: usize, line: &Text| readers[side].locate(line.place);
        let (field, what) = if sides[0].len() == sides[1].len() {
            sides.iter_mut().for_each(|lines| lines.sort_by(|a, b| a.bytes.cmp(&b.bytes)));
            let Some((a, b, Mismatch { field, what, shown })) = unmatched(&sides, tolerance)?
            else {
                continue;
            };
            (
                field,
                format!("{what}: {} in {}, but {} in {}", shown[0], at(0, a), shown[1], at(1, b)),
            )
        } else {
            let count = |side: usize| match &sides[side][..] {
                [] => format!("no line in {}", paths[side].display()),
                [line] => format!("a line in {}", at(side, line)),
                lines => format!("{} lines in {}", lines.len(), paths[side].display()),
            };
            (None, format!(": {}, but {}", count(0), count(1)))
        };
        let description = format!("{key}{what}");
        return Ok(Some(match key {
            Key::Row(ins_id) => DumpDifference { ins_id, field, description },
            Key::Parameter(_, name) => {
                DumpDifference { ins_id: String::new(), field: Some(name), description }
            }
        }));
    }
    Ok(None)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Row(String),
    Parameter(u64, String),
}

impl Key {
    fn of(line: &DumpLine) -> Self {
        match (line.batch(), line.fields()) {
            (Some(batch), [field]) => Self::Parameter(batch, field.name().to_owned()),
            _ => Self::Row(line.ins_id().to_owned()),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Row(ins_id) if ins_id.is_empty() => f.write_str("without an ins_id"),
            Self::Row(ins_id) => write!(f, "ins_id {ins_id:?}"),
            Self::Parameter(batch, name) => write!(f, "parameter `{name}` after batch {batch}"),
        }
    }
}

struct Text {
    bytes: Box<[u8]>,
    place: (usize, u64),
}

struct Mismatch {
    field: Option<String>,
    what: String,
    shown: [String; 2],
}

/// Pairs up equally many lines. If one is left without a partner, returns it with the line that
/// is most like it.
fn unmatched(sides: &[Vec<Text>; 2], tolerance: f64) -> Result<Option<(&Text, &Text, Mismatch)>> {
    if sides[0].iter().zip(&sides[1]).all(|(a, b)| a.bytes == b.bytes) {
        return Ok(None);
    }
    let [a, b] = sides.each_ref().map(|texts| {
        let mut lines = texts
            .iter()
            .map(|text| Ok((DumpLine::parse(&text.bytes)?, text)))
            .collect::<Result<Vec<_>>>()?;
        lines.sort_by(|a, b| order(&a.0, &b.0));
        Ok::<_, Error>(lines)
    });
    let (a, b) = (a?, b?);
    let mut pairing = Pairing {
        matches: |left: usize, right: usize| is_same(&a[left].0, &b[right].0, tolerance),
        free: (0..b.len()).collect(),
        partners: vec![None; b.len()],
        budget: PAIRING_BUDGET + 64 * a.len(),
    };
    let Some(left) = (0..a.len()).find(|left| !pairing.pair(*left, tolerance > 0.0)) else {
        return Ok(None);
    };
    let distance = |right: &usize| {
        let gaps = values(&a[left].0)
            .zip(values(&b[*right].0))
            .map(|(a, b)| (a.as_float() - b.as_float()).abs());
        gaps.filter(|gap| *gap > tolerance)
            .fold((0, 0.0), |(count, sum), gap| (count + 1, sum + gap))
    };
    let differing = pairing.free.iter().filter(|right| !(pairing.matches)(left, **right));
    let nearest =
        differing.min_by(|x, y| distance(x).partial_cmp(&distance(y)).unwrap_or(Ordering::Equal));
    let too_alike =
        || Error::data("the lines are too alike to be paired up; dump them with an ins_id");
    let (line, other) = (&a[left], &b[*nearest.ok_or_else(too_alike)?]);
    Ok(mismatch(&line.0, &other.0, tolerance).map(|mismatch| (line.1, other.1, mismatch)))
}

/// A matching of left lines with right ones. In sorted order, nearly all find theirs at once.
struct Pairing<F> {
    matches: F,
    free: VecDeque<usize>,
    /// The left line of each right one.
    partners: Vec<Option<usize>>,
    budget: usize,
}

impl<F: Fn(usize, usize) -> bool> Pairing<F> {
    /// Finds a partner for `left`; with `exchanges`, even if earlier lines must change theirs.
    fn pair(&mut self, left: usize, exchanges: bool) -> bool {
        // Left lines that could give up their partner: each with that partner and who would get it.
        let mut seekers = vec![(left, None::<(usize, usize)>)];
        let (mut next, mut taken) = (0, None::<Vec<usize>>);
        while let Some(&(seeker, _)) = seekers.get(next).filter(|_| self.budget > 0) {
            let found = self.free.iter().position(|right| (self.matches)(seeker, *right));
            self.budget = self.budget.saturating_sub(found.unwrap_or(self.free.len()));
            if let Some(right) = found.and_then(|place| self.free.remove(place)) {
                let mut step = Some((right, next));
                while let Some((right, index)) = step {
                    self.partners[right] = Some(seekers[index].0);
                    step = seekers[index].1;
                }
                return true;
            }
            let is_taken = |right: &usize| exchanges && self.partners[*right].is_some();
            let taken =
                taken.get_or_insert_with(|| (0..self.partners.len()).filter(is_taken).collect());
            self.budget = self.budget.saturating_sub(taken.len());
            for right in taken.extract_if(.., |right| (self.matches)(seeker, *right)) {
                seekers.extend(self.partners[right].map(|holder| (holder, Some((right, next)))));
            }
            next += 1;
        }
        false
    }
}

fn values(line: &DumpLine) -> impl Iterator<Item = Number> {
    line.fields().iter().flat_map(|field| field.values.iter().copied())
}

fn order(a: &DumpLine, b: &DumpLine) -> Ordering {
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

fn is_same(a: &DumpLine, b: &DumpLine, tolerance: f64) -> bool {
    let shape = |(a, b): (&crate::DumpField, &crate::DumpField)| {
        a.name() == b.name() && a.values.len() == b.values.len()
    };
    values(a).zip(values(b)).all(|(a, b)| is_close(a, b, tolerance))
        && a.content() == b.content()
        && a.fields().len() == b.fields().len()
        && a.fields().iter().zip(b.fields()).all(shape)
}

fn mismatch(a: &DumpLine, b: &DumpLine, tolerance: f64) -> Option<Mismatch> {
    if a.content() != b.content() {
        return Some(Mismatch {
            field: None,
            what: ", content".to_owned(),
            shown: [a, b].map(|line| format!("{:?}", line.content())),
        });
    }
    (0..a.fields().len().max(b.fields().len())).find_map(|index| {
        let fields = [a, b].map(|line| line.fields().get(index));
        let name = fields[0].or(fields[1])?.name();
        let of_field =
            if a.batch().is_some() { String::new() } else { format!(", field `{name}`") };
        let (what, shown) = match fields {
            [Some(a), Some(b)] if a.name() == b.name() && a.values.len() == b.values.len() => {
                let at = a
                    .values
                    .iter()
                    .zip(&b.values)
                    .position(|(a, b)| !is_close(*a, *b, tolerance))?;
                (
                    format!("{of_field}, value {} of {}", at + 1, a.values.len()),
                    [a, b].map(|field| field.values[at].to_string()),
                )
            }
            [Some(a), Some(b)] if a.name() == b.name() => {
                (of_field, [a, b].map(|field| format!("{} value(s)", field.values.len())))
            }
            _ => (
                format!(", field {}", index + 1),
                fields.map(|field| {
                    field.map_or("none".to_owned(), |field| format!("`{}`", field.name()))
                }),
            ),
        };
        Some(Mismatch { field: Some(name.to_owned()), what, shown })
    })
}
