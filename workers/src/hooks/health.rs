//! When a worker samples the model's health.

use oxteam_base::Result;

use super::Hooks;
use crate::step::WorkerStep;

/// A batch with fewer rows is too small to stand for the batches before it.
const LEAST_SAMPLE: usize = 8;

impl Hooks<'_> {
    /// Notes a computed batch that has rows.
    pub(super) fn sample_health(&self, step: &mut WorkerStep<'_>, loss: Option<f64>) -> Result<()> {
        let WorkerStep { scope, totals, .. } = step;
        totals.health_batches += 1;
        totals.unsampled_rows += scope.rows() as u64;
        if let Some(loss) = loss {
            totals.health.add_loss(self.probes, scope, loss);
        }
        if totals.health_batches.is_power_of_two() {
            totals.health.add_inputs(self.probes, scope);
        }
        if scope.is_asynchronous() { Ok(()) } else { self.sample_layers(step) }
    }

    /// Sampling the layers stalls a GPU's stream, so there it waits for the end of a segment.
    /// Two workers do it, because one of them may hold the short last batch.
    pub fn sample_at_end(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        if step.totals.unsampled_rows > 0 && step.worker < 2 && step.scope.rows() >= LEAST_SAMPLE {
            self.sample_layers(step)?;
        }
        Ok(())
    }

    fn sample_layers(&self, WorkerStep { scope, totals, .. }: &mut WorkerStep<'_>) -> Result<()> {
        totals.health.add_layers(self.probes, scope, std::mem::take(&mut totals.unsampled_rows))
    }
}
