//! Whatever fails, the run ends with that cause, and leaves no marker and no process.

use std::process::Command;

use oxteam::*;

use crate::support::*;

/// Enough lines to fill a pipe many times over.
const MANY: usize = 20_000;

/// Starts a process in the background, notes its id, and never reads its input.
const STUCK: &str = "dump.converter=sleep 600 & echo $! > pid.tmp; mv pid.tmp pid; wait";

fn assert_converter_is_gone(folder: &Folder) {
    let pid = folder.read("pid");
    wait_until("the converter's child to die", || {
        let state =
            Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
        // An orphan stays a zombie where the first process does not reap.
        matches!(state.trim_ascii().first(), None | Some(b'Z'))
    });
}

#[test]
fn a_failed_converter_fails_the_run() {
    for rows in [10, MANY] {
        let folder = Folder::with_rows(rows);
        for (converter, saying) in [
            ("exit 1", &["converter `exit 1`", "exit status: 1", "part-000-0000"][..]),
            ("no-such-program", &["exit status: 127", "not found"]),
            ("cat; echo broken >&2; exit 4", &["exit status: 4", "broken"]),
            ("(cat; false) | gzip", &["exit status: 1"]),
            ("kill -9 $$", &["signal: 9"]),
            ("true", &["exited before the end of its input"]),
        ] {
            folder
                .train(&[&format!("dump.converter={converter}"), "dump.file_num=2"])
                .fails(1, saying);
            assert!(!folder.is_dump_complete());
        }
    }
}

#[test]
fn a_converter_that_talks_a_lot_does_not_block() {
    let folder = Folder::with_rows(MANY);
    folder.train(&["dump.converter=tee /dev/stderr"]).report();
    assert_eq!(folder.dump().len(), MANY);
}

#[test]
fn a_stuck_converter_times_out_and_is_stopped() {
    for rows in [10, MANY] {
        let folder = Folder::with_rows(rows);
        folder
            .train(&[STUCK, "dump.converter_timeout=1"])
            .fails(1, &["made no progress", "converter_timeout"]);
        assert_converter_is_gone(&folder);
    }
}

#[test]
fn a_bad_row_stops_a_stuck_converter() {
    let folder = Folder::with_rows(0);
    folder.write("data.txt", lines(0..MANY) + "nonsense\n");
    // The input starts only once the converter has.
    let wait = "dataset.pipe_command=until [ -e pid ]; do sleep 0.01; done; cat";
    folder.train(&[STUCK, wait, "dataset.batch_size=500"]).fails(1, &["data.txt:20001"]);
    assert_converter_is_gone(&folder);
}

#[test]
fn a_signal_stops_the_run_and_its_converter() {
    // A run with an output folder waits for its converter, to take a checkpoint, until the second.
    for (signal, output) in [("-INT", &[][..]), ("-TERM", &[]), ("-TERM", &["trainer.output=out"])]
    {
        let folder = Folder::with_rows(MANY);
        let mut running = folder.start("train", "run.toml", &[&[STUCK], output].concat());
        wait_until("the converter to start", || folder.path("pid").exists());
        folder.train(&[]).fails(2, &["another run is writing"]);
        folder.train(&["dump.filename=other"]).fails(2, &["another run is writing"]);
        let pid = running.child.id().to_string();
        let send =
            || assert!(Command::new("kill").args([signal, &pid]).status().unwrap().success());
        send();
        if !output.is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(300));
            running.child.try_wait().unwrap().map_or_else(send, drop);
        }
        running.finish().fails(1, if output.is_empty() { &["cancelled"] } else { &[] });
        assert_converter_is_gone(&folder);
        assert!(!folder.is_dump_complete() && !folder.path("out/model").exists());
    }
}

#[test]
fn not_even_a_killed_run_leaves_its_converter_behind() {
    let folder = Folder::with_rows(MANY);
    let mut running = folder.start("train", "run.toml", &[STUCK]);
    wait_until("the converter to start", || folder.path("pid").exists());
    running.child.kill().unwrap();
    assert_converter_is_gone(&folder);
}

#[test]
fn a_dead_converter_ends_a_run_that_is_waiting_for_input() {
    let folder = Folder::with_rows(0);
    assert!(Command::new("mkfifo").arg(folder.path("fifo")).status().unwrap().success());
    folder.train(&["dataset.files=fifo", "dump.converter=exit 7"]).fails(1, &["exit status: 7"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_fails_the_run() {
    let folder = Folder::with_rows(10);
    std::fs::create_dir(folder.path("dump")).unwrap();
    std::os::unix::fs::symlink("/dev/full", folder.path("dump/part-000-00000")).unwrap();
    for overrides in [&[][..], &["dump.converter=cat"]] {
        folder.train(overrides).fails(1, &["part-000-00000", "No space left"]);
        assert!(!folder.is_dump_complete());
    }
}

#[test]
fn a_folder_that_cannot_be_made_fails_before_training() {
    let folder = Folder::with_rows(10);
    folder.train(&["dump.path=data.txt"]).fails(1, &["cannot create the dump folder data.txt"]);
    folder
        .train(&["trainer.output=data.txt"])
        .fails(1, &["cannot create the output folder data.txt"]);
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run() {
    let folder = Folder::with_rows(1000);
    let diverge = ["optimizer.type=sgd", "optimizer.learning_rate=1e38", "trainer.output=out"];
    folder.train(&diverge).fails(1, &["not finite", "data.txt:", "learning_rate"]);
    assert!(!folder.is_dump_complete() && !folder.path("out/model").exists());
}

#[test]
fn a_bad_evaluation_row_does_not_cost_the_finished_training() {
    let folder = Folder::with_rows(100);
    folder.write("test.txt", "nonsense\n");
    folder
        .train(&["eval.files=test.txt", "trainer.output=out"])
        .fails(1, &["test.txt:1", "the model is saved"]);
    assert!(folder.is_dump_complete() && folder.path("out/model/weights.safetensors").exists());
}

/// A reader or an op that fails part of the way through, by an error or a panic.
#[derive(Clone, Copy)]
struct Fault {
    panics: bool,
    rows: usize,
}

impl Fault {
    fn strike<T>(self) -> Result<T> {
        assert!(!self.panics, "injected");
        Err(Error::other("injected"))
    }
}

impl Reader for Fault {
    fn start(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        self.rows += 1;
        if self.rows > 1000 {
            self.strike()
        } else {
            Ok(Some(Row::new().floats([1.0]).floats([0.0, 1.0]).ids([3])))
        }
    }
}

impl Op for Fault {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.copy_from_slice(step.input(0).floats());
        // Only the short last batch.
        if output.len() < 16 { self.strike() } else { Ok(()) }
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("the loss does not depend on it")
    }
}

#[test]
fn an_error_or_a_panic_anywhere_is_the_cause_that_is_reported() {
    type Inject = fn(TrainerBuilder, Fault) -> TrainerBuilder;
    let places: [(&str, Inject); 4] = [
        ("sigmoid", |builder, fault| builder.reader(fault)),
        ("faulty", |builder, fault| {
            builder.op("faulty", move |_| Ok((fault, ValueType::floats([1]))))
        }),
        ("sigmoid", |builder, fault| {
            builder.on_batch(move |event| if event.batch == 50 { fault.strike() } else { Ok(()) })
        }),
        ("sigmoid", |builder, fault| builder.on_epoch(move |_| fault.strike())),
    ];
    let folder = Folder::with_rows(3001);
    // An application's op runs only on the CPU.
    for (op, inject) in places.into_iter().filter(|(op, _)| *op != "faulty" || device() == "cpu") {
        for waiting in ["trainer.thread_barrier=true", "trainer.worker=sync"] {
            for (panics, kind) in [(false, ErrorKind::Other), (true, ErrorKind::Panic)] {
                let desc = folder.desc(&[
                    waiting,
                    "dataset.readers=5",
                    "dump.ordered=true",
                    &format!("model.layers.pred.op={op}"),
                ]);
                let mut trainer =
                    inject(MultiTrainer::builder(desc), Fault { panics, rows: 0 }).build().unwrap();
                let error = within_deadline(move || trainer.train()).unwrap_err();
                assert_eq!(error.kind(), kind, "{error}");
                assert_says(&error.to_string(), &["injected"]);
                assert!(!folder.is_dump_complete());
            }
        }
    }
}
