//! `train --follow`: which periods are trained on, once, and what becomes of the others.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use oxteam::*;

use crate::launchers::*;
use crate::periods::Kind::*;
use crate::periods::*;
use crate::storage::HADOOP;
use crate::support::*;

/// The scores of a model that has been trained on these good periods.
fn scores_after(periods: &[usize]) -> Vec<f32> {
    let folder = Folder::with_periods(&[]);
    for period in periods {
        folder.add_period(*period, Good);
        assert_eq!(folder.follow(&[]).periods(), name_of(*period));
    }
    folder.published_scores()
}

fn dumped(folder: &Folder, period: &str) -> usize {
    DumpReader::open(folder.path("out/dump").join(period)).unwrap().map(Result::unwrap).count()
}

#[test]
fn bad_periods_are_set_aside_and_leave_no_trace_in_the_model() {
    let folder = Folder::with_periods(&[Broken, Good, Flipped, Good, Rescaled, Broken, Good]);
    folder.write("logs/007/_SUCCESS", "");
    let outcome = folder.follow(&[]);
    assert_eq!(outcome.periods(), "-000 001 -002 003 -004 -005 006 -007");
    let reasons = [
        "002 is set aside: auc 0.0",
        "--accept 002",
        "slot `price`",
        "rows.csv:202",
        "007 is set aside: it has no files",
    ];
    assert_says(&outcome.stderr, &reasons);
    assert!(folder.published_scores() == scores_after(&[1, 3, 6]));
    assert_eq!(folder.list("out/dump"), ["001", "003", "006"]);
    assert_eq!(dumped(&folder, "003"), ROWS);

    let periods = follow::periods(folder.path("out")).unwrap();
    assert_eq!((periods[1].metric("auc"), periods[6].version), (None, Some(3)));
    assert!(periods[2].metric("auc").unwrap() < 0.1 && periods[3].metric("auc").unwrap() > 0.9);
    assert_says(
        folder.spawn(&["periods", "out"]).finish().printed(),
        &["002: set aside; 200 rows", "006: version 3"],
    );
    assert_eq!(folder.read("out/metrics.jsonl").lines().count(), 5);
    assert_says(&folder.read("out/report.html"), &["3 periods are trained on", "004: set aside"]);

    assert_eq!(folder.follow(&[]).periods(), "");
    folder.add_period(5, Good);
    let outcome = folder.follow(&["follow.keep_dumps=2"]);
    assert_eq!(outcome.periods(), "005 -007");
    assert_eq!(folder.list("out/dump"), ["005", "006"]);
}

#[test]
fn a_period_is_scored_by_the_model_from_before_it() {
    let folder = Folder::with_periods(&[Good]);
    folder.follow(&[]).periods();
    folder.add_period(1, Noisy);
    let before = folder
        .infer(&[
            "trainer.init_from=out/checkpoints",
            "dataset.files=logs/001",
            "trainer.output=other",
        ])
        .report();
    let scored = folder.follow(&[]).report();
    assert_eq!(
        [&scored["metrics"]["auc"], &scored["metrics"]["loss"]],
        [&before["train"]["auc"], &before["train"]["loss"]]
    );
}

#[test]
fn a_drop_is_refused_until_it_is_accepted() {
    let folder = Folder::with_periods(&[Good, Good, Good, Noisy, Noisy, Flipped, Noisy]);
    let run = ["follow.gate={ metric = \"auc\", max_drop = 0.12 }"];
    let outcome = folder.follow(&run);
    assert_eq!(outcome.periods(), "000 001 002 -003 -004 -005 -006");
    assert_says(&outcome.stderr, &["worse than the recent periods'", "3 in a row"]);
    folder
        .spawn(&["periods", "out", "--accept", "002"])
        .finish()
        .fails(2, &["has been trained on"]);
    folder.spawn(&["periods", "out", "--skip", "logs/007"]).finish().fails(2, &["one period"]);
    folder.spawn(&["periods", "out", "--accept", "003", "--skip", "007"]).finish().printed();
    folder.add_period(7, Good);
    assert_eq!(folder.follow(&run).periods(), "003 004 -005 006 -007");
    assert_eq!(
        (folder.follow(&run).periods(), folder.list("out/requests").len()),
        (String::new(), 0)
    );
}

#[test]
fn a_changed_config_judges_the_latest_refusals_anew() {
    let folder = Folder::with_periods(&[Good, Flipped, Good, Rescaled]);
    let no_gate = "follow.gate={ max = 1e9 }";
    assert_eq!(folder.follow(&[]).periods(), "000 -001 002 -003");
    assert_eq!(folder.follow(&[no_gate, "follow.unchecked=[\"price\"]"]).periods(), "003");
}

#[test]
fn late_missing_and_rewritten_periods_are_logged() {
    let folder = Folder::with_periods(&[Good, Good]);
    folder.write("logs/002/rows.csv", "not finished");
    folder.add_period(5, Good);
    let outcome = folder.follow(&[]);
    assert_eq!(outcome.periods(), "000 001 005");
    assert_says(
        &outcome.stderr,
        &[
            "in 002 are not trained on: it has no _SUCCESS yet",
            "3 period(s) are missing between 001 and 005",
        ],
    );

    folder.add_period(2, Good);
    folder.add_period(1, Flipped);
    let outcome = folder.follow(&[]);
    assert_eq!(outcome.report()["late"], true);
    assert_says(&outcome.stderr, &["002 is late", "001 has been rewritten"]);
    assert!(folder.published_scores() == scores_after(&[0, 1, 5, 2]));

    folder.add_period(3, Good);
    folder.write("logs/005/more/_SUCCESS", "");
    let outcome = folder.follow(&["follow.skip_late=true"]);
    assert_eq!(outcome.periods(), "-003");
    assert_says(&outcome.stderr, &["005/more is ignored"]);
}

#[test]
fn a_period_on_which_training_fails_is_undone() {
    let folder = Folder::with_periods(&[Good, Good, Good]);
    folder.follow(&["dataset.files=logs/00[0]"]).periods();
    let outcome = folder.follow(&["optimizer.learning_rate=1e38", "dataset.files=logs/00[01]"]);
    assert_eq!(outcome.periods(), "-001");
    assert_says(&outcome.stderr, &["was undone"]);
    assert!(!folder.path("out/dump/001").exists());
    assert_eq!(folder.follow(&[]).periods(), "001 002");
    assert!(folder.published_scores() == scores_after(&[0, 1, 2]));
}

#[test]
fn a_period_that_changes_while_it_is_read_is_judged_again() {
    let folder = Folder::with_periods(&[Good, Good]);
    let (writer, batches) = (folder.clone(), std::sync::atomic::AtomicUsize::new(0));
    let rewrite = move |_: &BatchEvent<'_>| {
        if batches.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 2 * ROWS / 8 - 1 {
            writer.add_period(1, Flipped);
        }
        Ok(())
    };
    let mut trained = Vec::new();
    let note = |period: &follow::PeriodReport| {
        trained.push(period.version);
        Ok(())
    };
    MultiTrainer::builder(folder.follow_desc(&[])).on_batch(rewrite).follow(note).unwrap();
    assert_eq!(trained, [Some(1), None]);
    folder.add_period(2, Good);
    folder.follow(&[]).printed();
    assert!(folder.published_scores() == scores_after(&[0, 2]));
}

#[test]
fn it_waits_for_periods_and_a_signal_ends_it_cleanly() {
    let folder = Folder::with_periods(&[]);
    let running = folder.start_following(&[]);
    wait_until("the start", || running.log().contains("waiting for a new folder"));
    folder.follow(&[]).fails(2, &["another run is using"]);
    folder.add_period(0, Good);
    wait_until("a period", || !folder.read("out/periods.jsonl").is_empty());
    folder.follow(&[]).fails(2, &["another run is using"]);
    assert_eq!(running.signal("TERM").periods(), "000");
    folder.train(&["trainer.resume=true"]).fails(2, &["go on with --follow"]);
}

#[test]
fn a_slot_can_be_added_while_it_follows() {
    let folder = Folder::with_periods(&[Good, Good]);
    folder.follow(&["model.layers.rest.inputs=[\"u\", \"t\"]"]).periods();
    folder.add_period(2, Good);
    let outcome = folder.follow(&[]);
    assert!(outcome.report()["metrics"]["auc"].as_f64().unwrap() > 0.9);
    assert_says(&outcome.stderr, &["new, and at zero weight: price"]);
    assert!(
        folder.path("out/published/version-000003.full").exists()
            && !folder.path("out/published/version-000003.delta").exists()
    );
    let renamed = ["model.tables.items.name=things", "model.layers.i.table=things"];
    folder.follow(&renamed).fails(2, &["what items have learnt would be lost"]);
}

#[test]
fn a_newer_side_table_is_read_and_published() {
    let folder = Folder::with_periods(&[Good]);
    let table = |shift: usize| {
        (0..10).fold("item,brand\n".to_owned(), |all, n| {
            all + &format!("i{n},t{}\n", (n + shift) % 10)
        })
    };
    folder.write("items.csv", table(0));
    let config = folder.read("run.toml").replace(
        r#"{ name = "tags", type = "category", separator = "|" }"#,
        r#"{ name = "brand", type = "category" }"#,
    );
    folder.write(
        "run.toml",
        config.replace(r#"["tags"]"#, r#"["brand"]"#).replace(
            "slots = [",
            "joins = [{ files = [\"items.csv\"], on = \"item\" }]\nslots = [",
        ),
    );
    let mut are_full = Vec::new();
    let next = |period: &follow::PeriodReport| {
        are_full.push(folder.list("out/published").last().unwrap().ends_with(".full"));
        match period.version {
            Some(1) => folder.add_period(1, Good),
            Some(2) => {
                folder.write("items.csv", table(2));
                folder.add_period(2, Good);
            }
            _ => {}
        }
        Ok(())
    };
    MultiTrainer::builder(folder.follow_desc(&[])).follow(next).unwrap();
    assert_eq!(are_full, [true, false, true]);
}

#[test]
fn periods_come_through_storage_and_an_outage_is_outlasted() {
    let folder = Folder::with_periods(&[Good, Flipped, Good]);
    folder.write("hadoop", format!("[ -e down ] && {{ echo no route >&2; exit 1; }}\n{HADOOP}"));
    fs::create_dir(folder.path("store")).unwrap();
    folder.copy("logs", "store/logs");
    folder.write("down", "");
    let running =
        folder.start_following(&["dataset.files=hdfs://nn/logs", "storage.hadoop=sh hadoop"]);
    wait_until("a warning", || running.log().contains("keeps trying"));
    fs::remove_file(folder.path("down")).unwrap();
    wait_until("the periods", || folder.read("out/periods.jsonl").lines().count() == 3);
    assert_eq!(running.signal("TERM").periods(), "000 -001 002");
    assert!(folder.published_scores() == scores_after(&[0, 2]));
}

#[test]
fn standard_input_is_cut_by_rows() {
    let folder = Folder::with_periods(&[]);
    let rows = |periods: std::ops::Range<usize>| {
        HEADER.to_owned()
            + &periods.map(|n| rows_of(n, if n == 1 { Flipped } else { Good })).collect::<String>()
    };
    let feed = |text: String| {
        folder.write("stream", text);
        folder.shell(&format!("cat stream | \"$0\" train run.toml --follow --json --set dataset.files=- --set follow.period_rows={ROWS} --set trainer.device={}", device()))
    };
    assert_eq!(feed(rows(0..3)).periods(), "000000001 -000000002 000000003");
    feed(rows_of(3, Good)).fails(1, &["must begin with its header"]);
    // As a killed run leaves its last period.
    folder.write("out/spool/000000004/rows", rows(3..4) + "p9-9,1,u");
    assert_eq!(feed(rows(4..12).replace("p4-0,", "\"p4\n0\",")).printed().lines().count(), 9);
    assert!(folder.published_scores() == scores_after(&[0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]));
    assert_eq!(folder.list("out/spool"), ["000000002", "000000010", "000000011", "000000012"]);
}

#[test]
fn standard_input_is_cut_by_time_while_it_is_silent() {
    let folder = Folder::with_periods(&[]);
    let mut command = Command::new(OXTEAM);
    command
        .current_dir(folder.path(""))
        .args(follow_arguments(&["dataset.files=-", "follow.period_seconds=0.05"]));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    child
        .stdin
        .as_ref()
        .unwrap()
        .write_all(format!("{HEADER}p,1,u1,i2,0.5,\n").as_bytes())
        .unwrap();
    wait_until("a version", || folder.path("out/published/version-000001.full").exists());
    drop(child.stdin.take());
    assert!(child.wait().unwrap().success());
}

const SYNC: [&str; 3] =
    ["trainer.worker=sync", "trainer.batches_per_step=2", "dataset.shard=batches"];
const MIXED: [Kind; 6] = [Broken, Good, Flipped, Good, Broken, Good];

fn assert_as_on_one_rank(folder: &Folder) {
    let alone = Folder::with_periods(&MIXED);
    alone.follow(&SYNC).periods();
    let mut both = std::iter::zip(folder.published_scores(), alone.published_scores());
    assert!(both.all(|(a, b)| (a - b).abs() < 1e-5));
    assert_eq!((folder.list("out/dump"), dumped(folder, "005")), (alone.list("out/dump"), ROWS));
}

#[test]
fn ranks_set_the_same_periods_aside() {
    let folder = Folder::with_periods(&MIXED);
    let desc = folder.follow_desc(&SYNC);
    let versions = on_threads(2, move |cluster| {
        let mut versions = Vec::new();
        MultiTrainer::builder(desc.clone())
            .cluster(&cluster)
            .follow(|it| {
                versions.push(it.version);
                Ok(())
            })
            .unwrap();
        versions
    });
    assert!(versions.iter().all(|it| *it == [None, Some(1), None, Some(2), None, Some(3)]));
    assert_as_on_one_rank(&folder);
}

#[test]
fn downpour_follows() {
    let folder = Folder::with_periods(&MIXED);
    let desc = folder.follow_desc(&["trainer.worker=downpour"]);
    let versions = on_threads(3, move |cluster| {
        let (builder, mut versions) = (MultiTrainer::builder(desc.clone()), Vec::new());
        let followed = builder.cluster(&cluster).follow(|period| {
            versions.push(period.version);
            Ok(())
        });
        followed.unwrap();
        versions
    });
    assert!(versions.iter().all(|it| *it == [None, Some(1), None, Some(2), None, Some(3)]));
}

/// Half of the periods on two ranks, and the rest on one.
pub fn follows_on_ranks(launcher: Launcher) {
    let folder = Folder::with_periods(&MIXED[..4]);
    let words = [
        vec![OXTEAM.to_owned()],
        follow_arguments(&[&SYNC[..], &["follow.idle_seconds=0"]].concat()),
    ]
    .concat();
    assert_eq!(launcher.start(&folder, 2, &words).finish().periods(), "-000 001 -002 003");
    (4..6).for_each(|period| folder.add_period(period, MIXED[period]));
    assert_eq!(folder.follow(&SYNC).periods(), "-004 005");
    assert_as_on_one_rank(&folder);
}

#[test]
fn a_split_model_follows() {
    let folder = Folder::with_periods(&MIXED);
    let stages =
        ["logit", "deep", "pred", "loss"].map(|layer| format!("model.layers.{layer}.device=cpu:1"));
    let run = Vec::from_iter(
        stages
            .iter()
            .map(String::as_str)
            .chain(["trainer.batches_per_step=2", "trainer.worker=heter"]),
    );
    assert_eq!(folder.follow(&run).periods(), "-000 001 -002 003 -004 005");
    assert_as_on_one_rank(&folder);
}

#[test]
fn what_cannot_be_followed_is_refused() {
    let folder = Folder::with_periods(&[Broken]);
    for (change, saying) in [
        ("dataset.files=[\"logs\", \"more\"]", "exactly one entry"),
        ("dataset.files=lgos", "is no folder"),
        ("dataset.files=-", "follow.period_rows"),
        ("follow.start=day=000", "not written as the periods' names"),
        ("follow.period_rows=5", "cuts standard input"),
        ("follow.poll_seconds=0", "above 0"),
        ("follow.unchecked=[\"prize\"]", "did you mean `price`"),
        ("follow.gate.metric=acu", "did you mean `auc`"),
        ("follow.gate.recent_periods=3", "needs `max_drop`"),
        ("follow.publish.precision=f8", "follow.publish.precision"),
        ("dump.append=true", "a folder of its own"),
        ("dump.path=logs", "the folder of the data"),
    ] {
        folder.follow(&[change]).fails(2, &[saying]);
    }
    folder.follow(&["dataset.files=-", "follow.period_rows=5"]).fails(2, &["follow.idle_seconds"]);
    folder.follow(&["follow.marker=DONE"]).fails(1, &["no new folder below logs has a file DONE"]);
    let outcome = folder.follow(&["trainer.epochs=3"]);
    assert_eq!(outcome.code, Some(1));
    assert_says(&outcome.stderr, &["ignores trainer.epochs", "every period was set aside"]);
    assert!(!outcome.stderr.contains("no effect") && !outcome.stderr.contains("full checkpoint"));
    let ignored = ["follow.check_inputs=false", "follow.unchecked=click", "checkpoint.keep=2"];
    let saying = ["follow.unchecked has no effect", "each period saves a full checkpoint"];
    assert_says(&Folder::with_periods(&[Good]).follow(&ignored).stderr, &saying);

    folder.add_period(1, Good);
    folder.follow(&[]).periods();
    fs::remove_dir_all(folder.path("out/checkpoints")).unwrap();
    folder.follow(&[]).fails(2, &["no whole checkpoint", "follow.start"]);
    let outcome =
        folder.train(&["dataset.files=logs/001", "trainer.output=plain", "checkpoint={}"]);
    assert_says(&outcome.stderr, &["[follow] has no effect without --follow"]);
    folder.follow(&["trainer.output=plain"]).fails(2, &["a run without --follow"]);
    folder.add_period(2, Flipped);
    folder.add_period(3, Good);
    assert_eq!(
        folder
            .follow(&["trainer.output=next", "trainer.init_from=out/published", "follow.start=002"])
            .periods(),
        "-002 003"
    );
}

#[test]
fn a_folder_is_not_trained_on_again_under_another_name() {
    let folder = Folder::with_periods(&[Good; 2]);
    std::os::unix::fs::symlink("001", folder.path("logs/latest")).unwrap();
    let outcome = folder.follow(&[]);
    assert_eq!(outcome.periods(), "000 001");
    assert_says(&outcome.stderr, &["latest is ignored, as it shares its files with period 001"]);
    fs::create_dir(folder.path("all"))
        .and_then(|()| fs::rename(folder.path("logs"), folder.path("all/logs")))
        .unwrap();
    assert_eq!(folder.follow(&["dataset.files=all"]).periods(), "");
}

#[test]
fn what_an_outage_has_set_aside_comes_again() {
    let (folder, run) =
        (Folder::with_periods(&[Good; 3]), [r#"dataset.pipe_command=sh pipe "$1""#]);
    folder.write("pipe", r#"case $1 in *001*) [ -e up ] || exit 1;; *002*) touch up;; esac; cat"#);
    assert_eq!(folder.follow(&run).periods(), "000 -001 002 001");
    folder.add_period(3, Good);
    folder.write("pipe", "exit 1");
    let outcome = folder.follow(&run);
    assert_eq!((outcome.periods().as_str(), outcome.code), ("-003", Some(1)));
    folder.write("pipe", "cat");
    assert_eq!(folder.follow(&run).periods(), "003");
}

#[test]
fn a_column_that_names_the_hour_may_move_on_despite_late_rows() {
    let folder = Folder::with_periods(&[Good; 4]);
    for period in 0..4 {
        let with_hour =
            |(row, line): (usize, &str)| format!("{line},h{}\n", 9 + period - usize::from(row < 5));
        let rows: String =
            rows_of(period, Good).repeat(10).lines().enumerate().map(with_hour).collect();
        folder.write(
            &format!("logs/{}/rows.csv", name_of(period)),
            HEADER.replace('\n', ",hour\n") + &rows,
        );
    }
    let config = folder
        .read("run.toml")
        .replace("slots = [", r#"slots = [{ name = "hour", type = "category" },"#);
    folder.write("run.toml", config.replace(r#"["tags"]"#, r#"["tags", "hour"]"#));
    assert_eq!(folder.follow(&[]).periods(), "000 001 002 003");
}

#[test]
fn a_plain_run_and_one_that_follows_keep_out_of_each_others_folder() {
    let folder = Folder::with_periods(&[Good; 2]);
    folder.train(&["dataset.files=logs/000"]).report();
    let before = folder.read("out/metrics.jsonl");
    folder.follow(&[]).fails(2, &["the model of a run without --follow", "trainer.init_from"]);
    assert_eq!(folder.read("out/metrics.jsonl"), before);
    let warm = ["trainer.init_from=out/model", "follow.warmup_periods=2"];
    assert_eq!(folder.follow(&warm).periods(), "000 001");
    let replacing = folder.train(&["dataset.files=logs/000", "trainer.overwrite=true"]);
    replacing.fails(2, &["go on with --follow"]);
    folder.add_period(2, Good);
    assert_eq!(folder.follow(&warm).periods(), "002");
}

#[test]
fn check_finds_what_is_wrong_in_the_section() {
    let folder = Folder::with_periods(&[Good]);
    let check = |key| folder.spawn(&["check", "run.toml", "--set", key]).finish();
    let good = check("follow.keep_dumps=2");
    assert!(good.printed().contains("Ready") && !good.stderr.contains("no effect"));
    for key in ["follow.gate.metric=nope", "follow.publish.full_every=999", "follow.unchecked=nope"]
    {
        check(key).fails(2, &[key.split_once('=').unwrap().0]);
    }
}
