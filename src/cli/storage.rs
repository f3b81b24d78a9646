//! How commands that take no config reach other systems.

use oxteam::{Result, StorageDesc};

#[derive(clap::Args)]
pub struct StorageArgs {
    /// Set a key of [storage], as in storage.s3_region=eu-west-1
    #[arg(long, value_name = "storage.KEY=VALUE")]
    pub set: Vec<String>,
}

impl StorageArgs {
    pub fn read(&self) -> Result<StorageDesc> {
        oxteam::storage_from(&self.set)
    }
}
