// A thread for each column of each row.
KERNEL sequence_softmax(u32 columns, u32 width, const u32* offsets, const float* x, const float* mask, float* output) {
    ELEMENT(i, columns);
    const u32 first = offsets[i / width] * width + i % width, end = offsets[i / width + 1] * width;
    const auto counts = [&](u32 at) { return !mask || mask[at / width] != 0.0f; };
    float top = LOWEST, sum = 0.0f;
    for (u32 at = first; at < end; at += width) top = counts(at) ? fmaxf(top, x[at]) : top;
    for (u32 at = first; at < end; at += width) sum += counts(at) ? expf(x[at] - top) : 0.0f;
    for (u32 at = first; at < end; at += width) output[at] = counts(at) ? expf(x[at] - top) / sum : 0.0f;
}

KERNEL sequence_softmax_grad(u32 columns, u32 width, const u32* offsets, const float* y, const float* dy, float* gradient) {
    ELEMENT(i, columns);
    const u32 first = offsets[i / width] * width + i % width, end = offsets[i / width + 1] * width;
    float mean = 0.0f;
    for (u32 at = first; at < end; at += width) mean += y[at] * dy[at];
    for (u32 at = first; at < end; at += width) gradient[at] = y[at] * (dy[at] - mean);
}
