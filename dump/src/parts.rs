//! Which files a rank writes: PaddlePaddle's names and its formula for their number.

use oxteam_base::Result;
use oxteam_base::config::require;

use crate::DumpDesc;

/// Each file has a thread, and perhaps a converter.
const MAX_WRITERS: usize = 1024;

/// This trainer's place among those that share a dump.
#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    /// From 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
}

impl Ranks {
    /// The files of this rank. Error keys are relative to the section.
    pub(crate) fn part_names(self, desc: &DumpDesc) -> Result<Vec<String>> {
        let writers =
            (desc.file_num / self.size + usize::from(desc.file_num % self.size > self.rank)).max(1);
        require(
            writers <= MAX_WRITERS,
            "file_num",
            format!("one rank writes at most {MAX_WRITERS} files, not {writers}"),
        )?;
        let stem = self.stem(desc);
        Ok((0..writers).map(|writer| format!("part-{stem}-{writer:05}")).collect())
    }

    pub(crate) fn marker_name(self) -> String {
        format!("_SUCCESS-{:03}", self.rank)
    }

    /// Whether a new run replaces the file of this name. The only rank replaces any dump; one of
    /// several replaces only its own.
    pub(crate) fn replaces(self, desc: &DumpDesc, name: &str) -> bool {
        let is_number = |text: &str, digits: usize| {
            text.len() >= digits && text.bytes().all(|byte| byte.is_ascii_digit())
        };
        if let Some(rank) = name.strip_prefix("_SUCCESS-") {
            return is_number(rank, 3) && (self.size == 1 || name == self.marker_name());
        }
        let parts = name.strip_prefix("part-").and_then(|rest| rest.rsplit_once('-'));
        parts.is_some_and(|(stem, writer)| {
            writer.len() == 5 && is_number(writer, 5) && (self.size == 1 || stem == self.stem(desc))
        })
    }

    fn stem(self, desc: &DumpDesc) -> String {
        desc.filename.clone().unwrap_or_else(|| format!("{:03}", self.rank))
    }
}
