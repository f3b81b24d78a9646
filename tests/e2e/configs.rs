//! Every file in `configs/`, and the one that `synth` writes. Those that need outside data get
//! generated rows of the same layout.

use fastrand::Rng;

use crate::support::*;

fn criteo_like(rng: &mut Rng) -> String {
    let dense: String = (0..13).map(|_| format!(" {:.6}", rng.f32())).collect();
    let ids: String = (0..26).map(|_| format!(" 1 {}", rng.u32(..=1_000_000))).collect();
    format!("1 {} 1 {} 13{dense}{ids}\n", rng.u32(..), rng.u8(..2))
}

fn traffic_like(rng: &mut Rng) -> String {
    let ids: String = (0..100).map(|_| format!(" 2 {} {}", rng.u64(..), rng.u8(..))).collect();
    format!("1 {} 1 {}{ids}\n", rng.u32(..), rng.u8(..2))
}

fn adult_like(rng: &mut Rng) -> String {
    let cells: String =
        (0..14).map(|_| format!("{}, ", ["?", "39", "Some-college"][rng.usize(..3)])).collect();
    format!("{cells}{}\n", [">50K", "<=50K."][rng.usize(..2)])
}

fn mnist_like(rng: &mut Rng) -> String {
    format!(
        "{}{}\n",
        rng.u8(..10),
        (0..784).map(|_| format!(",{}", rng.u8(..))).collect::<String>()
    )
}

#[test]
fn every_config_runs() {
    for entry in std::fs::read_dir(repository("configs")).unwrap() {
        let path = entry.unwrap().path();
        let Some(name) = path.file_name().unwrap().to_str().unwrap().strip_suffix(".toml") else {
            continue;
        };
        let (folder, mut rng) = (Folder::new(), Rng::with_seed(14));
        let mut generate = |row: fn(&mut Rng) -> String| {
            folder.write("rows", (0..70).map(|_| row(&mut rng)).collect::<String>())
        };
        let (command, overrides, rows): (_, &[&str], _) = match name {
            "quickstart" => ("train", &["trainer.output=out"], 4000),
            "gpu" => ("train", &[], 4000),
            "heter" if device() == "cpu" => ("train", &["model.layers.hidden.device=cpu:1"], 4000),
            "heter" => ("train", &[], 4000),
            "golden-ctr-dnn" => ("train", &[], 311),
            "adult" | "mnist" => {
                generate(if name == "adult" { adult_like } else { mnist_like });
                ("train", &["dataset.files=rows", "eval.files=rows"], 70)
            }
            _ => {
                generate(if name == "bench-traffic" { traffic_like } else { criteo_like });
                match name {
                    "bench-dump" => ("infer", &["dataset.files=rows", "dump.path=dump"], 70),
                    "bench-load" => ("infer", &["dataset.files=rows"], 70),
                    _ => ("train", &["dataset.files=rows"], 70),
                }
            }
        };
        let report = folder.start(command, path.to_str().unwrap(), overrides).finish().report();
        assert_eq!(report["train"]["rows"], rows, "{name}");
    }
}

#[test]
fn the_frappe_recipe_learns_rows_of_its_layout() {
    let (folder, config) = (Folder::new(), repository("configs/recipes/frappe.toml"));
    let header = "label,user,item,daytime,weekday,isweekend,homework,cost,weather,country,city\n";
    let row = |n: usize| format!("{},{},{},1,2,3,4,5,6,7,8\n", n % 2, n % 7, n % 10);
    folder.write("rows", header.to_owned() + &(0..70).map(row).collect::<String>());
    let run =
        ["dataset.files=rows", "eval.files=rows", "trainer.output=out", "dataset.batch_size=10"];
    let report = folder.start("train", config.to_str().unwrap(), &run).finish().report();
    assert!(report["best"]["auc"] == 1.0 && report["stopped_early"] == true, "{report}");
}

#[test]
fn the_beauty_recipe_learns_rows_of_its_layout() {
    let (folder, config) = (Folder::new(), repository("configs/recipes/beauty.toml"));
    let items =
        |user: usize| (user..user + 5).map(|item| format!(" {}", item % 30)).collect::<String>();
    folder
        .write("rows", (0..60).map(|user| format!("{user}{}\n", items(user))).collect::<String>());
    let run =
        ["dataset.files=rows", "trainer.output=out", "dataset.batch_size=32", "trainer.epochs=4"];
    let run = [&run[..], &["dataset.readers=1"]].concat();
    let report = folder.start("train", config.to_str().unwrap(), &run).finish().report();
    assert!(
        report["test"]["rows"] == 60 && report["test"]["recall@10"].as_f64() > Some(0.9),
        "{report}"
    );
}

#[test]
fn the_quickstart_learns_and_shows_its_metrics_and_dump() {
    let config = repository("configs/quickstart.toml");
    let outcome = Folder::new()
        .spawn(&["train", config.to_str().unwrap(), "--set", "trainer.output=out"])
        .finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert_says(&outcome.stdout, &["eval   400 rows", "4000 lines in out/dump", "\tpred:1:"]);
    let auc = outcome
        .stdout
        .lines()
        .find(|line| line.starts_with("eval"))
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap();
    assert!(auc.parse::<f64>().unwrap() > 0.72, "{auc}");
}

#[test]
fn the_doctor_trains_on_the_cpu() {
    let outcome = Folder::new().spawn(&["doctor"]).finish();
    assert_says(&outcome.stdout, &["core(s) available", "8 readers trained on 16000 rows"]);
}

#[test]
fn synth_writes_repeatable_data_that_its_config_learns() {
    let folder = Folder::new();
    for (dir, seed) in [("a", "1"), ("b", "1"), ("c", "2")] {
        assert_eq!(
            folder.spawn(&["synth", dir, "--rows", "20001", "--seed", seed]).finish().code,
            Some(0)
        );
    }
    let [a, b, c] = ["a", "b", "c"].map(|dir| folder.read(&format!("{dir}/train/part-00003")));
    assert!(a == b && a != c);
    let trained = folder.start("train", "a/train.toml", &[]).finish().report();
    assert_eq!(trained["dump_lines"], 20_001);
    assert!(trained["eval"]["auc"].as_f64().unwrap() > 0.74, "{trained}");
    assert_eq!(
        folder.start("infer", "a/train.toml", &[]).finish().report()["eval"],
        trained["eval"]
    );
}

#[test]
fn shells_and_editors_can_learn_the_commands_and_keys() {
    let folder = Folder::new();
    assert_says(
        folder.spawn(&["completions", "bash"]).finish().printed(),
        &["importance", "--resume", "complete -F"],
    );
    let schema: serde_json::Value =
        serde_json::from_str(folder.spawn(&["schema"]).finish().printed()).unwrap();
    let dataset = &schema["definitions"]["DatasetDesc"];
    assert_eq!(
        (&dataset["additionalProperties"], &dataset["properties"]["batch_size"]["default"]),
        (&false.into(), &256.into())
    );
    assert_eq!(
        schema["definitions"]["LayerDesc"]["required"],
        serde_json::json!(["name", "op", "inputs"])
    );
    let property = |of: &str, name: &str| &schema["definitions"][of]["properties"][name];
    assert!(property("LayerDesc", "op")["examples"].as_array().unwrap().contains(&"linear".into()));
    assert_eq!(property("SlotDesc", "default")["type"], serde_json::json!(["string", "number"]));
}
