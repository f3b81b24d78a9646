//! The built-in ops. Each file holds one op's shape rule and kernels.

mod activation;
mod add;
mod cast;
mod concat;
mod conv2d;
mod embedding;
mod linear;
mod max_pool2d;
mod mse;
mod mul;
mod pool;
mod row_sum;
mod scale;
mod sigmoid_cross_entropy;
mod slice;
mod softmax;
mod softmax_cross_entropy;

pub(crate) use self::activation::Activation;
pub(crate) use self::cast::Cast;
use crate::OpRegistry;

/// The one list of built-in ops. Tests hold the reference doc and the conformance cases to it.
pub fn builtin_ops() -> OpRegistry {
    let mut ops = OpRegistry::default();
    for activation in [Activation::Relu, Activation::Sigmoid, Activation::Tanh] {
        ops.add(activation.name(), move |layer| activation.setup(layer));
    }
    ops.add("add", add::setup);
    ops.add("concat", concat::setup);
    ops.add("conv2d", conv2d::setup);
    ops.add("embedding", embedding::setup);
    ops.add("linear", linear::setup);
    ops.add("max_pool2d", max_pool2d::setup);
    ops.add("mse", mse::setup);
    ops.add("mul", mul::setup);
    ops.add("pool", pool::setup);
    ops.add("row_sum", row_sum::setup);
    ops.add("scale", scale::setup);
    ops.add("sigmoid_cross_entropy", sigmoid_cross_entropy::setup);
    ops.add("slice", slice::setup);
    ops.add("softmax", softmax::setup);
    ops.add("softmax_cross_entropy", softmax_cross_entropy::setup);
    ops
}
