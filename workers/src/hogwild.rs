//! The Hogwild worker: each batch makes its own update, without waiting for other workers.

use oxteam_base::Result;

use crate::{DeviceWorker, WorkerContext};

pub(crate) struct Hogwild;

impl DeviceWorker for Hogwild {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        while context.read()? {
            context.pull()?;
            context.compute()?;
            context.apply()?;
            context.finish_batch()?;
        }
        Ok(())
    }
}
