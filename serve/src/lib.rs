//! The HTTP server of `oxteam serve`: the Open Inference Protocol, plain JSON, health and metrics.
//! Applications depend on `oxteam`, never on this crate.

#![forbid(unsafe_code)]

mod json;
mod model;
mod options;

mod metrics;
mod plain;
mod tensors;

mod open_inference;

mod scoring;

mod routes;

mod server;

pub use model::{Answer, Description, Model, Output, Sample, Status};
pub use options::Options;
pub use scoring::{Form, decode};
pub use server::Server;
