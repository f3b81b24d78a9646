//! CSV and TSV, with the search for a separator and a header.

#![no_main]

use oxteam_dataset::{DatasetDesc, Format, SlotDesc, trial};

libfuzzer_sys::fuzz_target!(|input: ([bool; 5], &[u8])| {
    let ([tabs, header, quotes, content, given_header], bytes) = input;
    let desc = trial::every_kind_of_slot(if tabs { Format::Tsv } else { Format::Csv });
    let names: &[u8] = if given_header { b"c;y;x;x;n;tags;w;key\n" } else { b"" };
    let _ = trial::parse(
        &desc.header(header).quotes(quotes).content(content),
        &[names, bytes].concat(),
    );

    // Bytes become the characters of numbers, so that nearly every input reaches their readers.
    let text: Vec<u8> =
        bytes.iter().map(|byte| b"01234567891,1,.-\n"[usize::from(*byte) % 17]).collect();
    let mut slots = [SlotDesc::id("id"), SlotDesc::float("x").width(1 + usize::from(content))];
    slots.rotate_left(quotes.into());
    let _ = trial::parse(&DatasetDesc::new(slots).format(Format::Csv).header(false), &text);
});
