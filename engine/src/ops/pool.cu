KERNEL pool(u32 count, u32 pooling, u32 width, const u32* offsets, const float* x, float* output) {
    ELEMENT(i, count);
    const u32 start = offsets[i / width], items = offsets[i / width + 1] - start;
    u32 winner;
    output[i] = pool_run(pooling, items, winner, [&](u32 item) { return x[(start + item) * width + i % width]; });
}

// A thread per element of the output, whose items no other thread touches.
KERNEL pool_grad(u32 count, u32 pooling, u32 width, const u32* offsets, const float* x, const float* dy, float* gradient) {
    ELEMENT(i, count);
    const u32 start = offsets[i / width], items = offsets[i / width + 1] - start;
    const auto place = [&](u32 item) { return (start + item) * width + i % width; };
    u32 winner = 0;
    if (pooling == MAX) pool_run(MAX, items, winner, [&](u32 item) { return x[place(item)]; });
    for (u32 item = 0; item < items; ++item) {
        gradient[place(item)] += dy[i] * (pooling == MAX ? item == winner : pool_weight(pooling, item, items));
    }
}
