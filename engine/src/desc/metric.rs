//! The entries of `model.metrics`.

use serde::{Deserialize, Serialize};

/// A statistic that each worker keeps and that is merged exactly after each epoch.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MetricDesc {
    /// Its name in reports.
    pub name: String,
    /// What it computes.
    pub op: MetricOp,
    /// A prediction and a label; for `gauc`, then a slot of ids; for `sum` and `mean`, one value. For the
    /// metrics of retrieval, the user's vector and the candidates' vectors.
    pub inputs: Vec<String>,
    /// For the metrics of retrieval: only the top `k` items count. `mrr` and `ndcg` may leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub k: Option<usize>,
}

impl MetricDesc {
    /// A metric over these values.
    pub fn new(
        name: impl Into<String>,
        op: MetricOp,
        inputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            name: name.into(),
            op,
            inputs: inputs.into_iter().map(Into::into).collect(),
            k: None,
        }
    }

    oxteam_base::setters! { some k: usize }
}

/// What a metric computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MetricOp {
    /// The area under the ROC curve of the prediction's last column.
    Auc,
    /// The mean negative log of the probability given to the label.
    LogLoss,
    /// The share of rows whose likeliest class is the label.
    Accuracy,
    /// The total of all elements.
    Sum,
    /// The mean of all elements.
    Mean,
    /// The mean of each group's AUC, weighted by its rows. The third input is the group's id.
    Gauc,
    /// The sum of the predictions over the sum of the labels.
    Calibration,
    /// The log loss, over that of always predicting the mean label.
    NormalizedEntropy,
    /// The mean absolute error.
    Mae,
    /// The root of the mean squared error.
    Rmse,
    /// Retrieval: the share of the held-out items that are among their users' top `k`.
    Recall,
    /// Retrieval: the mean of `1 / log2(1 + rank)` of the held-out items, with ranks from 1.
    Ndcg,
    /// Retrieval: the mean of `1 / rank` of the held-out items.
    Mrr,
    /// Retrieval: the share of the catalogue that is among some user's top `k`.
    Coverage,
}

impl MetricOp {
    /// Whether it ranks the whole catalogue, which only an evaluation does.
    #[doc(hidden)]
    pub fn ranks_items(self) -> bool {
        matches!(self, Self::Recall | Self::Ndcg | Self::Mrr | Self::Coverage)
    }

    /// A number that is higher for a better value, if there is such a thing.
    #[doc(hidden)]
    pub fn merit(self, value: f64) -> Option<f64> {
        match self {
            Self::Auc | Self::Gauc | Self::Accuracy => Some(value),
            Self::LogLoss | Self::NormalizedEntropy | Self::Mae | Self::Rmse => Some(-value),
            Self::Recall | Self::Ndcg | Self::Mrr | Self::Coverage => Some(value),
            Self::Calibration => Some(-(value - 1.0).abs()),
            Self::Sum | Self::Mean => None,
        }
    }
}
