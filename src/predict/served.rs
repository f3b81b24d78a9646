//! A saved model as `oxteam serve` needs it: it may not be there yet, and its inputs may change.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use oxteam_base::stream::scheme_of;
use oxteam_base::{Dtype, Error, ErrorKind, Result, Tensor, Texts};
use oxteam_dataset::{Column, Columns, Given, Input, InputCheck, InputKind, RowEnds, Values};
use oxteam_serve::{Answer, Description, Model, Output, Sample, Status};
use parking_lot::Mutex;

use super::any_model::Kind;
use super::live::{Current, Live};
use super::scorer::Scorer;
use super::{PredictorBuilder, Recommendation};
use crate::report::{truncate_warnings, unix_time};
use crate::store::{PublishedDir, Storage};

/// The model behind `oxteam serve`.
pub struct ServedModel {
    builder: Arc<PredictorBuilder>,
    live: OnceLock<Live<Loaded>>,
    /// The inputs of the first model. Clients need not know of any that have been added since.
    first_inputs: OnceLock<Vec<Input>>,
    allows_repeats: bool,
    probes: Option<usize>,
    loads: AtomicU64,
    /// By slot, its look-ups and those that found nothing.
    unseen: Mutex<BTreeMap<String, [u64; 2]>>,
    last_check: Mutex<InputCheck>,
}

struct Loaded {
    kind: Kind,
    inputs: Vec<Input>,
    /// The number and the time that stand for its version, unless it was published.
    number: u64,
    time: f64,
}

impl AsRef<Scorer> for Loaded {
    fn as_ref(&self) -> &Scorer {
        self.kind.scorer()
    }
}

impl Current<Loaded> {
    fn scorer(&self) -> &Scorer {
        (*self.model).as_ref()
    }

    fn status(&self) -> Status {
        let version = self.version.as_ref().map_or(self.model.number, |version| version.number);
        Status { version, retrieves: matches!(self.model.kind, Kind::Retrieval(_)) }
    }
}

impl ServedModel {
    /// Loads nothing yet. The last two arguments are for retrieval, as in [`Recommender`](super::Recommender).
    pub fn new(
        builder: PredictorBuilder,
        allows_repeats: bool,
        probes: Option<usize>,
    ) -> Arc<Self> {
        Arc::new(Self {
            builder: Arc::new(builder),
            live: OnceLock::new(),
            first_inputs: OnceLock::new(),
            allows_repeats,
            probes,
            loads: AtomicU64::new(0),
            unseen: Mutex::default(),
            last_check: Mutex::default(),
        })
    }

    /// Loads the first model or a newer one, and returns whether it has.
    pub fn refresh(&self) -> Result<bool> {
        let prepare = |scorer| self.prepare(scorer);
        if let Some(live) = self.live.get() {
            return live.refresh(&prepare);
        } else if is_yet_to_be_published(&self.builder.path, &self.builder.storage()?)? {
            return Ok(false);
        }
        let live = Live::new(Arc::clone(&self.builder), &prepare)?;
        self.first_inputs.get_or_init(|| live.read().model.inputs.clone());
        self.live.get_or_init(|| live);
        Ok(true)
    }

    /// Makes a refresh that waits for another system fail now.
    pub fn stop(&self) {
        self.builder.cancel.fail(Error::new(ErrorKind::Cancelled, "the server is stopping"));
    }

    fn prepare(&self, mut scorer: Scorer) -> Result<Loaded> {
        self.collect_unseen();
        scorer.counts_unseen = true;
        let inputs = scorer
            .histories
            .as_ref()
            .map_or_else(|| scorer.schema.inputs(), |(given, _)| given.inputs());
        for input in inputs.iter().filter(|it| self.is_added(it)) {
            tracing::warn!(
                "the new model also reads `{}`, which counts as missing in requests that lack it",
                input.name
            );
        }
        let kind = Kind::new(scorer, self.allows_repeats, self.probes)?;
        let age = self
            .builder
            .path
            .metadata()
            .and_then(|it| it.modified())
            .ok()
            .and_then(|it| it.elapsed().ok());
        let time = unix_time() - age.unwrap_or_default().as_secs_f64();
        Ok(Loaded { kind, inputs, number: self.loads.fetch_add(1, Ordering::Relaxed) + 1, time })
    }

    fn is_added(&self, input: &Input) -> bool {
        self.first_inputs
            .get()
            .is_some_and(|first| first.iter().all(|known| known.name != input.name))
    }

    /// Compares the requests since the last call with the training's rows, and warns of slots that have
    /// come to be far off.
    pub fn check_inputs(&self) {
        let Some(live) = self.live.get() else { return };
        let model = Arc::clone(&live.read().model);
        let (check, mut last) = ((*model).as_ref().take_input_check(), self.last_check.lock());
        let far_off = |it: &InputCheck| Vec::from_iter(it.slots.iter().map(|slot| slot.is_far_off));
        if far_off(&check) != far_off(&last) {
            truncate_warnings(check.warnings.clone())
                .iter()
                .for_each(|it| tracing::warn!("in the requests, {it}"));
        }
        *last = check;
    }

    /// The counts of calls that are under way are collected the next time.
    fn collect_unseen(&self) {
        let Some(current) = self.live.get().map(Live::read) else { return };
        let (scorer, mut totals) = (current.scorer(), self.unseen.lock());
        if let Some((slot, unknown @ 1..)) =
            scorer.histories.as_ref().and_then(|(given, _)| given.take_unknown_items())
        {
            totals
                .entry(slot.to_owned())
                .or_default()
                .iter_mut()
                .for_each(|count| *count += unknown);
        }
        for buffers in scorer.idle.lock().iter_mut() {
            for (slot, counts) in
                scorer.schema.slots().iter().zip(&mut buffers.unseen).filter(|it| it.1[0] > 0)
            {
                let ([all, unseen], total) =
                    (std::mem::take(counts), totals.entry(slot.name.clone()).or_default());
                *total = [total[0] + all, total[1] + unseen];
            }
        }
    }
}

/// Whether it is a folder that `train --follow`, or a copy of its folder, has yet to put a version in.
fn is_yet_to_be_published(path: &Path, storage: &Storage) -> Result<bool> {
    let is_empty = match storage.saves_in(path) {
        Err(_) if scheme_of(path).is_none() => false,
        names => names?.iter().all(|name| name.starts_with('.')),
    };
    Ok(is_empty
        && (path.is_dir() || path.ends_with(PublishedDir::of(Path::new(""), storage).folder)))
}

impl Model for ServedModel {
    fn status(&self) -> Option<Status> {
        Some(self.live.get()?.read().status())
    }

    fn describe(&self) -> Option<Description> {
        let current = self.live.get()?.read();
        let output = |name: &str, kind, width| Input {
            name: name.to_owned(),
            slot: name.to_owned(),
            kind,
            width,
        };
        let outputs = match &current.model.kind {
            Kind::Retrieval(_) => vec![
                output("items", InputKind::Text, None),
                output("scores", InputKind::Number, None),
            ],
            Kind::Ranking(scorer) => {
                let describe = |(id, name)| {
                    let of = scorer.plan.program().value_type(id);
                    let kind =
                        if of.dtype() == Dtype::F32 { InputKind::Number } else { InputKind::Id };
                    output(name, kind, (!of.is_variable_length()).then(|| of.width()))
                };
                scorer.outputs.iter().copied().zip(scorer.output_names()).map(describe).collect()
            }
        };
        Some(Description {
            version: current.status().version,
            inputs: current.model.inputs.clone(),
            outputs,
        })
    }

    fn infer(&self, request: &Columns, top: usize) -> Result<Answer> {
        let current = self.live.get().ok_or_else(|| Error::other("there is no model yet"))?.read();
        let columns = request
            .of_inputs(&current.model.inputs, |input| request.rows == 0 || self.is_added(input))?;
        let (rows, version) = (Given::Columns(&columns, request.rows), current.status().version);
        let outputs = match &current.model.kind {
            Kind::Ranking(scorer) => {
                let tensors = scorer.predict(rows, &current.pending, &mut Vec::new())?;
                scorer.output_names().zip(tensors).map(tensor_output).collect()
            }
            Kind::Retrieval(_)
                if request.has("top") && current.model.inputs.iter().all(|it| it.name != "top") =>
            {
                return Err(Error::data(
                    "`top` is no input; give it as in /recommend?top=3, or among the parameters of `infer`",
                ));
            }
            Kind::Retrieval(recommender) => item_outputs(&recommender.recommend_given(rows, top)?),
        };
        Ok(Answer { version, outputs })
    }

    fn samples(&self) -> Vec<Sample> {
        self.collect_unseen();
        let Some(live) = self.live.get() else { return Vec::new() };
        let current = live.read();
        let (version, time) = (
            current.status().version,
            current.version.as_ref().map_or(current.model.time, |it| it.time),
        );
        let recall = match &current.model.kind {
            Kind::Retrieval(recommender) => recommender.approximate_recall(),
            Kind::Ranking(_) => None,
        };
        drop(current);
        let sample = |name, help, column: Option<&str>, value| Sample {
            name,
            help,
            column: column.map(str::to_owned),
            value,
        };
        let refusals = live.refusals.load(Ordering::Relaxed) as f64;
        let mut samples = vec![
            sample("oxteam_model_version", "The version that is served.", None, version as f64),
            sample(
                "oxteam_model_age_seconds",
                "The time since that version was made.",
                None,
                unix_time() - time,
            ),
            sample(
                "oxteam_refused_versions_total",
                "How often a newer version could not be used.",
                None,
                refusals,
            ),
        ];
        let help =
            "The share of the exact items that the search has found for its first thousand users.";
        samples
            .extend(recall.map(|recall| sample("oxteam_approximate_recall", help, None, recall)));
        for (slot, [all, unseen]) in &*self.unseen.lock() {
            samples.push(sample(
                "oxteam_ids_total",
                "Ids that were looked up in growing tables.",
                Some(slot),
                *all as f64,
            ));
            samples.push(sample(
                "oxteam_unseen_ids_total",
                "Those of them that had no weights.",
                Some(slot),
                *unseen as f64,
            ));
        }
        for slot in &self.last_check.lock().slots {
            let column = Some(&*slot.name);
            samples.push(sample(
                "oxteam_missing_ratio",
                "The share of the last minute's rows without a value.",
                column,
                slot.missing,
            ));
            samples.push(sample(
                "oxteam_far_from_training",
                "Whether the last minute's values are unlike the training's.",
                column,
                u8::from(slot.is_far_off).into(),
            ));
        }
        samples
    }
}

fn tensor_output((name, mut tensor): (&str, Tensor)) -> Output {
    let mut rows = RowEnds::default();
    (0..tensor.rows()).for_each(|row| rows.push(tensor.row_range(row).end));
    let width = tensor.offsets().is_none().then(|| tensor.width());
    let values = match tensor.dtype() {
        Dtype::F32 => Values::Floats(std::mem::take(tensor.floats_mut())),
        _ => Values::Ids(std::mem::take(tensor.ids_mut())),
    };
    Output { name: name.to_owned(), width, column: Column { values, rows, is_padded: false } }
}

fn item_outputs(lists: &[Vec<Recommendation<'_>>]) -> Vec<Output> {
    let (mut items, mut scores, mut rows) = (Texts::default(), Vec::new(), RowEnds::default());
    for list in lists {
        list.iter().for_each(|it| items.push(it.item));
        scores.extend(list.iter().map(|it| it.score));
        rows.push(scores.len());
    }
    let output = |name: &str, values| Output {
        name: name.to_owned(),
        width: None,
        column: Column { values, rows: rows.clone(), is_padded: false },
    };
    vec![output("items", Values::Texts(items)), output("scores", Values::Floats(scores))]
}
