//! Appending a field's values to the columns of a batch.

use oxteam_base::Tensor;

use super::{Field, IfMissing, Kind, Value};
use crate::error::RowError;
use crate::schema::push_text;
use crate::text::list_items;
use crate::warning::Warning;

impl Field {
    /// Appends a value, or whatever stands in for a missing one.
    #[inline(always)]
    pub fn push(
        &self,
        value: Option<Value>,
        weight: f32,
        columns: &mut [Tensor],
    ) -> Result<(), RowError> {
        let value = match (value, &self.if_missing) {
            (Some(value), _) | (None, &IfMissing::Use(value)) => value,
            (None, IfMissing::Omit(_)) => return Ok(()),
            (None, IfMissing::Assume(x, warned)) => self.assume(*x, warned),
            (None, IfMissing::Refuse) => return Err(self.missing()),
        };
        match value {
            Value::Id(id) => columns[self.column].ids_mut().push(id),
            Value::Float(x) => columns[self.column].floats_mut().push(x),
        }
        if self.weighted {
            columns[self.column + 1].floats_mut().push(weight);
        }
        Ok(())
    }

    /// Appends what stands in for a null within a list.
    pub fn push_missing_item(&self, columns: &mut [Tensor]) -> Result<(), RowError> {
        if matches!(self.kind, Kind::Text) {
            return self.push_text(b"", columns);
        } else if let IfMissing::Omit(warned) = &self.if_missing {
            warned.give(|| {
                format!(
                    "slot `{}` has nulls or missing keys within its lists, which are left out, so the items after them move up; to keep lists in step item by item, give each a `default`",
                    self.name
                )
            });
        }
        self.push(None, 1.0, columns)
    }

    #[cold]
    fn assume(&self, x: f32, warned: &Warning) -> Value {
        warned.give(|| {
            format!(
                "slot `{}` has missing values, which count as {x}; give it a `default` to choose",
                self.name
            )
        });
        Value::Float(x)
    }

    /// Appends the value that `text` spells, with its weight if the slot has weights.
    pub fn push_text(&self, text: &[u8], columns: &mut [Tensor]) -> Result<(), RowError> {
        if matches!(self.kind, Kind::Text) {
            push_text(&mut columns[self.column], text);
            return Ok(());
        }
        let colon = if self.weighted { memchr::memrchr(b':', text) } else { None };
        let (text, weight) = match colon {
            Some(colon) => (&text[..colon], self.weight(&text[colon + 1..])?),
            None => (text, 1.0),
        };
        self.push(self.read(text)?, weight, columns)
    }

    /// Appends the one value of a cell or, if the slot has a separator, all of them.
    pub fn push_cell(&self, cell: &[u8], columns: &mut [Tensor]) -> Result<(), RowError> {
        match self.separator {
            Some(separator) => {
                list_items(cell, separator).try_for_each(|item| self.push_text(item, columns))
            }
            None => self.push_text(cell, columns),
        }
    }

    /// Ends row number `row`, whose values were just pushed. A row with none counts as missing.
    #[inline]
    pub fn end_row(&self, columns: &mut [Tensor], row: usize) -> Result<(), RowError> {
        if matches!(self.kind, Kind::Skip) {
            return Ok(());
        }
        let column = &columns[self.column];
        let start = column.offsets().map_or(row * column.width(), |offsets| offsets[row] as usize);
        match column.ids().len() + column.floats().len() - start {
            0 => (0..self.width.unwrap_or(1)).try_for_each(|_| self.push(None, 1.0, columns))?,
            count => self.check_count(count as u64)?,
        }
        let column = &mut columns[self.column];
        if self.drop_zeros {
            remove_zeros(column.ids_mut(), start, |id| id == 0);
            remove_zeros(column.floats_mut(), start, |x| f64::from(x.abs()) < 1e-6);
        }
        column.end_row();
        if self.weighted {
            columns[self.column + 1].end_row();
        }
        Ok(())
    }

    /// Appends row number `row` through `push`. If that fails, the row gets a placeholder, and its
    /// error is stored unless the row already has one.
    #[inline(always)]
    pub fn fill_row(
        &self,
        columns: &mut [Tensor],
        row: usize,
        error: &mut Option<RowError>,
        push: impl FnOnce(&mut [Tensor]) -> Result<(), RowError>,
    ) {
        if let Err(new) = push(columns).and_then(|()| self.end_row(columns, row)) {
            self.write_placeholder(columns, row);
            error.get_or_insert(new);
        }
    }

    /// The fast path. It appends leading `rows` for as long as `plain` can read each of their
    /// values, and returns how many. A variable-length slot must have one value in each.
    #[inline(always)]
    pub fn fill_plain<R, T: Copy + Default>(
        &self,
        column: &mut Tensor,
        values: impl Fn(&mut Tensor) -> &mut Vec<T>,
        rows: &[R],
        plain: impl Fn(&R, usize) -> Option<T>,
    ) -> usize {
        let width = self.width.unwrap_or(1);
        self.fill_regular(
            column,
            values,
            rows.len(),
            #[inline(always)]
            |values| {
                let mut done = 0;
                if width == 1 {
                    for (row, value) in rows.iter().zip(values) {
                        let Some(read) = plain(row, 0) else { break };
                        (*value, done) = (read, done + 1);
                    }
                    return done;
                }
                for (row, values) in rows.iter().zip(values.chunks_exact_mut(width)) {
                    for (place, value) in values.iter_mut().enumerate() {
                        let Some(read) = plain(row, place) else { return done };
                        *value = read;
                    }
                    done += 1;
                }
                done
            },
        )
    }

    /// Gives `fill` room for `rows` rows of the slot's width, or of one value if it has none. It
    /// keeps the rows that `fill` says it has written, and returns their number.
    #[inline(always)]
    pub fn fill_regular<T: Copy + Default>(
        &self,
        column: &mut Tensor,
        values: impl Fn(&mut Tensor) -> &mut Vec<T>,
        rows: usize,
        fill: impl FnOnce(&mut [T]) -> usize,
    ) -> usize {
        let (values, width) = (values(column), self.width.unwrap_or(1));
        let start = values.len();
        values.resize(start + rows * width, T::default());
        let done = fill(&mut values[start..]);
        values.truncate(start + done * width);
        if self.width.is_none() {
            column.offsets_mut().extend(start as u32 + 1..(start + done) as u32 + 1);
        }
        done
    }

    /// Fills a bad row with placeholder values until it is removed, so the columns stay aligned.
    pub fn write_placeholder(&self, columns: &mut [Tensor], row: usize) {
        if !matches!(self.kind, Kind::Skip) {
            let own = &mut columns[self.columns()];
            own.iter_mut().for_each(|column| column.write_placeholder(row));
        }
    }

    /// Applies the slot's transform to a whole batch.
    pub fn finish_column(&self, columns: &mut [Tensor]) {
        if matches!(self.kind, Kind::Float) || self.weighted {
            self.transform.apply(columns[self.column + usize::from(self.weighted)].floats_mut());
        }
    }
}

/// Removes the zeros from `start` on, but keeps one if there was nothing else.
fn remove_zeros<T: Copy + Default>(values: &mut Vec<T>, start: usize, is_zero: impl Fn(T) -> bool) {
    if values.len() > start {
        values.extract_if(start.., |value| is_zero(*value)).for_each(drop);
        if values.len() == start {
            values.push(T::default());
        }
    }
}
