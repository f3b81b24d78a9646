//! PaddlePaddle's parameter files: one for each variable, or all in one, sorted by name.

mod program;
mod record;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use oxteam_base::{Error, IoContext, Result};
use oxteam_engine::{OptimizerDesc, ParamKind, RootScope};
use safetensors::Dtype;

use super::CHUNK_FLOATS;
use super::format::{keys_name, values_name};
use super::tensor_file::{FLOATS, StoredTensor, TensorFile};

const LEARNING_RATE: &str = "learning_rate_0";
/// For each optimizer that both systems have: our state arrays, each with Paddle's suffix for it.
const STATES: [&[(&str, &str)]; 4] = [
    &[],
    &[("velocity", "_velocity_0")],
    &[("accumulator", "_moment_0")],
    &[("moment1", "_moment1_0"), ("moment2", "_moment2_0")],
];
/// With Adam each parameter also has its betas to the power of the next step.
const POWERS: [&str; 2] = ["_beta1_pow_acc_0", "_beta2_pow_acc_0"];
/// The first character of the made-up name of a record whose real name is unknown.
const UNNAMED: char = '#';

/// Lists the tensors of a file or folder, or returns `None` if it has none of PaddlePaddle's files.
pub(super) fn open(path: &Path) -> Result<Option<TensorFile>> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        let entries = std::fs::read_dir(path).cannot("list", path)?;
        files =
            entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>().cannot("list", path)?;
    }
    let (mut by_name, mut combined): (_, Option<&PathBuf>) = (BTreeMap::new(), None);
    for file in files.iter().filter(|file| file.is_file()) {
        let records = record::read_all(file).cannot("read", file)?;
        let is_variable = records.len() == 1
            && path.is_dir()
            && file.extension() != Some("pdiparams".as_ref())
            && !file.with_extension("pdmodel").exists();
        if !records.is_empty()
            && !is_variable
            && let Some(other) = combined.replace(file)
        {
            let (a, b) = (other.display(), file.display());
            return Err(Error::config(format!("{a} and {b} both hold a model; name one of them")));
        }
        let listed = || program::names_beside(file).find(|names| names.len() == records.len());
        let names = match records.len() {
            0 => continue,
            _ if is_variable => {
                vec![file.file_name().unwrap_or_default().to_string_lossy().into_owned()]
            }
            count => listed().unwrap_or_else(|| {
                (0..count).map(|place| format!("{UNNAMED}{place:05}")).collect()
            }),
        };
        by_name.extend(names.into_iter().zip(records));
    }
    if !by_name.is_empty() {
        return Ok(Some(TensorFile { path: path.to_owned(), by_name }));
    }
    files.iter().find(|file| is_pickle(file)).map_or(Ok(None), |file| {
        Err(Error::config(format!(
            "{} is a Python pickle, as `paddle.save` and `paddle.static.save` write, which only Python can read; save the model with `paddle.jit.save` or `paddle.static.save_inference_model`, and name the .pdiparams file",
            file.display()
        )))
    })
}

fn is_pickle(path: &Path) -> bool {
    let mut start = [0; 9];
    // A safetensors file starts with a length, which may look alike, and then a brace.
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && matches!(start, [0x80, 2..=5, ..])
        && !matches!(start, [.., 0, 0, 0, b'{'])
}

/// One of Paddle's variables.
enum Variable<'a> {
    Array { param: &'a str, array: usize },
    Keys(&'a str),
    Power(usize),
    LearningRate,
}

/// The variables that Paddle would save, by name: with a `state` those of `save_persistables`, and
/// otherwise those of `save_inference_model`. `numbered` gives them Paddle's default suffixes, as
/// in `fc.w_0`. Paddle has no growing tables, so those are saved as keys and values.
fn variables<'a>(
    root: &'a RootScope,
    state: Option<&[(&str, &str)]>,
    numbered: bool,
) -> Result<BTreeMap<String, Variable<'a>>> {
    let mut all: BTreeMap<_, _> =
        state.map(|_| (LEARNING_RATE.to_owned(), Variable::LearningRate)).into_iter().collect();
    let endings = state.unwrap_or_default();
    for param in root.names() {
        let name = match root.kind(param)? {
            ParamKind::GrowingTable { .. } => {
                all.insert(keys_name(param), Variable::Keys(param));
                values_name(param)
            }
            ParamKind::FixedTable { .. } if numbered => format!("{param}.w_0"),
            _ if numbered => format!("{param}_0"),
            _ => param.to_owned(),
        };
        all.insert(name.clone(), Variable::Array { param, array: 0 });
        for (array, (_, ending)) in (1..).zip(endings) {
            all.insert(format!("{name}{ending}"), Variable::Array { param, array });
        }
        // Only Adam has two arrays.
        if endings.len() == 2 {
            for (beta, ending) in POWERS.iter().enumerate() {
                all.insert(format!("{name}{ending}"), Variable::Power(beta));
            }
        }
    }
    Ok(all)
}

/// Whether all layers and tables have names like Paddle's default ones, such as `fc_0`.
fn has_default_names(root: &RootScope) -> bool {
    root.names().all(|param| {
        let layer = param.strip_suffix(".w").or(param.strip_suffix(".b")).unwrap_or(param);
        layer.rsplit_once('_').is_some_and(|(op, number)| {
            ["fc", "linear", "conv2d", "embedding"].contains(&op) && number.parse::<u32>().is_ok()
        })
    })
}

fn betas(optimizer: Option<&OptimizerDesc>) -> [f32; 2] {
    let given = optimizer.map_or([None; 2], |optimizer| [optimizer.beta1, optimizer.beta2]);
    [given[0].unwrap_or(0.9) as f32, given[1].unwrap_or(0.999) as f32]
}

/// Paddle's variables, under the names that our own checkpoints would give them.
pub(super) struct Renamed {
    pub tensors: TensorFile,
    pub state: Vec<String>,
    pub updates: Option<u64>,
}

impl Renamed {
    /// A parameter has our name, or the one that Paddle gives a layer of ours: `fc.w_0` for `fc.w`.
    pub fn new(
        found: &TensorFile,
        root: &RootScope,
        optimizer: Option<&OptimizerDesc>,
    ) -> Result<Self> {
        let mut left = name_records(found, root)?;
        let has_state = |state: &&[(&str, &str)]| {
            state.first().is_some_and(|(_, ending)| left.keys().any(|name| name.ends_with(ending)))
        };
        let state = STATES.into_iter().find(has_state).unwrap_or_default();
        let (mut by_name, mut updates) = (BTreeMap::new(), (!state.is_empty()).then_some(0));
        let (ours, paddles) =
            (variables(root, Some(state), false)?, variables(root, Some(state), true)?);
        for (name, variable) in ours.into_iter().chain(paddles) {
            let Some(stored) = left.remove(&name) else { continue };
            match variable {
                Variable::Array { param, array } => {
                    let grows = matches!(root.kind(param)?, ParamKind::GrowingTable { .. });
                    let mut name = if grows { values_name(param) } else { param.to_owned() };
                    if array > 0 {
                        name = format!("{name}@{}", state[array - 1].0);
                    }
                    by_name.insert(name, stored);
                }
                Variable::Keys(_) => _ = by_name.insert(name, stored),
                // The power of beta2 gives the step, until it underflows and the step no longer
                // matters.
                Variable::Power(1) if FLOATS.contains(&stored.dtype) && stored.shape == [1] => {
                    let power = f64::from(stored.read_all::<f32>()?[0].max(f32::MIN_POSITIVE));
                    let next_step = power.ln() / f64::from(betas(optimizer)[1]).ln();
                    updates = Some((next_step - 1.0).round().min(1e12) as u64);
                }
                Variable::Power(_) | Variable::LearningRate => {}
            }
        }
        let state_endings = || state.iter().map(|(_, ending)| ending).chain(&POWERS);
        for (name, stored) in left {
            if !state_endings().any(|ending| name.ends_with(ending)) {
                by_name.entry(name).or_insert(stored);
            }
        }
        let state = state.iter().map(|(name, _)| (*name).to_owned()).collect();
        Ok(Self { tensors: TensorFile { path: found.path.clone(), by_name }, state, updates })
    }
}

/// Without its program, a combined file has no names. They are then taken from the one kind of save
/// of this model that has the same shapes in the same order.
fn name_records(found: &TensorFile, root: &RootScope) -> Result<BTreeMap<String, StoredTensor>> {
    if !found.by_name.keys().all(|name| name.starts_with(UNNAMED)) {
        return Ok(found.by_name.clone());
    }
    let fits = |(variable, stored): (&Variable<'_>, &StoredTensor)| match variable {
        Variable::Array { param, .. } => match root.kind(param) {
            Ok(ParamKind::Dense(shape)) => stored.shape == shape,
            Ok(ParamKind::FixedTable { rows, dim }) => stored.shape == [rows as usize, dim],
            _ => stored.shape.len() == 2,
        },
        Variable::Keys(_) => stored.dtype == Dtype::I64,
        Variable::Power(_) | Variable::LearningRate => stored.shape.iter().all(|size| *size == 1),
    };
    // Momentum's files look like Adagrad's, so the model's own optimizer comes first.
    for state in [None, state_of(root)].into_iter().chain(STATES.map(Some)) {
        let all = variables(root, state, has_default_names(root))?;
        if all.len() == found.by_name.len() && all.values().zip(found.by_name.values()).all(fits) {
            warn_of_guessing(found, root);
            return Ok(all.into_keys().zip(found.by_name.values().cloned()).collect());
        }
    }
    let shapes: Vec<_> = found.by_name.values().map(|stored| &stored.shape).take(40).collect();
    Err(Error::config(format!(
        "{} has no names, and its shapes {shapes:?} are not those of the model's parameters in the order of their names; put its .json or .pdmodel beside it, or save a file for each variable",
        found.path.display()
    )))
}

/// Shapes cannot show that two parameters of one shape are the right way round.
fn warn_of_guessing(found: &TensorFile, root: &RootScope) {
    let shape = |name: &str| match root.kind(name) {
        Ok(ParamKind::Dense(shape)) => Some(shape),
        Ok(ParamKind::FixedTable { rows, dim }) => Some(vec![rows as usize, dim]),
        _ => None,
    };
    let mut by_shape = BTreeMap::new();
    let alike = root.names().find_map(|name| Some((by_shape.insert(shape(name)?, name)?, name)));
    if let Some((one, other)) = alike {
        tracing::warn!(
            "{} has no names, so its tensors are taken in the order of the model's own, and `{one}` and `{other}`, which have one shape, may be swapped; put its .json or .pdmodel beside it",
            found.path.display()
        );
    }
}

fn state_of(root: &RootScope) -> Option<&'static [(&'static str, &'static str)]> {
    let has = |parameter: &str, state: &[(&str, &str)]| {
        root.state(parameter).iter().map(|array| array.name).eq(state.iter().map(|(name, _)| *name))
    };
    STATES.into_iter().find(|state| root.names().all(|parameter| has(parameter, state)))
}

type WriteRecord<'a> = dyn Fn(&mut dyn Write) -> Result<()> + 'a;

/// Gives `put` each variable's name, in order, and a function that writes its record. With an
/// `optimizer` they are those of `save_persistables`.
pub(super) fn write(
    root: &RootScope,
    optimizer: Option<&OptimizerDesc>,
    put: &mut dyn FnMut(&str, &WriteRecord<'_>) -> Result<()>,
) -> Result<()> {
    let state = optimizer.map(|_| {
        state_of(root).unwrap_or_else(|| {
            tracing::warn!("PaddlePaddle has no such optimizer, so its state is left out");
            &[]
        })
    });
    for (name, variable) in variables(root, state, has_default_names(root))? {
        put(&name, &|out| write_variable(out, &variable, root, optimizer))?;
    }
    Ok(())
}

fn write_variable(
    out: &mut dyn Write,
    variable: &Variable<'_>,
    root: &RootScope,
    optimizer: Option<&OptimizerDesc>,
) -> Result<()> {
    let (shape, values) = match *variable {
        Variable::LearningRate => {
            (vec![], vec![optimizer.map_or(0.0, |it| it.learning_rate as f32)])
        }
        // Paddle multiplies on every step, which rounds differently from `powi`. The product stops
        // changing once it underflows.
        Variable::Power(beta) => {
            let beta = betas(optimizer)[beta];
            let next = |power: &f32| Some(power * beta).filter(|next| next != power);
            let powers = std::iter::successors(Some(beta), next);
            let steps = (root.updates() as usize).saturating_add(1);
            (vec![1], vec![powers.take(steps).last().unwrap_or(beta)])
        }
        Variable::Keys(table) => {
            let ids = root.ids(table)?;
            out.write_all(&record::header(Dtype::I64, &[ids.len()]))?;
            return Ok(out.write_all(bytemuck::cast_slice(&ids))?);
        }
        Variable::Array { param, array } => match root.kind(param)? {
            ParamKind::Dense(shape) => (shape, root.array(param, array)?),
            ParamKind::FixedTable { dim, .. } | ParamKind::GrowingTable { dim } => {
                let ids = root.ids(param)?;
                out.write_all(&record::header(Dtype::F32, &[ids.len(), dim]))?;
                return ids.chunks(CHUNK_FLOATS.div_ceil(dim)).try_for_each(|ids| {
                    let mut floats = vec![0.0; (array + 1) * ids.len() * dim];
                    let mut arrays: Vec<_> = floats.chunks_mut(ids.len() * dim).collect();
                    root.read_rows(param, ids, &mut arrays)?;
                    Ok(out.write_all(bytemuck::cast_slice(arrays[array]))?)
                });
            }
        },
    };
    out.write_all(&record::header(Dtype::F32, &shape))?;
    Ok(out.write_all(bytemuck::cast_slice(&values))?)
}
