//! The losses over candidates, at sizes that take several blocks, and more tiles than are kept.

use std::sync::Arc;

use oxteam_base::{Slot, ValueType};
use oxteam_engine::*;

use crate::harness::{assert_close, step};

const DIM: usize = 2;
const QUERIES: usize = 290;
const CANDIDATES: usize = 17_000;

/// The loss of one query, and its gradient for each score.
fn reference(op: &str, scores: &[f64], target: usize) -> (f64, Vec<f64>) {
    let odds: Vec<f64> = scores.iter().map(|score| (score - scores[target]).exp()).collect();
    let (sum, negatives) = (odds.iter().sum::<f64>(), scores.len() as f64 - 1.0);
    let (loss, mut slopes): (f64, Vec<f64>) = match op {
        "bpr" => (
            (odds.iter().map(|it| it.ln_1p()).sum::<f64>() - 2f64.ln()) / negatives,
            odds.iter().map(|it| it / (1.0 + it) / negatives).collect(),
        ),
        _ => (sum.ln(), odds.iter().map(|it| it / sum).collect()),
    };
    slopes[target] -= slopes.iter().sum::<f64>();
    (loss, slopes)
}

#[test]
fn large_losses_and_their_gradients_match_their_references() {
    let slots = [
        ("queries", ValueType::floats([DIM])),
        ("items", ValueType::floats([DIM]).in_runs_of("items")),
        ("target", ValueType::floats([1])),
        ("weight", ValueType::floats([1])),
    ]
    .map(|(name, of)| Slot::new(name.to_owned(), of));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut draw = |len: usize| Vec::from_iter((0..len).map(|_| f64::from(2.0 * rng.f32() - 1.0)));
    let (queries, items) = (draw(QUERIES * DIM), draw(CANDIDATES * DIM));
    for (op, weights) in
        [("candidate_softmax", 1), ("candidate_softmax", 3), ("bpr", 1), ("bpr", 3)]
    {
        let layers = [
            LayerDesc::new("y", op, ["queries", "items", "target"]).with("temperature", 0.25),
            LayerDesc::new("loss", "mul", ["y", "weight"]),
        ];
        let program = Arc::new(
            Program::new(&ModelDesc::new(layers).loss("loss"), &slots, &builtin_ops(), None)
                .unwrap(),
        );
        let root = Arc::new(RootScope::new(&program, 0, &Devices::default()).unwrap());
        let keep = ["queries@GRAD", "items@GRAD"].map(|name| program.find(name).unwrap());
        let mut scope = Scope::new(&root, &Plan::new(&root, true, &keep, &[]).unwrap(), 0).unwrap();
        let target = |row: usize| (!row.is_multiple_of(11)).then_some(row * 59 % CANDIDATES);
        // These make up for the batch's mean, so that gradients are far above the tolerance.
        let weight = |row: usize| (1 + row % weights) as f64;
        let row = |row: usize| {
            let (own, place) =
                (&queries[row * DIM..][..DIM], target(row).map_or(-1.0, |it| it as f64));
            vec![
                own.to_vec(),
                if row == 0 { items.clone() } else { Vec::new() },
                vec![place],
                vec![weight(row) * QUERIES as f64],
            ]
        };
        step(&mut scope, &slots, &Vec::from_iter((0..QUERIES).map(row)));

        let (mut losses, mut of_queries, mut of_items) =
            (vec![0.0; QUERIES], vec![0.0; queries.len()], vec![0.0; items.len()]);
        for (row, query) in queries.chunks(DIM).enumerate() {
            let Some(target) = target(row) else { continue };
            let scores = Vec::from_iter(
                items.chunks(DIM).map(|it| 4.0 * (it[0] * query[0] + it[1] * query[1])),
            );
            let slopes;
            (losses[row], slopes) = reference(op, &scores, target);
            for (at, item) in items.iter().enumerate() {
                of_queries[row * DIM + at % DIM] += 4.0 * weight(row) * slopes[at / DIM] * item;
                of_items[at] += 4.0 * weight(row) * slopes[at / DIM] * query[at % DIM];
            }
        }
        for (name, expected) in
            [("y", losses), ("queries@GRAD", of_queries), ("items@GRAD", of_items)]
        {
            assert_close(scope.get(name).unwrap().floats(), &expected, &format!("{name} of {op}"));
        }
    }
}
