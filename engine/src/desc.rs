//! The `[model]` section.

use std::collections::HashSet;

use oxteam_base::{Result, names, setters};
use serde::{Deserialize, Deserializer, Serialize, de};

/// The network, as named layers over the dataset's slots: the `[model]` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelDesc {
    /// The layer whose mean over a batch is minimised. It has one value per row.
    pub loss: Option<String>,
    /// The layers that are the model's predictions.
    pub outputs: Vec<String>,
    /// Embedding tables.
    pub tables: Vec<TableDesc>,
    /// Layers, each after the layers that it reads.
    pub layers: Vec<LayerDesc>,
    /// What to measure over each epoch.
    pub metrics: Vec<MetricDesc>,
}

impl ModelDesc {
    /// A model of these layers.
    pub fn new(layers: impl IntoIterator<Item = LayerDesc>) -> Self {
        Self::default().layers(layers)
    }

    setters! {
        some_into loss: String,
        list outputs: String,
        list tables: TableDesc,
        list layers: LayerDesc,
        list metrics: MetricDesc,
    }

    /// The same model, with nothing said of where it runs.
    #[doc(hidden)]
    #[must_use]
    pub fn unplaced(mut self) -> Self {
        self.tables.iter_mut().for_each(|table| table.device = None);
        self.layers.iter_mut().for_each(|layer| layer.device = None);
        self
    }

    /// Only what these outputs need, with no loss or metrics, and the names of all that it reads.
    #[doc(hidden)]
    pub fn pruned(&self, outputs: &[String]) -> Result<(Self, HashSet<String>)> {
        let expand =
            |given: &[String]| names::resolve(given, "outputs", |name| Ok(name.to_owned()));
        let (mut used, mut layers): (HashSet<String>, _) =
            (expand(outputs)?.into_iter().collect(), Vec::new());
        for layer in self.layers.iter().rev() {
            if used.contains(&layer.name) {
                used.extend(expand(&layer.inputs)?);
                layers.insert(0, layer.clone());
            }
        }
        // The weights of a slot's ids come with it.
        used.extend(
            used.iter()
                .filter_map(|name| name.strip_suffix(".weights"))
                .map(str::to_owned)
                .collect::<Vec<_>>(),
        );
        let is_read = |table: &&TableDesc| {
            layers.iter().any(|layer| {
                layer.keys.get("table").and_then(toml::Value::as_str) == Some(&table.name)
            })
        };
        let tables = self.tables.iter().filter(is_read).cloned().collect();
        Ok((Self { outputs: outputs.to_vec(), tables, layers, ..Self::default() }, used))
    }
}

/// An embedding table.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TableDesc {
    /// The name that `embedding` layers use.
    pub name: String,
    /// Floats per row.
    pub dim: usize,
    /// A fixed table has this many rows, and an id is a row number. Without it, the table grows a
    /// row for each id that training meets.
    pub rows: Option<u64>,
    /// Rows start uniform in plus or minus this (0.01).
    pub init_range: Option<f64>,
    /// `cpu` keeps the table in host memory when the workers are on GPUs. By default it is where they are.
    pub device: Option<String>,
}

impl TableDesc {
    /// A growing table, until it is given [`rows`](Self::rows).
    pub fn new(name: impl Into<String>, dim: usize) -> Self {
        Self { name: name.into(), dim, rows: None, init_range: None, device: None }
    }

    setters! { some rows: u64, some init_range: f64, some_into device: String }
}

/// One layer: an op, its inputs and the op's own keys.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerDesc {
    /// The name of its output; its parameters are `NAME.w` and `NAME.b`.
    pub name: String,
    /// A built-in or registered op.
    pub op: String,
    /// Slots and earlier layers; `C1..C26` stands for a range.
    pub inputs: Vec<String>,
    /// `cpu`, `cpu:N`, `cuda` or `cuda:N`; by default `trainer.device`. Each run of layers on one
    /// device is a stage of a pipeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(flatten)]
    pub(crate) keys: toml::Table,
    /// A key whose value TOML cannot hold, which is reported when the model is built.
    #[serde(skip)]
    pub(crate) unusable_key: Option<String>,
}

impl LayerDesc {
    /// A layer with none of its op's keys set.
    pub fn new(
        name: impl Into<String>,
        op: impl Into<String>,
        inputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let inputs = inputs.into_iter().map(Into::into).collect();
        Self {
            name: name.into(),
            op: op.into(),
            inputs,
            device: None,
            keys: toml::Table::new(),
            unusable_key: None,
        }
    }

    /// Sets one of the op's keys, as in `.with("units", 64).with("activation", "relu")`.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Serialize) -> Self {
        match (key.into(), toml::Value::try_from(value)) {
            (key, Ok(toml::Value::String(device))) if key == "device" => self.device = Some(device),
            (key, Ok(value)) => _ = self.keys.insert(key, value),
            (key, Err(_)) => self.unusable_key = Some(key),
        }
        self
    }

    setters! { some_into device: String }
}

// By hand, because serde's `flatten` would lose the position of an error.
impl<'de> Deserialize<'de> for LayerDesc {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = LayerDesc;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a table with name, op and inputs")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<LayerDesc, A::Error> {
                let (mut name, mut op, mut inputs, mut device) = (None, None, None, None);
                let mut keys = toml::Table::new();
                while let Some(key) = map.next_key::<String>()? {
                    match key.as_str() {
                        "name" => name = Some(map.next_value()?),
                        "op" => op = Some(map.next_value()?),
                        "inputs" => inputs = Some(map.next_value()?),
                        "device" => device = map.next_value()?,
                        _ => _ = keys.insert(key, map.next_value()?),
                    }
                }
                let missing = |wanted: &'static str| match keys
                    .keys()
                    .find(|key| names::is_near(key, wanted))
                {
                    Some(key) => {
                        de::Error::custom(format!("unknown key `{key}`; did you mean `{wanted}`?"))
                    }
                    None => de::Error::missing_field(wanted),
                };
                Ok(LayerDesc {
                    name: name.ok_or_else(|| missing("name"))?,
                    op: op.ok_or_else(|| missing("op"))?,
                    inputs: inputs.ok_or_else(|| missing("inputs"))?,
                    device,
                    keys,
                    unusable_key: None,
                })
            }
        }

        deserializer.deserialize_map(Visitor)
    }
}

/// A statistic that each worker keeps and that is merged exactly after each epoch.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MetricDesc {
    /// Its name in reports.
    pub name: String,
    /// What it computes.
    pub op: MetricOp,
    /// A prediction and a label; for `sum` and `mean`, one value.
    pub inputs: Vec<String>,
}

impl MetricDesc {
    /// A metric over these values.
    pub fn new(
        name: impl Into<String>,
        op: MetricOp,
        inputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self { name: name.into(), op, inputs: inputs.into_iter().map(Into::into).collect() }
    }
}

/// What a metric computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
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
}
