//! The presets for several labels, in which each label's gate mixes the outputs of experts.

use super::builder::{Head, ModelBuilder};
use crate::desc::LayerDesc;

/// Each head's logit: a tower on the shared experts, mixed by its gate.
pub(super) fn mmoe(builder: &mut ModelBuilder<'_>, features: &str) -> Vec<Vec<String>> {
    let shared = experts(builder, "expert", features, builder.settings.experts.unwrap_or(4));
    let heads = builder.heads.clone();
    let logit = |head: &Head| {
        let mixture = mix(builder, &head.label, features, &shared);
        tower(builder, head, &mixture)
    };
    heads.iter().map(logit).collect()
}

/// Progressive layered extraction. At each level, a head mixes the shared experts with its own, and
/// the shared path mixes all of them for the next level.
pub(super) fn ple(builder: &mut ModelBuilder<'_>, features: &str) -> Vec<Vec<String>> {
    let (heads, settings) = (builder.heads.clone(), builder.settings);
    let (mut common, mut inputs) = (features.to_owned(), vec![features.to_owned(); heads.len()]);
    let levels = settings.levels.unwrap_or(2);
    for level in 1..=levels {
        let name = format!("level{level}_shared");
        let shared = experts(builder, &name, &common, settings.experts.unwrap_or(2));
        let mut all = Vec::new();
        for (head, input) in heads.iter().zip(&mut inputs) {
            let name = format!("level{level}_{}_", head.label);
            let own = experts(builder, &name, input, settings.own_experts.unwrap_or(1));
            let name = format!("{}_level{level}", head.label);
            *input = mix(builder, &name, input, &[&own[..], &shared].concat());
            all.extend(own);
        }
        if level < levels {
            common = mix(builder, &format!("level{level}"), &common, &[all, shared].concat());
        }
    }
    heads.iter().zip(inputs).map(|(head, mixture)| tower(builder, head, &mixture)).collect()
}

/// An expert is the first hidden layer.
fn experts(builder: &mut ModelBuilder<'_>, name: &str, input: &str, count: usize) -> Vec<String> {
    let units = builder.hidden_units();
    (1..=count)
        .map(|number| builder.layers(&format!("{name}{number}_"), input, &units[..1]))
        .collect()
}

/// The sum of the experts, in the shares that a gate gives them from `input`.
fn mix(builder: &mut ModelBuilder<'_>, name: &str, input: &str, experts: &[String]) -> String {
    let scores = builder.linear(&format!("gate_{name}"), input, experts.len(), None);
    let (gate, mut parts) =
        (builder.op(&format!("shares_{name}"), "softmax", [scores]), Vec::new());
    for (index, expert) in experts.iter().enumerate() {
        let slice = LayerDesc::new(format!("share{}_{name}", index + 1), "slice", [&gate]);
        let share = builder.add(slice.with("start", index).with("end", index + 1));
        parts.push(builder.op(&format!("part{}_{name}", index + 1), "mul", [expert, &share]));
    }
    builder.op(&format!("mixture_{name}"), "add", parts)
}

/// A tower has the hidden layers after the first, and gives the one term of its head's logit.
fn tower(builder: &mut ModelBuilder<'_>, head: &Head, mixture: &str) -> Vec<String> {
    let (units, label) = (builder.hidden_units(), &head.label);
    let top = builder.layers(&format!("tower_{label}_"), mixture, &units[1..]);
    vec![builder.linear(&format!("deep_{label}"), &top, head.width, None)]
}
