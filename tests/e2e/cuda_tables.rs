//! Tables on the GPUs of the stand-in driver. `tests/cuda/run.sh` runs these.

use oxteam::*;

use crate::cuda::counted;
use crate::support::*;

const THREE_GPUS: &[(&str, &str)] = &[("STANDIN_DEVICES", "3")];

/// Rows with one id that all share, some that are common, and many that come once or twice.
fn many_ids(rows: usize) -> Folder {
    let (folder, mut rng) = (Folder::with_rows(0), fastrand::Rng::with_seed(5));
    let line = |row: usize| {
        let ids = (0..rng.usize(..12)).map(|_| 20_000f64.powf(rng.f64()) as u64 * 0x1_0000_0001);
        let ids: Vec<String> = ids.chain([u64::MAX]).map(|id| id.to_string()).collect();
        format!("1 r{row} 1 {} 2 0.5 0.25 {} {}\n", row % 3 / 2, ids.len(), ids.join(" "))
    };
    folder.write("data.txt", (0..rows).map(line).collect::<String>());
    folder
}

fn trained(folder: &Folder, overrides: &[&str]) -> Weights {
    let run = ["trainer.output=out", "trainer.overwrite=true", "dataset.batch_size=200"];
    folder.train(&[&run, overrides].concat()).report();
    saved_weights(&folder.path("out/model"))
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn every_kind_of_table_learns_as_on_the_cpu_whatever_the_shards_and_the_order_of_threads() {
    let folder = many_ids(3000).with_env(THREE_GPUS);
    let evicting = r#"model.tables=[{ name = "emb", dim = 8, clicks = "click", min_count = 2, memory_gb = 4e-5 }]"#;
    let shrinking = r#"model.tables=[{ name = "emb", dim = 5, clicks = "click", decay = 0.5, min_score = 0.04, shrink_every = 2 }]"#;
    for kind in [
        &[GROWING, "optimizer.lazy=false", "optimizer.type=momentum"][..],
        &[evicting, "optimizer.type=rowwise_adagrad", "optimizer.initial_accumulator=0.1"],
        &[shrinking, "optimizer.initial_accumulator=0.1"],
    ] {
        let with = |device| [kind, &["dataset.readers=1", device]].concat();
        let on_one = trained(&folder, &with("trainer.device=cuda:0"));
        assert_weights_close(&on_one, &trained(&folder, &with("trainer.device=cpu")));
        let reordered = folder.with_env(&[("STANDIN_SEED", "2")]);
        assert!(trained(&reordered, &with("trainer.device=cuda")) == on_one, "{kind:?}");
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn streams_that_add_the_same_ids_at_once_lose_none_and_count_each_show() {
    let folder = many_ids(2000);
    let [gpus, cpu] = ["trainer.device=cuda", "trainer.device=cpu"].map(|device| {
        let table = r#"model.tables=[{ name = "emb", dim = 4, clicks = "click" }]"#;
        let desc = folder.desc(&[device, table, "dataset.readers=6", "trainer.plain_hogwild=true"]);
        let mut trainer = MultiTrainer::builder(desc).build().unwrap();
        trainer.train().unwrap();
        let ids = trainer.root_scope().ids("emb").unwrap();
        (trainer.root_scope().counts("emb", &ids).unwrap(), ids)
    });
    assert!(gpus == cpu && gpus.1.len() > 2000);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn an_index_does_not_grow_with_ids_that_it_already_has() {
    let run = [GROWING, "dataset.readers=16", "trainer.streams=16", "trainer.plain_hogwild=true"];
    let [few, many] = [Folder::with_rows(20_000), many_ids(1000)].map(|folder| {
        let folder = folder.with_env(&[("STANDIN_DEVICES", "1")]);
        counted(&folder, "train", &[&run[..], &["dataset.batch_size=100"]].concat()).1(
            "index_rebuilds",
        )
    });
    assert!(few == 0 && many > 0, "{few} and {many}");
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_table_that_no_gpu_can_hold_is_shared_between_them() {
    let folder = Folder::with_rows(160).with_env(THREE_GPUS);
    let folder = folder.with_env(&[("STANDIN_MEMORY", "120000000")]);
    let large = ["model.tables.emb.rows=6000000", "dataset.readers=3"];
    let on_one = [&large[..], &["trainer.device=cuda:0"]].concat();
    folder.train(&on_one).fails(1, &["table `emb`, of 0.14 GB", "MB free"]);
    let (_, calls) = counted(&folder, "train", &large);
    assert!(calls("kernels_on_2") > 0 && calls("bytes_down") < 100_000);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_budget_that_is_beyond_the_gpus_keeps_its_table_on_the_host() {
    let folder = Folder::with_rows(100);
    for (gb, stays) in [(0.1, false), (4.5, true)] {
        let table = format!(r#"model.tables=[{{ name = "emb", dim = 3, memory_gb = {gb} }}]"#);
        let outcome = folder.train(&[&table]);
        outcome.report();
        assert_eq!(outcome.stderr.contains("table `emb` stays in host memory"), stays);
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn more_tables_than_one_launch_takes_all_learn() {
    let folder = many_ids(400);
    let each = |text: &str| {
        (0..33).map(|n| text.replace('#', &n.to_string())).collect::<Vec<_>>().join(", ")
    };
    let tables = each(r#"{ name = "t#", dim = 4 }"#);
    let layers = each(r#"{ name = "v#", op = "embedding", inputs = ["items"], table = "t#" }"#);
    let config = CONFIG
        .replace(r#"{ name = "emb", dim = 3, rows = 50 }"#, &tables)
        .replace(
            r#"{ name = "vec", op = "embedding", inputs = ["items"], table = "emb" }"#,
            &layers,
        )
        .replace(r#"["vec", "dense"]"#, &format!("[{}]", each(r#""v#""#)));
    folder.write("run.toml", config + "\n");
    let [gpus, cpu] = ["trainer.device=cuda", "trainer.device=cpu"].map(|device| {
        trained(&folder, &[device, "dataset.readers=1", "optimizer.initial_accumulator=0.1"])
    });
    assert_weights_close(&gpus, &cpu);
}
