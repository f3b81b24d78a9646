//! Reading a Parquet file, a block of rows at a time.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use oxteam_base::stream::Input;
use oxteam_base::{Error, ErrorKind, Result, catch_panic};
use parquet::column::reader::ColumnReader;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::blocks::{BLOCK_ROWS, ColumnBlocks};
use super::dictionary::Dictionary;
use super::{Column, Columns, Scalar, names};
use crate::parse::block::{Block, BufferPool};
use crate::parse::headings::Headings;
use crate::parse::partitions::Partitions;
use crate::schema::{Field, Kind, Schema};

/// Whether a file starts as Parquet does: the magic, and then a page header or a footer.
pub(crate) fn has_magic(start: &[u8]) -> bool {
    matches!(start, [b'P', b'A', b'R', b'1', 0x15, ..])
}

/// The leaf columns that one field reads, and how it reads them.
#[derive(Default)]
struct Projection {
    leaves: Range<usize>,
    /// `None` if the values are wanted as they are.
    field: Option<Field>,
    /// The leaves are the members of one Spark ML vector.
    is_vector: bool,
}

type LeafReader = (ColumnReader, ColumnDescPtr, Option<Arc<Dictionary>>);

pub(crate) struct ParquetFile {
    reader: SerializedFileReader<File>,
    /// One for each field.
    projections: Vec<Projection>,
    next_group: usize,
    /// The current row group's readers, in the order of `projections`.
    group: Vec<Vec<LeafReader>>,
    rows_left: usize,
    blocks: ColumnBlocks,
    bytes_per_row: f64,
}

impl ParquetFile {
    /// Opens the file, with no columns chosen yet.
    pub fn new(mut input: Input) -> Result<Self> {
        if input.peek(4)? != b"PAR1" {
            return Err(Error::data(
                "this is no Parquet file; check dataset.format and dataset.files",
            ));
        }
        let file = input.into_file()?;
        let length = file.metadata()?.len();
        let reader = guarded(|| SerializedFileReader::new(file))?;
        let bytes_per_row =
            length as f64 / reader.metadata().file_metadata().num_rows().max(1) as f64;
        let (projections, group) = Default::default();
        Ok(Self {
            reader,
            projections,
            next_group: 0,
            group,
            rows_left: 0,
            blocks: ColumnBlocks::default(),
            bytes_per_row,
        })
    }

    /// Opens the file, and chooses the columns that the slots take.
    pub fn open(schema: &Schema, input: Input, partitions: &Partitions) -> Result<Self> {
        let file = Self::new(input)?;
        let (leaves, names) = (file.names(), file.names_for(schema));
        let is_vector = |leaf: usize| {
            names.get(leaf).is_some_and(|name| names::vector_name(&leaves[leaf..]) == Some(name))
        };
        let is_list = |leaf: usize| file.is_list(leaf) || is_vector(leaf);
        let headings = Headings::of_leaves(&names, &is_list, partitions);
        let starts = headings.place(schema).map_err(|mismatch| Error::data(mismatch.problem))?;
        let constants = partitions.constants(schema, |index| starts[index].is_none());
        let projections = schema.fields.iter().zip(starts).map(|(field, start)| {
            let (Some(start), true) = (start, field.is_used()) else {
                return Projection::default();
            };
            let is_vector = is_vector(start);
            let width = if is_vector { names::VECTOR.len() } else { headings.width(field, start) };
            Projection { leaves: start..start + width, field: Some(field.clone()), is_vector }
        });
        let projections = projections.collect();
        Ok(Self {
            projections,
            blocks: ColumnBlocks { constants, ..ColumnBlocks::default() },
            ..file
        })
    }

    /// The name of each leaf column: that of its top-level field, or within a struct its path.
    pub fn names(&self) -> Vec<String> {
        names::of_leaves(self.leaves())
    }

    /// The column names as a user would list them, with one name for a whole vector.
    pub fn headings(&self) -> Vec<String> {
        let (names, mut headings) = (self.names(), Vec::new());
        let mut rest = &names[..];
        while let [first, ..] = rest {
            let vector = names::vector_name(rest);
            headings.push(vector.unwrap_or(first).to_owned());
            rest = &rest[vector.map_or(1, |_| names::VECTOR.len())..];
        }
        headings
    }

    /// Like `names`, but a leaf gets its short name if a slot uses that and no leaf has it in full.
    fn names_for(&self, schema: &Schema) -> Vec<String> {
        let mut names = self.names();
        let lowercase = |name: &String| name.to_lowercase();
        let known: HashSet<_> = names.iter().map(lowercase).collect();
        let used = schema.fields.iter().filter(|field| field.is_used());
        let unknown = &used.map(|field| lowercase(&field.heading)).collect::<HashSet<_>>() - &known;
        for leaf in 0..names.len() {
            let vector = names::vector_name(&names[leaf..]).map(str::to_owned);
            let short = vector.or_else(|| names::short_name(self.leaves(), leaf));
            if let Some(short) = short.filter(|short| unknown.contains(&lowercase(short))) {
                names[leaf] = short;
            }
        }
        names
    }

    /// Gives `take` each row's values in these columns, as texts. A null becomes an empty text, and
    /// a column that the file lacks has no values.
    pub fn for_each_row<const N: usize>(
        self,
        columns: [&str; N],
        mut take: impl FnMut([Vec<String>; N]),
    ) -> Result<()> {
        let names = self.names();
        let leaves = columns.map(|column| {
            let leaf = names.iter().position(|name| name == column);
            Projection { leaves: leaf.map_or(0..0, |leaf| leaf..leaf + 1), ..Projection::default() }
        });
        let mut file = Self { projections: leaves.into(), ..self };
        file.blocks.rows = BLOCK_ROWS.end;
        let text = |value: Scalar<'_>| String::from_utf8_lossy(&value.to_text()).into_owned();
        while let Some((Columns(all), rows)) = guarded(|| file.decode())? {
            for row in 0..rows {
                take(std::array::from_fn(|index| {
                    all[index].iter().flat_map(|column| column.row(row)).map(text).collect()
                }));
            }
        }
        Ok(())
    }

    pub fn is_list(&self, leaf: usize) -> bool {
        self.leaves().column(leaf).max_rep_level() > 0
    }

    /// The next rows, or `None` at the end.
    pub fn next_block(&mut self, file: u32, pool: &BufferPool) -> Result<Option<Block>> {
        let done = self.blocks.rows_done;
        let Some(decoded) = guarded(|| self.decode())? else {
            let promised = self.reader.metadata().file_metadata().num_rows();
            if done.cast_signed() != promised {
                return Err(damaged(format!("it has {done} of its {promised} rows")));
            }
            return Ok(None);
        };
        let position = ((done + decoded.1 as u64) as f64 * self.bytes_per_row) as u64;
        Ok(Some(self.blocks.next(decoded, position, file, pool)))
    }

    fn decode(&mut self) -> parquet::errors::Result<Option<(Columns, usize)>> {
        while self.rows_left == 0 {
            if self.next_group == self.reader.num_row_groups() {
                return Ok(None);
            }
            let group = self.reader.get_row_group(self.next_group)?;
            let open = |leaf: usize, projection: &Projection| {
                let field = projection.field.as_ref().filter(|_| !projection.is_vector);
                let found =
                    field.map_or(Ok(None), |field| Dictionary::open(&*group, leaf, field))?;
                let (dictionary, reader) = found.unzip();
                let reader = reader.map_or_else(|| group.get_column_reader(leaf), Ok)?;
                Ok((reader, self.leaves().column(leaf), dictionary))
            };
            let readers = self
                .projections
                .iter()
                .map(|it| it.leaves.clone().map(|leaf| open(leaf, it)).collect());
            self.group = readers.collect::<parquet::errors::Result<_>>()?;
            self.rows_left = group.metadata().num_rows().try_into()?;
            self.next_group += 1;
        }
        let rows = self.blocks.rows.min(self.rows_left);
        self.rows_left -= rows;
        let mut fields = Vec::new();
        for (readers, projection) in self.group.iter_mut().zip(&self.projections) {
            let field = projection.field.as_ref();
            let is_canonical = field.is_some_and(|field| field.is_canonical);
            let read = |(reader, leaf, dictionary): &mut LeafReader| match dictionary {
                Some(dictionary) => Column::read_indices(reader, leaf, rows, dictionary),
                None => Column::read(reader, leaf, rows, is_canonical),
            };
            let leaves = readers.iter_mut().map(read).collect::<Result<Vec<_>, _>>()?;
            fields.push(if projection.is_vector {
                // A slot of floats takes all of a vector's numbers, zeros included.
                let dense_width = field.filter(|it| it.kind == Kind::Float).and_then(|it| it.width);
                vec![Column::vector(&leaves, rows, dense_width)?]
            } else {
                leaves
            });
        }
        Ok(Some((Columns(fields), rows)))
    }

    fn leaves(&self) -> &SchemaDescriptor {
        self.reader.metadata().file_metadata().schema_descr()
    }
}

/// Turns the decoder's errors into ours, and its panics too, which some damaged files cause.
fn guarded<T>(decode: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    catch_panic(|| decode().map_err(damaged)).map_err(|error| match error.kind() {
        ErrorKind::Panic => damaged("its pages cannot be decoded"),
        _ => error,
    })
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data(format!(
        "the Parquet file is truncated, damaged or of a kind that is not supported ({cause}); copy or export it again"
    ))
}
