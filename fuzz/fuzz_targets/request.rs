//! The bodies of requests to the server, which a model then answers.

#![no_main]

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use oxteam::{Predictor, ServedModel};
use oxteam_serve::{Form, Options, decode};

const PLAIN: &str = r#"{"dense": [0.5, null], "rows": [{"items": [8, "9"]}, {"items": null, "a": {"b": "\u00e9"}}]}"#;
const TENSORS: &str = r#"{"inputs": [{"name": "dense", "datatype": "FP32", "shape": [1, 2], "data": [[0.5, 1]]},
{"name": "items", "datatype": "BYTES", "shape": [2, 1], "parameters": {"binary_data_size": 10}}],
"outputs": [{"name": "pred", "parameters": {"binary_data": true}}]}"#;
const BINARY: &[u8] = b"\x01\x00\x00\x008\x01\x00\x00\x009";

static MODEL: LazyLock<Arc<ServedModel>> = LazyLock::new(|| {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/model-v1");
    let model = ServedModel::new(Predictor::builder(path), false, None);
    model.refresh().unwrap();
    model
});

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(bool, oxteam_fuzz::Edit)>)| {
    let (is_plain, edits) = input;
    let (mut json, mut binary) =
        (Vec::from(if is_plain { PLAIN } else { TENSORS }), BINARY.to_vec());
    for (is_binary, edit) in &edits {
        edit.apply(if *is_binary && !is_plain { &mut binary } else { &mut json });
    }
    let (form, body) = if is_plain {
        (Form::Plain(None), json)
    } else {
        (Form::Tensors(Some(json.len())), [json, binary].concat())
    };
    let options = Options {
        name: "model".to_owned(),
        token: None,
        max_body: 1 << 20,
        max_rows: 1000,
        max_requests: 1,
        max_connections: 1,
        timeout: Duration::MAX,
        threads: 1,
    };
    let answer = decode(&body, form, &options)
        .and_then(|request| request.encode(&request.answer(&**MODEL)?, &options));
    assert!(answer.is_ok() || !edits.is_empty(), "unchanged requests are answered");
});
