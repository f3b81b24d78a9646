//! Working out a description from a file. Whatever is proposed must be a valid one.

#![no_main]

use oxteam_dataset::{Data, Hints, InferredDataset, Schema};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let files = [file.path().to_owned()];
    let hints = Hints { labels: vec!["1".to_owned()], ..Hints::default() };
    match InferredDataset::new(
        &Data::Files(files.into()),
        &hints,
        &Default::default(),
        &Default::default(),
    ) {
        Ok(inferred) => drop(Schema::new(&inferred.desc).unwrap()),
        Err(error) => assert!(
            error.key().is_none() && error.kind() != oxteam_base::ErrorKind::Panic,
            "{error}"
        ),
    }
});
