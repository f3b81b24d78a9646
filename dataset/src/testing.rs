//! Parsing bytes on the caller's thread, for property tests and fuzz targets.

use std::sync::Arc;

use oxteam_base::stream::{Input, StorageDesc};
use oxteam_base::{Batch, Dtype, Error, Result, Tensor};

use crate::files::DataFile;
use crate::parse::Parser;
use crate::schema::{DatasetDesc, Format, Schema, SlotDesc, Width};
use crate::source::stream::BlockReader;

/// A description with a slot of each kind, as far as the format allows: `y`, `x` of width 2, `n`,
/// `tags`, `w` with weights, and the ins_id `key`.
pub fn every_kind_of_slot(format: Format) -> DatasetDesc {
    let listed =
        |slot: SlotDesc| if format.separator().is_some() { slot.separator('|') } else { slot };
    let mut slots = vec![
        SlotDesc::label("y"),
        SlotDesc::float("x").width(2).default("0"),
        SlotDesc::category("n").log_buckets(2),
        listed(SlotDesc::category("tags").weighted(false)),
        listed(SlotDesc::id("w").weighted(true).width(Width::Any)),
    ];
    if format == Format::LibSvm {
        slots[3].column = Some("10..19".to_owned());
    }
    slots.push(SlotDesc {
        column: format.is_numbered().then(|| "comment".to_owned()),
        ..SlotDesc::skip("key")
    });
    DatasetDesc::new(slots).format(format).ins_id("key")
}

/// Parses a file into a batch of good rows for each block, and counts the bad rows.
///
/// # Panics
///
/// If a column has more or fewer rows than its batch.
pub fn parse(desc: &DatasetDesc, bytes: &[u8]) -> Result<(Vec<Batch>, usize)> {
    let (schema, file) = (Arc::new(Schema::new(desc)?), DataFile::new("bytes".into(), None, false));
    let reader = BlockReader::new(Arc::clone(&schema), Arc::new([file]), &StorageDesc::default());
    let (mut batches, mut bad, mut errors) = (Vec::new(), 0, Vec::new());
    let input = Input::from_bytes(bytes.to_vec()).decompressed()?;
    reader.read_file(0, input, |block| {
        let mut batch = Batch::new(schema.slots());
        Parser::default().parse(&schema, block.raw_rows(), 0, &mut batch, &mut errors);
        let rows = batch.columns.iter().map(|column| column.rows()).chain([errors.len()]);
        let mut rows = rows.chain(desc.has_ins_id().then_some(batch.ins_ids.ends.len()));
        assert!(rows.all(|rows| rows == batch.rows()), "the columns are out of step");
        batch.retain(&errors.iter().map(Option::is_none).collect::<Vec<_>>());
        bad += errors.len() - batch.rows();
        batches.push(batch);
        Ok(true)
    })?;
    Ok((batches, bad))
}

/// Counts the good and the bad rows of MultiSlot or CSV text that has only numbers.
///
/// # Panics
///
/// If the result changes when blanks around each separator force the slow path.
pub fn parse_either_way(desc: &DatasetDesc, bytes: &[u8]) -> Result<(usize, usize)> {
    let rows_of = |bytes: &[u8]| {
        let (batches, bad) = parse(desc, bytes)?;
        let row = |batch: &Batch, row: usize| -> Vec<Vec<u64>> {
            let values = |column: &Tensor| match column.dtype() {
                Dtype::F32 => {
                    let floats = &column.floats()[column.row_range(row)];
                    floats.iter().map(|x| x.to_bits().into()).collect()
                }
                _ => column.ids()[column.row_range(row)].to_vec(),
            };
            batch.columns.iter().map(values).collect()
        };
        let rows = batches.iter().flat_map(|batch| (0..batch.rows()).map(move |at| row(batch, at)));
        Ok::<_, Error>((rows.collect::<Vec<_>>(), bad))
    };
    let (separator, padded): (u8, &[u8]) =
        if desc.format == Format::Csv { (b',', b" , ") } else { (b' ', b"\t ") };
    let spaced = bytes.split(|byte| *byte == separator).collect::<Vec<_>>().join(padded);
    let (quick, careful) = (rows_of(bytes)?, rows_of(&spaced)?);
    assert_eq!(quick, careful);
    Ok((quick.0.len(), quick.1))
}
