//! Formats, file lists, the canonical order, and bad rows.

use crate::support::*;

#[test]
fn multislot_takes_prefixes_skipped_slots_and_loose_spacing() {
    let slots = r#"{ name = "x", type = "skip" }, { name = "C1..C2", type = "id" }, { name = "w", type = "float", width = "any", scale = 2 }"#;
    let data = "\u{feff}1 a 1 c\t1 1 k1 2 no ne 1 7 0 2 .5 -1e1\r\n\n  \n1 b 1 é 1 k2 0  2 8\t9 1 18446744073709551615 0 ";
    let folder = echo(slots, r#""C1..C2", "w""#, data);
    folder.infer(&["dataset.ins_id=true", "dataset.content=true", "dataset.logkey=true"]).report();
    assert_eq!(
        folder.dump(),
        ["k1\tc\\t1\tC1:1:7\tC2:0:\tw:2:1,-20", "k2\té\tC1:2:8,9\tC2:1:18446744073709551615\tw:0:"]
    );
}

const TABLE_SLOTS: &str = r#"{ name = "y", type = "label" }, { name = "x", type = "float", width = 2 }, { name = "city", type = "category" }, { name = "n", type = "id" }"#;
const TABLE_FIELDS: &str = r#""y", "x", "city", "n""#;

#[test]
fn csv_and_tsv_read_alike_however_they_are_saved() {
    let id = |text: &str| oxteam::category_id("city", text);
    let expected = [
        format!("\ty:1:1\tx:2:0.5,-2\tcity:1:{}\tn:1:7", id("Paris")),
        "\ty:1:0\tx:2:1000,0\tcity:0:\tn:0:".to_owned(),
    ];
    for (data, overrides) in [
        ("y,x1,x2,city,n\n1,0.5,-2,Paris,7\n0,1e3,0,,\n", &["dataset.format=csv"][..]),
        (
            "\u{feff}N, extra, City, x, x, Y\r\n7, \"a,\"\"b\nc\", \"Paris\" , 0.5, -2, true\r\n\r\n, 5\", , 1000., 0, -1",
            &["dataset.format=csv"],
        ),
        (
            "+1\t0.5\t-2\tParis\t7\n0.0\t1000\t0\t\t\n",
            &["dataset.format=tsv", "dataset.header=false"],
        ),
        (
            "1;0.5;-2;Paris;7\n0;1000;0;;\n",
            &["dataset.format=csv", "dataset.header=false", "dataset.separator=;"],
        ),
    ] {
        let folder = echo(TABLE_SLOTS, TABLE_FIELDS, data);
        folder.infer(overrides).report();
        assert_eq!(folder.dump(), expected, "{data:?}");
    }
}

#[test]
fn csv_mistakes_name_their_line_and_cause() {
    for (data, saying) in [
        (
            "y,x1,x2,city,n\n1,0,0,\"a\nb\",1\n1,0,0,c\n",
            &["data:4", "expected 5 cells", "found 4"][..],
        ),
        ("y,x1,x2,city,n\n1,0,abc,c,1\n", &["data:2", "slot `x`", "a number", "\"abc\""]),
        ("y,x1,x2,city,n\nmaybe,0,0,c,1\n", &["data:2", "slot `y`", "`positive`"]),
        ("y,x1,x2,city,n\n1,0,0,c,1.53e+19\n", &["data:2", "slot `n`", "an id"]),
        ("y,x1,x2,city,n\n1,0,0,\"c,1\n", &["data:2", "never closed"]),
        ("y,x,x,citty,n\n", &["data:1", "no column `city`", "did you mean `citty`"]),
        ("y,x,x,city,n\n7,1,0,0,c,1\n8,1,0,0,c,1\n", &["data:1", "the header is one column short"]),
        ("y,x,x,city,n\n1,0,0,1.53E+19,1\n", &["data:2", "slot `city`", "rounded this id"]),
        ("1,0,0,c,1\ny,x,x,city,n\n1,0,0,c,1\n", &["data:1", "looks like data"]),
        ("y,x,x,city,n\n1,\"0,5\",0,c,1\n", &["data:2", "dataset.decimal_comma"]),
        ("y,x,x,city,n\n,0,0,c,1\n", &["data:2", "slot `y`", "a missing one"]),
        ("1,0,0,c,1\n", &["dataset.header = false"]),
        ("y,x1,x2,city,n\n", &["no rows"]),
        (
            "y,x,x,city,n\n1,0,0,\"tv,1\n1,0,0,c,1\n1,0,0,5\",1\n",
            &["data:2", "3 lines that look like rows"],
        ),
        ("y,x,x,city,n\n1,0,0,c,1\nn,x,x,city,y\n", &["data:3", "in another order"]),
    ] {
        echo(TABLE_SLOTS, TABLE_FIELDS, data).infer(&["dataset.format=csv"]).fails(1, saying);
    }
}

#[test]
fn stray_quotes_in_tsv_never_join_rows() {
    let folder = echo(r#"{ name = "c", type = "category" }"#, r#""c""#, "c\n\"Heat\nb\nTV 40\"\n");
    folder.infer(&["dataset.format=tsv"]).fails(1, &["data:2", "dataset.quotes = false"]);
    assert_eq!(
        folder.infer(&["dataset.format=tsv", "dataset.quotes=false"]).report()["rows_used"],
        3
    );
}

#[test]
fn random_quoted_cells_survive_block_boundaries() {
    let mut rng = fastrand::Rng::with_seed(11);
    let cell = |_| {
        (0..rng.usize(1..40)).map(|_| ['a', ',', '"', '\n', ' ', 'é'][rng.usize(..6)]).collect()
    };
    let cells: Vec<String> = (0..20_000).map(cell).collect();
    let data: String =
        cells.iter().map(|cell| format!("\"{}\"\n", cell.replace('"', "\"\""))).collect();
    let folder = echo(r#"{ name = "c", type = "category" }"#, r#""c""#, data);
    folder
        .infer(&["dataset.format=csv", "dataset.header=false", "dataset.batch_size=500"])
        .report();
    assert_eq!(
        folder.dump(),
        cells
            .iter()
            .map(|cell| format!("\tc:1:{}", oxteam::category_id("c", cell)))
            .collect::<Vec<_>>()
    );
}

#[test]
fn a_row_longer_than_a_block_is_read_whole() {
    let ids: Vec<String> = (0..300_000).map(|id| id.to_string()).collect();
    let folder = echo(
        r#"{ name = "ids", type = "id" }"#,
        r#""ids""#,
        format!("1 5\n300000 {}\n1 6\n", ids.join(" ")),
    );
    folder.infer(&[]).report();
    assert_eq!(
        folder.dump(),
        ["\tids:1:5", &format!("\tids:300000:{}", ids.join(",")), "\tids:1:6"]
    );
}

#[test]
fn batches_do_not_depend_on_files_compression_pipes_memory_or_readers() {
    let folder = Folder::with_rows(3000);
    folder.write("split/a", lines(0..5));
    folder.write("split/b", "");
    folder.write("split/c/0.gz", [gzip(lines(5..1000)), gzip(lines(1000..1001))].concat());
    folder.write("split/d", lines(1001..3000).trim_end());
    folder.write("split/_SUCCESS", "not data");
    // Training makes each dumped value depend on where all earlier batches began and ended.
    let run = |overrides: &[&str]| {
        let sync = [
            "trainer.worker=sync",
            "trainer.batches_per_step=2",
            "trainer.epochs=2",
            "dump.ordered=true",
            "dump.format=exact",
        ];
        assert_eq!(folder.train(&[&sync, overrides].concat()).report()["rows_read"], 6000);
        folder.dump()
    };
    let expected = run(&["dataset.readers=1"]);
    assert_eq!(expected.len(), 3000);
    assert!(run(&["dataset.files=split", "dataset.readers=7"]) == expected);
    assert!(
        run(&["dataset.files=split/*", "dataset.in_memory=true", "dataset.readers=3"]) == expected
    );
    assert!(run(&["dataset.files=split", "dataset.pipe_command=tr r q | tr q r"]) == expected);
}

#[test]
fn interleaving_takes_a_batch_from_each_file_in_turn() {
    let folder = Folder::with_rows(0);
    for (name, rows) in [("in/a", 0..5), ("in/b", 10..12), ("in/c", 20..23)] {
        folder.write(name, lines(rows));
    }
    folder
        .train(&[
            "dataset.files=in",
            "dataset.interleave=2",
            "dataset.batch_size=2",
            "dump.ordered=true",
        ])
        .report();
    let order: Vec<String> = folder.dump().iter().map(|line| line[..7].to_owned()).collect();
    assert_eq!(order, ins_ids([0, 1, 10, 11, 2, 3, 4, 20, 21, 22]));
}

const BAD_LINES: [(&str, &str); 11] = [
    ("1 x 1 0 2 0 0", "slot `items`: expected its count of values, found nothing"),
    ("1 x 1 0 2 0 0 3 7", "as many values as its count says, found the end of the line"),
    ("1 x 1 0 2 0 0 4000000000 7", "at most 16777216 values"),
    ("1 x 1 0 2 0 0 2 abc 3", "found \"abc\""),
    ("1 x 1 0 2 0 0 1 7x", "found \"7x\""),
    ("1 x 1 0 3 0 0 0 1 7", "slot `dense`: expected 2 value(s)"),
    ("1 x 1 0 2 0 0 1 7 1 8", "nothing after the last slot, found \"1 8\""),
    ("1 x 1 2 2 0 0 1 7", "slot `click`: expected a label"),
    ("2 x 1 0 2 0 0 1 7", "`1 <ins_id>`"),
    ("1 x 1 0 2 nan 0 1 7", "slot `dense`: expected a finite number, found NaN"),
    ("1 x 1 0 2 0 0 2 1 500", "an id below 50, the rows of table `emb`"),
];

#[test]
fn a_bad_row_fails_with_its_file_line_and_slot() {
    for (bad, saying) in BAD_LINES {
        let folder = Folder::with_rows(0);
        folder.write("data.txt", format!("{}\n{bad}\n{}", lines(0..40), lines(40..80)));
        folder.train(&[]).fails(1, &["data.txt:42: ", saying]);
        assert!(!folder.is_dump_complete());
    }
}

#[test]
fn skipped_rows_are_counted_and_limited() {
    let folder = Folder::with_rows(0);
    let bad: String = BAD_LINES.iter().map(|(bad, _)| format!("{bad}\n")).collect();
    // Some batches lose a few rows, and some lose all.
    folder.write("data.txt", [lines(0..41), bad.clone(), lines(41..80), bad].concat());
    let skip = ["dataset.on_bad_row=skip", "dataset.batch_size=4", "dump.ordered=true"];
    for variant in ["dataset.in_memory=false", "dataset.in_memory=true", "trainer.worker=sync"] {
        let outcome = folder.train(&[&skip[..], &["dataset.max_bad_share=0.5", variant]].concat());
        let report = outcome.report();
        assert_eq!(
            [&report["rows_read"], &report["rows_used"], &report["rows_skipped"]],
            [102, 80, 22]
        );
        assert_says(&outcome.stderr, &["warning: skipped data.txt:"]);
        assert_eq!(folder.dumped_ins_ids(), ins_ids(0..80));
    }
    folder.train(&skip).fails(1, &["22 of 102 rows are bad", "max_bad_share"]);
}

#[test]
fn mangled_lines_are_used_or_skipped_but_never_crash() {
    let mut rng = fastrand::Rng::with_seed(12);
    let mut data = Vec::new();
    for row in 0..5000 {
        let mut bytes = line(row).trim_end().as_bytes().to_vec();
        let at = rng.usize(1..bytes.len());
        match rng.usize(..3) {
            0 => bytes.truncate(at),
            1 => bytes[at] = b" \t\0-.e9\xff"[rng.usize(..8)],
            _ => bytes.insert(at, b" 01"[rng.usize(..3)]),
        }
        data.extend(bytes.into_iter().chain(*b"\n"));
    }
    let folder = Folder::with_rows(0);
    folder.write("data.txt", data);
    let report = folder
        .infer(&[
            "trainer.untrained=true",
            "dataset.on_bad_row=skip",
            "dataset.max_bad_share=1",
            "model.layers.hidden.activation=tanh",
        ])
        .report();
    assert_eq!(report["rows_read"], 5000);
    assert_eq!(report["dump_lines"], report["rows_used"]);
    assert!((1..5000).contains(&report["rows_skipped"].as_u64().unwrap()));
}

/// With eight readers, two threads cut the file until they meet a quote or a very long row.
#[test]
fn a_large_file_gives_the_same_rows_and_lines_when_several_threads_cut_it() {
    let slots = r#"{ name = "n", type = "id" }, { name = "pad", type = "skip" }"#;
    for odd_row in
        ["7,plain".to_owned(), "7,\"a\n8,b\"".to_owned(), format!("7,{}", "x".repeat(1 << 20))]
    {
        let row = |n: usize| match (n, n % 1009) {
            (7_000, _) => format!("{odd_row}\n"),
            (_, 0) => "\r\nn,pad\nbad,row\r\n".to_owned(),
            _ => format!("{n},{}\n", "x".repeat(if n == 5_000 { 30_000 } else { n % 700 })),
        };
        let folder =
            echo(slots, r#""n""#, format!("n,pad\n{}", (1..12_000).map(row).collect::<String>()));
        let [alone, together] = ["dataset.readers=1", "dataset.readers=8"].map(|readers| {
            let skipping = ["dataset.on_bad_row=skip", "dataset.rejects=rejects.tsv"];
            folder
                .infer(
                    &[&["dataset.format=csv", "dump.ordered=true", readers][..], &skipping]
                        .concat(),
                )
                .report();
            let mut rejects: Vec<String> =
                folder.read("rejects.tsv").lines().map(str::to_owned).collect();
            rejects.sort();
            (folder.dump(), rejects)
        });
        assert_eq!((alone.0.len(), alone.1.len()), (11_988, 1 + 11));
        assert!(alone == together);
    }
}
