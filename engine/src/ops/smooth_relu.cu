__device__ inline float normal_below(float x) { return 0.5f + 0.5f * erff(0.70710678f * x); }

KERNEL smooth_relu(u32 count, u32 is_silu, const float* x, float* output) {
    ELEMENT(i, count);
    output[i] = x[i] * (is_silu ? logistic(x[i]) : normal_below(x[i]));
}

KERNEL smooth_relu_grad(u32 count, u32 is_silu, const float* input, const float* dy, float* gradient) {
    ELEMENT(i, count);
    const float x = input[i];
    gradient[i] = dy[i] * (is_silu ? silu_slope(x) : normal_below(x) + x * 0.39894228f * expf(-0.5f * x * x));
}
