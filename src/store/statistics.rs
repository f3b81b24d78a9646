//! What a checkpoint within an epoch stores of the loss and the metrics.
//!
//! A full one has the epoch's statistics and the open window's. Those of GAUC grow with every row,
//! so a delta has only what was added since its base. They merge to the same bits in any pieces.

use oxteam_engine::{Program, Stats};

use super::progress::Progress;

/// The rows that a piece of statistics covers.
#[derive(Clone, Copy)]
pub(crate) enum StatsKind {
    /// The open window's, which are among the epoch's too.
    Window,
    /// Those since the base that are in windows that have ended. It is there if one has.
    AddedClosed,
    /// Those since the base that are in the open window.
    AddedOpen,
}

/// Statistics as words.
pub(crate) type StatsPiece = (StatsKind, Vec<u64>);

impl StatsKind {
    /// In the order in which they apply.
    pub const ALL: [Self; 3] = [Self::Window, Self::AddedClosed, Self::AddedOpen];

    /// Of its tensor.
    pub fn name(self) -> &'static str {
        match self {
            Self::Window => "window",
            Self::AddedClosed => "added_closed",
            Self::AddedOpen => "added_open",
        }
    }
}

/// All ranks' statistics that checkpoints have taken from the workers, or will need.
#[derive(Default)]
pub(crate) struct StatsTracker {
    /// The open window's, up to the last checkpoint.
    window: Option<Stats>,
    /// Of the windows that have ended since the last checkpoint, without what that has.
    closed: Option<Stats>,
    /// The last checkpoint is of this epoch, and a delta may follow it.
    pub has_base: bool,
}

impl StatsTracker {
    /// Makes the progress's statistics the whole epoch's, and takes over the open window.
    pub fn resume(&mut self, progress: &mut Progress, program: &Program) {
        if progress.stats_pieces.is_empty() {
            return;
        }
        let mut epoch = Stats::from_words(program, &progress.so_far.stats);
        for (kind, words) in std::mem::take(&mut progress.stats_pieces) {
            let mut piece = Stats::from_words(program, &words);
            match kind {
                StatsKind::Window => self.window = Some(piece),
                StatsKind::AddedClosed => {
                    epoch.merge(&mut piece);
                    self.window = None;
                }
                StatsKind::AddedOpen => {
                    epoch.merge(&mut piece);
                    add(&mut self.window, &mut piece);
                }
            }
        }
        progress.so_far.stats = epoch.to_words();
    }

    /// Makes `latest`, which covers the rows since the last checkpoint or window, the whole window's.
    pub fn end_window(&mut self, latest: &mut Stats, ends_epoch: bool) {
        self.has_base &= !ends_epoch;
        if self.has_base {
            add(&mut self.closed, latest);
        } else {
            self.closed = None;
        }
        if let Some(mut earlier) = self.window.take() {
            latest.merge(&mut earlier);
        }
    }

    /// What a checkpoint stores, with `latest` as above. One that `adds` to its base stores no more.
    pub fn pieces(&mut self, mut latest: Stats, adds: bool) -> Vec<StatsPiece> {
        add(&mut self.window, &mut latest);
        let mut closed = self.closed.take();
        let pieces = match adds {
            true => vec![
                (StatsKind::AddedClosed, closed.as_mut()),
                (StatsKind::AddedOpen, Some(&mut latest)),
            ],
            false => vec![(StatsKind::Window, self.window.as_mut())],
        };
        pieces.into_iter().filter_map(|(kind, stats)| Some((kind, stats?.to_words()))).collect()
    }
}

fn add(total: &mut Option<Stats>, more: &mut Stats) {
    match total {
        Some(total) => total.merge(more),
        None => *total = Some(more.clone()),
    }
}
