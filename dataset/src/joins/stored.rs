//! A side table as a saved model carries it: a Parquet file in which each column is a list of texts.

use std::sync::Arc;

use oxteam_base::{Error, Result, Tensor};
use parquet::basic::{Compression, Repetition, Type as PhysicalType};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;

use crate::schema::texts_of;

const GROUP_ROWS: usize = 1 << 16;

pub(super) fn to_parquet(headings: &[&str], columns: &[Tensor]) -> Result<Vec<u8>> {
    write(headings, columns)
        .map_err(|error| Error::other(format!("cannot store a joined table: {error}")))
}

fn write(headings: &[&str], columns: &[Tensor]) -> parquet::errors::Result<Vec<u8>> {
    let list = |name: &&str| {
        let leaf = Type::primitive_type_builder(name, PhysicalType::BYTE_ARRAY);
        leaf.with_repetition(Repetition::REPEATED).build().map(Arc::new)
    };
    let fields = headings.iter().map(list).collect::<Result<_, _>>()?;
    let schema = Type::group_type_builder("table").with_fields(fields).build()?;
    // The bytes are hashed to notice a change, so they must not name the writer's version.
    let properties = WriterProperties::builder()
        .set_created_by("oxteam".to_owned())
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::None);
    let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), properties.build().into())?;
    for first in (0..columns[0].rows()).step_by(GROUP_ROWS) {
        let mut group = file.next_row_group()?;
        for column in columns {
            let (mut values, mut definitions, mut repetitions) =
                (Vec::new(), Vec::new(), Vec::new());
            for row in first..column.rows().min(first + GROUP_ROWS) {
                let before = values.len();
                values.extend(texts_of(column, row).map(ByteArray::from));
                let count = values.len() - before;
                definitions.resize(definitions.len() + count.max(1), i16::from(count > 0));
                repetitions.push(0);
                repetitions.resize(definitions.len(), 1);
            }
            if let Some(mut writer) = group.next_column()? {
                writer.typed::<ByteArrayType>().write_batch(
                    &values,
                    Some(&definitions),
                    Some(&repetitions),
                )?;
                writer.close()?;
            }
        }
        group.close()?;
    }
    file.into_inner()
}
