//! Data frames from Rust. The Python package's tests cover them with other libraries and features.

use std::sync::Arc;

use oxteam::arrow_array::cast::AsArray;
use oxteam::arrow_array::types::{Float32Type, UInt64Type};
use oxteam::arrow_array::{
    ArrayRef, Float32Array, Int64Array, RecordBatch, RecordBatchIterator, StringArray,
};
use oxteam::collective::Cluster;
use oxteam::*;

use crate::support::*;

const ROWS: usize = 300;

/// The cells of a row: its id, its label, a price and an item.
fn cells(n: usize) -> (String, i64, f32, String) {
    let item = n * 7 % 20;
    (format!("r{n}"), item.is_multiple_of(2).into(), (n % 13) as f32 / 8.0, format!("i{item}"))
}

fn batch(rows: std::ops::Range<usize>) -> RecordBatch {
    let all = || rows.clone().map(cells);
    RecordBatch::try_from_iter([
        ("id", Arc::new(StringArray::from_iter_values(all().map(|it| it.0))) as ArrayRef),
        ("click", Arc::new(Int64Array::from_iter_values(all().map(|it| it.1)))),
        ("price", Arc::new(Float32Array::from_iter_values(all().map(|it| it.2)))),
        ("item", Arc::new(StringArray::from_iter_values(all().map(|it| it.3)))),
    ])
    .unwrap()
}

/// All rows, in record batches of this many.
fn frame(chunk: usize) -> DataFrame {
    let whole = batch(0..ROWS);
    let chunks = (0..ROWS).step_by(chunk).map(|at| Ok(whole.slice(at, chunk.min(ROWS - at))));
    DataFrame::from_reader(RecordBatchIterator::new(chunks, whole.schema())).unwrap()
}

/// A folder with the same rows as CSV, and a run on them.
fn run() -> (Folder, TrainerDesc) {
    let line = |(id, click, price, item)| format!("{id},{click},{price},{item}\n");
    let (folder, lines) = (Folder::new(), (0..ROWS).map(cells).map(line).collect::<String>());
    folder.write("data.csv", format!("id,click,price,item\n{lines}"));
    folder.write(
        "run.toml",
        r#"
        trainer = { worker = "sync", batches_per_step = 2, epochs = 2 }
        eval.holdout = 0.2
        model.preset = "dnn"
        [dataset]
        files = ["data.csv"]
        format = "csv"
        batch_size = 16
        readers = 2
        shuffle = "local"
        ins_id = "id"
        slots = [
          { name = "click", type = "label" },
          { name = "price", type = "float" },
          { name = "item", type = "category" },
        ]"#,
    );
    let desc = folder.desc(&[]);
    (folder, desc)
}

fn trained(builder: TrainerBuilder) -> Result<MultiTrainer> {
    let mut trainer = builder.build()?;
    trainer.train().map(|_| trainer)
}

#[test]
fn a_frame_gives_the_model_of_its_file_wherever_its_batches_end() {
    let (_folder, desc) = run();
    let expected = weight_bits(&trained(MultiTrainer::builder(desc.clone())).unwrap());
    for chunk in [1, 7, ROWS] {
        let trainer = trained(MultiTrainer::builder(desc.clone()).data(frame(chunk))).unwrap();
        assert_eq!(weight_bits(&trainer), expected, "{chunk}");
    }
}

#[test]
fn a_pipeline_learns_the_same_from_a_frame_and_its_file() {
    let (_folder, desc) = run();
    let mut desc = desc.expanded().unwrap();
    desc.trainer.worker = None;
    let last = desc.model.as_mut().unwrap().layers.last_mut().unwrap();
    *last = last.clone().device("cpu:1");
    assert!(heter::split(&desc).unwrap().stages().len() > 1);
    let weights = |builder| weight_bits(&trained(builder).unwrap());
    let builder = || MultiTrainer::builder(desc.clone());
    assert_eq!(weights(builder().data(frame(7))), weights(builder()));
}

#[test]
fn a_trainer_goes_from_frames_to_files_and_back() {
    let (folder, mut desc) = run();
    desc.eval = None;
    let builder = MultiTrainer::builder(desc).data(batch(0..100)).eval_data(batch(0..30));
    let mut trainer = builder.build().unwrap();
    assert_eq!(trainer.train().unwrap().rows_used, 200);
    trainer.set_files([folder.path("data.csv")]);
    assert_eq!(trainer.train().unwrap().rows_used, 600);
    trainer.set_data(batch(0..50));
    assert_eq!(trainer.train().unwrap().rows_used, 100);
    assert_eq!(trainer.evaluate().unwrap().rows, 30);
}

#[test]
fn scores_and_dumps_come_as_columns() {
    let (folder, mut desc) = run();
    desc.trainer.output = Some(folder.path("out"));
    let mut trainer = trained(MultiTrainer::builder(desc)).unwrap();
    let dump = DumpDesc::new(["pred", "click"]).format(DumpFormat::Exact).ordered(true);
    trainer.set_dump(dump.path(folder.path("dump")));
    trainer.infer().unwrap();

    let dump = read_dump(folder.path("dump")).unwrap();
    let ins_ids = dump["ins_id"].as_string::<i64>().iter().flatten();
    let mut rows: Vec<(usize, f32, u64)> = (ins_ids.zip(0..))
        .map(|(id, at)| {
            let pred = dump["pred"].as_primitive::<Float32Type>().value(at);
            (id[1..].parse().unwrap(), pred, dump["click"].as_primitive::<UInt64Type>().value(at))
        })
        .collect();
    rows.sort_by_key(|row| row.0);
    assert!(rows.iter().map(|row| row.2).eq((0..ROWS).map(|n| cells(n).1 as u64)));

    let predictor = Predictor::load(folder.path("out/model")).unwrap();
    let scores = predictor.predict_data(frame(7)).unwrap();
    let scores = scores["pred"].as_primitive::<Float32Type>().values();
    assert_eq!(scores.len(), ROWS);
    assert!(scores.iter().zip(&rows).all(|(score, row)| (score - row.1).abs() < 1e-6));
    let of_file = predictor.predict_data(Data::Files(vec![folder.path("data.csv")])).unwrap();
    assert_eq!(of_file["pred"].as_primitive::<Float32Type>().values(), scores);
    assert_eq!(of_file["ins_id"].as_string::<i64>().value(5), "r5");
}

#[test]
fn init_describes_a_frame() {
    let mut options = InitOptions::default();
    options.label = vec!["click".to_owned()];
    let mut desc = TrainerDesc::from_toml(&init_config(frame(7), options).unwrap()).unwrap();
    assert!(desc.dataset.files.is_empty());
    desc.trainer.output = None;
    let report = MultiTrainer::builder(desc).data(frame(7)).build().unwrap().train().unwrap();
    assert!(report.eval.unwrap().get("auc") > Some(0.95));
}

#[test]
fn ranks_share_one_frame_and_notice_when_theirs_differ() {
    let (_folder, desc) = run();
    let on_ranks = |frames: [RecordBatch; 2], desc: &TrainerDesc| {
        let rank = |(cluster, frame): (Cluster, RecordBatch)| {
            let builder = MultiTrainer::builder(desc.clone()).cluster(&cluster).data(frame);
            std::thread::spawn(move || builder.build()?.train())
        };
        let ranks = Vec::from_iter(Cluster::threads(2).into_iter().zip(frames).map(rank));
        within_deadline(|| Vec::from_iter(ranks.into_iter().map(|it| it.join().unwrap())).remove(0))
    };
    let alone = MultiTrainer::new(desc.clone()).unwrap().train().unwrap();
    let shared = on_ranks([batch(0..ROWS), batch(0..ROWS)], &desc).unwrap();
    assert_eq!(shared.rows_used, alone.rows_used);
    assert!((shared.train.loss.unwrap() - alone.train.loss.unwrap()).abs() < 1e-5);

    let halves = || [batch(0..150), batch(150..ROWS)];
    let error = on_ranks(halves(), &desc).unwrap_err().to_string();
    assert_says(&error, &["a data frame of 150 rows", "dataset.shard = \"none\""]);
    let mut own = desc.clone();
    (own.dataset.shard, own.eval) = (Some(Shard::None), None);
    assert_eq!(on_ranks(halves(), &own).unwrap().rows_used, 2 * ROWS as u64);
}

#[test]
fn what_a_frame_cannot_do_is_refused() {
    let (folder, mut desc) = run();
    desc.trainer.output = Some(folder.path("out"));
    let error = MultiTrainer::builder(desc).data(frame(7)).follow(|_| Ok(())).unwrap_err();
    assert_says(&error.to_string(), &["periods are read from files"]);

    let (whole, other) = (batch(0..3), batch(0..3).project(&[0, 2, 1, 3]).unwrap());
    let mixed = RecordBatchIterator::new([Ok(whole.clone()), Ok(other)], whole.schema());
    let error = DataFrame::from_reader(mixed).unwrap_err();
    assert_says(&error.to_string(), &["record batch 2 has other columns"]);
}
