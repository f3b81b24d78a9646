//! The plain JSON of `/predict` and `/recommend`, in which a row is an object.

use std::collections::HashMap;

use oxteam_base::{Error, Result, Texts};
use oxteam_dataset::{Column, Columns, Values};

use crate::json::{self, MAX_DEPTH, for_each, for_each_text, write_all, write_value};
use crate::model::{Answer, Output};
use crate::options::Options;

/// Reads a row, a list of rows, or an object whose `rows` share its other members.
pub fn decode(body: &[u8], options: &Options) -> Result<Columns> {
    let text = str::from_utf8(body).map_err(json::invalid)?.trim_start();
    let (mut shared, mut own) = (Table::new(options), Table::new(options));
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
            shared.add(key, value, 0)
        })?;
    }
    shared.end_row();
    if let Some(rows) = rows {
        for_each(rows, &mut |_, row| {
            own.add_row(row).map_err(|error| error.context(format!("row {}", own.rows + 1)))
        })?;
    }
    let mut all =
        Columns { rows: if rows.is_some() { own.rows } else { 1 }, by_name: HashMap::new() };
    all.by_name.reserve(shared.columns.len() + own.columns.len());
    for (name, column) in shared.finish().chain(own.finish()) {
        if all.by_name.contains_key(&name) {
            return Err(Error::data(format!(
                "`{name}` is given both beside `rows` and in a row; give it in one place"
            )));
        }
        all.by_name.insert(name, column);
    }
    Ok(all)
}

/// Columns that are filled row by row.
struct Table<'a> {
    /// Each one's name, texts, and the ends of its rows up to the last that has it.
    columns: Vec<(String, Texts, Vec<u32>)>,
    places: HashMap<String, usize>,
    /// The column after the last one that was given. Rows mostly have their members in one order.
    next: usize,
    rows: usize,
    options: &'a Options,
}

impl<'a> Table<'a> {
    fn new(options: &'a Options) -> Self {
        Self { columns: Vec::new(), places: HashMap::new(), next: 0, rows: 0, options }
    }

    fn add_row(&mut self, row: &str) -> Result<()> {
        if !row.starts_with('{') {
            return Err(Error::data("expected an object with the row's values by name"));
        }
        for_each(row, &mut |key, value| self.add(key, value, 0))?;
        self.end_row();
        self.options.check_size(self.rows, self.rows.saturating_mul(4 * self.columns.len()))
    }

    fn end_row(&mut self) {
        (self.rows, self.next) = (self.rows + 1, 0);
    }

    /// The members of an object within a row are named as in `user.age`.
    fn add(&mut self, name: &str, value: &str, depth: usize) -> Result<()> {
        if value.starts_with('{') {
            if depth >= MAX_DEPTH || name.len() > 256 {
                return Err(json::too_deep());
            }
            return for_each(value, &mut |key, value| {
                self.add(&format!("{name}.{key}"), value, depth + 1)
            });
        }
        if self.columns.get(self.next).is_none_or(|(next, ..)| next != name) {
            self.next = *self.places.entry(name.to_owned()).or_insert(self.columns.len());
        }
        if self.next == self.columns.len() {
            self.options.check_size(self.rows, (4 * self.rows + 256).saturating_mul(self.next))?;
            self.columns.push((name.to_owned(), Texts::default(), Vec::new()));
        }
        let (_, texts, ends) = &mut self.columns[self.next];
        if ends.len() > self.rows {
            return Err(Error::data(format!("`{name}` is given twice")));
        }
        ends.resize(self.rows, texts.ends.len() as u32);
        let mut push = |text: &str| {
            texts.push(text.as_bytes());
            Ok(())
        };
        for_each_text(value, depth, &mut push)
            .map_err(|error| error.context(format!("`{name}`")))?;
        ends.push(texts.ends.len() as u32);
        self.next += 1;
        Ok(())
    }

    fn finish(self) -> impl Iterator<Item = (String, Column)> {
        self.columns.into_iter().map(move |(name, texts, mut ends)| {
            ends.resize(self.rows, texts.ends.len() as u32);
            (name, Column { values: Values::Texts(texts), ends })
        })
    }
}

/// Each output has an entry for each row, which is a list unless it is always one value.
pub fn encode(answer: &Answer) -> Vec<u8> {
    let mut out = format!(r#"{{"version":{},"outputs":"#, answer.version).into_bytes();
    write_all(&mut out, b"{}", &answer.outputs, |out, Output { name, width, column }| {
        json::write(out, name);
        out.push(b':');
        write_all(out, b"[]", (0..column.ends.len()).map(|row| column.range(row)), |out, row| {
            match width {
                Some(1) => write_value(out, &column.values, Some(row.start)),
                _ => {
                    write_all(out, b"[]", row, |out, at| write_value(out, &column.values, Some(at)))
                }
            }
        });
    });
    out.extend(b"}\n");
    out
}
