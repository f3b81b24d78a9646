//! Files of pretrained vectors, whose layout is detected.

#![no_main]

use oxteam_base::{Cancel, ErrorKind};
use oxteam_dataset::{DatasetDesc, Schema, SlotDesc, VectorFiles};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let schema = Schema::new(&DatasetDesc::new([SlotDesc::category("item")])).unwrap();
    let (files, cancel) = ([file.path().to_owned()], Cancel::default());
    let vectors = VectorFiles::open(&schema, "item", &files, &Default::default(), &cancel);
    let outcome = vectors.and_then(|vectors| {
        vectors.read(&cancel, |ids, floats| {
            assert!(
                floats.len().is_multiple_of(ids.len()) && floats.iter().all(|it| it.is_finite())
            );
            Ok(())
        })
    });
    assert!(outcome.err().is_none_or(|error| error.kind() != ErrorKind::Panic));
});
