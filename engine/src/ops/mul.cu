// Each element of `other` multiplies `repeat` neighbouring ones of `wide`.
KERNEL mul(u32 count, const float* wide, const float* other, u32 repeat, float* output) {
    ELEMENT(i, count);
    output[i] = wide[i] * other[i / repeat];
}

KERNEL mul_rows(u32 items, u32 width, const float* a, const float* b, float* output) {
    ELEMENT(item, items);
    float sum = 0.0f;
    for (u32 at = item * width; at < (item + 1) * width; ++at) sum += a[at] * b[at];
    output[item] = sum;
}
