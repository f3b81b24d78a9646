//! PaddlePaddle's own outputs. `OXTEAM_GOLDEN_DIR` names cases made with another seed.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use oxteam::*;
use serde_json::Value;

use crate::support::{Folder, OXTEAM, Outcome, device, repository, run_arguments};

const TOLERANCE: f64 = 1e-5;

fn golden(path: &str) -> PathBuf {
    std::env::var_os("OXTEAM_GOLDEN_DIR")
        .map_or_else(|| repository("tests/golden"), PathBuf::from)
        .join(path)
}

fn json(path: &str) -> Value {
    serde_json::from_slice(&fs::read(golden(path)).unwrap()).unwrap()
}

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap_or_default()
}

fn dataset(name: &str) -> DatasetDesc {
    let case = json(&format!("{name}/case.json"));
    let slots = case["slots"].as_array().unwrap().iter().map(|slot| {
        let kind = if slot["type"] == "float" { SlotType::Float } else { SlotType::Id };
        let desc = SlotDesc::new(slot["name"].as_str().unwrap(), kind);
        if slot["dense"] == true {
            desc.shape(list(&slot["shape"]))
        } else {
            desc.width(Width::Any)
        }
    });
    let (options, in_memory) = (&case["dataset"], case["dataset"]["kind"] == "InMemoryDataset");
    DatasetDesc::new(slots)
        .files(list::<String>(&options["files"]).iter().map(|file| golden(name).join(file)))
        .batch_size(options["batch_size"].as_u64().unwrap() as usize)
        .readers(1)
        .ins_id(options["parse_ins_id"] == true)
        .content(options["parse_content"] == true)
        .in_memory(in_memory)
        .drop_zeros(in_memory)
}

/// Each of a case's dumps that is a target: its folder, and Paddle's options as ours.
fn dumps(name: &str) -> Vec<(String, DumpDesc)> {
    let case = json(&format!("{name}/case.json"));
    let others = list::<Value>(&case["other_runs"])
        .into_iter()
        .map(|run| (run["dump_dir"].as_str().unwrap().to_owned(), run["trainer"].clone()));
    // Paddle's sampling by position restarts on every batch, which is a defect.
    let runs = [("dump".to_owned(), case["trainer"].clone())]
        .into_iter()
        .chain(others)
        .filter(|(folder, _)| folder != "dump-by-position");
    let translate = |(folder, options): (String, Value)| {
        let mut dump = DumpDesc::new(list::<String>(&options["dump_fields"]))
            .params(list::<String>(&options["dump_param"]));
        if options["random_with_lineid"] == true {
            dump =
                dump.sample(DumpSample::InsId).interval(options["dump_interval"].as_u64().unwrap());
        }
        if options["is_dump_in_simple_mode"] == true {
            dump = dump
                .format(DumpFormat::Simple)
                .decimals(options["dump_num_decimals"].as_u64().unwrap_or(9) as usize);
        }
        (format!("{name}/{folder}/part-000-00000"), dump)
    };
    runs.map(translate).collect()
}

#[test]
fn dumps_of_slots_match_byte_for_byte() {
    let mut compared = 0;
    for name in ["dump-format", "dump-format-queue", "dump-sampled", "dump-simple"] {
        for (expected, dump) in dumps(name) {
            // Several workers give the same bytes when the dump is ordered.
            for (readers, ordered) in [(1, false), (3, true)] {
                let folder = Folder::new();
                let desc = TrainerDesc::new(dataset(name).readers(readers))
                    .trainer(TrainerOptions::default().device(device()))
                    .dump(dump.clone().path(folder.path("dump")).ordered(ordered));
                MultiTrainer::new(desc).unwrap().infer().unwrap();
                assert_eq!(
                    folder.read("dump/part-000-00000"),
                    fs::read_to_string(golden(&expected)).unwrap(),
                    "{expected}"
                );
            }
            compared += 1;
        }
    }
    assert_eq!(compared, 6);
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= TOLERANCE, "{what}: {found} against {expected}");
    }
}

fn tensors(path: PathBuf) -> Vec<(String, Vec<usize>, Vec<f64>)> {
    let bytes = fs::read(path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let floats = |data: &[u8]| {
        data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes).into()).collect()
    };
    let mut tensors: Vec<_> = file
        .iter()
        .map(|(name, view)| (name.to_owned(), view.shape().to_vec(), floats(view.data())))
        .collect();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    tensors
}

/// Trains a case, checks its losses and saved weights, and returns our dump and Paddle's.
fn train(name: &str, model: &ModelDesc, worker: &str) -> Vec<(String, String)> {
    let constants = json(&format!("{name}/case.json"))["optimizer"].clone();
    let kind = serde_json::from_value(constants["type"].clone()).unwrap();
    let optimizer = OptimizerDesc::new(kind, constants["learning_rate"].as_f64().unwrap())
        .lazy(constants["lazy_mode"] != false);
    let run = |(expected, dump): (String, DumpDesc)| {
        let folder = Folder::new();
        let options = TrainerOptions::default()
            .device(device())
            .worker(worker)
            .batches_per_step(1)
            .init_from(golden(name).join("init.safetensors"))
            .output(folder.path("out"));
        let desc = TrainerDesc::new(dataset(name))
            .trainer(options)
            .model(model.clone())
            .optimizer(optimizer.clone())
            .dump(dump);
        let losses = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&losses);
        let record = move |event: &BatchEvent<'_>| {
            seen.lock().unwrap().extend(event.loss);
            Ok(())
        };
        MultiTrainer::builder(desc).on_batch(record).build().unwrap().train().unwrap();

        assert_near(
            &losses.lock().unwrap(),
            &list(&json(&format!("{name}/losses.json"))),
            "losses",
        );
        assert_final_weights(&folder, name);
        (folder.read("out/dump/part-000-00000"), fs::read_to_string(golden(&expected)).unwrap())
    };
    dumps(name).into_iter().map(run).collect()
}

fn assert_final_weights(folder: &Folder, name: &str) {
    let ours = tensors(folder.path("out/model/weights.safetensors"));
    let paddles = tensors(golden(name).join("final.safetensors"));
    assert_eq!(ours.len(), paddles.len());
    for (ours, paddles) in ours.iter().zip(&paddles) {
        assert_eq!((&ours.0, &ours.1), (&paddles.0, &paddles.1));
        assert_near(&ours.2, &paddles.2, &ours.0);
    }
}

/// Has `launch` run the binary on `ctr-dnn-sgd` in three stages, and checks the weights and the dump.
pub fn assert_split_golden(stages: &str, launch: impl FnOnce(&Folder, &[String]) -> Outcome) {
    let (folder, config) = (Folder::new(), repository("configs/golden-ctr-dnn.toml"));
    let middle = if device() == "cpu" { "cpu:1" } else { "cuda" };
    let overrides = [
        &format!("model.layers.fc1.device={middle}"),
        &format!("model.layers.fc2.device={middle}"),
        &format!("trainer.stages={stages}"),
        "trainer.device=cpu",
        "trainer.worker=heter",
        "trainer.batches_per_step=1",
        "trainer.output=out",
    ];
    let arguments = run_arguments("train", config.to_str().unwrap(), &overrides);
    assert_eq!(launch(&folder, &arguments).report()["dump_lines"], 311);
    assert_final_weights(&folder, "ctr-dnn-sgd");
    let paddles = fs::read_to_string(golden("ctr-dnn-sgd/dump/part-000-00000")).unwrap();
    assert_dumps_near(&[(folder.read("out/dump/part-000-00000"), paddles)]);
}

#[test]
fn the_click_model_matches_in_three_stages() {
    assert_split_golden("[]", |folder, arguments| {
        folder.launch(Command::new(OXTEAM), arguments).finish()
    });
}

fn assert_dumps_near(dumps: &[(String, String)]) {
    assert!(!dumps.is_empty());
    for (ours, paddles) in dumps {
        let tokens =
            |text: &str| text.split(['\t', '\n', ':', ',']).map(str::to_owned).collect::<Vec<_>>();
        assert_eq!(tokens(ours).len(), tokens(paddles).len());
        for (ours, paddles) in
            tokens(ours).iter().zip(&tokens(paddles)).filter(|(ours, paddles)| ours != paddles)
        {
            assert_near(&[ours.parse().unwrap()], &[paddles.parse().unwrap()], "a dumped value");
        }
    }
}

#[test]
fn parameter_dumps_match_byte_for_byte() {
    let model = ModelDesc::new([
        LayerDesc::new("fc", "linear", ["x"]).with("units", 1),
        LayerDesc::new("pred", "add", ["fc"]),
        LayerDesc::new("loss", "mse", ["pred", "y"]),
    ]);
    for worker in ["hogwild", "sync"] {
        let dumps = train("dump-param", &model.clone().loss("loss"), worker);
        assert_eq!(dumps.len(), 2);
        dumps.iter().for_each(|(ours, paddles)| assert_eq!(ours, paddles));
    }
}

#[test]
fn click_models_match_for_each_optimizer() {
    let model =
        TrainerDesc::from_file(repository("configs/golden-ctr-dnn.toml")).unwrap().model.unwrap();
    for name in ["ctr-dnn-sgd", "ctr-dnn-adagrad", "ctr-dnn-adam"] {
        for worker in ["hogwild", "sync"] {
            assert_dumps_near(&train(name, &model, worker));
        }
    }
}

#[test]
fn lenet_matches() {
    let fewer_filters = ["model.layers.conv1.filters=4", "model.layers.conv2.filters=8"];
    let model = TrainerDesc::from_file_with(repository("configs/mnist.toml"), fewer_filters)
        .unwrap()
        .model
        .unwrap();
    assert_dumps_near(&train("lenet-momentum", &model, "hogwild"));
}

#[test]
fn part_files_have_paddles_names() {
    let mut compared = 0;
    for row in json("part-files/table.json")["rows"].as_array().unwrap() {
        // Paddle loses or misnames the dump when one of these is unset.
        let [Some(files), Some(size), Some(rank)] =
            ["dump_file_num", "mpi_size", "mpi_rank"].map(|key| row[key].as_u64())
        else {
            continue;
        };
        let folder = Folder::with_rows(10);
        let mut overrides = vec![
            format!("dump.file_num={files}"),
            format!("trainer.mpi_size={size}"),
            format!("trainer.mpi_rank={rank}"),
        ];
        overrides.extend(
            row["user_define_dump_filename"].as_str().map(|name| format!("dump.filename={name}")),
        );
        folder.train(&overrides.iter().map(String::as_str).collect::<Vec<_>>()).report();
        assert_eq!(
            folder.list("dump"),
            [vec![format!("_SUCCESS-{rank:03}")], list(&row["files"])].concat()
        );
        assert_eq!(folder.dump().len(), row["lines_written"]);
        compared += 1;
    }
    assert_eq!(compared, 14);
}
