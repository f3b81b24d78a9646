// The norm of all of a batch's gradients together.
//
// The order of a table's distinct ids varies from run to run. So squares are summed as integers, in a
// bin for each exponent, which makes the sum exact and independent of that order.

#define EXPONENTS 256

KERNEL add_squares(u32 count, const float* values, u64* bins) {
    __shared__ u64 own[EXPONENTS];
    static_assert(EXPONENTS == BLOCK, "a thread for each bin");
    own[threadIdx.x] = 0;
    __syncthreads();
    for (u32 at = blockIdx.x * BLOCK + threadIdx.x; at < count; at += gridDim.x * BLOCK) {
        const u32 bits = __float_as_uint(values[at] * values[at]), exponent = bits >> 23 & 0xFF;
        if (exponent) atomicAdd(&own[exponent], (u64)((bits & 0x7FFFFF) | 0x800000));
    }
    __syncthreads();
    if (own[threadIdx.x]) atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}

// One thread finds the factor that brings the norm within `limit`.
KERNEL factor_for_norm(const u64* bins, float limit, float* factor) {
    ELEMENT(i, 1);
    double sum = 0.0, unit = 1.401298464324817e-45;
    for (u32 exponent = 1; exponent < EXPONENTS; ++exponent, unit *= 2.0) sum += bins[exponent] * unit;
    const float norm = sqrt(sum);
    *factor = norm > limit ? limit / norm : 1.0f;
}

KERNEL multiply_by(u32 count, float* values, const float* factor) {
    ELEMENT(i, count);
    if (*factor != 1.0f) values[i] *= *factor;
}
