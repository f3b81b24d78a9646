//! Column chunks whose values are indices into a dictionary page.
//!
//! The `parquet` crate would copy an entry for each row, and a slot would hash each copy. Here the
//! page is decoded and hashed once. The crate gets the numbers from 0 up in its place, and so
//! returns the indices.

use std::sync::Arc;

use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::{ColumnReader, get_column_reader};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::RowGroupReader;
use parquet::schema::types::{ColumnDescriptor, Type};

use super::{Column, Scalar};
use crate::schema::{Field, Kind};

/// The id of an entry that is missing or invalid, or whose id this happens to be.
pub(crate) const NO_ID: u64 = 0;

pub(crate) struct Dictionary {
    pub entries: Column,
    /// What the slot makes of each entry.
    pub ids: Vec<u64>,
}

impl Dictionary {
    /// Hashes the `count` entries, of which none is null.
    pub fn new(entries: Column, count: usize, field: &Field) -> Self {
        let mut text = Vec::new();
        let id_of = |entry: usize| {
            let value = entries.single(entry);
            text.clear();
            value.write(&mut text);
            let is_text =
                matches!(value, Scalar::Text(_) | Scalar::Signed(_) | Scalar::Unsigned(_));
            field
                .read(&text)
                .ok()
                .flatten()
                .and_then(|it| it.id())
                .filter(|_| is_text)
                .unwrap_or(NO_ID)
        };
        Self { ids: (0..count).map(id_of).collect(), entries }
    }

    /// The dictionary of a leaf column, and a reader of its indices. `None` unless the slot makes
    /// ids from the values' text, and every page uses the dictionary.
    pub fn open(
        group: &dyn RowGroupReader,
        leaf: usize,
        field: &Field,
    ) -> Result<Option<(Arc<Self>, ColumnReader)>> {
        let chunk = group.metadata().column(leaf);
        let (column, is_category) =
            (chunk.column_descr(), matches!(field.kind, Kind::Category { .. }));
        let reads_text = match column.physical_type() {
            PhysicalType::BYTE_ARRAY => is_category || field.kind == Kind::Id,
            PhysicalType::INT32 | PhysicalType::INT64 => is_category,
            _ => false,
        };
        // A writer turns to plain pages once the dictionary is full. Without statistics on the
        // pages, a chunk that lists any other encoding may have done so.
        let encodings = chunk.page_encoding_stats_mask().unwrap_or(chunk.encodings_mask());
        #[expect(deprecated, reason = "old files list it for their levels")]
        let is_for_levels = |encoding| matches!(encoding, Encoding::RLE | Encoding::BIT_PACKED);
        let is_indexed = encodings.encodings().all(|it| is_dictionary(it) || is_for_levels(it));
        if !reads_text || !is_indexed || field.separator.is_some() || field.weighted {
            return Ok(None);
        }
        let mut pages = group.get_column_page_reader(leaf)?;
        let Some(Page::DictionaryPage { buf, num_values, .. }) = pages.get_next_page()? else {
            return Ok(None);
        };

        let path = column.path().clone();
        let required = Arc::new(ColumnDescriptor::new(column.self_type_ptr(), 0, 0, path.clone()));
        let first = Some(Page::DataPage {
            buf,
            num_values,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        });
        let mut reader = get_column_reader(required.clone(), Box::new(Pages { first, rest: None }));
        let entries =
            Column::read(&mut reader, &required, num_values as usize, field.is_canonical)?;
        let dictionary = Arc::new(Self::new(entries, num_values as usize, field));

        let buf = (0..num_values).flat_map(u32::to_le_bytes).collect::<Vec<u8>>().into();
        let first =
            Page::DictionaryPage { buf, num_values, encoding: Encoding::PLAIN, is_sorted: false };
        let int32 =
            Arc::new(Type::primitive_type_builder(column.name(), PhysicalType::INT32).build()?);
        let indices =
            ColumnDescriptor::new(int32, column.max_def_level(), column.max_rep_level(), path);
        let pages = Box::new(Pages { first: Some(first), rest: Some(pages) });
        Ok(Some((dictionary, get_column_reader(Arc::new(indices), pages))))
    }
}

fn is_dictionary(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY)
}

/// One page of our own, and then any pages of indices.
struct Pages {
    first: Option<Page>,
    rest: Option<Box<dyn PageReader>>,
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let (None, Some(rest)) = (&self.first, &mut self.rest) else {
            return Ok(self.first.take());
        };
        match rest.get_next_page()? {
            Some(page) if !page.is_data_page() || !is_dictionary(page.encoding()) => {
                Err(ParquetError::General("a page has an encoding that is not listed".to_owned()))
            }
            page => Ok(page),
        }
    }

    /// It is only asked after the first page.
    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.rest.as_mut().map_or(Ok(None), |rest| rest.peek_next_page())
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page().map(drop)
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.rest.as_mut().map_or(Ok(true), |rest| rest.at_record_boundary())
    }
}
