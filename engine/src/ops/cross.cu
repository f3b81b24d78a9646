KERNEL cross(u32 count, const float* first, const float* last, const float* mixed, float* output) {
    ELEMENT(i, count);
    output[i] = first[i] * mixed[i] + last[i];
}
