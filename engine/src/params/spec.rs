//! What a program says of each parameter.

use crate::desc::TableDesc;
use crate::params::{Init, Initializer, Optimizer, StateArray};

/// The counts as checkpoints have them: shows, clicks, age, and 1 if the id has weights.
const COUNTS: StateArray = StateArray { name: "counts", width: 4, first: 0.0 };

/// A dense parameter: one of a layer's weight matrices or biases.
#[derive(Clone, Debug)]
pub(crate) struct ParamSpec {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: Init,
    /// If it is a running total over the rows, the share of it that each update keeps.
    pub total_keeps: Option<f32>,
    pub optimizer: Option<Optimizer>,
}

impl ParamSpec {
    pub fn state(&self) -> Vec<StateArray> {
        self.optimizer.map(|optimizer| optimizer.state(1)).unwrap_or_default()
    }

    /// Fills `weights` with the initial values from element `first` on.
    pub fn initialize(&self, seed: u64, first: usize, weights: &mut [f32]) {
        match self.init {
            Init::Constant(value) => weights.fill(value),
            Init::Uniform(limit) => {
                Initializer::new(seed, &self.name, limit).fill(0, first, weights)
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct TableSpec {
    pub desc: TableDesc,
    pub init_range: f32,
    /// The slots that are looked up in it, each once.
    pub slots: Vec<usize>,
    pub optimizer: Option<Optimizer>,
    /// The slot whose values count as clicks.
    pub clicks: Option<usize>,
    /// It is `NAME.counts`, a view of the shows and clicks of the table before it in the program.
    pub is_counts: bool,
}

impl TableSpec {
    pub fn new(desc: TableDesc, init_range: f32) -> Self {
        Self {
            desc,
            init_range,
            slots: Vec::new(),
            optimizer: None,
            clicks: None,
            is_counts: false,
        }
    }

    /// What follows the weights in a row.
    pub fn state(&self) -> Vec<StateArray> {
        let mut state =
            self.optimizer.map(|optimizer| optimizer.state(self.desc.dim)).unwrap_or_default();
        state.extend(self.desc.is_counted().then_some(COUNTS));
        state
    }

    pub fn catches_up(&self) -> bool {
        self.optimizer.is_some_and(|optimizer| optimizer.catches_up)
    }

    /// Why it cannot be on a GPU, if that is so.
    pub fn needs_host(&self) -> Option<&'static str> {
        if self.catches_up() {
            Some("its rows catch up")
        } else if self.desc.has_half_weights() {
            Some("its weights have 16 bits")
        } else {
            self.desc.disk.as_ref().map(|_| "it has a `disk`")
        }
    }

    /// The size of a table that has a budget, or is fixed and has row-wise state.
    pub fn bytes_if_large(&self) -> Option<f64> {
        let is_rowwise = self.optimizer.is_some_and(|optimizer| optimizer.is_rowwise());
        match (self.desc.rows, is_rowwise) {
            (Some(rows), true) => Some(4.0 * rows as f64 * (self.desc.dim + 1) as f64),
            _ => self.desc.memory_gb.map(|gb| gb * 1e9),
        }
    }
}
