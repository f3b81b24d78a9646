//! More readers must not make a worse model: Hogwild's ramp and groups, and the default `sync` step.

use oxteam::OptimizerType::{Adagrad, Sgd};
use oxteam::*;
use serde_json::Value;

use crate::support::*;

const DETERMINISTIC: &str = "trainer.deterministic=true";
const PLAIN: &str = "trainer.plain_hogwild=true";

fn train(folder: &Folder, overrides: &[&str]) -> (MultiTrainer, Report) {
    let desc = folder.desc(overrides);
    within_deadline(move || {
        let mut trainer = MultiTrainer::new(desc).unwrap();
        let report = trainer.train().unwrap();
        (trainer, report)
    })
}

/// Trains `layers` on so many batches of one row, whose `id` is 7, `zero` 0 and `one` 1.
fn train_toy(
    layers: Vec<LayerDesc>,
    rule: OptimizerType,
    options: TrainerOptions,
    readers: usize,
    batches: usize,
) -> MultiTrainer {
    let slots = [SlotDesc::id("id"), SlotDesc::float("zero"), SlotDesc::float("one")];
    let desc = TrainerDesc::new(DatasetDesc::new(slots).batch_size(1).readers(readers))
        .trainer(options.device(device()).streams(readers))
        .model(ModelDesc::new(layers).tables([TableDesc::new("t", 1).init_range(0.0)]).loss("loss"))
        .optimizer(OptimizerDesc::new(rule, RATE));
    let rows = vec![Row::new().ids([7]).floats([0.0]).floats([1.0]); batches];
    within_deadline(move || {
        let mut trainer = MultiTrainer::builder(desc).rows(rows).build().unwrap();
        trainer.train().map(|_| trainer).unwrap()
    })
}

/// A power of two, so that sums of it are exact.
const RATE: f64 = 1.0 / 256.0;

fn weight(trainer: &MultiTrainer, name: &str) -> f64 {
    trainer.root_scope().get(name).unwrap().floats()[0].into()
}

/// A bias that is to become 1. Its gradient is 2 × (bias - 1).
fn fit_bias(rule: OptimizerType, options: TrainerOptions, readers: usize, batches: usize) -> f64 {
    let layers = vec![
        LayerDesc::new("bias", "linear", ["zero"]).with("units", 1),
        LayerDesc::new("loss", "mse", ["bias", "one"]),
    ];
    weight(&train_toy(layers, rule, options, readers, batches), "bias.b")
}

/// A table's row and a bias, whose gradients are always 1.
fn sum_of_row_and_bias() -> Vec<LayerDesc> {
    vec![
        LayerDesc::new("row", "embedding", ["id"]).with("table", "t"),
        LayerDesc::new("bias", "linear", ["zero"]).with("units", 1),
        LayerDesc::new("loss", "add", ["row", "bias"]),
    ]
}

#[test]
fn a_deterministic_run_of_plain_hogwild_has_the_staleness_of_its_workers() {
    let (workers, batches) = (9, 100);
    let mut history = vec![0.0];
    for batch in 0..batches {
        let pulled = history[usize::saturating_sub(batch, workers - 1)];
        history.push(history[batch] - RATE * 2.0 * (pulled - 1.0));
    }
    let options = TrainerOptions::default().plain_hogwild(true).deterministic(true);
    let found = fit_bias(Sgd, options, workers, batches);
    assert!((found - history[batches]).abs() < 1e-5, "{found} against {}", history[batches]);
}

/// The sizes of the rounds in the ramp of three workers, whose level is longer on a GPU.
fn ramp_of_three() -> impl Iterator<Item = usize> {
    let level: usize = if device() == "cpu" { 27 } else { 128 };
    std::iter::repeat_n(1, level).chain(std::iter::repeat_n(2, level.div_ceil(2)))
}

/// The updates of [`fit_bias`] by groups, as the manual gives them.
#[derive(Default)]
struct Reference {
    bias: f64,
    mean: f64,
    accumulator: f64,
}

impl Reference {
    /// From the biases that a group's batches have pulled. `size` is what the group was to have.
    fn update(&mut self, rule: OptimizerType, pulled: &[f64], size: usize) {
        let (share, count) = (0.8 * (1.0 - 1.0 / size as f64), pulled.len() as f64);
        let earlier = share / (1.0 - share) * size as f64;
        let sum: f64 = pulled.iter().map(|bias| 2.0 * (bias - 1.0)).sum();
        let gradient = (earlier * self.mean + sum) / (earlier + count);
        self.mean = if size > 1 { gradient } else { 0.0 };
        self.accumulator += (count * gradient).powi(2);
        let rate = RATE * ((1.0 - share) / (1.0 + share)).powf(0.25);
        self.bias -= match rule {
            Sgd => RATE * count.sqrt() * gradient,
            _ => rate * count * gradient / (self.accumulator.sqrt() + 1e-6),
        };
    }

    fn ramped(rule: OptimizerType) -> Self {
        let mut reference = Self::default();
        for size in ramp_of_three() {
            reference.update(rule, &vec![reference.bias; size], size);
        }
        reference
    }
}

#[test]
fn hogwild_ramps_up_in_rounds_and_then_runs_freely_in_groups() {
    let mut expected = Reference::ramped(Adagrad);
    let (mut history, mut pulled) = (vec![expected.bias], Vec::new());
    // The last batch is left alone in its group.
    for batch in 0..41_usize {
        pulled.push(history[batch.saturating_sub(2)]);
        if pulled.len() == 2 || batch == 40 {
            expected.update(Adagrad, &std::mem::take(&mut pulled), 2);
        }
        history.push(expected.bias);
    }
    let found = fit_bias(
        Adagrad,
        TrainerOptions::default().deterministic(true),
        3,
        ramp_of_three().sum::<usize>() + 41,
    );
    assert!((found - expected.bias).abs() < 1e-6, "{found} against {}", expected.bias);
}

#[test]
fn under_sgd_hogwild_stays_in_rounds_whatever_the_scheduler_does() {
    let mut expected = Reference::ramped(Sgd);
    for count in [3; 13].into_iter().chain([2]) {
        expected.update(Sgd, &vec![expected.bias; count], 3);
    }
    let found = fit_bias(Sgd, TrainerOptions::default(), 3, ramp_of_three().sum::<usize>() + 41);
    assert!((found - expected.bias).abs() < 1e-5, "{found} against {}", expected.bias);
}

#[test]
fn every_batch_updates_its_rows_and_under_plain_hogwild_the_layers() {
    let (all, default) = (-1500.0 * RATE, TrainerOptions::default);
    let plain = train_toy(sum_of_row_and_bias(), Sgd, default().plain_hogwild(true), 7, 1500);
    assert_eq!([weight(&plain, "t"), weight(&plain, "bias.b")], [all, all]);
    assert_eq!(weight(&train_toy(sum_of_row_and_bias(), Sgd, default(), 7, 1500), "t"), all);

    // Steps double after 64 of each size, and under SGD only until there is a batch for each worker.
    let sync = default().worker("sync");
    let sync = train_toy(sum_of_row_and_bias(), Sgd, sync, 3, 64 + 128 + 400 + 3);
    let updates = [595.0, 64.0 + 64.0 + 100.0 + 1.0];
    assert_eq!([weight(&sync, "t"), weight(&sync, "bias.b")], updates.map(|count| -count * RATE));
}

#[test]
fn weight_decay_holds_a_weight_where_it_would_with_one_reader() {
    // The gradient 2 × (bias - 1) balances a decay of 32 × bias at 1/17.
    for (worker, readers) in [("hogwild", 1), ("hogwild", 4), ("sync", 4)] {
        let slots = [SlotDesc::float("zero"), SlotDesc::float("one")];
        let layers = [
            LayerDesc::new("bias", "linear", ["zero"]).with("units", 1),
            LayerDesc::new("loss", "mse", ["bias", "one"]),
        ];
        let desc = TrainerDesc::new(DatasetDesc::new(slots).batch_size(1).readers(readers))
            .trainer(TrainerOptions::default().device(device()).worker(worker))
            .model(ModelDesc::new(layers).loss("loss"))
            .optimizer(OptimizerDesc::new(Sgd, RATE / 4.0).weight_decay(32.0));
        let rows = vec![Row::new().floats([0.0]).floats([1.0]); 600];
        let mut trainer = MultiTrainer::builder(desc).rows(rows).build().unwrap();
        trainer.train().unwrap();
        let found = weight(&trainer, "bias.b");
        assert!((17.0 * found - 1.0).abs() < 0.03, "{worker}, {readers}: {found}");
    }
}

#[test]
fn the_first_batches_of_many_readers_have_the_bits_of_one() {
    let folder = Folder::with_rows(16 * 64);
    let bits = |overrides: &[&str]| weight_bits(&train(&folder, overrides).0);
    let one = bits(&["dataset.readers=1", "optimizer.type=adam"]);
    for worker in ["trainer.worker=hogwild", "trainer.worker=sync"] {
        assert!(bits(&["dataset.readers=24", "optimizer.type=adam", worker]) == one, "{worker}");
    }
}

#[test]
fn many_readers_learn_as_one_does_where_plain_hogwild_fails() {
    let folder = Folder::with_rows(16 * 1200);
    folder.write("test.txt", lines(50_000..52_000));
    folder.write("run.toml", format!("eval.files = ['test.txt']\n{CONFIG}"));
    // So many batches would take the CUDA stand-in minutes.
    let model = ["optimizer.learning_rate=0.3", "trainer.device=cpu"];
    let run = |overrides: &[&str]| train(&folder, &[overrides, &model].concat()).1;
    let auc = |report: &Report| report.eval.as_ref().unwrap().get("auc").unwrap();
    let one = auc(&run(&["dataset.readers=1"]));
    for many in [
        &["dataset.readers=5", DETERMINISTIC][..],
        &["dataset.readers=48", DETERMINISTIC],
        &["dataset.readers=48", "trainer.worker=sync"],
    ] {
        let report = run(many);
        assert!(auc(&report) > one - 0.01 && report.warnings.is_empty(), "{one}: {report:?}");
    }
    let plain = run(&["dataset.readers=48", DETERMINISTIC, PLAIN]);
    assert!(auc(&plain) < one - 0.03, "{one}: {plain:?}");
    assert_says(&plain.warnings[0], &["stale gradients", "48 workers", "trainer.plain_hogwild"]);
}

#[test]
fn a_deterministic_run_repeats_with_pauses_epochs_and_batches_without_rows() {
    let folder = Folder::with_rows(700);
    folder.write("run.toml", format!("trainer.output = 'out'\n{CONFIG}"));
    let run = || {
        let (trainer, report) = train(
            &folder,
            &[
                DETERMINISTIC,
                GROWING,
                "dataset.readers=4",
                "dataset.batch_size=2",
                "model.negative_sampling=0.2",
                "optimizer.clip_norm=0.5",
                "trainer.epochs=2",
                "trainer.overwrite=true",
                "trainer.log_every=45",
                "dump.ordered=true",
                "dump.format=exact",
            ],
        );
        (weight_bits(&trainer), report.train, folder.dump())
    };
    let first = run();
    assert!(run() == first && run() == first);
    let both = folder.train(&[DETERMINISTIC, "trainer.thread_barrier=true"]);
    both.fails(2, &["trainer.deterministic", "trainer.thread_barrier"]);
}

#[test]
fn the_default_sync_step_gives_the_same_bits_from_two_readers_on() {
    let folder = Folder::with_rows(1003);
    let run = |readers: &str| {
        let sync = ["trainer.worker=sync", "trainer.epochs=2", "dataset.batch_size=3", readers];
        let dump = ["dump.ordered=true", "dump.format=exact", "dump.params=logit.b"];
        let (trainer, report) = train(&folder, &[&sync[..], &dump, &[GROWING]].concat());
        (weight_bits(&trainer), report.train, folder.dump())
    };
    let two = run("dataset.readers=2");
    assert!(run("dataset.readers=3") == two && run("dataset.readers=17") == two);
    // The second epoch starts at batch 335, with steps of 4 that become 8 once 448 are reached.
    let numbers = two.2.iter().filter_map(|line| line.strip_prefix("(0,")?.split_once(','));
    let mut numbers: Vec<usize> = numbers.map(|(number, _)| number.parse().unwrap()).collect();
    let expected: Vec<usize> = (0..120).step_by(4).chain((120..335).step_by(8)).collect();
    numbers.dedup();
    assert_eq!(numbers, expected);
}

#[test]
fn running_totals_of_a_layer_count_every_row_in_any_group() {
    let layers = || {
        vec![
            LayerDesc::new("norm", "data_norm", ["one"]).with("decay", 1.0),
            LayerDesc::new("loss", "linear", ["norm"]).with("units", 1),
        ]
    };
    let totals = |options: TrainerOptions, readers| {
        let trainer = train_toy(layers(), Adagrad, options, readers, 501);
        let names = trainer.root_scope().names().filter(|name| name.starts_with("norm."));
        names.take(2).map(|name| weight(&trainer, name)).collect::<Vec<_>>()
    };
    let one = totals(TrainerOptions::default(), 1);
    for options in [TrainerOptions::default(), TrainerOptions::default().worker("sync")] {
        let many = totals(options, 4);
        assert!(
            many.len() == 2 && (0..2).all(|at| (many[at] - one[at]).abs() < 0.05),
            "{many:?} against {one:?}"
        );
    }
}

#[test]
fn the_history_shows_staleness_and_group_size() {
    let folder = Folder::with_rows(16 * 108);
    let windows = |overrides: &[&str]| {
        let shown = ["trainer.output=out", "trainer.overwrite=true", "trainer.log_every=27"];
        folder
            .train(&[&shown, overrides, &["dataset.readers=3", "trainer.device=cpu"]].concat())
            .report();
        let lines = folder.read("out/metrics.jsonl");
        let records = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let pace =
            |record: Value| Some([record["staleness"].as_f64()?, record["group_size"].as_f64()?]);
        records.filter_map(pace).collect::<Vec<_>>()
    };
    // After a pause, the first two batches miss fewer updates than the others.
    let full = (2.0 * 27.0 - 3.0) / 27.0;
    assert_eq!(windows(&[DETERMINISTIC, PLAIN]), [[full, 1.0]; 4]);
    assert_eq!(
        windows(&[DETERMINISTIC]),
        [[0.0, 1.0], [13.0 / 27.0, 2.0], [full, 2.0], [full, 2.0]]
    );
    assert_says(&folder.read("out/report.html"), &["Staleness, in", "Group size, in"]);
    let sync = windows(&["trainer.worker=sync"]);
    assert_eq!(sync, [[0.0, 1.0], [0.0, 1.0], [0.0, 46.0 / 28.0], [0.0, 2.0]]);
}

#[test]
fn hogwilds_keys_are_not_ignored_in_silence() {
    let folder = Folder::with_rows(100);
    let stderr = folder.train(&[PLAIN, "trainer.worker=sync"]).stderr;
    assert_says(&stderr, &["trainer.plain_hogwild has no effect on the `sync` worker"]);
    let stderr = folder.train(&[DETERMINISTIC, "trainer.staleness=2"]).stderr;
    assert_says(&stderr, &["trainer.deterministic has no effect on the `heter` worker"]);
}
