//! The `[optimizer]` section.

use std::collections::BTreeMap;

use oxteam_base::config::{from_table, require};
use oxteam_base::{Error, Result, setters};
use serde::{Deserialize, Serialize};

/// An update rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OptimizerType {
    /// Plain gradient descent.
    Sgd,
    /// Gradient descent with a velocity.
    Momentum,
    /// A rate per weight that falls with its squared gradients.
    Adagrad,
    /// Running means of the gradient and of its square.
    Adam,
    /// FTRL-Proximal, whose `l1` makes weights exactly zero.
    Ftrl,
    /// Adagrad with one accumulator for each row of a table, which nearly halves its memory.
    RowwiseAdagrad,
}

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// The rate stays the same.
    #[default]
    Constant,
    /// It falls linearly over `decay_steps`, to the share `decay_to`.
    Linear,
    /// It falls along half a cosine over `decay_steps`, to the share `decay_to`.
    Cosine,
    /// It falls by the factor `decay_to` in every `decay_steps`, without end.
    Exponential,
}

/// Keys of `[optimizer]` that are different for one table, layer or parameter.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct OptimizerOverride(
    #[cfg_attr(feature = "schema", schemars(schema_with = "super::any_keys"))] toml::Table,
);

impl OptimizerOverride {
    /// Sets a key, as in `.with("type", "ftrl").with("learning_rate", 0.1)`.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Serialize) -> Self {
        // A value that TOML cannot hold becomes a list. No key takes one, so the error names the key.
        let value = toml::Value::try_from(value).unwrap_or(toml::Value::Array(Vec::new()));
        self.0.insert(key.into(), value);
        self
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }
}

/// How gradients change the weights: the `[optimizer]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct OptimizerDesc {
    /// The rule (`type` in TOML).
    #[serde(rename = "type")]
    pub kind: OptimizerType,
    /// The step size.
    pub learning_rate: f64,
    /// Update only the table rows that a batch uses (true).
    pub lazy: Option<bool>,
    /// Momentum: the share of the velocity that is kept (0.9).
    pub momentum: Option<f64>,
    /// Adagrad and FTRL: where the sum of squared gradients starts (0).
    pub initial_accumulator: Option<f64>,
    /// Adagrad (1e-6) and Adam (1e-8): added to the divisor.
    pub epsilon: Option<f64>,
    /// Adam: the decay of the mean gradient (0.9).
    pub beta1: Option<f64>,
    /// Adam: the decay of the mean squared gradient (0.999).
    pub beta2: Option<f64>,
    /// FTRL: added to the root of the accumulator (0).
    pub beta: Option<f64>,
    /// FTRL: the L1 penalty (0).
    pub l1: Option<f64>,
    /// FTRL: the L2 penalty (0).
    pub l2: Option<f64>,
    /// Each update first takes the share `learning_rate × weight_decay` off the weights that it changes (0).
    pub weight_decay: Option<f64>,
    /// Each update adds `l2_penalty × w` to the gradient of each weight `w` that it changes (0).
    pub l2_penalty: Option<f64>,
    /// Tables: `l2_penalty` and `weight_decay` also reach the rows that a batch does not use. Each row
    /// makes up for the updates that it has missed when it is next read (false).
    pub catch_up: Option<bool>,
    /// Each element of a gradient is clipped to plus or minus this.
    pub clip_value: Option<f64>,
    /// The gradient of each of the layers' parameters is scaled down to at most this length.
    pub clip_norm: Option<f64>,
    /// All of a batch's gradients, those of tables too, are scaled down together to at most this length.
    pub clip_global_norm: Option<f64>,
    /// The learning rate rises linearly over this many updates at the start (0).
    pub warmup_steps: Option<u64>,
    /// How the learning rate falls after the warm-up (constant).
    pub schedule: Option<Schedule>,
    /// The number of updates over which the schedule lowers the rate.
    pub decay_steps: Option<u64>,
    /// The share of the rate that is left after `decay_steps` (0.1).
    pub decay_to: Option<f64>,
    /// Tables, layers and parameters that training leaves as they are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frozen: Vec<String>,
    /// Keys that differ for one table, layer or parameter, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub overrides: BTreeMap<String, OptimizerOverride>,
}

impl OptimizerDesc {
    /// An optimizer with its default constants.
    pub fn new(kind: OptimizerType, learning_rate: f64) -> Self {
        Self {
            kind,
            learning_rate,
            lazy: None,
            momentum: None,
            initial_accumulator: None,
            epsilon: None,
            beta1: None,
            beta2: None,
            beta: None,
            l1: None,
            l2: None,
            weight_decay: None,
            l2_penalty: None,
            clip_value: None,
            clip_norm: None,
            clip_global_norm: None,
            catch_up: None,
            warmup_steps: None,
            schedule: None,
            decay_steps: None,
            decay_to: None,
            frozen: Vec::new(),
            overrides: BTreeMap::new(),
        }
    }

    setters! {
        some lazy: bool,
        some momentum: f64,
        some initial_accumulator: f64,
        some epsilon: f64,
        some beta1: f64,
        some beta2: f64,
        some beta: f64,
        some l1: f64,
        some l2: f64,
        some weight_decay: f64,
        some l2_penalty: f64,
        some clip_value: f64,
        some clip_norm: f64,
        some clip_global_norm: f64,
        some catch_up: bool,
        some warmup_steps: u64,
        some schedule: Schedule,
        some decay_steps: u64,
        some decay_to: f64,
        list frozen: String,
    }

    /// Adds to [`overrides`](field@Self::overrides).
    #[must_use]
    pub fn with_override(mut self, name: impl Into<String>, keys: OptimizerOverride) -> Self {
        self.overrides.insert(name.into(), keys);
        self
    }

    /// Why a key that is set does nothing for a parameter. For a table, `counts` is whether it has any.
    pub(crate) fn why_ignored(&self, key: &str, counts: Option<bool>) -> Option<String> {
        use OptimizerType::{Adagrad, Adam, Ftrl, Momentum, RowwiseAdagrad, Sgd};
        let of_type = match key {
            "momentum" => self.kind == Momentum,
            "initial_accumulator" => matches!(self.kind, Adagrad | RowwiseAdagrad | Ftrl),
            "epsilon" => !matches!(self.kind, Sgd | Momentum | Ftrl),
            "beta1" | "beta2" => self.kind == Adam,
            "beta" | "l1" | "l2" => self.kind == Ftrl,
            "weight_decay" | "l2_penalty" | "catch_up" => self.kind != Ftrl,
            "warmup_steps" | "schedule" | "decay_steps" | "decay_to" => self.kind != Ftrl,
            _ => true,
        };
        let is_constant = self.schedule.unwrap_or_default() == Schedule::Constant;
        Some(match (key, counts) {
            _ if !of_type => {
                format!("the type {} has no such key", toml::Value::try_from(self.kind).ok()?)
            }
            ("decay_to" | "decay_steps", _) if is_constant => {
                "it needs a `schedule`: linear, cosine or exponential".to_owned()
            }
            ("clip_norm", Some(_)) => {
                "a table's gradient is not scaled; use `clip_global_norm` or `clip_value`"
                    .to_owned()
            }
            ("catch_up", _) if self.catch_up == Some(false) => return None,
            ("catch_up", None) => "it is for tables".to_owned(),
            ("catch_up", _) if self.lazy == Some(false) => {
                "with lazy = false, no row misses an update".to_owned()
            }
            ("catch_up", _)
                if [self.l2_penalty, self.weight_decay]
                    .iter()
                    .all(|it| it.unwrap_or(0.0) == 0.0) =>
            {
                "it needs `l2_penalty` or `weight_decay`".to_owned()
            }
            ("lazy", Some(true)) if self.lazy == Some(false) => {
                "a table with counts updates only the rows of each batch".to_owned()
            }
            ("lazy", None) if self.lazy == Some(false) => "it is for tables".to_owned(),
            _ => return None,
        })
    }

    /// A copy with an override's keys in place of its own.
    pub(crate) fn changed_by(&self, OptimizerOverride(keys): &OptimizerOverride) -> Result<Self> {
        for key in ["frozen", "overrides", "clip_global_norm"] {
            require(!keys.contains_key(key), key, "belongs to [optimizer] itself")?;
        }
        let mut all = toml::Table::try_from(self).map_err(Error::other)?;
        all.extend(keys.clone());
        from_table(all)
    }
}
