//! Chance that belongs to a row: whether a negative is trained on, and what dropout makes of it.
//!
//! It comes from the seed, the epoch, and the row's file and line, and so not from who reads the row.

use oxteam_base::{Batch, Error, Origin, Result, mix64};

use crate::ops::Shift;
use crate::{ModelDesc, Plan, Program};

/// A slot after the dataset's, with a random number for each row, in a program that has dropout.
pub(crate) const ROW_KEYS: &str = "@ROW_KEYS";

/// Training on a share of the rows whose label is 0.
#[derive(Clone, Copy)]
pub(crate) struct Sampling {
    label: usize,
    share: f64,
}

impl Sampling {
    pub fn of(model: &ModelDesc, program: &Program) -> Result<Option<Self>> {
        let Some(share) = model.negative_sampling else { return Ok(None) };
        if !(share > 0.0 && share <= 1.0) {
            return Err(Error::config(
                "is the share of negatives that are kept: above 0, and at most 1",
            ));
        }
        let loss = model.layers.iter().find(|layer| Some(&layer.name) == model.loss.as_ref());
        match loss.map(|layer| (layer.op.as_str(), &layer.inputs[..])) {
            Some(("sigmoid_cross_entropy", [_, label])) => {
                Ok(Some(Self { label: program.label_slot(label)?, share }))
            }
            _ => Err(Error::config(
                "needs a model.loss that is one `sigmoid_cross_entropy`, whose logit it corrects",
            )),
        }
    }

    /// The odds of a click are higher among the kept rows by one over the share. With that added
    /// before the loss, the model itself learns the true odds.
    pub fn shift(self) -> Shift {
        Shift(-self.share.ln() as f32)
    }
}

impl Plan {
    /// Lets `read` fill the batch with the dataset's slots, samples its rows, and gives each its
    /// key. Returns how many were left out, unless there was no batch.
    pub(crate) fn draw(
        &self,
        batch: &mut Batch,
        salt: u64,
        read: impl FnOnce(&mut Batch) -> Result<bool>,
    ) -> Result<Option<usize>> {
        let has_keys = self.inlet.is_none()
            && self.program.slots.last().is_some_and(|slot| slot.name == ROW_KEYS);
        let key = |origin: &Origin| mix64(mix64(salt ^ u64::from(origin.file)) ^ origin.line);
        let mut keys = batch.columns.pop_if(|_| has_keys);
        let loaded = read(batch);
        let dealt = batch.rows();
        if let Ok(true) = loaded {
            if let Some(Sampling { label, share }) = self.program.sampling.filter(|_| self.training)
            {
                let is_kept = |(row, origin)| {
                    batch.columns[label].number(row) > 0.0
                        || (key(origin) as f64) < share * 2f64.powi(64)
                };
                batch.retain(&batch.origins.iter().enumerate().map(is_kept).collect::<Vec<_>>());
            }
            if let Some(keys) = keys.as_mut().map(|keys| keys.ids_mut()) {
                keys.clear();
                keys.extend(batch.origins.iter().map(key));
            }
        }
        batch.columns.extend(keys);
        Ok(loaded?.then_some(dealt - batch.rows()))
    }
}
