//! The op trait, and the list of ops by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use oxteam_base::{Error, Result, ValueType, names};

use crate::graph::{CudaOp, LayerSetup, Step, onnx};

/// A layer's kernels. One instance serves all workers, so it holds only settings.
///
/// A kernel's result is row-major, already has the right length, and holds stale values: the
/// kernel must write all of it.
pub trait Op: Send + Sync + 'static {
    /// Computes the layer's output.
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()>;

    /// Computes the gradient of the loss with respect to input number `input`, from
    /// [`Step::output_gradient`]. It is called only for the gradients that something needs.
    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()>;

    #[doc(hidden)]
    fn access(&self) -> Access {
        Access::Any
    }

    /// Whether its kernels can do the work of a ReLU next to it, and on a GPU add to the gradient
    /// of its first input.
    #[doc(hidden)]
    fn applies_epilogue(&self) -> bool {
        false
    }

    /// Its kernels for a GPU. A run there refuses an op without them.
    #[doc(hidden)]
    fn cuda(&self) -> Option<&dyn CudaOp> {
        None
    }

    /// Adds its forward pass to an ONNX graph, and returns the result's name. An export
    /// refuses an op that has no such form.
    #[doc(hidden)]
    fn onnx(&self, _graph: &mut onnx::Graph, _inputs: &[onnx::Operand]) -> Option<String> {
        None
    }

    /// How an embedding layer pools. On a GPU, the table's fused kernels do the layer's work.
    #[doc(hidden)]
    fn pooling(&self) -> Option<Pooling> {
        None
    }

    /// What it computes, for the check that a model has learnt something.
    #[doc(hidden)]
    fn semantics(&self) -> Option<Semantics> {
        None
    }
}

/// How an op's kernels use their buffers. From this a plan knows when it may reuse one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// `backward` may read the inputs and the output.
    Any,
    /// `backward` does not read the output.
    Inputs,
    /// The result arrives holding the input (or the output's gradient), and the kernel changes it
    /// in place. `backward` reads nothing else but the output.
    InPlace,
    /// As `Inputs`, and `backward` adds to its result.
    Scatter,
}

/// How the `pool` and `embedding` ops make one item of all those in a row.
#[derive(Clone, Copy, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Sum,
    Mean,
    Sqrt,
    Max,
    First,
    Last,
    /// Embedding layers only: keep every item.
    None,
}

/// What an op computes, as far as the checks that a model has learnt something need to know.
#[derive(Clone, Copy)]
pub enum Semantics {
    Relu,
    /// The result stands for its input: a cast of ids, or the correction for negative sampling.
    Conversion,
    Sum,
    Product,
    Affine {
        scale: f32,
        bias: f32,
    },
    /// A loss of two inputs: a prediction and a label.
    Loss(Loss),
}

/// A loss whose best constant prediction follows from the labels' totals.
#[derive(Clone, Copy)]
pub enum Loss {
    Binary,
    Classes(usize),
    Squared,
}

type Factory = dyn Fn(&mut LayerSetup<'_>) -> Result<(Arc<dyn Op>, ValueType)> + Send + Sync;

/// The ops that layers can name.
#[derive(Clone, Default)]
pub struct OpRegistry(BTreeMap<String, Arc<Factory>>);

impl OpRegistry {
    /// Adds an op, or replaces the one of that name. `setup` is its shape rule: it checks a layer
    /// and returns the kernels and the type of the output.
    pub fn add<O: Op>(
        &mut self,
        name: &str,
        setup: impl Fn(&mut LayerSetup<'_>) -> Result<(O, ValueType)> + Send + Sync + 'static,
    ) {
        let erased = move |layer: &mut LayerSetup<'_>| {
            setup(layer).map(|(op, output)| (Arc::new(op) as Arc<dyn Op>, output))
        };
        self.0.insert(name.to_owned(), Arc::new(erased));
    }

    /// Every op's name, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Factory> {
        let unknown = || {
            Error::config(format!("unknown op `{name}`; {}", names::suggest(name, self.names())))
        };
        self.0.get(name).map(Arc::as_ref).ok_or_else(unknown)
    }
}
