//! What an op's shape rule sees of its layer.

use std::collections::BTreeMap;

use oxteam_base::config::{from_table, require};
use oxteam_base::{Dtype, Error, Result, Rule, ValueType, names};
use serde::de::DeserializeOwned;

use crate::desc::{LayerDesc, TableDesc};
use crate::graph::{Program, ValueId};
use crate::params::{Init, ParamSpec};

/// The most floats in one parameter, or in one row of a layer's output.
pub(crate) const MAX_FLOATS: usize = 1 << 30;

/// A layer while the model is built: its inputs' types, its keys, and its parameters to declare.
pub struct LayerSetup<'a> {
    desc: &'a LayerDesc,
    program: &'a Program,
    inputs: &'a [ValueId],
    asked: Vec<String>,
    pub(crate) requests: Requests,
}

oxteam_base::opaque_debug!(LayerSetup<'a>);

/// What a shape rule asked of the program.
#[derive(Default)]
pub(crate) struct Requests {
    /// Inputs that are ids are not cast to floats.
    pub raw_ids: bool,
    /// Kernels get a random number for each row as the next input.
    pub row_keys: bool,
    pub table: Option<usize>,
    pub params: Vec<ParamSpec>,
    /// The parameters are matrices and then a bias, and this input goes through them as through
    /// `linear` layers. Kernels get the result in their place.
    pub projected: Option<usize>,
    pub rules: Vec<(usize, Rule)>,
}

impl<'a> LayerSetup<'a> {
    pub(crate) fn new(desc: &'a LayerDesc, program: &'a Program, inputs: &'a [ValueId]) -> Self {
        Self {
            desc,
            program,
            inputs,
            asked: vec!["device".to_owned()],
            requests: Requests::default(),
        }
    }

    /// The types of exactly `N` inputs. An `id` slot of fixed width arrives as floats.
    pub fn inputs<const N: usize>(&self) -> Result<[ValueType; N]> {
        self.all_inputs()?.try_into().map_err(|all: Vec<_>| {
            let advice = if N == 1 { "; join several with a `concat` layer" } else { "" };
            Error::config(format!(
                "`{}` takes {N} input(s), not {}{advice}",
                self.desc.op,
                all.len()
            ))
            .at("inputs")
        })
    }

    /// The types of one input or more. An `id` slot of fixed width arrives as floats.
    pub fn all_inputs(&self) -> Result<Vec<ValueType>> {
        self.inputs
            .iter()
            .map(|input| self.program.float_type(*input).map_err(|error| error.at("inputs")))
            .collect()
    }

    /// The value of one of the op's keys, if the layer sets it. A key that the op never asks
    /// for is an error.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.asked.retain(|asked| asked != key);
        self.asked.push(key.to_owned());
        let entry = self.desc.keys.get(key).map(|value| (key.to_owned(), value.clone()));
        Ok(from_table::<BTreeMap<String, T>>(entry.into_iter().collect())?.remove(key))
    }

    /// The value of a key that the layer must set.
    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| {
            let misspelt = self.unasked().find(|given| names::is_near(given, key));
            match misspelt {
                Some(given) => {
                    Error::config(format!("unknown key `{given}`; did you mean `{key}`?")).at(given)
                }
                None => Error::config(format!("`{}` needs the key `{key}`", self.desc.op)),
            }
        })
    }

    /// Declares the parameter `LAYER.NAME`, which kernels get as the next input.
    pub fn param(&mut self, name: &str, shape: &[usize], init: Init) -> Result<()> {
        let owner = self.optional::<String>("share")?.unwrap_or_else(|| self.desc.name.clone());
        names::check(&owner).map_err(|error| error.at("share"))?;
        let name = format!("{owner}.{name}");
        if shape.is_empty() || !(1..=MAX_FLOATS).contains(&ValueType::floats(shape).width()) {
            return Err(Error::config(format!(
                "`{name}` would have shape {shape:?}; a parameter holds from 1 to {MAX_FLOATS} floats"
            )));
        }
        let init = match init {
            Init::Uniform(default) => {
                Init::Uniform(init_range(self.optional("init_range")?, default)?)
            }
            constant => constant,
        };
        self.requests.params.push(ParamSpec {
            name,
            shape: shape.to_vec(),
            init,
            total_keeps: None,
            optimizer: None,
        });
        Ok(())
    }

    /// Declares a parameter that no optimizer trains. Each update `keeps` a share of it, and adds
    /// its "gradient", which is a mean over the rows, once for each row.
    pub(crate) fn running_total(
        &mut self,
        name: &str,
        width: usize,
        first: f32,
        keeps: f32,
    ) -> Result<()> {
        self.param(name, &[width], Init::Constant(first))?;
        if let Some(param) = self.requests.params.last_mut() {
            param.total_keeps = Some(keeps);
        }
        Ok(())
    }

    /// The types of the inputs, of which ids stay ids.
    pub(crate) fn raw_inputs(&mut self) -> Vec<ValueType> {
        self.requests.raw_ids = true;
        self.inputs.iter().map(|id| self.program.value_type(*id).clone()).collect()
    }

    /// The layer's name.
    pub(crate) fn name(&self) -> &str {
        &self.desc.name
    }

    /// A key that is a count of at least 1.
    pub(crate) fn count(&mut self, key: &str, default: Option<usize>) -> Result<usize> {
        let count = match default {
            Some(default) => self.optional(key)?.unwrap_or(default),
            None => self.required(key)?,
        };
        require((1..=MAX_FLOATS).contains(&count), key, format!("must be from 1 to {MAX_FLOATS}"))?;
        Ok(count)
    }

    /// Fails, showing the inputs, unless they are what the op `takes`.
    pub(crate) fn expect(&self, holds: bool, takes: &str) -> Result<()> {
        let shown = |id: &ValueId| {
            format!("`{}` is {}", self.program.name(*id), self.program.value_type(*id))
        };
        let inputs: Vec<String> = self.inputs.iter().take(8).map(shown).collect();
        require(
            holds,
            "inputs",
            format!("`{}` takes {takes}, but {}", self.desc.op, inputs.join(", ")),
        )
    }

    /// If the input is a slot, a row whose value there breaks `rule` becomes a bad row.
    pub(crate) fn demand(&mut self, input: usize, rule: Rule) {
        self.requests.rules.push((input, rule));
    }

    /// Looks the inputs up in the table that the key `table` names, whose rows kernels get as
    /// the last input. Returns the inputs' types and the table.
    pub(crate) fn look_up(&mut self) -> Result<(Vec<ValueType>, &'a TableDesc)> {
        let types = self.raw_inputs();
        self.expect(
            types.iter().all(|input| input.dtype() == Dtype::U64),
            "slots of type `id` or `category`",
        )?;
        let name: String = self.required("table")?;
        let known = || self.program.tables.iter().map(|(_, table)| &table.desc.name);
        let table = known().position(|table| *table == name).ok_or_else(|| {
            Error::config(format!(
                "model.tables has no table `{name}`; {}",
                names::suggest(&name, known())
            ))
            .at("table")
        })?;
        self.requests.table = Some(table);
        Ok((types, &self.program.tables[table].1.desc))
    }

    /// Refuses the keys that the op has not asked for.
    pub(crate) fn finish(self) -> Result<Requests> {
        if let Some(key) = &self.desc.unusable_key {
            return Err(Error::config(
                "the value is not a number, string, boolean or list of them",
            )
            .at(key));
        }
        require(!self.desc.keys.contains_key("device"), "device", "must be a string")?;
        if let Some(key) = self.unasked().next() {
            let known = names::suggest(key, &self.asked);
            return Err(Error::config(format!(
                "unknown key `{key}` for op `{}`; {known}",
                self.desc.op
            ))
            .at(key));
        }
        Ok(self.requests)
    }

    fn unasked(&self) -> impl Iterator<Item = &String> {
        self.desc.keys.keys().filter(|key| !self.asked.contains(key))
    }
}

/// A checked `init_range`.
pub(crate) fn init_range(given: Option<f64>, default: f32) -> Result<f32> {
    let range = given.map_or(default, |range| range as f32);
    require(range.is_finite() && range >= 0.0, "init_range", "must be a finite number, 0 or more")?;
    Ok(range)
}
