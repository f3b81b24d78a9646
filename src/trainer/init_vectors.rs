//! `trainer.init_vectors`: starting a table's rows from pretrained vectors.

use oxteam_base::{Cancel, Error, Result};
use oxteam_dataset::{Schema, VectorFiles};
use oxteam_engine::{Program, RootScope, TableDesc};

use crate::config::{TrainerDesc, VectorsDesc};

/// Where one entry's vectors may go.
struct Target<'a> {
    tables: Vec<&'a TableDesc>,
    is_hashed: bool,
}

/// Sets the rows of all tables but those that are `loaded`. Without a `root`, it only reads the files.
pub(super) fn load(
    desc: &TrainerDesc,
    (schema, program): (&Schema, &Program),
    root: Option<&RootScope>,
    loaded: &(dyn Fn(&str) -> bool + Sync),
    cancel: &Cancel,
) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for (index, entry) in desc.trainer.init_vectors.iter().enumerate() {
        let load = || {
            let target = Target::of(entry, schema, program)?;
            if target.tables.iter().all(|table| loaded(&table.name)) {
                return Ok(format!(
                    "the vectors for `{}` are not read, since trainer.init_from has their table",
                    entry.slot
                ));
            }
            let (files, mut name) =
                (VectorFiles::open(schema, &entry.slot, &entry.files, &desc.storage, cancel)?, "");
            let count = files.read(cancel, |ids, floats| {
                let table = target.of_dim(floats.len() / ids.len().max(1))?;
                name = &table.name;
                let row_of = |id: &u64| {
                    table.rows.filter(|_| target.is_hashed).map_or(*id, |rows| id % rows)
                };
                let root = root.filter(|_| !loaded(name));
                root.map_or(Ok(()), |root| {
                    root.set_rows(name, &Vec::from_iter(ids.iter().map(row_of)), floats)
                })
            })?;
            Ok::<_, Error>(format!(
                "{count} rows of the table `{name}` start from the vectors for `{}`",
                entry.slot
            ))
        };
        notes.push(load().map_err(|error| error.at(format!("trainer.init_vectors[{index}]")))?);
    }
    Ok(notes)
}

impl<'a> Target<'a> {
    fn of(entry: &VectorsDesc, schema: &Schema, program: &'a Program) -> Result<Self> {
        let slot = schema.slots().iter().position(|slot| slot.name == entry.slot);
        let looks_up = |id: &_| {
            program.table(*id).is_some()
                && slot.is_some_and(|slot| program.slots_of(*id).contains(&slot))
        };
        let mut tables: Vec<&TableDesc> =
            program.value_ids().filter(looks_up).filter_map(|id| program.table(id)).collect();
        if tables.is_empty() {
            return Err(Error::config(format!(
                "no embedding layer looks up a slot `{}`",
                entry.slot
            ))
            .at("slot"));
        }
        let names = Vec::from_iter(tables.iter().map(|table| &table.name[..])).join(", ");
        tables.retain(|table| entry.table.as_ref().is_none_or(|name| *name == table.name));
        if tables.is_empty() {
            return Err(Error::config(format!(
                "must be a table that `{}` is looked up in: {names}",
                entry.slot
            ))
            .at("table"));
        }
        Ok(Self { tables, is_hashed: slot.is_some_and(|slot| schema.slots()[slot].hashed) })
    }

    fn of_dim(&self, dim: usize) -> Result<&'a TableDesc> {
        let mut fitting = self.tables.iter().filter(|table| table.dim == dim);
        if let (Some(table), None) = (fitting.next(), fitting.next()) {
            return Ok(table);
        }
        let all =
            self.tables.iter().map(|table| format!("`{}` has dim = {}", table.name, table.dim));
        Err(Error::config(format!(
            "the vectors have {dim} numbers, and {}; give one table that `dim`, or name it in `table`",
            Vec::from_iter(all).join(", and ")
        )))
    }
}
