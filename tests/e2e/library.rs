//! The trainer as an application holds it.

use std::sync::{Arc, Mutex};

use oxteam::*;

use crate::support::*;

fn row(n: u64) -> Row {
    Row::new()
        .ins_id(format!("r{n:06}"))
        .floats([f32::from(n.is_multiple_of(2))])
        .floats([0.5, -0.5])
        .ids([n % 50])
}

#[test]
fn the_builder_makes_the_same_run_as_toml() {
    let folder = Folder::with_rows(200);
    let slots =
        [SlotDesc::label("click"), SlotDesc::float("dense").width(2), SlotDesc::id("items")];
    let model = ModelDesc::new([
        LayerDesc::new("vec", "embedding", ["items"]).with("table", "emb"),
        LayerDesc::new("features", "concat", ["vec", "dense"]),
        LayerDesc::new("hidden", "linear", ["features"])
            .with("units", 8)
            .with("activation", "relu"),
        LayerDesc::new("logit", "linear", ["hidden"]).with("units", 1),
        LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]),
    ]);
    let built = TrainerDesc::new(
        DatasetDesc::new(slots)
            .files([folder.path("data.txt")])
            .batch_size(16)
            .readers(1)
            .ins_id(true),
    )
    .model(model.tables([TableDesc::new("emb", 3).rows(50)]).loss("loss"))
    .trainer(TrainerOptions::default().device(device()))
    .optimizer(OptimizerDesc::new(OptimizerType::Adagrad, 0.1));
    let [built, read] = [built, folder.desc(&["dataset.readers=1"])].map(|desc| {
        let mut trainer = MultiTrainer::new(desc).unwrap();
        trainer.train().unwrap();
        weight_bits(&trainer)
    });
    assert_eq!(built, read);
}

#[test]
fn passes_carry_on_with_other_readers_rows_and_dumps() {
    let folder = Folder::with_rows(500);
    let sync = [
        "trainer.worker=sync",
        "trainer.batches_per_step=2",
        "optimizer.type=adam",
        "dataset.in_memory=true",
    ];
    let mut at_once =
        MultiTrainer::new(folder.desc(&[&sync[..], &["trainer.epochs=3"]].concat())).unwrap();
    at_once.train().unwrap();
    let mut trainer = MultiTrainer::new(folder.desc(&sync)).unwrap();
    for readers in [3, 1, 5] {
        trainer.set_readers(readers).unwrap();
        assert_eq!(trainer.train().unwrap().dump_lines, 500);
        assert!(
            trainer.worker_scope(readers - 1).is_ok() && trainer.worker_scope(readers).is_err()
        );
        // The rows are in memory now.
        folder.write("data.txt", "");
    }
    assert_eq!(weight_bits(&trainer), weight_bits(&at_once));

    trainer.set_rows((0..7).map(row));
    trainer.set_dump(DumpDesc::new(["items"]).path(folder.path("dump")));
    trainer.train().unwrap();
    assert_eq!(folder.dump()[6], "r000006\t\titems:1:6");
    trainer.set_files([folder.write("next.txt", lines(0..9))]);
    trainer.set_dump(None);
    assert_eq!((trainer.train().unwrap().rows_used, folder.dump().len()), (9, 7));
    trainer.set_files([""; 0]);
    assert_eq!(trainer.train().unwrap_err().key(), Some("dataset.files"));
    assert!(trainer.set_readers(0).is_err());
}

#[test]
fn scopes_hold_the_last_batch_and_fall_back_to_the_root() {
    let folder = Folder::with_rows(0);
    let desc = folder.desc(&["dataset.readers=1", "trainer.keep=logit@GRAD"]);
    let mut trainer = MultiTrainer::builder(desc).rows((0..20).map(row)).build().unwrap();
    trainer.train().unwrap();
    let scope = trainer.worker_scope(0).unwrap();
    assert_eq!((scope.rows(), scope.ins_id(0)), (4, &b"r000016"[..]));
    assert_eq!(scope.get("items").unwrap().ids(), [16, 17, 18, 19]);
    assert_eq!(scope.get("hidden").unwrap().shape(), [4, 8]);
    let [pred, click, gradient] =
        ["pred", "click", "logit@GRAD"].map(|name| scope.get(name).unwrap().floats()[0]);
    assert_eq!(gradient, (pred - click) / 4.0);
    assert_eq!(scope.get("hidden.w").unwrap(), trainer.root_scope().get("hidden.w").unwrap());
    assert_says(&scope.get("hidden@GRAD").unwrap_err().to_string(), &["trainer.keep"]);
    assert_says(
        &trainer.root_scope().get("hiden.w").unwrap_err().to_string(),
        &["did you mean `hidden.w`"],
    );
}

#[test]
fn rows_of_the_wrong_form_are_bad_rows() {
    let folder = Folder::with_rows(0);
    for (bad, saying) in [
        (Row::new().floats([1.0]), "expected 3 slots, found 1"),
        (Row::new().floats([1.0]).floats([1.0]).ids([]), "expected 2 value(s)"),
        (Row::new().floats([1.0]).ids([1, 2]).ids([]), "values of its type"),
        (Row::new().texts(["1"]).texts(["0.5", "x"]).ids([]), "a number"),
        (Row::new().floats([1.0]).floats([0.0, 0.0]).ids([50]), "an id below 50"),
        (row(1).content("c"), "dataset.content"),
    ] {
        let error = MultiTrainer::builder(folder.desc(&[]))
            .rows([row(0), bad])
            .build()
            .unwrap()
            .train()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Data);
        assert_says(&error.to_string(), &["row 2: ", saying]);
    }
}

/// Gives so many rows per pass.
struct Counter(u64, u64);

impl Reader for Counter {
    fn start(&mut self, _: usize) -> Result<()> {
        self.1 = 0;
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        self.1 += 1;
        Ok((self.1 <= self.0).then(|| row(self.1 - 1)))
    }
}

#[test]
fn a_reader_feeds_all_workers_and_callbacks_see_every_batch_and_epoch() {
    let folder = Folder::with_rows(0);
    let (batches, epochs) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let (batch_log, epoch_log) = (Arc::clone(&batches), Arc::clone(&epochs));
    let mut trainer =
        MultiTrainer::builder(folder.desc(&["dataset.readers=4", "trainer.epochs=2"]))
            .reader(Counter(1600, 0))
            .eval_rows((0..50).map(row))
            .on_batch(move |event| {
                batch_log.lock().unwrap().push((event.epoch, event.batch));
                Ok(())
            })
            .on_epoch(move |event| {
                epoch_log.lock().unwrap().push((
                    event.epoch,
                    event.train.rows,
                    event.eval.unwrap().rows,
                ));
                Ok(())
            })
            .build()
            .unwrap();
    let report = trainer.train().unwrap();
    assert_eq!(folder.dumped_ins_ids(), ins_ids(0..1600));
    assert_eq!(report.eval, Some(trainer.evaluate().unwrap()));
    batches.lock().unwrap().sort_unstable();
    assert_eq!(
        *batches.lock().unwrap(),
        (0..200).map(|n| (n as usize / 100, n % 100)).collect::<Vec<_>>()
    );
    assert_eq!(*epochs.lock().unwrap(), [(0, 1600, 50), (1, 1600, 50)]);
}

#[test]
fn cancelling_ends_an_endless_run_and_the_trainer_runs_again() {
    let folder = Folder::with_rows(0);
    let builder = MultiTrainer::builder(folder.desc(&[])).reader(Counter(u64::MAX, 0));
    let cancel = builder.cancel_handle();
    let stop_at_100 = move |event: &BatchEvent<'_>| {
        if event.batch == 100 {
            cancel.cancel();
        }
        Ok(())
    };
    let mut trainer = builder.on_batch(stop_at_100).build().unwrap();
    within_deadline(move || {
        assert_eq!(trainer.train().unwrap_err().kind(), ErrorKind::Cancelled);
        assert!(!folder.is_dump_complete());
        trainer.set_rows_from(Counter(10, 0));
        trainer.cancel_handle().cancel();
        assert_eq!(trainer.train().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(trainer.train().unwrap().dump_lines, 10);
        assert!(folder.is_dump_complete());
    });
}

#[test]
fn a_row_starts_alike_in_any_table_and_only_training_grows_one() {
    let folder = Folder::with_rows(0);
    let frozen = |tables: &str, seed: &str| {
        let desc = folder.desc(&["optimizer.learning_rate=0", tables, seed]);
        let mut trainer = MultiTrainer::builder(desc)
            .rows([9, 3, 3].map(row))
            .eval_rows([row(4)])
            .build()
            .unwrap();
        trainer.train().unwrap();
        trainer
    };
    let mut growing = frozen(r#"model.tables=[{ name = "emb", dim = 3 }]"#, "trainer.seed=0");
    let rows = |trainer: &MultiTrainer| trainer.root_scope().rows("emb", &[3, 9]).unwrap();
    assert_eq!(rows(&growing), rows(&frozen("model.tables.emb.rows=50", "trainer.seed=0")));
    assert_ne!(rows(&growing), rows(&frozen("model.tables.emb.rows=50", "trainer.seed=1")));
    assert!(rows(&growing).floats().iter().all(|w| *w != 0.0 && w.abs() <= 0.01));

    growing.set_rows([row(5)]);
    growing.set_dump(DumpDesc::new(["vec"]).path(folder.path("dump")));
    growing.infer().unwrap();
    assert_eq!(folder.dump(), ["r000005\t\tvec:3:0,0,0"]);
    assert_eq!(growing.root_scope().ids("emb").unwrap(), [3, 9]);
}

#[test]
fn a_growing_table_keeps_many_full_range_ids_apart() {
    let model = ModelDesc::default().tables([TableDesc::new("t", 1)]);
    let trainer = MultiTrainer::new(
        TrainerDesc::new(DatasetDesc::new([SlotDesc::id("id")]))
            .trainer(TrainerOptions::default().device(device()))
            .model(model),
    )
    .unwrap();
    let mut rng = fastrand::Rng::with_seed(13);
    let ids: Vec<u64> =
        (0..50_000).flat_map(|n| [n << 32, rng.u64(..)]).chain([u64::MAX]).collect();
    let values: Vec<f32> = (0..ids.len()).map(|n| n as f32).collect();
    trainer.root_scope().set_rows("t", &ids, &values).unwrap();
    assert!(trainer.root_scope().rows("t", &ids).unwrap().floats() == values);
    assert_eq!(trainer.root_scope().ids("t").unwrap().len(), ids.len());
}
