//! What a checkpoint within an epoch stores of the loss and the metrics.
//!
//! A full checkpoint has the statistics of the epoch, and those of the open window (the batches
//! since the last point on the charts). Those of GAUC grow with every row, so a delta has only what
//! was added since its base. However they are cut into pieces, they merge to the same bits.

use oxteam_engine::{Program, Stats};

use super::Progress;

/// The rows that a piece of statistics covers.
#[derive(Clone, Copy)]
pub(crate) enum StatsKind {
    /// The rows of the open window, which the epoch's statistics also include.
    Window,
    /// The rows since the base that are in windows that have ended. It is absent if none has.
    AddedClosed,
    /// The rows since the base that are in the open window.
    AddedOpen,
}

/// Statistics, serialised as 64-bit words.
pub(crate) type StatsPiece = (StatsKind, Vec<u64>);

impl StatsKind {
    /// In the order in which they apply.
    pub const ALL: [Self; 3] = [Self::Window, Self::AddedClosed, Self::AddedOpen];

    /// The name of its tensor.
    pub fn name(self) -> &'static str {
        match self {
            Self::Window => "window",
            Self::AddedClosed => "added_closed",
            Self::AddedOpen => "added_open",
        }
    }
}

/// Keeps the statistics, summed over the ranks, that the next checkpoint or window will need.
#[derive(Default)]
pub(crate) struct StatsTracker {
    /// Those of the open window, up to the last checkpoint.
    window: Option<Stats>,
    /// Those of the rows since the last checkpoint that are in windows that have ended.
    closed: Option<Stats>,
    /// The last checkpoint is of this epoch, and a delta may follow it.
    pub has_base: bool,
}

impl StatsTracker {
    /// Merges a checkpoint's pieces into the epoch's statistics, and restores the open window.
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

    /// Extends `latest`, which covers the rows since the last checkpoint or window, to the whole
    /// window.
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

    /// The pieces for a checkpoint to store. `latest` covers the rows since the last checkpoint or
    /// window.
    pub fn pieces(&mut self, mut latest: Stats, is_delta: bool) -> Vec<StatsPiece> {
        add(&mut self.window, &mut latest);
        let mut closed = self.closed.take();
        let pieces = if is_delta {
            vec![
                (StatsKind::AddedClosed, closed.as_mut()),
                (StatsKind::AddedOpen, Some(&mut latest)),
            ]
        } else {
            vec![(StatsKind::Window, self.window.as_mut())]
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
