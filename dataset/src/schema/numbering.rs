//! Which slot takes which index of libsvm, or which field of libffm.

use std::ops::RangeInclusive;

use oxteam_base::config::require;
use oxteam_base::{Error, Result};

use crate::schema::{Field, Format};

/// The column names for the text after `#`, and for the value of `qid:`.
pub(crate) const COMMENT: &str = "comment";
pub(crate) const QUERY: &str = "qid";

#[derive(Clone, Debug)]
pub(crate) struct Numbering {
    /// The ranges of numbers in ascending order, each with the index of its field.
    ranges: Vec<(RangeInclusive<u64>, usize)>,
    /// In libsvm, the field that takes all other indices.
    rest: Option<usize>,
    next: u64,
    format: Format,
}

impl Numbering {
    pub fn new(format: Format) -> Self {
        Self { ranges: Vec::new(), rest: None, next: u64::from(format == Format::LibSvm), format }
    }

    /// The field that takes a number.
    #[inline]
    pub fn find(&self, number: u64) -> Option<usize> {
        let at = self.ranges.partition_point(|(range, _)| *range.end() < number);
        let found = self.ranges.get(at).filter(|(range, _)| *range.start() <= number);
        found.map(|(_, field)| *field).or(self.rest)
    }

    /// Gives the field with this `index` its numbers: those that `column` names, or else the next
    /// free ones. Error keys are relative to the slot.
    pub fn assign(&mut self, field: &mut Field, index: usize, column: Option<&str>) -> Result<()> {
        if index == 0 || [COMMENT, QUERY].contains(&field.heading.as_str()) {
            let single = field.width.is_none_or(|width| width == 1);
            let problem = "the label, the comment and the qid are one value each";
            return require(single, "width", problem);
        }
        let takes_numbers = field.kind.holds_numbers();
        if column.is_none() && self.format == Format::LibSvm && !takes_numbers {
            let problem = "only one slot can take all other indices; give this one a range such as \"14..39\"";
            return require(self.rest.replace(index).is_none(), "column", problem);
        }
        let count = if takes_numbers { field.width.unwrap_or(1) as u64 } else { 1 };
        let from = |first: u64| Some(first..=first.checked_add(count - 1)?);
        let range = match column.map(|text| (text, text.split_once(".."))) {
            None => from(self.next),
            Some((first, None)) => first.parse().ok().and_then(from),
            Some((_, Some((first, last)))) => {
                first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last)
            }
        };
        let problem = "in this format it is a number, or a range such as \"14..39\"";
        let range = range.filter(|range| !range.is_empty());
        let range = range.ok_or_else(|| Error::config(problem).at("column"))?;
        let fits = !takes_numbers || range.end() - range.start() == count - 1;
        let problem = format!("must span {count} number(s), as the slot's `width` does");
        require(fits, "column", problem)?;
        let at = self.ranges.partition_point(|(known, _)| known.end() < range.start());
        let free = self.ranges.get(at).is_none_or(|(known, _)| known.start() > range.end());
        require(free, "column", format!("an earlier slot already takes some of {range:?}"))?;
        self.next = range.end().saturating_add(1);
        self.ranges.insert(at, (range.clone(), index));
        field.numbers = Some(range);
        Ok(())
    }
}
