//! The messages of the Open Inference Protocol (KServe v2), with Triton's extension for binary tensors.

use std::borrow::Cow;

use oxteam_base::{Error, Result, Texts, names};
use oxteam_dataset::{Column, Columns, Input, InputKind, RowEnds};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::json::{self, write_all, write_value};
use crate::model::{Answer, Description, Output};
use crate::options::Options;
use crate::tensors::{Datatype, size_of_values, write_bytes};

#[derive(Deserialize)]
struct Request<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Vec<InputTensor<'a>>,
    outputs: Option<Vec<WantedOutput>>,
}

#[derive(Deserialize)]
struct InputTensor<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    shape: Vec<usize>,
    datatype: Datatype,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct WantedOutput {
    name: String,
    parameters: Option<Parameters>,
}

/// Those of a request, an input or an output that mean anything here.
#[derive(Clone, Copy, Default, Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    binary_data_output: Option<bool>,
    classification: Option<u64>,
    top: Option<usize>,
}

/// How a request wants to be answered.
pub struct Wishes {
    id: Option<String>,
    /// All outputs, if it names none.
    outputs: Vec<WantedOutput>,
    is_binary: bool,
    pub top: Option<usize>,
}

/// `json_length` is the header that says where the binary data starts.
pub fn decode(
    body: &[u8],
    json_length: Option<usize>,
    options: &Options,
) -> Result<(Columns, Wishes)> {
    let (text, mut binary) =
        body.split_at_checked(json_length.unwrap_or(body.len())).ok_or_else(|| {
            Error::data("Inference-Header-Content-Length is beyond the end of the body")
        })?;
    let text = str::from_utf8(text).map_err(json::invalid)?;
    let Request { id, parameters, inputs, outputs } =
        serde_json::from_str(text).map_err(json::invalid)?;
    let rows = inputs.iter().map(InputTensor::rows).find(|rows| *rows != 1).unwrap_or(1);
    options.check_size(rows, inputs.len().saturating_mul(rows).saturating_mul(4))?;
    let (mut names, mut columns) = (Texts::default(), Vec::with_capacity(inputs.len()));
    for input in inputs {
        let column = input.column(rows, &mut binary);
        columns.push(column.map_err(|error| error.context(format!("input `{}`", input.name)))?);
        names.push(input.name.as_bytes());
    }
    let columns = Columns::new(rows, names, columns)?;
    if !binary.is_empty() {
        return Err(Error::data(format!(
            "the last {} bytes of the body belong to no input's binary_data_size",
            binary.len()
        )));
    }
    let (outputs, parameters) = (outputs.unwrap_or_default(), parameters.unwrap_or_default());
    if outputs.iter().any(|it| it.parameters.is_some_and(|it| it.classification > Some(0))) {
        return Err(Error::data(
            "the classification extension is not supported; ask for the output itself",
        ));
    }
    Ok((
        columns,
        Wishes {
            id,
            outputs,
            is_binary: parameters.binary_data_output == Some(true),
            top: parameters.top,
        },
    ))
}

impl InputTensor<'_> {
    fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    fn column(&self, all_rows: usize, binary: &mut &[u8]) -> Result<Column> {
        let rows = self.rows();
        if rows != 1 && rows != all_rows {
            return Err(Error::data(format!(
                "it has {rows} rows, and another has {all_rows}; each must have the same number, or one"
            )));
        }
        let values = match (self.parameters.and_then(|it| it.binary_data_size), self.data) {
            (Some(size), None) => {
                let short = || {
                    Error::data(
                        "its binary_data_size is beyond the end of the body; is Inference-Header-Content-Length set?",
                    )
                };
                self.datatype.read_bytes(binary.split_off(..size).ok_or_else(short)?)?
            }
            (None, Some(data)) => self.datatype.read_json(data.get())?,
            _ => {
                return Err(Error::data(
                    "it needs either `data` or the parameter binary_data_size",
                ));
            }
        };
        let (count, _) = size_of_values(&values);
        if self.shape.iter().try_fold(1, |all: usize, size| all.checked_mul(*size)) != Some(count) {
            return Err(Error::data(format!(
                "it has {count} values, which do not make its shape {:?}",
                self.shape
            )));
        }
        Ok(Column { values, rows: RowEnds::even(rows, count / rows.max(1)), is_padded: true })
    }
}

/// The body of the answer and, if binary data follows the JSON, the JSON's length.
pub fn encode(model: &str, answer: &Answer, wishes: &Wishes) -> Result<(Vec<u8>, Option<usize>)> {
    let mut wanted = Vec::new();
    for WantedOutput { name, parameters } in &wishes.outputs {
        let unknown = || {
            let known = names::suggest(name, answer.outputs.iter().map(|it| &it.name));
            Error::data(format!("the model has no output `{name}`; {known}"))
        };
        let output = answer.outputs.iter().find(|it| it.name == *name).ok_or_else(unknown)?;
        wanted.push((output, parameters.and_then(|it| it.binary_data).unwrap_or(wishes.is_binary)));
        if wanted.len() > answer.outputs.len() {
            return Err(Error::data("an output is asked for twice"));
        }
    }
    if wanted.is_empty() {
        wanted.extend(answer.outputs.iter().map(|output| (output, wishes.is_binary)));
    }
    let mut out =
        format!(r#"{{"model_name":"{model}","model_version":"{}","#, answer.version).into_bytes();
    if let Some(id) = &wishes.id {
        out.extend(br#""id":"#);
        json::write(&mut out, id);
        out.push(b',');
    }
    out.extend(br#""outputs":"#);
    let mut binary = Vec::new();
    write_all(&mut out, b"[]", &wanted, |out, (output, is_binary)| {
        write_output(out, output, is_binary.then_some(&mut binary))
    });
    out.push(b'}');
    let json_length = wanted.iter().any(|(_, is_binary)| *is_binary).then_some(out.len());
    out.extend(binary);
    Ok((out, json_length))
}

/// Rows of different lengths are padded to the longest.
fn write_output(
    out: &mut Vec<u8>,
    Output { name, width, column }: &Output,
    binary: Option<&mut Vec<u8>>,
) {
    let rows = column.rows.ranges();
    let width = width.or_else(|| rows.clone().map(|row| row.len()).max()).unwrap_or(0);
    let places = rows
        .flat_map(|row| (row.start..row.start + width).map(move |at| (at < row.end).then_some(at)));
    out.extend(br#"{"name":"#);
    json::write(out, name);
    out.extend(br#","datatype":"#);
    json::write(out, &Datatype::of_values(&column.values));
    out.extend(br#","shape":"#);
    json::write(out, &[column.rows.count(), width]);
    if let Some(binary) = binary {
        let start = binary.len();
        places.for_each(|at| write_bytes(binary, &column.values, at));
        out.extend(
            format!(r#","parameters":{{"binary_data_size":{}}}"#, binary.len() - start).bytes(),
        );
    } else {
        out.extend(br#","data":"#);
        write_all(out, b"[]", places, |out, at| write_value(out, &column.values, at));
    }
    out.push(b'}');
}

pub fn server_metadata() -> Value {
    json!({ "name": "oxteam", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data", "model_configuration"] })
}

fn width_of(tensor: &Input) -> i64 {
    tensor.width.map_or(-1, |width| width as i64)
}

pub fn model_metadata(name: &str, model: &Description) -> Value {
    let describe = |it: &Input| json!({ "name": it.name, "datatype": Datatype::of_kind(it.kind), "shape": [-1, width_of(it)] });
    let [inputs, outputs] =
        [&model.inputs, &model.outputs].map(|all| Vec::from_iter(all.iter().map(describe)));
    json!({ "name": name, "versions": [model.version.to_string()], "platform": "oxteam", "inputs": inputs, "outputs": outputs })
}

/// The same in the form of Triton's model configuration, which its tools ask for.
pub fn model_config(name: &str, model: &Description, max_rows: usize) -> Value {
    let describe = |it: &Input| {
        let data_type = match it.kind {
            InputKind::Text => "TYPE_STRING",
            InputKind::Id => "TYPE_UINT64",
            InputKind::Number => "TYPE_FP32",
        };
        json!({ "name": it.name, "data_type": data_type, "dims": [width_of(it)] })
    };
    let [input, output] =
        [&model.inputs, &model.outputs].map(|all| Vec::from_iter(all.iter().map(describe)));
    json!({ "name": name, "platform": "oxteam", "backend": "oxteam", "max_batch_size": max_rows, "input": input, "output": output })
}
