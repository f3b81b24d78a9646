//! The downpour worker, on ranks that are threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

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
fn the_others_pass_a_rank_that_is_held_up_by_no_more_than_the_staleness() {
    let folder = Folder::with_rows(3000);
    let keys = [DOWNPOUR, "trainer.staleness=40", "dataset.batch_size=1", "dataset.readers=1"];
    let (done, was_held) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let seen = Arc::clone(&was_held);
    let reports = on_ranks(&folder, 3, &keys, move |builder, rank| {
        let (done, was_held) = (Arc::clone(&done), Arc::clone(&was_held));
        let hold = move |_: &BatchEvent<'_>| {
            let before = done.fetch_add(1, Ordering::Relaxed);
            if rank == 1 && before > 1000 && !was_held.swap(true, Ordering::Relaxed) {
                // Up to 40 earlier batches may still be under way, and 40 later ones may start.
                let mut last = before;
                wait_until("the others to stop", || {
                    std::thread::sleep(Duration::from_millis(200));
                    std::mem::replace(&mut last, done.load(Ordering::Relaxed)) == last
                });
                assert!(last <= before + 2 * 40 + 1, "{before} to {last}");
            }
            Ok(())
        };
        builder.on_batch(hold).build()?.train()
    });
    assert!(seen.load(Ordering::Relaxed));
    assert!(reports.into_iter().all(|report| report.unwrap().rows_used == 3000));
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
