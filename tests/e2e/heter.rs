//! Pipelines of stages, in one process and on ranks that are threads.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use oxteam::*;

use crate::launchers::on_threads;
use crate::splitting::assert_dump_near;
use crate::support::*;

/// Three stages, of which the second is on the device under test if that is a GPU.
pub fn split() -> Vec<&'static str> {
    match device().as_str() {
        "cpu" => vec!["model.layers.hidden.device=cpu:1"],
        _ => vec!["trainer.device=cpu", "model.layers.hidden.device=cuda"],
    }
}

const RUN: &[&str] = &[
    GROWING,
    "trainer.epochs=2",
    "trainer.batches_per_step=5",
    "trainer.overwrite=true",
    "eval.holdout=0.1",
    r#"dump.fields=["pred", "hidden", "hidden@GRAD", "vec@GRAD", "items"]"#,
];

/// The folders of a run's model and dump are in `output`.
fn desc_in(folder: &Folder, output: &str, overrides: &[&[&str]]) -> TrainerDesc {
    let mut desc = folder.desc(&overrides.concat());
    desc.trainer.output = Some(folder.path(output));
    desc.dump.iter_mut().for_each(|dump| (dump.path, dump.format) = (None, DumpFormat::Exact));
    desc
}

fn train_on(ranks: usize, desc: TrainerDesc) -> Vec<Result<Report>> {
    on_threads(ranks, move |cluster| {
        MultiTrainer::builder(desc.clone()).cluster(&cluster).build()?.train()
    })
}

#[track_caller]
fn assert_runs_alike(folder: &Folder, found: &str, expected: &str) {
    let weights = |run: &str| saved_weights(&folder.path(run).join("model"));
    assert_weights_close(&weights(found), &weights(expected));
    assert_dump_near(folder, &format!("{found}/dump"), &format!("{expected}/dump"), 1e-5);
}

#[test]
fn the_saved_model_does_not_depend_on_the_split() {
    let folder = Folder::with_rows(700);
    let placed = [
        "trainer.device=cpu",
        "model.layers.hidden.device=cpu:1",
        "model.layers.loss.device=cpu:2",
    ];
    for outputs in ["model.outputs=['pred']", "model.outputs=[]"] {
        for (name, how) in
            [("whole", &["trainer.device=cpu", "trainer.worker=sync"][..]), ("split", &placed)]
        {
            MultiTrainer::new(desc_in(&folder, name, &[RUN, how, &[outputs]]))
                .unwrap()
                .train()
                .unwrap();
        }
        for file in ["model.toml", "weights.safetensors"] {
            let [whole, split] = ["whole", "split"]
                .map(|run| std::fs::read(folder.path(&format!("{run}/model/{file}"))).unwrap());
            assert!(whole == split, "{file}");
        }
    }
}

#[test]
fn stages_on_ranks_of_their_own_train_the_same_model() {
    let folder = Folder::with_rows(16 * 23 + 5);
    let expected = MultiTrainer::new(desc_in(&folder, "whole", &[RUN, &["trainer.worker=sync"]]))
        .unwrap()
        .train()
        .unwrap();
    for (ranks, stages) in [
        (2, "[{ranks=[0]}, {ranks=[1]}, {ranks=[0]}]"),
        (3, "[{ranks=[0]}, {ranks=[1]}, {ranks=[2]}]"),
        (2, "[]"),
        (4, "[{ranks=[0,2,3]}, {ranks=[1], threads=3}, {ranks=[1]}]"),
        (4, "[{ranks=[0], threads=1}, {ranks=[1,2,3], threads=1}, {ranks=[0,3], threads=1}]"),
        (5, "[{ranks=[0,4], threads=1}, {ranks=[1,2,3]}, {threads=1}]"),
    ] {
        let stages = format!("trainer.stages={stages}");
        let desc = desc_in(&folder, "split", &[RUN, &split(), &[&stages, "trainer.nccl=false"]]);
        for report in train_on(ranks, desc) {
            let report = report.unwrap_or_else(|error| panic!("{stages}: {error}"));
            let counts = |it: &Report| {
                (it.rows_read, it.rows_used, it.dump_lines, it.eval.as_ref().unwrap().rows)
            };
            assert_eq!(counts(&report), counts(&expected), "{stages}");
            let auc = |it: &Report| it.eval.as_ref().unwrap().get("auc").unwrap();
            assert!((auc(&report) - auc(&expected)).abs() < 1e-5, "{stages}");
        }
        assert_runs_alike(&folder, "split", "whole");
    }
}

#[test]
fn a_later_stage_can_hold_the_tables_and_readers_can_run_dry_or_skip_batches() {
    let folder = Folder::with_rows(0);
    folder.write("parts/0", lines(0..20));
    folder.write("parts/1", [lines(20..84), "bad\n".repeat(32), lines(84..300)].concat());
    let config = CONFIG.replace("layers = [", "layers = [{ name = 'first', op = 'linear', inputs = ['dense'], units = 2, device = 'cpu:7' },");
    folder.write("run.toml", config.replace(r#"["vec", "dense"]"#, r#"["vec", "first"]"#));
    let data = [
        "dataset.shard=files",
        "dataset.on_bad_row=skip",
        "dataset.max_bad_share=0.5",
        "trainer.batches_per_step=4",
        "trainer.overwrite=true",
        "trainer.nccl=false",
    ];
    for table in [GROWING, "model.tables.emb.rows=50"] {
        let desc = |output, more: &[&str]| {
            let mut desc = desc_in(&folder, output, &[&data, &[table], more]);
            desc.dataset.files = vec![folder.path("parts")];
            desc
        };
        let mut whole = desc("whole", &[]);
        whole.model.as_mut().unwrap().layers[0].device = None;
        train_on(2, whole).remove(0).unwrap();
        let placed = desc("split", &["trainer.stages=[{ranks=[0,1]}, {ranks=[2,3,4]}]"]);
        let report = train_on(5, placed.clone()).remove(4).unwrap();
        assert_eq!((report.rows_used, report.rows_skipped, report.dump_lines), (300, 32, 300));
        assert_runs_alike(&folder, "split", "whole");

        let scores = on_threads(5, move |cluster| {
            MultiTrainer::builder(placed.clone()).cluster(&cluster).build()?.infer()
        });
        let alone = MultiTrainer::new(desc("whole", &[])).unwrap().infer().unwrap();
        assert!(
            (scores[3].as_ref().unwrap().train.loss.unwrap() - alone.train.loss.unwrap()).abs()
                < 1e-5
        );
        assert_runs_alike(&folder, "split", "whole");
    }
}

#[test]
fn a_run_that_is_stopped_goes_on_under_another_split() {
    let folder = Folder::with_rows(16 * 40);
    let base = [
        RUN,
        &["optimizer.type=adam", "optimizer.learning_rate=0.01", "checkpoint.every_batches=10"],
    ]
    .concat();
    MultiTrainer::new(desc_in(&folder, "whole", &[&base, &["trainer.worker=sync"]]))
        .unwrap()
        .train()
        .unwrap();
    let apart =
        [split(), vec!["trainer.stages=[{ranks=[0,1]}, {ranks=[2]}, {ranks=[2]}]"]].concat();
    let ways = [(1, split()), (3, apart), (1, vec![]), (2, split())];
    for (attempt, (ranks, how)) in ways.iter().cycle().enumerate() {
        let resumed = ["trainer.resume=true", "trainer.overwrite=false", "trainer.nccl=false"];
        let desc = desc_in(&folder, "split", &[&base, how, &resumed]);
        let outcomes = on_threads(*ranks, move |cluster| {
            let (builder, count) =
                (MultiTrainer::builder(desc.clone()).cluster(&cluster), AtomicU64::new(0));
            let handle = builder.cancel_handle();
            let stop = move |_: &BatchEvent<'_>| {
                (count.fetch_add(1, Ordering::Relaxed) == 2).then(|| handle.stop());
                Ok(())
            };
            builder.on_batch(stop).build()?.train()
        });
        match &outcomes[0] {
            Ok(_) => {
                assert!(attempt >= ways.len());
                break;
            }
            Err(error) => assert_says(&error.to_string(), &["can be resumed"]),
        }
    }
    assert_runs_alike(&folder, "split", "whole");
}

/// Passes its input on, and calls back with it.
struct Spy<F>(F);

impl<F: Fn(&Step<'_>) -> Result<()> + Send + Sync + 'static> Op for Spy<F> {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.copy_from_slice(step.input(0).floats());
        self.0(step)
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        match input {
            0 => gradient.copy_from_slice(step.output_gradient()),
            _ => gradient.fill(-1.0),
        }
        Ok(())
    }
}

/// With a spy as the last of three stages. Under SGD at rate 1, its parameter counts its updates.
fn spied(
    desc: &TrainerDesc,
    spy: impl Fn(&Step<'_>) -> Result<()> + Clone + Send + Sync + 'static,
) -> TrainerBuilder {
    let mut desc = desc.clone();
    let layers = &mut desc.model.as_mut().unwrap().layers;
    layers[5].inputs[0] = "spy".to_owned();
    layers.insert(5, LayerDesc::new("spy", "spy", ["logit"]));
    layers[2..5].iter_mut().for_each(|layer| layer.device = Some("cpu:1".to_owned()));
    desc.trainer.device = "cpu".to_owned();
    MultiTrainer::builder(desc).op("spy", move |layer| {
        let [input] = layer.inputs()?;
        layer.param("updates", &[1], Init::Constant(0.0))?;
        Ok((Spy(spy.clone()), input))
    })
}

#[test]
fn an_asynchronous_pipeline_keeps_to_its_staleness() {
    let folder = Folder::with_rows(16 * 60);
    for staleness in [0, 2] {
        let how = [
            &format!("trainer.staleness={staleness}"),
            "optimizer.type=sgd",
            "optimizer.learning_rate=1",
        ];
        let desc =
            folder.desc(&[&how[..], &["dataset.readers=4", "dump.fields=['click']"]].concat());
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&seen);
        let spy = move |step: &Step<'_>| {
            log.lock().unwrap().push(step.input(1).floats()[0] as usize);
            std::thread::sleep(std::time::Duration::from_millis(1));
            Ok(())
        };
        let mut trainer = spied(&desc, spy).build().unwrap();
        assert_eq!(trainer.train().unwrap().dump_lines, 16 * 60);
        assert_eq!(trainer.root_scope().get("spy.updates").unwrap().floats(), [60.0]);
        let mut seen = seen.lock().unwrap().clone();
        seen.sort_unstable();
        let lag = seen.iter().enumerate().map(|(batch, updates)| batch - updates).max().unwrap();
        assert!(lag <= staleness && (lag > 0) == (staleness > 0), "{seen:?}");
    }
}

#[test]
fn no_staleness_is_one_batch_per_step_and_some_still_learns_on_ranks() {
    let folder = Folder::with_rows(3000);
    let sync = ["trainer.worker=sync", "trainer.batches_per_step=1"];
    MultiTrainer::new(desc_in(&folder, "whole", &[&sync])).unwrap().train().unwrap();
    MultiTrainer::new(desc_in(&folder, "split", &[&split(), &["trainer.staleness=0"]]))
        .unwrap()
        .train()
        .unwrap();
    assert_runs_alike(&folder, "split", "whole");

    let how = [
        "trainer.staleness=4",
        "trainer.stages=[{ranks=[0]}, {ranks=[1]}, {ranks=[2]}]",
        "checkpoint.every_batches=50",
    ];
    let report = train_on(3, desc_in(&folder, "stale", &[&split(), &how, &["trainer.epochs=2"]]))
        .remove(0)
        .unwrap();
    assert!(report.train.get("auc").unwrap() > 0.8 && report.dump_lines == 3000, "{report:?}");
}

#[test]
fn a_stage_that_fails_or_stalls_ends_the_job_with_its_cause() {
    for (ranks, stages) in [(1, "[]"), (3, "[{ranks=[0]}, {ranks=[1]}, {ranks=[2]}]")] {
        for (mishap, cause) in [
            ("fails", ["stage 3 (cpu)", "out of luck"]),
            ("panics", ["panicked", "out of luck"]),
            ("stalls", ["stage 3 (cpu) on batch", "stuck"]),
        ] {
            let folder = Folder::with_rows(500);
            let timeout =
                if mishap == "stalls" { "trainer.timeout=2" } else { "trainer.timeout=60" };
            let desc = folder.desc(&[&format!("trainer.stages={stages}"), timeout]);
            let has_happened = Arc::new(AtomicBool::new(false));
            let spy = move |step: &Step<'_>| match mishap {
                _ if step.input(1).floats()[0] == 0.0
                    || has_happened.swap(true, Ordering::Relaxed) =>
                {
                    Ok(())
                }
                "fails" => Err(Error::other("out of luck")),
                "panics" => panic!("out of luck"),
                _ => {
                    std::thread::sleep(std::time::Duration::from_secs(4));
                    Ok(())
                }
            };
            for outcome in on_threads(ranks, move |cluster| {
                spied(&desc, spy.clone()).cluster(&cluster).build()?.train()
            }) {
                assert_says(&outcome.unwrap_err().to_string(), &cause);
            }
            assert!(!folder.is_dump_complete());
        }
    }
}

#[test]
fn a_loss_that_is_not_finite_names_its_row_and_changes_no_stage() {
    let folder = Folder::with_rows(0);
    folder.write("data.txt", lines(0..3) + "1 wild 1 0 2 3e38 3e38 1 7\n" + &lines(3..16));
    let huge = ["model.layers.hidden.init_range=100", "trainer.batches_per_step=1"];
    let mut trainer = MultiTrainer::new(folder.desc(&[&split()[..], &huge].concat())).unwrap();
    let before = weight_bits(&trainer);
    assert_says(&trainer.train().unwrap_err().to_string(), &["data.txt:4", "not finite"]);
    assert_eq!(weight_bits(&trainer), before);
}

#[test]
fn callbacks_see_the_loss_and_what_is_kept_of_later_stages() {
    let folder = Folder::with_rows(40);
    let check = |event: &BatchEvent<'_>| {
        let losses = event.scope.get("loss")?;
        let mean =
            losses.floats().iter().map(|loss| f64::from(*loss)).sum::<f64>() / event.rows as f64;
        assert!((event.loss.unwrap() - mean).abs() < 1e-6);
        assert_eq!(event.scope.get("hidden.w@GRAD")?.shape(), [5, 8]);
        // Its stage may be updating it, so the values are not compared.
        assert_eq!(event.scope.get("logit.w")?.shape(), [8, 1]);
        assert_says(
            &event.scope.get("logit").unwrap_err().to_string(),
            &["another stage", "trainer.keep"],
        );
        Ok(())
    };
    let desc = folder.desc(&[&split()[..], &["trainer.keep=['loss', 'hidden.w@GRAD']"]].concat());
    assert_eq!(
        MultiTrainer::builder(desc).on_batch(check).build().unwrap().train().unwrap().rows_used,
        40
    );
}

#[test]
fn debug_and_fetch_cover_every_stage() {
    let folder = Folder::with_rows(400);
    let shown = [
        "trainer.debug=true",
        "trainer.batches_per_step=3",
        "trainer.print_period=1",
        "trainer.fetch=['vec', 'hidden.b', 'loss', 'auc']",
    ];
    // Only a stage's first worker fetches, and with few batches the others may take them all.
    let outcome = folder.train(&[&split()[..], &shown, &["trainer.epochs=20"]].concat());
    outcome.report();
    let parts = [
        "], vec[48]:[",
        "], hidden.b[8]:[",
        "], loss[1]:[",
        ", auc[1]:[",
        "linear_grad -> hidden.w@GRAD",
    ];
    assert_says(&outcome.stderr, &parts);
    assert_says(
        &outcome.stderr,
        &["busy", "transfer", "waiting", "the bottleneck is stage ", "will mostly wait"],
    );

    let slow = |_: &Step<'_>| {
        std::thread::sleep(std::time::Duration::from_millis(20));
        Ok(())
    };
    let desc = folder
        .desc(&["trainer.debug=true", "trainer.stages=[{ranks=[0]}, {ranks=[0]}, {ranks=[1]}]"]);
    let reports = on_threads(2, move |cluster| {
        spied(&desc, slow).cluster(&cluster).build().unwrap().train().unwrap()
    });
    assert_eq!(reports[0].profile.as_ref().unwrap().bottleneck(), Some(3));
}

#[test]
fn check_shows_the_stages_and_what_crosses_and_draws_them() {
    let folder = Folder::with_rows(100);
    let check = |more: &[&str]| {
        let outcome = folder.spawn(
            &[&["check", "run.toml", "--set", "model.layers.hidden.device=cuda:1"], more].concat(),
        );
        outcome.finish().printed().to_owned()
    };
    let page = check(&[]).split_whitespace().collect::<Vec<_>>().join(" ");
    let rows = [
        "1 vec, features 2 thread(s) on cpu",
        "2 hidden 2 thread(s) on cuda:1",
        "1 -> 2 384 B click (64 B), features (320 B)",
        "2 -> 1 384 B features@GRAD (320 B), pred (64 B)",
        "3 -> 2 576 B hidden@GRAD (512 B), pred (64 B)",
        "on the GPUs",
    ];
    assert_says(&page, &rows);
    let edges = [
        r#"label="stage 2 (cuda:1)""#,
        r#""2/click" -> "3/click" [style=bold]"#,
        r#""2/hidden.w" -> "2/hidden@PRE""#,
    ];
    assert_says(&check(&["--dot"]), &edges);
    let gap = [
        "--set",
        "model.layers.loss.device=cpu:1",
        "--set",
        "trainer.stages=[{ranks=[0]}, {ranks=[2]}]",
    ];
    folder
        .spawn(&[&["check", "run.toml"][..], &gap].concat())
        .finish()
        .fails(2, &["rank 1 of 3 is in no stage"]);
}

#[test]
fn what_cannot_be_split_is_refused_by_name() {
    let folder = Folder::with_rows(100);
    let refusals: [(&[&str], &[&str]); 10] = [
        (&["model.layers.vec.device=gpu"], &["model.layers[0].device", "cpu:N"]),
        (&["model.layers.vec.devise=cpu"], &["did you mean `device`"]),
        (&["trainer.worker=hogwild"], &["trainer.worker", "stage 3 (cpu)", "heter"]),
        (&["trainer.stages=[{}, {}]"], &["trainer.stages", "2 entries", "stage 3"]),
        (&["trainer.stages=[{ranks=[1]}, {}, {}]"], &["stages[0].ranks", "rank 0"]),
        (&["trainer.stages=[{}, {threads=0}, {}]"], &["stages[1].threads"]),
        (&["trainer.staleness=1", "trainer.batches_per_step=2"], &["trainer.staleness"]),
        (&["dump.params=['logit.w']"], &["dump.params", "`logit.w` is in stage 3"]),
        (
            &["model.layers.pred={name='pred', op='embedding', inputs=['items'], table='emb'}"],
            &["`emb`", "`vec` in stage 1", "`pred` in stage 3"],
        ),
        (
            &["model.layers.pred={name='pred', op='send', inputs=['logit'], peer=1}"],
            &["`send`", "one device"],
        ),
    ];
    for (change, saying) in refusals {
        folder.train(&[&split()[..], change].concat()).fails(2, saying);
    }
    folder
        .train(&["trainer.staleness=1", "trainer.worker=sync"])
        .fails(2, &["only to the `heter` and `downpour` workers"]);
    for (change, saying) in [
        ("trainer.stages=[{ranks=[0]}, {ranks=[2]}, {}]", "ranks 0 to 1"),
        ("trainer.stages=[{ranks=[0]}, {ranks=[0]}, {ranks=[0]}]", "rank 1 of 2 is in no stage"),
        ("trainer.staleness=3", "give each stage one"),
        ("trainer.batches_per_step=1", "2 or more"),
    ] {
        let outcomes = train_on(2, folder.desc(&[&split()[..], &[change]].concat()));
        assert_says(&outcomes[0].as_ref().unwrap_err().to_string(), &[saying]);
    }

    let unsplit = folder.train(&["trainer.worker=heter"]);
    assert_eq!(unsplit.report()["rows_used"], 100);
    assert_says(&unsplit.stderr, &["warning: no layer is on another device"]);
}
