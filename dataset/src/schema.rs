//! A dataset's description, checked and resolved.

use std::collections::HashSet;

use oxteam_base::config::require;
use oxteam_base::{Batch, Error, Result, Slot, ValueType, names};

use crate::field::{Field, Kind};
use crate::{DatasetDesc, Format, SlotDesc, SlotType, Width};

const MAX_BATCH_SIZE: usize = 1 << 24;
const MAX_BATCH_VALUES: usize = 1 << 30;
const MAX_THREADS: usize = 4096;
const MAX_WIDTH: usize = 1 << 24;

/// The layout of a dataset's rows.
#[derive(Clone, Debug)]
pub struct Schema {
    pub(crate) desc: DatasetDesc,
    /// Every column of the input, skipped ones included.
    pub(crate) fields: Vec<Field>,
    slots: Vec<Slot>,
}

impl Schema {
    /// Checks `desc`. Error keys are relative to the section.
    pub fn new(desc: &DatasetDesc) -> Result<Self> {
        check_options(desc)?;
        let (mut fields, mut slots, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (index, slot) in desc.slots.iter().enumerate() {
            let at = |error: Error| error.at(format!("slots[{index}]"));
            let shape = shape_of(slot).map_err(at)?;
            let expanded = names::expand(&slot.name).map_err(|error| at(error.at("name")))?;
            let one_column = slot.column.is_none() || expanded.len() == 1;
            require(one_column, "column", "a range of slots cannot share one column")
                .map_err(at)?;
            for name in expanded {
                let field = Field::new(
                    slot,
                    &name,
                    shape.as_ref().map(|s| s.iter().product()),
                    slots.len(),
                );
                if field.kind != Kind::Skip {
                    names::check(&name).map_err(|error| at(error.at("name")))?;
                    require(
                        seen.insert(name.clone()),
                        "name",
                        format!("two slots are named `{name}`"),
                    )
                    .map_err(at)?;
                    slots.push(offer(slot.kind, name, shape.clone()));
                }
                fields.push(field);
            }
        }
        require(
            !slots.is_empty(),
            "slots",
            "list the columns of the input, with at least one that is not skipped",
        )?;
        let values = slots
            .iter()
            .map(|slot| slot.value_type.width())
            .sum::<usize>()
            .saturating_mul(desc.batch_size);
        require(
            values <= MAX_BATCH_VALUES,
            "batch_size",
            format!("a batch would hold {values} values, and the limit is {MAX_BATCH_VALUES}"),
        )?;
        Ok(Self { desc: desc.clone(), fields, slots })
    }

    /// The slots that a batch has a column for.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// Whether rows carry an instance id.
    pub(crate) fn has_ins_id(&self) -> bool {
        self.desc.ins_id || self.desc.logkey
    }

    /// The number of readers, and so of workers.
    pub fn readers(&self) -> usize {
        self.desc
            .readers
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// Stands in for a bad row until it is removed, so that the columns stay aligned.
    pub(crate) fn write_placeholder(&self, batch: &mut Batch, row: usize) {
        batch.columns.iter_mut().for_each(|column| column.write_placeholder(row));
        for (texts, present) in
            [(&mut batch.ins_ids, self.has_ins_id()), (&mut batch.contents, self.desc.content)]
        {
            if present {
                texts.truncate(row);
                texts.push(b"");
            }
        }
    }

    /// The byte between cells, for the formats that have cells.
    pub(crate) fn separator(&self) -> Option<u8> {
        match self.desc.format {
            Format::MultiSlot => None,
            Format::Csv => Some(self.desc.separator.unwrap_or(',') as u8),
            Format::Tsv => Some(self.desc.separator.unwrap_or('\t') as u8),
        }
    }
}

fn check_options(desc: &DatasetDesc) -> Result<()> {
    let from_one_to = |value: usize, key: &str, most: usize| {
        require((1..=most).contains(&value), key, format!("must be from 1 to {most}, not {value}"))
    };
    from_one_to(desc.batch_size, "batch_size", MAX_BATCH_SIZE)?;
    from_one_to(desc.readers.unwrap_or(1), "readers", MAX_THREADS)?;
    from_one_to(desc.interleave, "interleave", 256)?;
    require((0.0..=1.0).contains(&desc.max_bad_share), "max_bad_share", "must be from 0 to 1")?;
    let command = desc.pipe_command.as_deref().is_none_or(|line| !line.trim().is_empty());
    require(command, "pipe_command", "is empty; give a command or remove the key")?;
    if let Some(separator) = desc.separator {
        require(
            desc.format != Format::MultiSlot,
            "separator",
            "needs format = \"csv\" or \"tsv\"",
        )?;
        let usable = (separator.is_ascii_punctuation() || matches!(separator, ' ' | '\t' | '\x01'))
            && separator != '"';
        require(
            usable,
            "separator",
            "must be an ASCII punctuation mark other than \", a space, a tab or \\u0001",
        )?;
    }
    Ok(())
}

/// The shape of one row, or `None` for a variable-length slot. Also checks the slot's options.
fn shape_of(slot: &SlotDesc) -> Result<Option<Vec<usize>>> {
    let only_for = |given: bool, key: &str, kind: SlotType, name: &str| {
        require(
            !given || slot.kind == kind,
            key,
            format!("only a slot of type \"{name}\" takes this key"),
        )
    };
    only_for(slot.scale.is_some(), "scale", SlotType::Float, "float")?;
    only_for(slot.namespace.is_some(), "namespace", SlotType::Category, "category")?;
    only_for(!slot.positive.is_empty(), "positive", SlotType::Label, "label")?;
    only_for(!slot.negative.is_empty(), "negative", SlotType::Label, "label")?;
    require(slot.scale.is_none_or(f32::is_finite), "scale", "must be a finite number")?;
    require(
        slot.negative.is_empty() || !slot.positive.is_empty(),
        "negative",
        "needs `positive` too",
    )?;
    if let Some(both) = slot.positive.iter().find(|text| slot.negative.contains(text)) {
        return Err(Error::config(format!("{both:?} is also listed as positive")).at("negative"));
    }

    let (shape, key) = match (slot.width, slot.kind) {
        _ if !slot.shape.is_empty() => (slot.shape.clone(), "shape"),
        (Some(Width::Fixed(count)), _) => (vec![count], "width"),
        (None, SlotType::Float | SlotType::Label) => (vec![1], "width"),
        (Some(Width::Any) | None, _) => return Ok(None),
    };
    let width = ValueType::floats(shape.clone()).width();
    require(
        (1..=MAX_WIDTH).contains(&width),
        key,
        format!("a slot holds from 1 to {MAX_WIDTH} values"),
    )?;
    let agree = slot.width.is_none_or(|given| given == Width::Fixed(width));
    require(
        agree,
        "width",
        format!("differs from the {width} values of `shape`; remove one of them"),
    )?;
    Ok(Some(shape))
}

fn offer(kind: SlotType, name: String, shape: Option<Vec<usize>>) -> Slot {
    let of_shape = |shape: Vec<usize>| match kind {
        SlotType::Id | SlotType::Category => ValueType::ids(shape),
        _ => ValueType::floats(shape),
    };
    let value_type = shape.map_or_else(|| of_shape(vec![1]).in_runs_of(&name), of_shape);
    Slot { name, value_type, hashed: kind == SlotType::Category }
}
