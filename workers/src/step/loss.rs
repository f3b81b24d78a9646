//! A batch's loss, and the error for one that is not finite.

use oxteam_base::{Error, ErrorKind, Result};

use super::WorkerStep;

#[derive(Clone, Copy, Default)]
pub(crate) struct BatchLoss {
    pub mean: f64,
    /// If the mean is not finite, this is the first row whose loss is not.
    pub row: usize,
}

impl WorkerStep<'_> {
    /// The computed batch's loss, whether this stage or a later one has computed it.
    pub fn loss(&mut self) -> Result<Option<BatchLoss>> {
        if self.scope.rows() == 0 {
            return Ok(None);
        }
        let Some(id) = self.scope.plan().program().loss() else { return Ok(self.remote_loss) };
        let mut loss = BatchLoss { mean: self.scope.loss()?.unwrap_or_default(), row: 0 };
        if !loss.mean.is_finite() {
            let losses = self.scope.read(id)?;
            loss.row = losses.floats().iter().position(|loss| !loss.is_finite()).unwrap_or(0);
        }
        Ok(Some(loss))
    }

    /// The batch's mean loss, or an error if that is not finite.
    pub fn checked_loss(&mut self) -> Result<Option<f64>> {
        let Some(BatchLoss { mean, row }) = self.loss()? else { return Ok(None) };
        if mean.is_finite() {
            return Ok(Some(mean));
        }
        let advice = "lower optimizer.learning_rate, or give slots with large values a `scale`";
        let place = self.locate(row);
        let problem = format!("{place}: the loss is {mean}, which is not finite; {advice}");
        Err(Error::new(ErrorKind::Numeric, problem))
    }
}
