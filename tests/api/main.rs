//! The public API stays a superset of the released one. These checks pass by compiling.

#[rustfmt::skip]
mod released;

use std::fmt::Debug;

use oxteam::*;

const fn shared<T: Debug + Send + Sync + 'static>() {}
const fn moved<T: Debug + Send + 'static>() {}

// What applications may rely on without any signature saying so.
const _: () = {
    shared::<CancelHandle>();
    shared::<CheckReport>();
    shared::<DumpLine>();
    shared::<Error>();
    shared::<Predictor>();
    shared::<Report>();
    shared::<RootScope>();
    shared::<Row>();
    shared::<SavedModel>();
    shared::<Tensor>();
    shared::<TrainerDesc>();
    shared::<collective::Array>();
    shared::<collective::Cluster>();
    shared::<collective::Group>();
    shared::<heter::Split>();
    moved::<TrainerBuilder>();
    moved::<DumpReader>();
    moved::<MultiTrainer>();
    moved::<PredictorBuilder>();
    moved::<collective::Task<collective::Array>>();
};
