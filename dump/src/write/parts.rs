//! Which files a rank writes. Their names and their number are the same as in PaddlePaddle.

use std::io;
use std::path::Path;

use oxteam_base::Result;
use oxteam_base::config::require;
use oxteam_base::stream::StorageDesc;

use crate::desc::DumpDesc;
use crate::marker::{APPENDING, INCOMPLETE, Marker, PartState, SUCCESS, new_run_id};

/// Each file has a thread, and perhaps a converter.
const MAX_WRITERS: usize = 1024;

/// This trainer's place among those that share a dump.
#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    /// This trainer's rank, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The id that the ranks of one job share. Independent trainers that share a folder have none.
    pub job: Option<u64>,
}

/// Where a dump goes.
pub struct Destination<'a> {
    /// The folder, local or remote.
    pub path: &'a Path,
    /// The rank that writes, and how many there are.
    pub ranks: Ranks,
    /// How a remote folder is reached.
    pub storage: &'a StorageDesc,
    /// Files that must not be replaced.
    pub inputs: &'a [&'a Path],
}

/// What a file in the dump folder is. A run of one rank counts any dump there as its own, while
/// one of several ranks counts only the files of its rank.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileKind {
    OurMarker,
    OtherMarker,
    OurPart,
    /// Its name fits a dump with another `dump.filename`, but also other programs' data.
    UnknownPart,
}

/// A remote file cannot be continued after a checkpoint, so its lines go on in `NAME.00001` and so
/// on. This gives the part file's name, and the number of the piece.
pub(crate) fn split_piece(name: &str) -> (&str, u64) {
    let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|it| it.is_ascii_digit());
    let piece = name.rsplit_once('.').filter(|(_, number)| is_number(number));
    piece.and_then(|(part, number)| Some((part, number.parse().ok()?))).unwrap_or((name, 0))
}

pub(crate) fn next_piece(name: &str) -> String {
    let (part, number) = split_piece(name);
    format!("{part}.{:05}", number.saturating_add(1))
}

impl Ranks {
    /// A trainer that has the folder to itself.
    pub const ALONE: Self = Self { rank: 0, size: 1, job: None };

    /// This rank's share of `all` files of a checkpoint, which may have had another number of
    /// ranks. Rank 0 also gets the files that no rank continues.
    pub fn parts_to_resume(self, desc: &DumpDesc, all: &[PartState]) -> Result<Vec<PartState>> {
        let mut own = Vec::new();
        for name in self.part_names(desc)? {
            let pieces = all.iter().filter(|state| split_piece(&state.name).0 == name);
            let pieces = Vec::from_iter(pieces.cloned());
            own.extend(if pieces.is_empty() { vec![PartState::empty(name)] } else { pieces });
        }
        if self.rank == 0 {
            let names = (0..self.size).map(|rank| Self { rank, ..self }.part_names(desc));
            let names = names.collect::<Result<Vec<_>>>()?.concat();
            let is_continued =
                |state: &PartState| names.iter().any(|it| it == split_piece(&state.name).0);
            own.extend(all.iter().filter(|state| !is_continued(state)).cloned());
        }
        Ok(own)
    }

    /// The names of this rank's part files. The keys in errors lack the `dump.` prefix.
    pub(crate) fn part_names(self, desc: &DumpDesc) -> Result<Vec<String>> {
        let writers =
            (desc.file_num / self.size + usize::from(desc.file_num % self.size > self.rank)).max(1);
        let problem = format!("one rank writes at most {MAX_WRITERS} files, not {writers}");
        require(writers <= MAX_WRITERS, "file_num", problem)?;
        let stem = self.stem(desc);
        Ok((0..writers).map(|writer| format!("part-{stem}-{writer:05}")).collect())
    }

    /// The name of this rank's marker with that prefix.
    pub(crate) fn marker(self, prefix: &str) -> String {
        format!("{prefix}{:03}", self.rank)
    }

    /// The content of a marker that lists `files`.
    pub(crate) fn marker_json(
        self,
        files: &[PartState],
        converted_later: bool,
    ) -> io::Result<String> {
        let run_id = format!("{:016x}", self.job.unwrap_or_else(new_run_id));
        let files =
            files.iter().map(|file| PartState { tail_hash: None, ..file.clone() }).collect();
        let marker = Marker { run_id, rank: self.rank, ranks: self.size, files, converted_later };
        Ok(serde_json::to_string_pretty(&marker)? + "\n")
    }

    /// Classifies a file in the folder by its name. `None` is a file that is left alone.
    pub(crate) fn classify(self, desc: &DumpDesc, name: &str) -> Option<FileKind> {
        let is_number = |text: &str, digits: usize| {
            text.len() >= digits && text.bytes().all(|byte| byte.is_ascii_digit())
        };
        let rank = [SUCCESS, APPENDING, INCOMPLETE].iter().find_map(|kind| name.strip_prefix(kind));
        if let Some(rank) = rank.filter(|rank| is_number(rank, 3)) {
            let ours = self.size == 1 || rank.parse() == Ok(self.rank);
            return Some(if ours { FileKind::OurMarker } else { FileKind::OtherMarker });
        }
        let (stem, writer) = split_piece(name).0.strip_prefix("part-")?.rsplit_once('-')?;
        let rank = desc.filename.as_ref().and_then(|it| stem.strip_prefix(it)?.strip_prefix('-'));
        match self.size {
            _ if writer.len() != 5 || !is_number(writer, 5) => None,
            _ if stem == self.stem(desc) => Some(FileKind::OurPart),
            1 if is_number(rank.unwrap_or(stem), 3) => Some(FileKind::OurPart),
            1 => Some(FileKind::UnknownPart),
            _ => None,
        }
    }

    fn stem(self, desc: &DumpDesc) -> String {
        match &desc.filename {
            Some(name) if self.job.is_some() => format!("{name}-{:03}", self.rank),
            Some(name) => name.clone(),
            None => format!("{:03}", self.rank),
        }
    }
}
