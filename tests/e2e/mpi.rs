//! Ranks as processes, under Open MPI and MPICH. Run them with `cargo test --test e2e -- --ignored mpi::`.

use std::process::Command;

use oxteam::collective::*;

use crate::conformance::{SIZES, conform};
use crate::goldens::assert_split_golden;
use crate::launchers::*;
use crate::support::*;

fn conforms(launcher: Launcher) {
    for size in SIZES {
        launcher.run_test(size, &[], |cluster| conform(&cluster, GroupOptions::default()));
    }
}

#[test]
#[ignore = "needs MPI"]
fn open_mpi_conforms() {
    conforms(OPEN_MPI);
}

#[test]
#[ignore = "needs MPI"]
fn open_mpi_conforms_over_tcp() {
    conforms(OPEN_MPI_OVER_TCP);
}

#[test]
#[ignore = "needs MPI"]
fn mpich_conforms() {
    conforms(MPICH);
}

#[test]
#[ignore = "needs MPI"]
fn a_message_above_two_gib_arrives_whole() {
    const WORDS: usize = (1 << 28) + 1001;
    // Pages of zeros that the sender never writes take no memory.
    let marked = || (0..WORDS).step_by(999_983).chain([WORDS - 1]);
    for launcher in [OPEN_MPI, MPICH] {
        launcher.run_test(2, &[], |cluster| {
            let world = cluster.init(GroupOptions::default()).unwrap();
            if world.rank() == 0 {
                let mut words = vec![0u64; WORDS];
                marked().for_each(|at| words[at] = at as u64 + 1);
                return world.send(&words.into(), 1).unwrap();
            }
            let array = world.recv(ElementType::U64, Some(&[WORDS]), 0).unwrap();
            let words = array.values::<u64>().unwrap();
            assert!(marked().all(|at| words[at] == at as u64 + 1));
            assert_eq!(words.iter().sum::<u64>(), marked().map(|at| at as u64 + 1).sum::<u64>());
        });
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_launched_job_trains_the_model_of_one_process() {
    let folder = Folder::with_rows(20 * 4 * 16 - 7);
    let run = [
        GROWING,
        "trainer.output=out",
        "trainer.overwrite=true",
        "trainer.batches_per_step=4",
        "eval.holdout=0.1",
        "dump.format=exact",
    ];
    let alone = folder.train(&[&run[..], &["trainer.worker=sync"]].concat()).report();
    let (expected, rows) = (saved_weights(&folder.path("out/model")), folder.dumped_ins_ids());
    let results = [OPEN_MPI, OPEN_MPI_OVER_TCP, MPICH].map(|launcher| {
        let report = launcher.run(&folder, 3, "train", &run).report();
        for count in ["rows_read", "rows_used", "dump_lines"] {
            assert_eq!(report[count], alone[count]);
        }
        assert_eq!(folder.dumped_ins_ids(), rows);
        let scored = launcher.run(&folder, 2, "infer", &run).report();
        (saved_weights(&folder.path("out/model")), report["eval"].clone(), scored["train"].clone())
    });
    assert_weights_close(&results[0].0, &expected);
    assert!(results[1] == results[0] && results[2] == results[0]);
    assert_eq!(folder.infer(&run).report()["train"], results[0].2);
}

#[test]
#[ignore = "needs MPI"]
fn downpour_trains_each_row_once_and_names_a_rank_that_has_stopped() {
    let folder = Folder::with_rows(3000);
    let config = format!("trainer.worker = 'downpour'\n{CONFIG}");
    folder.write("run.toml", &config);
    for launcher in [OPEN_MPI, OPEN_MPI_OVER_TCP, MPICH] {
        let report = launcher.run(&folder, 3, "train", &["dataset.batch_size=2"]).report();
        assert!(report["train"]["auc"].as_f64().unwrap() > 0.75, "{report}");
        assert_eq!(folder.dumped_ins_ids(), ins_ids(0..3000));
        let stopped = signalled(launcher, "-STOP", &config);
        assert_says(&stopped.stderr, &["there is no answer from rank 1 on "]);
    }
}

/// Starts a job that would run for hours, and signals one of its ranks.
fn signalled(launcher: Launcher, signal: &str, config: &str) -> Outcome {
    let folder = Folder::with_rows(2000);
    folder.write("run.toml", config);
    let script = r#"echo $$ > "pid-$OMPI_COMM_WORLD_RANK$PMI_RANK"; exec "$0" train run.toml --quiet --set trainer.timeout=3 --set trainer.epochs=100000000"#;
    let job = launcher.start(&folder, 3, &["sh", "-c", script, OXTEAM]);
    let has_started = || {
        folder.path("dump").exists()
            && folder.list("dump").iter().filter(|name| name.starts_with("part-")).count()
                >= if config == CONFIG { 2 } else { 1 }
    };
    wait_until("training to start", has_started);
    let pid = |rank: usize| folder.read(&format!("pid-{rank}")).trim().to_owned();
    assert!(Command::new("kill").args([signal, &pid(1)]).status().unwrap().success());
    let outcome = job.finish();
    let has_ended = |rank| {
        std::fs::read_to_string(format!("/proc/{}/stat", pid(rank)))
            .map_or(true, |stat| stat.contains(") Z"))
    };
    wait_until("all ranks to end", || (0..3).all(has_ended));
    assert!(outcome.code != Some(0) && !folder.is_dump_complete(), "{outcome:?}");
    outcome
}

#[test]
#[ignore = "needs MPI"]
fn a_killed_or_stopped_rank_ends_the_job() {
    for launcher in [OPEN_MPI, OPEN_MPI_OVER_TCP, MPICH] {
        let _ = signalled(launcher, "-KILL", CONFIG);
        assert_says(
            &signalled(launcher, "-STOP", CONFIG).stderr,
            &["has waited 3 s for rank", "there is no answer from rank 1 on "],
        );
    }
}

#[test]
#[ignore = "needs MPI"]
fn the_golden_click_model_matches_with_its_stages_on_ranks() {
    for launcher in [OPEN_MPI, OPEN_MPI_OVER_TCP, MPICH] {
        for (ranks, stages) in [
            (2, "[{ranks=[0]}, {ranks=[1]}, {ranks=[0]}]"),
            (3, "[{ranks=[0]}, {ranks=[1]}, {ranks=[2]}]"),
        ] {
            assert_split_golden(stages, |folder, arguments| {
                launcher.start(folder, ranks, &[&[OXTEAM.to_owned()], arguments].concat()).finish()
            });
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_killed_or_stopped_stage_ends_the_job() {
    let stages = "trainer.stages = [{ ranks = [0] }, { ranks = [1] }, { ranks = [2] }]";
    let config = stages.to_owned() + &CONFIG.replace("units = 8,", "units = 8, device = 'cpu:1',");
    for launcher in [OPEN_MPI, MPICH] {
        let _ = signalled(launcher, "-KILL", &config);
        assert_says(
            &signalled(launcher, "-STOP", &config).stderr,
            &["there is no answer from rank 1 on "],
        );
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_never_starts_ends_the_job() {
    let folder = Folder::with_rows(10);
    let commands =
        [OXTEAM, "train", "run.toml", "--set=trainer.timeout=1", ":", "-n", "1", "sleep", "100"];
    for launcher in [OPEN_MPI, MPICH] {
        let outcome = launcher.start(&folder, 1, &commands).finish();
        assert!(outcome.code != Some(0), "{outcome:?}");
        assert_says(&outcome.stderr, &["rank 0 has waited 1 s for MPI to start"]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn one_ranks_bad_row_or_config_ends_the_job() {
    let folder = Folder::with_rows(0);
    folder.write("data.txt", lines(0..500) + "1 r 1 x\n" + &lines(0..500));
    for launcher in [OPEN_MPI, MPICH] {
        launcher.run(&folder, 2, "train", &[]).fails(1, &["rank 1: ", "data.txt", "501", "click"]);
        launcher
            .run(&folder, 2, "train", &["trainer.worker=hogwild"])
            .fails(2, &["Hogwild cannot train"]);
        for (second, saying) in
            [("trainer.seed=1", "0 on rank 0, but 1 on rank 1"), ("trainer.sed=1", "seed")]
        {
            let commands = [
                OXTEAM, "train", "run.toml", ":", "-n", "1", OXTEAM, "train", "run.toml", "--set",
                second,
            ];
            launcher.start(&folder, 1, &commands).finish().fails(2, &[saying]);
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn the_wrong_library_for_a_launcher_is_an_error() {
    let folder = Folder::with_rows(100);
    let with = |library| folder.with_env(&[("OXTEAM_MPI_LIBRARY", library)]);
    OPEN_MPI
        .run(&with("libmpich.so.12"), 2, "train", &[])
        .fails(1, &["started 2 ranks", "MPICH", "sees 1"]);
    MPICH.run(&with("nowhere.so"), 2, "train", &[]).fails(1, &["cannot load MPI (nowhere.so)"]);
    // As srun starts ranks when it is not told to speak to MPI.
    let srun = [("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PROCID", "1"), ("UCX_TLS", "self,sm")];
    with("libmpich.so.12")
        .with_env(&srun)
        .train(&[])
        .fails(1, &["srun started 4 ranks", "--mpi=pmix"]);
    assert!(!folder.path("dump").exists());
    assert_says(folder.spawn(&["doctor"]).finish().printed(), &["Open MPI v"]);
    assert_says(
        MPICH.start(&folder, 3, &[OXTEAM, "doctor"]).finish().printed(),
        &["3 ranks get the right sum over MPI"],
    );
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_on_fewer_cores_than_workers_gets_a_warning() {
    let folder = Folder::with_rows(100);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let core = cores.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    for (readers, warnings) in [("dataset.readers=3", 2), ("dataset.readers=1", 0)] {
        let pinned = [
            "taskset",
            "--cpu-list",
            core,
            OXTEAM,
            "train",
            "run.toml",
            "--json",
            "--set",
            readers,
        ];
        let outcome = OPEN_MPI.start(&folder, 2, &pinned).finish();
        outcome.report();
        assert_eq!(
            outcome.stderr.matches("pinned to 1 core(s), and has 3 workers").count(),
            warnings
        );
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_job_whose_ranks_are_killed_ends_with_the_same_bits() {
    crate::kills::sync_ends_with_the_same_bits(Some(MPICH));
}

#[test]
#[ignore = "needs MPI"]
fn standard_input_is_the_first_ranks() {
    let folder = Folder::with_rows(100);
    folder.write("piped.txt", lines(100..400));
    let train = |change: &str| {
        let files = r#"'dataset.files=["data.txt", "-"]'"#;
        folder.shell(&format!(r#"{} -n 2 "$0" train run.toml --json --set {files} --set trainer.epochs=3 --set {change} < piped.txt"#, OPEN_MPI.0))
    };
    assert_eq!(train("dataset.shuffle=global").report()["rows_used"], 1200);
    train("dataset.shard=batches").fails(2, &["reach only one rank"]);
}

#[test]
#[ignore = "needs MPI"]
fn a_launcher_that_gives_only_a_port_makes_one_job() {
    let (folder, by_port) = (Folder::with_rows(100), format!("{} -pmi-port", MPICH.0).leak());
    assert_eq!(Launcher(by_port).run(&folder, 2, "train", &[]).report()["rows_used"], 100);
    assert!(folder.path("dump/_SUCCESS-001").exists());
}

#[test]
#[ignore = "needs MPI"]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn the_launchers_own_library_goes_before_another_on_the_path() {
    let folder = Folder::with_rows(100);
    let other =
        crate::system::compile(&folder.write("mpi.c", "int other;"), "mpi/lib/libmpi.so.12");
    let bin = std::path::Path::new(other).with_file_name("../bin");
    std::fs::create_dir_all(&bin).and_then(|()| std::fs::write(bin.join("mpiexec"), "")).unwrap();
    let path = format!("{}:{}", bin.display(), std::env::var("PATH").unwrap());
    let folder = folder.with_env(&[("PATH", path.leak())]);
    assert_eq!(MPICH.run(&folder, 2, "train", &[]).report()["rows_used"], 100);
    // Without a launcher to go by, the first on the path is the one.
    let found = folder.spawn(&["doctor"]).finish();
    assert_says(found.printed(), &["libmpi.so.12 has the ABI of neither"]);
}

#[test]
#[ignore = "needs MPI"]
fn a_warning_to_the_launcher_takes_a_checkpoint() {
    for launcher in [OPEN_MPI, MPICH] {
        let folder = Folder::with_rows(2000);
        let run = ["trainer.output=out", "trainer.epochs=100000000"];
        let words = [vec![OXTEAM.to_owned()], run_arguments("train", "run.toml", &run)].concat();
        let job = launcher.start(&folder, 2, &words);
        let history = folder.path("out/metrics.jsonl");
        wait_until("training to start", || history.metadata().is_ok_and(|file| file.len() > 0));
        let pid = job.child.id().to_string();
        assert!(Command::new("kill").args(["-USR1", &pid]).status().unwrap().success());
        assert_says(&job.finish().stderr, &["can be resumed from"]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_does_not_see_the_checkpoints_costs_none() {
    let folder = Folder::with_rows(500);
    folder.write("elsewhere/run.toml", CONFIG);
    folder.write("elsewhere/data.txt", lines(0..500));
    let train = |second: &str| {
        let script = format!(
            r#"[ $PMI_RANK = 0 ] || cd {second}; exec "$0" train run.toml --resume --set trainer.overwrite=true --set trainer.output=out --set checkpoint.every_batches=10"#
        );
        MPICH.start(&folder, 2, &["sh", "-c", &script, OXTEAM]).finish()
    };
    train(".").printed();
    let before = folder.list("out/checkpoints");
    assert_says(&train("elsewhere").stderr, &["is missing", "that all ranks share"]);
    assert_eq!(folder.list("out/checkpoints"), before);
}

#[test]
#[ignore = "needs MPI"]
fn ranks_follow_periods() {
    [OPEN_MPI, MPICH].into_iter().for_each(crate::follow::follows_on_ranks);
}
