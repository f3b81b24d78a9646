//! CSV and TSV, with the search for a separator and a header.

#![no_main]

use oxteam_dataset::{Format, testing};

libfuzzer_sys::fuzz_target!(|input: ([bool; 5], &[u8])| {
    let ([tabs, header, quotes, content, given_header], bytes) = input;
    let desc = testing::every_kind_of_slot(if tabs { Format::Tsv } else { Format::Csv });
    let names: &[u8] = if given_header { b"c;y;x;x;n;tags;w;key\n" } else { b"" };
    let _ = testing::parse(
        &desc.header(header).quotes(quotes).content(content),
        &[names, bytes].concat(),
    );

    let (desc, text) = oxteam_fuzz::numbers(bytes, b',', content, quotes);
    let _ = testing::parse(&desc.format(Format::Csv).header(false), &text);
});
