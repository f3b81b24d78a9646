//! A dataset's description, checked and resolved.

mod checks;
mod desc;
mod field;
mod numbering;
mod rules;
mod scoring;
mod transform;

use std::collections::{HashMap, HashSet};

use oxteam_base::config::require;
use oxteam_base::{Batch, Error, Result, Rule, Slot, ValueType, names};

pub use self::desc::*;
pub use self::field::category_id;
pub(crate) use self::field::{
    Field, IfMissing, Kind, MAX_VALUES, Value, plain_category, plain_float, plain_id,
};
pub(crate) use self::numbering::{COMMENT, Numbering, QUERY};
pub(crate) use self::transform::Transform;
use crate::warning::Warning;

const MAX_BATCH_VALUES: usize = 1 << 30;

/// The layout of a dataset's rows.
#[derive(Clone, Debug)]
pub struct Schema {
    pub(crate) desc: DatasetDesc,
    /// Every column of the input, skipped ones included.
    pub(crate) fields: Vec<Field>,
    /// How many of the fields `dataset.slots` lists. The others give only an ins_id or content.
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
    slots: Vec<Slot>,
}

impl Schema {
    /// Checks and resolves `desc`. Error keys are relative to `[dataset]`.
    pub fn new(desc: &DatasetDesc) -> Result<Self> {
        checks::check_options(desc)?;
        let mut schema = Self {
            desc: desc.clone(),
            fields: Vec::new(),
            listed: 0,
            by_heading: HashMap::new(),
            numbering: Numbering::new(desc.format),
            rules: Vec::new(),
            unknown_warned: Warning::default(),
            joining_warned: Warning::default(),
            cache_warned: Warning::default(),
            is_scored: false,
            slots: Vec::new(),
        };
        let mut taken = HashSet::new();
        for (index, slot) in desc.slots.iter().enumerate() {
            schema.add(slot, &mut taken).map_err(|error| error.at(format!("slots[{index}]")))?;
        }
        require(
            !schema.slots.is_empty(),
            "slots",
            "list the columns of the input, with at least one that is not skipped",
        )?;
        let widths = schema.slots.iter().map(|slot| slot.value_type.width());
        let values = widths.sum::<usize>().saturating_mul(desc.batch_size);
        require(
            values <= MAX_BATCH_VALUES,
            "batch_size",
            format!("a batch would hold {values} values, and the limit is {MAX_BATCH_VALUES}"),
        )?;

        schema.listed = schema.fields.len();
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
                !(shared && matches!(desc.format, Format::SlotValue | Format::ValueSlot)),
                "slots",
                format!("in this format two slots cannot both read `{}`", field.heading),
            )?;
        }
        schema.shuffled_columns()?;
        Ok(schema)
    }

    /// Adds what the model requires of the values. A missing label or class is then an error.
    #[must_use]
    pub fn with_rules(mut self, rules: &[(usize, Rule)]) -> Self {
        let is_label = |field: &Field| {
            let demands_label = |rule: &Rule| matches!(rule, Rule::Probability | Rule::Class(_));
            rules.iter().any(|(slot, rule)| *slot == field.column && demands_label(rule))
        };
        for field in &mut self.fields {
            if matches!(field.if_missing, IfMissing::Assume(..)) && is_label(field) {
                field.if_missing = IfMissing::Refuse;
            }
        }
        Self { rules: rules.to_vec(), ..self }
    }

    /// Every warning that parsing can give.
    pub(crate) fn warnings(&mut self) -> impl Iterator<Item = &mut Warning> {
        let of_fields = self.fields.iter_mut().filter_map(|field| match &mut field.if_missing {
            IfMissing::Omit(warning) | IfMissing::Assume(_, warning) => Some(warning),
            _ => None,
        });
        of_fields.chain([&mut self.unknown_warned, &mut self.joining_warned])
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

    /// The fields that are not skipped, and so fill a batch's columns.
    pub(crate) fn batch_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| field.kind != Kind::Skip)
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
        columns.sort_unstable();
        columns.dedup();
        Ok(columns)
    }

    fn add(&mut self, slot: &SlotDesc, taken: &mut HashSet<String>) -> Result<()> {
        let shape = checks::shape_of(slot, &self.desc)?;
        let expanded = names::expand(&slot.name).map_err(|error| error.at("name"))?;
        let one_column =
            slot.column.is_none() || expanded.len() == 1 || self.desc.format.is_numbered();
        require(one_column, "column", "a range of slots cannot share one column")?;
        for (place, name) in expanded.into_iter().enumerate() {
            let width = shape.as_ref().map(|shape| shape.iter().product());
            let mut field = Field::new(slot, &name, width, self.slots.len(), &self.desc)?;
            if self.desc.format.is_numbered() {
                let given = if place == 0 { slot.column.as_deref() } else { None };
                self.numbering.assign(&mut field, self.fields.len(), given)?;
            }
            if field.kind != Kind::Skip {
                names::check(&name).map_err(|error| error.at("name"))?;
                let is_new = taken.insert(name.clone());
                require(is_new, "name", format!("two slots are named `{name}`"))?;
                let alone = slot.kind != SlotType::Weight
                    || !self.slots.iter().any(|slot| slot.is_row_weight);
                require(alone, "type", "only one slot can hold the row's weight")?;
                self.add_batch_slot(slot.kind, &field, shape.clone());
            }
            self.fields.push(field);
        }
        Ok(())
    }

    fn add_batch_slot(&mut self, kind: SlotType, field: &Field, shape: Option<Vec<usize>>) {
        let of_shape = |shape: Vec<usize>| match kind {
            SlotType::Id | SlotType::Category => ValueType::ids(shape),
            _ => ValueType::floats(shape),
        };
        let value_type = shape.map_or_else(|| of_shape(vec![1]).in_runs_of(&field.name), of_shape);
        let mut transform = field.transform.describe();
        let weights = Slot::new(format!("{}.weights", field.name), value_type.with_shape([1]));
        let weights = Slot { transform, ..weights };
        match (&field.kind, &field.if_missing) {
            (Kind::Float, IfMissing::Use(default)) => transform.default = default.float(),
            (Kind::Float, _) => {}
            _ => transform = Default::default(),
        }
        self.slots.push(Slot {
            hashed: kind == SlotType::Category,
            weighted: field.weighted,
            transform,
            is_row_weight: kind == SlotType::Weight,
            ..Slot::new(field.name.clone(), value_type)
        });
        self.slots.extend(field.weighted.then_some(weights));
    }

    /// The field that an instance id or a content is read from. If no slot names that column, a
    /// skipped field is added for it.
    fn text_field(&mut self, column: &TextColumn) -> Result<Option<&mut Field>> {
        let TextColumn::Named(name) = column else { return Ok(None) };
        let find = |same: fn(&Field) -> &String| self.fields.iter().position(|f| same(f) == name);
        if let Some(found) = find(|field| &field.name).or_else(|| find(|field| &field.heading)) {
            return Ok(Some(&mut self.fields[found]));
        }
        let has_names = match self.desc.format {
            Format::MultiSlot => false,
            Format::Csv | Format::Tsv => self.desc.header,
            Format::LibSvm | Format::LibFfm => [COMMENT, QUERY].contains(&name.as_str()),
            _ => true,
        };
        if !has_names {
            return Err(no_such_slot(name, self.fields.iter()));
        }
        self.fields.push(Field::new(&SlotDesc::skip(name), name, None, 0, &self.desc)?);
        Ok(self.fields.last_mut())
    }
}

fn no_such_slot<'a>(name: &str, fields: impl Iterator<Item = &'a Field>) -> Error {
    let nearest = names::suggest(name, fields.map(|field| &field.name));
    Error::config(format!("no slot is named `{name}`; {nearest}"))
}
