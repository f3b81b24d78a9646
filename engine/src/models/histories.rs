//! The layers that read a history, for ranking and for retrieval.

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Slot, history as slot_names};

use super::builder::ModelBuilder;
use crate::desc::LayerDesc;

impl ModelBuilder<'_> {
    /// The slots of the history and of the item to be scored, which are no plain inputs from now on.
    pub fn history_and_target(&mut self, preset: &str) -> Result<[String; 2]> {
        let slot_of = |key: &str, given: &Option<String>, meaning: &str| {
            require(
                given.is_some(),
                key,
                format!(
                    "`{preset}` needs this key, the slot of {meaning}, or else [dataset.history]"
                ),
            )?;
            let slot =
                self.slot(given.as_deref().unwrap_or_default()).map_err(|error| error.at(key))?;
            let fits = slot.value_type.dtype() == Dtype::U64
                && (key == "target" || slot.value_type.is_variable_length());
            let problem = format!(
                "`{}` must hold ids or categories, and a history any number of them",
                slot.name
            );
            require(fits, key, problem)?;
            Ok::<_, Error>(slot.name.clone())
        };
        let history = slot_of("history", &self.settings.history, "past items")?;
        let target = slot_of("target", &self.settings.target, "the item to be scored")?;
        self.sparse.retain(|slot| *slot != history && *slot != target);
        Ok([history, target])
    }

    /// The slots that describe each item of a list, which are no plain inputs from now on.
    fn take_features_of(&mut self, list: &str) -> Vec<Slot> {
        let others = [list.to_owned(), slot_names::seconds(list), slot_names::log_q(list)];
        let describes = |slot: &&Slot| {
            let is_made = slot.is_auxiliary && slot.name.starts_with(&format!("{list}."));
            let is_input = self.sparse.contains(&slot.name) || self.dense.contains(slot);
            slot.value_type.runs_of() == Some(list)
                && !others.contains(&slot.name)
                && (is_made || is_input)
        };
        let features: Vec<Slot> = self.slots.iter().filter(describes).cloned().collect();
        self.sparse.retain(|name| features.iter().all(|it| it.name != *name));
        self.dense.retain(|slot| !features.contains(slot));
        features
    }

    /// A vector for each item of a list: the sum of those of its id and of its features.
    pub fn item_vectors(&mut self, name: &str, list: &str) -> String {
        let mut terms = vec![self.embed(name, "vectors", &[list.to_owned()], Some("none"))];
        for Slot { name: slot, value_type, .. } in self.take_features_of(list) {
            let feature = slot.strip_prefix(&format!("{list}.")).unwrap_or(&slot);
            let layer = format!("{name}_{feature}");
            terms.push(if value_type.dtype() == Dtype::U64 {
                self.embed(&layer, "vectors", std::slice::from_ref(&slot), Some("none"))
            } else {
                // Histories and candidates turn a feature into the same vector.
                let first = self
                    .model
                    .layers
                    .iter()
                    .find(|it| it.op == "linear" && it.name == format!("past_{feature}"));
                let linear = LayerDesc::new(layer, "linear", [&slot])
                    .with("units", self.dim)
                    .with("bias", false);
                let linear = first.iter().fold(linear.with("init_range", 0.01), |own, first| {
                    own.with("share", &first.name)
                });
                self.add(linear)
            });
        }
        if terms.len() == 1 {
            terms.remove(0)
        } else {
            self.op(&format!("{name}_described"), "add", terms)
        }
    }

    /// The vector of a row's own item, with those of its features that the history has too.
    pub fn target_vector(&mut self, history: &str, target: String) -> String {
        let is_in_history = |name: &&String| {
            let names = [format!("{history}.{name}"), format!("{history}.{name}.1")];
            self.slots.iter().any(|slot| slot.is_auxiliary && names.contains(&slot.name))
        };
        let features: Vec<String> = self.sparse.iter().filter(is_in_history).cloned().collect();
        let mut terms = vec![self.embed("wanted", "vectors", &[target], None)];
        for feature in features.chunks(1) {
            terms.push(self.embed(&format!("wanted_{}", feature[0]), "vectors", feature, None));
        }
        if terms.len() == 1 { terms.remove(0) } else { self.op("wanted_described", "add", terms) }
    }

    /// The slot with the times of a history's items, if it has one.
    pub fn times_of(&self, history: &str) -> Option<String> {
        self.slot(&slot_names::seconds(history)).ok().map(|slot| slot.name.clone())
    }

    /// The longest history that gets a place of its own for each item.
    pub fn positions(&self) -> usize {
        self.history_length.unwrap_or(50)
    }

    pub fn with_positions(&mut self, items: &str, from_end: bool) -> String {
        let layer = LayerDesc::new("placed", "position_embedding", [items])
            .with("positions", self.positions());
        self.add(if from_end { layer.with("from_end", true) } else { layer })
    }

    fn attention(&self, name: &str, inputs: &[String]) -> Result<LayerDesc> {
        let heads = self.settings.heads.unwrap_or(if self.dim.is_multiple_of(2) { 2 } else { 1 });
        require(
            self.dim.is_multiple_of(heads),
            "heads",
            format!("must divide `dim`, which is {}", self.dim),
        )?;
        Ok(LayerDesc::new(name, "attention", inputs).with("heads", heads))
    }

    /// A layer of a transformer, which normalises before each of its two parts.
    pub fn transformer_block(
        &mut self,
        name: &str,
        x: &str,
        causal: bool,
        units: usize,
    ) -> Result<String> {
        let part = |part: &str| format!("{name}_{part}");
        let normal = self.op(&part("normal"), "layer_norm", [x]);
        let inputs =
            ["queries", "keys", "values"].map(|role| self.projection(&part(role), &normal));
        let attended = self.add(self.attention(&part("attended"), &inputs)?.with("causal", causal));
        let mixed = self.linear(&part("mixed"), &attended, self.dim, None);
        let mixed = self.dropped(&mixed);
        let x = self.op(&part("sum"), "add", [x, &mixed]);
        let normal = self.op(&part("sum_normal"), "layer_norm", [&x]);
        let hidden = self.linear(&part("hidden"), &normal, units, Some("gelu"));
        let output = self.linear(&part("output"), &hidden, self.dim, None);
        let output = self.dropped(&output);
        Ok(self.op(name, "add", [x, output]))
    }

    fn projection(&mut self, name: &str, input: &str) -> String {
        self.add(
            LayerDesc::new(name, "linear", [input]).with("units", self.dim).with("bias", false),
        )
    }

    /// A layer of HSTU: attention without a softmax, biased by distance and time, and then a gate.
    pub fn hstu_block(&mut self, name: &str, x: &str, times: Option<&String>) -> Result<String> {
        let part = |part: &str| format!("{name}_{part}");
        let normal = self.op(&part("normal"), "layer_norm", [x]);
        let [queries, keys, values, gate] = ["queries", "keys", "values", "gate"]
            .map(|role| self.linear(&part(role), &normal, self.dim, Some("silu")));
        let inputs = Vec::from_iter([queries, keys, values].into_iter().chain(times.cloned()));
        let attention = self.attention(&part("attended"), &inputs)?.with("causal", true);
        let attended =
            self.add(attention.with("weights", "silu").with("distances", self.positions()));
        let attended = self.op(&part("attended_normal"), "layer_norm", [attended]);
        let gated = self.op(&part("gated"), "mul", [attended, gate]);
        let gated = self.dropped(&gated);
        let output = self.linear(&part("output"), &gated, self.dim, None);
        Ok(self.op(name, "add", [x, &output]))
    }
}

/// The sum of the history's vectors, each weighted by a small network over it and the target, and the target's vector.
pub(super) fn din(builder: &mut ModelBuilder<'_>) -> Result<Vec<String>> {
    let [history, target] = builder.history_and_target("din")?;
    let wanted = builder.target_vector(&history, target);
    let items = builder.item_vectors("past", &history);
    let beside = builder.op("beside", "expand", [&wanted, &items]);
    let negated = builder.add(LayerDesc::new("negated", "scale", [&beside]).with("scale", -1));
    let difference = builder.op("difference", "add", [&items, &negated]);
    let product = builder.op("product", "mul", [&items, &beside]);
    let compared = builder.op("compared", "concat", [&items, &beside, &difference, &product]);
    let unit = builder.linear("attention1", &compared, 32, Some("relu"));
    let weight = builder.linear("attention2", &unit, 1, None);
    let weighted = builder.op("weighted", "mul", [items, weight]);
    Ok(vec![builder.op("interest", "pool", [weighted]), wanted])
}

/// What the target finds in the history after self-attention, the target's vector, and their product.
pub(super) fn transformer(builder: &mut ModelBuilder<'_>) -> Result<Vec<String>> {
    let [history, target] = builder.history_and_target("transformer")?;
    let wanted = builder.target_vector(&history, target);
    let wanted = builder.op("wanted_normal", "layer_norm", [wanted]);
    let items = builder.item_vectors("past", &history);
    let mut x = builder.with_positions(&items, true);
    if let Some(times) = builder.times_of(&history) {
        x = builder.op("timed", "gap_embedding", [x, times]);
    }
    x = builder.op("past_normal", "layer_norm", [x]);
    for number in 1..=builder.settings.blocks.unwrap_or(1) {
        x = builder.transformer_block(&format!("block{number}"), &x, false, 2 * builder.dim)?;
    }
    let interest = builder.add(builder.attention("interest", &[wanted.clone(), x.clone(), x])?);
    Ok(vec![builder.op("agreement", "mul", [&interest, &wanted]), interest, wanted])
}
