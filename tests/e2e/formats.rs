//! Every format, and files as people save them.

use std::sync::Arc;

use oxteam::{MultiTrainer, category_id};
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::file::writer::SerializedFileWriter;

use crate::support::*;

/// The rows of [`line`]: the ins_id, the label, two floats and the items.
fn cells(n: usize) -> (String, String, [String; 2], Vec<String>) {
    let tokens: Vec<String> = line(n).split_whitespace().map(str::to_owned).collect();
    (
        tokens[1].clone(),
        tokens[3].clone(),
        [tokens[5].clone(), tokens[6].clone()],
        tokens[8..].to_vec(),
    )
}

fn parquet_file(rows: usize) -> Vec<u8> {
    let schema = "message rows { required binary id (UTF8); required int64 click; repeated double dense; repeated int64 items; }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    for rows in (0..rows).map(cells).collect::<Vec<_>>().chunks(700) {
        let mut group = writer.next_row_group().unwrap();
        macro_rules! column {
            ($type:ty, $lists:expr, $repeated:expr) => {
                let lists: Vec<Vec<_>> = rows.iter().map($lists).collect();
                let starts: Vec<i16> = lists
                    .iter()
                    .flat_map(|list| (0..list.len()).map(|at| i16::from(at > 0)))
                    .collect();
                let (present, mut column) =
                    (vec![1; starts.len()], group.next_column().unwrap().unwrap());
                let levels = |levels| $repeated.then_some(levels);
                column
                    .typed::<$type>()
                    .write_batch(&lists.concat(), levels(&present[..]), levels(&starts[..]))
                    .unwrap();
                column.close().unwrap();
            };
        }
        column!(ByteArrayType, |row| vec![ByteArray::from(row.0.as_str())], false);
        column!(Int64Type, |row| vec![row.1.parse::<i64>().unwrap()], false);
        column!(DoubleType, |row| row.2.iter().map(|x| x.parse::<f64>().unwrap()).collect(), true);
        column!(Int64Type, |row| row.3.iter().map(|id| id.parse::<i64>().unwrap()).collect(), true);
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn the_same_rows_in_each_format_give_the_same_model_and_dump() {
    const ROWS: usize = 2500;
    let text = |spell: &dyn Fn(String, String, [String; 2], Vec<String>) -> String| -> Vec<u8> {
        (0..ROWS)
            .map(cells)
            .map(|(id, y, x, items)| spell(id, y, x, items) + "\n")
            .collect::<String>()
            .into()
    };
    let each = |items: &[String], before: &str, after: &str| {
        items.iter().map(|item| format!(" {before}{item}{after}")).collect::<String>()
    };
    let csv = [
        b"items,click,id,dense,dense\n".to_vec(),
        text(&|id, y, [a, b], items| format!("{},{y},{id},{a},{b}", items.join("|"))),
    ]
    .concat();
    let (by_name, listed) = ("dataset.ins_id=id", "dataset.slots.items.separator=|");
    let files: [(&str, Vec<u8>, &[&str]); 10] = [
        ("multislot", zstd::encode_all(lines(0..ROWS).as_bytes(), 1).unwrap(), &[]),
        ("csv", csv.clone(), &[by_name, listed]),
        ("csv", gzip(csv), &[by_name, listed]),
        (
            "tsv",
            text(&|id, y, [a, b], items| format!("{id}\t{y}\t{a}\t{b}\t{}", items.join(","))),
            &["dataset.header=false", "dataset.slots.items.separator=,"],
        ),
        (
            "slot:value",
            text(&|id, y, [a, b], items| {
                format!("dense:{a} click:{y}{} id:{id} dense:{b}", each(&items, "items:", ""))
            }),
            &[by_name],
        ),
        (
            "value:slot",
            text(&|id, y, [a, b], items| {
                format!("{id}:id {y}:click {a}:dense {b}:dense{}", each(&items, "", ":items"))
            }),
            &[by_name],
        ),
        (
            "libsvm",
            text(&|id, y, [a, b], items| {
                format!("{y}{} 100:{a} 101:{b} # {id}", each(&items, "", ":1"))
            }),
            &[
                "dataset.ins_id=comment",
                "dataset.slots.dense.column=100",
                "dataset.slots.items.weighted=false",
            ],
        ),
        (
            "libffm",
            text(&|id, y, [a, b], items| {
                format!("{y} 0:0:{a} 1:1:{b}{} # {id}", each(&items, "2:", ":1"))
            }),
            &["dataset.ins_id=comment"],
        ),
        ("parquet", parquet_file(ROWS), &[by_name]),
        ("parquet", gzip(parquet_file(ROWS)), &[by_name]),
    ];
    let folder = Folder::with_rows(ROWS);
    let run = |overrides: &[&str]| {
        let common = [
            "trainer.worker=sync",
            "trainer.batches_per_step=2",
            "dataset.batch_size=100",
            "dataset.shuffle=local",
            "dataset.shuffle_buffer=900",
            "eval.holdout=0.1",
            "dump.ordered=true",
            "dump.format=exact",
        ];
        let mut trainer = MultiTrainer::new(folder.desc(&[&common, overrides].concat())).unwrap();
        let eval = trainer.train().unwrap().eval;
        (weight_bits(&trainer), folder.dump(), eval)
    };
    let expected = run(&[]);
    for (format, bytes, overrides) in files {
        folder.write("data.txt", bytes);
        assert!(
            run(&[&[format!("dataset.format={format}").as_str()], overrides].concat()) == expected,
            "{format}"
        );
    }
}

const SLOTS: &str = r#"{ name = "y", type = "label" }, { name = "x", type = "float", default = 9 }, { name = "city", type = "category" }, { name = "n", type = "id" }"#;

#[test]
fn files_as_people_save_them_read_as_the_clean_one() {
    let clean = "y,x,city,n\n1,0.5,Zürich,260\n0,,75,18446744073709551615\n";
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    let (header, rows) = clean.split_once('\n').unwrap();
    let each_line = |text: &str, before: &str, after: &str| {
        text.lines().map(|line| format!("{before}{line}{after}\n")).collect::<String>()
    };
    let (first, second) = rows.split_once('\n').unwrap();
    let saved: Vec<Vec<u8>> = vec![
        format!("\u{feff}{clean}").into(),
        utf16(
            &format!("\u{feff}{}", clean.replace(',', "\t").replace('\n', "\r\n")),
            u16::to_le_bytes,
        ),
        utf16(clean, u16::to_be_bytes),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        format!("\n{}", clean.replace('\n', "\n \n,,,\n")).into(),
        clean.trim_end().into(),
        each_line(clean, "", "\t\t").into(),
        format!("{header}\n{first}\t\t\n{second}").replace(',', "\t").into(),
        each_line(clean, "", ",").into(),
        format!("{header}\n{}", each_line(rows, "", ",")).into(),
        each_line(clean, ",", "").into(),
        format!("{header}\n{}", each_line(rows, ",", "")).into(),
        format!(",{header}\n0,{first}\n1,{second}").into(),
        clean.replace(',', ", ").into(),
        clean.replace(',', ";").replace('.', ",").into(),
        format!("sep=;\n{}", clean.replace(',', ";")).into(),
        format!("Clicks, by city\nExported on 3 May,,,\n\n{clean}").into(),
        format!("{header}\n{first}\n\u{feff}{}\n{second}", header.to_uppercase()).into(),
        format!("Y,X,City,N\n{rows}").into(),
        each_line(&clean.replace(',', "\",\""), "\"", "\"").into(),
        clean.replace(",,", ",NA,").into(),
        clean.replace(",,", ",?,").into(),
        clean.replace("260", "260.0").replace("75", "75.0").into(),
        clean.replace("\n1,", "\n+1,").replace("\n0,", "\n-1,").into(),
        clean.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,").into(),
    ];
    let expected = [
        format!("\ty:1:1\tx:1:0.5\tcity:1:{}\tn:1:260", category_id("city", "Zürich")),
        format!("\ty:1:0\tx:1:9\tcity:1:{}\tn:1:{}", category_id("city", "75"), u64::MAX),
    ];
    for bytes in [clean.into()].into_iter().chain(saved) {
        let folder = echo(SLOTS, r#""y", "x", "city", "n""#, &bytes);
        assert_eq!(folder.infer(&["dataset.format=csv"]).report()["rows_read"], 2);
        assert_eq!(folder.dump(), expected, "{:?}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn each_file_has_its_own_header_and_separator() {
    let folder = echo(SLOTS, r#""x", "n""#, "y,x,city,n\n1,1,a,10\n");
    folder.write("more", "N;City;X;Y\n20;b;2,5;0\n");
    folder.infer(&["dataset.format=csv", r#"dataset.files=["data", "more"]"#]).report();
    assert_eq!(folder.dump(), ["\tx:1:1\tn:1:10", "\tx:1:2.5\tn:1:20"]);
}

#[test]
fn a_file_in_another_format_is_named_as_such() {
    for (bytes, overrides, saying) in [
        (parquet_file(1), &[][..], "set dataset.format = \"parquet\""),
        (lines(0..1).into(), &["dataset.format=parquet"], "no Parquet file"),
        (parquet_file(9)[..300].to_vec(), &["dataset.format=parquet"], "truncated"),
        (parquet_file(1), &["dataset.format=parquet"], "the file has no column `y`"),
        (b"\xfd7zXZ\0....".to_vec(), &[], "xz -d"),
        (b"1:y 2:x\n".to_vec(), &["dataset.format=slot:value"], "\"value:slot\""),
        (
            b"y;x;city;n\n".to_vec(),
            &["dataset.format=csv", "dataset.separator=,"],
            "separated by ';'",
        ),
        (
            b"y,x,city,n\n".to_vec(),
            &["dataset.format=csv", "dataset.header=false"],
            "dataset.header = true",
        ),
    ] {
        echo(SLOTS, r#""y""#, bytes).infer(overrides).fails(1, &["data", saying]);
    }
}

#[test]
fn libsvm_has_zeros_where_it_says_nothing_and_weights_on_its_ids() {
    let slots = r#"{ name = "y", type = "label" }, { name = "x", type = "float", width = 3 }, { name = "ids", type = "id" }"#;
    let folder = echo(
        slots,
        r#""y", "x", "ids", "ids.weights""#,
        "# header\n+1 qid:4 2:0.5 9:2 70:-1e-1\n-1",
    );
    folder.infer(&["dataset.format=libsvm", "dataset.ins_id=qid"]).report();
    assert_eq!(
        folder.dump(),
        [
            "4\t\ty:1:1\tx:3:0,0.5,0\tids:2:9,70\tids.weights:2:2,-0.1",
            "\t\ty:1:0\tx:3:0,0,0\tids:0:\tids.weights:0:"
        ]
    );
    for (bad, saying) in [
        ("1 2:1 2:3", "each of its numbers once"),
        ("1 7", "`index:value`, found \"7\""),
        ("2:1", "a label"),
    ] {
        folder.write("data", bad);
        folder.infer(&["dataset.format=libsvm"]).fails(1, &["data:1", saying]);
    }
}

#[test]
fn names_that_no_slot_takes_are_mentioned() {
    let folder = echo(SLOTS, r#""n""#, "y:1 n:5 m:6 m:7\n");
    let outcome = folder.infer(&["dataset.format=slot:value"]);
    assert_eq!(
        (
            outcome.report()["rows_used"].as_u64(),
            outcome.stderr.matches("\"m\", which no slot takes").count()
        ),
        (Some(1), 1)
    );
}

#[test]
fn columnar_files_give_nulls_lists_structs_and_every_codec() {
    let slots = r#"{ name = "u32", type = "id" }, { name = "negative", type = "float", default = 9 }, { name = "half", type = "float", width = "any" },
        { name = "decimal", type = "float" }, { name = "whole", type = "id" }, { name = "day", type = "id" }, { name = "nested", type = "id" },
        { name = "age", type = "id", column = "user.age" }, { name = "cell", type = "id", separator = "|" }"#;
    let fields = r#""u32", "negative", "half", "decimal", "whole", "day", "nested", "age", "cell""#;
    let expected = [
        "Paris -0.05 u32:1:4000000000 negative:1:-1 half:1:0.5 decimal:1:-0.05 whole:1:260 day:1:2 nested:3:1,2,3 age:1:30 cell:2:3,4",
        " 260 u32:0: negative:1:2 half:1:-2 decimal:1:260 whole:0: day:0: nested:0: age:0: cell:0:",
        "Rome  u32:1:1 negative:1:9 half:0: decimal:1:0 whole:1:7 day:1:0 nested:1:4 age:0: cell:0:",
    ];
    for format in ["parquet", "arrow"] {
        let file = std::fs::read(repository(&format!("tests/fixtures/types.{format}"))).unwrap();
        let (folder, format) = (echo(slots, fields, file), format!("dataset.format={format}"));
        folder.infer(&[&format, "dataset.ins_id=user.city", "dataset.content=decimal"]).report();
        assert_eq!(folder.dump(), expected.map(|line| line.replace(' ', "\t")));
        folder
            .infer(&[&format, "dataset.slots.whole.column=rounded"])
            .fails(1, &["data, row 1", "1.53e+19", "rounded this id"]);
        folder.infer(&[&format, "dataset.slots.day.time=day"]).report();
        assert_eq!(folder.dumped_ids("day"), [&[3][..], &[], &[1]]);
    }
}

#[test]
fn columnar_files_name_nested_fields_and_keep_the_places_of_nulls() {
    let read = |format: &str, keys: &str| {
        let nested = std::fs::read(repository(&format!("tests/fixtures/nested.{format}"))).unwrap();
        let folder = echo(&format!("{{ name = 'x', type = 'id', {keys} }}"), "'x'", &nested);
        let outcome = folder.infer(&[&format!("dataset.format={format}")]);
        outcome.report();
        (folder.dump().concat(), outcome.stderr.matches("within its lists").count())
    };
    for (keys, values, warnings) in [
        ("column = 'events.item', default = 0", "\tx:3:7,0,9\tx:1:1", 0),
        ("column = 'events.item'", "\tx:2:7,9\tx:1:1", 1),
        ("column = 'user.tags'", "\tx:2:1,2\tx:1:3", 0),
        (
            "column = 'cells', separator = '|', width = 4, default = 0",
            "\tx:4:1,2,0,3\tx:4:4,5,6,7",
            0,
        ),
    ] {
        for format in ["parquet", "arrow"] {
            assert_eq!(read(format, keys), (values.to_owned(), warnings), "{format}: {keys}");
        }
    }
    // Parquet's short names.
    assert_eq!(read("parquet", "column = 'events', default = 0").0, "\tx:3:7,0,9\tx:1:1");
    assert_eq!(read("parquet", "column = 'user'").0, "\tx:2:1,2\tx:1:3");
}

#[test]
fn a_spark_vector_is_read_with_its_indices() {
    let vectors = std::fs::read(repository("tests/fixtures/vectors.parquet")).unwrap();
    let read = |keys: &str, field: &str| {
        let folder =
            echo(&format!("{{ name = 'x', column = 'features', {keys} }}"), field, &vectors);
        folder.infer(&["dataset.format=parquet"]).report();
        folder.dump().concat()
    };
    assert_eq!(read("type = 'float', width = 3", "'x'"), "\tx:3:0.5,0,4\tx:3:1,2,3\tx:3:0,0,0");
    let weighted = "type = 'id', weighted = true";
    assert_eq!(read(weighted, "'x'"), "\tx:2:0,2\tx:3:0,1,2\tx:0:");
    assert_eq!(
        read(weighted, "'x.weights'"),
        "\tx.weights:2:0.5,4\tx.weights:3:1,2,3\tx.weights:0:"
    );
    echo("{ name = 'features', type = 'float', width = 2 }", "'features'", &vectors)
        .infer(&["dataset.format=parquet"])
        .fails(1, &["row 1", "features"]);
}

/// Nulls, lists, odd spellings and one bad row, in small pages and row groups.
#[test]
fn parquet_gives_the_same_with_dictionaries_as_without_and_as_csv() {
    use parquet::file::properties::{WriterProperties, WriterVersion};
    let word = |n: usize| ["a", "b c", "7.0", "7", "Zürich", "w9"][n % 6].repeat(1 + n % 5 / 4);
    let city =
        |n: usize| (n % 997 != 5).then(|| if n == 1500 { "1e+19".into() } else { word(n * n) });
    let tags =
        |n: usize| Vec::from_iter((0..n % 4).map(|at| format!("{}{}", word(n + at), n % 300)));
    let write = |properties: WriterProperties| {
        let schema = "message rows { optional binary city (UTF8); required int64 code; repeated binary tags (UTF8); }";
        let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
        let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties.into()).unwrap();
        for rows in [0..1800, 1800..2500] {
            let mut group = writer.next_row_group().unwrap();
            let bytes = |text: String| ByteArray::from(text.into_bytes());
            let mut column = group.next_column().unwrap().unwrap();
            let values: Vec<_> = rows.clone().filter_map(city).map(bytes).collect();
            let levels: Vec<_> = rows.clone().map(|n| i16::from(city(n).is_some())).collect();
            column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None).unwrap();
            column.close().unwrap();
            let mut column = group.next_column().unwrap().unwrap();
            let values: Vec<_> = rows.clone().map(|n| n as i64 % 90 - 9).collect();
            column.typed::<Int64Type>().write_batch(&values, None, None).unwrap();
            column.close().unwrap();
            let mut column = group.next_column().unwrap().unwrap();
            let values: Vec<_> = rows.clone().flat_map(tags).map(bytes).collect();
            let levels = |n: usize| {
                (0..(n % 4).max(1))
                    .map(move |at| (i16::from(!n.is_multiple_of(4)), i16::from(at > 0)))
            };
            let (present, repeats): (Vec<_>, Vec<_>) = rows.flat_map(levels).unzip();
            column
                .typed::<ByteArrayType>()
                .write_batch(&values, Some(&present), Some(&repeats))
                .unwrap();
            column.close().unwrap();
            group.close().unwrap();
        }
        writer.into_inner().unwrap()
    };
    let dump = |data: Vec<u8>, keys: &[&str]| {
        let slots = "{ name = 'city', type = 'category' }, { name = 'code', type = 'category', width = 1 }, { name = 'tags', type = 'category' }";
        let folder = echo(slots, "'city', 'code', 'tags'", data);
        let report = folder
            .infer(&[keys, &["dataset.batch_size=200", "dataset.on_bad_row=skip"]].concat())
            .report();
        assert_eq!(report["rows_used"], 2499);
        folder.dump()
    };
    let row = |n| {
        format!("{},{},{}\n", city(n).unwrap_or_default(), n as i64 % 90 - 9, tags(n).join("|"))
    };
    let csv = "city,code,tags\n".to_owned() + &(0..2500).map(row).collect::<String>();
    let small =
        || WriterProperties::builder().set_data_page_row_count_limit(300).set_write_batch_size(100);
    for shuffle in ["dataset.shuffle=none", "dataset.shuffle=local"] {
        let expected = dump(
            csv.clone().into(),
            &["dataset.format=csv", "dataset.slots.tags.separator=|", shuffle],
        );
        for properties in [
            small(),
            small().set_writer_version(WriterVersion::PARQUET_2_0),
            small().set_dictionary_enabled(false),
            small().set_dictionary_page_size_limit(600),
        ] {
            assert!(
                dump(write(properties.build()), &["dataset.format=parquet", shuffle]) == expected
            );
        }
    }
}

#[test]
fn a_parquet_file_of_no_bytes_has_no_rows() {
    let folder = Folder::with_rows(0);
    folder.write("parts/0", "");
    let run = ["dataset.format=parquet", "dataset.files=parts", "dataset.ins_id=id"];
    folder.train(&run).fails(1, &["no rows"]);
    folder.write("parts/1", parquet_file(200));
    assert_eq!(folder.train(&run).report()["rows_used"], 200);
    assert_says(folder.spawn(&["init", "parts", "--label=click"]).finish().printed(), &["parquet"]);
}
