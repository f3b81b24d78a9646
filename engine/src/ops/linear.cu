KERNEL add_bias(u32 count, const float* bias, u32 units, float* output) {
    ELEMENT(i, count);
    output[i] += bias[i % units];
}
