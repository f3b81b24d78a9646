// SHIM: this whole file.
#![allow(missing_docs)]

use oxteam_base::Result;

use crate::epoch::{EpochProgress, EpochRun};
pub use crate::epoch::{EpochProgress as SoFar, StageScopes as Station, WorkerScopes as Line};
pub use crate::hooks::{DumpHook as DumpTap, FetchHook as FetchTap, kept_values as keepable};
pub use crate::ranks::{Communicator as Team, PeerLinks as Transfers};
pub use crate::step::UpdateStats as Pace;

impl EpochRun<'_, '_> {
    pub fn collect_pace(&mut self, stats: &mut Pace) {
        self.collect_update_stats(stats);
    }

    pub fn so_far(&self, whole: bool) -> Result<EpochProgress> {
        self.progress(whole)
    }
}
