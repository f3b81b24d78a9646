//! Shuffles, the hold-out, and rows in memory.

use oxteam::*;

use crate::support::*;

const ROWS: usize = 3000;

/// Three files, of which each epoch's rows are dumped in the order in which they were dealt.
fn folder() -> Folder {
    let folder = Folder::with_rows(0);
    (0..3).for_each(|file| {
        _ = folder.write(&format!("in/{file}"), lines(file * 1000..(file + 1) * 1000))
    });
    folder
}

fn order(folder: &Folder, overrides: &[&str]) -> Vec<usize> {
    let common = [
        "dataset.files=in",
        "dataset.batch_size=50",
        "dump.ordered=true",
        "dump.epochs=all",
        r#"dump.fields=["click", "dense", "items"]"#,
    ];
    folder.train(&[&common, overrides].concat()).report();
    let row = |line: Result<DumpLine>| {
        let line = line.unwrap();
        let n = line.ins_id()[1..].parse().unwrap();
        let items: Vec<String> =
            line.field("items").unwrap().ids().unwrap().iter().map(u64::to_string).collect();
        assert!(crate::support::line(n).ends_with(&format!(
            " {} {}\n",
            items.len(),
            items.join(" ")
        )));
        n
    };
    DumpReader::open(folder.path("dump")).unwrap().map(row).collect()
}

fn sorted(rows: &[usize]) -> Vec<usize> {
    let mut rows = rows.to_vec();
    rows.sort_unstable();
    rows
}

#[test]
fn a_shuffle_depends_on_the_seed_and_the_epoch_and_never_on_threads() {
    let folder = folder();
    for kind in ["dataset.in_memory=true", "dataset.shuffle_buffer=420", "dataset.interleave=2"] {
        let run = |more: &[&str]| {
            order(&folder, &[&["dataset.shuffle=local", "trainer.epochs=2", kind], more].concat())
        };
        let both = run(&["dataset.readers=1"]);
        let (first, second) = both.split_at(ROWS);
        assert!(
            sorted(first).into_iter().eq(0..ROWS)
                && sorted(second) == sorted(first)
                && first != second,
            "{kind}"
        );
        assert!(first.windows(2).filter(|pair| pair[0] + 1 == pair[1]).count() < 30, "{kind}");
        assert!(run(&["dataset.readers=5"]) == both && run(&["trainer.seed=1"]) != both, "{kind}");
    }
}

#[test]
fn a_streaming_shuffle_mixes_the_files_and_stays_within_its_buffer() {
    let folder = folder();
    let rows = order(
        &folder,
        &["dataset.shuffle=local", "dataset.shuffle_buffer=200", "trainer.epochs=6"],
    );
    assert!(rows.chunks(200).all(|window| window.iter().all(|row| row / 200 == window[0] / 200)));
    let first_files: Vec<usize> = rows.chunks(ROWS).map(|epoch| epoch[0] / 1000).collect();
    assert!(first_files.iter().any(|file| *file != first_files[0]), "{first_files:?}");
}

struct Counter(std::ops::Range<usize>);

fn row(n: usize) -> Row {
    Row::new().ins_id(format!("r{n:06}")).floats([1.0]).floats([0.0; 2]).ids([1])
}

impl Reader for Counter {
    fn start(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        Ok(self.0.next().map(row))
    }
}

#[test]
fn an_applications_rows_are_shuffled_too() {
    let folder = Folder::with_rows(0);
    let builder = || {
        MultiTrainer::builder(folder.desc(&[
            "dataset.shuffle=local",
            "dataset.shuffle_buffer=40",
            "dump.ordered=true",
        ]))
    };
    for builder in [builder().rows((0..100).map(row)), builder().reader(Counter(0..100))] {
        builder.build().unwrap().train().unwrap();
        assert!(folder.dumped_ins_ids() == ins_ids(0..100) && !folder.dump().is_sorted());
    }
}

#[test]
fn held_out_rows_are_never_trained_on() {
    let folder = folder();
    let trained = order(&folder, &["eval.holdout=0.2"]);
    assert!(trained.len().abs_diff(2400) < 10, "{}", trained.len());
    let shuffled = ["eval.holdout=0.2", "dataset.shuffle=local", "trainer.seed=5"];
    assert!(sorted(&order(&folder, &shuffled)) == trained);
    assert!(
        sorted(&order(&folder, &[&shuffled[..], &["dataset.in_memory=true"]].concat())) == trained
    );

    let common =
        ["dataset.files=in", "eval.holdout=0.2", "trainer.output=out", "trainer.overwrite=true"];
    assert_eq!(folder.train(&common).report()["eval"]["rows"], ROWS - trained.len());
    assert_eq!(folder.infer(&common).report()["rows_used"], ROWS);
    let replaced = folder.train(&[&common[..], &["eval.files=in/0"]].concat()).report();
    assert_eq!([&replaced["rows_used"], &replaced["eval"]["rows"]], [ROWS, 1000]);
    folder.train(&["eval.holdout=1"]).fails(2, &["eval.holdout", "below 1"]);
    folder.train(&["dataset.files=in", "eval.holdout=1e-9"]).fails(1, &["no row is held out"]);
}

#[test]
fn rows_stay_in_memory_until_released_and_the_next_are_loaded_meanwhile() {
    let folder = folder();
    let mut trainer =
        MultiTrainer::new(folder.desc(&["dataset.in_memory=true", "eval.holdout=0.5"])).unwrap();
    trainer.set_files([folder.path("in/0")]);
    let loaded = trainer.load_into_memory().unwrap();
    let held_out = trainer.evaluate().unwrap().rows;
    assert_eq!(loaded + held_out, 1000);
    std::fs::remove_file(folder.path("in/0")).unwrap();
    trainer.preload_into_memory([folder.path("in/1"), folder.path("in/2")]).unwrap();
    assert_eq!(trainer.train().unwrap().rows_used, loaded);

    let loaded = trainer.wait_preload_done().unwrap();
    let report = trainer.train().unwrap();
    assert_eq!((report.rows_used, loaded + report.eval.unwrap().rows), (loaded, 2000));
    assert!(folder.dumped_ins_ids()[0].as_str() >= "r001000");

    trainer.preload_into_memory([folder.write("bad", "1 x 1 maybe\n".repeat(9))]).unwrap();
    assert_says(&trainer.wait_preload_done().unwrap_err().to_string(), &["bad:", "a label"]);
    std::fs::remove_file(folder.path("in/1")).unwrap();
    assert_eq!(trainer.train().unwrap().rows_used, loaded);
    trainer.release_memory();
    assert_says(&trainer.train().unwrap_err().to_string(), &["No such file"]);
}

#[test]
fn dropping_a_trainer_stops_its_preload() {
    let folder = folder();
    within_deadline(move || {
        let mut trainer = MultiTrainer::new(
            folder.desc(&["dataset.in_memory=true", "dataset.pipe_command=sleep 600"]),
        )
        .unwrap();
        trainer.preload_into_memory([folder.path("in")]).unwrap();
        assert_says(
            &trainer.preload_into_memory(["x"]).unwrap_err().to_string(),
            &["wait_preload_done"],
        );
    });
}

#[test]
fn slots_shuffle_moves_one_slot_between_rows_and_can_be_undone() {
    let folder = Folder::with_rows(ROWS);
    let fields = r#"dump.fields=["click", "items", "dense"]"#;
    let mut trainer =
        MultiTrainer::new(folder.desc(&["dataset.in_memory=true", "dump.ordered=true", fields]))
            .unwrap();
    trainer.train().unwrap();
    let mut score = |slots: &[&str]| {
        trainer.slots_shuffle(slots.iter().copied()).unwrap();
        let auc = trainer.infer().unwrap().train.get("auc").unwrap();
        let split = |line: &String| {
            line.split('\t')
                .map(str::to_owned)
                .partition::<Vec<_>, _>(|cell| cell.starts_with("items"))
        };
        (auc, folder.dump().iter().map(split).unzip::<_, _, Vec<_>, Vec<_>>())
    };
    let (true_rows, (auc, (mut items, rest))) = (score(&[]), score(&["items"]));
    assert!(true_rows.0 > 0.8 && (auc - 0.5).abs() < 0.05, "{} {auc}", true_rows.0);
    assert!(score(&[]) == true_rows);
    let (mut true_items, true_rest) = true_rows.1;
    [&mut items, &mut true_items].into_iter().for_each(|items| items.sort());
    assert!(items == true_items && rest == true_rest);
    assert_says(
        &trainer.slots_shuffle(["item"]).unwrap_err().to_string(),
        &["did you mean `items`"],
    );
}

#[test]
fn rows_with_one_ins_id_are_merged_or_counted_as_bad() {
    let slots = r#"{ name = "x", type = "float", width = 2 }, { name = "a", type = "id" }, { name = "b", type = "id" }"#;
    let data = "1 p 1 c1 2 1 2 2 5 6 1 0\n1 q 1 c2 2 3 4 0 1 9\n1 p 1 c3 2 0 0 0 1 7\n1 q 1 c4 2 5 6 1 8 0\n";
    let folder = echo(slots, r#""x", "a", "b""#, data);
    let merge = [
        "dataset.ins_id=true",
        "dataset.content=true",
        "dataset.merge_by_lineid=true",
        "dataset.in_memory=true",
    ];
    let merged = ["p\tc1\tx:2:1,2\ta:2:5,6\tb:1:7", "q\tc2\tx:2:5,6\ta:1:8\tb:1:9"];
    assert_eq!(folder.infer(&merge).report()["rows_used"], 4);
    assert_eq!(folder.dump(), merged);
    folder.infer(&merge[..3]).fails(2, &["dataset.in_memory"]);

    folder.write(
        "data",
        format!("{data}1 alone 1 c 2 0 0 0 0\n1 s 1 c 2 0 0 1 1 0\n1 s 1 c 2 0 0 1 2 0\n"),
    );
    folder.infer(&merge).fails(1, &["data:5", "2 rows with each ins_id", "\"alone\""]);
    let report = folder
        .infer(&[&merge[..], &["dataset.on_bad_row=skip", "dataset.max_bad_share=1"]].concat())
        .report();
    assert_eq!([&report["rows_read"], &report["rows_used"], &report["rows_skipped"]], [7, 4, 3]);
    assert_eq!(folder.dump(), merged);
}

#[test]
fn long_and_wide_slots_come_back_from_memory_as_they_went_in() {
    let mut rng = fastrand::Rng::with_seed(3);
    let line = |n: usize| {
        let ids: Vec<String> = (0..[0, 1, 126, 127, 128, 300][n % 6])
            .map(|_| (rng.u64(..) >> [0, 32][n / 6 % 2]).to_string())
            .collect();
        format!("1 {n}{} {} {}\n", "x".repeat(n), ids.len(), ids.join(" "))
    };
    let folder = echo(
        r#"{ name = "ids", type = "id" }"#,
        r#""ids""#,
        (0..200).map(line).collect::<String>(),
    );
    folder.infer(&["dataset.ins_id=true", "dump.path=streamed"]).report();
    folder
        .infer(&["dataset.ins_id=true", "dataset.in_memory=true", "dataset.shuffle=global"])
        .report();
    assert!(diff_dumps(folder.path("dump"), folder.path("streamed"), 0.0).unwrap().is_none());
}

#[test]
fn ids_of_every_size_come_back_from_batches_in_memory() {
    let mut rng = fastrand::Rng::with_seed(4);
    let line = |n: usize| {
        let bits = 1 + n / 10;
        let ids: Vec<String> =
            (0..n % 7).map(|_| (rng.u64(..) >> (64 - bits)).to_string()).collect();
        format!("{} {}\n", ids.len(), ids.join(" "))
    };
    let folder = echo(
        r#"{ name = "ids", type = "id" }"#,
        r#""ids""#,
        (0..640).map(line).collect::<String>(),
    );
    let [streamed, loaded] = ["dataset.in_memory=false", "dataset.in_memory=true"].map(|kind| {
        folder
            .infer(&[kind, "dataset.batch_size=10", "dataset.readers=1", "dump.prefix=false"])
            .report();
        folder.dump()
    });
    assert!(streamed.len() == 640 && streamed == loaded);
}
