//! What the server needs of a model.

use oxteam_base::Result;
use oxteam_dataset::{Column, Columns, Input};

/// A model that may be replaced at any moment. Each call sees one version of it.
pub trait Model: Send + Sync + 'static {
    /// `None` until there is a model.
    fn status(&self) -> Option<Status>;

    /// `None` until there is a model.
    fn describe(&self) -> Option<Description>;

    /// Scores the rows, or finds the `top` items of each. An error of the kind `Data` or `Config` is the client's.
    fn infer(&self, rows: &Columns, top: usize) -> Result<Answer>;

    /// Its own metrics.
    fn samples(&self) -> Vec<Sample>;
}

/// What is being served.
#[derive(Clone, Copy)]
pub struct Status {
    /// The version's number.
    pub version: u64,
    /// It finds items, and does not score rows.
    pub retrieves: bool,
}

/// A version's inputs and outputs.
pub struct Description {
    /// The version's number.
    pub version: u64,
    /// What each row must have.
    pub inputs: Vec<Input>,
    /// What each row gets.
    pub outputs: Vec<Input>,
}

/// The outputs for a request's rows.
pub struct Answer {
    /// The version that has computed all of them.
    pub version: u64,
    /// In the model's order.
    pub outputs: Vec<Output>,
}

/// One output of all rows.
pub struct Output {
    /// Its layer's name.
    pub name: String,
    /// The number of values in a row, if all rows always have the same.
    pub width: Option<usize>,
    /// Its values.
    pub column: Column,
}

/// One value of a metric. It is a counter if its name ends in `_total`, and otherwise a gauge.
pub struct Sample {
    /// The metric's name.
    pub name: &'static str,
    /// A sentence about it.
    pub help: &'static str,
    /// The input that it is about, if any.
    pub column: Option<String>,
    /// Its value.
    pub value: f64,
}
