//! `oxteam serve`. `tests/triton/check.py` asks it through NVIDIA's own client too.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::http::*;
use crate::periods::Kind::*;
use crate::periods::*;
use crate::support::*;

const INFER: &str = "/v2/models/model/infer";
const ROW: &str = r#"{"user": "u5", "item": "i5", "price": 0.25, "tags": "t5"}"#;

fn served(flags: &[&str]) -> (Folder, Server) {
    let folder = Folder::with_periods(&[Good; 2]);
    folder.follow(&[]).periods();
    let server = Server::start(&folder, &[&["out/published"], flags].concat());
    (folder, server)
}

fn tensor(name: &str, datatype: &str, shape: [usize; 2], data: Value) -> Value {
    json!({ "name": name, "datatype": datatype, "shape": shape, "data": data })
}

fn two_rows() -> Vec<Value> {
    vec![
        tensor("user", "BYTES", [1, 1], json!(["u5"])),
        tensor("item", "BYTES", [2, 1], json!([["i5"], ["\u{e9}\"x"]])),
        tensor("price", "FP32", [2, 1], json!([0.25, null])),
        tensor("tags", "BYTES", [2, 2], json!(["t5", "", "t1", "t2"])),
    ]
}

#[test]
fn every_way_to_write_rows_gives_the_scores_of_predict() {
    let (folder, server) = served(&[]);
    let client = server.client;
    folder.write("two.csv", "user,item,price,tags\nu5,i5,0.25,t5\nu5,\"\u{e9}\"\"x\",,t1|t2\n");
    let printed = folder.spawn(&["predict", "out/published", "two.csv"]).finish();
    let expected =
        Vec::from_iter(printed.printed().lines().map(|line| line.trim().parse::<f32>().unwrap()));

    assert_eq!(client.post("/predict", ROW).scores(), expected[..1]);
    assert_eq!(client.post("/predict", ROW.replace("u5", " u5 ")).scores(), expected[..1]);
    let rows = json!([{ "item": "i5", "price": "0.25", "tags": ["t5"], "more": { "a": 1 } }, { "tags": "t1|t2", "item": "\u{e9}\"x" }]);
    assert_eq!(client.post("/predict", json!({ "user": "u5", "rows": rows })).scores(), expected);
    assert_eq!(client.post("/predict", format!("[{ROW}, {ROW}]")).scores(), [expected[0]; 2]);
    assert_eq!(client.post("/predict", r#"{"user": "u5", "rows": []}"#).scores(), [0.0; 0]);
    assert_eq!(client.post("/predict", probe_request()).scores(), folder.published_scores());
    assert_eq!(
        client.send("POST /predict", "Content-Encoding: gzip\r\n", &gzip(ROW)).unwrap().scores(),
        expected[..1]
    );

    let answer = client.post(INFER, json!({ "id": "a\"b", "inputs": two_rows() })).json();
    let output = &answer["outputs"][0];
    assert_eq!(
        [&answer["id"], &answer["model_version"], &output["shape"]],
        [&json!("a\"b"), &json!("2"), &json!([2, 1])]
    );
    assert_eq!(serde_json::from_value::<Vec<f32>>(output["data"].clone()).unwrap(), expected);

    let mut inputs = two_rows();
    inputs[0] = json!({ "name": "user", "datatype": "BYTES", "shape": [1, 1], "parameters": { "binary_data_size": 6 } });
    inputs[2] = json!({ "name": "price", "datatype": "FP64", "shape": [2], "parameters": { "binary_data_size": 16 } });
    let head =
        json!({ "inputs": inputs, "parameters": { "binary_data_output": true } }).to_string();
    let body = [head.as_bytes(), b"\x02\0\0\0u5", &0.25f64.to_le_bytes(), &f64::NAN.to_le_bytes()]
        .concat();
    let reply = client
        .send(
            &format!("POST {INFER}"),
            &format!("Inference-Header-Content-Length: {}\r\n", head.len()),
            &body,
        )
        .unwrap();
    assert!(
        reply.body.ends_with(&expected.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>())
    );
    assert_says(
        &reply.head,
        &[&format!("inference-header-content-length: {}", reply.body.len() - 8)],
    );

    let inputs = &client.get("/v2/models/model/versions/2").json()["inputs"];
    assert_eq!(
        [&inputs[2], &inputs[3]["shape"]],
        [&json!({ "name": "price", "datatype": "FP32", "shape": [-1, 1] }), &json!([-1, -1])]
    );
    server.stop();
}

#[test]
fn a_wrong_request_is_told_what_is_wrong() {
    let (_folder, server) = served(&["--name", "ctr"]);
    let (client, infer) = (server.client, "/v2/models/ctr/infer");
    for (body, saying) in [
        ("", "not the JSON"),
        ("7", "an object or a list"),
        ("[7]", "row 1: expected an object"),
        (r#"{"user": "u5", "item": "i5", "prize": 1, "tags": null}"#, "lacks the input(s) price"),
        (r#"{"user": "u5", "user": "u6"}"#, "given twice"),
        (r#"{"item": "i5", "rows": [{"item": "i6"}]}"#, "`item` is given twice"),
        (&format!("[{ROW}, {}]", ROW.replace("0.25", "\"cheap\"")), "row 2: "),
        (&ROW.replace("0.25", "1e99"), "price"),
        (&ROW.replace("\"u5\"", "[\"a\", \"b\"]"), "user"),
        (&format!("{{\"a\": {}{}}}", "[".repeat(9999), "]".repeat(9999)), "nests more than"),
    ] {
        client.post("/predict", body).fails(400, saying);
    }
    for (input, saying) in [
        (tensor("item", "BYTES", [3, 1], json!(["a", "b", "c"])), "each must have the same number"),
        (tensor("item", "BYTES", [2, 1], json!(["a"])), "do not make its shape"),
        (tensor("item", "BYTES", [2, usize::MAX], json!([])), "do not make its shape"),
        (tensor("item", "FP32", [2, 1], json!([1e9, 2])), "lost its last digits"),
        (tensor("item", "FP32", [2, 1], json!(["a", 2])), "expected a number"),
        (tensor("item", "STRING", [2, 1], json!(["a", "b"])), "unknown variant"),
        (tensor("user", "BYTES", [2, 1], json!(["a", "b"])), "given twice"),
        (
            json!({ "name": "item", "datatype": "BYTES", "shape": [2], "parameters": { "binary_data_size": 9 } }),
            "beyond the end",
        ),
    ] {
        let mut inputs = two_rows();
        inputs[1] = input;
        client.post(infer, json!({ "inputs": inputs })).fails(400, saying);
    }
    client
        .post(infer, json!({ "inputs": two_rows(), "outputs": [{ "name": "pre" }] }))
        .fails(400, "did you mean `pred`");
    client.post(INFER, "{}").fails(404, "called `ctr`");
    client.post("/v2/models/ctr/versions/1/infer", "{}").fails(404, "only version 2");
    client.post("/recommend", ROW).fails(400, "use /predict");
    client.get("/predict").fails(405, "takes POST");
    client.get("/").fails(404, "POST /predict");
    assert_eq!(client.metric(r#"oxteam_requests_total{code="400",route="predict"}"#), 10.0);
    assert!(!server.stop().contains("warning"));
}

#[test]
fn each_limit_gives_a_refusal() {
    let (_folder, server) =
        served(&["--max-rows", "100", "--max-body-mb", "1", "--max-requests", "1"]);
    let client = server.client;
    client.post("/predict", probe_request()).fails(413, "--max-rows");
    client.post("/predict", " ".repeat(3 << 20)).fails(413, "--max-body-mb");
    client
        .send("POST /predict", "Content-Encoding: gzip\r\n", &gzip(vec![b' '; 2 << 20]))
        .unwrap()
        .fails(413, "--max-body-mb");
    let shared = json!({ "tags": "t|".repeat(10_000), "rows": vec![json!({}); 100] });
    client.post("/predict", shared).fails(413, "each with all of its values");

    let mut slow = client.begin("POST /predict", "", ROW.len()).unwrap();
    wait_until("the request", || client.metric("oxteam_requests_in_flight") == 1.0);
    client.post("/predict", ROW).fails(503, "--max-requests");
    assert_eq!(client.get("/v2/health/ready").code, 200);

    // A stop lets that request finish.
    let stopped = std::thread::spawn(|| server.stop());
    wait_until("the stop", || client.connect().is_err());
    slow.write_all(ROW.as_bytes()).unwrap();
    assert_eq!(Reply::read(slow).unwrap().scores().len(), 1);
    assert_says(&stopped.join().unwrap(), &["stopped"]);
}

#[test]
fn slow_clients_time_out_and_surplus_ones_are_refused() {
    let (folder, server) = served(&["--timeout", "0.3"]);
    let (mut silent, slow) =
        (server.client.connect().unwrap(), server.client.begin("POST /predict", "", 99).unwrap());
    Reply::read(slow).unwrap().fails(408, "--timeout");
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
    server.stop();

    let server = Server::start(&folder, &["out/published", "--max-connections", "1"]);
    let first = server.client.connect().unwrap();
    server.client.get("/v2").fails(503, "--max-connections");
    drop(first);
    wait_until("a free place", || server.client.get("/v2").code == 200);
    server.stop();
}

#[test]
fn a_token_guards_all_but_health() {
    let (folder, server) = served(&[]);
    server.stop();
    folder.write("token", "s3cret\n");
    let from_variable = folder.with_env(&[("OXTEAM_TOKEN", "s3cret")]);
    for server in [
        Server::start(&folder, &["out/published", "--token-file", "token"]),
        Server::start(&from_variable, &["out/published"]),
    ] {
        let ask = |token: &str| {
            server
                .client
                .send("POST /predict", &format!("Authorization: {token}\r\n"), ROW.as_bytes())
                .unwrap()
                .code
        };
        assert_eq!(
            ["Bearer s3cret", "bearer s3cret", "Bearer s3cre", "Basic s3cret", "Bearer"].map(ask),
            [200, 200, 401, 401, 401]
        );
        assert_eq!(
            ["/metrics", "/v2/models/model", "/v2/health/live", "/v2/models/model/ready"]
                .map(|it| server.client.get(it).code),
            [401, 401, 200, 200]
        );
        assert!(!server.stop().contains("s3cret"));
    }
    folder
        .with_env(&[("OXTEAM_TOKEN", "")])
        .spawn(&["serve", "out/published", "--port", "0"])
        .finish()
        .fails(2, &["OXTEAM_TOKEN must hold"]);
    folder.spawn(&["serve", "out/modle", "--port", "0"]).finish().fails(2, &["out/modle"]);
}

#[test]
fn it_waits_for_the_first_version_and_then_takes_each_good_one() {
    let folder = Folder::with_periods(&[Good]);
    let server = Server::start(&folder, &["out/published"]);
    let (client, without_user) = (server.client, ["model.layers.rest.inputs=[\"t\", \"price\"]"]);
    let reaches =
        |version: f64| wait_until("a version", || client.metric("oxteam_model_version") == version);
    assert_eq!(
        ["live", "ready"].map(|it| client.get(&format!("/v2/health/{it}")).code),
        [200, 503]
    );
    client.post("/predict", ROW).fails(503, "published yet");
    // A copy that has only begun.
    std::fs::create_dir_all(folder.path("out/published/version-000001.full")).unwrap();
    wait_until("a warning", || server.running.log().contains("not ready yet"));
    std::fs::remove_dir(folder.path("out/published/version-000001.full")).unwrap();
    folder.follow(&without_user).periods();
    reaches(1.0);
    let old_row = r#"{"item": "new", "tags": null, "price": 1}"#;
    let first = client.post("/predict", old_row).scores();
    client.post("/predict", ROW).scores();
    let counts = ["ids", "unseen_ids"].map(|it| format!("oxteam_{it}_total{{column=\"item\"}}"));
    assert_eq!(counts.map(|name| client.metric(&name)), [2.0, 1.0]);
    assert!((0.0..600.0).contains(&client.metric("oxteam_model_age_seconds")));

    // Clients that do not know of a new input go on.
    folder.add_period(1, Good);
    folder.follow(&[]).periods();
    reaches(2.0);
    assert!(client.post("/predict", old_row).scores() != first);
    assert_eq!(client.post("/predict", probe_request()).scores(), folder.published_scores());

    folder.copy("out/published/version-000002.full", "forged");
    std::fs::rename(folder.path("forged"), folder.path("out/published/version-000003.full"))
        .unwrap();
    wait_until("the refusal", || client.metric("oxteam_refused_versions_total") == 1.0);
    assert_eq!(client.post("/predict", ROW).json()["version"], 2);
    folder.spawn(&["rollback", "out/published"]).finish().printed();
    reaches(1.0);
    assert_eq!(client.post("/predict", old_row).scores(), first);
    assert_says(
        &server.stop(),
        &["has no version yet", "also reads `user`", "version 3 is not used"],
    );
}

#[test]
fn a_retrieval_model_gives_the_items_that_the_library_gives() {
    let (folder, path) = (Folder::new(), repository("tests/fixtures/model-v1-retrieval/model"));
    let (server, recommender) = (
        Server::start(&folder, &[path.to_str().unwrap()]),
        oxteam::Recommender::load(&path).unwrap(),
    );
    let inputs = ["item.history", "item.history.seconds"];
    let ask = |items: &[&[u8]], times: &[f32]| {
        recommender.recommend(&[oxteam::Row::new().texts(items.to_vec()).floats(times.to_vec())], 3)
    };
    let had = Vec::from_iter(ask(&[], &[]).unwrap()[0].iter().map(|it| it.item));
    assert_says(&ask(&had, &[1.7e9; 3]).unwrap_err().to_string(), &["count them from its first"]);
    let found = ask(&had, &[0.0, 1.0, 9.0]).unwrap().remove(0);
    let expected = json!(Vec::from_iter(found.iter().map(|it| String::from_utf8_lossy(it.item))));

    let items =
        Vec::from_iter(had.iter().map(|it| String::from_utf8_lossy(it)).chain(["unknown".into()]));
    let times = [1, 2, 10, 11].map(|seconds| 1_700_000_000 + seconds);
    let value = |name: &str| if name == inputs[0] { json!(items) } else { json!(times) };
    let row = Value::from_iter(inputs.map(|name| (name, value(name))));
    let scores = &server.client.post("/recommend?top=3", &row).json()["outputs"]["scores"][0];
    assert_eq!(
        serde_json::from_value::<Vec<f32>>(scores.clone()).unwrap(),
        Vec::from_iter(found.iter().map(|it| it.score))
    );
    assert_eq!(server.client.metric(r#"oxteam_unseen_ids_total{column="item.history"}"#), 1.0);
    assert_eq!(
        server.client.post("/recommend?top=3", &row).json()["outputs"]["items"][0],
        expected
    );
    let tensors =
        Vec::from_iter(inputs.iter().map(|name| tensor(name, "BYTES", [1, 4], value(name))));
    assert_eq!(
        server.client.post(INFER, json!({ "inputs": tensors, "parameters": { "top": 3 } })).json()
            ["outputs"][0]["data"],
        expected
    );
    let mut with_top = row.clone();
    with_top["top"] = 2.into();
    server.client.post("/recommend", &with_top).fails(400, "/recommend?top=");
    server.client.post("/recommend?top=0", &row).fails(400, "1 or more");
    server.client.post("/recommend?top=99999999", &row).fails(413, "lower `top`");
    server.client.post("/predict", &row).fails(400, "use /recommend");
    server.stop();
}

#[test]
fn the_lines_of_a_json_file_are_requests_as_they_are() {
    let (folder, mut rng) = (Folder::new(), fastrand::Rng::with_seed(2));
    let mut row = |_| {
        let [a, b] = [0; 2].map(|_| rng.u8(..5));
        let cart = [
            json!([]),
            json!(null),
            json!([{ "sku": a, "n": 2 }, { "sku": b }]),
            json!([null, { "n": 1, "sku": "x" }]),
        ];
        let [tags, pair] = [[json!([a, null]), json!(null)], [json!([a, b]), json!(null)]]
            .map(|it| it[rng.usize(..2)].clone());
        json!({ "click": a % 2, "mobile": rng.bool(), "cart": cart[rng.usize(..4)], "tags": tags, "pair": pair, "debug": [{ "a": [{}] }] }).to_string() + "\n"
    };
    let lines: String = (0..100).map(&mut row).collect();
    folder.write("rows.jsonl", &lines);
    let config = r#"
        trainer.output = "out"
        model = { preset = "deepfm" }
        [dataset]
        files = ["rows.jsonl"]
        format = "jsonl"
        batch_size = 4
        slots = [
          { name = "click", type = "label" },
          { name = "mobile", type = "category" },
          { name = "sku", type = "category", column = "cart.sku", default = "none" },
          { name = "n", type = "id", column = "cart.n", default = 9 },
          { name = "tags", type = "id", default = 7 },
          { name = "pair", type = "float", width = 2, default = 1 },
        ]"#;
    folder.write("run.toml", config);
    folder.train(&[]).report();
    let predicted = folder.spawn(&["predict", "out/model", "rows.jsonl"]).finish();
    let server = Server::start(&folder, &["out/model"]);
    for (line, score) in lines.lines().zip(predicted.printed().lines()) {
        let served = server.client.post("/predict", line).scores()[0];
        assert!((served - score.parse::<f32>().unwrap()).abs() < 1e-6, "{line}");
    }
    assert_eq!(server.client.get("/v2/models/model").json()["inputs"][3]["datatype"], "BYTES");
    server.stop();
}
