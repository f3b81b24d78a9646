//! `slot:value`, `value:slot`, libsvm and libffm.

#![no_main]

use oxteam_dataset::{Format, trial};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for format in [Format::SlotValue, Format::ValueSlot, Format::LibSvm, Format::LibFfm] {
        let _ = trial::parse(&trial::every_kind_of_slot(format), bytes);
    }
});
