//! Scores, recommendations and tables as Arrow's columns.

use std::sync::Arc;

use arrow_array::builder::LargeBinaryBuilder;
use arrow_array::{
    ArrayRef, FixedSizeListArray, Float32Array, LargeListArray, LargeStringArray, RecordBatch,
    UInt64Array,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::Field;
use oxteam_base::{Cancel, Dtype, Error, Result, Tensor, names};
use oxteam_dataset::Data;
use oxteam_engine::Scope;

use super::scorer::{Pending, Scorer};

impl Scorer {
    pub fn predict_data(
        &self,
        data: Data,
        pending: &Pending,
        cancel: &Cancel,
    ) -> Result<RecordBatch> {
        self.check_outputs_are_of_rows()?;
        let desc = self.schema.desc();
        let is_by_user = desc.history.as_ref().is_some_and(|it| it.retrieves());
        // Such scores are matched to the frame's rows by their places alone.
        let expected = match &data {
            Data::Frame(frame) if !is_by_user && !desc.merge_by_lineid => Some(frame.rows() as u64),
            _ => None,
        };
        let mut ins_ids = (desc.has_ins_id() && expected.is_none()).then(LargeBinaryBuilder::new);
        let empty = |id: &_| Tensor::empty(self.plan.program().value_type(*id));
        let mut tensors: Vec<Tensor> = self.outputs.iter().map(empty).collect();
        let take = |scope: &Scope, _: &()| {
            for (all, id) in tensors.iter_mut().zip(&self.outputs).filter(|_| scope.rows() > 0) {
                all.push_rows_of(scope.value(*id), 0..scope.rows());
            }
            if let Some(ins_ids) = &mut ins_ids {
                (0..scope.rows()).for_each(|row| ins_ids.append_value(scope.ins_id(row)));
            }
            Ok(())
        };
        let rows = self.score_data(data, pending, cancel, |_, _, _| Ok(()), take)?;
        if let Some(expected) = expected.filter(|expected| *expected != rows) {
            return Err(Error::data(format!(
                "the data frame has {expected} rows, but they give {rows} scores, which cannot be matched to them; remove the bad rows instead of skipping them, and give a log one event in each row"
            )));
        }
        let key = names::free("ins_id", |key| self.output_names().any(|name| name == key));
        let ins_ids = ins_ids.map(|texts| (key.as_str(), text_array(texts)));
        let outputs = self.output_names().zip(tensors.into_iter().map(tensor_array));
        RecordBatch::try_from_iter(ins_ids.into_iter().chain(outputs)).map_err(Error::other)
    }

    /// The columns `id` and `vector`, whose lists may be of one float.
    pub fn table(&self, name: &str) -> Result<RecordBatch> {
        let ids = self.root.ids(name)?;
        let mut vectors = self.root.rows(name, &ids)?;
        let vectors = lists_of(vectors.width(), values_of(&mut vectors));
        let columns = [("id", Arc::new(UInt64Array::from(ids)) as ArrayRef), ("vector", vectors)];
        RecordBatch::try_from_iter(columns).map_err(Error::other)
    }
}

/// Strings, or bytes if any text is not UTF-8.
pub(super) fn text_array(mut texts: LargeBinaryBuilder) -> ArrayRef {
    let bytes = texts.finish();
    match LargeStringArray::try_from_binary(bytes.clone()) {
        Ok(strings) => Arc::new(strings),
        Err(_) => Arc::new(bytes),
    }
}

fn tensor_array(mut tensor: Tensor) -> ArrayRef {
    let lengths = || (0..tensor.rows()).map(|row| tensor.row_range(row).len());
    let offsets = tensor.offsets().map(|_| OffsetBuffer::from_lengths(lengths()));
    match (offsets, tensor.width(), values_of(&mut tensor)) {
        (Some(offsets), _, values) => {
            Arc::new(LargeListArray::new(item_of(&values), offsets, values, None))
        }
        (None, 1, values) => values,
        (None, width, values) => lists_of(width, values),
    }
}

fn values_of(tensor: &mut Tensor) -> ArrayRef {
    match tensor.dtype() {
        Dtype::F32 => Arc::new(Float32Array::from(std::mem::take(tensor.floats_mut()))),
        _ => Arc::new(UInt64Array::from(std::mem::take(tensor.ids_mut()))),
    }
}

fn lists_of(width: usize, values: ArrayRef) -> ArrayRef {
    Arc::new(FixedSizeListArray::new(item_of(&values), width as i32, values, None))
}

fn item_of(values: &ArrayRef) -> Arc<Field> {
    Arc::new(Field::new_list_field(values.data_type().clone(), true))
}
