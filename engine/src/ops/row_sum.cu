KERNEL row_sum(u32 items, u32 width, const float* x, float* output) {
    ELEMENT(item, items);
    float sum = 0.0f;
    for (u32 at = item * width; at < (item + 1) * width; ++at) sum += x[at];
    output[item] = sum;
}

KERNEL row_sum_grad(u32 count, u32 width, const float* dy, float* gradient) {
    ELEMENT(i, count);
    gradient[i] = dy[i / width];
}
