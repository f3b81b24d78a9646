//! The presets that pick the next item out of a catalogue: a vector for the user, and one for each item.

use oxteam_base::config::require;
use oxteam_base::{Result, history as slot_names};

use super::builder::ModelBuilder;
use crate::desc::{LayerDesc, MetricDesc, MetricOp, OptimizerDesc, OptimizerType, Preset};

pub(super) fn build(preset: Preset, builder: &mut ModelBuilder<'_>) -> Result<()> {
    let [history, item] = builder.history_and_target("this preset")?;
    let past = builder.item_vectors("past", &history);
    let (settings, candidates) = (builder.settings, slot_names::candidates(&item));
    let queries = match preset {
        Preset::TwoTower => user_tower(builder, &past),
        _ => sequence_encoder(preset, builder, &history, &past)?,
    };
    let is_per_row = preset == Preset::TwoTower;
    let queries =
        builder.op(if is_per_row { "user_vector" } else { "queries" }, "l2_normalize", [queries]);
    let user = match is_per_row {
        true => queries.clone(),
        false => {
            builder.add(LayerDesc::new("user_vector", "pool", [&queries]).with("pool", "last"))
        }
    };
    let offered = builder.item_vectors("offered", &candidates);
    let items = builder.op("item_vectors", "l2_normalize", [offered]);

    let log_q = builder.slot(&slot_names::log_q(&candidates)).ok().filter(|_| !settings.pairwise);
    let inputs = [queries, items.clone(), slot_names::next(&item)]
        .into_iter()
        .chain(log_q.map(|it| it.name.clone()));
    let losses = LayerDesc::new(
        "losses",
        if settings.pairwise { "bpr" } else { "candidate_softmax" },
        inputs,
    );
    let losses = builder.add(losses.with("temperature", settings.temperature.unwrap_or(0.1)));
    let terms = [losses, slot_names::next_weight(&item)];
    builder.model.loss = Some(if is_per_row {
        builder.op("loss", "mul", terms)
    } else {
        let weighted = builder.op("weighted_losses", "mul", terms);
        builder.op("loss", "pool", [weighted])
    });
    let metric = |name: &str, op: MetricOp| MetricDesc::new(name, op, [&user, &items]);
    builder.model.metrics = vec![
        metric("recall@10", MetricOp::Recall).k(10),
        metric("ndcg@10", MetricOp::Ndcg).k(10),
        metric("mrr", MetricOp::Mrr),
        metric("coverage@10", MetricOp::Coverage).k(10),
    ];
    builder.model.outputs = vec![user, items];
    Ok(())
}

/// The user's own vectors and floats.
fn user_features(builder: &mut ModelBuilder<'_>) -> Vec<String> {
    builder.vectors().into_iter().chain(builder.floats()).collect()
}

/// The mean and the last of the history's vectors, plus what hidden layers make of them and the user's features.
fn user_tower(builder: &mut ModelBuilder<'_>, past: &str) -> String {
    let past = builder.dropped(past);
    let mut pooled = |pool: &str| {
        builder.add(LayerDesc::new(format!("past_{pool}"), "pool", [&past]).with("pool", pool))
    };
    let (mean, last) = (pooled("mean"), pooled("last"));
    let parts = [vec![mean.clone(), last.clone()], user_features(builder)].concat();
    let features = builder.op("features", "concat", parts);
    let units = builder.settings.hidden.clone().unwrap_or(vec![2 * builder.dim]);
    let hidden = builder.layers("hidden", &features, &units);
    let deep = builder.linear("deep", &hidden, builder.dim, None);
    builder.op("interest", "add", [mean, last, deep])
}

/// A vector after each item of the history, which depends on no later one.
fn sequence_encoder(
    preset: Preset,
    builder: &mut ModelBuilder<'_>,
    history: &str,
    past: &str,
) -> Result<String> {
    let (times, mut x) = (builder.times_of(history), builder.with_positions(past, false));
    if let (Preset::Sasrec, Some(times)) = (preset, &times) {
        x = builder.op("timed", "gap_embedding", [&x, times]);
    }
    if let parts @ [_, ..] = &user_features(builder)[..] {
        let features = builder.op("features", "concat", parts);
        let own = LayerDesc::new("profile", "linear", [features]).with("units", builder.dim);
        let own = builder.add(own.with("init_range", 0.01));
        let beside = builder.op("beside", "expand", [&own, &x]);
        x = builder.op("personal", "add", [x, beside]);
    }
    x = builder.op("past_normal", "layer_norm", [x]);
    x = builder.dropped(&x);
    let units = builder.settings.hidden.clone().unwrap_or(vec![2 * builder.dim]);
    require(
        units.len() == 1 || preset == Preset::Hstu,
        "hidden",
        "takes one number for this preset: the units in each block",
    )?;
    for number in 1..=builder.settings.blocks.unwrap_or(2) {
        let name = format!("block{number}");
        x = match preset {
            Preset::Hstu => builder.hstu_block(&name, &x, times.as_ref())?,
            _ => builder.transformer_block(&name, &x, true, units[0])?,
        };
    }
    Ok(builder.op("encoded", "layer_norm", [x]))
}

pub(super) fn suitable_optimizer() -> OptimizerDesc {
    OptimizerDesc::new(OptimizerType::Adam, 0.002)
}
