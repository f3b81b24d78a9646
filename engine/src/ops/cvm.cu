KERNEL cvm(u32 count, u32 dim, u32 kept, const float* x, float* output) {
    ELEMENT(i, count);
    const float* group = x + i / kept * dim;
    const u32 column = i % kept + dim - kept;
    output[i] = column > 1 ? group[column] : column == 0 ? log1pf(group[0]) : log1pf(group[1]) - log1pf(group[0]);
}

KERNEL cvm_grad(u32 count, u32 dim, u32 kept, const float* x, const float* dy, float* gradient) {
    ELEMENT(i, count);
    const float* group = dy + i / dim * kept;
    const u32 column = i % dim;
    gradient[i] = column > 1    ? group[column + kept - dim]
                  : kept < dim  ? 0.0f
                  : column == 0 ? (group[0] - group[1]) / (1.0f + x[i])
                                : group[1] / (1.0f + x[i]);
}
