//! Inferring a dataset's description from a sample of its files, for `oxteam init`.

mod column;
mod evidence;
mod joins;
mod label;
mod lists;
mod log;
mod times;
mod values;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Batch, Cancel, Error, Result, names};

pub use self::column::ColumnType;
use self::column::{InferredSlot, SampleInfo};
pub use self::label::Task;
use self::log::LogColumns;
pub use self::log::{LogHints, LogSize};
use self::times::TimeColumn;
use crate::detect::{ColumnSample, Known, Sample, Sniffed, sniff};
use crate::error::RowError;
use crate::features::{FeatureBuffers, MissingKeys};
use crate::files::{Data, DataFile};
use crate::joins::JoinLoader;
use crate::parse::Parser;
use crate::parse::partitions::Partitions;
use crate::schema::{
    DatasetDesc, Format, JoinDesc, OnBadRow, Schema, SlotDesc, SlotType, Spelling, TextColumn,
};
use crate::source::stream::{BlockReader, Cursor, RawBatch};
use crate::text::Heading;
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
    /// Side tables, each with the column that holds its keys if that has been said.
    pub joins: Vec<(Option<String>, PathBuf)>,
    /// The files are a log of events, which needs no label.
    pub log: Option<LogHints>,
}

/// A description that fits the files, and what was learnt about them.
pub struct InferredDataset {
    /// The description, whose `files` is left empty.
    pub desc: DatasetDesc,
    /// For each slot, what its column was seen to hold.
    pub notes: Vec<String>,
    /// Each label's place among the slots, and its kind. Only a log may have none.
    pub labels: Vec<(usize, Task)>,
    /// The slot that holds the time of each row, if one does.
    pub time: Option<String>,
    /// The rows that were looked at.
    pub sampled: usize,
    /// The estimated rows and decompressed bytes of all files, if their sizes are known.
    pub estimate: Option<(f64, f64)>,
    /// The number of files if they are compressed or remote, and so slow to read. Otherwise 0.
    pub slow_files: usize,
    /// The size of a log.
    pub log: Option<LogSize>,
}

impl InferredDataset {
    /// Infers the description from a sample of the rows.
    pub fn new(data: &Data, hints: &Hints, storage: &StorageDesc, cancel: &Cancel) -> Result<Self> {
        let files: Arc<[DataFile]> =
            data.resolve(storage, cancel).map_err(Error::without_key)?.into();
        let loader = JoinLoader { storage, cancel, for_saving: false };
        let schema = |desc: &DatasetDesc| loader.load(Schema::new(desc)?, |_| Ok(None));
        let reader_of = |schema: Schema| {
            let reader = BlockReader::new(Arc::new(schema), files.clone(), storage);
            reader.titles_warned.withhold();
            reader.schema.absent_warned.withhold();
            BlockReader { rereads: true, ..reader }
        };
        let reader = |desc: &DatasetDesc| schema(desc).map(reader_of);
        let piped =
            DatasetDesc { pipe_command: hints.pipe_command.clone(), ..DatasetDesc::default() };
        let name = hints.labels.first().or(hints.log.as_ref().map(|log| &log.item));
        let known = Known { name: name.map(String::as_str), ..Known::default() };
        let mut sniffed = sniff(&files, &piped, known, storage, cancel)?;
        if sniffed.desc.slots.iter().all(|slot| slot.kind == SlotType::Skip) {
            return Err(Error::data("the header names no column; name them, or remove it"));
        }
        sniffed.desc.decimal_comma =
            (hints.decimal_comma && sniffed.desc.format.separator().is_some()).then_some(true);
        sniffed.desc.pipe_command = piped.pipe_command;
        match data {
            Data::Files(entries) => sniffed = with_partitions(sniffed, &files, entries),
            Data::Frame(_) if hints.decimal_comma || hints.pipe_command.is_some() => {
                return Err(Error::config(
                    "--decimal-comma and dataset.pipe_command are for files, but these rows are in a data frame; leave them out",
                ));
            }
            Data::Frame(_) => {}
        }
        let mut sample = Sample::take(&reader(&sniffed.desc)?, &sniffed.headings, cancel)?;
        let goes_by_name = matches!(data, Data::Frame(_))
            || matches!(sniffed.desc.format, Format::SlotValue | Format::ValueSlot);
        sample.columns.iter_mut().for_each(|column| column.goes_by_name = goes_by_name);
        let (own_columns, mut joins, mut joined_on) =
            (sample.columns.len(), Vec::new(), HashMap::new());
        for table in &hints.joins {
            let first = sample.columns.len();
            let join = joins::add_table(&mut sample.columns, sniffed.desc.format, table, &loader);
            let (_, on) = joins.push_mut(join.map_err(|error| {
                error.without_key().context(format!("--join {}", table.1.display()))
            })?);
            joined_on.extend((first..sample.columns.len()).map(|column| (column, *on)));
        }
        let find_log = |log| LogColumns::find(log, hints, &sample.columns[..own_columns]);
        let log = hints.log.as_ref().map(find_log).transpose()?;
        let mut inferred =
            Self::describe(sniffed.desc, &sample, (own_columns, joins), (hints, log))?;
        if let Some((log, hints)) = log.zip(hints.log.as_ref()) {
            inferred.describe_log((log, hints), &sample.columns, &joined_on);
            inferred.measure_log(&schema(&inferred.desc)?, reader_of, cancel)?;
        } else {
            inferred.validate(reader(&inferred.desc)?, inferred.sampled, cancel, |_, _| {})?;
        }
        Ok(inferred)
    }

    /// The columns after the first `own_columns` come from `joins`, each of which is on the column with it.
    fn describe(
        mut desc: DatasetDesc,
        sample: &Sample,
        (own_columns, joins): (usize, Vec<(JoinDesc, usize)>),
        (hints, log): (&Hints, Option<LogColumns>),
    ) -> Result<Self> {
        let (format, columns) = (desc.format, &sample.columns[..]);
        let mut given = vec![None; columns.len()];
        // An unknown name is ignored here, since the preset reports it.
        let alike: Vec<usize> =
            hints.alike.iter().filter_map(|name| find(columns, name).ok()).collect();
        alike.iter().for_each(|place| given[*place] = Some(ColumnType::Category));
        if let Some(log) = log {
            // A user's own vector would be of no use for a new user, so the history stands in for it.
            given[log.user] =
                Some(if log.retrieves() { ColumnType::Skip } else { ColumnType::Category });
            given[log.item] = Some(ColumnType::Category);
        }
        for (column, kind) in &hints.types {
            given[find(columns, column).map_err(|error| error.context("--type"))?] = Some(*kind);
        }
        let has_label = log.is_none() || !hints.labels.is_empty();
        let places =
            if has_label { find_labels(columns, &hints.labels, format)? } else { Vec::new() };
        if log.is_some_and(|log| log.retrieves()) && places.len() > 1 {
            return Err(Error::config("--label: for retrieval, one label says which rows count"));
        }
        let (mut labels, mut label_slots, mut targets) = (Vec::new(), HashMap::new(), Vec::new());
        for place in &places {
            // With several labels, `--positive` applies only to those that have one of its texts.
            let has =
                |text: &String| columns[*place].rows().flatten().any(|it| it == text.as_bytes());
            let applies = places.len() == 1 || hints.positive.iter().any(has);
            let positive = if applies { &hints.positive[..] } else { &[] };
            let (inferred, task, values) = label::describe(&columns[*place], positive)?;
            if log.is_some_and(|log| log.retrieves()) && task != Task::Binary {
                return Err(Error::config(
                    "--label: for retrieval it says which rows count, so it must be a yes or a no; name its good values with --positive, or leave it out",
                ));
            }
            labels.push((*place, task));
            label_slots.insert(*place, inferred);
            targets.push(values);
        }
        let inputs = columns.iter().enumerate().filter(|(place, _)| !places.contains(place));
        let no_targets = vec![None; sample.lines.len()];
        let info = SampleInfo {
            format,
            between_semicolons: desc.separator == Some(';'),
            targets: targets.first().unwrap_or(&no_targets),
            lines: &sample.lines,
            partners: &evidence::partners(inputs.map(|(_, column)| column)),
        };

        let by_name =
            !matches!(format, Format::MultiSlot) && (desc.header || format.separator().is_none());
        let is_learnt_from =
            |slot: &SlotDesc| !matches!(slot.kind, SlotType::Skip | SlotType::Weight);
        let (mut notes, mut taken) = (Vec::new(), HashSet::new());
        let mut times = Vec::new();
        desc.slots.clear();
        for (index, column) in columns.iter().enumerate() {
            let InferredSlot { mut slot, note, is_row_id, is_timestamp } =
                match label_slots.remove(&index) {
                    Some(inferred) => inferred,
                    None if log.is_some_and(|log| log.time == Some(index)) => {
                        column::describe_order(column, &info)
                    }
                    None => {
                        // A table's texts are read as cells, whichever format the rows have.
                        let format = if index < own_columns { format } else { Format::Csv };
                        let inferred =
                            column::describe(column, given[index], &SampleInfo { format, ..info })?;
                        if is_learnt_from(&inferred.slot) {
                            warn_of_leaks(column, columns, &labels, &targets);
                        }
                        inferred
                    }
                };
            let by_name = by_name || index >= own_columns;
            let is_unnamed_label = !by_name && matches!(labels[..], [(only, _)] if only == index);
            slot.name =
                slot_name(if is_unnamed_label { "label" } else { &column.heading }, &mut taken);
            if by_name && slot.name != column.heading && !format.is_numbered() {
                slot.column = Some(column.heading.clone());
            }
            slot.column = slot.column.take().or(column.number.map(|number| number.to_string()));
            let time = if is_timestamp { TimeColumn::new(index, column, &mut slot) } else { None };
            if time.is_some() {
                times.extend(time);
            } else if slot.kind == SlotType::Skip
                && given[index].is_none()
                && log.is_none_or(|it| it.time != Some(index))
            {
                let shown = if column.heading.is_empty() {
                    (index + 1).to_string()
                } else {
                    format!("`{}`", column.heading)
                };
                tracing::info!("column {shown} is left out: {note}");
            }
            if is_row_id
                && index < own_columns
                && desc.ins_id == TextColumn::None
                && !column.heading.is_empty()
            {
                desc.ins_id = TextColumn::Named(slot.name.clone());
            }
            desc.slots.push(slot);
            notes.push(note);
        }
        share_namespace(&mut desc.slots, &alike);
        desc.joins = joins
            .into_iter()
            .map(|(join, on)| JoinDesc { on: desc.slots[on].name.clone(), ..join })
            .collect();
        let event =
            times.iter().rev().filter(|it| it.place < own_columns).max_by_key(|it| it.variety());
        let time = log
            .map_or(event.map(|it| it.place), |log| log.time)
            .map(|it| desc.slots[it].name.clone());
        // The time of the next event is not known when recommending.
        for column in times.iter().filter(|_| log.is_none_or(|log| !log.retrieves())) {
            let (own, of_event) =
                (desc.slots[column.place].clone(), event.map(|it| desc.slots[it.place].clone()));
            let (source, slots) = match of_event.filter(|event| event.name != own.name) {
                Some(event) => (
                    event,
                    vec![("age", times::age(&own.name), "the days from then to the row's time")],
                ),
                None => (own.clone(), column.parts()),
            };
            for (ending, slot, note) in slots {
                let name =
                    format!("{}_{ending}", Heading(&columns[column.place].heading).split().0);
                let heading = source.column.clone().unwrap_or(source.name.clone());
                desc.slots
                    .push(SlotDesc { name: slot_name(&name, &mut taken), ..slot.column(heading) });
                notes.push(note.to_owned());
            }
        }
        if desc.slots.iter().filter(|slot| is_learnt_from(slot)).count() <= labels.len() {
            return Err(Error::data("no column is left to learn from, apart from the label"));
        }
        let Sample { seen: sampled, estimate, slow_files, .. } = *sample;
        if let Some(user) =
            log.map(|log| log.user).filter(|it| desc.slots[*it].kind == SlotType::Skip)
        {
            notes[user] =
                "whose event it is; as a category, each user would get a vector of their own"
                    .to_owned();
        }
        Ok(Self { desc, notes, labels, time, sampled, estimate, slow_files, log: None })
    }

    /// Parses about so many `rows` with the new description, and lets `inspect` add to their errors. If a
    /// few are bad, it is changed to skip bad rows. If more are, that is an error.
    fn validate(
        &mut self,
        reader: BlockReader,
        rows: usize,
        cancel: &Cancel,
        mut inspect: impl FnMut(&Batch, &mut [Option<RowError>]),
    ) -> Result<()> {
        let (schema, files) = (Arc::clone(&reader.schema), Arc::clone(&reader.files));
        schema.unknown_warned.withhold();
        let order: Vec<usize> = (0..files.len()).collect();
        let (mut cursor, mut batch) =
            (Cursor::open(reader, &order, None, cancel)?, Batch::new(schema.slots()));
        let (mut raw, mut parser, mut errors) =
            (RawBatch::default(), Parser::default(), Vec::new());
        let (mut features, keys) = (FeatureBuffers::default(), MissingKeys::new(&schema));
        let (mut read, mut bad, mut first) = (0, 0, None);
        while read < rows && cursor.next(&mut raw)? {
            features.fill(&schema, (&mut batch, &mut errors), &keys, |batch, errors| {
                parser.parse(&schema, raw.rows(), 0, batch, errors)
            });
            inspect(&batch, &mut errors);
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
        keys.counts()
            .iter()
            .filter(|it| it.missing > 0)
            .for_each(|it| tracing::warn!("in the first rows, {it}"));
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

/// Adds the partitions to the columns, but for a folder that the user has named and all files are in.
fn with_partitions(mut sniffed: Sniffed, files: &[DataFile], entries: &[PathBuf]) -> Sniffed {
    let first = Partitions::of(&files[0].path);
    let is_in = |path: &PathBuf, name: &str| {
        Partitions::of(&path.join("file")).get(name) == first.get(name)
    };
    let is_column = |name: &&String| {
        let is_everywhere = files.iter().all(|file| Partitions::of(&file.path).get(name).is_some());
        is_everywhere
            && !entries.iter().all(|entry| is_in(entry, name))
            && !sniffed.headings.iter().any(|it| it.eq_ignore_ascii_case(name))
    };
    let names: Vec<String> = first.names().filter(is_column).cloned().collect();
    if names.is_empty() || !sniffed.desc.format.is_tabular() {
        return sniffed;
    }
    sniffed.desc.slots.clear();
    Sniffed::new(sniffed.desc, [sniffed.headings, names].concat())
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
        let place = find(columns, label).map_err(|error| error.context("--label"))?;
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
/// data frames, `slot:value` and `value:slot`, where columns are often named by numbers.
fn find(columns: &[ColumnSample], given: &str) -> Result<usize> {
    let named = |same: fn(&str, &str) -> bool| {
        columns.iter().position(|column| same(&column.heading, given.trim()))
    };
    let by_name = named(|a, b| a == b)
        .or_else(|| named(|a, b| a.to_lowercase() == b.to_lowercase()))
        .or_else(|| named(|a, b| Heading(a).split().0 == b));
    let by_number = given.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
    let by_number = by_number.filter(|index| *index < columns.len());
    match (by_name, by_number) {
        (Some(named), _) if columns[0].goes_by_name => return Ok(named),
        (Some(named), Some(numbered)) if named != numbered => tracing::warn!(
            "{given} is taken as a column's number, which is that of `{}`; for the column named `{given}`, give {}",
            columns[numbered].heading,
            named + 1
        ),
        _ => {}
    }
    by_number.or(by_name).ok_or_else(|| {
        let nearest = names::suggest(given, columns.iter().map(|column| &column.heading));
        Error::config(format!(
            "there is no column `{given}`; give a number from 1 to {}, or a name: {nearest}",
            columns.len()
        ))
    })
}

/// Turns a column's heading into a valid slot name that is not `taken` yet.
fn slot_name(heading: &str, taken: &mut HashSet<String>) -> String {
    let name =
        heading.replace("..", "_").replace(|c: char| names::check(&c.to_string()).is_err(), "_");
    names::free(if name.is_empty() { "unnamed" } else { &name }, |it| !taken.insert(it.to_owned()))
}

/// A slot whose name is still to be set.
fn unnamed(kind: SlotType) -> SlotDesc {
    SlotDesc::new("", kind)
}
