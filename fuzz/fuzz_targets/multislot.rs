//! MultiSlot text, and the gzip, zstd and UTF-16 around any text.

#![no_main]

use oxteam_dataset::{DatasetDesc, Format, SlotDesc, trial};

libfuzzer_sys::fuzz_target!(|input: (bool, bool, &[u8])| {
    let (content, drop_zeros, bytes) = input;
    let desc = trial::every_kind_of_slot(Format::MultiSlot).content(content).drop_zeros(drop_zeros);
    let _ = trial::parse(&desc, bytes);

    // Bytes become the characters of numbers, so that nearly every input reaches their readers.
    let text: Vec<u8> =
        bytes.iter().map(|byte| b"01234567891 1 .-\n"[usize::from(*byte) % 17]).collect();
    let mut slots = [SlotDesc::id("id"), SlotDesc::float("x").width(1 + usize::from(content))];
    slots.rotate_left(drop_zeros.into());
    let _ = trial::parse_either_way(&DatasetDesc::new(slots), &text);
});
