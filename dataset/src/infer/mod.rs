//! Inferring a dataset's description from a sample of its files, for `oxteam init`.

mod column;
mod evidence;
mod heading;
mod label;
mod lists;
mod sample;
mod sniff;
mod table;
mod values;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Batch, Cancel, Error, Result, names};

pub use self::column::ColumnType;
use self::column::{InferredSlot, SampleInfo};
use self::heading::Heading;
pub use self::label::Task;
use self::sample::{ColumnSample, Sample};
use crate::files::{self, DataFile};
use crate::parse::Parser;
use crate::schema::{
    DatasetDesc, Format, OnBadRow, Schema, SlotDesc, SlotType, Spelling, TextColumn,
};
use crate::source::stream::{BlockReader, Cursor, RawBatch};
use crate::text::ROUNDED_ID;

/// What the user has said about the columns, which are given by name or by number from 1.
#[derive(Default)]
pub struct Hints {
    /// The columns to predict. libsvm and libffm need none.
    pub labels: Vec<String>,
    /// The label's texts that mean 1.
    pub positive: Vec<String>,
    /// Numbers are written `0,5`, whichever separator the cells have.
    pub decimal_comma: bool,
    /// A shell command that each file goes through.
    pub pipe_command: Option<String>,
    /// Columns whose type is not to be guessed.
    pub types: Vec<(String, ColumnType)>,
    /// Columns that hold the same kind of id, and so share a namespace.
    pub alike: Vec<String>,
}

/// A description that fits the files, and what was learnt about them.
pub struct InferredDataset {
    /// The description, whose `files` is left empty.
    pub desc: DatasetDesc,
    /// For each slot, what its column was seen to hold.
    pub notes: Vec<String>,
    /// Each label's place among the slots, and its kind. There is at least one.
    pub labels: Vec<(usize, Task)>,
    /// The rows that were looked at.
    pub sampled: usize,
    /// The estimated rows and decompressed bytes of all files, if their sizes are known.
    pub estimate: Option<(f64, f64)>,
    /// The number of files if they are compressed or remote, and so slow to read. Otherwise 0.
    pub slow_files: usize,
}

impl InferredDataset {
    /// Infers the description from a sample of the files that `entries` name.
    pub fn from_files(
        entries: &[PathBuf],
        hints: &Hints,
        storage: &StorageDesc,
        cancel: &Cancel,
    ) -> Result<Self> {
        let files: Arc<[DataFile]> =
            files::resolve(entries, storage, cancel).map_err(Error::without_key)?.into();
        let reader = |desc: &DatasetDesc| -> Result<BlockReader> {
            let reader = BlockReader::new(Arc::new(Schema::new(desc)?), files.clone(), storage);
            reader.titles_warned.withhold();
            Ok(BlockReader { rereads: true, ..reader })
        };
        let piped =
            DatasetDesc { pipe_command: hints.pipe_command.clone(), ..DatasetDesc::default() };
        let label = hints.labels.first().map(String::as_str);
        let mut sniffed = sniff::sniff(&files, &piped, label, storage, cancel)?;
        if sniffed.desc.slots.iter().all(|slot| slot.kind == SlotType::Skip) {
            return Err(Error::data("the header names no column; name them, or remove it"));
        }
        sniffed.desc.decimal_comma =
            (hints.decimal_comma && sniffed.desc.format.separator().is_some()).then_some(true);
        sniffed.desc.pipe_command = piped.pipe_command;
        let sample = Sample::take(&reader(&sniffed.desc)?, &sniffed.headings, cancel)?;
        let mut inferred = Self::describe(sniffed.desc, &sample, hints)?;
        inferred.validate(reader(&inferred.desc)?, cancel)?;
        Ok(inferred)
    }

    fn describe(mut desc: DatasetDesc, sample: &Sample, hints: &Hints) -> Result<Self> {
        let (format, columns) = (desc.format, &sample.columns[..]);
        let mut given = vec![None; columns.len()];
        // An unknown name is ignored here, since the preset reports it.
        let alike: Vec<usize> =
            hints.alike.iter().filter_map(|name| find(columns, name, format).ok()).collect();
        alike.iter().for_each(|place| given[*place] = Some(ColumnType::Category));
        for (column, kind) in &hints.types {
            given[find(columns, column, format).map_err(|error| error.context("--type"))?] =
                Some(*kind);
        }
        let places = find_labels(columns, &hints.labels, format)?;
        let (mut labels, mut label_slots, mut targets) = (Vec::new(), HashMap::new(), Vec::new());
        for place in &places {
            // With several labels, `--positive` applies only to those that have one of its texts.
            let has =
                |text: &String| columns[*place].rows().flatten().any(|it| it == text.as_bytes());
            let applies = places.len() == 1 || hints.positive.iter().any(has);
            let positive = if applies { &hints.positive[..] } else { &[] };
            let (inferred, task, values) = label::describe(&columns[*place], positive)?;
            labels.push((*place, task));
            label_slots.insert(*place, inferred);
            targets.push(values);
        }
        let inputs = columns.iter().enumerate().filter(|(place, _)| !places.contains(place));
        let info = SampleInfo {
            format,
            between_semicolons: desc.separator == Some(';'),
            targets: &targets[0],
            lines: &sample.lines,
            partners: &evidence::partners(inputs.map(|(_, column)| column)),
        };

        let by_name =
            !matches!(format, Format::MultiSlot) && (desc.header || format.separator().is_none());
        let is_learnt_from =
            |slot: &SlotDesc| !matches!(slot.kind, SlotType::Skip | SlotType::Weight);
        let (mut notes, mut taken) = (Vec::new(), HashSet::new());
        desc.slots.clear();
        for (index, column) in columns.iter().enumerate() {
            let InferredSlot { mut slot, note, is_row_id } = match label_slots.remove(&index) {
                Some(inferred) => inferred,
                None => {
                    let inferred = column::describe(column, given[index], &info)?;
                    if is_learnt_from(&inferred.slot) {
                        warn_of_leaks(column, columns, &labels, &targets);
                    }
                    inferred
                }
            };
            let is_unnamed_label = !by_name && matches!(labels[..], [(only, _)] if only == index);
            slot.name =
                slot_name(if is_unnamed_label { "label" } else { &column.heading }, &mut taken);
            if by_name && slot.name != column.heading && !format.is_numbered() {
                slot.column = Some(column.heading.clone());
            }
            slot.column = slot.column.take().or(column.number.map(|number| number.to_string()));
            if slot.kind == SlotType::Skip && given[index].is_none() {
                let shown = if column.heading.is_empty() {
                    (index + 1).to_string()
                } else {
                    format!("`{}`", column.heading)
                };
                tracing::info!("column {shown} is left out: {note}");
            }
            if is_row_id && desc.ins_id == TextColumn::None && !column.heading.is_empty() {
                desc.ins_id = TextColumn::Named(slot.name.clone());
            }
            desc.slots.push(slot);
            notes.push(note);
        }
        share_namespace(&mut desc.slots, &alike);
        if desc.slots.iter().filter(|slot| is_learnt_from(slot)).count() <= labels.len() {
            return Err(Error::data("no column is left to learn from, apart from the label"));
        }
        let Sample { seen: sampled, estimate, slow_files, .. } = *sample;
        Ok(Self { desc, notes, labels, sampled, estimate, slow_files })
    }

    /// Parses as many rows as were sampled with the new description. If a few are bad, it is
    /// changed to skip bad rows. If more are, that is an error.
    fn validate(&mut self, reader: BlockReader, cancel: &Cancel) -> Result<()> {
        let (schema, files) = (Arc::clone(&reader.schema), Arc::clone(&reader.files));
        schema.unknown_warned.withhold();
        let order: Vec<usize> = (0..files.len()).collect();
        let (mut cursor, mut batch) =
            (Cursor::open(reader, &order, None, cancel)?, Batch::new(schema.slots()));
        let (mut raw, mut parser, mut errors) =
            (RawBatch::default(), Parser::default(), Vec::new());
        let (mut read, mut bad, mut first) = (0, 0, None);
        while read < self.sampled && cursor.next(&mut raw)? {
            parser.parse(&schema, raw.rows(), 0, &mut batch, &mut errors);
            read += batch.rows();
            for (origin, error) in batch.origins.iter().zip(&errors) {
                let Some(error) = error else { continue };
                // The user has no config yet, so the message must not point to one.
                let error = error.to_string().replace("dataset.slots lists", "most lines have");
                let place = files[origin.file as usize].locate(origin.line, schema.desc.format);
                let problem = format!("{place}: {error}");
                if problem.contains(ROUNDED_ID) {
                    return Err(Error::data(problem));
                }
                bad += 1;
                first.get_or_insert(problem);
            }
        }
        let Some(first) = first else { return Ok(()) };
        if bad as f64 > self.desc.max_bad_share * read as f64 {
            return Err(Error::data(format!(
                "{first}; {bad} of the first {read} rows are bad, so fix the file first"
            )));
        }
        tracing::warn!(
            "{bad} of the first {read} rows are bad, and the config skips and counts such rows; {first}"
        );
        // The limit is generous, as a small hold-out may get more than its share of bad rows.
        (self.desc.on_bad_row, self.desc.max_bad_share) = (OnBadRow::Skip, 0.1);
        Ok(())
    }
}

/// The indices of the label columns, without duplicates.
fn find_labels(columns: &[ColumnSample], given: &[String], format: Format) -> Result<Vec<usize>> {
    if format.is_numbered() {
        let is_other = |given: &String| given.parse::<usize>().is_ok_and(|number| number != 1);
        if given.iter().any(is_other) || given.len() > 1 {
            return Err(Error::config("--label: in libsvm and libffm the label is column 1"));
        }
        return Ok(vec![0]);
    }
    let mut places = Vec::new();
    for label in given {
        let place = find(columns, label, format).map_err(|error| error.context("--label"))?;
        places.extend((!places.contains(&place)).then_some(place));
    }
    if places.is_empty() {
        let some = names::suggest("label", columns.iter().map(|column| &column.heading));
        return Err(Error::config(format!(
            "say which column to predict with --label NAME or --label NUMBER; {some}"
        )));
    }
    Ok(places)
}

fn warn_of_leaks(
    column: &ColumnSample,
    columns: &[ColumnSample],
    labels: &[(usize, Task)],
    targets: &[Vec<Option<f32>>],
) {
    for ((label, task), targets) in labels.iter().zip(targets) {
        let Some(how) = evidence::leak(column, targets, *task) else { continue };
        let (heading, label) = (&column.heading, &columns[*label].heading);
        tracing::warn!(
            "column `{heading}` may give the label `{label}` away: {how}; if it is not known when a row is scored, say --type {heading}=skip"
        );
    }
}

/// Gives the slots at these indices one namespace, so that equal texts get equal ids.
fn share_namespace(slots: &mut [SlotDesc], places: &[usize]) {
    let Some(name) = places.last().map(|last| slots[*last].name.clone()) else { return };
    let mut spellings = places.iter().map(|place| slots[*place].spelling);
    let spelling = spellings.find(|it| *it != Spelling::Exact).unwrap_or_default();
    for place in places {
        let slot = &mut slots[*place];
        if slot.kind == SlotType::Category {
            (slot.namespace, slot.spelling) = (Some(name.clone()), spelling);
        }
    }
}

/// The column that a name or a number from 1 stands for. A number is tried as a name first only in
/// `slot:value` and `value:slot`, where slots are often named by numbers.
fn find(columns: &[ColumnSample], given: &str, format: Format) -> Result<usize> {
    let named = |same: fn(&str, &str) -> bool| {
        columns.iter().position(|column| same(&column.heading, given.trim()))
    };
    let by_name = named(|a, b| a == b)
        .or_else(|| named(|a, b| a.to_lowercase() == b.to_lowercase()))
        .or_else(|| named(|a, b| Heading(a).split().0 == b));
    let by_number = given.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
    let by_number = by_number.filter(|index| *index < columns.len());
    let names_first = matches!(format, Format::SlotValue | Format::ValueSlot);
    (if names_first { by_name.or(by_number) } else { by_number.or(by_name) }).ok_or_else(|| {
        let nearest = names::suggest(given, columns.iter().map(|column| &column.heading));
        Error::config(format!(
            "there is no column `{given}`; give a number from 1 to {}, or a name: {nearest}",
            columns.len()
        ))
    })
}

/// Turns a column's heading into a valid slot name that is not `taken` yet.
fn slot_name(heading: &str, taken: &mut HashSet<String>) -> String {
    let mut name: String =
        heading.replace("..", "_").replace(|c: char| names::check(&c.to_string()).is_err(), "_");
    if name.is_empty() {
        name = "unnamed".to_owned();
    }
    while !taken.insert(name.clone()) {
        name.push('_');
    }
    name
}

/// A slot whose name is still to be set.
fn unnamed(kind: SlotType) -> SlotDesc {
    SlotDesc::new("", kind)
}
