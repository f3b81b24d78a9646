//! SIGKILL at random moments. `OXTEAM_KILLS=50` makes a stress run of it.

use std::process::Command;
use std::time::Duration;

use crate::launchers::Launcher;
use crate::support::*;

const ROWS: usize = 3000;

/// Kills one process of the run again and again, and then lets it end. Saves take most of its
/// time, so that most kills fall into one.
fn killed(launcher: Option<Launcher>, overrides: &[&str]) -> [Folder; 2] {
    let kills: usize = std::env::var("OXTEAM_KILLS").map_or(3, |kills| kills.parse().unwrap());
    let (whole, pieces, mut rng) =
        (Folder::with_rows(ROWS), Folder::with_rows(ROWS), fastrand::Rng::with_seed(6));
    let epochs = format!("trainer.epochs={}", 1 + kills / 3);
    let common = [
        overrides,
        &[
            "trainer.output=out",
            "trainer.resume=true",
            "dump.epochs=all",
            "dump.converter=gzip",
            &epochs,
        ],
    ]
    .concat();
    let start = |folder: &Folder, period: &str| {
        let script = r#"echo $$ > "pid-$OMPI_COMM_WORLD_RANK$PMI_RANK"; exec "$@""#;
        let arguments = run_arguments(
            "train",
            "run.toml",
            &[&common[..], &[period, "checkpoint.deltas=2"]].concat(),
        );
        let words = [&["-c", script, "sh", OXTEAM].map(str::to_owned)[..], &arguments].concat();
        match launcher {
            Some(launcher) => launcher.start(folder, 2, &[&["sh".to_owned()], &words[..]].concat()),
            None => folder.launch(Command::new("sh"), &words),
        }
    };
    let expected = start(&whole, "checkpoint.every_seconds=inf").finish().report();
    let newest = || {
        pieces
            .path("out/checkpoints")
            .is_dir()
            .then(|| pieces.list("out/checkpoints").pop())
            .flatten()
    };
    for kill in 0..kills {
        let (before, mut running) = (newest(), start(&pieces, "checkpoint.every_batches=1"));
        wait_until("a checkpoint", || {
            newest() != before || running.child.try_wait().unwrap().is_some()
        });
        std::thread::sleep(Duration::from_micros(rng.u64(..30_000)));
        let pid = pieces
            .read(&format!("pid-{}", launcher.map_or(String::new(), |_| (kill % 2).to_string())));
        assert!(
            running.child.try_wait().unwrap().is_none(),
            "it ended before kill {kill}: {:?}",
            running.finish()
        );
        assert!(Command::new("kill").args(["-KILL", pid.trim()]).status().unwrap().success());
        let outcome = running.finish();
        assert!(
            outcome.code != Some(0) && !outcome.stderr.contains("cannot be used"),
            "{outcome:?}"
        );
    }
    let report = start(&pieces, "checkpoint.every_seconds=inf").finish().report();
    for count in ["rows_read", "rows_used", "dump_lines"] {
        assert_eq!(report[count], expected[count]);
    }
    assert!(pieces.read_ins_ids() == whole.read_ins_ids());
    assert!(
        pieces
            .list("out/checkpoints")
            .iter()
            .all(|name| name.starts_with("checkpoint-") && !name.contains('.'))
    );
    [whole, pieces]
}

pub fn sync_ends_with_the_same_bits(launcher: Option<Launcher>) {
    for optimizer in ["sgd", "momentum", "adagrad", "adam", "ftrl"] {
        let (optimizer, memory) = (
            format!("optimizer.type={optimizer}"),
            format!("dataset.in_memory={}", optimizer.len() % 2 == 0),
        );
        let run = [
            GROWING,
            &optimizer,
            &memory,
            "trainer.worker=sync",
            "trainer.batches_per_step=2",
            "dataset.shuffle=global",
        ];
        let [whole, pieces] =
            killed(launcher, &run).map(|folder| saved_weights(&folder.path("out/model")));
        assert!(whole == pieces, "{optimizer}");
    }
}

#[test]
fn a_killed_sync_run_ends_with_the_same_bits() {
    sync_ends_with_the_same_bits(None);
}

#[test]
fn a_killed_hogwild_run_trains_and_dumps_each_row_once() {
    let updates =
        |folder: Folder| oxteam::SavedModel::open(folder.path("out/checkpoints")).unwrap().step();
    let [whole, pieces] =
        killed(None, &["dataset.readers=3", "dataset.shuffle=local", "dump.file_num=2"])
            .map(updates);
    assert_eq!(whole, pieces);
}
