//! Changes to a whole Arrow file, since random bytes never get past its footer.

#![no_main]

use oxteam_dataset::{Format, testing};

libfuzzer_sys::fuzz_target!(
    // The reader turns its decoder's panics into errors. One that escapes still aborts.
    init: std::panic::set_hook(Box::new(|_| ())),
    |changes: Vec<(u16, u8)>| {
        let mut bytes = include_bytes!("../../dataset/tests/every-kind.arrow").to_vec();
        for (at, byte) in changes {
            let at = usize::from(at) % bytes.len();
            bytes[at] = byte;
        }
        let _ = testing::parse(&testing::every_kind_of_slot(Format::Arrow), &bytes);
    }
);
