//! From the body of a request for scores to the body of its answer.

use std::io::Read;

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use oxteam_base::{Error, Result};
use oxteam_dataset::{Columns, Values};

use crate::model::{Answer, Model};
use crate::open_inference::{self, Wishes};
use crate::options::Options;
use crate::plain;
use crate::tensors::size_of_values;

const DEFAULT_TOP: usize = 10;
/// A request may ask for this many items for each of the most rows that it may have.
const ITEMS_PER_ROW: usize = 100;

/// How a request is written.
#[derive(Clone, Copy)]
pub enum Form {
    /// As the Open Inference Protocol has it, with the length of its JSON if binary data follows.
    Tensors(Option<usize>),
    /// As plain JSON, with the number of items that its query asks for.
    Plain(Option<usize>),
}

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Deflate,
}

impl Compression {
    pub fn undo(self, body: &[u8], options: &Options) -> Result<Vec<u8>> {
        let (mut plain, most) = (Vec::new(), options.max_body as u64 + 1);
        let read = match self {
            Self::Gzip => MultiGzDecoder::new(body).take(most).read_to_end(&mut plain),
            Self::Deflate => ZlibDecoder::new(body).take(most).read_to_end(&mut plain),
        };
        match read {
            Ok(length) if length > options.max_body => Err(too_long(options)),
            Ok(_) => Ok(plain),
            Err(error) => Err(Error::data(format!("the body cannot be decompressed: {error}"))),
        }
    }
}

pub fn too_long(options: &Options) -> Error {
    Error::data(format!(
        "the body has more than {} bytes; send fewer rows at a time",
        options.max_body
    ))
    .at("--max-body-mb")
}

/// A request that has been read.
pub struct Request {
    pub columns: Columns,
    top: Option<usize>,
    wishes: Option<Wishes>,
}

/// Reads a request's body, and checks it against the limits.
pub fn decode(body: &[u8], form: Form, options: &Options) -> Result<Request> {
    let (columns, top, wishes) = match form {
        Form::Plain(top) => (plain::decode(body, options)?, top, None),
        Form::Tensors(json_length) => {
            let (columns, wishes) = open_inference::decode(body, json_length, options)?;
            (columns, wishes.top, Some(wishes))
        }
    };
    let bytes = columns
        .columns
        .iter()
        .map(|it| parsed_size(&it.values).saturating_mul(columns.rows) / it.rows.count().max(1));
    options.check_size(columns.rows, bytes.fold(0, usize::saturating_add))?;
    let most = options.max_rows.saturating_mul(ITEMS_PER_ROW);
    if top.is_some_and(|top| top.saturating_mul(columns.rows.max(1)) > most) {
        return Err(Error::data(format!(
            "the request asks for more than {most} items in all; lower `top`"
        ))
        .at("--max-rows"));
    }
    Ok(Request { columns, top, wishes })
}

/// About the most bytes that the values take as ids. Any mark in a text may be the separator of a list.
fn parsed_size(values: &Values) -> usize {
    let marks = match values {
        Values::Texts(texts) => {
            texts.bytes.iter().filter(|it| it.is_ascii() && !it.is_ascii_alphanumeric()).count()
        }
        _ => 0,
    };
    size_of_values(values).1 + 8 * marks
}

impl Request {
    pub fn answer(&self, model: &dyn Model) -> Result<Answer> {
        if self.top.is_some() && model.status().is_some_and(|it| !it.retrieves) {
            return Err(Error::data(
                "`top` is for retrieval, and this model scores each row; leave it out",
            ));
        }
        model.infer(&self.columns, self.top.unwrap_or(DEFAULT_TOP))
    }

    /// The body of the answer and, if binary data follows the JSON, the JSON's length.
    pub fn encode(&self, answer: &Answer, options: &Options) -> Result<(Vec<u8>, Option<usize>)> {
        match &self.wishes {
            Some(wishes) => open_inference::encode(&options.name, answer, wishes),
            None => Ok((plain::encode(answer), None)),
        }
    }
}
