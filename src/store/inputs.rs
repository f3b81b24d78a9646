//! The profile of the inputs that a model was trained on, as it is saved with the weights.

use oxteam_dataset::InputProfile;
use serde::{Deserialize, Serialize};

/// A model's or checkpoint's `inputs.json`.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct InputProfiles {
    /// The rows that the weights had been trained on when the run began.
    pub before: InputProfile,
    /// The rows of the run's first epoch so far, over all ranks.
    pub run: InputProfile,
}

impl InputProfiles {
    /// Folds `run` into `before`, as the next run or a saved model needs them.
    pub fn merged(&self) -> Self {
        Self { before: self.before.followed_by(&self.run), run: InputProfile::default() }
    }
}
