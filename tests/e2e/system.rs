//! What file systems, limits and other processes do to a run. `faults.c` stands in for the rarer ones.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use oxteam::*;

use crate::support::*;

const RUN: &[&str] = &["trainer.output=out", "dataset.readers=1", "checkpoint.every_batches=10"];

/// Compiles a shared library among the build's own files.
pub fn compile(source: &Path, name: &str) -> &'static str {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).arg("-ldl");
    assert!(compiler.status().unwrap().success());
    library.into_os_string().into_string().unwrap().leak()
}

pub fn with_fault(folder: &Folder, variable: &'static str, value: &'static str) -> Folder {
    static LIBRARY: LazyLock<&str> =
        LazyLock::new(|| compile(&repository("tests/e2e/faults.c"), "faults.so"));
    let sanitizer = ("ASAN_OPTIONS", "verify_asan_link_order=0");
    folder.with_env(&[("LD_PRELOAD", *LIBRARY), sanitizer, (variable, value)])
}

#[test]
fn a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged() {
    let folder = Folder::with_rows(500);
    folder.train(RUN).report();
    let (before, again) =
        (folder.list("out/checkpoints"), [RUN, &["trainer.resume=true", "trainer.overwrite=true"]]);
    for name in ["manifest.json", "state.json", "weights.safetensors", "out/checkpoints"] {
        let outcome = with_fault(&folder, "FAIL_OPEN", name).train(&again.concat());
        outcome.fails(1, &[name, "Input/output error"]);
        assert_eq!(folder.list("out/checkpoints"), before);
    }
    assert_says(&folder.train(&again.concat()).stderr, &["resuming from", &before[2]]);
}

#[test]
fn what_cannot_be_removed_is_a_warning_and_goes_later() {
    let folder = Folder::with_rows(500);
    let (busy, run) =
        (with_fault(&folder, "FAIL_UNLINK", "weights"), [RUN, &["checkpoint.keep=1"]]);
    for more in ["trainer.epochs=1", "trainer.epochs=2", "trainer.epochs=3"] {
        let outcome = busy.train(&[&run.concat()[..], &["trainer.resume=true", more]].concat());
        outcome.report();
        assert_says(&outcome.stderr, &["warning: cannot remove", "no longer needed"]);
    }
    let again = [RUN, &["checkpoint.keep=1", "trainer.overwrite=true"]].concat();
    busy.train(&again).report();
    let hidden = |name: &str| folder.list(name).iter().filter(|it| it.contains(".old")).count();
    assert_eq!(hidden("out"), 3);
    folder.train(&again).report();
    assert_eq!([hidden("out"), hidden("out/checkpoints")], [0, 0]);
}

#[test]
fn a_save_reads_no_tensors_and_no_state_twice() {
    let folder = Folder::with_rows(50);
    let run = ["trainer.output=out", "checkpoint.deltas=99", "trainer.epochs=20"];
    with_fault(&folder, "LOG_OPEN", "/checkpoint-000001/").train(&run).report();
    let opened = folder.read("opened");
    let names = opened.lines().filter_map(|path| Path::new(path).file_name());
    assert_eq!(Vec::from_iter(names), ["manifest.json", "state.json"]);
}

#[test]
fn the_tightest_cgroup_above_the_process_limits_its_memory() {
    let v1 = ["4:memory:", "cgroup cgroup rw,memory", "memory.limit_in_bytes"];
    let v2 = ["0::", "cgroup2 cgroup2 rw", "memory.max"];
    for ([hierarchy, kind, limit], unlimited) in [(v1, "9223372036854771712"), (v2, "max")] {
        let folder = Folder::with_rows(10);
        folder.write("proc/cgroup", format!("{hierarchy}/slurm/job/step\n"));
        folder.write("proc/mountinfo", format!("40 36 0:36 / groups rw - {kind}\n"));
        for group in ["", "slurm/", "slurm/job/", "slurm/job/step/"] {
            let bytes = if group == "slurm/job/" { "123000000" } else { unlimited };
            folder.write(&format!("groups/{group}{limit}"), bytes);
            folder.write(&format!("groups/{group}memory.stat"), "anon 1\ntotal_rss 1\n");
            for usage in ["memory.usage_in_bytes", "memory.current"] {
                folder.write(&format!("groups/{group}{usage}"), "1");
            }
        }
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
        let swap = meminfo.split_once("SwapTotal:").unwrap().1.split_whitespace().next().unwrap();
        // A table of 24 bytes for each row that is 120 MB too large.
        let rows = 10_000_000 + swap.parse::<u64>().unwrap() * 1024 / 24;
        let table = [format!("model.tables.emb.rows={rows}"), "trainer.device=cpu".to_owned()];
        with_fault(&folder, "FAKE_PROC", "proc")
            .train(&[&table[0], &table[1]])
            .fails(2, &["this process may use", "the largest is `emb`"]);
    }
}

#[test]
fn the_limits_of_ulimit_end_a_run_with_an_error() {
    let folder = Folder::with_rows(20_000);
    for converter in ["", "--set dump.converter=cat"] {
        folder
            .shell(&format!("ulimit -f 100; \"$0\" train run.toml {converter}"))
            .fails(1, &["part-000-00000", "File too large"]);
    }
    // One batch's ids take more than the limit.
    folder
        .write("data.txt", format!("1 r 1 1 2 0 0 1000000{}\n", " 1".repeat(1_000_000)).repeat(16));
    for backtrace in [0, 1] {
        let script = format!("ulimit -v 200000; RUST_BACKTRACE={backtrace} \"$0\" train run.toml");
        folder.shell(&script).fails(1, &["error: "]);
    }
}

/// Trains, and makes `change` after the first batch of an epoch.
fn disturbed(
    folder: &Folder,
    overrides: &[&str],
    epoch: usize,
    change: impl Fn(&Folder) + Send + Sync + 'static,
) -> Result<Report> {
    let (builder, folder) = (MultiTrainer::builder(folder.desc(overrides)), folder.clone());
    let disturb = move |event: &BatchEvent<'_>| {
        if (event.epoch, event.batch) == (epoch, 0) {
            change(&folder);
        }
        Ok(())
    };
    builder.on_batch(disturb).build()?.train()
}

fn cut(file: &Path, length: usize) {
    fs::File::options().write(true).open(file).unwrap().set_len(length as u64).unwrap();
}

#[test]
fn an_input_that_shrinks_is_an_error_and_one_that_grows_is_not() {
    let (folder, block) = (Folder::with_rows(0), lines(0..1000));
    // Far more than is read ahead.
    let (whole, kept) = (block.repeat(400), 300 * block.len());
    for (how, length) in [
        ("dataset.readers=1", kept),
        ("dataset.readers=1", kept + 5),
        ("dataset.readers=8", kept),
        ("dataset.pipe_command=cat", kept),
    ] {
        folder.write("data.txt", &whole);
        let shrink = move |folder: &Folder| cut(&folder.path("data.txt"), length);
        let error = disturbed(&folder, &[how, "dataset.batch_size=500"], 0, shrink).unwrap_err();
        assert_says(&error.to_string(), &["data.txt", "has changed during the run"]);
    }
    for (rows, expected) in [(90, None), (110, Some(210))] {
        folder.write("data.txt", lines(0..100));
        let replace = move |folder: &Folder| {
            fs::rename(folder.write("next", lines(0..rows)), folder.path("data.txt")).unwrap()
        };
        let outcome = disturbed(&folder, &["trainer.epochs=2"], 0, replace);
        assert_eq!(outcome.ok().map(|report| report.rows_used), expected);
    }
}

#[test]
fn a_dump_file_that_another_process_changes_gets_no_marker() {
    type Change = fn(&Path);
    let changes: [(Change, &str); 3] = [
        (|part| cut(part, 10), "that were written"),
        (|part| fs::remove_file(part).unwrap(), "removed it"),
        (|part| fs::remove_file(part).and_then(|()| fs::write(part, "")).unwrap(), "replaced it"),
    ];
    for (change, saying) in changes {
        for way in ["dump.file_num=1", "dump.converter=cat"] {
            let folder = Folder::with_rows(200);
            let disturb = move |folder: &Folder| {
                let part = folder.path("dump/part-000-00000");
                wait_until("the first lines", || part.metadata().unwrap().len() > 10);
                change(&part);
            };
            let run = [way, "trainer.epochs=2", "dump.epochs=all"];
            let error = disturbed(&folder, &run, 1, disturb).unwrap_err();
            assert_says(&error.to_string(), &["part-000-00000", saying]);
            assert!(!folder.is_dump_complete());
        }
    }
}

#[test]
fn an_mpi_of_an_unknown_abi_is_refused() {
    let folder = Folder::with_rows(10);
    let standard = "int MPI_Abi_get_version(int *a, int *b) { *a = 1; *b = 0; return 0; }";
    for (name, source) in [
        ("other.so", "int MPI_Init_thread;".to_owned()),
        ("abi.so", format!("int MPIR_Dup_fn; {standard}")),
    ] {
        let library = compile(&folder.write("mpi.c", source), name);
        // Each of these launchers must lead to MPI, and not to a run of its own.
        for launcher in [("PMI_SIZE", "2"), ("PMI_PORT", "set"), ("PMIX_RANK", "0")] {
            folder
                .with_env(&[("OXTEAM_MPI_LIBRARY", library), launcher])
                .train(&[])
                .fails(1, &[name, "the ABI of neither Open MPI nor MPICH"]);
        }
    }
}
