//! A saved model for a caller who learns only by loading it whether it ranks or retrieves.

use arrow_array::RecordBatch;
use oxteam_base::{Cancel, Error, Result};
use oxteam_dataset::Data;

use super::scorer::Scorer;
use super::{PredictorBuilder, Recommender};
use crate::store::{SavedModel, is_of_candidates};

/// The model behind Python's `oxteam.load`.
pub struct AnyModel(Kind);

pub(super) enum Kind {
    Ranking(Box<Scorer>),
    Retrieval(Box<Recommender>),
}

impl Kind {
    /// The last two arguments are for retrieval, as in [`Recommender`].
    pub fn new(scorer: Scorer, allows_repeats: bool, probes: Option<usize>) -> Result<Self> {
        let program = scorer.plan.program();
        if scorer.outputs.iter().any(|id| is_of_candidates(program, *id, &scorer.schema)) {
            let mut recommender = Recommender::new(scorer)?.repeats(allows_repeats);
            if let Some(probes) = probes {
                recommender = recommender.approximate(probes)?;
            }
            Ok(Self::Retrieval(Box::new(recommender)))
        } else if allows_repeats || probes.is_some() {
            Err(Error::config(
                "--repeats and --approximate are for retrieval, and this model scores rows; leave them out",
            ))
        } else {
            Ok(Self::Ranking(Box::new(scorer)))
        }
    }

    pub fn scorer(&self) -> &Scorer {
        match self {
            Self::Ranking(scorer) => scorer,
            Self::Retrieval(recommender) => &recommender.scorer,
        }
    }
}

impl AnyModel {
    /// The last two arguments are for retrieval, as in [`Recommender`].
    pub fn load(
        builder: PredictorBuilder,
        allows_repeats: bool,
        probes: Option<usize>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let builder = builder.cancelled_by(cancel);
        let scorer = builder.load(&SavedModel::open_path(&builder.path, &builder.storage()?)?)?;
        Kind::new(scorer, allows_repeats, probes).map(Self)
    }

    /// The layers that [`predict`](Self::predict) gives. For retrieval, that is the user's vector.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.0.scorer().output_names()
    }

    /// The names of its tables.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        let root = &self.0.scorer().root;
        root.names()
            .filter(|name| !matches!(root.kind(name), Ok(oxteam_engine::ParamKind::Dense(_))))
    }

    /// A table's rows, as the columns `id` and `vector`.
    pub fn table(&self, name: &str) -> Result<RecordBatch> {
        self.0.scorer().table(name)
    }

    /// As [`Predictor::predict_data`](super::Predictor::predict_data).
    pub fn predict(&self, data: Data, cancel: &Cancel) -> Result<RecordBatch> {
        self.0.scorer().predict_data(data, &[], cancel)
    }

    /// As [`Recommender::recommend_data`].
    pub fn recommend(&self, log: Data, top: usize, cancel: &Cancel) -> Result<RecordBatch> {
        match &self.0 {
            Kind::Retrieval(recommender) => recommender.recommend_until(log, top, cancel),
            Kind::Ranking(_) => Err(super::recommender::not_for_retrieval()),
        }
    }
}
