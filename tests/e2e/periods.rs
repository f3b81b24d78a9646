//! A log that arrives in periods, for the tests of following, publishing and serving.

use std::process::Command;

use oxteam::*;
use serde_json::{Value, json};

use crate::support::*;

pub const ROWS: usize = 200;
pub const HEADER: &str = "id,click,user,item,price,tags\n";

const RUN: &str = r#"
trainer = { output = "out" }
follow = { poll_seconds = 0.01, gate = { metric = "auc", min = 0.7 } }
optimizer = { type = "adagrad", learning_rate = 0.3 }
dump = { fields = ["pred"] }

[dataset]
files = ["logs"]
format = "csv"
batch_size = 8
readers = 1
ins_id = "id"
slots = [
  { name = "click", type = "label" },
  { name = "user", type = "category", width = 1 },
  { name = "item", type = "category", width = 1 },
  { name = "price", type = "float", default = 0.5 },
  { name = "tags", type = "category", separator = "|" },
]

[model]
loss = "loss"
outputs = ["pred"]
tables = [{ name = "users", dim = 6 }, { name = "items", dim = 1 }, { name = "words", dim = 2, rows = 40 }]
layers = [
  { name = "u", op = "embedding", inputs = ["user"], table = "users" },
  { name = "i", op = "embedding", inputs = ["item"], table = "items" },
  { name = "t", op = "embedding", inputs = ["tags"], table = "words" },
  { name = "rest", op = "concat", inputs = ["u", "t", "price"] },
  { name = "deep", op = "linear", inputs = ["rest"], units = 1 },
  { name = "logit", op = "add", inputs = ["i", "deep"] },
  { name = "pred", op = "sigmoid", inputs = ["logit"] },
  { name = "loss", op = "sigmoid_cross_entropy", inputs = ["logit", "click"] },
]
metrics = [{ name = "auc", op = "auc", inputs = ["pred", "click"] }]
"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Good,
    /// One label in five is wrong.
    Noisy,
    Flipped,
    /// Prices are in another unit.
    Rescaled,
    /// Its last line is no row.
    Broken,
}

pub fn name_of(period: usize) -> String {
    format!("{period:03}")
}

/// Even items are clicked. Users come and go, a few in each period.
pub fn rows_of(period: usize, kind: Kind) -> String {
    let mut rng = fastrand::Rng::with_seed(period as u64);
    let row = |row: usize| {
        let (user, item, price) = (3 * period + rng.usize(..60), rng.u8(..10), rng.f32());
        let is_wrong = kind == Kind::Flipped || (kind == Kind::Noisy && row.is_multiple_of(5));
        let tags = Vec::from_iter((0..rng.u8(..3)).map(|_| format!("t{}", rng.u8(..50))));
        let price = if kind == Kind::Rescaled { 1000.0 * price } else { price };
        format!(
            "p{period}-{row},{},u{user},i{item},{price},{}\n",
            u8::from((item % 2 == 0) != is_wrong),
            tags.join("|")
        )
    };
    (0..ROWS).map(row).collect::<String>()
        + if kind == Kind::Broken { "p,maybe,u1,i1,1,\n" } else { "" }
}

/// A row for each user whom the first periods have, as `Predictor` takes them.
pub fn probes() -> Vec<Row> {
    let row = |n: usize| {
        Row::new()
            .texts([format!("u{n}")])
            .texts([format!("i{}", n % 10)])
            .floats([0.25])
            .texts([format!("t{}", n % 50)])
    };
    (0..150).map(row).collect()
}

/// The same rows for `/predict`.
pub fn probe_request() -> String {
    let row = |n: usize| json!({ "user": format!("u{n}"), "item": format!("i{}", n % 10), "tags": format!("t{}", n % 50) });
    json!({ "price": 0.25, "rows": Vec::from_iter((0..150).map(row)) }).to_string()
}

pub fn probe_scores(predictor: &Predictor) -> Vec<f32> {
    predictor.predict(&probes()).unwrap()[0].floats().to_vec()
}

pub fn follow_arguments(overrides: &[&str]) -> Vec<String> {
    [run_arguments("train", "run.toml", overrides), vec!["--follow".to_owned()]].concat()
}

impl Folder {
    /// With the config as `run.toml`, and a finished period of each kind, numbered from 0.
    pub fn with_periods(kinds: &[Kind]) -> Self {
        let folder = Self::new();
        folder.write("run.toml", RUN);
        std::fs::create_dir(folder.path("logs")).unwrap();
        kinds.iter().enumerate().for_each(|(period, kind)| folder.add_period(period, *kind));
        folder
    }

    pub fn add_period(&self, period: usize, kind: Kind) {
        let name = name_of(period);
        self.write(&format!("logs/{name}/rows.csv"), format!("{HEADER}{}", rows_of(period, kind)));
        self.write(&format!("logs/{name}/_SUCCESS"), "");
    }

    pub fn start_following(&self, overrides: &[&str]) -> Running {
        self.launch(Command::new(OXTEAM), &follow_arguments(overrides))
    }

    /// Follows until no period is left.
    pub fn follow(&self, overrides: &[&str]) -> Outcome {
        self.start_following(&[&["follow.idle_seconds=0"], overrides].concat()).finish()
    }

    /// The description that `follow` runs, for the library.
    pub fn follow_desc(&self, overrides: &[&str]) -> TrainerDesc {
        self.desc(&[&["follow.idle_seconds=0"], overrides].concat())
    }

    pub fn published_scores(&self) -> Vec<f32> {
        probe_scores(&Predictor::load(self.path("out/published")).unwrap())
    }

    /// Inverts the last byte of a file.
    pub fn damage(&self, name: &str) {
        let mut bytes = std::fs::read(self.path(name)).unwrap();
        *bytes.last_mut().unwrap() ^= 0xff;
        self.write(name, bytes);
    }

    pub fn copy(&self, from: &str, to: &str) {
        assert!(
            Command::new("cp")
                .arg("-R")
                .args([self.path(from), self.path(to)])
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Outcome {
    /// The periods of a run that did not fail otherwise, as in `000 -001`, where `-` marks one that was set aside.
    #[track_caller]
    pub fn periods(&self) -> String {
        let show = |line: &str| {
            let period: Value = serde_json::from_str(line).unwrap();
            format!(
                "{}{}",
                if period["outcome"] == "trained" { "" } else { "-" },
                period["period"].as_str().unwrap()
            )
        };
        let periods = Vec::from_iter(self.stdout.lines().map(show));
        if self.code != Some(1)
            || !self.stderr.contains("every period was set aside")
            || periods.iter().any(|it| !it.starts_with('-'))
        {
            self.printed();
        }
        periods.join(" ")
    }
}
