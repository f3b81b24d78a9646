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
/// For each optimizer that both have: our arrays of state, and Paddle's endings for them.
const STATES: [&[(&str, &str)]; 4] = [
    &[],
    &[("velocity", "_velocity_0")],
    &[("accumulator", "_moment_0")],
    &[("moment1", "_moment1_0"), ("moment2", "_moment2_0")],
];
/// With Adam each parameter also has its betas to the power of the next step.
const POWERS: [&str; 2] = ["_beta1_pow_acc_0", "_beta2_pow_acc_0"];
/// Starts the name of a record whose file does not say it.
const UNNAMED: char = '#';

/// `None` if the file, or every file of the folder, is of another kind.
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
            return Err(Error::config(format!(
                "{} and {} both hold a model; name one of them",
                other.display(),
                file.display()
            )));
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

/// What `save_persistables` writes with this state, or without any `save_inference_model`, by name.
/// A growing table, which Paddle's programs lack, is its keys and its values.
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
        for (array, ending) in
            [""].into_iter().chain(endings.iter().map(|(_, ending)| *ending)).enumerate()
        {
            all.insert(format!("{name}{ending}"), Variable::Array { param, array });
        }
        let powers = POWERS.iter().enumerate().filter(|_| endings.len() == 2);
        all.extend(powers.map(|(beta, ending)| (format!("{name}{ending}"), Variable::Power(beta))));
    }
    Ok(all)
}

/// Whether all layers and tables are named as Paddle names those that its user does not.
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

/// Paddle's variables under the names of a model's own checkpoints.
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
        for (name, variable) in variables(root, Some(state), false)?.into_iter().chain(variables(
            root,
            Some(state),
            true,
        )?) {
            let Some(stored) = left.remove(&name) else { continue };
            match variable {
                Variable::Array { param, array } => {
                    let grows = matches!(root.kind(param)?, ParamKind::GrowingTable { .. });
                    let weights = if grows { values_name(param) } else { param.to_owned() };
                    by_name.insert(
                        array.checked_sub(1).map_or(weights.clone(), |array| {
                            format!("{weights}@{}", state[array].0)
                        }),
                        stored,
                    );
                }
                Variable::Keys(_) => _ = by_name.insert(name, stored),
                // The slower beta tells the step, until it has died away and no step differs.
                Variable::Power(1) if FLOATS.contains(&stored.dtype) && stored.shape == [1] => {
                    let power = f64::from(stored.read_all::<f32>()?[0].max(f32::MIN_POSITIVE));
                    updates = Some(
                        (power.ln() / f64::from(betas(optimizer)[1]).ln() - 1.0).round().min(1e12)
                            as u64,
                    );
                }
                Variable::Power(_) | Variable::LearningRate => {}
            }
        }
        let is_state = |name: &str| {
            state
                .iter()
                .map(|(_, ending)| ending)
                .chain(&POWERS)
                .any(|ending| name.ends_with(ending))
        };
        left.into_iter()
            .filter(|(name, _)| !is_state(name))
            .for_each(|(name, stored)| _ = by_name.entry(name).or_insert(stored));
        let state = state.iter().map(|(name, _)| (*name).to_owned()).collect();
        Ok(Self { tensors: TensorFile { path: found.path.clone(), by_name }, state, updates })
    }
}

/// A combined file without its program has no names, so they are those of the one save that fits its shapes.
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
    let whole = |out: &mut dyn Write, shape: &[usize], values: &[f32]| {
        Ok(out.write_all(
            &[&record::header(Dtype::F32, shape), bytemuck::cast_slice(values)].concat(),
        )?)
    };
    for (name, variable) in variables(root, state, has_default_names(root))? {
        put(&name, &|out| match variable {
            Variable::LearningRate => whole(
                out,
                &[],
                &[optimizer.map_or(0.0, |optimizer| optimizer.learning_rate as f32)],
            ),
            // Paddle multiplies on every step, which rounds otherwise than a power. In the end it stands still.
            Variable::Power(beta) => {
                let beta = betas(optimizer)[beta];
                let powers = std::iter::successors(Some(beta), |power| {
                    Some(power * beta).filter(|next| next != power)
                });
                whole(
                    out,
                    &[1],
                    &[powers
                        .take((root.updates() as usize).saturating_add(1))
                        .last()
                        .unwrap_or(beta)],
                )
            }
            Variable::Keys(table) => {
                let ids = root.ids(table)?;
                out.write_all(&record::header(Dtype::I64, &[ids.len()]))?;
                Ok(out.write_all(bytemuck::cast_slice(&ids))?)
            }
            Variable::Array { param, array } => match root.kind(param)? {
                ParamKind::Dense(shape) => whole(out, &shape, &root.array(param, array)?),
                ParamKind::FixedTable { dim, .. } | ParamKind::GrowingTable { dim } => {
                    let ids = root.ids(param)?;
                    out.write_all(&record::header(Dtype::F32, &[ids.len(), dim]))?;
                    ids.chunks(CHUNK_FLOATS.div_ceil(dim)).try_for_each(|ids| {
                        let mut floats = vec![0.0; (array + 1) * ids.len() * dim];
                        let mut arrays: Vec<_> = floats.chunks_mut(ids.len() * dim).collect();
                        root.read_rows(param, ids, &mut arrays)?;
                        Ok(out.write_all(bytemuck::cast_slice(arrays[array]))?)
                    })
                }
            },
        })?;
    }
    Ok(())
}
