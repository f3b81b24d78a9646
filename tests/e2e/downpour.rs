//! The downpour worker, on ranks that are threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use oxteam::*;

use crate::ranks::{all_fail, on_ranks, train, write_parts};
use crate::support::*;

const DOWNPOUR: &str = "trainer.worker=downpour";

#[test]
fn with_no_staleness_it_trains_the_model_of_one_reader() {
    let folder = Folder::with_rows(40 * 16 + 5);
    for model in [
        &["optimizer.type=adagrad"][..],
        &["optimizer.type=adam", "optimizer.learning_rate=0.01", GROWING],
        &["optimizer.type=momentum", "optimizer.lazy=false", "optimizer.clip_norm=0.02"],
        &["model.tables=[{name='emb', dim=3, min_count=3, decay=0.5, shrink_every=7}]"],
        &["optimizer.frozen=['hidden.w']", "dataset.in_memory=true", "dataset.shuffle=local"],
        // Each rank's share ends inside a parameter, which has several chunks.
        &["optimizer.type=sgd", "model.layers.hidden.units=4001", "trainer.epochs=2"],
    ] {
        let (alone, expected) = train(&folder, 1, &[model, &["dataset.readers=1"]].concat());
        for size in [1, 2, 3] {
            let keys = [model, &[DOWNPOUR, "trainer.staleness=0", "dataset.readers=3"]].concat();
            let (report, weights) = train(&folder, size, &keys);
            assert_weights_close(&weights, &expected);
            assert!((report.train.loss.unwrap() - alone.train.loss.unwrap()).abs() < 1e-5);
        }
    }
}

#[test]
fn each_row_is_trained_and_dumped_once_however_the_rows_are_shared() {
    let folder = Folder::new();
    write_parts(&folder, &[2500, 0, 3, 700]);
    for rows in [
        &["dataset.readers=1"][..],
        &["dataset.readers=3", "dump.ordered=true", "trainer.wire=bf16"],
        &["dataset.shard=files", "dataset.shuffle=local", GROWING],
        &["dataset.in_memory=true"],
        &["dataset.in_memory=true", "dataset.shuffle=global"],
    ] {
        let keys = [DOWNPOUR, "trainer.epochs=2", "dataset.batch_size=4"];
        let (report, _) = train(&folder, 3, &[&keys, rows].concat());
        assert_eq!([report.rows_read, report.rows_used, 2 * report.dump_lines], [6406; 3]);
        assert_eq!(folder.dumped_ins_ids(), ins_ids(0..3203));
        assert!(report.train.get("auc").unwrap() > 0.8, "{rows:?}: {report:?}");
    }
}

#[test]
fn no_batch_lacks_more_updates_than_the_staleness() {
    let folder = Folder::with_rows(1500);
    let counter = "{ name = 'seen', op = 'data_norm', inputs = ['dense'], decay = 1 },";
    let config = CONFIG.replace("layers = [", &format!("layers = [{counter}"));
    folder.write("run.toml", config.replace(r#"["vec", "dense"]"#, r#"["vec", "seen"]"#));
    let keys = [DOWNPOUR, "trainer.staleness=7", "dataset.batch_size=1", "dataset.readers=4"];
    let worst = on_ranks(&folder, 2, &keys, |builder, _| {
        let worst = Arc::new(AtomicUsize::new(0));
        let noted = Arc::clone(&worst);
        let note = move |event: &BatchEvent<'_>| {
            let batch: usize =
                str::from_utf8(&event.scope.ins_id(0)[1..]).unwrap().parse().unwrap();
            // The layer counts the rows that it has been trained on, from 10,000.
            let trained = event
                .scope
                .get("seen.batch_size")?
                .floats()
                .iter()
                .copied()
                .fold(f32::MAX, f32::min);
            noted.fetch_max(
                batch.saturating_sub(trained.round() as usize - 10_000),
                Ordering::Relaxed,
            );
            Ok(())
        };
        builder.on_batch(note).build()?.train().map(|_| worst.load(Ordering::Relaxed))
    });
    let worst = worst.into_iter().map(Result::unwrap).max().unwrap();
    assert!((3..=7).contains(&worst), "{worst}");
}

#[test]
fn a_rank_that_has_finished_its_rows_can_still_stop_the_job() {
    let folder = Folder::new();
    write_parts(&folder, &[20_000, 1]);
    let config =
        format!("trainer = {{ output = 'out', log_every = 99999 }}\n{}", folder.read("run.toml"));
    folder.write("run.toml", config);
    let keys = [DOWNPOUR, "dataset.shard=files", "dataset.batch_size=1"];
    let (idle_rank, done) = (Arc::new(OnceLock::new()), Arc::new(AtomicUsize::new(0)));
    let total = Arc::clone(&done);
    let outcomes = on_ranks(&folder, 2, &keys, move |builder, rank| {
        let (idle_rank, done) = (Arc::clone(&idle_rank), Arc::clone(&done));
        if rank == 1 {
            idle_rank.get_or_init(|| builder.cancel_handle());
        }
        let stop = move |_: &BatchEvent<'_>| {
            assert!(done.fetch_add(1, Ordering::Relaxed) != 500 || idle_rank.wait().stop());
            Ok(())
        };
        builder.on_batch(stop).build()?.train()
    });
    all_fail(outcomes, &["can be resumed"]);
    assert!(total.load(Ordering::Relaxed) < 600);
}

#[test]
fn the_others_take_over_the_batches_of_a_rank_that_is_held_up() {
    let folder = Folder::with_rows(2000);
    let keys = [DOWNPOUR, "trainer.staleness=9999", "dataset.batch_size=1", "dataset.readers=1"];
    let done = Arc::new(AtomicUsize::new(0));
    let shares = on_ranks(&folder, 3, &keys, move |builder, rank| {
        let (done, own) = (Arc::clone(&done), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&own);
        let hold = move |_: &BatchEvent<'_>| {
            counted.fetch_add(1, Ordering::Relaxed);
            if done.fetch_add(1, Ordering::Relaxed) > 500 && rank == 0 {
                wait_until("the others to finish", || done.load(Ordering::Relaxed) >= 1990);
            }
            Ok(())
        };
        assert_eq!(builder.on_batch(hold).build()?.train()?.rows_used, 2000);
        Ok(own.load(Ordering::Relaxed))
    });
    assert!(*shares[0].as_ref().unwrap() <= 511, "{shares:?}");
}

#[test]
fn a_failure_or_a_key_that_cannot_apply_ends_all_ranks() {
    let folder = Folder::with_rows(0);
    folder.write("data.txt", lines(0..900) + "1 r 1 x\n");
    let run = |keys: &[&'static str]| {
        on_ranks(&folder, 3, &[&[DOWNPOUR], keys].concat(), |builder, _| builder.build()?.train())
    };
    all_fail(run(&[]), &["data.txt", "901", "click"]);
    all_fail(run(&["optimizer.type=sgd", "optimizer.learning_rate=1e30"]), &["loss"]);
    all_fail(run(&["trainer.batches_per_step=3"]), &["batches_per_step", "has no steps"]);
}
