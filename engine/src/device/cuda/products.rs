//! Matrix products on a GPU.

use oxteam_base::Result;
use oxteam_cuda::{Arithmetic, Blas, Epilogue, Factor};

use super::{Memory, Queue, View};
use crate::device::{Devices, Precision};

/// Tensor cores take bfloat16 eight at a time, and from Ampere on.
const BF16_ALIGNMENT: usize = 8;
const BF16_CAPABILITY: u32 = 80;

/// How a trainer's GPUs multiply.
#[derive(Clone, Copy)]
pub(crate) struct ProductOptions {
    tf32: bool,
    bf16: bool,
    /// Without cuBLASLt.
    is_plain: bool,
}

impl ProductOptions {
    /// `capability` is that of the oldest card.
    pub(super) fn new(devices: &Devices, capability: u32) -> Self {
        let bf16 = devices.precision == Precision::Bf16 && !devices.plain_gpu;
        if bf16 && capability < BF16_CAPABILITY {
            tracing::warn!(
                "trainer.precision has no effect on sm_{capability}, which lacks bfloat16, so products stay in f32"
            );
        }
        let (tf32, is_plain) = (devices.tf32, devices.plain_gpu);
        Self { tf32, bf16: bf16 && capability >= BF16_CAPABILITY, is_plain }
    }
}

/// A stream's cuBLAS handle, and its factors in bfloat16.
pub(crate) struct Products {
    blas: Blas,
    options: ProductOptions,
    /// The step's rounded factors, one after the other, and the bytes that they take.
    rounded: Memory,
    used: usize,
    /// The matrices whose rounded copies are still valid, each with that copy's address. A layer's
    /// input, weights and output gradient are each a factor of two products.
    copies: Vec<(Factor, u64)>,
}

impl Products {
    pub fn new(queue: &Queue, options: ProductOptions) -> Result<Self> {
        let (blas, rounded) =
            (Blas::new(&queue.stream, options.tf32)?, Memory::empty(&queue.gpu.context));
        Ok(Self { blas, options, rounded, used: 0, copies: Vec::new() })
    }

    /// What a captured graph depends on.
    pub fn address(&self) -> u64 {
        self.rounded.address()
    }

    /// Call this when any value may have changed.
    pub fn forget_all(&mut self) {
        self.copies.clear();
        self.used = 0;
    }

    /// Call this when the values in this range of addresses have changed.
    pub fn forget(&mut self, start: u64, bytes: usize) {
        self.copies.retain(|(of, _)| !(start..start + bytes as u64).contains(&of.address));
    }

    /// Queues `out = epilogue(a × b)`, with no size of zero.
    pub fn run(
        &mut self,
        queue: &Queue,
        out: View,
        [a, b]: [Factor; 2],
        epilogue: Epilogue,
    ) -> Result<()> {
        let ProductOptions { tf32, bf16, is_plain } = self.options;
        // A product with a vector reads each element once, so rounding it first would gain nothing.
        let is_thin = a.shape().contains(&1) || b.shape().contains(&1);
        if bf16 && !is_thin {
            let rounded = self.round(queue, [a, b])?;
            if self.blas.fused_product(out.address, rounded, Arithmetic::Bf16, epilogue)? {
                return Ok(());
            }
        }
        let how = if tf32 { Arithmetic::Tf32 } else { Arithmetic::F32 };
        if !is_plain && !is_thin && self.blas.fused_product(out.address, [a, b], how, epilogue)? {
            return Ok(());
        }
        self.blas.product(out.address, [a, b], epilogue.accumulates)?;
        let (bias, relu) = (epilogue.bias.unwrap_or(0), u32::from(epilogue.relu));
        let count = if bias != 0 || epilogue.relu { out.len } else { 0 };
        queue.run("finish_product", count, &[&count, &bias, &b.shape()[1], &relu, &out])
    }

    /// The factors in bfloat16. They are padded with zeros, which the product takes in along its depth.
    fn round(&mut self, queue: &Queue, factors: [Factor; 2]) -> Result<[Factor; 2]> {
        let padded = |factor: Factor| factor.stored.map(|it| it.next_multiple_of(BF16_ALIGNMENT));
        let bytes = |factor| (2 * padded(factor).iter().product::<usize>()).next_multiple_of(256);
        let most = self.used + factors.map(bytes).iter().sum::<usize>();
        if most > self.rounded.bytes() {
            self.rounded.reserve(most, &queue.stream)?;
            self.copies.clear();
        }
        let mut rounded = factors;
        for (factor, is_second) in rounded.iter_mut().zip([false, true]) {
            let (source, padded) = (Factor { transposed: false, ..*factor }, padded(*factor));
            let known = self.copies.iter().find(|(of, _)| *of == source).map(|(_, copy)| *copy);
            let copy = known.unwrap_or(self.rounded.address() + self.used as u64);
            if known.is_none() {
                let pairs = View::new(0, padded[0], padded[1])?.len / 2;
                let [rows, columns] = source.stored;
                let arguments: [&dyn super::Argument; _] =
                    [&pairs, &source.address, &rows, &columns, &padded[1], &copy];
                queue.run("round_to_bf16", pairs, &arguments)?;
                self.copies.push((source, copy));
                self.used += bytes(source);
            }
            let depth = usize::from(factor.transposed == is_second);
            (factor.address, factor.stride, factor.stored[depth]) =
                (copy, padded[1], padded[depth]);
        }
        Ok(rounded)
    }
}
