//! Seeded properties of every parser: what is written is read back, however it is spelt, and a
//! damaged row neither goes missing nor harms its neighbours.

use fastrand::Rng;
use oxteam_base::{Batch, Texts};
use oxteam_dataset::testing::{every_kind_of_slot, parse, parse_either_way};
use oxteam_dataset::{DatasetDesc, Format, SlotDesc, SlotType, category_id};

const TEXT_FORMATS: [Format; 8] = [
    Format::MultiSlot,
    Format::Csv,
    Format::Tsv,
    Format::SlotValue,
    Format::ValueSlot,
    Format::LibSvm,
    Format::LibFfm,
    Format::Jsonl,
];

#[derive(Clone, Debug, PartialEq)]
struct Row {
    key: String,
    y: f32,
    x: Vec<f32>,
    tags: Vec<u64>,
    w: Vec<(u64, f32)>,
}

fn float(rng: &mut Rng) -> f32 {
    match rng.usize(..4) {
        0 => rng.i32(-1000..1000) as f32,
        1 => f32::from_bits(rng.u32(..0x7f80_0000)),
        _ => rng.f32() - 0.5,
    }
}

/// A row, and a line that spells it.
fn generate(format: Format, number: usize, rng: &mut Rng) -> (Row, String) {
    let tags: Vec<u64> = (0..rng.usize(..4)).map(|_| rng.u64(10..20)).collect();
    let row = Row {
        key: format!("k{number}"),
        y: f32::from(rng.bool()),
        x: vec![float(rng), float(rng)],
        tags: tags.iter().map(|tag| category_id("tags", tag.to_string())).collect(),
        w: (0..rng.usize(..4))
            .map(|_| ((rng.u64(..) >> rng.u32(..64)).max(20), float(rng)))
            .collect(),
    };
    let mut spell = |x: f32| if rng.bool() { format!("{x}") } else { format!("{x:e}") };
    let x: Vec<String> = row.x.iter().map(|x| spell(*x)).collect();
    let w: Vec<String> =
        row.w.iter().map(|(id, weight)| format!("{id}:{}", spell(*weight))).collect();
    let y = [["0", "-1", "false", "0.0"], ["1", "+1", "True", "1.0"]][row.y as usize]
        [rng.usize(..4)]
    .to_owned();
    let tags: Vec<String> =
        tags.iter().map(|tag| format!("{tag}{}", ["", ".0"][rng.usize(..2)])).collect();
    let (n, key) = (rng.u32(..).to_string(), row.key.clone());
    let slots = [
        ("y", vec![y.clone()]),
        ("x", x.clone()),
        ("n", vec![n.clone()]),
        ("tags", tags.clone()),
        ("w", w.clone()),
        ("key", vec![key.clone()]),
    ];
    let each = |token: &dyn Fn(&str, &String) -> String| -> Vec<String> {
        slots
            .iter()
            .flat_map(|(name, values)| values.iter().map(move |value| token(name, value)))
            .collect()
    };
    let tokens: Vec<String> = match format {
        Format::MultiSlot => slots
            .iter()
            .flat_map(|(_, values)| [values.len().to_string()].into_iter().chain(values.clone()))
            .collect(),
        Format::SlotValue => each(&|name, value| format!("{name}:{value}")),
        Format::ValueSlot => each(&|name, value| format!("{value}:{name}")),
        Format::LibSvm => {
            let fixed = [y, format!("2:{}", x[1]), format!("1:{}", x[0]), format!("3:{n}")];
            fixed
                .into_iter()
                .chain(tags.iter().map(|tag| format!("{tag}:1")))
                .chain(w)
                .chain([format!("# {key}")])
                .collect()
        }
        Format::LibFfm => {
            let fixed = [y, format!("0:7:{}", x[0]), format!("1:8:{}", x[1]), format!("2:9:{n}")];
            let ids = tags
                .iter()
                .map(|tag| format!("3:{tag}:1"))
                .chain(w.iter().map(|pair| format!("4:{pair}")));
            fixed.into_iter().chain(ids).chain([format!("#{key}")]).collect()
        }
        Format::Jsonl => {
            let mut members =
                Vec::from_iter(slots.iter().map(|(name, values)| match &values[..] {
                    [only] if rng.bool() => format!("{name:?}:{only:?}"),
                    _ if *name == "x" => format!("{name:?}: [{}]", values.join(",")),
                    _ => format!("{name:?} : {values:?}"),
                }));
            rng.shuffle(&mut members);
            return (row, format!("{{{}}}", members.join(", ")));
        }
        _ => {
            let cells = [y, x[0].clone(), x[1].clone(), n, tags.join("|"), w.join("|"), key];
            let dress = |cell: String| {
                [format!("\"{cell}\""), format!(" {cell} "), cell]
                    .get(rng.usize(..20).min(2))
                    .cloned()
                    .unwrap()
            };
            return (row, cells.map(dress).join(if format == Format::Csv { "," } else { "\t" }));
        }
    };
    (row, tokens.join([" ", " ", "  ", "\t"][rng.usize(..4)]))
}

fn file(format: Format, lines: &[Vec<u8>]) -> Vec<u8> {
    let header = match format {
        Format::Csv => "y,x1,x2,n,tags,w,key\n",
        Format::Tsv => "y\tx1\tx2\tn\ttags\tw\tkey\n",
        _ => "",
    };
    [header.as_bytes(), &lines.join(&b'\n')].concat()
}

fn rows_of(batch: &Batch) -> impl Iterator<Item = Row> {
    let floats = |column: usize, row| {
        batch.columns[column].floats()[batch.columns[column].row_range(row)].to_vec()
    };
    let ids = |column: usize, row| {
        batch.columns[column].ids()[batch.columns[column].row_range(row)].to_vec()
    };
    let text = |texts: &Texts, row| String::from_utf8_lossy(texts.get(row)).into_owned();
    (0..batch.rows()).map(move |row| Row {
        key: text(&batch.ins_ids, row),
        y: floats(0, row)[0],
        x: floats(1, row),
        tags: ids(3, row),
        w: ids(4, row).into_iter().zip(floats(5, row)).collect(),
    })
}

#[test]
fn rows_are_read_back_from_every_text_format() {
    for (format, seed) in TEXT_FORMATS.into_iter().zip(0..) {
        let mut rng = Rng::with_seed(seed);
        let (rows, lines): (Vec<Row>, Vec<String>) =
            (0..4000).map(|number| generate(format, number, &mut rng)).unzip();
        let lines: Vec<_> = lines
            .into_iter()
            .map(|line| (line + ["", "\r", "\n"][rng.usize(..3)]).into_bytes())
            .collect();
        let (batches, bad) = parse(&every_kind_of_slot(format), &file(format, &lines)).unwrap();
        let read: Vec<Row> = batches.iter().flat_map(rows_of).collect();
        assert_eq!((bad, read.len()), (0, rows.len()), "{format:?}");
        read.iter().zip(&rows).for_each(|(read, row)| assert_eq!(read, row, "{format:?}"));
    }
}

#[test]
fn a_damaged_row_is_used_or_bad_and_spares_its_neighbours() {
    for (format, seed) in TEXT_FORMATS.into_iter().zip(100..) {
        let mut rng = Rng::with_seed(seed);
        let (mut whole, mut lines) = (Vec::new(), Vec::new());
        for number in 0..4000 {
            let (row, line) = generate(format, number, &mut rng);
            let mut line =
                if format == Format::Jsonl { line } else { line.replace('"', "") }.into_bytes();
            // The first two bytes stay, so that the line is neither blank nor a comment.
            let (at, byte) = (rng.usize(2..line.len()), b" \t\0-.e9:,|#\xff"[rng.usize(..12)]);
            match rng.usize(..if number < 100 { 1 } else { 6 }) {
                3 => line.truncate(at),
                4 => line[at] = byte,
                5 => line.insert(at, byte),
                _ => whole.push(row),
            }
            lines.push(line);
        }
        let (batches, bad) = parse(&every_kind_of_slot(format), &file(format, &lines)).unwrap();
        let read: Vec<Row> = batches.iter().flat_map(rows_of).collect();
        assert!(
            bad > 100 && read.len() + bad == lines.len(),
            "{format:?}: {} used, {bad} bad",
            read.len()
        );
        let mut read = read.into_iter();
        assert!(whole.iter().all(|row| read.any(|found| found == *row)), "{format:?}");
    }
}

#[test]
fn a_damaged_columnar_file_is_read_or_refused_and_a_cut_one_is_refused() {
    check_damage(Format::Parquet, include_bytes!("every-kind.parquet"));
    check_damage(Format::Arrow, include_bytes!("every-kind.arrow"));
}

#[test]
fn an_arrow_block_that_is_larger_than_its_file_is_refused_unread() {
    let mut bytes = include_bytes!("every-kind.arrow").to_vec();
    // In the footer, this makes a block's length 4 GB.
    bytes[3859] = 0xFF;
    let error = parse(&every_kind_of_slot(Format::Arrow), &bytes).err().unwrap();
    assert!(error.to_string().contains("larger than the file"), "{error}");
}

fn check_damage(format: Format, whole: &[u8]) {
    let desc = every_kind_of_slot(format);
    let (batches, bad) = parse(&desc, whole).unwrap();
    let rows: Vec<Row> = batches.iter().flat_map(rows_of).collect();
    let tags = |texts: &[&str]| texts.iter().map(|text| category_id("tags", text)).collect();
    assert_eq!((rows.len(), bad), (40, 0));
    assert_eq!(
        rows[37],
        Row {
            key: "k37".into(),
            y: 1.0,
            x: vec![37.5, 0.0],
            tags: tags(&["t37"]),
            w: vec![(u64::MAX - 37, 1.0)]
        }
    );
    assert_eq!(
        (&rows[38].tags, &rows[38].w, &rows[39].tags),
        (&tags(&["t38", "t38"]), &Vec::new(), &Vec::new())
    );

    let (mut rng, mut refused) = (Rng::with_seed(7), 0);
    for _ in 0..300 {
        let (mut bytes, at) = (whole.to_vec(), rng.usize(4..whole.len()));
        assert!(parse(&desc, &bytes[..at]).is_err());
        bytes[at] ^= 1 << rng.u8(..8);
        match parse(&desc, &bytes) {
            Ok((batches, bad)) => {
                assert_eq!(batches.iter().map(Batch::rows).sum::<usize>() + bad, 40)
            }
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 30, "{refused}");
}

/// A number in one of the `style`s that a whole column has, or now and then in any.
fn spell_number(is_id: bool, style: usize, rng: &mut Rng) -> String {
    const ODD: [&str; 12] = [
        "8388608.5",
        "18446744073709551616",
        "1e3",
        "-",
        ".5",
        "1.",
        "1.2.3",
        "-0",
        "12345678",
        "0.12345678",
        "000000000000000000000007",
        "7x",
    ];
    let digits = |most: usize, rng: &mut Rng| -> String {
        (0..rng.usize(1..=most)).map(|_| rng.digit(10)).collect()
    };
    match (is_id, style) {
        _ if rng.usize(..400) == 0 => ODD[rng.usize(..ODD.len())].to_owned(),
        (true, 0) => rng.u64(..).to_string(),
        (true, _) => digits(6 * style + 1, rng),
        (false, 0) => digits(7, rng),
        (false, 1) => format!("{}.{}", digits(1, rng), digits(7, rng)),
        (false, _) if rng.bool() => format!("-{}", digits(7, rng)),
        (false, _) => format!("{}{}.{}", ["", "-"][rng.usize(..2)], digits(7, rng), digits(7, rng)),
    }
}

#[test]
fn multislot_reads_the_same_bits_with_simd_and_token_by_token() {
    check_simd(Format::MultiSlot);
}

#[test]
fn csv_reads_the_same_bits_with_simd_and_cell_by_cell() {
    check_simd(Format::Csv);
}

#[test]
fn lists_of_ids_read_the_same_with_simd_and_token_by_token() {
    const EDGES: [&str; 7] = [
        "0",
        "18446744073709551615",
        "18446744073709551614",
        "18450000000000000000",
        "99999999999999999999",
        "100000000000000000000000000000007",
        "",
    ];
    let (mut rng, mut all_good, mut all_bad) = (Rng::with_seed(12), 0, 0);
    for _ in 0..150 {
        // The longest list, or 0 for a float, and the style of the numbers.
        let slots: Vec<_> = (0..rng.usize(1..6))
            .map(|_| ([0, 2, 15, 40][rng.usize(..4)], rng.usize(..3)))
            .collect();
        let slot = |(number, (longest, _)): (usize, &(usize, usize))| match longest {
            0 => SlotDesc::float(format!("s{number}")),
            _ if number == 1 => SlotDesc::id("s1").default("9"),
            _ => SlotDesc::id(format!("s{number}")),
        };
        let desc = DatasetDesc::new(slots.iter().enumerate().map(slot)).drop_zeros(rng.bool());
        let line = |rng: &mut Rng| {
            let mut tokens = Vec::new();
            for &(longest, style) in &slots {
                let count = if longest == 0 { 1 } else { rng.usize(..=longest) };
                tokens.push((count + usize::from(rng.usize(..300) == 0)).to_string());
                tokens.extend((0..count).map(|_| match EDGES.get(rng.usize(..2000)) {
                    Some(edge) => (*edge).to_owned(),
                    None => spell_number(longest > 0, style, rng),
                }));
            }
            tokens.join(" ") + ["\n", "\r\n", " \n"][rng.usize(..3)]
        };
        let text: String = (0..rng.usize(1..400)).map(|_| line(&mut rng)).collect();
        let (good, bad) = parse_either_way(&desc, text.as_bytes()).unwrap();
        assert_eq!(good + bad, text.lines().count());
        (all_good, all_bad) = (all_good + good, all_bad + bad);
    }
    assert!(all_good > 10 * all_bad && all_bad > 500, "{all_good} good and {all_bad} bad");
}

fn check_simd(format: Format) {
    let separator = if format == Format::Csv { "," } else { " " };
    let (mut rng, mut all_bad) = (Rng::with_seed(11), 0);
    for _ in 0..400 {
        let slots: Vec<_> = (0..rng.usize(1..4))
            .map(|_| (rng.bool(), [1, 1, 2, 13][rng.usize(..4)], rng.usize(..4)))
            .collect();
        let desc = DatasetDesc::new(slots.iter().zip(0..).map(|((is_id, width, _), number)| {
            SlotDesc::new(format!("s{number}"), if *is_id { SlotType::Id } else { SlotType::Float })
                .width(*width)
        }))
        .format(format)
        .header(false);
        let line = |rng: &mut Rng| {
            let mut tokens = Vec::new();
            for (is_id, width, style) in &slots {
                tokens.extend((format == Format::MultiSlot).then(|| width.to_string()));
                tokens.extend((0..*width).map(|_| spell_number(*is_id, *style, rng)));
            }
            tokens.truncate(1.max(tokens.len() - usize::from(rng.usize(..200) == 0)));
            // A blank would keep a CSV row's last cell from being read with SIMD.
            tokens.join(separator)
                + ["\n", "\r\n", " \n"][rng.usize(..if format == Format::Csv { 2 } else { 3 })]
        };
        let text: String = (0..rng.usize(1..70)).map(|_| line(&mut rng)).collect();
        let (good, bad) = parse_either_way(&desc, text.as_bytes()).unwrap();
        assert_eq!(good + bad, text.lines().count());
        all_bad += bad;
    }
    assert!((100..1000).contains(&all_bad), "{all_bad} rows were bad");
}
