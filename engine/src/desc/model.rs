//! The `[model]` section.

use std::collections::HashSet;

use oxteam_base::{Result, names, setters};
use serde::{Deserialize, Serialize};

use crate::desc::{LayerDesc, MetricDesc, Preset, PresetSettings, TableDesc, counts_name};

/// The network, as named layers over the dataset's slots: the `[model]` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelDesc {
    /// A known model, which becomes ordinary layers. The lists below then add to its own, and a
    /// table of the same name replaces its table.
    pub preset: Option<Preset>,
    /// The preset's sizes and tasks.
    #[serde(skip_serializing_if = "PresetSettings::is_default")]
    pub settings: PresetSettings,
    /// Training keeps only this share of the rows whose label is 0. Predictions stay calibrated.
    pub negative_sampling: Option<f64>,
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
        some preset: Preset,
        value settings: PresetSettings,
        some negative_sampling: f64,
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

    /// The part of the model that these outputs need, with no loss or metrics, and the names of all
    /// the slots and layers that it uses.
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
        let mut model = Self { outputs: outputs.to_vec(), layers, ..Self::default() };
        for TableDesc { name, dim, rows, init_range, memory_gb, disk, .. } in
            self.tables.iter().cloned()
        {
            // Scoring neither admits nor evicts, but a layer may read the counts.
            let min_count = model.reads_table(&counts_name(&name)).then_some(1);
            if min_count.is_some() || model.reads_table(&name) {
                model.tables.push(TableDesc {
                    rows,
                    init_range,
                    min_count,
                    memory_gb: disk.as_ref().and(memory_gb),
                    disk,
                    ..TableDesc::new(name, dim)
                });
            }
        }
        Ok((model, used))
    }

    pub(crate) fn reads_table(&self, name: &str) -> bool {
        self.layers
            .iter()
            .any(|layer| layer.keys.get("table").and_then(toml::Value::as_str) == Some(name))
    }
}
