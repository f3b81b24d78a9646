KERNEL shift(u32 count, float by, float* values) {
    ELEMENT(i, count);
    values[i] += by;
}
