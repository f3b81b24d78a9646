//! `slot:value`, `value:slot`, libsvm, libffm and JSON Lines.

#![no_main]

use oxteam_dataset::{Format, testing};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for format in
        [Format::SlotValue, Format::ValueSlot, Format::LibSvm, Format::LibFfm, Format::Jsonl]
    {
        let _ = testing::parse(&testing::every_kind_of_slot(format), bytes);
    }
});
