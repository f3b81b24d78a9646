//! `oxteam init`, on generated files that are shaped like well-known ones.

use fastrand::Rng;
use oxteam::*;

use crate::support::*;

fn init(data: impl AsRef<[u8]>, arguments: &[&str]) -> (Folder, Outcome) {
    let folder = Folder::new();
    folder.write("data", data);
    let outcome = folder.spawn(&[&["init", "data"], arguments].concat()).finish();
    (folder, outcome)
}

/// The config, and the evaluation of a run of it as it is, from another folder.
fn trained(data: impl AsRef<[u8]>, arguments: &[&str]) -> (DatasetDesc, serde_json::Value) {
    let (folder, outcome) = init(data, arguments);
    let desc =
        TrainerDesc::from_file(folder.write("elsewhere/run.toml", outcome.printed())).unwrap();
    let report = folder.start("train", "elsewhere/run.toml", &[]).finish().report();
    (desc.dataset, report["eval"].clone())
}

/// A letter for each slot: label, float, id, category, buckets, weight or skip.
fn kinds(dataset: &DatasetDesc) -> String {
    let letter = |slot: &SlotDesc| {
        if slot.log_buckets.is_some() {
            'b'
        } else {
            format!("{:?}", slot.kind).remove(0).to_ascii_lowercase()
        }
    };
    dataset.slots.iter().map(letter).collect()
}

fn rows(count: usize, mut row: impl FnMut(&mut Rng, usize) -> String) -> String {
    let mut rng = Rng::with_seed(count as u64);
    (0..count).map(|n| row(&mut rng, n) + "\n").collect()
}

/// Below `limit`, and small far more often than large.
fn skewed(rng: &mut Rng, limit: f64) -> u64 {
    limit.powf(rng.f64()) as u64 - 1
}

fn assert_learnt(eval: &serde_json::Value) {
    assert!(eval["auc"].as_f64().unwrap() > 0.85, "{eval}");
}

#[test]
fn criteo_has_counts_with_gaps_and_hexadecimal_categories() {
    let data = rows(3000, |rng, _| {
        let counts: Vec<i64> = (0..13)
            .map(|column| {
                skewed(rng, 10f64.powi(2 + column % 4)) as i64 - i64::from(column == 1) * 2
            })
            .collect();
        let hashes = (0..26).map(|column| {
            format!(
                "{:08x}",
                (skewed(rng, 9.0 + 40.0 * f64::from(column)) + 1).wrapping_mul(0x9e37_79b9) as u32
            )
        });
        let cells: Vec<String> = counts.iter().map(i64::to_string).chain(hashes).collect();
        let gaps = cells
            .into_iter()
            .enumerate()
            .map(|(at, cell)| if at > 0 && rng.usize(..5) == 0 { String::new() } else { cell });
        format!("{}\t{}", u8::from(counts[0] > 20), gaps.collect::<Vec<_>>().join("\t"))
    });
    let (dataset, eval) = trained(gzip(data), &["--label", "1"]);
    assert_eq!(
        (dataset.format, dataset.header, kinds(&dataset)),
        (Format::Tsv, false, format!("l{}{}", "b".repeat(13), "c".repeat(26)))
    );
    assert_learnt(&eval);
}

fn avazu() -> String {
    let row = |rng: &mut Rng, n: usize| {
        let code = (skewed(rng, 60.0) * 7919) % 24_000 + 375;
        let (site, position, other) =
            (skewed(rng, 300.0), rng.usize(..3), [-1, 100_084, 100_111][rng.usize(..3)]);
        format!(
            "{},{},{},{position},{:08x},{code},{other}",
            rng.u64(..),
            code % 2,
            14_102_100 + n / 500,
            site * 0x0123_4567
        )
    };
    "id,click,hour,banner_pos,site_id,C14,C20\n".to_owned() + &rows(3000, row)
}

#[test]
fn avazu_has_a_row_id_and_categories_that_look_like_numbers() {
    assert_says(
        &init(avazu(), &["--label", "click"]).1.stderr,
        &["column `id` is left out: a row id"],
    );
    for label in ["CLICK", "2"] {
        let (dataset, eval) = trained(avazu(), &["--label", label]);
        assert_eq!(
            (kinds(&dataset), &dataset.ins_id),
            ("slccccc".to_owned(), &TextColumn::from("id"))
        );
        assert_learnt(&eval);
    }
}

#[test]
fn a_spreadsheets_export_has_titles_semicolons_lists_and_odd_names() {
    let row = |rng: &mut Rng, n: usize| {
        let (price, rating) = (
            1000.0 * rng.f32(),
            if n.is_multiple_of(9) { "NA".to_owned() } else { rng.f32().to_string() },
        );
        let bought = if price < 300.0 { "bought" } else { "left" };
        format!("{n};{price};{rating};a|t{};{bought}\r", n % 7).replace('.', ",")
    };
    let data = "\u{feff}Sales;;;;\r\n\r\n;price (€);loss;tags;\"outcome, final\"\r\n".to_owned()
        + &rows(2000, row);
    for label in ["outcome, final", "5"] {
        let (dataset, eval) = trained(&data, &["--label", label]);
        assert_eq!((dataset.separator, kinds(&dataset)), (Some(';'), "sffcl".to_owned()));
        assert_eq!(
            (dataset.slots[3].separator, &dataset.slots[4].positive[..]),
            (Some('|'), &["bought".to_owned()][..])
        );
        assert_learnt(&eval);
    }
    let (dataset, _) = trained(
        &data,
        &["--label", "5", "--positive", "left", "--type", "loss=weight", "--type", "4=skip"],
    );
    assert_eq!((kinds(&dataset), &dataset.slots[4].positive[0][..]), ("sfwsl".to_owned(), "left"));
}

#[test]
fn formats_without_cells_are_recognised() {
    type Spell = fn(u8, f32, u64) -> String;
    let formats: [(Format, &str, &str, Spell); 6] = [
        (Format::SlotValue, "click", "lfc", |y, x, id| {
            format!("click:{y} dense:{x} dense:0.5 1:{id}")
        }),
        (Format::ValueSlot, "click", "lfc", |y, x, id| format!("{y}:click {x}:dense {id}:1 7:1")),
        (Format::MultiSlot, "2", "slfc", |y, x, id| format!("1 r{x} 1 {y} 2 {x} 0.5 2 {id} 99")),
        (Format::LibSvm, "1", "li", |y, x, id| {
            format!("{} {id}:1 5000:{x}", ["-1", "+1"][usize::from(y)])
        }),
        (Format::LibSvm, "label", "lff", |y, x, _| {
            format!("{y} 0:{x} 7:{}", 100.0 * (x + 2.0 * f32::from(y)))
        }),
        (Format::LibFfm, "1", "lcc", |y, x, id| format!("{y} 0:{id}:1 3:50:{x}")),
    ];
    for (format, label, expected, spell) in formats {
        let data = rows(1000, |rng, n| {
            spell(u8::from(n % 20 < 5), rng.f32() + n as f32 / 1e4, 1000 + 37 * (n as u64 % 20))
        });
        let (dataset, eval) = trained(data, &["--label", label]);
        assert_eq!((dataset.format, kinds(&dataset).as_str()), (format, expected));
        assert_learnt(&eval);
    }
    let (_, outcome) = init(
        std::fs::read(repository("dataset/tests/every-kind.parquet")).unwrap(),
        &["--label", "y"],
    );
    assert_eq!(TrainerDesc::from_toml(outcome.printed()).unwrap().dataset.format, Format::Parquet);
}

#[test]
fn classes_and_numbers_can_be_labels_too() {
    let data = rows(3000, |rng, n| {
        format!("{},{},k{}", n % 3, 500.0 + 100.0 * (n % 3) as f32 + rng.f32(), n % 6)
    });
    assert!(trained(&data, &["--label", "1"]).1["accuracy"].as_f64().unwrap() > 0.95);
    assert!(trained(&data, &["--label", "2"]).1["loss"].as_f64().unwrap() < 100.0);
}

#[test]
fn labels_that_a_config_cannot_spell_are_refused() {
    let data = b"y,x\nk\xe4ufer,1\nk\xf6ufer,2\nk\xe4ufer,3\n";
    init(data, &["--label", "y"]).1.fails(1, &["not UTF-8", "save the file"]);
}

#[test]
fn a_header_without_names_is_refused() {
    init("\"\n\"\x01\x01\x0b\n \n 2", &["--label", "1"]).1.fails(1, &["header names no column"]);
}

#[test]
fn decimal_commas_between_tabs_must_be_asked_for() {
    let data =
        rows(500, |rng, n| format!("{}\t{}", n % 2, rng.f32() + (n % 2) as f32).replace('.', ","));
    assert_learnt(&trained(data, &["--label", "1", "--decimal-comma"]).1);
}

#[test]
fn odd_marks_among_numbers_are_missing_and_an_index_is_no_feature() {
    let row = |rng: &mut Rng, n: usize| {
        let x = rng.f32();
        let written = ["-", "inf"].get(n % 50).map_or(x.to_string(), |mark| (*mark).to_owned());
        format!("{},{},{written}", n * 7 % 500, if x > 0.8 { "click" } else { "none" })
    };
    let (dataset, eval) =
        trained("Unnamed: 0,y,x\n".to_owned() + &rows(3000, row), &["--label", "y"]);
    assert_eq!(
        (kinds(&dataset).as_str(), &dataset.slots[2].missing[..]),
        ("slf", &["-".to_owned(), "inf".to_owned()][..])
    );
    assert_learnt(&eval);
}

#[test]
fn rare_labels_and_those_at_the_end_of_a_sorted_file_are_seen() {
    let config = |data: String, label: &str| {
        TrainerDesc::from_toml(init(data, &["--label", label]).1.printed()).unwrap().dataset
    };
    let fraud = config(
        rows(3000, |_, n| if n % 500 == 0 { "a,p,fraud" } else { "b,p,ok" }.to_owned()),
        "3",
    );
    assert_eq!((fraud.header, &fraud.slots[2].positive[0][..]), (false, "fraud"));
    let revenue = config(
        rows(1000, |rng, n| format!("{},{}", if n % 150 == 0 { n + 7 } else { 0 }, rng.f32())),
        "1",
    );
    assert_eq!((kinds(&revenue).as_str(), revenue.on_bad_row), ("ff", OnBadRow::Fail));
    let sorted = config(
        rows(300_000, |_, n| {
            format!("{},k{}", if n < 290_000 { "no sale" } else { "sale" }, n % 9)
        }),
        "1",
    );
    assert_eq!(sorted.slots[0].positive, ["sale"]);
}

#[test]
fn a_pipe_command_and_a_client_go_into_the_config() {
    let folder = Folder::new();
    folder.write("data", avazu().replace(',', "#"));
    let sets = [
        "--set",
        "storage.schemes.s3.read=cat \"${1#s3://}\"",
        "--set",
        "dataset.pipe_command=tr '#' ,",
    ];
    folder.write(
        "run.toml",
        folder
            .spawn(&[&["init", "s3://data", "--label", "click"][..], &sets].concat())
            .finish()
            .printed(),
    );
    assert_learnt(&folder.train(&[]).report()["eval"]);
}

#[test]
fn a_few_bad_rows_are_skipped_and_said() {
    let (folder, outcome) = init(avazu() + "1,2,3\n", &["--label", "click"]);
    assert_says(&outcome.stderr, &["1 of the first 3001 rows are bad", "data:3002"]);
    assert_eq!(
        TrainerDesc::from_file(folder.write("run.toml", outcome.printed()))
            .unwrap()
            .dataset
            .on_bad_row,
        OnBadRow::Skip
    );
}

#[test]
fn what_is_ambiguous_or_unusable_is_refused_with_its_cause() {
    let short = avazu().replacen("id,", "", 1);
    for (data, label, code, saying) in [
        (short.clone(), "click", 1, &["header is one column short"][..]),
        (short, "2", 1, &["header is one column short"]),
        (
            avazu() + "1.53e+19,0,14102100,0,a,375,-1\n",
            "click",
            1,
            &["column `id`", "1.53e+19", "rounded this id"],
        ),
        (avazu() + "1,0,14102100,0,1.53E+19,375,-1\n", "click", 1, &["site_id", "rounded this id"]),
        (avazu(), "clicks", 2, &["no column `clicks`", "did you mean `click`"]),
        (avazu(), "8", 2, &["from 1 to 7"]),
        (avazu(), "site_id", 1, &["different text(s)", "--positive"]),
        (
            avazu() + &"1,2,3\n".repeat(99),
            "click",
            1,
            &["data:3002", "99 of the first 3099 rows are bad"],
        ),
        (
            "y,price\n1,\"1,200\"\n0,35\n".to_owned(),
            "y",
            1,
            &["column `price`", "\"1,200\"", "--decimal-comma"],
        ),
        ("y;p\n1;1.200\n0;950\n".to_owned(), "y", 1, &["column `p`", "thousands or decimals"]),
        ("[{\"a\": 1, \"b\": 2}]\n".to_owned(), "a", 1, &["JSON Lines"]),
        ("a,b\n".to_owned(), "a", 1, &["no rows"]),
        ("\n".to_owned(), "1", 1, &["empty"]),
        ("word\nword\n".to_owned(), "1", 1, &["not recognised"]),
    ] {
        init(data, &["--label", label]).1.fails(code, saying);
    }
}

/// A label that is whether a row has one of the first tags, and the row's tags as `spell` writes them.
fn tagged(head: &str, spell: impl Fn(&[usize]) -> String) -> String {
    let row = |rng: &mut Rng, _| {
        let tags: Vec<usize> = (0..rng.usize(1..6)).map(|_| rng.usize(..40)).collect();
        format!("{}\t{}", u8::from(tags.iter().any(|tag| *tag < 6)), spell(&tags))
    };
    head.to_owned() + &rows(3000, row)
}

fn joined(tags: &[usize], separator: &str, ending: &str) -> String {
    tags.iter().map(|tag| format!("t{tag}{ending}")).collect::<Vec<_>>().join(separator)
}

#[test]
fn lists_are_found_with_any_separator_and_with_weights() {
    let cases = ["^", "#", ";", " ", "/", "_"].map(|separator| ("tags", separator, ""));
    let others = [("tags", "|", ":0.5"), ("tags", ",", ":2"), ("tags:token_seq", " ", "")];
    for (heading, separator, ending) in cases.into_iter().chain(others) {
        let data = tagged(&format!("click\t{heading}\n"), |tags| joined(tags, separator, ending));
        let (dataset, eval) = trained(data, &["--label", "click"]);
        let tags = &dataset.slots[1];
        assert_eq!(tags.separator, separator.chars().next(), "{separator}");
        assert_eq!(tags.weighted == Some(true), !ending.is_empty());
        assert_learnt(&eval);
    }
}

#[test]
fn ids_times_and_truth_values_are_told_from_counts() {
    let row = |rng: &mut Rng, _| {
        let (user, member) = (skewed(rng, 300.0), ["True", "False"][rng.usize(..2)]);
        let time = 1_700_000_000 + rng.u32(..9_000_000);
        format!("{},{user},{time},{member},{}", user % 2, skewed(rng, 300.0))
    };
    let data = "click,user,ts,member,views\n".to_owned() + &rows(4000, row);
    let (dataset, eval) = trained(data, &["--label", "click"]);
    assert_eq!(
        (kinds(&dataset).as_str(), dataset.slots[3].spelling),
        ("lcscbcc", Spelling::Canonical)
    );
    assert_learnt(&eval);
}

#[test]
fn yes_is_positive_even_where_it_is_the_commoner() {
    for [yes, no] in [["Y", "N"], ["t", "f"]] {
        let data =
            rows(500, |rng, _| format!("{},{}", [yes, yes, yes, no][rng.usize(..4)], rng.f32()));
        let (dataset, _) = trained(format!("label,x\n{data}"), &["--label", "label"]);
        assert_eq!(dataset.slots[0].positive, [yes]);
    }
}

#[test]
fn a_second_label_is_predicted_or_said_to_give_the_first_away() {
    let row = |rng: &mut Rng, _| {
        let click = rng.usize(..5) == 0;
        format!("s{},{},{}", rng.usize(..20), u8::from(click), u8::from(click && rng.bool()))
    };
    let data = "shop,click,sale\n".to_owned() + &rows(4000, row);
    assert_says(&init(&data, &["--label", "sale"]).1.stderr, &["click", "away"]);
    let (dataset, eval) = trained(&data, &["--label", "click", "--label", "sale"]);
    assert_eq!(kinds(&dataset), "cll");
    assert!(eval["auc_click"].is_number() && eval["auc_sale"].is_number(), "{eval}");
}

#[test]
fn din_gets_one_namespace_for_history_and_target() {
    let data =
        tagged("click\tseen\titem\n", |tags| format!("{}\tt{}", joined(tags, "|", ""), tags.len()));
    let settings = ["--set", "model.settings.history=seen", "--set", "model.settings.target=item"];
    let (dataset, _) =
        trained(data, &[&["--label", "click", "--model", "din"], &settings[..]].concat());
    let namespace = |slot: &SlotDesc| slot.namespace.clone().unwrap_or(slot.name.clone());
    assert_eq!(namespace(&dataset.slots[1]), namespace(&dataset.slots[2]));
}

#[test]
fn movielens_and_numpy_files_are_read_and_ragged_lines_are_named() {
    let ratings = rows(3000, |rng, _| {
        let film = rng.usize(1..40);
        format!("u{}::m{film}::{}", rng.usize(1..50), film % 2)
    });
    assert_learnt(&trained(ratings, &["--label", "3"]).1);
    let saved = rows(3000, |rng, _| {
        let x = rng.f64();
        format!("{:.18e} {x:.18e}", f64::from(x > 0.5))
    });
    assert_learnt(&trained(format!("# click x\n{saved}"), &["--label", "click"]).1);
    let ragged = rows(500, |rng, n| format!("u{n}{}", ",i7".repeat(rng.usize(1..30))));
    init(ragged, &["--label", "1"]).1.fails(1, &["length"]);
}

#[test]
fn lists_that_are_not_read_are_mentioned() {
    type Spell = fn(&[usize]) -> String;
    let unread: [Spell; 5] = [
        |tags| format!("{{{}}}", joined(tags, ",n", "")),
        |tags| joined(tags, "::", ""),
        |tags| format!("{{{}}}", joined(tags, ", n", ": 0.5")),
        |tags| format!("(40,{tags:?},{:?})", vec![1.0; tags.len()]).replace(' ', ""),
        |tags| joined(tags, ";", "=0.5"),
    ];
    let others: [Spell; 3] = [
        |tags| joined(tags, "|", ""),
        |tags| format!("https://shop.example/t{}/n{}", tags[0], tags.len()),
        |tags| format!("{}:{}", tags[0], tags.len() + 10),
    ];
    for (spells, is_mentioned) in [(&unread[..], true), (&others[..], false)] {
        for spell in spells {
            let (_folder, outcome) = init(tagged("click\ttags\n", spell), &["--label", "click"]);
            let says = outcome.stderr.contains("`tags` seems to hold lists");
            assert_eq!((outcome.code, says), (Some(0), is_mentioned), "{}", spell(&[1, 2]));
        }
    }
}

#[test]
fn empty_cells_comments_and_padding_are_not_taken_for_ragged_lines() {
    let sparse = rows(3000, |_, n| if n % 5 == 0 { "1,a" } else { "0," }.to_owned());
    assert_learnt(&trained(format!("click,tag\n{sparse}"), &["--label", "click"]).1);

    let numbers = |width: usize| {
        rows(3000, |rng, _| {
            let x = rng.f64() * 200.0;
            format!("{:width$} {x:width$.3}", u8::from(x > 100.0))
        })
    };
    let commented = format!("# made from a log\n# click x\n{}", numbers(0));
    let (dataset, eval) = trained(commented, &["--label", "click"]);
    assert_eq!((dataset.skip_lines, dataset.on_bad_row), (1, OnBadRow::Fail));
    assert_learnt(&eval);

    let command = "dataset.pipe_command=sed -E 's/^ +//; s/ +/ /g'";
    init(numbers(9), &["--label", "1"]).1.fails(1, &["runs of spaces", command]);
    assert_learnt(&trained(numbers(9), &["--label", "1", "--set", command]).1);
}
