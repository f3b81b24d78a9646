//! A worker's scope.

mod fetch_ahead;
mod scoring;
mod sharding;
mod stages;
mod step;

use std::borrow::Cow;
use std::sync::Arc;

use oxteam_base::{Batch, Error, Result, Tensor, names};

pub use self::fetch_ahead::RowFetcher;
pub use self::sharding::LoadedBatch;
use self::sharding::Sharding;
use crate::exec::{
    Backend, CpuScope, CudaScope, Parameters, Plan, RootScope, RowServer, UpdateScratch,
};
use crate::graph::{Role, ValueId};

/// One worker's values, on its device: its last batch, activations and gradients. Its parent is
/// the root scope.
pub struct Scope {
    backend: Box<dyn Backend>,
    /// The parameters of its own stage.
    params: Arc<Parameters>,
    root: Arc<RootScope>,
    plan: Arc<Plan>,
    /// The batch's values that later stages have sent back.
    received: Vec<(ValueId, Tensor)>,
    /// The dense gradients of the update that was last shown, until the next pull.
    shown_gradients: Vec<Vec<f32>>,
    scratch: UpdateScratch,
    sharding: Sharding,
    epoch: usize,
    sampled_out: usize,
}

oxteam_base::opaque_debug!(Scope);

impl Scope {
    /// A copy of a slot, layer or gradient of the last batch, or else of a root scope's parameter.
    ///
    /// The gradient of a slot or layer is there only if `trainer.keep`, `trainer.fetch` or the
    /// dump names it, and a later stage's value only if `trainer.keep` or the dump does. On a GPU,
    /// this waits for the device.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let program = self.plan.program();
        let Some(id) = program.find(name) else {
            let known = names::suggest(name, program.value_ids().map(|id| program.name(id)));
            return Err(Error::config(format!("no value is named `{name}`; {known}")));
        };
        let whole = &self.root.program;
        let missing = match (whole.role(id), whole.role(whole.primal(id))) {
            (Role::Param(_) | Role::Table(_), _) => return self.root.get(name),
            (Role::Gradient(_), Role::Table(_)) => {
                "covers only the batch's rows; read the gradient of the embedding layer"
            }
            (Role::Gradient(_), _) if !self.plan.training => {
                "is not computed in a forward-only run"
            }
            _ if self.plan.readable[id.0].is_some() || self.received(id).is_some() => {
                return self.read(id).map(Cow::into_owned);
            }
            _ if matches!(program.role(program.primal(id)), Role::Remote(_)) => {
                "is in another stage; list it in trainer.keep"
            }
            _ => "is not kept after a step; list it in trainer.keep",
        };
        Err(Error::config(format!("`{name}` {missing}")))
    }

    /// The parameters that all workers share.
    pub fn root(&self) -> &RootScope {
        &self.root
    }

    /// The number of rows in the last batch.
    pub fn rows(&self) -> usize {
        self.batch().rows()
    }

    /// The instance id of a row of the last batch; empty if there is none.
    pub fn ins_id(&self, row: usize) -> &[u8] {
        self.batch().ins_ids.get(row)
    }
}

/// For the other crates.
#[doc(hidden)]
impl Scope {
    /// For a program that is not split.
    pub fn new(root: &Arc<RootScope>, plan: &Arc<Plan>, worker: usize) -> Result<Self> {
        Self::in_stage(root, 0, plan, worker)
    }

    /// For a stage that this rank runs.
    pub fn in_stage(
        root: &Arc<RootScope>,
        stage: usize,
        plan: &Arc<Plan>,
        worker: usize,
    ) -> Result<Self> {
        let params = RootScope::of_stage(root, stage).own().expect("this rank runs the stage");
        let backend: Box<dyn Backend> = match params.dense.on_gpu() {
            None => Box::new(CpuScope::new(params, plan, worker)),
            Some(dense) => Box::new(CudaScope::new(params, dense, plan, worker)?),
        };
        let received = plan.cut_after.iter().flat_map(|cut| &cut.shown);
        Ok(Self {
            backend,
            params: Arc::clone(params),
            root: Arc::clone(root),
            plan: Arc::clone(plan),
            received: received
                .map(|id| (*id, Tensor::empty(plan.program.value_type(*id))))
                .collect(),
            shown_gradients: Vec::new(),
            scratch: UpdateScratch::default(),
            sharding: Sharding {
                server: RowServer::new(params, plan, worker),
                distinct: Default::default(),
                sums: Vec::new(),
            },
            epoch: 0,
            sampled_out: 0,
        })
    }

    pub fn sums_on_gpus(&self) -> bool {
        self.params.sums_on_gpus()
    }

    /// The number of updates that its stage has made.
    pub fn updates(&self) -> u64 {
        self.params.updates()
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn batch(&self) -> &Batch {
        self.backend.batch()
    }

    /// A slot, or a value that the plan shows.
    pub fn value(&self, id: ValueId) -> &Tensor {
        self.received(id).unwrap_or_else(|| self.backend.value(self.plan.location(id)))
    }

    /// Any value that the plan keeps. Parameters come from the root scope.
    pub fn read(&self, id: ValueId) -> Result<Cow<'_, Tensor>> {
        if let Some(value) = self.received(id) {
            return Ok(Cow::Borrowed(value));
        }
        let program = self.plan.program();
        match (program.role(id), program.role(program.primal(id))) {
            (Role::Param(_) | Role::Table(_), _) => self.root.get(program.name(id)).map(Cow::Owned),
            (_, Role::Param(param)) if !self.shown_gradients.is_empty() => {
                let (shape, values) =
                    (&program.params[param].1.shape, &self.shown_gradients[param]);
                Ok(Cow::Owned(Tensor::from_floats(shape, values.clone())))
            }
            _ => self.backend.read(self.plan.location(id)),
        }
    }

    fn received(&self, id: ValueId) -> Option<&Tensor> {
        self.received.iter().find(|(known, _)| *known == id).map(|(_, value)| value)
    }
}
