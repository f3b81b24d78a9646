//! Changes to rows with times, a side table, crosses and buckets, and the names of periods.

#![no_main]

use std::path::Path;

use oxteam::{ErrorKind, MultiTrainer, TrainerDesc};
use oxteam_dataset::{compare_periods, is_written_like, missing_periods};
use oxteam_fuzz::{Edit, Files, pick, write_files};

const CONFIG: &str = r#"
[dataset]
files = ["rows.csv"]
format = "csv"
readers = 1
joins = [{ files = ["items.csv"], on = "item" }]
slots = [
  { name = "user", type = "category", spelling = "canonical" },
  { name = "genre", type = "category", separator = "|" },
  { name = "both", type = "category", cross = ["user", "genre"] },
  { name = "hour", type = "category", column = "ts", time = "hour" },
  { name = "weekday", type = "category", column = "day", time = "weekday", time_format = "%d/%m/%Y" },
  { name = "item_age", type = "category", column = "ts", since = "released", log_buckets = 2 },
  { name = "band", type = "category", column = "age", boundaries = [18, 30, 60] },
]
"#;
const ROWS: &str = "user,item,age,ts,day
0.50,i1,25,2024-02-29T12:34:56.5+01:00,29/02/2024
12:34:56.5,i2,,1700000000123,01/01/1970
";
const ITEMS: &str = "item,genre,released\ni1,a|b,2020-01-01\ni2,,1600000000\n";

fn read(folder: &Path) -> oxteam::Result<u64> {
    Ok(MultiTrainer::new(TrainerDesc::from_file(folder.join("run.toml"))?)?.infer()?.rows_used)
}

libfuzzer_sys::fuzz_target!(|input: (Vec<(u8, Edit)>, [&str; 3])| {
    let (edits, names @ [first, second, _]) = input;
    assert_eq!(compare_periods(first, second), compare_periods(second, first).reverse());
    assert!(missing_periods(&names) >= 0);
    is_written_like(first, second);

    let texts = [("rows.csv", ROWS), ("items.csv", ITEMS)];
    let mut files = Files::from(texts.map(|(name, text)| (name.into(), text.into())));
    edits.iter().for_each(|(file, edit)| edit.apply(pick(&mut files, *file).1));
    files.insert("run.toml".into(), CONFIG.into());
    let folder = tempfile::tempdir().unwrap();
    write_files(folder.path(), &files);
    if let Err(error) = read(folder.path()) {
        assert!(!edits.is_empty() && error.kind() != ErrorKind::Panic, "{error}");
    }
});
