//! End-to-end tests, through the binary and the public API, in temporary folders.

mod accounting;
mod check;
mod config_errors;
mod configs;
mod conformance;
mod cuda;
mod datasets;
mod dumps;
mod failures;
mod formats;
mod goldens;
mod init;
mod launchers;
mod library;
mod mishaps;
mod models;
mod mpi;
mod nccl;
mod ranks;
mod regression;
mod shuffling;
mod storage;
mod support;
mod transforms;
mod workers;
