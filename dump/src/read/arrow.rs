//! A whole dump as Arrow's columns.

use std::path::Path;
use std::sync::Arc;

use arrow_array::builder::{ArrayBuilder, LargeStringBuilder};
use arrow_array::{ArrayRef, Float32Array, LargeListArray, RecordBatch, UInt64Array};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{Field, Schema};
use oxteam_base::{Cancel, Error, Result, names};

use super::{DumpField, DumpLine, DumpReader, locate};

/// Reads the rows of a finished dump, in the order of its files.
///
/// The columns are `ins_id` and `content` if any row has one, and then the fields. A dump does not
/// record types, so a field is `UInt64` if all its values are whole and not negative, and `Float32`
/// otherwise. It is a `LargeList` unless every row has exactly one value.
pub fn read_dump(path: impl AsRef<Path>) -> Result<RecordBatch> {
    read_dump_until(path.as_ref(), false, &Cancel::default())
}

/// Reads the parameters' lines of a finished dump, as the columns `batch`, `name` and `values`.
pub fn read_dump_params(path: impl AsRef<Path>) -> Result<RecordBatch> {
    read_dump_until(path.as_ref(), true, &Cancel::default())
}

/// Reads a dump's rows, or its `params`.
#[doc(hidden)]
pub fn read_dump_until(path: &Path, params: bool, cancel: &Cancel) -> Result<RecordBatch> {
    let (mut reader, mut others) = (DumpReader::open_finished(path)?, 0);
    let (mut rows, mut parameters) = (Rows::default(), Parameters::default());
    while let Some(line) = reader.next().transpose()? {
        cancel.check()?;
        match line.batch() {
            Some(batch) if params => parameters.push(batch, &line.fields()[0]),
            None if !params => rows
                .push(&line)
                .map_err(|error| error.context(locate(&reader.files, reader.place)))?,
            _ => others += 1,
        }
    }
    reader.check_lines()?;
    if others > 0 && rows.ins_ids.is_empty() && parameters.batches.is_empty() {
        let problem = if params {
            "no parameters; list them in dump.params"
        } else {
            "only parameters; read it with `read_dump_params`"
        };
        return Err(Error::config(format!("{} has {problem}", path.display())));
    }
    let columns = if params { parameters.finish() } else { rows.finish() };
    if columns.is_empty() {
        return Ok(RecordBatch::new_empty(Arc::new(Schema::empty())));
    }
    RecordBatch::try_from_iter(columns).map_err(Error::other)
}

#[derive(Default)]
struct Rows {
    ins_ids: LargeStringBuilder,
    contents: LargeStringBuilder,
    fields: Vec<(String, Lists)>,
}

impl Rows {
    fn push(&mut self, line: &DumpLine) -> Result<()> {
        let names = || line.fields().iter().map(DumpField::name);
        if self.ins_ids.is_empty() {
            self.fields = names().map(|name| (name.to_owned(), Lists::default())).collect();
        }
        let known = self.fields.iter().map(|(name, _)| name.as_str());
        if !names().eq(known.clone()) {
            let [own, known] =
                [Vec::from_iter(names()), Vec::from_iter(known)].map(|it| it.join(", "));
            return Err(Error::data(format!(
                "the line has the fields {own}, but earlier ones have {known}; dump runs with other fields to folders of their own"
            )));
        }
        self.ins_ids.append_value(line.ins_id());
        self.contents.append_value(line.content());
        self.fields.iter_mut().zip(line.fields()).for_each(|((_, all), field)| all.push(field));
        Ok(())
    }

    fn finish(self) -> Vec<(String, ArrayRef)> {
        let mut columns = Vec::new();
        for (name, mut texts) in [("ins_id", self.ins_ids), ("content", self.contents)] {
            // A slot may have such a name too.
            let name = names::free(name, |name| self.fields.iter().any(|(it, _)| it == name));
            if !texts.values_slice().is_empty() {
                columns.push((name, Arc::new(texts.finish()) as ArrayRef));
            }
        }
        let array = |lists: Lists| {
            if lists.lengths.iter().all(|length| *length == 1) {
                lists.values.finish()
            } else {
                lists.finish()
            }
        };
        columns.extend(self.fields.into_iter().map(|(name, lists)| (name, array(lists))));
        columns
    }
}

#[derive(Default)]
struct Parameters {
    batches: Vec<u64>,
    names: LargeStringBuilder,
    floats: Vec<f32>,
    lengths: Vec<usize>,
}

impl Parameters {
    fn push(&mut self, batch: u64, field: &DumpField) {
        self.batches.push(batch);
        self.names.append_value(field.name());
        self.floats.extend(field.floats());
        self.lengths.push(field.values.len());
    }

    fn finish(mut self) -> Vec<(String, ArrayRef)> {
        vec![
            ("batch".to_owned(), Arc::new(UInt64Array::from(self.batches))),
            ("name".to_owned(), Arc::new(self.names.finish())),
            (
                "values".to_owned(),
                Lists { values: Values::Floats(self.floats), lengths: self.lengths }.finish(),
            ),
        ]
    }
}

/// One field's values in all lines.
#[derive(Default)]
struct Lists {
    values: Values,
    lengths: Vec<usize>,
}

enum Values {
    Ids(Vec<u64>),
    Floats(Vec<f32>),
}

impl Default for Values {
    fn default() -> Self {
        Self::Ids(Vec::new())
    }
}

impl Values {
    fn finish(self) -> ArrayRef {
        match self {
            Self::Ids(ids) => Arc::new(UInt64Array::from(ids)),
            Self::Floats(floats) => Arc::new(Float32Array::from(floats)),
        }
    }
}

impl Lists {
    fn push(&mut self, field: &DumpField) {
        self.lengths.push(field.values.len());
        match &mut self.values {
            Values::Floats(all) => all.extend(field.floats()),
            Values::Ids(all) => match field.ids() {
                Some(ids) => all.extend(ids),
                None => {
                    let earlier = all.iter().map(|whole| *whole as f32);
                    self.values = Values::Floats(earlier.chain(field.floats()).collect());
                }
            },
        }
    }

    fn finish(self) -> ArrayRef {
        let (values, offsets) = (self.values.finish(), OffsetBuffer::from_lengths(self.lengths));
        let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        Arc::new(LargeListArray::new(item, offsets, values, None))
    }
}
