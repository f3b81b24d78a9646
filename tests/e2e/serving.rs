//! Using a saved model: `predict`, the predictor, `inspect` and `export`.

use oxteam::*;

use crate::support::*;

fn trained(overrides: &[&str]) -> Folder {
    let folder = Folder::with_rows(700);
    folder.train(&[&["trainer.output=out"], overrides].concat()).report();
    folder
}

fn predict(folder: &Folder, arguments: &[&str]) -> Outcome {
    folder.spawn(&[&["predict", "out/model"], arguments].concat()).finish()
}

#[test]
fn predict_gives_the_values_of_infer_in_input_order() {
    let run = [GROWING, "dataset.shuffle=local", "dataset.slots.dense.scale=3", "checkpoint={}"];
    let folder = trained(&run);
    folder
        .infer(
            &[
                &run[..],
                &[
                    "trainer.output=out",
                    "trainer.device=cpu",
                    "dataset.shuffle=none",
                    "dump.format=exact",
                    "dump.ordered=true",
                ],
            ]
            .concat(),
        )
        .report();
    let expected: String =
        folder.dump().iter().map(|line| line.replace("\tpred:1:", "") + "\n").collect();
    assert_eq!(predict(&folder, &["data.txt", "--set=dataset.readers=5"]).printed(), expected);
    assert_eq!(
        folder
            .shell(r#"cut -d ' ' -f 1,2,5- data.txt | gzip | "$0" predict out/checkpoints -"#)
            .printed(),
        expected
    );
    let wide = predict(&folder, &["data.txt", "--outputs", "vec,logit"]);
    assert!(wide.printed().lines().all(|line| line.split('\t').count() == 5));

    predict(&folder, &["data.txt", "--outputs", "loss"]).fails(2, &["no layer `loss`"]);
    predict(&folder, &["data.txt", "--set=optimizer.type=sgd"]).fails(2, &["only keys of dataset"]);
    predict(&folder, &["data.txt", "--outputs=items"]).fails(2, &["`items` holds ids"]);
    predict(&folder, &["data.txt", "--set=dataset.shuffle=local"]).fails(2, &["order of the rows"]);
    predict(&folder, &["missing.txt"]).fails(2, &["missing.txt"]);
    folder.write("bad.txt", "1 r 2 0.5 x 1 7\n".to_owned() + &"1 r 2 0.5 1 1 7\n".repeat(200));
    predict(&folder, &["bad.txt", "--set=dataset.readers=1"]).fails(1, &["bad.txt:1", "dense"]);
    let skipping = predict(&folder, &["bad.txt", "--set=dataset.on_bad_row=skip"]);
    assert!(
        skipping.printed().lines().count() == 200
            && skipping.stderr.contains("1 bad row(s) were skipped")
    );
    folder
        .shell(r#""$0" predict out/model data.txt > /dev/full"#)
        .fails(1, &["cannot write the predictions"]);
}

#[test]
fn every_format_is_scored_with_or_without_its_label() {
    // In each line, `<` and `>` stand around what only training reads.
    let csv = "<1,>0.5,0.25,a<,2>\n<0,>1,2,b<,1>\n";
    for (keys, text) in [
        ("format = 'csv'\nheader = false", csv.to_owned()),
        ("format = 'csv'", format!("<click,>x1,x2,item<,w>\n{csv}")),
        ("format = 'tsv'\nheader = false", csv.replace(',', "\t")),
        ("format = 'multislot'", "<1 1 >2 0.5 0.25 1 a< 1 2>\n<1 0 >2 1 2 1 b< 1 1>\n".to_owned()),
        (
            "format = 'slot:value'",
            "<click:1 >x:0.5 x:0.25 item:a< w:2>\n<click:0 >x:1 x:2 item:b< w:1>\n".to_owned(),
        ),
        ("format = 'libsvm'", "<1 >1:0.5 2:0.25 70:1< 3:2>\n<0 >1:1 2:2 80:1< 3:1>\n".to_owned()),
    ] {
        let folder = Folder::new();
        let slots = "{ name = 'click', type = 'label' }, { name = 'x', type = 'float', width = 2 }, { name = 'item', type = 'category' }, { name = 'w', type = 'weight' }";
        let model = CONFIG[CONFIG.find("[model]").unwrap()..CONFIG.find("[dump]").unwrap()]
            .replace("items", "item")
            .replace("dense", "x");
        folder.write(
            "run.toml",
            format!("[dataset]\nfiles = ['with']\n{keys}\nslots = [{slots}]\n{model}"),
        );
        folder.write("with", text.replace(['<', '>'], ""));
        folder.write("without", text.split(['<', '>']).step_by(2).collect::<String>());
        folder.train(&["trainer.output=out"]).report();
        let lines: Vec<String> = predict(&folder, &["with", "without", "with"])
            .printed()
            .lines()
            .map(str::to_owned)
            .collect();
        assert!(
            lines.len() == 6 && lines[0] != lines[1] && lines[..4] == lines[2..],
            "{keys}: {lines:?}"
        );
    }
}

#[test]
fn the_model_has_only_what_its_outputs_need() {
    let folder = trained(&["model.outputs=vec"]);
    assert!(saved_weights(&folder.path("out/model")).keys().eq(["emb"]));
    let description: toml::Table = folder.read("out/model/model.toml").parse().unwrap();
    let types: Vec<_> = description["dataset"]["slots"]
        .as_array()
        .unwrap()
        .iter()
        .map(|slot| slot["type"].as_str().unwrap())
        .collect();
    assert_eq!((types, description["model"].get("loss")), (vec!["skip", "skip", "id"], None));
    assert_eq!(predict(&folder, &["data.txt"]).printed().lines().count(), 700);

    let folder = trained(&["model.outputs=[]"]);
    predict(&folder, &["data.txt"]).fails(2, &["without model.outputs", "--outputs"]);
    predict(&folder, &["data.txt", "--outputs=pred"]).printed();
}

#[test]
fn a_predictor_serves_many_threads_and_never_changes() {
    let folder = trained(&[GROWING, "dataset.slots.dense.offset=1"]);
    let predictor =
        Predictor::builder(folder.path("out/model")).outputs(["pred", "vec"]).build().unwrap();
    assert!(predictor.inputs().eq(["dense", "items"]) && predictor.outputs().eq(["pred", "vec"]));
    let row = |id: u64| Row::new().floats([0.5, -0.25]).ids([id]);
    let rows: Vec<Row> = (0..60).map(row).collect();
    let all = predictor.predict(&rows).unwrap();
    assert_eq!((all[0].shape(), all[1].shape()), (vec![60, 1], vec![60, 3]));
    assert!(
        all[1].floats()[..150].iter().all(|x| *x != 0.0) && all[1].floats()[150..] == [0.0; 30]
    );
    folder.write("one.txt", "1 r 2 0.5 -0.25 1 7\n");
    let from_file: f32 = predict(&folder, &["one.txt"]).printed()[2..].trim().parse().unwrap();
    assert!((from_file - all[0].floats()[7]).abs() < 1e-6);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope
                .spawn(|| (0..50).for_each(|_| assert_eq!(predictor.predict(&rows).unwrap(), all)));
        }
    });

    let refusal = |bad: Row| predictor.predict(&[row(1), bad]).unwrap_err().to_string();
    assert_says(
        &refusal(Row::new().floats([f32::NAN, 0.0]).ids([1])),
        &["row 2: slot `dense`", "finite"],
    );
    assert_says(&refusal(Row::new().ids([1])), &["row 2: expected 2 slots"]);
    assert_eq!(predictor.predict(&[]).unwrap()[1].shape(), [0, 3]);
    assert_eq!(predictor.predict(&rows).unwrap(), all);
}

#[test]
fn a_damaged_model_is_not_served() {
    let folder = trained(&[]);
    let mut bytes = std::fs::read(folder.path("out/model/weights.safetensors")).unwrap();
    *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
    folder.write("out/model/weights.safetensors", bytes);
    predict(&folder, &["data.txt"]).fails(1, &["weights.safetensors is damaged"]);
    folder.spawn(&["inspect", "out/model", "--verify"]).finish().fails(1, &["checksum"]);
}

#[test]
fn inspect_and_tsv_show_a_tables_rows() {
    for table in [GROWING, "model.tables.emb.rows=50"] {
        let folder = trained(&[table, "checkpoint={}"]);
        let run = |arguments: &[&str]| folder.spawn(arguments).finish();
        assert_says(
            run(&["inspect", "out/model"]).printed(),
            &["an inference model", "inputs     dense, items", "[50, 3]", "hidden.w"],
        );
        assert_says(
            run(&["inspect", "out/checkpoints"]).printed(),
            &["step       44", "the end of epoch 1", "accumulator"],
        );
        assert_eq!(run(&["export", "out/model", "--format=tsv"]).printed(), "tables\n");
        run(&["export", "out/model", "--format=tsv"]).fails(2, &["tables exists"]);
        assert_says(&run(&["export", "out/model", "-o", "a.tsv"]).stderr, &["a.tsv gets ONNX"]);
        let cells =
            |line: &str| line.split('\t').map(|cell| cell.parse().unwrap()).collect::<Vec<f32>>();
        let exported: Vec<_> = folder.read("tables/emb.tsv").lines().map(cells).collect();
        let weights = saved_weights(&folder.path("out/model"));
        let values: Vec<f32> = exported.iter().flat_map(|row| &row[1..]).copied().collect();
        assert_eq!(
            bytemuck::cast_slice::<_, u8>(&values),
            weights.get("emb").or(weights.get("emb.values")).unwrap()
        );
        for path in ["out/model", "out/checkpoints", "out/model/weights.safetensors"] {
            let shown = run(&["inspect", path, "--table=emb", "--ids=49,0,50"]);
            let lines: Vec<&str> = shown.printed().lines().collect();
            assert_eq!(
                (&cells(lines[0]), &cells(lines[1]), lines[2]),
                (&exported[49], &exported[0], "50\tabsent")
            );
        }
        run(&["inspect", "out/model", "--ids=1", "--table=em"]).fails(2, &["no table `em`", "emb"]);
        run(&["inspect", "out"]).fails(2, &["did you mean out/model or out/checkpoints?"]);
    }
}
