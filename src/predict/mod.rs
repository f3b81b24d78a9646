//! Scoring rows with a saved model.

mod any_model;
mod arrow;
mod builder;
mod live;
mod recommender;
mod scorer;
#[cfg(feature = "cli")]
mod served;

use std::io::Write;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use oxteam_base::{Cancel, Error, Result, Tensor};
use oxteam_dataset::{Data, Given, InputCheck, Row};

pub use self::any_model::AnyModel;
pub use self::builder::PredictorBuilder;
use self::live::Live;
pub use self::recommender::{Recommendation, Recommender};
use self::scorer::Scorer;
#[cfg(feature = "cli")]
pub use self::served::ServedModel;

/// A saved model in memory, which any number of threads can score rows with on the CPU.
///
/// Only [`refresh`](Self::refresh) changes it: an id that a growing table has not met gives zeros.
pub struct Predictor {
    live: Live<Scorer>,
    /// The names of its inputs, and of its outputs.
    names: [Vec<String>; 2],
}

oxteam_base::opaque_debug!(Predictor);

fn names_of(scorer: &Scorer) -> [Vec<String>; 2] {
    [
        scorer.row_schema().input_names().map(str::to_owned).collect(),
        scorer.output_names().map(str::to_owned).collect(),
    ]
}

impl Predictor {
    fn new(builder: PredictorBuilder) -> Result<Self> {
        let live = Live::new(builder.into(), &Ok)?;
        let names = names_of(&live.read().model);
        Ok(Self { live, names })
    }

    /// Loads a model folder, a checkpoint, or the current version of a published folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder(path).build()
    }

    /// For other outputs, another layout of files, or ops of the application's own.
    pub fn builder(path: impl AsRef<Path>) -> PredictorBuilder {
        PredictorBuilder::new(path.as_ref())
    }

    /// The slots that each [`Row`] must have, in order. Labels are not among them, nor are slots
    /// that are computed. The columns that those are computed from are. With `dataset.history`, the
    /// row brings its own history.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.names[0].iter().map(String::as_str)
    }

    /// The layers that [`predict`](Self::predict) gives, in order.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.names[1].iter().map(String::as_str)
    }

    /// The number of the published version that it scores with.
    pub fn version(&self) -> Option<u64> {
        self.live.read().version.as_ref().map(|version| version.number)
    }

    /// Takes the model that its path holds now, and returns whether that is another one. If nothing has
    /// changed there, this reads no file.
    ///
    /// Other threads can score meanwhile, and each call's rows all get one version. Published deltas
    /// are applied in place. Any other model is loaded beside the old one, which stays if that fails.
    /// A damaged version is passed over with a warning. A model with other inputs or outputs is an error.
    pub fn refresh(&self) -> Result<bool> {
        self.live.refresh(&|scorer| {
            if names_of(&scorer) == self.names {
                return Ok(scorer);
            }
            let [inputs, outputs] = names_of(&scorer).map(|names| names.join(", "));
            Err(Error::config(format!(
                "the new model has the inputs {inputs} and the outputs {outputs}, unlike this one; load a new Predictor for it"
            )))
        })
    }

    /// Scores `rows`, and returns a tensor for each output. Give the values as a file would have
    /// them, before any transform. A bad row is an error that says which row it is, counted from 1.
    pub fn predict(&self, rows: &[Row]) -> Result<Vec<Tensor>> {
        let current = self.live.read();
        current.model.check_outputs_are_of_rows()?;
        current.model.predict(Given::Rows(rows), &current.pending, &mut Vec::new())
    }

    /// Scores a data frame or files on all cores, as [`predict_files`](Self::predict_files) does, and
    /// returns a column for each output. It has numbers, fixed-size lists or large lists, by the output's type.
    ///
    /// A frame's scores are in the order of its rows. Those of files, of merged rows and of a retrieval
    /// model's users follow a column `ins_id`, if the model has one.
    pub fn predict_data(&self, data: impl Into<Data>) -> Result<RecordBatch> {
        let (data, cancel) = (data.into(), Cancel::default());
        self.live.without_refresh(|model, pending| model.predict_data(data, pending, &cancel))
    }

    /// How the rows that were scored since the last call compare with the training's. It is empty
    /// for a model that has no profile of its inputs.
    pub fn take_input_check(&self) -> InputCheck {
        self.live.read().model.take_input_check()
    }

    /// Scores files on all cores, and writes a line for each row, in order: its ins_id if it has
    /// one, and then the outputs' values, separated by tabs. Returns the number of lines. At the
    /// end it logs a warning for each column that is unlike what the model was trained on.
    /// A [`refresh`](Self::refresh) waits for it.
    pub fn predict_files(
        &self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        mut out: impl Write + Send,
    ) -> Result<u64> {
        let files = files.into_iter().map(Into::into).collect();
        self.live.without_refresh(|model, pending| model.predict_files(files, pending, &mut out))
    }
}
