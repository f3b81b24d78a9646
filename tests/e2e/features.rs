//! Slots that are computed: crosses, times, buckets, shared columns, partitions and `max_len`.

use oxteam::*;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::support::*;

const CSV: &str = "dataset.format=csv";

fn bucket(slot: &str, number: i64) -> u64 {
    xxh3_64_with_seed(&number.to_le_bytes(), xxh3_64(slot.as_bytes()))
}

/// As docs/features.md defines it.
fn cross(slot: &str, ids: &[u64]) -> u64 {
    ids.iter().fold(xxh3_64(slot.as_bytes()), |hash, id| xxh3_64_with_seed(&id.to_le_bytes(), hash))
}

#[test]
fn a_cross_has_an_id_for_each_combination() {
    let slots = r#"{ name = "pair", type = "category", cross = ["user", "tags"] },
        { name = "user", type = "id" }, { name = "tags", type = "category", separator = "|" },
        { name = "triple", type = "category", cross = ["pair", "site"], default = "none" }"#;
    let folder = echo(slots, r#""pair", "triple""#, "site,user,tags\ns,7,a|b\ns,8,\nt,9,a\n");
    folder.infer(&[CSV]).report();
    let pair = |user, tag| cross("pair", &[user, category_id("tags", tag)]);
    assert_eq!(
        folder.dumped_ids("pair"),
        [vec![pair(7, "a"), pair(7, "b")], vec![], vec![pair(9, "a")]]
    );
    let triple = folder.dumped_ids("triple");
    assert_eq!(triple[1], [category_id("triple", "none")]);
    assert_eq!(triple[2], [cross("triple", &[pair(9, "a"), category_id("site", "t")])]);
}

#[test]
fn the_parts_of_a_time_follow_its_zone() {
    let part = |name: &str, zone: &str| {
        format!(
            r#"{{ name = "{name}", type = "float", column = "ts", time = "{name}", default = -1{zone} }}"#
        )
    };
    let names =
        ["year", "quarter", "month", "week", "day_of_year", "day", "weekday", "hour", "minute"];
    // Paris put its clocks forward at 01:00 UTC on Sunday, 31 March 2024.
    let data = "ts,n\n2024-03-31T00:59:00Z,1\n1711846800000,1\n2024-12-31 23:30,1\n,1\n";
    let parts = |zone: &str| {
        let folder = echo(
            &names.map(|name| part(name, zone)).join(","),
            &format!("{names:?}").replace(['[', ']'], ""),
            data,
        );
        folder.infer(&[CSV]).report();
        let columns = names.map(|name| folder.dumped_floats(name).concat());
        [0, 1, 2, 3].map(|row| columns.each_ref().map(|column| column[row] as i32))
    };
    assert_eq!(parts("")[2], [2024, 4, 12, 1, 366, 31, 1, 23, 30]);
    assert_eq!(parts(r#", zone = "-05:30""#)[0], [2024, 1, 3, 13, 90, 30, 5, 19, 29]);
    assert_eq!(
        parts(r#", zone = "Europe/Paris""#),
        [
            [2024, 1, 3, 13, 91, 31, 6, 1, 59],
            [2024, 1, 3, 13, 91, 31, 6, 3, 0],
            [2025, 1, 1, 1, 1, 1, 2, 0, 30],
            [-1; 9]
        ]
    );
}

#[test]
fn a_number_that_is_no_time_is_refused_until_its_format_is_given() {
    let slots = r#"{ name = "hour", type = "category", column = "ts", time = "hour", missing = ["0"] }, { name = "n", type = "skip" }"#;
    let folder = echo(slots, r#""hour""#, "ts,n\n14102100,1\n0,1\n14102113,1\n");
    folder.infer(&[CSV]).fails(1, &["data:2", "a time in `ts`", "14102100", "`time_format`"]);
    folder.infer(&[CSV, "dataset.slots.hour.time_format=%y%m%d%H"]).report();
    assert_eq!(
        folder.dumped_ids("hour"),
        [vec![category_id("hour", "0")], vec![], vec![category_id("hour", "13")]]
    );
}

#[test]
fn the_time_between_columns_keeps_its_seconds() {
    let slots = r#"{ name = "wait", type = "float", column = "ts", since = "shown", default = -1 },
        { name = "past", type = "skip", separator = "|" },
        { name = "gaps", type = "category", column = "ts", since = "past", boundaries = [60] }"#;
    let data =
        "ts,shown,past\n1709294401,2024-03-01 12:00:00,1709294000|1709294399\n1709294401,,\n";
    let folder = echo(slots, r#""wait", "gaps""#, data);
    folder.infer(&[CSV]).report();
    assert_eq!(folder.dumped_floats("wait"), [[1.0], [-1.0]]);
    assert_eq!(folder.dumped_ids("gaps"), [vec![bucket("gaps", 1), bucket("gaps", 0)], vec![]]);
}

#[test]
fn one_column_feeds_several_slots_in_every_format() {
    let slots = r#"{ name = "band", type = "category", column = "age", boundaries = [18, 30, 60] },
        { name = "hour", type = "id", column = "ts", time = "hour" }, { name = "day", type = "id", column = "ts", time = "day" },
        { name = "age", type = "float", scale = 2 }"#;
    let rows = [(17.5, 1_709_294_400), (18.0, 1_709_384_400), (60.0, 1_709_294_400)];
    let formats: [(&[&str], &str, &str); 5] = [
        (&[CSV], "age,ts\n", "AGE,TS"),
        (&[CSV, "dataset.header=false"], "", "TS,AGE"),
        (&[], "", "1 TS 1 AGE"),
        (&["dataset.format=slot:value"], "", "age:AGE ts:TS"),
        (&["dataset.format=jsonl"], "", r#"{"age": AGE, "ts": TS}"#),
    ];
    for (overrides, header, line) in formats {
        let lines = rows.map(|(age, ts)| {
            line.replace("AGE", &age.to_string()).replace("TS", &ts.to_string()) + "\n"
        });
        let folder =
            echo(slots, r#""band", "hour", "day", "age""#, header.to_owned() + &lines.concat());
        folder.infer(overrides).report();
        assert_eq!(
            folder.dumped_ids("band").concat(),
            [0, 1, 3].map(|it| bucket("band", it)),
            "{line}"
        );
        assert_eq!(folder.dumped_ids("hour").concat(), [12, 13, 12], "{line}");
        assert_eq!(folder.dumped_ids("day").concat(), [1, 2, 1], "{line}");
        assert_eq!(folder.dumped_floats("age").concat(), [35.0, 36.0, 120.0], "{line}");
    }
}

#[test]
fn max_len_keeps_one_end_of_a_list_with_its_weights() {
    let slots = r#"{ name = "last", type = "id", column = "ids", separator = "|", weighted = true, max_len = 2 },
        { name = "first", type = "id", column = "ids", separator = "|", weighted = true, max_len = 2, keep = "first" }"#;
    let folder = echo(slots, r#""last", "last.weights", "first""#, "ids,n\n1:5|2:6|3:7,0\n4:8,0\n");
    folder.infer(&[CSV]).report();
    assert_eq!(folder.dumped_ids("last"), [&[2, 3][..], &[4]]);
    assert_eq!(folder.dumped_floats("last.weights"), [&[6.0, 7.0][..], &[8.0]]);
    assert_eq!(folder.dumped_ids("first"), [&[1, 2][..], &[4]]);
}

#[test]
fn a_folders_name_is_a_column_unless_the_file_has_that() {
    let slots = r#"{ name = "n", type = "id" }, { name = "site", type = "category" },
        { name = "day", type = "id", column = "dt", time = "day" }"#;
    let formats: [(&[&str], [&str; 3]); 3] = [
        (&[CSV], ["n\n1\n", "n\n2\n", "site,n\nown,3\n"]),
        (&[CSV, "dataset.header=false"], ["1\n", "2\n", "3,own,2024-03-02\n"]),
        (&["dataset.format=jsonl"], [r#"{"n":1}"#, r#"{"n":2}"#, r#"{"n":3,"site":"own"}"#]),
    ];
    for (overrides, contents) in formats {
        let folder = echo(slots, r#""site", "day""#, "");
        let folders = [
            "dt=2024-03-01/site=a%2Fb",
            "dt=2024-03-02/site=__HIVE_DEFAULT_PARTITION__",
            "dt=2024-03-02/site=x",
        ];
        for (path, content) in folders.into_iter().zip(contents) {
            folder.write(&format!("lake/{path}/part-0"), content);
        }
        folder
            .infer(&[overrides, &["dataset.files=lake", "dataset.cache=cache"]].concat())
            .report();
        let site = |text| vec![category_id("site", text)];
        assert_eq!(folder.dumped_ids("site"), [site("a/b"), vec![], site("own")], "{overrides:?}");
        assert_eq!(folder.dumped_ids("day").concat(), [1, 2, 2]);
    }
}

#[test]
fn json_lines_give_what_csv_does() {
    let slots = r#"{ name = "y", type = "label" }, { name = "x", type = "float", width = 2, default = 0 },
        { name = "city", type = "category", column = "user.city" }, { name = "seen", type = "id", column = "past.item" }"#;
    let data = r#"{"id": "a", "y": true, "x": [0.5, 1e2], "user": {"city": "Zürich"}, "past": [{"item": 18446744073709551615}, {"item": "7"}]}

{"other": {"y": [1, {"x": 2}]}, "x": null, "y": 0, "id": 5, "user": {"city": 1.10}}
"#;
    let (folder, json) = (
        echo(slots, r#""y", "x", "city", "seen""#, data),
        ["dataset.format=jsonl", "dataset.ins_id=id"],
    );
    folder.infer(&json).report();
    assert_eq!(folder.dumped_ins_ids(), ["5", "a"]);
    assert_eq!(folder.dumped_floats("y"), [[1.0], [0.0]]);
    assert_eq!(folder.dumped_floats("x"), [[0.5, 100.0], [0.0, 0.0]]);
    assert_eq!(
        folder.dumped_ids("city").concat(),
        ["Zürich", "1.10"].map(|it| category_id("city", it))
    );
    assert_eq!(folder.dumped_ids("seen"), [&[u64::MAX, 7][..], &[]]);

    for (line, saying) in [
        (r#"{"y": 1, "x": [1, 2]"#, "expected one JSON object"),
        (r#"{"y": 1} {"y": 0}"#, "trailing characters"),
        (r#"{"y": 1, "y": 0}"#, "its key once"),
        (r#"{"y": {"a": 1}}"#, "a value or a list"),
        (r#"{"y": 1, "x": [1]}"#, "2 value(s)"),
        (r#"[{"y": 1}]"#, "jq"),
    ] {
        folder.write("data", format!("{data}{line}\n"));
        folder
            .infer(&[&json[..], &["trainer.overwrite=true"]].concat())
            .fails(1, &["data:4", saying]);
    }
    folder.write("data", data);
    let misspelt =
        folder.infer(&[json[0], "trainer.overwrite=true", "dataset.slots.city.column=user.cty"]);
    assert_says(&misspelt.stderr, &["has the key `user.cty`", "user.city"]);
}

#[test]
fn keys_that_cannot_work_together_are_refused() {
    for (slots, saying) in [
        (
            r#"{ name = "a", type = "category", cross = ["b", "n"] }, { name = "b", type = "category", cross = ["a", "n"] }"#,
            "a needs b needs a",
        ),
        (
            r#"{ name = "a", type = "category", cross = ["x", "n"] }, { name = "x", type = "float" }"#,
            "`x` holds numbers",
        ),
        (r#"{ name = "a", type = "category", cross = ["n"] }"#, "two or more"),
        (r#"{ name = "a", type = "category", boundaries = [2, 1] }"#, "that rise"),
        (r#"{ name = "a", type = "category", time = "hour", zone = "Paris" }"#, "Europe/Paris"),
        (r#"{ name = "a", type = "category", zone = "UTC" }"#, "needs `time`"),
        (r#"{ name = "a", type = "category", since = "n" }"#, "gives seconds"),
        (r#"{ name = "a", type = "float", max_len = 2 }"#, "any number of values"),
    ] {
        echo(slots, r#""a""#, "a,n,x\n1,1,1\n")
            .infer(&[CSV])
            .fails(2, &["dataset.slots[0]", saying]);
    }
    let unplaced = echo(r#"{ name = "a", type = "float", since = "n" }"#, r#""a""#, "1,1\n");
    unplaced.infer(&[CSV, "dataset.header=false"]).fails(2, &["no slot gives `n` a place"]);
}

#[test]
fn a_member_that_an_object_in_a_list_lacks_keeps_its_place() {
    let slots = r#"{ name = "ids", type = "id", column = "items.id", default = 0 },
        { name = "sizes", type = "id", column = "items.size", default = 9 }"#;
    let data = r#"{"items": [{"id": 1}, {"size": 5, "id": 2}, null, {"size": 6}]}"#;
    let folder = echo(slots, r#""ids", "sizes""#, data);
    folder.infer(&["dataset.format=jsonl"]).report();
    assert_eq!(folder.dumped_ids("ids"), [[1, 2, 0, 0]]);
    assert_eq!(folder.dumped_ids("sizes"), [[9, 5, 9, 6]]);
}
