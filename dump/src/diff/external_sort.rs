//! Sorting more byte strings than fit in memory, by merging sorted runs from temporary files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;

use rayon::slice::ParallelSliceMut;

/// This many runs of one level are merged into one run of the next, which bounds the open files.
const FAN_IN: usize = 16;
const BUFFER: usize = 256 << 10;

/// It sorts with `rayon`, so it must be used inside `Pool::install`.
pub(crate) struct Sorter {
    /// How many bytes it holds before it spills them to a file, as a sorted run.
    memory: usize,
    bytes: Vec<u8>,
    records: Vec<Range<usize>>,
    /// The runs, each with its level: how often its records were merged. Higher levels come first.
    runs: Vec<(u32, File)>,
}

/// Records in ascending order.
pub(crate) type Sorted = Box<dyn Iterator<Item = io::Result<Vec<u8>>>>;

impl Sorter {
    pub fn new(memory: usize) -> Self {
        Self { memory, bytes: Vec::new(), records: Vec::new(), runs: Vec::new() }
    }

    pub fn push(&mut self, record: &[u8]) -> io::Result<()> {
        let start = self.bytes.len();
        self.bytes.extend(record);
        self.records.push(start..self.bytes.len());
        if self.bytes.len() + size_of_val(&self.records[..]) >= self.memory {
            self.spill()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Sorted> {
        if self.runs.is_empty() {
            self.sort();
            let Self { bytes, records, .. } = self;
            return Ok(Box::new(records.into_iter().map(move |at| Ok(bytes[at].to_vec()))));
        }
        self.spill()?;
        Ok(Box::new(Merge::new(self.runs)?))
    }

    fn sort(&mut self) {
        self.records.par_sort_unstable_by_key(|at| &self.bytes[at.clone()]);
    }

    fn spill(&mut self) -> io::Result<()> {
        self.sort();
        let run = write_run(self.records.drain(..).map(|at| Ok(&self.bytes[at])))?;
        self.bytes.clear();
        self.runs.push((0, run));
        while let Some([(level, _), .., (last, _)]) = self.runs.last_chunk::<FAN_IN>()
            && level == last
        {
            let level = level + 1;
            let merged = write_run(Merge::new(self.runs.split_off(self.runs.len() - FAN_IN))?)?;
            self.runs.push((level, merged));
        }
        Ok(())
    }
}

/// Writes each record after its length. The file has no name, so even a kill leaves nothing behind.
fn write_run(records: impl Iterator<Item = io::Result<impl AsRef<[u8]>>>) -> io::Result<File> {
    let mut out = BufWriter::with_capacity(BUFFER, tempfile::tempfile()?);
    for record in records {
        let record = record?;
        out.write_all(&record.as_ref().len().to_ne_bytes())?;
        out.write_all(record.as_ref())?;
    }
    let mut file = out.into_inner()?;
    file.rewind().map(|()| file)
}

struct Merge {
    runs: Vec<BufReader<File>>,
    /// The next record of each run that has one, with the run's number.
    heads: BinaryHeap<Reverse<(Vec<u8>, usize)>>,
}

impl Merge {
    fn new(runs: Vec<(u32, File)>) -> io::Result<Self> {
        let runs = runs.into_iter().map(|(_, file)| BufReader::with_capacity(BUFFER, file));
        let mut merge = Self { runs: runs.collect(), heads: BinaryHeap::new() };
        (0..merge.runs.len()).try_for_each(|run| merge.advance(run))?;
        Ok(merge)
    }

    fn advance(&mut self, run: usize) -> io::Result<()> {
        let (file, mut length) = (&mut self.runs[run], [0; size_of::<usize>()]);
        if !file.fill_buf()?.is_empty() {
            file.read_exact(&mut length)?;
            let mut record = vec![0; usize::from_ne_bytes(length)];
            file.read_exact(&mut record)?;
            self.heads.push(Reverse((record, run)));
        }
        Ok(())
    }
}

impl Iterator for Merge {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let Reverse((record, run)) = self.heads.pop()?;
        Some(self.advance(run).map(|()| record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_amount_of_memory_gives_the_same_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut record = || (0..rng.usize(..6)).map(|_| rng.u8(..4)).collect();
        let records: Vec<Vec<u8>> = (0..3000).map(|_| record()).collect();
        let mut expected = records.clone();
        expected.sort();
        for memory in [100, 5000, usize::MAX] {
            let sorted = oxteam_base::Pool::default().install(|| {
                let mut sorter = Sorter::new(memory);
                records.iter().try_for_each(|record| sorter.push(record))?;
                assert!(sorter.runs.len() < 3 * FAN_IN);
                Ok(sorter.finish()?.collect::<io::Result<Vec<_>>>()?)
            });
            assert_eq!(sorted.unwrap(), expected);
        }
    }
}
