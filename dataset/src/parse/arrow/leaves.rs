//! The leaf columns of an Arrow schema, named as Parquet's are.

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema};
use oxteam_base::Result;

use super::items::{Items, Reading};
use crate::parse::parquet::Column;

/// A column of single values or of lists, which may be a member of a struct or a map.
#[derive(Clone)]
pub(super) struct Leaf {
    pub name: String,
    /// Its top-level column, and then the member to take of each struct on the way.
    path: Vec<usize>,
    pub is_list: bool,
    pub is_uuid: bool,
}

impl Leaf {
    pub fn all_of(schema: &Schema) -> Vec<Self> {
        let mut leaves = Vec::new();
        for (index, field) in schema.fields().iter().enumerate() {
            let (name, path) = (field.name().clone(), vec![index]);
            Self { name, path, is_list: false, is_uuid: false }.add_below(field, &mut leaves);
        }
        leaves
    }

    fn add_below(self, field: &Field, leaves: &mut Vec<Self>) {
        match field.data_type() {
            DataType::List(item)
            | DataType::LargeList(item)
            | DataType::FixedSizeList(item, _)
            | DataType::Map(item, _) => Self { is_list: true, ..self }.add_below(item, leaves),
            DataType::Struct(members) => {
                for (index, member) in members.iter().enumerate() {
                    let name = format!("{}.{}", self.name, member.name());
                    let path = [&self.path[..], &[index]].concat();
                    Self { name, path, ..self }.add_below(member, leaves);
                }
            }
            _ => {
                let is_uuid = field.extension_type_name() == Some("arrow.uuid");
                leaves.push(Self { is_uuid, ..self });
            }
        }
    }

    /// Its values in so many `rows` of the batch, from the `first` on.
    pub fn read(
        &self,
        batch: &RecordBatch,
        (first, rows): (usize, usize),
        how: &mut Reading,
    ) -> Result<Column> {
        let array = batch.column(self.path[0]).slice(first, rows);
        let column = Items::default().column(&array, &self.path[1..], how);
        column.map_err(|error| error.context(format!("column `{}`", self.name)))
    }
}
