//! The pass that applies `[optimizer]` to each parameter of a program.

use std::collections::BTreeMap;

use oxteam_base::{Error, Result, names};

use crate::desc::{OptimizerDesc, TableDesc};
use crate::graph::{Program, ValueId};
use crate::params::Optimizer;

/// Gives each parameter its optimizer, or freezes it. Error keys are relative to the section.
pub(super) fn assign(mut program: Program, desc: &OptimizerDesc) -> Result<Program> {
    Optimizer::new(desc)?;
    program.clip_global_norm = desc.clip_global_norm.map(|limit| limit as f32);
    let frozen = names::resolve(&desc.frozen, "frozen", |name| program.owner_named(name))?;
    for (name, keys) in &desc.overrides {
        let checked =
            program.owner_named(name).and_then(|_| Optimizer::new(&desc.changed_by(keys)?));
        checked.map_err(|error| error.at(format!("overrides.{name}")))?;
    }
    let optimizer_of = |parameter: &str| Optimizer::new(&settings_of(desc, parameter)?);
    let mut unless_frozen = |id: &ValueId, optimizer: Optimizer| {
        let value = &mut program.values[id.0];
        value.frozen = frozen.iter().any(|name| covers(name, &value.name));
        (!value.frozen).then_some(optimizer)
    };
    for (id, table) in program.tables.iter_mut().filter(|(_, table)| !table.is_counts) {
        table.optimizer = unless_frozen(id, optimizer_of(&table.desc.name)?);
    }
    for (id, param) in &mut program.params {
        let optimizer = match param.total_keeps {
            Some(keeps) => Optimizer::for_total(keeps)?,
            None => optimizer_of(&param.name)?,
        };
        param.optimizer = unless_frozen(id, optimizer.for_layer());
    }
    Ok(program)
}

impl Program {
    /// Each key of `[optimizer]` or of an override that no parameter makes use of, and why.
    pub fn ignored_optimizer_keys(&self, desc: &OptimizerDesc) -> Result<Vec<(String, String)>> {
        let tables = self.tables.iter().filter(|(_, table)| !table.is_counts);
        let tables = tables.map(|(_, table)| (&table.desc.name, Some(&table.desc)));
        let params = self.params.iter().filter(|(_, param)| param.total_keeps.is_none());
        // A key is used if any parameter that it reaches uses it.
        let mut found: BTreeMap<String, Option<String>> = BTreeMap::new();
        for (name, table) in tables.chain(params.map(|(_, param)| (&param.name, None))) {
            let own = settings_of(desc, name)?;
            for key in toml::Table::try_from(&own).map_err(Error::other)?.keys() {
                let mut sources = desc.overrides.iter().filter(|(of, _)| covers(of, name));
                let source = sources.rfind(|(_, keys)| keys.has(key));
                let path = source.map_or(key.clone(), |(of, _)| format!("overrides.{of}.{key}"));
                let why = own.why_ignored(key, table.map(TableDesc::is_counted));
                match why {
                    // Report it for this table, even if other tables use it.
                    Some(why) if key == "lazy" && table.is_some() => {
                        found.insert(format!("{path} on `{name}`"), Some(why));
                        found.insert(path, None);
                    }
                    Some(why) => _ = found.entry(path).or_insert(Some(why)),
                    None => _ = found.insert(path, None),
                }
            }
        }
        Ok(found.into_iter().filter_map(|(key, why)| Some((key, why?))).collect())
    }

    /// Whether all layers' optimizers lower their rates by themselves where updates are too large.
    pub fn layers_damp_themselves(&self) -> bool {
        let trained = self.params.iter().filter(|(id, _)| self.is_trained(*id));
        trained.filter_map(|(_, param)| param.optimizer).all(|it| it.damps_itself())
    }

    /// The name, if it is that of a table, a layer with parameters, or a parameter.
    fn owner_named(&self, name: &str) -> Result<String> {
        let tables = self.tables.iter().map(|(_, table)| table.desc.name.as_str());
        let params = self.params.iter().map(|(_, param)| param.name.as_str());
        if tables.clone().chain(params.clone()).any(|parameter| covers(name, parameter)) {
            return Ok(name.to_owned());
        }
        let mut layers: Vec<&str> =
            params.filter_map(|param| Some(param.rsplit_once('.')?.0)).collect();
        layers.dedup();
        let known = names::suggest(name, tables.chain(layers));
        Err(Error::config(format!(
            "no table, layer with weights or parameter is named `{name}`; {known}"
        )))
    }
}

/// `desc` with a parameter's overrides applied. Those of its layer sort first, so its own win.
fn settings_of(desc: &OptimizerDesc, parameter: &str) -> Result<OptimizerDesc> {
    let mut own = desc.overrides.iter().filter(|(name, _)| covers(name, parameter));
    own.try_fold(desc.clone(), |desc, (_, keys)| desc.changed_by(keys))
}

fn covers(name: &str, parameter: &str) -> bool {
    parameter == name || parameter.rsplit_once('.').is_some_and(|(layer, _)| layer == name)
}
