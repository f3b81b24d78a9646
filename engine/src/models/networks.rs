//! The layers of each preset.

use oxteam_base::config::require;
use oxteam_base::{Error, Result, names};

use super::builder::ModelBuilder;
use super::histories::{din, transformer};
use super::mixtures::{mmoe, ple};
use crate::desc::{LayerDesc, Preset};

pub(super) fn build(preset: Preset, builder: &mut ModelBuilder<'_>) -> Result<()> {
    let mut terms = Vec::new();
    if matches!(preset, Preset::Lr | Preset::Fm | Preset::WideDeep | Preset::Deepfm) {
        terms = wide(builder);
    }
    let attended = match preset {
        Preset::Din => din(builder)?,
        Preset::Transformer => transformer(builder)?,
        _ => Vec::new(),
    };
    let vectors = (preset != Preset::Lr).then(|| builder.vectors()).flatten();
    if matches!(preset, Preset::Fm | Preset::Deepfm) {
        require(
            builder.sparse.len() > 1,
            "inputs",
            "this preset needs two slots of ids or categories; take `lr` or `dnn`",
        )?;
        require(
            builder.heads[0].width == 1,
            "classes",
            "this preset has one logit; take `wide-deep` or `dnn`",
        )?;
        terms.push(builder.add(LayerDesc::new("pairs", "fm", &vectors).with("dim", builder.dim)));
    }
    let last = match preset {
        Preset::Lr | Preset::Fm => None,
        Preset::Dlrm => Some(dlrm(builder, vectors)?),
        _ => {
            let parts: Vec<String> =
                attended.into_iter().chain(vectors).chain(builder.floats()).collect();
            let features = builder.op("features", "concat", parts);
            if preset.has_experts() {
                let towers = if preset == Preset::Ple { ple } else { mmoe }(builder, &features);
                builder.finish(towers);
                return Ok(());
            }
            if preset == Preset::FinalMlp {
                Some(final_mlp(builder, &features)?)
            } else {
                let hidden = builder.layers("hidden", &features, &builder.hidden_units());
                Some(if preset == Preset::Dcnv2 {
                    crossed(builder, &features, &hidden)
                } else {
                    hidden
                })
            }
        }
    };
    terms.extend(last.map(|last| builder.linear("deep", &last, builder.heads[0].width, None)));
    builder.finish(vec![terms]);
    Ok(())
}

/// The terms of a linear model, with its bias.
fn wide(builder: &mut ModelBuilder<'_>) -> Vec<String> {
    let (width, sparse) = (builder.heads[0].width, builder.sparse.clone());
    let mut terms: Vec<String> = match &sparse[..] {
        [_, ..] if width == 1 => {
            let each = builder.embed("wide_terms", "weights", &sparse, None);
            vec![builder.op("wide", "row_sum", [each])]
        }
        _ => sparse
            .chunks(1)
            .map(|slot| builder.embed(&format!("wide_{}", slot[0]), "weights", slot, None))
            .collect(),
    };
    // Without floats, the bias is that of a layer over zeros.
    let floats = builder.floats().unwrap_or_else(|| {
        builder.add(LayerDesc::new("zeros", "scale", &terms[..1]).with("scale", 0))
    });
    terms.push(
        builder.add(
            LayerDesc::new("wide_floats", "linear", [floats])
                .with("units", width)
                .with("init_range", 0),
        ),
    );
    terms
}

/// Each cross layer is `x0 × (x w + b) + x`. The last goes beside the hidden layers' output.
fn crossed(builder: &mut ModelBuilder<'_>, features: &str, hidden: &str) -> String {
    let width = builder.feature_count();
    let last =
        (1..=builder.settings.cross_layers.unwrap_or(2)).fold(features.to_owned(), |x, number| {
            if let Some(rank) = builder.settings.cross_rank {
                let layer = LayerDesc::new(format!("cross{number}"), "cross", [features, &x]);
                return builder.add(layer.with("rank", rank));
            }
            let mixed = builder.linear(&format!("cross{number}"), &x, width, None);
            let product = builder.op(&format!("cross{number}_product"), "mul", [features, &mixed]);
            builder.op(&format!("cross{number}_sum"), "add", [product, x])
        });
    builder.op("both", "concat", [&last, hidden])
}

fn dlrm(builder: &mut ModelBuilder<'_>, vectors: Option<String>) -> Result<String> {
    let units = builder.hidden_units();
    let bottom =
        builder.floats().map(|floats| builder.layers("bottom", &floats, &[units[0], builder.dim]));
    let enough = builder.sparse.len() + usize::from(bottom.is_some()) > 1;
    require(
        enough,
        "inputs",
        "`dlrm` needs two slots of ids or categories, or one and some floats; take `dnn`",
    )?;
    let all = builder.op("fields", "concat", bottom.iter().chain(&vectors));
    let pairs = builder.add(LayerDesc::new("pairs", "dot_pairs", [all]).with("dim", builder.dim));
    let features = builder.op("features", "concat", bottom.into_iter().chain([pairs]));
    Ok(builder.layers("hidden", &features, &units))
}

/// Both stacks' outputs `x` and `y`, and the terms `(x w) × y` of each part of their bilinear form.
fn final_mlp(builder: &mut ModelBuilder<'_>, features: &str) -> Result<String> {
    let (settings, first) = (builder.settings, builder.hidden_units());
    let second = settings.second_hidden.as_ref().unwrap_or(&first);
    let (heads, mut outputs) = (settings.fusion_heads.unwrap_or(1), Vec::new());
    let stacks =
        [("first", &settings.first_gate, &first), ("second", &settings.second_gate, second)];
    for (name, slots, units) in stacks {
        let last = units[units.len() - 1];
        let problem = format!("must divide the {last} units of the {name} stack's last layer");
        require(last.is_multiple_of(heads), "fusion_heads", problem)?;
        let gate = gate(builder, &format!("{name}_gate"), slots, features)?;
        let gated = builder.op(&format!("{name}_gated"), "mul", [features, &gate]);
        outputs.push((builder.layers(name, &gated, units), last / heads));
    }
    let mut terms: Vec<String> = outputs.iter().map(|(output, _)| output.clone()).collect();
    for head in 1..=heads {
        let [x, y] = [0, 1].map(|stack| {
            let (output, width) = &outputs[stack];
            let part = LayerDesc::new(format!("{output}_part{head}"), "slice", [output]);
            builder.add(part.with("start", (head - 1) * width).with("end", head * width))
        });
        let mixed = LayerDesc::new(format!("fusion{head}"), "linear", [x]).with("bias", false);
        let mixed = builder.add(mixed.with("units", outputs[1].1));
        terms.push(builder.op(&format!("fusion{head}_terms"), "mul", [mixed, y]));
    }
    Ok(builder.op("fused", "concat", terms))
}

/// A factor from 0 to 2 for each feature. `name` is also the key that lists its slots.
fn gate(
    builder: &mut ModelBuilder<'_>,
    name: &str,
    slots: &[String],
    features: &str,
) -> Result<String> {
    let slots = names::resolve(slots, name, |given| {
        let unknown = || {
            let known = names::suggest(given, &builder.sparse);
            Error::config(format!("`{given}` is none of the model's sparse slots; {known}"))
        };
        builder.sparse.iter().find(|slot| *slot == given).cloned().ok_or_else(unknown)
    })?;
    let context = if slots.is_empty() {
        // A layer over a zero is its bias.
        let any =
            builder.add(LayerDesc::new(format!("{name}_any"), "slice", [features]).with("end", 1));
        builder.add(LayerDesc::new(format!("{name}_zero"), "scale", [any]).with("scale", 0))
    } else {
        let vectors = builder.embed(&format!("{name}_vectors"), "vectors", &slots, None);
        builder.linear(&format!("{name}_hidden"), &vectors, builder.hidden_units()[0], Some("relu"))
    };
    let half = builder.linear(name, &context, builder.feature_count(), Some("sigmoid"));
    Ok(builder.add(LayerDesc::new(format!("{name}_doubled"), "scale", [half]).with("scale", 2)))
}
