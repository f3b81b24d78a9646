//! Splitting one model across devices and machines.
//!
//! Each run of layers on one device is a stage. [`split`] shows the stages of a description: the
//! ops of each, and the values that cross between them.
//!
//! ```
//! use oxteam::*;
//!
//! let model = ModelDesc::new([
//!     LayerDesc::new("vec", "embedding", ["item"]).with("table", "items"),
//!     LayerDesc::new("logit", "linear", ["vec"]).with("units", 1).device("cuda"),
//!     LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]).device("cuda"),
//! ]);
//! let desc = TrainerDesc::new(DatasetDesc::new([SlotDesc::label("click"), SlotDesc::id("item")]))
//!     .model(model.tables([TableDesc::new("items", 8)]).loss("loss"));
//!
//! let split = heter::split(&desc)?;
//! assert_eq!(split.trainer_program().forward.exit, ["click", "vec"]);
//! assert_eq!(split.worker_program(2)?.backward.exit, ["vec@GRAD"]);
//! # Ok::<(), Error>(())
//! ```

mod dot;

use std::collections::BTreeSet;

use oxteam_base::{Error, Result};
use oxteam_engine::{self as engine, Partition, Plan, Role, ValueId};

use super::MultiTrainer;
pub use crate::config::StageDesc;
use crate::config::TrainerDesc;

/// The stages of a description, whose default device is `trainer.device`. Nothing is read or
/// allocated. With ops of your own, use [`TrainerBuilder::split`](crate::TrainerBuilder::split).
pub fn split(desc: &TrainerDesc) -> Result<Split> {
    MultiTrainer::builder(desc.clone()).split()
}

/// A model as a pipeline. If all its layers are on one device, it has one stage, which is the
/// whole program.
#[derive(Clone, Debug, PartialEq)]
pub struct Split(Vec<Stage>);

/// The program of one stage. Lists of names are sorted.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stage {
    /// Its number, from 1.
    pub id: usize,
    /// Where it computes.
    pub device: String,
    /// The tables and the layers' parameters that it holds.
    pub parameters: Vec<String>,
    /// The forward pass. The first stage's entrance is all slots that any stage reads.
    pub forward: Half,
    /// The backward pass. Values that the first stage dumps travel back with the gradients.
    pub backward: Half,
}

/// What a stage does to a batch on its way forward, or back.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Half {
    /// The ops in order. They start with a `recv` and end with a `send`, where a stage is on that
    /// side.
    pub ops: Vec<StageOp>,
    /// The values that arrive.
    pub entrance: Vec<String>,
    /// The values that leave.
    pub exit: Vec<String>,
    /// The values that it computes and does not send, apart from the parameters' gradients.
    pub private: Vec<String>,
}

/// One kernel call or transfer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StageOp {
    /// The name of an op, with `_grad` appended in the backward pass; or `send` or `recv`.
    pub op: String,
    /// The values that it reads.
    pub inputs: Vec<String>,
    /// The values that it writes or adds to.
    pub outputs: Vec<String>,
}

impl Split {
    pub(crate) fn new(partition: &Partition, plans: &[impl AsRef<Plan>]) -> Self {
        let stages = plans.iter().enumerate();
        Self(stages.map(|(index, plan)| Stage::new(partition, index, plan.as_ref())).collect())
    }

    /// In the order of the forward pass.
    pub fn stages(&self) -> &[Stage] {
        &self.0
    }

    /// Stage 1, which reads the data.
    pub fn trainer_program(&self) -> &Stage {
        &self.0[0]
    }

    /// The stage of that id, from 1.
    pub fn worker_program(&self, id: usize) -> Result<&Stage> {
        let missing =
            || Error::config(format!("there is no stage {id}; they go from 1 to {}", self.0.len()));
        self.0.get(id.wrapping_sub(1)).ok_or_else(missing)
    }

    /// A drawing in Graphviz's language, with a box around each stage.
    pub fn to_dot(&self) -> String {
        dot::draw(&self.0)
    }
}

impl Stage {
    fn new(partition: &Partition, index: usize, plan: &Plan) -> Self {
        let whole = &*partition.whole;
        let is_parameter = |id: &ValueId| whole.param_kind(whole.primal(*id)).is_some();
        let names = |ids: &mut dyn Iterator<Item = ValueId>| -> Vec<String> {
            let sorted: BTreeSet<&str> = ids.map(|id| whole.name(id)).collect();
            sorted.into_iter().map(str::to_owned).collect()
        };
        let half = |half, entrance: Option<Vec<ValueId>>, exit: Option<Vec<ValueId>>| {
            let crossing = |ids: &Option<Vec<ValueId>>| names(&mut ids.iter().flatten().copied());
            let transfer =
                |op: &str, inputs, outputs| StageOp { op: op.to_owned(), inputs, outputs };
            let kernels = plan.view(half).map(|task| StageOp {
                op: task.label.to_owned(),
                inputs: task.reads.iter().map(|id| whole.name(*id).to_owned()).collect(),
                outputs: vec![whole.name(task.result).to_owned()],
            });
            let receive =
                entrance.iter().map(|_| transfer("recv", Vec::new(), crossing(&entrance)));
            let send = exit.iter().map(|_| transfer("send", crossing(&exit), Vec::new()));
            let stays = |id: &ValueId| {
                !is_parameter(id) && entrance.iter().chain(&exit).all(|ids| !ids.contains(id))
            };
            Half {
                ops: receive.chain(kernels).chain(send).collect(),
                entrance: crossing(&entrance),
                exit: crossing(&exit),
                private: names(&mut plan.view(half).map(|task| task.result).filter(stays)),
            }
        };
        let [ahead_in, ahead_out] =
            [&plan.cut_before, &plan.cut_after].map(|cut| Some(cut.as_ref()?.forward.clone()));
        let [back_out, back_in] = [&plan.cut_before, &plan.cut_after]
            .map(|cut| cut.as_ref().map(|cut| [&cut.backward[..], &cut.shown].concat()));
        let mut forward = half(engine::Direction::Forward, ahead_in, ahead_out.clone());
        if index == 0 {
            let read = plan.view(engine::Direction::Forward).flat_map(|task| task.reads);
            let read = read.chain(ahead_out.into_iter().flatten());
            forward.entrance =
                names(&mut read.filter(|id| matches!(whole.role(*id), Role::Slot(_))));
        }
        let is_held =
            |id: &ValueId| whole.param_kind(*id).is_some() && partition.stage_of(*id) == index;
        Self {
            id: index + 1,
            device: partition.stages[index].device.clone(),
            parameters: names(&mut whole.value_ids().filter(is_held)),
            forward,
            backward: half(engine::Direction::Backward, back_in, back_out),
        }
    }
}
