//! Formatting the lines of rows and parameters. Workers do this, so that writer threads only write.

mod chunk;
mod number;

use oxteam_base::config::require;
use oxteam_base::{Batch, Dtype, Result, Tensor, mix64};
use xxhash_rust::xxh64::xxh64;

pub use self::chunk::Chunk;
use self::number::MAX_LEN;
use crate::desc::{DumpDesc, DumpFormat, DumpSample};

/// How a run's dump lines are written, and which rows get one.
pub struct LineFormat {
    format: DumpFormat,
    decimals: usize,
    prefix: bool,
    sample: Option<(DumpSample, u64)>,
    seed: u64,
    /// `\tNAME:` for each field.
    labels: Vec<String>,
}

impl LineFormat {
    /// Validates `desc`. `fields` are its fields with ranges such as `C1..C26` expanded. The keys
    /// in errors lack the `dump.` prefix.
    pub fn new(
        desc: &DumpDesc,
        fields: &[&str],
        default_prefix: bool,
        has_ins_id: bool,
        seed: u64,
    ) -> Result<Self> {
        desc.check()?;
        let can_sample = has_ins_id || desc.sample != Some(DumpSample::InsId);
        let problem = "the rows have no ins_id; set dataset.ins_id, or sample with \"random\"";
        require(can_sample, "sample", problem)?;
        Ok(Self {
            format: desc.format,
            decimals: desc.decimals,
            prefix: desc.prefix.unwrap_or(default_prefix && desc.format != DumpFormat::Simple),
            sample: desc.sample.map(|sample| (sample, desc.interval)),
            seed,
            labels: fields.iter().map(|name| format!("\t{name}:")).collect(),
        })
    }

    /// Adds a line for each sampled row. `field(i)` gives the tensor of the i-th field.
    pub fn write_rows<'a>(
        &self,
        chunk: &mut Chunk,
        batch: &Batch,
        field: impl Fn(usize) -> &'a Tensor,
    ) {
        if self.labels.is_empty() {
            return;
        }
        for row in (0..batch.rows()).filter(|row| self.is_sampled(batch, *row)) {
            if self.prefix {
                chunk.push_escaped(batch.ins_ids.get(row));
                chunk.push(b"\t");
                chunk.push_escaped(batch.contents.get(row));
            }
            for (index, label) in self.labels.iter().enumerate() {
                let tensor = field(index);
                let range = tensor.row_range(row);
                if self.format != DumpFormat::Simple {
                    chunk.push(label.as_bytes());
                    chunk.push_integer(range.len() as u64);
                    if !range.is_empty() || self.format != DumpFormat::PaddleLegacy {
                        chunk.push(b":");
                    }
                } else if index > 0 || self.prefix {
                    chunk.push(b"\t");
                }
                match tensor.dtype() {
                    Dtype::F32 => self.push_floats(chunk, &tensor.floats()[range], self.format),
                    _ => chunk.push_each(
                        &tensor.ids()[range],
                        separator(self.format),
                        MAX_LEN,
                        number::integer,
                    ),
                }
            }
            chunk.end_line();
        }
    }

    /// Adds a line with a whole parameter. The simple format borrows Paddle's form for it.
    pub fn write_param(&self, chunk: &mut Chunk, batch: u64, name: &str, values: &[f32]) {
        let legacy = self.format == DumpFormat::PaddleLegacy;
        chunk.push(if legacy { b"(" } else { b"(0," });
        chunk.push_integer(batch);
        chunk.push(b",");
        chunk.push(name.as_bytes());
        chunk.push(if legacy { b"):" } else { b")" });
        let is_simple = self.format == DumpFormat::Simple;
        self.push_floats(chunk, values, if is_simple { DumpFormat::Paddle } else { self.format });
        chunk.end_line();
    }

    fn is_sampled(&self, batch: &Batch, row: usize) -> bool {
        self.sample.is_none_or(|(sample, interval)| {
            let hash = match sample {
                DumpSample::InsId => xxh64(batch.ins_ids.get(row), 0),
                DumpSample::Random => mix64(mix64(!self.seed) ^ batch.origins[row].number),
            };
            hash.is_multiple_of(interval)
        })
    }

    fn push_floats(&self, chunk: &mut Chunk, values: &[f32], format: DumpFormat) {
        let (separator, decimals) = (separator(format), self.decimals);
        match format {
            DumpFormat::Paddle | DumpFormat::PaddleLegacy => {
                chunk.push_each(values, separator, MAX_LEN, number::general)
            }
            DumpFormat::Exact => chunk.push_each(values, separator, MAX_LEN, number::shortest),
            DumpFormat::Simple => {
                chunk.push_each(values, separator, MAX_LEN + decimals, |out, x| {
                    number::fixed(out, x, decimals)
                })
            }
        }
    }
}

fn separator(format: DumpFormat) -> u8 {
    match format {
        DumpFormat::Paddle | DumpFormat::Exact => b',',
        DumpFormat::PaddleLegacy => b':',
        DumpFormat::Simple => b' ',
    }
}
