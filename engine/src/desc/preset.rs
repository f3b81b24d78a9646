//! `model.preset` and the `[model.settings]` section.

use oxteam_base::config::require;
use oxteam_base::{Result, setters};
use serde::{Deserialize, Serialize};

/// A known model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Preset {
    /// Logistic regression: a weight for each id and each float.
    Lr,
    /// A factorisation machine: `lr`, plus the dot product of each pair of slots' vectors.
    Fm,
    /// Hidden layers over the slots' vectors and the floats.
    Dnn,
    /// `lr` plus `dnn`.
    WideDeep,
    /// `fm` plus `dnn`, on the same vectors.
    Deepfm,
    /// Cross layers beside hidden ones.
    Dcnv2,
    /// Hidden layers over the pairwise dot products of the slots' vectors and a vector from the floats.
    Dlrm,
    /// `dnn`, with attention from the target item over a history of items.
    Din,
    /// Several labels, each with its own mixture of shared experts.
    Mmoe,
    /// Two stacks of hidden layers, each on its own gating of the inputs, joined by a bilinear form.
    FinalMlp,
    /// `mmoe` in several levels, in which each label also has experts of its own.
    Ple,
    /// `dnn`, with self-attention over a history of items, and then attention from the target item.
    Transformer,
    /// Retrieval: a vector from the user's features and history, and one from each item's features.
    TwoTower,
    /// Retrieval: causal self-attention over the history, which predicts each next item.
    Sasrec,
    /// Retrieval: as `sasrec`, with gated attention that has no softmax and knows the items' times.
    Hstu,
}

impl Preset {
    /// Whether it picks items out of a catalogue, and so has no label.
    #[doc(hidden)]
    pub fn retrieves(self) -> bool {
        matches!(self, Self::TwoTower | Self::Sasrec | Self::Hstu)
    }

    /// Whether it has the settings `history` and `target`.
    #[doc(hidden)]
    pub fn reads_history(self) -> bool {
        self.retrieves() || matches!(self, Self::Din | Self::Transformer)
    }

    pub(crate) fn has_experts(self) -> bool {
        matches!(self, Self::Mmoe | Self::Ple)
    }
}

/// What a label is, and so the head that predicts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PresetTask {
    /// From 0 to 1.
    #[default]
    Binary,
    /// Any number.
    Regression,
    /// One of `classes`, from 0.
    Multiclass,
}

/// The `[model.settings]` section. A key that the preset has no use for gets a warning.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PresetSettings {
    /// The slots to learn from; by default all but labels and weights.
    pub inputs: Vec<String>,
    /// The slots to predict; by default the first of type `label`, and for `mmoe` and `ple` all of them.
    pub labels: Vec<String>,
    /// The kind of each label, or one kind for all (binary, or multiclass if `classes` is set).
    pub tasks: Vec<PresetTask>,
    /// With several labels, the weight of each one's loss in the total (1).
    pub loss_weights: Vec<f64>,
    /// The number of classes of a `multiclass` label.
    pub classes: Option<usize>,
    /// The approximate mean of a `regression` label (0).
    pub mean: Option<f64>,
    /// The approximate standard deviation of a `regression` label (1).
    pub deviation: Option<f64>,
    /// Floats in each id's vector (8; for `dlrm` and `transformer` 16; for retrieval 64).
    pub dim: Option<usize>,
    /// The units of each hidden layer ([64, 32]).
    pub hidden: Option<Vec<usize>>,
    /// The share of each hidden layer that training drops (0; for retrieval 0.3).
    pub dropout: Option<f64>,
    /// Put a `batch_norm` layer before the ReLU of each hidden layer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub batch_norm: bool,
    /// Pass the floats through `data_norm`.
    pub normalize: bool,
    /// `dcnv2`: the number of cross layers (2).
    pub cross_layers: Option<usize>,
    /// `dcnv2`: the rank of each cross layer's matrix. By default it is full.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cross_rank: Option<usize>,
    /// `mmoe` (4) and `ple` (2): the number of experts that all labels share.
    pub experts: Option<usize>,
    /// `ple`: the number of experts that each label has to itself (1).
    pub own_experts: Option<usize>,
    /// `ple`: the number of levels of experts (2).
    pub levels: Option<usize>,
    /// `final-mlp`: the units of the second stack's layers; by default those of `hidden`.
    pub second_hidden: Option<Vec<usize>>,
    /// `final-mlp`: the sparse slots from which the first stack's gate is computed. Without any, the
    /// gate is the same for all rows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub first_gate: Vec<String>,
    /// `final-mlp`: the same for the second stack.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub second_gate: Vec<String>,
    /// `final-mlp`: the number of parts into which the bilinear form divides both stacks' outputs (1).
    pub fusion_heads: Option<usize>,
    /// `din` and `transformer`: the slot of past items. By default that of `dataset.history`.
    pub history: Option<String>,
    /// `din` and `transformer`: the slot of the item to be scored, whose ids are those of `history`.
    pub target: Option<String>,
    /// `sasrec` (2), `hstu` (2) and `transformer` (1): the number of blocks of attention.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<usize>,
    /// The number of heads in each of those blocks (2).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heads: Option<usize>,
    /// Retrieval: the loss divides the cosines of users and items by this (0.1).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// Retrieval: the loss is `bpr`, and not a softmax.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pairwise: bool,
}

impl PresetSettings {
    setters! {
        list inputs: String,
        list labels: String,
        list tasks: PresetTask,
        list loss_weights: f64,
        some classes: usize,
        some mean: f64,
        some deviation: f64,
        some dim: usize,
        some_into hidden: Vec<usize>,
        some dropout: f64,
        value batch_norm: bool,
        value normalize: bool,
        some cross_layers: usize,
        some cross_rank: usize,
        some experts: usize,
        some own_experts: usize,
        some levels: usize,
        some_into second_hidden: Vec<usize>,
        list first_gate: String,
        list second_gate: String,
        some fusion_heads: usize,
        some_into history: String,
        some_into target: String,
        some blocks: usize,
        some heads: usize,
        some temperature: f64,
        value pairwise: bool,
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The keys that are set, and that a preset has no use for.
    #[doc(hidden)]
    pub fn unused_by(&self, preset: Preset) -> impl Iterator<Item = &'static str> {
        let is_deep = !matches!(preset, Preset::Lr | Preset::Fm);
        let has_task = |task| self.tasks.contains(&task);
        let (has_label, is_causal) =
            (!preset.retrieves(), matches!(preset, Preset::Sasrec | Preset::Hstu));
        let has_blocks = is_causal || preset == Preset::Transformer;
        let keys = [
            ("labels", !self.labels.is_empty(), has_label),
            ("tasks", !self.tasks.is_empty(), has_label),
            ("blocks", self.blocks.is_some(), has_blocks),
            ("heads", self.heads.is_some(), has_blocks),
            ("temperature", self.temperature.is_some(), !has_label),
            ("pairwise", self.pairwise, !has_label),
            (
                "classes",
                self.classes.is_some(),
                has_label && (self.tasks.is_empty() || has_task(PresetTask::Multiclass)),
            ),
            ("loss_weights", !self.loss_weights.is_empty(), self.loss_weights.len() > 1),
            ("mean", self.mean.is_some(), has_task(PresetTask::Regression)),
            ("deviation", self.deviation.is_some(), has_task(PresetTask::Regression)),
            ("dim", self.dim.is_some(), preset != Preset::Lr),
            ("hidden", self.hidden.is_some(), is_deep && preset != Preset::Hstu),
            ("dropout", self.dropout.is_some(), is_deep),
            ("cross_layers", self.cross_layers.is_some(), preset == Preset::Dcnv2),
            ("cross_rank", self.cross_rank.is_some(), preset == Preset::Dcnv2),
            ("batch_norm", self.batch_norm, is_deep && !is_causal),
            ("experts", self.experts.is_some(), preset.has_experts()),
            ("own_experts", self.own_experts.is_some(), preset == Preset::Ple),
            ("levels", self.levels.is_some(), preset == Preset::Ple),
            ("second_hidden", self.second_hidden.is_some(), preset == Preset::FinalMlp),
            ("first_gate", !self.first_gate.is_empty(), preset == Preset::FinalMlp),
            ("second_gate", !self.second_gate.is_empty(), preset == Preset::FinalMlp),
            ("fusion_heads", self.fusion_heads.is_some(), preset == Preset::FinalMlp),
            ("history", self.history.is_some(), preset.reads_history()),
            ("target", self.target.is_some(), preset.reads_history()),
        ];
        keys.into_iter().filter(|(_, is_set, is_used)| *is_set && !is_used).map(|(key, ..)| key)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let sizes = [("dim", self.dim, 1, 1024), ("classes", self.classes, 2, 65_536)];
        let counts = [
            ("cross_layers", self.cross_layers, 1, 64),
            ("cross_rank", self.cross_rank, 1, 65_536),
            ("experts", self.experts, 1, 256),
            ("own_experts", self.own_experts, 1, 256),
            ("levels", self.levels, 1, 16),
            ("blocks", self.blocks, 1, 64),
            ("heads", self.heads, 1, 256),
            ("fusion_heads", self.fusion_heads, 1, 256),
        ];
        let mut hidden = Vec::new();
        for (key, units) in [("hidden", &self.hidden), ("second_hidden", &self.second_hidden)] {
            require(
                units.as_ref().is_none_or(|all| !all.is_empty()),
                key,
                "needs one layer or more",
            )?;
            hidden.extend(units.iter().flatten().map(|units| (key, Some(*units), 1, 65_536)));
        }
        for (key, value, least, most) in sizes.into_iter().chain(counts).chain(hidden) {
            require(
                value.is_none_or(|it| (least..=most).contains(&it)),
                key,
                format!("must be from {least} to {most}"),
            )?;
        }
        require(
            self.dropout.is_none_or(|rate| (0.0..1.0).contains(&rate)),
            "dropout",
            "must be from 0 to below 1",
        )?;
        let is_usable = self.temperature.is_none_or(|it| (1e-6..=1e6).contains(&it));
        require(is_usable, "temperature", "must be from 1e-6 to 1e6")?;
        require(self.mean.is_none_or(|mean| mean.abs() < 1e30), "mean", "must be a finite number")?;
        require(
            self.deviation.is_none_or(|it| (1e-15..1e15).contains(&it)),
            "deviation",
            "must be a finite number above 0",
        )?;
        let weights = self.loss_weights.iter().all(|weight| (0.0..1e30).contains(weight));
        require(weights, "loss_weights", "must be finite numbers, 0 or more")
    }
}
