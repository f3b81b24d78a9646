//! Which stage and which rank hold each parameter.

use std::sync::Arc;

use oxteam_base::Result;

use crate::device::Shard;
use crate::exec::{Parameters, RootScope};
use crate::graph::Role;
use crate::passes::Partition;

/// The parameters of one stage.
pub struct StageRoot {
    /// `None` on a rank that does not run the stage.
    pub root: Option<Arc<RootScope>>,
    /// The ranks that run it, ascending.
    pub ranks: Vec<usize>,
}

pub(super) enum Holder {
    /// The program is not split, or is one stage of one that is.
    Own(Arc<Parameters>),
    Stages(Arc<Partition>, Vec<StageRoot>),
}

/// For the other crates.
#[doc(hidden)]
impl RootScope {
    /// The parameters of all stages together, as the rank `shard` of the job sees them.
    pub fn of_stages(partition: &Arc<Partition>, shard: Shard, stages: Vec<StageRoot>) -> Self {
        let own = stages.iter().find_map(|stage| stage.root.as_ref());
        let pool = own.map(|root| root.pool.clone()).unwrap_or_default();
        let holder = Holder::Stages(Arc::clone(partition), stages);
        Self { program: Arc::clone(&partition.whole), shard, holder, pool }
    }

    /// The parameters of a stage that this rank runs.
    pub fn of_stage(whole: &Arc<Self>, stage: usize) -> &Arc<Self> {
        whole.stages().get(stage).and_then(|stage| stage.root.as_ref()).unwrap_or(whole)
    }

    /// The first rank that has a dense parameter, unless this one has it too.
    pub fn other_holder(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.stage_with(name)?.filter(|stage| stage.root.is_none()).map(|stage| stage.ranks[0]))
    }

    /// A function from a table's id to the rank that holds its row.
    pub fn owners(&self, table: &str) -> Result<impl Fn(u64) -> usize + use<>> {
        let fixed = self.table_spec(table)?.desc.rows.is_some();
        let ranks = self.stage_with(table)?.map(|stage| stage.ranks.clone());
        let ranks = ranks.unwrap_or_else(|| (0..self.shard.size).collect());
        let shard = Shard { rank: 0, size: ranks.len() };
        Ok(move |id| if shard.size == 1 { ranks[0] } else { ranks[shard.owner(id, fixed)] })
    }
}

impl RootScope {
    /// `None` if the stages hold the parameters.
    pub(crate) fn own(&self) -> Option<&Arc<Parameters>> {
        if let Holder::Own(params) = &self.holder { Some(params) } else { None }
    }

    /// All the parameters on this rank, stage by stage.
    pub(super) fn parts(&self) -> impl Iterator<Item = &Arc<Parameters>> {
        let stages = self.stages().iter().filter_map(|stage| stage.root.as_ref()?.own());
        stages.chain(self.own())
    }

    /// The part that holds a parameter, and its number among the tables or the dense parameters
    /// there. `None` if its stage is on other ranks.
    pub(super) fn locate(&self, name: &str) -> Result<Option<(&Parameters, usize)>> {
        let holder = self.stage_with(name)?.map_or(Some(self), |stage| stage.root.as_deref());
        let Some(params) = holder.and_then(Self::own) else { return Ok(None) };
        match params.program.find(name).map(|id| params.program.role(id)) {
            Some(Role::Param(index) | Role::Table(index)) => Ok(Some((params, index))),
            _ => Err(self.no_such(name)),
        }
    }

    fn stages(&self) -> &[StageRoot] {
        if let Holder::Stages(_, stages) = &self.holder { stages } else { &[] }
    }

    fn stage_with(&self, name: &str) -> Result<Option<&StageRoot>> {
        let id = self.program.find(name).ok_or_else(|| self.no_such(name))?;
        let Holder::Stages(partition, stages) = &self.holder else { return Ok(None) };
        Ok(Some(&stages[partition.stage_of(id)]))
    }
}
