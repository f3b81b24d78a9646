KERNEL scale(u32 count, float factor, float bias, float* values) {
    ELEMENT(i, count);
    values[i] = factor * values[i] + bias;
}
