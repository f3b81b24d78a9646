//! MultiSlot text, and the gzip, zstd and UTF-16 around any text.

#![no_main]

use oxteam_dataset::{Format, testing};

libfuzzer_sys::fuzz_target!(|input: (bool, bool, &[u8])| {
    let (content, drop_zeros, bytes) = input;
    let desc =
        testing::every_kind_of_slot(Format::MultiSlot).content(content).drop_zeros(drop_zeros);
    let _ = testing::parse(&desc, bytes);

    let (desc, text) = oxteam_fuzz::numbers(bytes, b' ', content, drop_zeros);
    let _ = testing::parse_either_way(&desc, &text);
});
