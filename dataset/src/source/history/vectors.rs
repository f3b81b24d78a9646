//! A catalogue's items and their vectors as a Parquet file.

use std::io::Write;

use oxteam_base::{Error, Result};
use parquet::data_type::{ByteArray, ByteArrayType, FloatType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::Catalogue;

const GROUP_FLOATS: usize = 1 << 22;

impl Catalogue {
    /// Writes the columns `item` and `vector`. `vectors` has `dim` floats for each item.
    pub fn write_parquet(
        &self,
        vectors: &[f32],
        dim: usize,
        out: &mut (dyn Write + Send),
    ) -> Result<()> {
        self.write_groups(vectors, dim, out).map_err(Error::other)
    }

    fn write_groups(
        &self,
        vectors: &[f32],
        dim: usize,
        out: &mut (dyn Write + Send),
    ) -> parquet::errors::Result<()> {
        let is_text = (0..self.len()).all(|item| str::from_utf8(self.text(item)).is_ok());
        let schema = parse_message_type(&format!(
            "message items {{
               required binary item {};
               required group vector (LIST) {{ repeated group list {{ required float element; }} }}
             }}",
            if is_text { "(STRING)" } else { "" }
        ))?;
        let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
        let mut file = SerializedFileWriter::new(out, schema.into(), properties.into())?;
        let rows = GROUP_FLOATS.div_ceil(dim);
        for (first, floats) in (0..).step_by(rows).zip(vectors.chunks(rows * dim)) {
            let mut group = file.next_row_group()?;
            if let Some(mut column) = group.next_column()? {
                let texts: Vec<ByteArray> =
                    (first..first + floats.len() / dim).map(|it| self.text(it).into()).collect();
                column.typed::<ByteArrayType>().write_batch(&texts, None, None)?;
                column.close()?;
            }
            if let Some(mut column) = group.next_column()? {
                let repetitions: Vec<i16> =
                    (0..floats.len()).map(|at| (at % dim > 0).into()).collect();
                column.typed::<FloatType>().write_batch(
                    floats,
                    Some(&vec![1; floats.len()]),
                    Some(&repetitions),
                )?;
                column.close()?;
            }
            group.close()?;
        }
        file.close().map(drop)
    }
}
