KERNEL cast(u32 count, const u64* ids, float* output) {
    ELEMENT(i, count);
    output[i] = (float)ids[i];
}
