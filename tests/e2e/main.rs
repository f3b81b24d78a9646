//! End-to-end tests, through the binary and the public API, in temporary folders.

mod config_errors;
mod configs;
mod cuda;
mod datasets;
mod dumps;
mod failures;
mod goldens;
mod library;
mod models;
mod support;
mod workers;
