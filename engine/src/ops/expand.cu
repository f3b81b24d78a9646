KERNEL expand(u32 count, u32 width, const u32* offsets, u32 rows, const float* x, float* output) {
    ELEMENT(i, count);
    output[i] = x[row_of(offsets, rows, i / width) * width + i % width];
}

KERNEL expand_grad(u32 count, u32 width, const u32* offsets, const float* dy, float* gradient) {
    ELEMENT(i, count);
    for (u32 item = offsets[i / width]; item < offsets[i / width + 1]; ++item) gradient[i] += dy[item * width + i % width];
}
