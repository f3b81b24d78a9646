//! Side tables: in training, in saved models and checkpoints, and when scoring.

use std::fs;

use oxteam::*;

use crate::support::*;

const CSV: &str = "dataset.format=csv";
const JOIN: &str = r#"dataset.joins=[{ files = ["items.csv"], on = "item" }]"#;
const GENRES: [&str; 4] = ["drama", "news", "sport", "drama|news"];

const RUN: &str = r#"
[trainer]
worker = "sync"
batches_per_step = 2
epochs = 2
output = "out"

[dataset]
files = ["log.csv"]
format = "csv"
batch_size = 16
readers = 2
joins = [{ files = ["items.csv"], on = "item" }]
slots = [
  { name = "click", type = "label" },
  { name = "user", type = "category" },
  { name = "genre", type = "category", separator = "|" },
  { name = "price", type = "float", default = 0 },
  { name = "user_genre", type = "category", cross = ["user", "genre"] },
  { name = "hour", type = "category", column = "ts", time = "hour" },
]

[model]
preset = "dnn"
"#;

/// The user, item and time of a row. The table lacks the items from 40 on.
fn event(row: usize) -> (usize, usize, usize) {
    (row % 7, row * 31 % 43, 1_709_294_400 + 1000 * row)
}

fn items(shift: usize) -> String {
    let line =
        |item: usize| format!("{},{item},{}.5,secret\n", GENRES[(item + shift) % 4], item % 3);
    "genre,item,price,owner\n".to_owned() + &(0..40).map(line).collect::<String>()
}

fn folder() -> Folder {
    let (folder, mut log, mut joined) = (
        Folder::new(),
        "click,user,item,ts\n".to_owned(),
        "click,user,genre,price,ts\n".to_owned(),
    );
    for (user, item, ts) in (0..300).map(event) {
        let click = u8::from(item % 4 == user % 4);
        let columns =
            if item < 40 { format!("{},{}.5", GENRES[item % 4], item % 3) } else { ",".to_owned() };
        log += &format!("{click},u{user},{item},{ts}\n");
        joined += &format!("{click},u{user},{columns},{ts}\n");
    }
    for (name, content) in
        [("run.toml", RUN), ("log.csv", &log), ("joined.csv", &joined), ("items.csv", &items(0))]
    {
        folder.write(name, content);
    }
    folder
}

fn predict(folder: &Folder, arguments: &[&str]) -> Outcome {
    folder.spawn(&[&["predict"], arguments].concat()).finish()
}

#[test]
fn a_join_trains_the_model_that_joined_files_do() {
    let folder = folder();
    folder
        .train(&["dataset.joins=[]", "dataset.files=joined.csv", "trainer.output=plain"])
        .report();
    let missing = (0..300).filter(|row| event(*row).1 >= 40).count();
    for more in [
        "dataset.readers=3",
        "dataset.in_memory=true",
        "dataset.cache=cache",
        "dataset.cache=cache",
    ] {
        let outcome = folder.train(&[more, "trainer.overwrite=true"]);
        let counts = serde_json::json!([{ "on": "item", "keys": 600, "missing": 2 * missing, "example": "40" }]);
        assert_eq!(outcome.report()["joins"], counts, "{more}");
        assert_eq!(
            outcome.stderr.matches(&format!("{missing} of 300 keys of `item`")).count(),
            1,
            "{}",
            outcome.stderr
        );
        assert!(
            saved_weights(&folder.path("out/model")) == saved_weights(&folder.path("plain/model")),
            "{more}"
        );
    }
    // The cache holds the log's own columns, so a new table needs no new cache.
    folder.write("items.csv", items(1));
    folder.train(&["dataset.cache=cache", "trainer.overwrite=true"]).report();
    assert_eq!(folder.list("cache").len(), 1);
    assert!(saved_weights(&folder.path("out/model")) != saved_weights(&folder.path("plain/model")));
}

#[test]
fn a_saved_model_carries_its_table_and_takes_a_newer_one() {
    let folder = folder();
    folder.train(&["checkpoint.deltas=5"]).report();
    folder
        .train(&["dataset.joins=[]", "dataset.files=joined.csv", "trainer.output=plain"])
        .report();
    let expected = predict(&folder, &["plain/model", "joined.csv"]).printed().to_owned();
    fs::remove_file(folder.path("items.csv")).unwrap();
    let export = |format| folder.spawn(&["export", "out/checkpoints", "--format", format]).finish();
    export("model").printed();
    for model in ["out/model", "out/checkpoints", "model"] {
        assert_eq!(predict(&folder, &[model, "log.csv"]).printed(), expected, "{model}");
    }
    let carried =
        |name: &String| folder.path(&format!("out/checkpoints/{name}/join-0.parquet")).exists();
    assert_eq!(
        folder.list("out/checkpoints").iter().map(carried).collect::<Vec<_>>(),
        [true, false]
    );
    assert!(
        !fs::read(folder.path("out/model/join-0.parquet"))
            .unwrap()
            .windows(5)
            .any(|it| it == b"owner")
    );

    let predictor = Predictor::load(folder.path("out/model")).unwrap();
    assert_eq!(predictor.inputs().collect::<Vec<_>>(), ["user", "ts", "item"]);
    let row = |(user, item, ts): (usize, usize, usize)| {
        Row::new().texts([format!("u{user}")]).ids([ts as u64]).texts([item.to_string()])
    };
    let scores = predictor.predict(&(0..300).map(event).map(row).collect::<Vec<_>>()).unwrap();
    assert_eq!(
        scores[0].floats(),
        expected.lines().map(|line| line.parse().unwrap()).collect::<Vec<f32>>()
    );
    assert_eq!(predictor.take_input_check().joins[0].keys, 300);
    let rounded = Row::new().texts(["u1"]).floats([1.7e9]).ids([1]);
    assert_says(
        &predictor.predict(&[rounded]).unwrap_err().to_string(),
        &["row 1", "lost its last digits"],
    );

    let line = |item: usize| {
        format!(
            r#"{{"item": {item}, "price": {}.5, "genre": {:?}}}"#,
            item % 3,
            Vec::from_iter(GENRES[item % 4].split('|'))
        ) + "\n"
    };
    folder.write("same.jsonl", (0..40).map(line).collect::<String>());
    folder.write("newer.csv", items(1));
    assert_eq!(
        predict(&folder, &["out/model", "log.csv", "--join", "same.jsonl"]).printed(),
        expected
    );
    let newer = predict(&folder, &["out/model", "log.csv", "--join", "item=newer.csv"])
        .printed()
        .to_owned();
    assert_ne!(newer, expected);
    assert_eq!(
        predict(&folder, &["out/model", "log.csv", "--set", "dataset.joins.0.files=newer.csv"])
            .printed(),
        newer
    );
    predict(&folder, &["out/model", "log.csv", "--join", "user=newer.csv"])
        .fails(2, &["--join item=FILE"]);

    let onnx = export("onnx");
    let saying = [
        "`user_genre` is the cross of",
        "`price` is the column `price` of join-0.parquet",
        "with `0` for a missing value",
        "\"hour\" of the time in the column `ts`",
    ];
    assert_says(&onnx.stderr, &saying);
    assert_says(&String::from_utf8_lossy(&fs::read(folder.path("model.onnx")).unwrap()), &saying);
    folder.write("out/model/join-0.parquet", "PAR1");
    predict(&folder, &["out/model", "log.csv"]).fails(1, &["join-0.parquet"]);
}

/// The fixture is a small model of the rows of `folder()`. It is never regenerated.
#[test]
fn a_stored_model_with_a_table_gives_its_scores() {
    let (folder, fixture) = (folder(), repository("tests/fixtures/model-v1-joins"));
    let scores = predict(&folder, &[fixture.join("model").to_str().unwrap(), "log.csv"]);
    let stored = fs::read_to_string(fixture.join("scores.tsv")).unwrap();
    let pairs = Vec::from_iter(scores.printed().lines().zip(stored.lines()));
    let number = |text: &str| text.parse::<f32>().unwrap();
    assert!(pairs.len() == 50 && pairs.iter().all(|(a, b)| (number(a) - number(b)).abs() < 1e-6));
}

#[test]
fn a_run_is_not_resumed_with_another_table() {
    let folder = folder();
    folder.train(&["checkpoint.keep=1"]).report();
    let more = [
        "checkpoint.keep=1",
        "trainer.resume=true",
        "trainer.epochs=3",
        "dataset.joins.0.files=moved.csv",
    ];
    folder.write("moved.csv", items(1));
    folder.train(&more).fails(2, &["the content of the table joined on `item` is not the same"]);
    folder.write("moved.csv", items(0));
    assert_eq!(folder.train(&more).report()["joins"][0]["keys"], 900);
}

#[test]
fn lists_of_keys_join_item_by_item_and_tables_join_each_other() {
    let slots = r#"{ name = "seen", type = "skip", max_len = 3 }, { name = "past_price", type = "float", width = "any", default = -1 },
        { name = "past_brand", type = "id" }, { name = "land", type = "category" }"#;
    let folder = echo(slots, r#""past_price", "past_brand", "land""#, "4 9 1 7 2\n0\n1 2.0\n");
    folder.write("items.dat", "1::5::0.5\n2::6::\n9::5::9\n");
    folder.write("brands.tsv", "brand\tland\n5\tfr\n6\tde\n");
    let joins = r#"dataset.joins=[{ files = ["brands.tsv"], on = "past_brand" },
        { files = ["items.dat"], on = "seen", prefix = "past_", names = ["item", "brand", "price"] }]"#;
    let outcome = folder.infer(&[joins]);
    assert_eq!(
        outcome.report()["joins"][1],
        serde_json::json!({ "on": "seen", "keys": 4, "missing": 1, "example": "7" })
    );
    assert_says(
        &outcome.stderr,
        &[
            "its keys are taken from `item`",
            "slot `past_brand` has nulls or missing keys within its lists",
        ],
    );
    assert_eq!(folder.dumped_floats("past_price"), [&[0.5, -1.0, -1.0][..], &[-1.0], &[-1.0]]);
    assert_eq!(folder.dumped_ids("past_brand"), [&[5, 6][..], &[], &[6]]);
    let [fr, de] = ["fr", "de"].map(|land| category_id("land", land));
    assert_eq!(folder.dumped_ids("land"), [&[fr, de][..], &[], &[de]]);
}

#[test]
fn a_table_that_could_be_misread_is_refused() {
    let folder = echo(r#"{ name = "price", type = "float" }"#, r#""price""#, "item,n\n1,1\n2,1\n");
    let run = |table: &str| {
        folder.write("items.csv", table);
        folder.infer(&[CSV, JOIN])
    };
    run("item,price\n1,1\n2,2\n1.0,3\n")
        .fails(1, &["items.csv:4", "\"1.0\" is a duplicate", "items.csv:2"]);
    run("item,price\n1,1\n2,cheap\n")
        .fails(1, &["data:3", "\"cheap\"", "the table joined on `item`"]);
    run("item,price\n1,1\n2,2,2\n").fails(1, &["items.csv:3", "expected 2 cells"]);
    run("item,price\n1.53e+19,1\n").fails(1, &["items.csv:2", "rounded"]);
    run("item,cost\n1,1\n").fails(2, &["dataset.joins[0]", "no slot reads a column", "cost"]);
    run("{\"price\": 1, \"id\": 2}\n").fails(2, &["dataset.joins[0].key", "no column `item`"]);
    let clash = ["has a column `price`, and so has the table", "`prefix`"];
    folder.write("data", "item,price\n1,1\n");
    run("item,price\n1,1\n").fails(1, &clash);
    folder.write("price=2/data", "item,n\n1,1\n");
    folder.infer(&[CSV, JOIN, "dataset.files=price=2"]).fails(1, &clash);
    folder.write("data", "{\"item\": 1, \"price\": 1}\n");
    folder.infer(&["dataset.format=jsonl", JOIN]).fails(1, &clash);

    let slots =
        r#"{ name = "item", type = "id", weighted = true }, { name = "price", type = "float" }"#;
    let weighted = echo(slots, r#""price""#, "item\n1:0.5\n");
    weighted.write("items.csv", "item,price\n1,1\n");
    weighted.infer(&[CSV, JOIN]).fails(2, &["`item` has weights"]);
}

#[test]
fn a_missing_key_keeps_its_place_among_lists_and_a_header_overrides_names() {
    let slots = r#"{ name = "item", type = "skip", separator = "|" },
        { name = "tags", type = "id", separator = "|", default = 0 }"#;
    let folder = echo(slots, r#""tags""#, "item,n\n1|7|2,1\n");
    let join = r#"dataset.joins=[{ files = ["items.csv"], on = "item", key = "item", columns = ["tags"], names = ["item", "tags"] }]"#;
    for table in ["1,3|4\n2,5\n", "tags,item\n3|4,1\n5,2\n"] {
        folder.write("items.csv", table);
        folder.infer(&[CSV, join]).report();
        assert_eq!(folder.dumped_ids("tags"), [[3, 4, 0, 5]], "{table}");
    }
}

#[test]
fn init_reads_times_as_logs_write_them() {
    let folder = Folder::new();
    let config_for = |header: &str, time: &dyn Fn(usize) -> String| {
        let line = |row: usize| format!("{},{},{}\n", row % 2, row % 7, time(row));
        folder.write("log.csv", header.to_owned() + &(0..600).map(line).collect::<String>());
        let config =
            folder.spawn(&["init", "log.csv", "--label", "1"]).finish().printed().to_owned();
        folder.write("run.toml", &config);
        folder.train(&["trainer.overwrite=true"]).report();
        config
    };
    let hours = |row: usize| format!("202403{:02}{:02}", 1 + row / 24, row % 24);
    assert_says(&config_for("click,user,time\n", &hours), &[r#"time_format = "%Y%m%d%H""#]);
    let some_unknown = |row| if row % 200 == 9 { 0 } else { event(row).2 }.to_string();
    assert_says(&config_for("click,user,ts\n", &some_unknown), &[r#"missing = ["0"]"#, "ts_hour"]);
    let texts = |row: usize| format!("2024-03-{:02} {:02}:30:00", 1 + row / 24, row % 24);
    assert_says(&config_for("", &texts), &[r#"format = "csv""#, r#"time = "hour""#]);
}

#[test]
fn init_finds_the_keys_and_proposes_times() {
    let folder = folder();
    let users = (0..7)
        .map(|user| format!("u{user},{},{}\n", ["fr", "de"][user % 2], user % 3))
        .collect::<String>();
    folder.write("users.csv", "name,land,price\n".to_owned() + &users);
    let init = |more: &[&str]| {
        folder
            .spawn(
                &[&["init", "log.csv", "--label", "click", "--join", "items.csv"], more].concat(),
            )
            .finish()
    };
    init(&["--join", "users.csv"])
        .fails(1, &["--join users.csv", "is a duplicate", "if the join is not on `price`"]);
    let config = init(&["--join", "user=users.csv"]).printed().to_owned();
    assert_says(
        &config,
        &[
            r#"on = "item", key = "item" }"#,
            r#"on = "user", key = "name", prefix = "user_" }"#,
            r#"name = "user_land""#,
            r#"column = "ts", time = "hour""#,
            r#"by = "ts""#,
        ],
    );
    folder.write("run.toml", config);
    let outcome = folder.train(&[]);
    assert_eq!(outcome.report()["eval"]["rows"], 60);
    assert_says(&outcome.stderr, &["the latest by `ts`, from 2024-03-04 06:40:00 UTC on"]);
    assert_eq!(predict(&folder, &["out/model", "log.csv"]).printed().lines().count(), 300);
}
