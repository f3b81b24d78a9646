// What goes before and after a matrix product.

// To the nearest, and ties to even. A NaN stays a NaN.
__device__ inline u32 bf16_bits(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Copies a matrix into a larger one, whose rows have `width` elements, and fills the rest with zeros.
KERNEL round_to_bf16(u32 pairs, const float* from, u32 rows, u32 columns, u32 width, u32* to) {
    ELEMENT(i, pairs);
    const u32 row = 2 * i / width, column = 2 * i % width;
    const auto at = [&](u32 column) { return row < rows && column < columns ? from[row * columns + column] : 0.0f; };
    to[i] = bf16_bits(at(column)) | bf16_bits(at(column + 1)) << 16;
}

// The epilogue of a product that cuBLASLt has not made.
KERNEL finish_product(u32 count, const float* bias, u32 columns, u32 relu, float* output) {
    ELEMENT(i, count);
    const float x = output[i] + (bias ? bias[i % columns] : 0.0f);
    output[i] = relu && x < 0.0f ? 0.0f : x;
}
