//! Matching the column names of a CSV or columnar file to the slots.

use oxteam_base::names;

use super::partitions::Partitions;
use crate::schema::{Field, Kind, Schema};

/// Why a file's columns do not fit the slots.
pub(super) struct Mismatch {
    /// How many slots' names were found.
    pub found: usize,
    pub problem: String,
}

/// A file's column names.
pub(super) struct Headings<'a> {
    pub names: &'a [String],
    /// What messages call the list of names.
    pub source: &'static str,
    /// The number of leading columns that hold the ins_id, content and logkey.
    pub prefixes: usize,
    /// Whether the column with this index holds lists, and so all of a slot's values.
    pub is_list: &'a dyn Fn(usize) -> bool,
    pub partitions: &'a Partitions,
}

impl<'a> Headings<'a> {
    /// Those of a columnar file.
    pub fn of_leaves(
        names: &'a [String],
        is_list: &'a dyn Fn(usize) -> bool,
        partitions: &'a Partitions,
    ) -> Self {
        Self { names, source: "the file", prefixes: 0, is_list, partitions }
    }

    /// Finds each field's first column by its name. Other columns are left out. A field has no
    /// column if it is not used, if it is optional and absent, or if the file's path has its value.
    pub fn place(&self, schema: &Schema) -> Result<Vec<Option<usize>>, Mismatch> {
        let found: Vec<_> = schema.fields.iter().map(|field| self.find(field)).collect();
        let count = found.iter().filter(|found| !matches!(found, Ok(None))).count();
        let mismatch = |problem| Mismatch { found: count, problem };
        let found: Vec<Option<usize>> =
            found.into_iter().collect::<Result<_, _>>().map_err(mismatch)?;
        let has = |name: &String| self.names.contains(name) || self.partitions.get(name).is_some();
        schema.check_joined_names(|name| count > 0 && has(name)).map_err(mismatch)?;
        let in_order =
            [false, true].into_iter().find_map(|lacks| self.in_order(schema, &found, lacks));
        if let (Some(starts), 1..) = (in_order, count) {
            return Ok(starts);
        }
        let (source, names) = (self.source, self.names);
        let start = |(field, found): (&Field, Option<usize>)| match found {
            None if schema.can_do_without(field) || !field.is_used() => Ok(None),
            None if self.partitions.value_of(field).is_some() => Ok(None),
            Some(start) if start < self.prefixes && field.kind != Kind::Skip => Err(format!(
                "column `{}` is a slot, but with `true` the ins_id, content and logkey are the first columns; name theirs instead",
                field.heading
            )),
            Some(start) if start + self.width(field, start) <= names.len() => Ok(Some(start)),
            Some(_) => Err(format!(
                "slot `{}` takes {} columns, and {source} ends before them",
                field.name,
                field.cells()
            )),
            None => Err(format!(
                "{source} has no column `{}`; {}",
                field.heading,
                names::suggest(&field.heading, names)
            )),
        };
        schema.fields.iter().zip(found).map(start).collect::<Result<_, _>>().map_err(mismatch)
    }

    /// The number of columns that a field takes, if it starts at `start`.
    pub fn width(&self, field: &Field, start: usize) -> usize {
        if start < self.names.len() && (self.is_list)(start) { 1 } else { field.cells() }
    }

    /// Matches by position, if all names agree with that. A wide slot's columns may have any names.
    fn in_order(
        &self,
        schema: &Schema,
        found: &[Option<usize>],
        lacks: bool,
    ) -> Option<Vec<Option<usize>>> {
        let (mut starts, mut next) = (Vec::new(), self.prefixes);
        for ((field, is_there), found) in schema.present(lacks).zip(found).take(schema.listed) {
            let is_there = is_there
                && (found.is_some()
                    || !field.is_used()
                    || self.partitions.value_of(field).is_none());
            let width = if is_there { self.width(field, next) } else { 0 };
            let needs_no_name = width > 1 || !is_there || !field.is_used();
            if !found.map_or(needs_no_name, |found| is_there && found == next) {
                return None;
            }
            starts.push(is_there.then_some(next));
            next += width;
        }
        starts.extend(found[schema.listed..].iter().take_while(|found| found.is_some()));
        (next == self.names.len() && starts.len() == found.len()).then_some(starts)
    }

    /// The column with the field's heading. Letter case is ignored unless one matches exactly.
    fn find(&self, field: &Field) -> Result<Option<usize>, String> {
        if !field.is_used() {
            return Ok(None);
        }
        let (exact, lower) = (self.names.contains(&field.heading), field.heading.to_lowercase());
        let same = |name: &String| {
            if exact { *name == field.heading } else { name.to_lowercase() == lower }
        };
        let (first, last) = (self.names.iter().position(same), self.names.iter().rposition(same));
        if first != last && field.cells() == 1 {
            return Err(format!("{} has several columns named `{}`", self.source, field.heading));
        }
        Ok(first)
    }
}
