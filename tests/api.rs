//! What applications may rely on without any signature saying so. These pass by compiling.

use std::fmt::Debug;

use oxteam::*;

const fn shared<T: Debug + Send + Sync + 'static>() {}
const fn moved<T: Debug + Send + 'static>() {}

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
