//! Deciding which slots are parsed directly, and planning the steps that compute the others.

use std::collections::{HashMap, HashSet};

use oxteam_base::config::require;
use oxteam_base::{Error, Result, ValueType, names};

use super::{
    Column, DatasetDesc, Declared, Features, Field, Format, Keep, Kind, Limit, Place, Schema,
    SlotDesc, SlotType, Step, Texts, text_slot,
};
use crate::text::{TimeFormat, Zone};

pub(super) struct Planner<'a> {
    schema: &'a mut Schema,
    desc: &'a DatasetDesc,
    features: Features,
    /// The columns of the input whose texts are needed.
    wanted: HashSet<String>,
    /// For each declared slot that has been planned, its column and that of any weights.
    planned: HashMap<usize, Vec<Column>>,
    /// The slots and joins that are being planned, to notice one that needs itself.
    pending: Vec<String>,
}

impl<'a> Planner<'a> {
    /// Fills in the schema's fields, parsed columns and features. `extra` names columns whose texts
    /// are to be parsed too. Error keys are relative to `[dataset]`.
    pub fn plan(schema: &'a mut Schema, desc: &'a DatasetDesc, extra: &[&str]) -> Result<()> {
        let plan_with = |schema: &mut Schema, wanted: HashSet<String>| {
            let features = Features {
                read_columns: vec![Vec::new(); desc.joins.len()],
                ..Features::default()
            };
            let (planned, pending) = Default::default();
            let mut planner = Planner { schema, desc, features, wanted, planned, pending };
            planner.run(extra).map(|()| planner.wanted)
        };
        // Which texts are needed shows only while the steps are planned, and decides how rows are parsed.
        let wanted = plan_with(schema, HashSet::new())?;
        if !wanted.is_empty() {
            plan_with(schema, wanted)?;
        }
        Ok(())
    }

    fn run(&mut self, extra: &[&str]) -> Result<()> {
        let (desc, count) = (self.desc, self.schema.declared.len());
        (self.schema.fields, self.schema.parsed) = Default::default();
        self.schema.numbering = super::Numbering::new(desc.format);
        for index in 0..count {
            let entry = self.schema.declared[index].entry;
            self.add_field(index).map_err(|error| error.at(format!("slots[{entry}]")))?;
        }
        self.schema.listed = self.schema.fields.len();
        for index in 0..count {
            let Declared { entry, ref field, .. } = self.schema.declared[index];
            if field.kind != Kind::Skip {
                let columns = self.slot(index).map_err(|error| error.at(format!("slots[{entry}]")));
                self.features.outputs.extend(columns?);
            }
        }
        extra.iter().try_for_each(|heading| self.parsed_texts(heading, false).map(drop))?;
        let is_needed = !self.features.steps.is_empty() || !self.wanted.is_empty();
        self.schema.features = is_needed.then(|| std::mem::take(&mut self.features));
        Ok(())
    }

    /// Adds the field that stands at this slot's place in a row, if it has one.
    fn add_field(&mut self, index: usize) -> Result<()> {
        let (desc, schema) = (self.desc, &mut *self.schema);
        let Declared { mut field, entry, is_first, place } = schema.declared[index].clone();
        let slot = &desc.slots[entry];
        // Where a column is found by its name in a header, any number of fields can read it.
        let is_free = desc.names_columns() && !desc.format.is_keyed() && !desc.format.is_numbered();
        let is_direct = field.kind != Kind::Skip && !slot.reads_times();
        if !(place == Place::Own || (place == Place::Shared && is_free && is_direct)) {
            return Ok(());
        }
        if desc.format.is_numbered() {
            let given = if is_first { slot.column.as_deref() } else { None };
            schema.numbering.assign(&mut field, schema.fields.len(), given)?;
            schema.declared[index].field.numbers.clone_from(&field.numbers);
        }
        let has_texts = |it: &Field| it.kind == Kind::Text && it.heading == field.heading;
        if self.wanted.contains(&field.heading)
            && !(is_free && is_direct)
            && !schema.fields.iter().any(has_texts)
        {
            let problem =
                "a slot that takes several cells cannot share them, or be a key or a time";
            require(field.cells() == 1 || desc.format.separator().is_none(), "width", problem)?;
            return self.add_texts(&field.heading).map(drop);
        }
        let (own, first) = (field.columns(), schema.parsed.len());
        if is_direct {
            schema.parsed.extend_from_slice(&schema.slots[own]);
            field.column = first;
        } else {
            field.kind = Kind::Skip;
        }
        schema.fields.push(field);
        Ok(())
    }

    fn add_texts(&mut self, heading: &str) -> Result<usize> {
        self.schema.fields.push(Field::of_texts(heading, self.schema.parsed.len())?);
        self.schema.parsed.push(text_slot(heading));
        Ok(self.schema.fields.len() - 1)
    }

    /// The columns of a slot that is not skipped.
    fn slot(&mut self, index: usize) -> Result<Vec<Column>> {
        if let Some(columns) = self.planned.get(&index) {
            return Ok(columns.clone());
        }
        let Declared { field, entry, .. } = &self.schema.declared[index];
        let (slot, own) = (&self.desc.slots[*entry], field.columns());
        // Fields and slots come in the same order, so most are found at once.
        let (before, after) = self.schema.fields.split_at(index.min(self.schema.fields.len()));
        let is_direct = |it: &&Field| it.name == field.name && it.kind == field.kind;
        let direct = after.iter().take(1).chain(before.iter().rev()).find(is_direct);
        let mut columns: Vec<Column> = match direct {
            Some(direct) => direct.columns().map(Column::Parsed).collect(),
            None => {
                let field = Field { column: 0, ..field.clone() };
                let step = self.guarded(&field.name.clone(), |this| this.computing(slot, field))?;
                let types = self.schema.slots[own.clone()].iter().map(|it| it.value_type.clone());
                let first = self.push(step, types.collect());
                (first..first + own.clone().count()).map(Column::Computed).collect()
            }
        };
        if let Some(limit) = limit_of(slot) {
            for (list, column) in columns.iter_mut().zip(own) {
                let types = vec![self.schema.slots[column].value_type.clone()];
                *list = Column::Computed(self.push(Step::Truncate { list: *list, limit }, types));
            }
        }
        self.planned.insert(index, columns.clone());
        Ok(columns)
    }

    fn computing(&mut self, slot: &SlotDesc, field: Field) -> Result<Step> {
        if !slot.cross.is_empty() {
            let factors = names::resolve(&slot.cross, "cross", |name| self.factor(name))?;
            return Ok(Step::Cross { factors, field });
        } else if !slot.reads_times() {
            return Ok(Step::Read {
                texts: self.texts(&field.heading, field.keeps_commas)?,
                field,
            });
        }
        let times = self.times(field.clone())?;
        // The markers of a missing value are those of the time, and not of the result.
        let computed = Field { missing: Vec::new(), ..field.clone() };
        let zone = slot.zone.as_deref().and_then(Zone::new).unwrap_or(Zone::UTC);
        if let Some(part) = slot.time {
            return Ok(Step::TimePart { times, part, zone, field: computed });
        }
        let name = slot.since.as_deref().unwrap_or_default();
        let other = self.source(name).map_err(|error| error.at("since"))?;
        let separator = other.and_then(|it| it.separator).map(|it| it as u8);
        let heading = self.desc.heading_of(name).to_owned();
        let earlier = self.times(Field {
            heading,
            separator,
            keeps_commas: separator == Some(b','),
            ..field
        });
        Ok(Step::Since {
            times,
            earlier: earlier.map_err(|error| error.at("since"))?,
            field: computed,
        })
    }

    /// The ids of a slot that is crossed. A column that no slot reads counts as a category.
    fn factor(&mut self, name: &str) -> Result<Column> {
        let is_it = |it: &Declared| it.field.name == name && it.field.kind != Kind::Skip;
        let Some(index) = self.schema.declared.iter().position(is_it) else {
            let listed =
                self.desc.slot_named(name).cloned().unwrap_or_else(|| SlotDesc::skip(name));
            let slot = SlotDesc { kind: SlotType::Category, ..listed };
            let field = Field::new(&slot, name, None, 0, (Format::Csv, false))?;
            let texts = self.texts(&field.heading, field.keeps_commas)?;
            let list = Column::Computed(self.push(Step::Read { texts, field }, id_list()));
            let Some(limit) = limit_of(&slot) else { return Ok(list) };
            return Ok(Column::Computed(self.push(Step::Truncate { list, limit }, id_list())));
        };
        let field = &self.schema.declared[index].field;
        if matches!(field.kind, Kind::Float | Kind::Label(_)) {
            return Err(Error::config(format!(
                "`{name}` holds numbers; cross a category with `boundaries` or `log_buckets` instead"
            )));
        } else if field.weighted {
            return Err(Error::config(format!(
                "`{name}` has weights, which a cross would lose; set weighted = false"
            )));
        }
        Ok(self.slot(index)?[0])
    }

    /// The slot that says how the column `name` is written, if one is so named.
    fn source(&self, name: &str) -> Result<Option<&'a SlotDesc>> {
        let slot = self.desc.slot_named(name);
        if slot.is_some_and(SlotDesc::is_computed) {
            return Err(Error::config(format!("`{name}` is computed; name a column of the files")));
        }
        Ok(slot)
    }

    /// The times in the column of `field`. What any of its slots says about them holds for all.
    fn times(&mut self, mut field: Field) -> Result<usize> {
        field.missing =
            self.desc.readers_of(&field.heading).flat_map(|it| it.missing.clone()).collect();
        let texts = self.texts(&field.heading, field.keeps_commas)?;
        let pattern = self.desc.time_format_of(&field.heading);
        let mut given =
            self.desc.readers_of(&field.heading).filter_map(|it| it.time_format.as_deref());
        let problem = format!("differs between the slots that read `{}`", field.heading);
        require(given.all(|it| Some(it) == pattern), "time_format", problem)?;
        drop(given);
        let format = TimeFormat::new(pattern).unwrap_or(TimeFormat::Usual);
        let is_same = |step: &Step| matches!(step, Step::Times { texts: of, field: its, format: read } if (*of, its.separator, read) == (texts, field.separator, &format));
        Ok(match self.features.steps.iter().position(is_same) {
            Some(step) => self.features.starts[step],
            None => self.push(Step::Times { texts, format, field }, id_list()),
        })
    }

    fn texts(&mut self, heading: &str, keeps_commas: bool) -> Result<Texts> {
        let Some((join, column)) = self.desc.supplier_of(heading)? else {
            return self.parsed_texts(heading, keeps_commas);
        };
        if !self.features.read_columns[join].contains(&column) {
            self.features.read_columns[join].push(column);
        }
        let is_its = |step: &Step| matches!(step, Step::Find { join: its, .. } if *its == join);
        if let Some(step) = self.features.steps.iter().position(is_its) {
            return Ok(Texts::Joined { join, column, rows: self.features.starts[step] });
        }
        let on = &self.desc.joins[join].on;
        let step = self.guarded(&format!("the join on {on}"), |this| {
            let slot = this.source(on)?;
            if slot.is_some_and(|slot| slot.weighted == Some(true)) {
                return Err(Error::config(format!(
                    "`{on}` has weights, which are no part of a key; join on a column of plain keys"
                )));
            }
            let separator = slot.and_then(|slot| slot.separator).map(|it| it as u8);
            let keys = this.texts(this.desc.heading_of(on), separator == Some(b','))?;
            Ok(Step::Find { join, keys, separator, limit: slot.and_then(limit_of) })
        });
        let step = step.map_err(|error| error.context(format!("in the join on `{on}`")))?;
        Ok(Texts::Joined { join, column, rows: self.push(step, id_list()) })
    }

    fn parsed_texts(&mut self, heading: &str, keeps_commas: bool) -> Result<Texts> {
        let (desc, fields) = (self.desc, &self.schema.fields);
        if !desc.format.can_name(heading) {
            return Err(Error::config(format!(
                "in this format, only `qid` and `comment` can be shared or be a key or a time, and not `{heading}`"
            )));
        } else if !desc.names_columns() && fields.iter().all(|it| it.heading != heading) {
            let nearest = names::suggest(heading, fields.iter().map(|it| &it.heading));
            return Err(Error::config(format!(
                "the files have no header, and no slot gives `{heading}` a place in a row; {nearest}"
            )));
        }
        self.wanted.insert(heading.to_owned());
        let known = fields.iter().position(|it| it.kind == Kind::Text && it.heading == heading);
        let index = known.map_or_else(|| self.add_texts(heading), Ok)?;
        self.schema.fields[index].keeps_commas |= keeps_commas;
        Ok(Texts::Parsed(self.schema.fields[index].column))
    }

    fn guarded(
        &mut self,
        name: &str,
        plan: impl FnOnce(&mut Self) -> Result<Step>,
    ) -> Result<Step> {
        if self.pending.iter().any(|pending| pending == name) {
            return Err(Error::config(format!(
                "{} needs {name}, in a circle",
                self.pending.join(" needs ")
            )));
        }
        self.pending.push(name.to_owned());
        plan(self).inspect(|_| drop(self.pending.pop()))
    }

    /// Adds a step whose columns have these types, and returns the first one's number.
    fn push(&mut self, step: Step, types: Vec<ValueType>) -> usize {
        let first = self.features.types.len();
        self.features.steps.push(step);
        self.features.starts.push(first);
        self.features.types.extend(types);
        first
    }
}

fn id_list() -> Vec<ValueType> {
    vec![text_slot("").value_type]
}

fn limit_of(slot: &SlotDesc) -> Option<Limit> {
    Some(Limit { length: slot.max_len?, keep: slot.keep.unwrap_or(Keep::Last) })
}
