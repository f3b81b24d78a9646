//! Each optimizer against its formula, on table rows and on dense weights.

use std::sync::Arc;

use oxteam_base::{Slot, ValueType};
use oxteam_engine::*;

use crate::harness::{self, assert_close};

const RATE: f64 = 0.1;
const DIM: usize = 13;

/// One weight, and its two states.
type State = [f64; 3];

fn reference(kind: OptimizerType, [w, a, b]: State, g: f64, step: i32) -> State {
    let g = if kind == OptimizerType::Ftrl { g } else { g + 0.4 * w };
    match kind {
        OptimizerType::Sgd => [w - RATE * g, a, b],
        OptimizerType::Momentum => [w - RATE * (0.8 * b + g), a, 0.8 * b + g],
        OptimizerType::Adagrad => [w - RATE * g / ((a + g * g).sqrt() + 1e-3), a + g * g, b],
        OptimizerType::Adam => {
            let (m, v) = (0.7 * a + 0.3 * g, 0.9 * b + 0.1 * g * g);
            [
                w - RATE * (m / (1.0 - 0.7f64.powi(step)))
                    / ((v / (1.0 - 0.9f64.powi(step))).sqrt() + 1e-3),
                m,
                v,
            ]
        }
        _ => {
            let n = a + g * g;
            let z = b + g - (n.sqrt() - a.sqrt()) / RATE * w;
            [
                if z.abs() <= 0.3 {
                    0.0
                } else {
                    (0.3 * z.signum() - z) / ((0.5 + n.sqrt()) / RATE + 0.2)
                },
                n,
                z,
            ]
        }
    }
}

fn check(kind: OptimizerType, lazy: bool, table: TableDesc) {
    let slots = [
        Slot::new("ids".into(), ValueType::ids([1]).in_runs_of("ids")),
        Slot::new("x".into(), ValueType::floats([DIM])),
    ];
    // The gradient of `dense.w` is x, and that of a row is x times the count of its id.
    let model = ModelDesc::new([
        LayerDesc::new("rows", "embedding", ["ids"]).with("table", "t"),
        LayerDesc::new("products", "mul", ["rows", "x"]),
        LayerDesc::new("sparse", "row_sum", ["products"]),
        LayerDesc::new("dense", "linear", ["x"]).with("units", 1).with("bias", false),
        LayerDesc::new("loss", "add", ["sparse", "dense"]),
    ]);
    let desc = OptimizerDesc::new(kind, RATE)
        .lazy(lazy)
        .momentum(0.8)
        .epsilon(1e-3)
        .initial_accumulator(0.01);
    let desc = desc.beta1(0.7).beta2(0.9).beta(0.5).l1(0.3).l2(0.2).l2_penalty(0.4);
    let model = model.tables([table]).loss("loss");
    let program = Arc::new(Program::new(&model, &slots, &builtin_ops(), Some(&desc)).unwrap());
    let root = Arc::new(RootScope::new(&program, 0, &Devices::default()).unwrap());
    let mut scope = Scope::new(&root, &Plan::new(&root, true, &[], &[]).unwrap(), 0).unwrap();

    let ids = [0, 1, 32, 39];
    root.set_rows("t", &ids, &[0.25; 4 * DIM]).unwrap();
    root.set("dense.w", &[0.25; DIM]).unwrap();
    // The four rows, then the dense weights.
    let mut expected =
        [[[0.25, if kind == OptimizerType::Adam { 0.0 } else { 0.01 }, 0.0]; DIM]; 5];
    let mut rng = fastrand::Rng::with_seed(8);
    for step in 1..=8 {
        let used: Vec<f64> = (0..rng.usize(0..=3)).map(|_| ids[rng.usize(..4)] as f64).collect();
        let x: Vec<f64> = (0..DIM).map(|_| f64::from(rng.f32() - 0.5)).collect();
        harness::step(&mut scope, &slots, &[vec![used.clone(), x.clone()]]);

        let counts =
            ids.iter().map(|id| used.iter().filter(|used| **used == *id as f64).count()).chain([1]);
        for (row, count) in expected.iter_mut().zip(counts).filter(|(_, count)| *count > 0 || !lazy)
        {
            row.iter_mut()
                .zip(&x)
                .for_each(|(state, x)| *state = reference(kind, *state, count as f64 * x, step));
        }
        let found = [root.rows("t", &ids).unwrap().floats(), root.get("dense.w").unwrap().floats()]
            .concat();
        let weights: Vec<f64> = expected.as_flattened().iter().map(|state| state[0]).collect();
        assert_close(&found, &weights, &format!("{kind:?}, lazy {lazy}, step {step}"));
    }
}

#[test]
fn optimizers_follow_their_formulas() {
    use OptimizerType::*;
    for kind in [Sgd, Momentum, Adagrad, Adam, Ftrl] {
        for lazy in [true, false] {
            check(kind, lazy, TableDesc::new("t", DIM).rows(40));
            check(kind, lazy, TableDesc::new("t", DIM));
        }
        check(kind, true, TableDesc::new("t", DIM).min_count(1));
    }
}
