//! Training models that pick the next item, their metrics, `recommend`, and their export.

use std::collections::{BTreeMap, BTreeSet};

use oxteam::*;
use parquet::file::reader::SerializedFileReader;
use parquet::record::{ListAccessor, RowAccessor};
use serde_json::Value;

use crate::launchers::on_threads;
use crate::support::*;

const USERS: usize = 120;
const ITEMS: usize = 40;

const CONFIG: &str = r#"
[trainer]
epochs = 2
output = "out"
overwrite = true

[dataset]
files = ["log.csv"]
format = "csv"
batch_size = 16
readers = 2
shuffle = "local"
slots = [{ name = "item", type = "category", width = 1 }, { name = "genre", type = "category" }]
history = { task = "sequence", user = "user", item = "item", time = "ts", max_len = 4, item_features = ["genre"] }

[eval]
last_item = true
holdout = 0.5

[model]
preset = "sasrec"
settings = { dim = 8, blocks = 1, dropout = 0.1 }

[optimizer]
type = "adam"
learning_rate = 0.02
"#;

/// A user's items in order. Each is mostly followed by the next one, and low ones are more popular.
fn items_of(user: usize) -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(user as u64);
    let first = rng.usize(..ITEMS).min(rng.usize(..ITEMS));
    let steps = (0..rng.usize(4..9)).scan(first, |item, _| {
        *item = (*item + if rng.f32() < 0.85 { 1 } else { 3 }) % ITEMS;
        Some(*item)
    });
    steps.collect()
}

fn line(user: &str, item: usize, time: usize) -> String {
    format!("{user},item {item},{},g{}\n", 1000 * time, item % 3)
}

/// The log, without so many of each user's last items.
fn log(without: usize) -> String {
    let of_user = |user: usize| {
        let items = items_of(user);
        let kept = items[..items.len() - without].iter().enumerate().rev();
        kept.map(|(time, item)| line(&format!("u{user}"), *item, time)).collect::<String>()
    };
    format!("user,item,ts,genre\n{}", (0..USERS).map(of_user).collect::<String>())
}

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("run.toml", CONFIG);
    folder.write("log.csv", log(0));
    folder
}

type Lists = BTreeMap<String, Vec<(String, f32)>>;

fn recommend(folder: &Folder, arguments: &[&str]) -> Lists {
    let (outcome, mut lists) =
        (folder.spawn(&[&["recommend", "out/model"], arguments].concat()).finish(), Lists::new());
    for line in outcome.printed().lines() {
        let [user, item, score] = Vec::from_iter(line.split('\t'))[..] else { panic!("{line}") };
        lists.entry(user.to_owned()).or_default().push((item.to_owned(), score.parse().unwrap()));
    }
    assert!(lists.values().all(|list| list.is_sorted_by(|a, b| a.1 >= b.1)));
    lists
}

/// Recall, NDCG, MRR and coverage of each user's list of all items, for their last item.
fn metrics_of(list_of: impl Fn(usize) -> Vec<String>) -> [f64; 4] {
    let (mut sums, mut covered) = ([0.0; 4], BTreeSet::new());
    for (user, list) in (0..USERS).map(|user| (user, list_of(user))) {
        let last = format!("item {}", items_of(user).pop().unwrap());
        let rank = list.iter().position(|item| *item == last).unwrap() as f64 + 1.0;
        let terms =
            [f64::from(rank <= 10.0), f64::from(rank <= 10.0) / (rank + 1.0).log2(), 1.0 / rank];
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term / USERS as f64);
        covered.extend(list.into_iter().take(10));
    }
    [sums[0], sums[1], sums[2], covered.len() as f64 / ITEMS as f64]
}

#[track_caller]
fn assert_metrics(found: &Value, prefix: &str, expected: [f64; 4]) {
    for (name, expected) in ["recall@10", "ndcg@10", "mrr", "coverage@10"].into_iter().zip(expected)
    {
        let found = found[format!("{prefix}{name}")].as_f64().unwrap();
        assert!((found - expected).abs() < 1e-9, "{prefix}{name}: {found} against {expected}");
    }
}

#[test]
fn the_test_metrics_are_those_of_what_the_saved_model_recommends() {
    let folder = folder();
    folder.write("earlier.csv", log(1));
    // With so large a `min_delta`, the first epoch stays the best, and training goes on beyond it.
    let report = folder.train(&["eval.patience=1", "eval.metric=mrr", "eval.min_delta=1"]).report();
    assert_ne!(report["best"], report["eval"]);
    let names =
        |list: &Vec<(String, f32)>| Vec::from_iter(list.iter().map(|(item, _)| item.clone()));
    let lists = recommend(&folder, &["earlier.csv", "--top", "1000"]);
    assert_metrics(&report["test"], "", metrics_of(|user| names(&lists[&format!("u{user}")])));

    // A user without any known item gets the most popular ones.
    folder.write("new.csv", format!("user,item,ts,genre\n{}", line("new", 99, 0)));
    let popular = names(&recommend(&folder, &["new.csv", "--top", "1000"])["new"]);
    let count = |item: &String| log(1).matches(&format!(",{item},")).count();
    assert!(count(&popular[0]) > 2 * count(&popular[ITEMS - 1]));
    let unseen = |user: usize| {
        let offered = names(&lists[&format!("u{user}")]);
        assert_eq!(offered.len(), ITEMS + 1 - items_of(user).len());
        Vec::from_iter(popular.iter().filter(|item| offered.contains(item)).cloned())
    };
    assert_metrics(&report["test"], "popular_", metrics_of(unseen));
    assert!(
        recommend(&folder, &["earlier.csv", "--top", "1000", "--repeats"])
            .values()
            .all(|it| it.len() == ITEMS)
    );
}

#[test]
fn init_train_and_recommend_learn_the_next_item_with_each_preset() {
    let folder = folder();
    for preset in ["sasrec", "hstu", "two-tower", "transformer", "din"] {
        let init = format!(
            "\"$0\" init log.csv --model {preset} --user user --item item --time ts --set model.settings.dim=8"
        );
        let config = folder.shell(&init).printed().to_owned();
        assert_says(&config, &["item_features = [\"genre\"]"]);
        folder.write("run.toml", config);
        let quick = [
            "trainer.epochs=15",
            "dataset.readers=1",
            "trainer.overwrite=true",
            "optimizer={type='adam',learning_rate=0.02}",
        ];
        if preset == "hstu" {
            let unused = folder.spawn(&["check", "run.toml", "--set=model.settings.hidden=[8,8]"]);
            assert_eq!(unused.finish().code, Some(0));
        }
        let report = folder.train(&quick).report();
        if ["transformer", "din"].contains(&preset) {
            assert!(report["eval"]["auc"].as_f64().unwrap() > 0.7, "{preset}: {report}");
            let scores = folder.shell("\"$0\" predict out/model log.csv");
            assert_eq!(scores.printed().lines().count(), log(0).lines().count() - 1);
            folder
                .shell("\"$0\" recommend out/model log.csv")
                .fails(2, &["train a model for retrieval"]);
            continue;
        }
        let [own, popular] =
            ["recall@10", "popular_recall@10"].map(|name| report["test"][name].as_f64().unwrap());
        assert!(own > 0.75 && popular < 0.5, "{preset}: {report}");
        assert_eq!(
            recommend(&folder, &["log.csv"]).values().map(Vec::len).sum::<usize>(),
            10 * USERS
        );
        folder.shell("\"$0\" predict out/model log.csv").fails(2, &["use `recommend`"]);
    }
}

fn train_on(ranks: usize, folder: &Folder, changes: &[&str]) -> (Report, Weights) {
    let desc = folder
        .desc(&[&["trainer.batches_per_step=2", "dataset.history.negatives=9"], changes].concat());
    let reports = on_threads(ranks, move |cluster| {
        MultiTrainer::builder(desc.clone()).cluster(&cluster).build()?.train()
    });
    (reports[0].clone().unwrap(), saved_weights(&folder.path("out/model")))
}

#[test]
fn ranks_and_stages_train_and_rank_as_one_process_does() {
    let (folder, sgd) = (folder(), "optimizer={type='sgd',learning_rate=0.01}");
    let (alone, weights) = train_on(1, &folder, &[sgd, "trainer.worker=sync"]);
    let mut desc = folder.desc(&["dataset.history.negatives=9"]).expanded().unwrap();
    let layers = &mut desc.model.as_mut().unwrap().layers;
    layers.sort_by_key(|layer| layer.op != "embedding");
    layers
        .iter_mut()
        .filter(|it| it.op == "embedding")
        .for_each(|it| it.device = Some("cpu:1".to_owned()));
    let model = format!("model={}", toml::Value::try_from(desc.model).unwrap());
    let stages = "trainer.stages=[{ranks=[0]},{ranks=[1]}]";
    for (ranks, changes) in [(2, &[sgd][..]), (1, &[sgd, &model]), (2, &[sgd, &model, stages])] {
        let (report, own) = train_on(ranks, &folder, changes);
        assert_weights_close(&own, &weights);
        for (found, expected) in [(&report.eval, &alone.eval), (&report.test, &alone.test)] {
            let [found, expected] = [found, expected].map(|it| it.as_ref().unwrap());
            assert_eq!((found.rows, found.iter().count()), (expected.rows, 8));
            assert!(
                found.iter().zip(expected.iter()).all(|(a, b)| (a.1 - b.1).abs() < 2e-3),
                "{found} against {expected}"
            );
        }
    }
}

#[test]
fn a_resumed_run_ends_with_the_same_bits_and_dump() {
    let changes = [
        "trainer.worker=sync",
        "dataset.history.negatives=9",
        "checkpoint={every_batches=3,deltas=2}",
    ];
    let (whole, broken) = (folder(), folder());
    let dump =
        "[dump]\nfields = ['user_vector', 'losses']\npath = 'dump'\nordered = true\nepochs = 'all'";
    for folder in [&whole, &broken] {
        folder.write("run.toml", format!("{CONFIG}{dump}"));
    }
    let expected = whole.train(&changes).report();
    let stop = |event: &BatchEvent<'_>| {
        if (event.epoch, event.batch) == (1, 4) { Err(Error::other("stop")) } else { Ok(()) }
    };
    MultiTrainer::builder(broken.desc(&changes))
        .on_batch(stop)
        .build()
        .unwrap()
        .train()
        .unwrap_err();
    let resumes = [&changes[..], &["trainer.resume=true", "trainer.overwrite=false"]].concat();
    broken
        .train(&[&resumes[..], &["eval.last_item=false"]].concat())
        .fails(2, &["other rows would be held out"]);
    let outcome = broken.train(&resumes);
    assert_says(&outcome.stderr, &["resuming from"]);
    assert_eq!(outcome.report()["test"], expected["test"]);
    assert_eq!(saved_weights(&broken.path("out/model")), saved_weights(&whole.path("out/model")));
    assert_eq!(broken.dump(), whole.dump());
    let [model, checkpoint] = ["model", "checkpoints"]
        .map(|it| broken.shell(&format!("\"$0\" recommend out/{it} log.csv")));
    assert_eq!(model.printed(), checkpoint.printed());
}

#[test]
fn later_files_are_evaluated_with_histories_from_the_training_log() {
    let folder = folder();
    let last = |user: usize| {
        line(&format!("u{user}"), items_of(user).pop().unwrap(), items_of(user).len() - 1)
    };
    folder.write(
        "last.csv",
        format!("user,item,ts,genre\n{}", (0..USERS).map(last).collect::<String>()),
    );
    let report = folder.train(&["eval={last_item=true}"]).report();
    folder.write("log.csv", log(1));
    let later = folder.train(&["eval={files=['last.csv']}", "trainer.epochs=1"]).report();
    for name in ["rows", "popular_mrr"] {
        assert_eq!(later["eval"][name], report["test"][name]);
    }
    let lists = recommend(&folder, &["log.csv", "--top", "1000"]);
    assert_metrics(
        &later["eval"],
        "",
        metrics_of(|user| lists[&format!("u{user}")].iter().map(|it| it.0.clone()).collect()),
    );
}

fn row_of(items: &[usize]) -> Row {
    Row::new()
        .texts(items.iter().map(|item| format!("item {item}")))
        .floats((0..items.len()).map(|at| 1000.0 * at as f32))
}

#[test]
fn the_library_and_the_exported_vectors_give_the_commands_answers() {
    let folder = folder();
    folder.train(&[]).report();
    let (lists, recommender) = (
        recommend(&folder, &["log.csv", "--top", "3"]),
        Recommender::load(folder.path("out/model")).unwrap(),
    );
    assert!(recommender.inputs().eq(["item.history", "item.history.seconds"]));
    let rows: Vec<Row> = (0..USERS).map(|user| row_of(&items_of(user))).collect();
    let answers = recommender.recommend(&rows, 3).unwrap();

    folder
        .shell("\"$0\" export out/model --format parquet && \"$0\" export out/model --format npy")
        .printed();
    let table =
        SerializedFileReader::try_from(folder.path("items.parquet").as_path()).unwrap().into_iter();
    let read = |row: parquet::record::Row| {
        let vector =
            Vec::from_iter((0..8).map(|at| row.get_list(1).unwrap().get_float(at).unwrap()));
        (row.get_string(0).unwrap().clone(), vector)
    };
    let (texts, vectors): (Vec<String>, Vec<Vec<f32>>) =
        table.map(|row| read(row.unwrap())).unzip();
    assert!(folder.read("items.txt").lines().eq(&texts));
    assert_eq!(
        &std::fs::read(folder.path("items.npy")).unwrap()[128..],
        bytemuck::cast_slice::<f32, u8>(&vectors.concat())
    );

    folder.shell("\"$0\" export out/model --format model --outputs user_vector -o tower").printed();
    let users = Predictor::load(folder.path("tower")).unwrap().predict(&rows).unwrap().remove(0);
    for (user, (answer, vector)) in answers.iter().zip(users.floats().chunks(8)).enumerate() {
        assert_eq!(answer.len(), 3);
        for (own, (item, score)) in answer.iter().zip(&lists[&format!("u{user}")]) {
            let its = &vectors[texts.iter().position(|text| text == item).unwrap()];
            let product: f32 = its.iter().zip(vector).map(|(a, b)| a * b).sum();
            assert!(
                own.item == item.as_bytes()
                    && (own.score - score).abs() < 1e-5
                    && (product - score).abs() < 1e-5
            );
        }
    }

    let unknown = recommender.recommend(&[row_of(&[]), row_of(&[99])], 2).unwrap();
    assert_eq!(
        (&unknown[0], unknown[0][0].item, unknown[0][0].score),
        (&unknown[1], texts[0].as_bytes(), 0.0)
    );
    assert!(recommender.recommend(&[], 2).unwrap().is_empty());
    assert_says(&recommender.recommend(&rows, 0).unwrap_err().to_string(), &["1 or more"]);
    let uneven = Row::new().texts(["item 1"]).floats([]);
    assert_says(
        &recommender.recommend(&[uneven], 1).unwrap_err().to_string(),
        &["row 1", "a value for each of `item.history`"],
    );
}

#[test]
fn an_approximate_search_reports_its_recall() {
    let folder = folder();
    folder.train(&["trainer.epochs=1"]).report();
    let exact = recommend(&folder, &["log.csv", "--top", "2"]);
    for probes in ["--approximate=1", "--approximate"] {
        let found = recommend(&folder, &["log.csv", "--top", "2", probes]);
        assert!(found.values().all(|list| list.len() == 2));
        if probes == "--approximate" {
            assert!(
                found
                    .values()
                    .flatten()
                    .map(|it| &it.0)
                    .eq(exact.values().flatten().map(|it| &it.0))
            );
        }
    }
    let outcome = folder.shell("\"$0\" recommend out/model log.csv --approximate");
    assert_says(&outcome.stderr, &["found 100.0% of the exact top 10, for 120 users"]);
}

#[test]
fn the_stored_retrieval_model_gives_its_recorded_items() {
    let (fixture, mut lines) = (repository("tests/fixtures/model-v1-retrieval"), Vec::new());
    Recommender::load(fixture.join("model"))
        .unwrap()
        .recommend_files([fixture.join("log.csv")], 2, &mut lines)
        .unwrap();
    let (found, expected) = (
        String::from_utf8(lines).unwrap(),
        std::fs::read_to_string(fixture.join("items.tsv")).unwrap(),
    );
    assert_eq!(found.lines().count(), expected.lines().count());
    for (found, expected) in found.lines().zip(expected.lines()) {
        let [found, expected] = [found, expected].map(|line| line.rsplit_once('\t').unwrap());
        let [own, recorded] = [found.1, expected.1].map(|score| score.parse::<f32>().unwrap());
        assert!(
            found.0 == expected.0 && (own - recorded).abs() < 1e-5,
            "{found:?} against {expected:?}"
        );
    }
}

#[test]
fn init_keeps_what_describes_an_event_away_from_its_own_target() {
    // The items are random, but each row's rating tells its item.
    let (folder, mut rng) = (Folder::new(), fastrand::Rng::with_seed(1));
    let row = |n: usize| {
        let item = rng.usize(..40);
        let text = if n % 50 == 7 { "NULL".to_owned() } else { format!("i{item}") };
        format!(
            "u{},{text},1/{}/2024,{}.5,s{}\n",
            n % 150,
            1 + n / 150,
            item / 4 + rng.usize(..2),
            n / 2
        )
    };
    folder.write(
        "log.csv",
        format!("user,item,ts,rating,session\n{}", (0..1200).map(row).collect::<String>()),
    );
    let init = |flags: &str| {
        folder.shell(&format!("\"$0\" init log.csv --user user --item item --time ts {flags}"))
    };
    init("").fails(1, &["log.csv:2", "--time-format"]);
    init("--time-format %m/%d/%Y --model sasrec --label rating")
        .fails(2, &["must be a yes or a no"]);
    for (preset, part, metric, chance) in
        [("din", "eval", "auc", 0.5), ("two-tower", "test", "recall@10", 0.3)]
    {
        let config =
            init(&format!("--time-format %m/%d/%Y --model {preset} --set model.settings.dim=8"));
        assert_says(
            config.printed(),
            &[
                "event_features = [\"rating\"]",
                "missing = [\"NULL\"]",
                "\"session\", type = \"skip\"",
            ],
        );
        folder.write("run.toml", config.printed());
        let report = folder
            .train(&[
                "trainer.epochs=4",
                "dataset.readers=1",
                "trainer.overwrite=true",
                "optimizer={type='adam',learning_rate=0.02}",
            ])
            .report();
        assert!((report[part][metric].as_f64().unwrap() - chance).abs() < 0.12, "{report}");
    }

    folder.write("one.csv", "user,item,ts,rating,session\nu,i3,1/1/2024,1.5,s\nu,i9,1/2/2024,2.5,s\nnew,,1/2/2024,0,s\n");
    let (lists, recommender) = (
        recommend(&folder, &["one.csv", "--strict"]),
        Recommender::load(folder.path("out/model")).unwrap(),
    );
    assert!(
        recommender.inputs().eq(["item.history", "item.history.rating"])
            && lists["new"].len() == 10
    );
    let found = recommender
        .recommend(&[Row::new().texts(["i3", "gone", "i9"]).floats([1.5, 9.0, 2.5])], 1)
        .unwrap();
    assert!(
        found[0][0].item == lists["u"][0].0.as_bytes()
            && (found[0][0].score - lists["u"][0].1).abs() < 1e-5
    );
    folder.write("one.csv", "user,item,ts,rating,session\nu,3,1/1/2024,1.5,s\n");
    folder
        .shell("\"$0\" recommend out/model one.csv --strict")
        .fails(1, &["most events have an item that the model does not know"]);
}

#[test]
fn tune_searches_the_settings_of_retrieval() {
    let folder = folder();
    let best = folder.shell("\"$0\" tune run.toml --metric mrr --trials 2 --set trainer.epochs=1");
    assert_says(best.printed(), &["The best of 2", "preset = \"sasrec\""]);
}
