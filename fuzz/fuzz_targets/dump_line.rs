//! The dump reader's lines.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for field in oxteam_dump::DumpLine::parse(bytes).iter().flat_map(|line| line.fields()) {
        assert!(field.ids().is_none_or(|ids| ids.len() == field.floats().len()));
    }
});
