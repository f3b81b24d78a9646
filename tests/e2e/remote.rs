//! Outputs on another system. Its commands keep the files in the folder `store`.

use std::fs;

use oxteam::*;

use crate::http::Server;
use crate::launchers::on_threads;
use crate::periods::{Kind::*, *};
use crate::support::*;

/// A write to a path that matches the pattern in `stall` stops halfway, and one that matches `fail`
/// fails once.
const COMMANDS: [&str; 4] = [
    r#"storage.schemes.far.read=cat "store/${1#far://b/}""#,
    r#"storage.schemes.far.list=d="store/${1#far://b/}"; if [ -d "$d" ]; then cd "$d"; find . -type f; fi"#,
    r#"storage.schemes.far.write=f="store/${1#far://b/}"; mkdir -p "${f%/*}"
       case $1 in $(cat stall 2> /dev/null)) head -c 9 > "$f"; rm stall; sleep 600;; esac
       case $1 in $(cat fail 2> /dev/null)) rm fail; echo busy >&2; exit 7;; esac
       cat > "$f""#,
    r#"storage.schemes.far.remove=f="store/${1#far://b/}"; rm "$f"; rmdir --ignore-fail-on-non-empty "${f%/*}""#,
];
const OUTPUT: &str = "trainer.output=far://b/run $(x)";
const STORED: &str = "store/run $(x)";

/// A run that repeats bit for bit, with several checkpoints and two bad rows.
pub const STEADY: [&str; 9] = [
    GROWING,
    "trainer.worker=sync",
    "trainer.batches_per_step=2",
    "trainer.resume=true",
    "checkpoint.every_batches=8",
    "checkpoint.keep=2",
    "checkpoint.deltas=1",
    "dump.ordered=true",
    "dataset.on_bad_row=skip",
];

/// Its dump goes to the output folder, and its `TMPDIR` is `tmp`.
pub fn steady_folder() -> Folder {
    let folder = Folder::new();
    folder.write("run.toml", CONFIG.replace("path = \"dump\"", ""));
    folder.write("data.txt", format!("{}bad\n{}worse\n{}", lines(0..9), lines(9..600), line(600)));
    with_own_temp(folder)
}

pub fn with_own_temp(folder: Folder) -> Folder {
    fs::create_dir(folder.path("tmp")).unwrap();
    folder.with_env(&[("TMPDIR", "tmp")])
}

fn far<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&COMMANDS[..], &[OUTPUT], more].concat()
}

fn steady<'a>(more: &[&'a str]) -> Vec<&'a str> {
    far(&[&STEADY, more].concat())
}

fn command(folder: &Folder, words: &[&str]) -> Outcome {
    let sets = COMMANDS.into_iter().flat_map(|change| ["--set", change]);
    folder.spawn(&Vec::from_iter(words.iter().copied().chain(sets))).finish()
}

fn kill_while_writing(folder: &Folder, pattern: &str, overrides: &[&str]) {
    let stall = folder.write("stall", pattern);
    let mut running = folder.start("train", "run.toml", overrides);
    wait_until("the stall", || !stall.exists() || running.has_ended());
    assert_eq!(running.signal("KILL").code, None);
}

/// The pieces of a dump's first file, joined.
fn joined(folder: &Folder, dump: &str) -> Vec<u8> {
    let names = folder.list(dump).into_iter().filter(|name| name.starts_with("part-000-00000"));
    names.flat_map(|name| fs::read(folder.path(dump).join(name)).unwrap()).collect()
}

#[test]
fn a_run_that_is_killed_in_its_uploads_ends_as_a_local_one_does() {
    let folder = steady_folder();
    let expected = folder.train(&[&STEADY[..], &["trainer.output=out"]].concat()).report();
    kill_while_writing(&folder, "*000002/weights*", &steady(&[]));
    let checkpoints = "far://b/run $(x)/checkpoints";
    assert_says(command(&folder, &["inspect", checkpoints]).printed(), &["checkpoint-000001:"]);
    for pattern in ["*000003/manifest.json", "*/part-000-00000.00003", "*/model/weights*"] {
        kill_while_writing(&folder, pattern, &steady(&[]));
    }
    folder.write("fail", "*/model/weights*");
    let outcome = folder.train(&steady(&[]));
    assert_says(&outcome.stderr, &["resuming from far://b/run", "busy; trying again"]);
    let report = outcome.report();
    for key in ["rows_used", "rows_skipped", "dump_lines", "train"] {
        assert_eq!(report[key], expected[key], "{key}");
    }
    let summary = Vec::from_iter(steady(&[]).into_iter().flat_map(|change| ["--set", change]));
    let summary = folder.spawn(&[&["train", "run.toml"], &summary[..]].concat()).finish();
    assert_says(
        summary.printed(),
        &["far://b/run $(x)/rejects.tsv", "far://b/run $(x)/report.html"],
    );
    let stored = |name: &str| format!("{STORED}/{name}");
    assert!(
        saved_weights(&folder.path(&stored("model"))) == saved_weights(&folder.path("out/model"))
    );
    assert!(joined(&folder, &stored("dump")) == joined(&folder, "out/dump"));
    assert!(
        diff_dumps(folder.path(&stored("dump")), folder.path("out/dump"), 0.0).unwrap().is_none()
    );
    assert_eq!(folder.read(&stored("rejects.tsv")), folder.read("out/rejects.tsv"));
    let records = |path: &str| folder.read(path).lines().count();
    assert_eq!(records(&stored("metrics.jsonl")), records("out/metrics.jsonl"));
    assert!(folder.path(&stored("report.html")).exists());
    let kept = folder.list(&stored("checkpoints"));
    assert!(!kept.contains(&"checkpoint-000001".to_owned()), "{kept:?}");
    assert_eq!(folder.list("tmp"), [""; 0]);
}

#[test]
fn every_reader_takes_a_remote_model_and_a_kill_never_leaves_none() {
    let folder = with_own_temp(Folder::with_rows(100));
    let one_reader = ["dataset.readers=1", "checkpoint.deltas=3"];
    let _ = folder.train(&far(&one_reader)).report();
    let (model, local) = ("far://b/run $(x)/model/", &format!("{STORED}/model"));
    let predict =
        |model: &str| command(&folder, &["predict", model, "data.txt"]).printed().to_owned();
    let first = predict(local);
    assert_eq!(predict(model), first);
    assert_eq!(predict("far://b/run $(x)/checkpoints"), first);
    command(&folder, &["export", model, "--format", "model", "-o", "copy"]).printed();
    assert_eq!(predict("copy"), first);
    assert_eq!(folder.infer(&far(&[])).report()["rows_used"], 100);
    assert!(folder.path(&format!("{STORED}/infer-config.toml")).exists());
    command(&folder, &["inspect", "far://b/run $(x)"])
        .fails(2, &["did you mean far://b/run $(x)/model"]);

    // A base in another folder could be pruned at any time, so the first checkpoint is a full one.
    for (output, stored) in [("far://b/next", "store/next"), ("next", "next")] {
        let next =
            ["trainer.init_from=far://b/run $(x)/checkpoints", &format!("trainer.output={output}")];
        let outcome = folder.train(&far(&[one_reader, next].concat()));
        assert_says(&outcome.stderr, &["and the optimizer at step 7"]);
        let page = command(&folder, &["inspect", &format!("{stored}/checkpoints")]);
        assert_says(page.printed(), &[": a checkpoint"]);
    }

    folder.train(&far(&[])).fails(2, &["holds an earlier run's checkpoints", "--overwrite"]);
    let again = far(&["trainer.overwrite=true", "trainer.seed=5", "dataset.readers=1"]);
    kill_while_writing(&folder, "*/model/.new/weights*", &again);
    assert_eq!(predict(model), first);
    kill_while_writing(&folder, "*/model/weights*", &again);
    let second = predict(model);
    assert_ne!(second, first);
    let _ = folder.train(&again).report();
    assert_eq!(predict(local), second);
    assert_eq!(folder.list(local), folder.list("copy"));
}

#[test]
fn the_best_model_is_kept_there_and_found_again() {
    let folder = steady_folder();
    let stops =
        ["eval.holdout=0.2", "eval.patience=2", "dump.epochs=all", "checkpoint.every_batches=40"];
    let local = [&STEADY[..], &stops, &["trainer.output=out", "trainer.epochs=3"]].concat();
    let _ = folder.train(&local).report();
    for epochs in ["trainer.epochs=2", "trainer.epochs=3"] {
        let outcome = folder.train(&steady(&[&stops[..], &[epochs]].concat()));
        assert!(outcome.code == Some(0) && !outcome.stderr.contains("is gone"), "{outcome:?}");
    }
    let stored = format!("{STORED}/model");
    assert_eq!(folder.list(&stored), folder.list("out/model"));
    assert!(saved_weights(&folder.path(&stored)) == saved_weights(&folder.path("out/model")));
}

#[test]
fn a_store_that_fails_is_not_taken_for_damage() {
    let folder = steady_folder();
    let _ = folder.train(&steady(&["checkpoint.deltas=0"])).report();
    let down = r#"storage.schemes.far.read=case $1 in *weights*) exit 9;; esac; cat "store/${1#far://b/}""#;
    folder.train(&steady(&[down])).fails(1, &["cannot resume", "exit status: 9"]);
    let newest = format!("{STORED}/checkpoints/checkpoint-000005");
    assert!(!folder.path(&newest).join("damaged").exists());

    fs::remove_file(folder.path(&newest).join("weights.safetensors")).unwrap();
    let piece = folder.path(&format!("{STORED}/dump/part-000-00000.00001"));
    fs::rename(&piece, folder.path("piece")).unwrap();
    folder
        .train(&steady(&[]))
        .fails(1, &["weights.safetensors is missing", "00001 has lost lines"]);
    fs::rename(folder.path("piece"), piece).unwrap();
    let outcome = folder.train(&steady(&[]));
    assert_says(&outcome.stderr, &["resuming from far://b/run $(x)/checkpoints/checkpoint-000004"]);
    assert_eq!(outcome.report()["dump_lines"], 601);
    assert_says(&outcome.stderr, &["saved far://b/run $(x)/checkpoints/checkpoint-000006"]);
}

#[test]
fn what_cannot_work_is_refused_before_the_run() {
    let folder = steady_folder();
    folder.train(&[OUTPUT, COMMANDS[0]]).fails(2, &["trainer.output", "storage.schemes.far.write"]);
    let stream = far(&["dataset.files=-", "follow.period_rows=10"]);
    folder.start_following(&stream).finish().fails(2, &["trainer.output", "standard input"]);
    folder.train(&far(&["dump.append=true"])).fails(2, &["dump.append"]);
    command(&folder, &["tune", "run.toml", "--set", OUTPUT, "--set", "eval.holdout=0.2"])
        .fails(2, &["trainer.output", "on this machine"]);
    folder
        .spawn(&["inspect", "x", "--set", "dataset.readers=1"])
        .finish()
        .fails(2, &["only keys of storage"]);
    folder.write(&format!("{STORED}/model/notes.txt"), "mine");
    folder.train(&far(&[])).fails(2, &["notes.txt", "would be lost"]);

    let _ = folder.train(&[&STEADY[..], &["trainer.output=out"]].concat()).report();
    command(&folder, &["export", "out/model", "-o", "far://b/x"]).fails(2, &["another system"]);
    folder
        .train(&steady(&["trainer.output=out", "dump.path=far://b/dump"]))
        .fails(2, &["dump.path", "cannot move"]);
}

/// The same store for the library, whose working folder is another.
fn library_desc(folder: &Folder, store: &tempfile::TempDir, more: &[&str]) -> TrainerDesc {
    let commands = COMMANDS.map(|it| it.replace("store/", &format!("{}/", store.path().display())));
    folder.desc(&[&commands.each_ref().map(String::as_str)[..], &[OUTPUT], more].concat())
}

#[test]
fn the_later_of_two_runs_in_one_folder_wins() {
    let (folder, store) = (steady_folder(), tempfile::tempdir().unwrap());
    let desc = library_desc(&folder, &store, &["dataset.on_bad_row=skip", "trainer.seed=1"]);
    let (dump, other_seed) = (store.path().join("run $(x)/dump"), ["dataset.on_bad_row=skip"]);
    let mut later = MultiTrainer::new(library_desc(&folder, &store, &other_seed)).unwrap();
    let (marker, kept) =
        (dump.join("_SUCCESS-000"), std::sync::Arc::new(std::sync::OnceLock::new()));
    let (seen, path) = (kept.clone(), marker.clone());
    let earlier = MultiTrainer::builder(desc)
        .on_epoch(move |_| later.train().map(|_| _ = seen.set(fs::read(&path).unwrap())));
    let error = earlier.build().unwrap().train().unwrap_err();
    assert_says(&error.to_string(), &["another run has taken over far://b/run"]);
    SavedModel::open(store.path().join("run $(x)/model")).unwrap().verify().unwrap();
    assert_eq!(Some(&fs::read(marker).unwrap()), kept.get());
}

#[test]
fn a_run_does_not_go_on_from_a_checkpoint_that_another_has_passed_meanwhile() {
    let (folder, store) = (steady_folder(), tempfile::tempdir().unwrap());
    let users = store.path().join("run $(x)/checkpoints/checkpoint-000001.export/model.onnx");
    fs::create_dir_all(users.parent().unwrap()).and_then(|()| fs::write(&users, "")).unwrap();
    let trainer = |epochs| {
        MultiTrainer::new(library_desc(&folder, &store, &[&STEADY[..], &[epochs]].concat()))
            .unwrap()
    };
    trainer("trainer.epochs=1").train().unwrap();
    let mut late = trainer("trainer.epochs=3");
    trainer("trainer.epochs=2").train().unwrap();
    assert_says(&late.train().unwrap_err().to_string(), &["while this one was starting"]);
    assert_eq!(trainer("trainer.epochs=3").train().unwrap().rows_used, 3 * 601);
    assert!(users.exists());
}

#[test]
fn a_file_that_only_looks_like_a_piece_stays_in_a_local_dump() {
    let folder = Folder::with_rows(50);
    let users = folder.write("dump/part-000-00000.20261231", "mine");
    folder.train(&[]).report();
    assert!(users.exists());
}

/// Version 1 of a dump in pieces, and of a checkpoint in which each rank has a place of its own.
/// The job failed as it saved its third checkpoint. Never regenerate it.
#[test]
fn a_stored_downpour_job_goes_on_with_its_dump() {
    let folder = Folder::new();
    folder.copy(repository("tests/fixtures/remote-v1/.").to_str().unwrap(), ".");
    let store = tempfile::tempdir().unwrap();
    folder.copy("store/.", store.path().to_str().unwrap());
    let desc = library_desc(&folder, &store, &["trainer.output=far://b/run"]);
    let (dump, piece) = (store.path().join("run/dump"), "part-001-00000.00001");
    let kept = fs::read(dump.join(piece)).unwrap();
    let reports = on_threads(2, move |cluster| {
        MultiTrainer::builder(desc.clone()).cluster(&cluster).build()?.train()
    });
    assert!(reports.into_iter().all(|report| report.unwrap().rows_used == 48));
    assert_eq!(fs::read(dump.join(piece)).unwrap(), kept);
    let lines = DumpReader::open(dump).unwrap();
    let mut ids = Vec::from_iter(lines.map(|line| line.unwrap().ins_id().to_owned()));
    ids.sort();
    assert_eq!(ids, ins_ids(0..48));
}

#[test]
fn a_job_resumes_its_dump_on_another_number_of_ranks() {
    let (folder, store) = (steady_folder(), tempfile::tempdir().unwrap());
    let more = [
        "trainer.batches_per_step=6",
        // NCCL needs a GPU for each rank, and the stand-in has two.
        "trainer.nccl=false",
        "dataset.shard=batches",
        "dump.file_num=4",
        "dump.converter=gzip",
    ];
    let desc = library_desc(&folder, &store, &[&STEADY[..], &more].concat());
    for (ranks, fails_at) in [(2, 9), (3, 6), (1, usize::MAX)] {
        let desc = desc.clone();
        let outcomes = on_threads(ranks, move |cluster| {
            let seen = std::sync::atomic::AtomicUsize::new(0);
            let builder =
                MultiTrainer::builder(desc.clone()).cluster(&cluster).on_batch(move |_| {
                    let count = seen.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                    if count < fails_at { Ok(()) } else { Err(Error::other("lost")) }
                });
            builder.build()?.train()
        });
        let ends =
            |it: &Result<Report>| it.as_ref().is_err_and(|it| it.to_string().contains("lost"));
        assert!(
            outcomes.iter().all(|it| if ranks == 1 { it.is_ok() } else { ends(it) }),
            "{outcomes:?}"
        );
    }
    let dump = store.path().join("run $(x)/dump");
    assert!(dump.join("part-002-00000").exists());
    let lines = DumpReader::open(dump).unwrap().map(|line| line.unwrap().ins_id().to_owned());
    let mut ids = Vec::from_iter(lines);
    ids.sort();
    assert_eq!(ids, ins_ids(0..601));
}

#[test]
fn periods_are_published_steered_and_served_there() {
    let kinds = [Good, Good, Flipped, Good];
    let (folder, local) =
        (with_own_temp(Folder::with_periods(&kinds)), Folder::with_periods(&kinds));
    let pruned = ["follow.keep_dumps=2", "follow.publish.keep=2", "follow.publish.full_every=2"];
    let (output, published) = ("far://b/run $(x)", "far://b/run $(x)/published");
    let sets = COMMANDS.into_iter().flat_map(|change| ["--set", change]);
    let server = Server::start(&folder, &Vec::from_iter([published].into_iter().chain(sets)));
    let serves = |scores: Vec<f32>| {
        wait_until("the version", || {
            let reply = server.client.post("/predict", probe_request());
            reply.code == 200 && reply.scores() == scores
        })
    };
    assert_eq!(folder.follow(&far(&pruned)).periods(), "000 001 -002 003");
    local.follow(&pruned).periods();
    let third = local.published_scores();
    serves(third.clone());

    command(&folder, &["periods", output, "--accept", "002"]).printed();
    local.spawn(&["periods", "out", "--accept", "002"]).finish().printed();
    assert_eq!(folder.follow(&far(&pruned)).periods(), local.follow(&pruned).periods());
    assert_says(command(&folder, &["periods", output]).printed(), &["002: version 4"]);
    serves(local.published_scores());
    for name in ["published", "dump", "checkpoints"] {
        assert_eq!(folder.list(&format!("{STORED}/{name}")), local.list(&format!("out/{name}")));
    }
    let records =
        |folder: &Folder, output| folder.read(&format!("{output}/metrics.jsonl")).lines().count();
    assert_eq!(records(&folder, STORED), records(&local, "out"));

    assert_says(command(&folder, &["rollback", published]).printed(), &["version 3 is current"]);
    serves(third);
    assert_says(command(&folder, &["rollback", published, "--release"]).printed(), &["version 4"]);
    server.stop();
}

#[test]
fn hadoop_takes_outputs_although_it_lists_no_missing_folder_and_replaces_no_file() {
    let folder = steady_folder();
    let client = crate::storage::HADOOP
        .replace("-put) ", "-put) [ \"$2\" != -f ] || rm -f \"$file\"; ")
        .replace(" 100 ", " $(stat -c %s \"$f\") ");
    folder.write("hadoop.sh", client);
    let hadoop = ["storage.hadoop=sh hadoop.sh", "trainer.output=hdfs://nn/run"];
    let train = |epochs| {
        folder.train(&[&STEADY[..], &hadoop, &[epochs, "checkpoint.every_batches=99"]].concat())
    };
    assert_eq!(train("trainer.epochs=1").report()["rows_used"], 601);
    let outcome = train("trainer.epochs=2");
    assert_says(&outcome.stderr, &["resuming from hdfs://nn/run/checkpoints/checkpoint-000001"]);
    assert_eq!(outcome.report()["rows_used"], 1202);
}
