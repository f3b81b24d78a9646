//! Runs one case's layers on random batches and compares them with its reference.

use std::sync::Arc;

use fastrand::Rng;
use oxteam_base::{Batch, Origin, Result, Slot, ValueType};
use oxteam_engine::*;

/// The ids of an `Input::Ids` are below this, so they repeat.
pub const IDS: usize = 7;

#[derive(Clone)]
pub enum Input {
    Floats(Vec<usize>),
    Probabilities(usize),
    /// From none to four floats.
    FloatRun,
    /// So many ids, or from none to four.
    Ids(Option<usize>),
}

/// One row's inputs, and the table and parameters in the order of `RootScope::names`.
pub type Reference = Box<dyn Fn(&[Vec<f64>], &[Vec<f64>]) -> Vec<f64>>;

/// Layers over the slots `a`, `b`, ... that end in `y`.
pub struct Case {
    pub inputs: Vec<Input>,
    pub table: Option<TableDesc>,
    pub layers: Vec<LayerDesc>,
    /// A layer whose parameters are positive, and do not change.
    pub frozen: Option<&'static str>,
    pub reference: Reference,
}

/// A weight that differs for each element, so that no misplaced gradient goes unnoticed.
fn probe_weight(row: usize, element: usize) -> f64 {
    (1.7 * row as f64 + 0.9 * element as f64 + 0.3).sin()
}

/// A loss that is linear in its input, whatever the input's type.
struct Probe;

impl Op for Probe {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let y = step.input(0);
        for (row, loss) in output.iter_mut().enumerate() {
            *loss = y.floats()[y.row_range(row)]
                .iter()
                .zip(0..)
                .map(|(y, at)| y * probe_weight(row, at) as f32)
                .sum();
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        for (row, dy) in step.output_gradient().iter().enumerate() {
            let run = &mut gradient[step.input(0).row_range(row)];
            run.iter_mut().zip(0..).for_each(|(g, at)| *g = dy * probe_weight(row, at) as f32);
        }
        Ok(())
    }
}

impl Input {
    fn slot(&self, name: &str) -> Slot {
        let value_type = match self {
            Self::Floats(shape) => ValueType::floats(shape.clone()),
            Self::Probabilities(width) => ValueType::floats([*width]),
            Self::FloatRun => ValueType::floats([1]).in_runs_of(name),
            Self::Ids(Some(width)) => ValueType::ids([*width]),
            Self::Ids(None) => ValueType::ids([1]).in_runs_of(name),
        };
        Slot::new(name.to_owned(), value_type)
    }

    fn draw(&self, rng: &mut Rng) -> Vec<f64> {
        let count = match self {
            Self::Floats(shape) => shape.iter().product(),
            Self::Probabilities(width) | Self::Ids(Some(width)) => *width,
            Self::FloatRun | Self::Ids(None) => rng.usize(0..=4),
        };
        let value = |_| match self {
            Self::Ids(_) => rng.usize(..IDS) as f64,
            Self::Probabilities(_) => rng.f32().into(),
            _ => signed(rng).into(),
        };
        (0..count).map(value).collect()
    }
}

fn signed(rng: &mut Rng) -> f32 {
    2.0 * rng.f32() - 1.0
}

/// Trains on one batch.
pub fn step(scope: &mut Scope, slots: &[Slot], rows: &[Vec<Vec<f64>>]) {
    let load = |batch: &mut Batch| {
        fill(batch, slots, rows);
        Ok(true)
    };
    scope
        .load(load)
        .and_then(|_| scope.pull())
        .and_then(|()| scope.compute(oxteam_engine::Direction::Both, None, None))
        .and_then(|()| scope.apply(1))
        .unwrap();
}

fn fill(batch: &mut Batch, slots: &[Slot], rows: &[Vec<Vec<f64>>]) {
    batch.reset(0);
    for row in rows {
        for ((column, slot), values) in batch.columns.iter_mut().zip(slots).zip(row) {
            match slot.value_type.dtype() {
                oxteam_base::Dtype::F32 => {
                    column.floats_mut().extend(values.iter().map(|x| *x as f32))
                }
                _ => column.ids_mut().extend(values.iter().map(|x| *x as u64)),
            }
            column.end_row();
        }
        batch.origins.push(Origin::default());
    }
}

/// Fails on NaN too.
pub fn assert_close(found: &[f32], expected: &[f64], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}: length");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (f64::from(*found) - expected).abs() <= 3e-6 + 3e-5 * expected.abs();
        assert!(close, "{what}[{at}]: {found} against {expected}");
    }
}

/// The central differences of `loss` in each of `values`.
fn differences(values: &[f64], mut loss: impl FnMut(Vec<f64>) -> f64) -> Vec<f64> {
    const STEP: f64 = 1e-7;
    let mut shifted = |at: usize, by: f64| {
        let mut values = values.to_vec();
        values[at] += by;
        loss(values)
    };
    (0..values.len()).map(|at| (shifted(at, STEP) - shifted(at, -STEP)) / (2.0 * STEP)).collect()
}

fn replaced(all: &[Vec<f64>], index: usize, with: Vec<f64>) -> Vec<Vec<f64>> {
    let mut all = all.to_vec();
    all[index] = with;
    all
}

pub fn check(case: &Case, batch_sizes: &[usize]) {
    let slots: Vec<Slot> =
        case.inputs.iter().zip(["a", "b", "c"]).map(|(input, name)| input.slot(name)).collect();
    let layers = case.layers.iter().cloned().chain([LayerDesc::new("loss", "probe", ["y"])]);
    let model = ModelDesc::new(layers).tables(case.table.clone()).loss("loss");
    let mut ops = builtin_ops();
    ops.add("probe", |_| Ok((Probe, ValueType::floats([1]))));
    // With this optimizer, the change of a weight is its gradient.
    let optimizer = OptimizerDesc::new(OptimizerType::Sgd, 1.0).frozen(case.frozen);
    let program = Arc::new(Program::new(&model, &slots, &ops, Some(&optimizer)).unwrap());
    let root = Arc::new(RootScope::new(&program, 0, &Devices::default()).unwrap());
    let ids: Vec<u64> = (0..IDS as u64).collect();
    let names: Vec<&str> = root.names().collect();
    let slot_gradients: Vec<_> =
        slots.iter().filter_map(|slot| program.find(&format!("{}@GRAD", slot.name))).collect();
    let mut rng = Rng::with_seed(7);

    // Once with buffers shared and ops in place, and once with every value kept apart.
    for keep in [slot_gradients, program.value_ids().collect()] {
        let mut scope = Scope::new(&root, &Plan::new(&root, true, &keep, &[]).unwrap(), 0).unwrap();
        for &size in batch_sizes {
            let what = |value: &str| format!("{value} of {:?} on {size} rows", case.layers);
            let rows: Vec<Vec<Vec<f64>>> = (0..size)
                .map(|_| case.inputs.iter().map(|input| input.draw(&mut rng)).collect())
                .collect();
            let mut params: Vec<Vec<f64>> = Vec::new();
            for name in &names {
                let table = case.table.as_ref().filter(|table| table.name == *name);
                let len = table.map_or_else(
                    || root.get(name).unwrap().floats().len(),
                    |table| IDS * table.dim,
                );
                let lift = if case.frozen.is_some() { 1.5 } else { 0.0 };
                let values: Vec<f32> = (0..len).map(|_| lift + signed(&mut rng)).collect();
                if table.is_some() {
                    root.set_rows(name, &ids, &values)
                } else {
                    root.set(name, &values)
                }
                .unwrap();
                params.push(values.into_iter().map(f64::from).collect());
            }
            step(&mut scope, &slots, &rows);

            let y = scope.get("y").unwrap();
            for (row, inputs) in rows.iter().enumerate() {
                assert_close(
                    &y.floats()[y.row_range(row)],
                    &(case.reference)(inputs, &params),
                    &what("y"),
                );
            }
            let row_loss = |row: usize, inputs: &[Vec<f64>], params: &[Vec<f64>]| {
                (case.reference)(inputs, params)
                    .iter()
                    .zip(0..)
                    .map(|(y, at)| y * probe_weight(row, at))
                    .sum::<f64>()
                    / size as f64
            };
            for (index, slot) in slots
                .iter()
                .enumerate()
                .filter(|(index, _)| !matches!(case.inputs[*index], Input::Ids(_)))
            {
                let gradient = scope.get(&format!("{}@GRAD", slot.name)).unwrap();
                for (row, inputs) in rows.iter().enumerate() {
                    let expected = differences(&inputs[index], |values| {
                        row_loss(row, &replaced(inputs, index, values), &params)
                    });
                    assert_close(
                        &gradient.floats()[gradient.row_range(row)],
                        &expected,
                        &what(&slot.name),
                    );
                }
            }
            for (index, name) in names.iter().enumerate() {
                let gradient = differences(&params[index], |values| {
                    let params = replaced(&params, index, values);
                    rows.iter()
                        .enumerate()
                        .map(|(row, inputs)| row_loss(row, inputs, &params))
                        .sum()
                });
                let expected: Vec<f64> = params[index]
                    .iter()
                    .zip(gradient)
                    .map(|(w, g)| if case.frozen.is_some() { *w } else { w - g })
                    .collect();
                assert_close(root.get(name).unwrap().floats(), &expected, &what(name));
            }
        }
    }
}
