//! The layers of each preset.

use oxteam_base::config::require;
use oxteam_base::{Dtype, Result};

use super::draft::{Draft, Head};
use crate::desc::{LayerDesc, Preset};

pub(super) fn build(preset: Preset, draft: &mut Draft<'_>) -> Result<()> {
    let mut terms = Vec::new();
    if matches!(preset, Preset::Lr | Preset::Fm | Preset::WideDeep | Preset::Deepfm) {
        terms = wide(draft);
    }
    let attended = (preset == Preset::Din).then(|| attention(draft)).transpose()?;
    let vectors = (preset != Preset::Lr).then(|| draft.vectors()).flatten();
    if matches!(preset, Preset::Fm | Preset::Deepfm) {
        require(
            draft.sparse.len() > 1,
            "inputs",
            "this preset needs two slots of ids or categories; take `lr` or `dnn`",
        )?;
        require(
            draft.heads[0].width == 1,
            "classes",
            "this preset has one logit; take `wide-deep` or `dnn`",
        )?;
        terms.push(draft.add(LayerDesc::new("pairs", "fm", &vectors).with("dim", draft.dim)));
    }
    let last = match preset {
        Preset::Lr | Preset::Fm => None,
        Preset::Dlrm => Some(dlrm(draft, vectors)?),
        _ => {
            let parts: Vec<String> =
                attended.into_iter().flatten().chain(vectors).chain(draft.floats()).collect();
            let features = draft.op("features", "concat", parts);
            if preset == Preset::Mmoe {
                let towers = mixtures(draft, &features);
                draft.finish(towers);
                return Ok(());
            }
            let hidden = draft.layers("hidden", &features, &draft.hidden_units());
            Some(if preset == Preset::Dcnv2 { crossed(draft, &features, &hidden) } else { hidden })
        }
    };
    terms.extend(last.map(|last| draft.linear("deep", &last, draft.heads[0].width, None)));
    draft.finish(vec![terms]);
    Ok(())
}

/// The terms of a linear model, with its bias.
fn wide(draft: &mut Draft<'_>) -> Vec<String> {
    let (width, sparse) = (draft.heads[0].width, draft.sparse.clone());
    let mut terms: Vec<String> = match &sparse[..] {
        [_, ..] if width == 1 => {
            let each = draft.embed("wide_terms", "weights", &sparse, None);
            vec![draft.op("wide", "row_sum", [each])]
        }
        _ => sparse
            .chunks(1)
            .map(|slot| draft.embed(&format!("wide_{}", slot[0]), "weights", slot, None))
            .collect(),
    };
    // Without floats, the bias is that of a layer over zeros.
    let floats = draft.floats().unwrap_or_else(|| {
        draft.add(LayerDesc::new("zeros", "scale", &terms[..1]).with("scale", 0))
    });
    terms.push(
        draft.add(
            LayerDesc::new("wide_floats", "linear", [floats])
                .with("units", width)
                .with("init_range", 0),
        ),
    );
    terms
}

/// Each cross layer is `x0 × (x w + b) + x`. The last goes beside the hidden layers' output.
fn crossed(draft: &mut Draft<'_>, features: &str, hidden: &str) -> String {
    let width = draft.sparse.len() * draft.dim + draft.float_count();
    let last =
        (1..=draft.settings.cross_layers.unwrap_or(2)).fold(features.to_owned(), |x, number| {
            let mixed = draft.linear(&format!("cross{number}"), &x, width, None);
            let product = draft.op(&format!("cross{number}_product"), "mul", [features, &mixed]);
            draft.op(&format!("cross{number}_sum"), "add", [product, x])
        });
    draft.op("both", "concat", [&last, hidden])
}

fn dlrm(draft: &mut Draft<'_>, vectors: Option<String>) -> Result<String> {
    let units = draft.hidden_units();
    let bottom =
        draft.floats().map(|floats| draft.layers("bottom", &floats, &[units[0], draft.dim]));
    let enough = draft.sparse.len() + usize::from(bottom.is_some()) > 1;
    require(
        enough,
        "inputs",
        "`dlrm` needs two slots of ids or categories, or one and some floats; take `dnn`",
    )?;
    let all = draft.op("fields", "concat", bottom.iter().chain(&vectors));
    let pairs = draft.add(LayerDesc::new("pairs", "dot_pairs", [all]).with("dim", draft.dim));
    let features = draft.op("features", "concat", bottom.into_iter().chain([pairs]));
    Ok(draft.layers("hidden", &features, &units))
}

/// The target's vector, and the sum of the history's, each weighted by a small network over it and the target.
fn attention(draft: &mut Draft<'_>) -> Result<[String; 2]> {
    let slot_of = |key: &str, given: &Option<String>, meaning: &str| {
        require(given.is_some(), key, format!("`din` needs this key: the slot of {meaning}"))?;
        let slot =
            draft.slot(given.as_deref().unwrap_or_default()).map_err(|error| error.at(key))?;
        let fits = slot.value_type.dtype() == Dtype::U64
            && (key == "target" || slot.value_type.is_variable_length());
        require(
            fits,
            key,
            format!(
                "`{}` must hold ids or categories, and a history any number of them",
                slot.name
            ),
        )?;
        Ok::<_, oxteam_base::Error>(slot.name.clone())
    };
    let history = slot_of("history", &draft.settings.history, "past items")?;
    let target = slot_of("target", &draft.settings.target, "the item to be scored")?;
    draft.sparse.retain(|slot| *slot != history && *slot != target);

    let wanted = draft.embed("wanted", "vectors", &[target], None);
    let items = draft.embed("past", "vectors", &[history], Some("none"));
    let beside = draft.op("beside", "expand", [&wanted, &items]);
    let negated = draft.add(LayerDesc::new("negated", "scale", [&beside]).with("scale", -1));
    let difference = draft.op("difference", "add", [&items, &negated]);
    let product = draft.op("product", "mul", [&items, &beside]);
    let compared = draft.op("compared", "concat", [&items, &beside, &difference, &product]);
    let unit = draft.linear("attention1", &compared, 32, Some("relu"));
    let weight = draft.linear("attention2", &unit, 1, None);
    let weighted = draft.op("weighted", "mul", [items, weight]);
    Ok([draft.op("interest", "pool", [weighted]), wanted])
}

/// Each head's logit: a tower on the experts, mixed by its gate. Experts have the first hidden layer, and towers the rest.
fn mixtures(draft: &mut Draft<'_>, features: &str) -> Vec<Vec<String>> {
    let (units, count) = (draft.hidden_units(), draft.settings.experts.unwrap_or(4));
    let experts: Vec<String> = (1..=count)
        .map(|number| draft.layers(&format!("expert{number}_"), features, &units[..1]))
        .collect();
    let heads = draft.heads.clone();
    let tower = |head: Head| {
        let (label, mut shares) = (&head.label, Vec::new());
        let scores = draft.linear(&format!("gate_{label}"), features, count, None);
        let gate = draft.op(&format!("shares_{label}"), "softmax", [scores]);
        for (index, expert) in experts.iter().enumerate() {
            let slice = LayerDesc::new(format!("share{}_{label}", index + 1), "slice", [&gate]);
            let share = draft.add(slice.with("start", index).with("end", index + 1));
            shares.push(draft.op(&format!("part{}_{label}", index + 1), "mul", [expert, &share]));
        }
        let mixture = draft.op(&format!("mixture_{label}"), "add", shares);
        let top = draft.layers(&format!("tower_{label}_"), &mixture, &units[1..]);
        vec![draft.linear(&format!("deep_{label}"), &top, head.width, None)]
    };
    heads.into_iter().map(tower).collect()
}
