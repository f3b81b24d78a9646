//! The built-in ops. Each file holds one op's shape rule and kernels.

mod activation;
mod add;
mod attention;
mod batch_norm;
mod candidate_loss;
mod cast;
mod concat;
mod conv2d;
mod cross;
mod cvm;
mod data_norm;
mod dropout;
mod embedding;
mod expand;
mod interaction;
mod l2_normalize;
mod layer_norm;
mod linear;
mod max_pool2d;
mod mse;
mod mul;
mod pool;
mod position_embedding;
mod row_sum;
mod scale;
mod sequence_softmax;
mod shift;
mod sigmoid_cross_entropy;
mod slice;
mod smooth_relu;
mod softmax;
mod softmax_cross_entropy;
mod transfer;

use self::activation::Activation;
pub(crate) use self::activation::ActivationKey;
pub(crate) use self::cast::Cast;
pub(crate) use self::linear::Linear;
pub(crate) use self::shift::Shift;
use self::smooth_relu::SmoothRelu;
pub use self::transfer::{PeerLink, Peers};
use crate::graph::OpRegistry;

/// The ops' own CUDA kernels. Those of `embedding` are the tables'.
pub(crate) const OP_KERNELS: &[&str] = &[
    include_str!("activation.cu"),
    include_str!("attention/attention.cu"),
    include_str!("batch_norm.cu"),
    include_str!("candidate_loss/candidate_loss.cu"),
    include_str!("cast.cu"),
    include_str!("conv2d.cu"),
    include_str!("cross.cu"),
    include_str!("cvm.cu"),
    include_str!("data_norm.cu"),
    include_str!("dropout.cu"),
    include_str!("expand.cu"),
    include_str!("interaction.cu"),
    include_str!("l2_normalize.cu"),
    include_str!("layer_norm.cu"),
    include_str!("max_pool2d.cu"),
    include_str!("mse.cu"),
    include_str!("mul.cu"),
    include_str!("pool.cu"),
    include_str!("position_embedding.cu"),
    include_str!("row_sum.cu"),
    include_str!("scale.cu"),
    include_str!("sequence_softmax.cu"),
    include_str!("shift.cu"),
    include_str!("sigmoid_cross_entropy.cu"),
    include_str!("smooth_relu.cu"),
    include_str!("softmax.cu"),
    include_str!("softmax_cross_entropy.cu"),
];

/// The one list of built-in ops. Tests hold the reference doc and the conformance cases to it.
pub fn builtin_ops() -> OpRegistry {
    let mut ops = OpRegistry::default();
    for activation in [Activation::Relu, Activation::Sigmoid, Activation::Tanh] {
        ops.add(activation.name(), move |layer| activation.setup(layer));
    }
    ops.add("add", add::setup);
    ops.add("attention", attention::setup);
    ops.add("batch_norm", batch_norm::setup);
    ops.add("bpr", |layer| candidate_loss::setup(layer, true));
    ops.add("candidate_softmax", |layer| candidate_loss::setup(layer, false));
    ops.add("concat", concat::setup);
    ops.add("conv2d", conv2d::setup);
    ops.add("cross", cross::setup);
    ops.add("cvm", cvm::setup);
    ops.add("data_norm", data_norm::setup);
    ops.add("dot_pairs", |layer| interaction::setup(layer, false));
    ops.add("dropout", dropout::setup);
    ops.add("embedding", embedding::setup);
    ops.add("expand", expand::setup);
    ops.add("fm", |layer| interaction::setup(layer, true));
    ops.add("gap_embedding", position_embedding::setup_gaps);
    ops.add("gelu", |layer| SmoothRelu::Gelu.setup(layer));
    ops.add("l2_normalize", l2_normalize::setup);
    ops.add("layer_norm", layer_norm::setup);
    ops.add("linear", linear::setup);
    ops.add("max_pool2d", max_pool2d::setup);
    ops.add("mse", mse::setup);
    ops.add("mul", mul::setup);
    ops.add("pool", pool::setup);
    ops.add("position_embedding", position_embedding::setup);
    ops.add("row_sum", row_sum::setup);
    ops.add("scale", scale::setup);
    ops.add("sequence_softmax", sequence_softmax::setup);
    ops.add("sigmoid_cross_entropy", sigmoid_cross_entropy::setup);
    ops.add("silu", |layer| SmoothRelu::Silu.setup(layer));
    ops.add("slice", slice::setup);
    ops.add("softmax", softmax::setup);
    ops.add("softmax_cross_entropy", softmax_cross_entropy::setup);
    ops
}
