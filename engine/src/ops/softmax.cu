KERNEL softmax(u32 items, u32 width, float* values) {
    ELEMENT(item, items);
    float top, *row = values + item * width;
    const float sum = softmax_normalizer(row, width, top);
    for (u32 column = 0; column < width; ++column) row[column] = expf(row[column] - top) / sum;
}

KERNEL softmax_grad(u32 items, u32 width, const float* y, float* gradient) {
    ELEMENT(item, items);
    float mean = 0.0f;
    for (u32 at = item * width; at < (item + 1) * width; ++at) mean += gradient[at] * y[at];
    for (u32 at = item * width; at < (item + 1) * width; ++at) gradient[at] = y[at] * (gradient[at] - mean);
}
