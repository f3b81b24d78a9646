//! `dataset.cache`: a run gives the same with it as without, whatever has happened to it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

const CACHE: &str = "dataset.cache=cache";

/// Several records in one file, gzip, an empty file, a row that cannot be parsed and one that
/// breaks a rule of the model.
fn folder() -> Folder {
    let folder = Folder::new();
    let config = CONFIG.replace("\"data.txt\"]", "\"parts\"]\non_bad_row = 'skip'");
    let trainer =
        "trainer = { output = 'out', overwrite = true, worker = 'sync', batches_per_step = 2 }";
    folder.write("run.toml", format!("{trainer}\n{config}ordered = true\nformat = 'exact'\n"));
    folder.write("parts/0", [lines(0..100), "bad\n".into(), lines(100..6000)].concat());
    folder.write("parts/1", gzip(lines(6000..6300) + "1 far 1 1 2 0 0 1 50\n"));
    folder.write("parts/2", "");
    folder
}

/// All that a run leaves, and its log.
fn run(folder: &Folder, overrides: &[&str]) -> (impl PartialEq + use<>, String) {
    let outcome = folder.train(overrides);
    let report = outcome.report();
    let counts = ["rows_read", "rows_used", "skipped_by_reason", "train", "eval"];
    let mut rejects: Vec<String> = folder.read("out/rejects.tsv").lines().map(Into::into).collect();
    rejects.sort();
    let weights = saved_weights(&folder.path("out/model"));
    ((counts.map(|key| report[key].clone()), weights, folder.dump(), rejects), outcome.stderr)
}

/// Each entry's name and inode, which a rebuild changes.
fn entries(folder: &Folder) -> Vec<(String, u64, i64)> {
    let entry = |name: String| {
        let state = fs::metadata(folder.path("cache").join(&name)).unwrap();
        (name, state.ino(), state.ctime_nsec())
    };
    folder.list("cache").into_iter().map(entry).collect()
}

#[test]
fn one_set_of_entries_serves_every_order_and_gives_the_same_run() {
    let folder = folder();
    assert!(run(&folder, &[CACHE, "dataset.readers=9"]).0 == run(&folder, &[]).0);
    let built = entries(&folder);
    assert_eq!(built.len(), 3);
    assert_says(&folder.read("out/rejects.tsv"), &["\tbad\n", "\t1 far 1 1 2 0 0 1 50\n"]);
    for keys in [
        &["dataset.batch_size=700", "dataset.readers=9"][..],
        &["dataset.shuffle=local", "dataset.shuffle_buffer=999", "trainer.epochs=2"],
        &["dataset.interleave=2", "eval.holdout=0.2"],
        &["dataset.in_memory=true", "dataset.shuffle=local", "optimizer.learning_rate=0.2"],
    ] {
        assert!(run(&folder, &[keys, &[CACHE]].concat()).0 == run(&folder, keys).0, "{keys:?}");
        assert_eq!(entries(&folder), built, "{keys:?}");
    }
    folder.train(&[CACHE, "dataset.on_bad_row=fail"]).fails(1, &["parts/0:101", "bad"]);
    assert_eq!(entries(&folder), built);
}

#[test]
fn a_changed_file_or_slot_is_parsed_again() {
    let folder = folder();
    run(&folder, &[CACHE]);
    let (built, path) = (entries(&folder), folder.path("parts/0"));
    // In the middle, and with the same size and time.
    let before = fs::metadata(&path).unwrap().modified().unwrap();
    folder.write("parts/0", folder.read("parts/0").replace("r003000", "x003000"));
    fs::File::options().write(true).open(&path).unwrap().set_modified(before).unwrap();
    assert!(run(&folder, &[CACHE]).0 == run(&folder, &[]).0);
    let now = entries(&folder);
    assert_eq!((now.len(), now.iter().filter(|entry| built.contains(entry)).count()), (3, 2));

    for (index, key) in ["dataset.slots.dense.scale=2", "dataset.skip_lines=1"].iter().enumerate() {
        for _ in 0..2 {
            assert!(run(&folder, &[CACHE, key]).0 == run(&folder, &[key]).0);
        }
        assert_eq!(entries(&folder).len(), 6 + 3 * index);
    }
}

#[test]
fn damage_anywhere_is_found_and_repaired() {
    let folder = folder();
    let (expected, _) = run(&folder, &[CACHE, "eval.holdout=0.1"]);
    let paths = folder.list("cache").into_iter().map(|name| folder.path("cache").join(name));
    let path = paths.max_by_key(|path| fs::metadata(path).unwrap().len()).unwrap();
    let whole = fs::read(&path).unwrap();
    let len = whole.len();
    for (at, readers) in [(3, 2), (25, 2), (len / 2, 2), (len / 2, 9), (len - 30, 9), (len - 24, 2)]
    {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x40;
        for bytes in [&flipped[..], &whole[..at]] {
            fs::write(&path, bytes).unwrap();
            let readers = format!("dataset.readers={readers}");
            let (found, log) = run(&folder, &[CACHE, "eval.holdout=0.1", &readers]);
            assert!(found == expected, "at {at}");
            assert_says(
                &log,
                &[if at < 24 && bytes.len() == len { "out of date" } else { "is damaged" }],
            );
            assert!(!run(&folder, &[CACHE]).1.contains("the cache of"));
        }
    }
}

#[test]
fn a_file_that_fails_leaves_no_entry_and_a_full_cache_only_warns() {
    let folder = folder();
    let packed = gzip(lines(0..5000));
    folder.write("cut.gz", &packed[..packed.len() / 2]);
    folder.train(&[CACHE, "dataset.files=cut.gz"]).fails(1, &["cut.gz", "truncated"]);
    assert_eq!(folder.list("cache"), [""; 0]);

    folder.write("echo.toml", CONFIG.split("[model]").next().unwrap().replace("data.txt", "parts"));
    let script = "ulimit -f 64; \"$0\" infer echo.toml --json --set dataset.cache=cache --set dataset.on_bad_row=skip";
    let outcome = folder.shell(script);
    assert_eq!(outcome.report()["rows_used"], 6301);
    assert_says(&outcome.stderr, &["not being cached"]);
    assert!(folder.list("cache").iter().all(|name| name.ends_with(".cache")));
}

#[test]
fn the_warnings_about_a_file_come_from_its_entry_too_and_from_no_other() {
    let folder =
        echo("{ name = 'x', type = 'float' }, { name = 'y', type = 'float' }", "'x'", "x:1 zz:3\n");
    folder.write("clean", "x:1 y:2\n");
    let log = |files: &str| {
        let outcome = folder.infer(&[CACHE, "dataset.format=slot:value", files]);
        outcome.report();
        outcome.stderr
    };
    for _ in 0..2 {
        let log = log("dataset.files=['data', 'clean', 'data']");
        assert_eq!(["\"zz\"", "missing values"].map(|it| log.matches(it).count()), [1, 1], "{log}");
    }
    assert!(!log("dataset.files=clean").contains("warning"));
}

#[test]
fn a_cache_among_the_data_is_not_read_as_data() {
    let folder = folder();
    let (expected, _) = run(&folder, &[]);
    for _ in 0..2 {
        assert!(run(&folder, &["dataset.cache=parts/cache"]).0 == expected);
    }
}

#[test]
fn input_whose_changes_cannot_be_seen_is_refused() {
    let folder = folder();
    for (key, saying) in [
        ("dataset.pipe_command=cat", "dataset.pipe_command"),
        ("dataset.files=-", "<stdin> is not a regular file"),
        ("dataset.cache=s3://bucket/cache", "must be on this machine"),
        ("dataset.cache=run.toml/cache", "cannot create"),
    ] {
        let outcome = folder.train(&[CACHE, key]);
        assert_ne!(outcome.code, Some(0));
        assert_says(&outcome.stderr, &["dataset.cache", saying]);
    }
}
