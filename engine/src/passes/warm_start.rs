//! Carrying the layers' weights over to a model that has gained, lost or moved some inputs.
//!
//! Each column of each value is traced back to the slot or layer that it stands for. A weight then
//! goes to wherever its columns are in the new model.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use oxteam_base::{Result, names};

use crate::desc::{LayerDesc, ModelDesc};
use crate::graph::Program;

/// The ops whose output has the columns of its input, each in its place.
const COLUMN_WISE: [&str; 20] = [
    "add",
    "batch_norm",
    "cross",
    "data_norm",
    "dropout",
    "expand",
    "gap_embedding",
    "gelu",
    "l2_normalize",
    "layer_norm",
    "mul",
    "pool",
    "position_embedding",
    "relu",
    "scale",
    "sequence_softmax",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
];

/// Consecutive columns with one source, such as a slot's embedding.
#[derive(Clone)]
struct Block {
    source: String,
    /// The slots that it stands for. A layer's own units have none.
    slots: Vec<String>,
    width: usize,
}

/// What the columns of a model's values and the axes of its parameters stand for.
#[derive(Default)]
struct Columns {
    layouts: Vec<Vec<Block>>,
    /// For each parameter, its shape, and the layouts of its rows and of its columns.
    params: BTreeMap<String, (Vec<usize>, [Option<usize>; 2])>,
}

impl Columns {
    fn of(model: &ModelDesc, program: &Program) -> Result<Self> {
        let (mut this, mut layout_of) = (Self::default(), HashMap::new());
        for slot in &program.slots {
            let (name, width) = (&slot.name, slot.value_type.width());
            let block = Block { source: name.clone(), slots: vec![name.clone()], width };
            layout_of.insert(name.as_str(), this.add(vec![block]));
        }
        for layer in &model.layers {
            let inputs = names::resolve(&layer.inputs, "inputs", |it| Ok(layout_of[it]))?;
            let width = program.find(&layer.name).map_or(0, |id| program.value_type(id).width());
            let output = this.add_output(layer, &inputs, width);
            this.add_params(layer, program, inputs[0], output);
            layout_of.insert(&layer.name, output);
        }
        Ok(this)
    }

    fn add(&mut self, layout: Vec<Block>) -> usize {
        self.layouts.push(layout);
        self.layouts.len() - 1
    }

    fn add_output(&mut self, layer: &LayerDesc, inputs: &[usize], width: usize) -> usize {
        let blocks = || inputs.iter().flat_map(|input| &self.layouts[*input]).cloned();
        let dim = layer.keys.get("dim").and_then(toml::Value::as_integer).map(|it| it as usize);
        let traced = match (layer.op.as_str(), dim) {
            ("concat", _) if inputs.len() == 1 => return inputs[0],
            ("concat", _) => Some(blocks().collect()),
            ("embedding", _) => {
                let table = layer.keys.get("table").and_then(toml::Value::as_str);
                let embedded = |slot: Block| Block {
                    source: format!("{}[{}]", table.unwrap_or_default(), slot.source),
                    width: width / inputs.len(),
                    ..slot
                };
                Some(blocks().map(embedded).collect())
            }
            ("cvm", Some(dim)) => vectors(blocks(), dim).map(|groups| {
                let width = width / groups.len();
                groups.into_iter().map(|group| Block { width, ..group }).collect()
            }),
            ("dot_pairs", Some(dim)) => vectors(blocks(), dim).map(|all| pairs(&all)),
            (op, _) if COLUMN_WISE.contains(&op) => return self.unite(inputs, width),
            _ => None,
        };
        let own = || vec![Block { source: layer.name.clone(), slots: Vec::new(), width }];
        self.add(traced.unwrap_or_else(own))
    }

    /// The layout of a column-wise op. Units that it combines with slots' columns, as those of a
    /// gate, stand for these slots from now on.
    fn unite(&mut self, inputs: &[usize], width: usize) -> usize {
        let is_as_wide = |input: &&usize| width_of(&self.layouts[**input]) == width;
        let (of_slots, of_units): (Vec<usize>, Vec<usize>) = (inputs.iter().filter(is_as_wide))
            .partition(|input| !slots_in(&self.layouts[**input]).is_empty());
        let Some(&first) = of_slots.first() else { return *of_units.first().unwrap_or(&inputs[0]) };
        for input in of_units {
            self.layouts[input] = self.layouts[first].clone();
        }
        first
    }

    fn add_params(&mut self, layer: &LayerDesc, program: &Program, input: usize, output: usize) {
        let prefix = format!("{}.", layer.owner());
        for (_, spec) in &program.params {
            let Some(own) = spec.name.strip_prefix(&prefix).filter(|it| !it.contains('.')) else {
                continue;
            };
            let axes = match (layer.op.as_str(), own) {
                ("linear", "w") => [Some(input), Some(output)],
                ("cross", "v") => [Some(output), None],
                ("cross", "w") if !layer.keys.contains_key("rank") => [Some(output); 2],
                (op, _) if op == "linear" || COLUMN_WISE.contains(&op) => [None, Some(output)],
                _ => continue,
            };
            self.params.entry(spec.name.clone()).or_insert((spec.shape.clone(), axes));
        }
    }
}

fn width_of(layout: &[Block]) -> usize {
    layout.iter().map(|block| block.width).sum()
}

fn slots_in(layout: &[Block]) -> BTreeSet<&String> {
    layout.iter().flat_map(|block| &block.slots).collect()
}

/// Cuts blocks into vectors of `dim` columns, unless one would span two of them.
fn vectors(blocks: impl Iterator<Item = Block>, dim: usize) -> Option<Vec<Block>> {
    let mut all = Vec::new();
    for block in blocks {
        let count = block.width.is_multiple_of(dim).then_some(block.width / dim)?;
        let part =
            |at| Block { source: format!("{}:{at}", block.source), width: dim, ..block.clone() };
        all.extend((0..count).map(part));
    }
    Some(all)
}

/// The columns of `dot_pairs`, in its order.
fn pairs(vectors: &[Block]) -> Vec<Block> {
    let pair = |a: &Block, b: &Block| Block {
        source: format!("{} {}", (&a.source).min(&b.source), (&a.source).max(&b.source)),
        slots: [&a.slots[..], &b.slots].concat(),
        width: 1,
    };
    let with_earlier = |(at, later)| vectors[..at].iter().map(move |earlier| pair(later, earlier));
    vectors.iter().enumerate().flat_map(with_earlier).collect()
}

/// Where each of the `new` columns was among the `old` ones. `None` if a source has changed its width.
fn match_columns(old: &[Block], new: &[Block]) -> Option<Vec<Option<usize>>> {
    let (mut by_source, mut start) = (HashMap::<_, VecDeque<_>>::new(), 0);
    for block in old {
        by_source.entry(&block.source).or_default().push_back(start..start + block.width);
        start += block.width;
    }
    let mut places = Vec::new();
    for block in new {
        match by_source.get_mut(&block.source).and_then(VecDeque::pop_front) {
            Some(range) if range.len() != block.width => return None,
            Some(range) => places.extend(range.map(Some)),
            None => places.extend(std::iter::repeat_n(None, block.width)),
        }
    }
    Some(places)
}

/// How one parameter's saved values go into its new shape.
pub struct Carried {
    /// The shape that it was saved with.
    pub saved_shape: Vec<usize>,
    /// For each of its rows, and each of its columns, the saved one.
    places: [Vec<Option<usize>>; 2],
}

impl Carried {
    /// Writes the `saved` values over the first ones. The rows of a matrix belong to its inputs, so
    /// among `weights` a new row becomes zeros. All else that is new keeps its first value.
    pub(crate) fn apply(&self, saved: &[f32], values: &mut [f32], are_weights: bool) {
        let ([rows, columns], width) = (&self.places, self.saved_shape[self.saved_shape.len() - 1]);
        for (row, values) in rows.iter().zip(values.chunks_exact_mut(columns.len())) {
            for (column, value) in columns.iter().zip(values) {
                match (row, column) {
                    (Some(row), Some(column)) => *value = saved[row * width + column],
                    (None, _) if are_weights => *value = 0.0,
                    _ => {}
                }
            }
        }
    }
}

/// What a model takes over from one with other inputs.
#[derive(Default)]
pub struct WarmStart {
    /// The parameters whose values must move.
    pub carried: BTreeMap<String, Carried>,
    /// The slots for which those have new weights.
    pub added: BTreeSet<String>,
    /// The slots whose weights they drop.
    pub removed: BTreeSet<String>,
    /// The slots that take over the weights of others, which they may be under a new name.
    pub in_place_of_others: BTreeSet<String>,
}

impl WarmStart {
    /// Each program is that of the model beside it.
    pub fn new(old: (&ModelDesc, &Program), new: (&ModelDesc, &Program)) -> Result<Self> {
        let (old, new) = (Columns::of(old.0, old.1)?, Columns::of(new.0, new.1)?);
        let mut this = Self::default();
        for (name, (shape, axes)) in &new.params {
            let Some((saved_shape, saved_axes)) = old.params.get(name) else { continue };
            let lengths = |shape: &[usize]| {
                let columns = shape[shape.len() - 1];
                [shape.iter().product::<usize>() / columns, columns]
            };
            let moved = [0, 1].map(|axis| {
                let (saved, own) = saved_axes[axis].zip(axes[axis])?;
                this.moved_columns(&old.layouts[saved], &new.layouts[own])
            });
            if moved.iter().all(Option::is_none) {
                continue;
            }
            let (saved, own) = (lengths(saved_shape), lengths(shape));
            let unmoved = |axis: usize| {
                (saved[axis] == own[axis]).then(|| (0..own[axis]).map(Some).collect())
            };
            let [rows, columns] = moved;
            if let Some(places) = rows.or_else(|| unmoved(0)).zip(columns.or_else(|| unmoved(1))) {
                let carried = Carried { saved_shape: saved_shape.clone(), places: places.into() };
                this.carried.insert(name.clone(), carried);
            }
        }
        Ok(this)
    }

    /// `None` if the columns are where they were, or have changed in a way that no slot explains.
    fn moved_columns(&mut self, old: &[Block], new: &[Block]) -> Option<Vec<Option<usize>>> {
        let (before, now) = (slots_in(old), slots_in(new));
        let places = match_columns(old, new).filter(|_| before.len() + now.len() > 0)?;
        let added = now.difference(&before).map(|slot| (*slot).clone());
        let stays = |(at, place): (usize, &Option<usize>)| place.is_none_or(|it| it == at);
        if places.len() == width_of(old) && places.iter().enumerate().all(stays) {
            if !before.is_subset(&now) {
                self.in_place_of_others.extend(added);
            }
            return None;
        }
        self.added.extend(added);
        self.removed.extend(before.difference(&now).map(|slot| (*slot).clone()));
        Some(places)
    }
}
