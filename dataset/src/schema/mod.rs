//! A dataset's description, checked and resolved.

mod checks;
mod declared;
mod desc;
mod field;
mod history;
mod numbering;
mod planner;
mod recipe;
mod rules;
mod scoring;
mod side_table;
mod steps;
mod text_column;
mod transform;

use std::collections::HashMap;
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Batch, Error, Result, Rule, Slot, names};

use self::declared::{Declared, Place};
pub use self::desc::*;
pub use self::field::category_id;
pub(crate) use self::field::{
    Field, IfMissing, Kind, MAX_VALUES, Value, plain_category, plain_float, plain_id,
};
pub(crate) use self::history::{Derived, HistoryLayout, ItemFeature, LogSchema};
pub(crate) use self::numbering::{COMMENT, Numbering, QUERY};
use self::planner::Planner;
pub use self::side_table::SideTable;
pub(crate) use self::side_table::{AlreadyHashed, key_hash};
pub(crate) use self::steps::{Column, Features, Limit, Step, Texts};
pub(crate) use self::text_column::{push_text, text_slot, texts_of};
pub(crate) use self::transform::Transform;
use crate::warning::Warning;

const MAX_BATCH_VALUES: usize = 1 << 30;

/// The layout of a dataset's rows.
#[derive(Clone, Debug)]
pub struct Schema {
    pub(crate) desc: DatasetDesc,
    /// Every slot, skipped ones included.
    declared: Vec<Declared>,
    /// Every column of the input, skipped ones included. They fill the `parsed` columns.
    pub(crate) fields: Vec<Field>,
    /// How many of the fields `dataset.slots` lists. The others are found by their names.
    pub(crate) listed: usize,
    /// The index of the field for each column name.
    pub(crate) by_heading: HashMap<Vec<u8>, usize>,
    pub(crate) numbering: Numbering,
    /// What the model requires of a slot's values, by batch column.
    pub(crate) rules: Vec<(usize, Rule)>,
    /// Makes sure that only one warning mentions a name or index that no slot takes.
    pub(crate) unknown_warned: Warning,
    /// The same for quotes that join many lines into a row.
    pub(crate) joining_warned: Warning,
    /// The same for a cache that cannot be written.
    pub(crate) cache_warned: Warning,
    /// The rows are scored with a saved model, so files need only have its inputs.
    pub(crate) is_scored: bool,
    /// The same for a column that the first rows of JSON lack.
    pub(crate) absent_warned: Warning,
    /// The columns that parsing gives. Without `features`, these are the batch's.
    pub(crate) parsed: Vec<Slot>,
    pub(crate) features: Option<Features>,
    /// The field that each list of an application's row is named after, and each field's list.
    pub(crate) row_inputs: Vec<usize>,
    pub(crate) row_fields: Vec<(usize, usize)>,
    /// One for each join, once they are loaded.
    tables: Vec<Arc<SideTable>>,
    pub(crate) history: Option<HistoryLayout>,
    slots: Vec<Slot>,
}

impl Schema {
    /// Checks and resolves `desc`. Error keys are relative to `[dataset]`.
    pub fn new(desc: &DatasetDesc) -> Result<Self> {
        let schema = Self::with_texts(desc, &[])?;
        let problem = "list the columns of the input, with at least one that is not skipped";
        require(!schema.slots.is_empty(), "slots", problem)?;
        schema.with_history()
    }

    /// A schema whose batches hold only the texts of these columns of files that `desc` describes.
    /// Also returns the batch's column for each.
    pub(crate) fn of_texts(desc: &DatasetDesc, headings: &[&str]) -> Result<(Self, Vec<usize>)> {
        let mut desc = DatasetDesc { history: None, ..desc.clone() };
        desc.slots = Self::with_texts(&desc, &[])?.slots_using(&Default::default())?;
        (desc.in_memory, desc.merge_by_lineid, desc.shuffle) = (false, false, Shuffle::None);
        (desc.ins_id, desc.content) = (desc.ins_id.unless_named(), desc.content.unless_named());
        desc.slots_shuffle.clear();
        let schema = Self::with_texts(&desc, headings)?.as_parsed();
        let column = |name: &&str| {
            schema
                .fields
                .iter()
                .find(|it| it.kind == Kind::Text && it.heading == *name)
                .map(|it| it.column)
        };
        let columns = headings.iter().filter_map(column).collect();
        Ok((schema, columns))
    }

    fn with_texts(desc: &DatasetDesc, headings: &[&str]) -> Result<Self> {
        checks::check_options(desc)?;
        let (declared, slots) = declared::declare(desc)?;
        let mut schema = Self {
            desc: desc.clone(),
            declared,
            fields: Vec::new(),
            listed: 0,
            by_heading: HashMap::new(),
            numbering: Numbering::new(desc.format),
            rules: Vec::new(),
            unknown_warned: Warning::default(),
            joining_warned: Warning::default(),
            cache_warned: Warning::default(),
            absent_warned: Warning::default(),
            is_scored: false,
            parsed: Vec::new(),
            features: None,
            row_inputs: Vec::new(),
            row_fields: Vec::new(),
            tables: Vec::new(),
            history: None,
            slots,
        };
        Planner::plan(&mut schema, desc, headings)?;
        let widths = schema.slots.iter().map(|slot| slot.value_type.width());
        let values = widths.sum::<usize>().saturating_mul(desc.batch_size);
        require(
            values <= MAX_BATCH_VALUES,
            "batch_size",
            format!("a batch would hold {values} values, and the limit is {MAX_BATCH_VALUES}"),
        )?;

        if let Some(field) = schema.text_field(&desc.ins_id).map_err(|error| error.at("ins_id"))? {
            field.is_ins_id = true;
        }
        if let Some(field) =
            schema.text_field(&desc.content).map_err(|error| error.at("content"))?
        {
            field.is_content = true;
        }
        for (index, field) in schema.fields.iter().enumerate() {
            let shared = schema.by_heading.insert(field.heading.clone().into(), index).is_some();
            require(
                !(shared && desc.format.is_keyed()),
                "slots",
                format!("in this format two slots cannot both read `{}`", field.heading),
            )?;
        }
        let lengths = |field: &Field| {
            let other = desc.slot_named(&field.name)?.per.as_ref()?;
            let other = schema.slots.iter().position(|slot| slot.name == *other)?;
            Some((field.column, Rule::AsManyAs(other)))
        };
        if desc.slots.iter().any(|slot| slot.per.is_some()) {
            schema.rules = schema.batch_fields().filter_map(lengths).collect();
        }
        schema.place_row_inputs();
        schema.shuffled_columns()?;
        Ok(schema)
    }

    /// Adds what the model requires of the values. A missing label or class is then an error.
    #[must_use]
    pub fn with_rules(mut self, rules: &[(usize, Rule)]) -> Self {
        let demands_label = |rule: &Rule| matches!(rule, Rule::Probability | Rule::Class(_));
        let labels = rules.iter().filter(|(_, rule)| demands_label(rule));
        let labels: Vec<&String> = labels.map(|(slot, _)| &self.slots[*slot].name).collect();
        let steps = self.features.iter_mut().flat_map(|features| &mut features.steps);
        for field in self.fields.iter_mut().chain(steps.filter_map(Step::field_mut)) {
            if matches!(field.if_missing, IfMissing::Assume(..)) && labels.contains(&&field.name) {
                field.if_missing = IfMissing::Refuse;
            }
        }
        let new: Vec<_> = rules.iter().filter(|rule| !self.rules.contains(rule)).cloned().collect();
        self.rules.extend(new);
        self
    }

    /// Gives it a table for each of its joins.
    #[must_use]
    pub fn with_tables(self, tables: Vec<Arc<SideTable>>) -> Self {
        Self { tables, ..self }
    }

    /// The same, with batches of this many rows.
    #[must_use]
    pub fn with_batch_size(mut self, rows: usize) -> Self {
        self.desc.batch_size = rows;
        self
    }

    /// The tables of its joins.
    pub fn tables(&self) -> &[Arc<SideTable>] {
        &self.tables
    }

    /// The same schema, up to the point where features would be computed.
    pub(crate) fn as_parsed(&self) -> Self {
        let Some(features) = &self.features else { return self.clone() };
        let of_parsed = |(slot, rule): &(usize, Rule)| match features.outputs[*slot] {
            Column::Parsed(column) if !matches!(rule, Rule::AsManyAs(_)) => {
                Some((column, rule.clone()))
            }
            _ => None,
        };
        let (rules, slots) =
            (self.rules.iter().filter_map(of_parsed).collect(), self.parsed.clone());
        Self { rules, slots, features: None, ..self.clone() }
    }

    /// Every warning that parsing can give.
    pub(crate) fn warnings(&mut self) -> impl Iterator<Item = &mut Warning> {
        let of_fields = self.fields.iter_mut().filter_map(|field| match &mut field.if_missing {
            IfMissing::Omit(warning) | IfMissing::Assume(_, warning) => Some(warning),
            _ => None,
        });
        of_fields.chain([
            &mut self.unknown_warned,
            &mut self.joining_warned,
            &mut self.absent_warned,
        ])
    }

    /// The description that it was made from.
    pub fn desc(&self) -> &DatasetDesc {
        &self.desc
    }

    /// The slots that a batch has a column for.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The number of readers, and so of workers.
    pub fn readers(&self) -> usize {
        self.desc.readers.unwrap_or_else(oxteam_base::cores)
    }

    /// The slots that are not skipped, and so fill a batch's columns.
    pub(crate) fn batch_fields(&self) -> impl Iterator<Item = &Field> {
        self.declared.iter().map(|it| &it.field).filter(|field| field.kind != Kind::Skip)
    }

    /// Fails if the rows have a column that is read from a side table.
    pub(crate) fn check_joined_names(
        &self,
        rows_have: impl Fn(&String) -> bool,
    ) -> Result<(), String> {
        let read = self.features.iter().flat_map(|features| &features.read_columns);
        for (columns, join) in read.zip(&self.desc.joins) {
            let mut names =
                columns.iter().map(|it| format!("{}{}", join.prefix, join.columns[*it]));
            if let Some(name) = names.find(&rows_have) {
                return Err(format!(
                    "the file or its path has a column `{name}`, and so has the table joined on `{}`; give the join a `prefix`, or list the `columns` to take from it",
                    join.on
                ));
            }
        }
        Ok(())
    }

    /// Fills a bad row with placeholder values until it is removed, so the columns stay aligned.
    pub(crate) fn write_placeholder(&self, batch: &mut Batch, row: usize) {
        batch.columns.iter_mut().for_each(|column| column.write_placeholder(row));
        let present = [self.desc.has_ins_id(), self.desc.has_content()];
        for (texts, present) in [&mut batch.ins_ids, &mut batch.contents].into_iter().zip(present) {
            if present {
                texts.truncate(row);
                texts.push(b"");
            }
        }
    }

    /// The batch columns of `slots_shuffle`. Error keys are relative to `[dataset]`.
    pub(crate) fn shuffled_columns(&self) -> Result<Vec<usize>> {
        let fields = names::resolve(&self.desc.slots_shuffle, "slots_shuffle", |name| {
            let found = self.batch_fields().find(|field| field.name == name);
            found.ok_or_else(|| no_such_slot(name, self.batch_fields()))
        })?;
        let mut columns: Vec<usize> = fields.into_iter().flat_map(Field::columns).collect();
        // Lists of one length move together.
        let runs = |column: &usize| self.slots[*column].value_type.runs_of();
        let lists: Vec<&str> = columns.iter().filter_map(runs).collect();
        columns.extend(
            (0..self.slots.len()).filter(|it| runs(it).is_some_and(|it| lists.contains(&it))),
        );
        columns.sort_unstable();
        columns.dedup();
        Ok(columns)
    }

    /// The field that an instance id or a content is read from. If no slot names that column, a
    /// skipped field is added for it.
    fn text_field(&mut self, column: &TextColumn) -> Result<Option<&mut Field>> {
        let TextColumn::Named(name) = column else { return Ok(None) };
        let (desc, fields) = (&self.desc, || self.fields.iter());
        let (heading, by_name) = (desc.heading_of(name), fields().position(|it| it.name == *name));
        if let Some(found) = by_name.or_else(|| fields().position(|it| it.heading == heading)) {
            return Ok(Some(&mut self.fields[found]));
        }
        let is_computed = desc.slot_named(name).is_some() || desc.supplier_of(name)?.is_some();
        if is_computed {
            return Err(Error::config(format!(
                "must be a column of the rows themselves, and `{name}` is none"
            )));
        } else if !desc.names_columns() || !desc.format.can_name(name) {
            return Err(no_such_slot(name, fields()));
        }
        self.fields.push(Field::new(&SlotDesc::skip(name), name, None, 0, (desc.format, false))?);
        Ok(self.fields.last_mut())
    }
}

fn no_such_slot<'a>(name: &str, fields: impl Iterator<Item = &'a Field>) -> Error {
    let nearest = names::suggest(name, fields.map(|field| &field.name));
    Error::config(format!("no slot is named `{name}`; {nearest}"))
}
