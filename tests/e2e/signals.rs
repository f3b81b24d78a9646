//! The signals that schedulers and terminals send.

use std::io::Write;
use std::process::Command;

use crate::support::*;

const ENDLESS: &[&str] = &["trainer.output=out", "trainer.epochs=100000000"];

fn has_started(folder: &Folder) {
    let has_window = || folder.path("out/metrics.jsonl").metadata().is_ok_and(|it| it.len() > 0);
    wait_until("training to start", has_window);
}

/// Back to back.
fn send(running: &Running, signals: &[&str]) {
    let pid = running.child.id();
    let script: String = signals.iter().map(|name| format!("kill -s {name} {pid}; ")).collect();
    Command::new("sh").args(["-c", &script]).status().unwrap();
}

#[test]
fn a_warning_or_a_burst_of_signals_takes_a_checkpoint() {
    for signals in [&["USR1"][..], &["USR2"], &["XCPU"], &["USR1", "TERM"], &["TERM"; 200]] {
        let folder = Folder::with_rows(3000);
        let running = folder.start("train", "run.toml", ENDLESS);
        has_started(&folder);
        send(&running, signals);
        running.finish().fails(1, &["can be resumed from out/checkpoints/checkpoint-000001"]);
    }
}

#[test]
fn a_warning_that_reaches_the_commands_leaves_them_running() {
    let folder = Folder::with_rows(300);
    let command = "kill -s USR1 0; kill -s USR2 0; cat";
    let keys = ["dump.converter", "dataset.pipe_command"].map(|key| format!("{key}={command}"));
    let outcome = folder.start("train", "run.toml", &[&keys[0], &keys[1]]).finish();
    assert!(outcome.code == Some(0) && folder.is_dump_complete(), "{outcome:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_hangup_takes_a_checkpoint_unless_it_is_ignored() {
    for (disposition, stops) in [("--default-signal=HUP", true), ("--ignore-signal=HUP", false)] {
        let folder = Folder::with_rows(3000);
        let words = [disposition.to_owned(), OXTEAM.to_owned()];
        let words = [&words[..], &run_arguments("train", "run.toml", ENDLESS)].concat();
        let running = folder.launch(Command::new("env"), &words);
        has_started(&folder);
        if stops {
            send(&running, &["HUP"]);
        } else {
            let status = std::fs::read_to_string(format!("/proc/{}/status", running.child.id()));
            let ignored = status.unwrap().lines().find_map(|line| {
                u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok()
            });
            assert_eq!(ignored.unwrap() & 1, 1, "SIGHUP has the lowest bit");
            send(&running, &["TERM"]);
        }
        running.finish().fails(1, &["can be resumed from"]);
    }
}

#[test]
fn a_signal_ends_a_run_that_waits_for_its_input_or_its_converter() {
    let [starved, blocked] = [0, 20_000].map(Folder::with_rows);
    assert!(Command::new("mkfifo").arg(starved.path("fifo")).status().unwrap().success());
    let waits = [
        (&starved, "dataset.files=fifo", "the input"),
        (&blocked, "dump.converter=sleep 600", "its converter"),
    ];
    let runs =
        waits.map(|(it, how, _)| it.start("train", "run.toml", &["trainer.output=out", how]));
    let mut fifo = std::fs::File::options().write(true).open(starved.path("fifo")).unwrap();
    fifo.write_all(lines(0..5000).as_bytes()).unwrap();
    for ((folder, ..), running) in waits.iter().zip(&runs) {
        has_started(folder);
        std::thread::sleep(std::time::Duration::from_millis(500));
        send(running, &["TERM"]);
    }
    // Input that trickles in must not keep it alive either.
    let trickle = std::thread::spawn(move || {
        while fifo.write_all(line(0).as_bytes()).is_ok() {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    });
    for (running, (.., what)) in runs.into_iter().zip(waits) {
        let outcome = running.finish();
        // On a slow machine, the run may still have had rows to finish its step with.
        let had_rows = what == "the input" && starved.path("out/checkpoints").exists();
        let gave_up = ["stopped without a new checkpoint", what];
        outcome.fails(1, if had_rows { &["can be resumed from"] } else { &gave_up });
    }
    trickle.join().unwrap();
}
