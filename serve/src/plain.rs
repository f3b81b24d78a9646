//! The plain JSON of `/predict` and `/recommend`, in which a row is an object.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use oxteam_base::{Error, Result, Texts};
use oxteam_dataset::{Column, Columns, RowEnds, Values};

use crate::json::{self, MAX_DEPTH, for_each, for_each_text, write_all, write_value};
use crate::model::{Answer, Output};
use crate::options::Options;

/// Reads a row, a list of rows, or an object whose `rows` share its other members.
pub fn decode(body: &[u8], options: &Options) -> Result<Columns> {
    let text = str::from_utf8(body).map_err(json::invalid)?.trim_start();
    let mut table = Table::new(options);
    let mut rows = text.starts_with('[').then_some(text);
    if rows.is_none() {
        for_each(text, &mut |key, value| {
            let first_item = value.strip_prefix('[').map(str::trim_start);
            if key == "rows"
                && rows.is_none()
                && first_item.is_some_and(|it| it.starts_with(['{', ']']))
            {
                rows = Some(value);
                return Ok(());
            }
            table.add(key, value)
        })?;
    }
    table.shared = table.columns.len();
    let Some(rows) = rows else { return table.finish(1) };
    table.next = table.shared;
    for_each(rows, &mut |_, row| {
        table.add_row(row).map_err(|error| error.context(format!("row {}", table.rows + 1)))?;
        options.check_size(table.rows, table.rows.saturating_mul(8 * table.columns.len()))
    })?;
    let rows = table.rows;
    table.finish(rows)
}

/// Columns that are filled row by row.
struct Table<'a> {
    names: Texts,
    /// Each one's texts, and its rows up to the last that has it.
    columns: Vec<(Texts, RowEnds)>,
    /// So many of the first columns have one row, which all share.
    shared: usize,
    /// The column after the last one that was given. Rows mostly have their members in one order.
    next: usize,
    /// The places of the other columns, once a row has had another order.
    places: HashMap<Vec<u8>, usize>,
    rows: usize,
    /// What is left of [`Members::room`] for the whole request.
    room: usize,
    options: &'a Options,
}

impl<'a> Table<'a> {
    fn new(options: &'a Options) -> Self {
        let names = Texts { bytes: Vec::with_capacity(512), ends: Vec::with_capacity(64) };
        Self {
            names,
            columns: Vec::with_capacity(64),
            shared: 0,
            next: 0,
            places: HashMap::new(),
            rows: 0,
            room: options.max_parsed(),
            options,
        }
    }

    fn add_row(&mut self, row: &str) -> Result<()> {
        if !row.starts_with('{') {
            return Err(Error::data("expected an object with the row's values by name"));
        }
        for_each(row, &mut |key, value| self.add(key, value))?;
        (self.rows, self.next) = (self.rows + 1, self.shared);
        Ok(())
    }

    /// The members of an object within a row are named as in `user.age`. Those of a list of objects are lists.
    fn add(&mut self, name: &str, value: &str) -> Result<()> {
        let first = value.trim_start_matches(|c: char| c == '[' || c.is_whitespace());
        if !(first.starts_with('{') || (first.starts_with("null") && first.contains('{'))) {
            return self.add_column(
                name,
                if value == "null" { &[] } else { std::slice::from_ref(&value) },
            );
        }
        let mut members = Members { found: BTreeMap::new(), room: self.room };
        members.add(name, value, 0)?;
        self.room = members.room;
        members.found.iter().try_for_each(|(name, values)| self.add_column(name, values))
    }

    fn add_column(&mut self, name: &str, values: &[&str]) -> Result<()> {
        if self.next == self.columns.len() || self.names.get(self.next) != name.as_bytes() {
            self.next = self.place_of(name.as_bytes())?;
        }
        let (texts, rows) = &mut self.columns[self.next];
        if rows.count() > self.rows {
            return Err(Error::data(format!("`{name}` is given twice")));
        }
        (rows.count()..self.rows).for_each(|_| rows.push(texts.ends.len()));
        let mut push = |text: &str| {
            texts.push(text.as_bytes());
            Ok(())
        };
        values
            .iter()
            .try_for_each(|value| for_each_text(value, 0, &mut push))
            .map_err(|error| error.context(format!("`{name}`")))?;
        rows.push(texts.ends.len());
        self.next += 1;
        Ok(())
    }

    /// Adds the column if it is new. In the first row all are taken to be, and `finish` finds any that is not.
    fn place_of(&mut self, name: &[u8]) -> Result<usize> {
        let count = self.columns.len();
        if self.rows > 0 {
            let unlisted = self.shared + self.places.len()..count;
            self.places.extend(unlisted.map(|place| (self.names.get(place).to_vec(), place)));
            if self.shared + self.places.len() < count {
                return Err(Error::data("the first row has a member twice"));
            } else if let Some(place) = self.places.get(name) {
                return Ok(*place);
            }
        }
        self.options.check_size(self.rows, (8 * self.rows + 256).saturating_mul(count))?;
        self.names.push(name);
        self.columns.push(Default::default());
        Ok(count)
    }

    fn finish(self, all_rows: usize) -> Result<Columns> {
        let column = |(place, (texts, mut rows)): (usize, (Texts, RowEnds))| {
            if place >= self.shared {
                (rows.count()..all_rows).for_each(|_| rows.push(texts.ends.len()));
            }
            Column { values: Values::Texts(texts), rows, is_padded: false }
        };
        Columns::new(
            all_rows,
            self.names,
            self.columns.into_iter().enumerate().map(column).collect(),
        )
    }
}

/// The values within one member of a row that has objects, by their paths.
struct Members<'a> {
    found: BTreeMap<String, Vec<&'a str>>,
    /// About how many more bytes they may take.
    room: usize,
}

impl<'a> Members<'a> {
    fn add(&mut self, name: &str, value: &'a str, depth: usize) -> Result<()> {
        self.take_room(name.len() + 256)?;
        if depth >= MAX_DEPTH {
            Err(json::too_deep())
        } else if value.starts_with('{') {
            for_each(value, &mut |key, value| self.add(&format!("{name}.{key}"), value, depth + 1))
        } else if value.starts_with('[') {
            self.add_list(name, value, depth)
        } else {
            let values = self.found.entry(name.to_owned()).or_default();
            values.extend((value != "null").then_some(value));
            Ok(())
        }
    }

    /// A member that one of the objects lacks keeps its place as a null.
    fn add_list(&mut self, name: &str, list: &'a str, depth: usize) -> Result<()> {
        let mut items = Vec::new();
        for_each(list, &mut |_, item| {
            let mut own = Members { found: BTreeMap::new(), room: self.room };
            own.add(name, item, depth + 1)?;
            self.room = own.room;
            items.push(own.found);
            Ok(())
        })?;
        let names: BTreeSet<&str> =
            items.iter().flat_map(|it| it.keys()).map(String::as_str).chain([name]).collect();
        self.take_room((16 * names.len()).saturating_mul(items.len()))?;
        for name in names {
            let of_item = |item: &BTreeMap<String, Vec<&'a str>>| {
                item.get(name).filter(|it| !it.is_empty()).cloned().unwrap_or(vec!["null"])
            };
            self.found.entry(name.to_owned()).or_default().extend(items.iter().flat_map(of_item));
        }
        Ok(())
    }

    fn take_room(&mut self, size: usize) -> Result<()> {
        let too_many = || {
            Error::data(
                "its objects have too many members; leave out those that the model does not read",
            )
        };
        self.room = self.room.checked_sub(size).ok_or_else(too_many)?;
        Ok(())
    }
}

/// Each output has an entry for each row, which is a list unless it is always one value.
pub fn encode(answer: &Answer) -> Vec<u8> {
    let mut out = format!(r#"{{"version":{},"outputs":"#, answer.version).into_bytes();
    write_all(&mut out, b"{}", &answer.outputs, |out, Output { name, width, column }| {
        json::write(out, name);
        out.push(b':');
        write_all(out, b"[]", column.rows.ranges(), |out, row| match width {
            Some(1) => write_value(out, &column.values, Some(row.start)),
            _ => write_all(out, b"[]", row, |out, at| write_value(out, &column.values, Some(at))),
        });
    });
    out.extend(b"}\n");
    out
}
