// In the order of `Place`.
enum ItemPlace : u32 { FROM_START, FROM_END, BY_GAP };

KERNEL choose_positions(u32 items, u32 place, u32 vectors, u32 rows, const u32* offsets, const float* times, u32* chosen) {
    ELEMENT(item, items);
    const u32 row = row_of(offsets, rows, item), first = offsets[row];
    const u32 vector = place == FROM_START ? item - first
                       : place == FROM_END ? offsets[row + 1] - 1 - item
                       : item == first     ? GAP_BUCKETS
                                           : gap_bucket(times[item] - times[item - 1]);
    chosen[item] = vector < vectors ? vector : vectors - 1;
}

KERNEL position_embedding(u32 count, u32 width, const u32* chosen, const float* x, const float* w, float* output) {
    ELEMENT(i, count);
    output[i] = x[i] + w[chosen[i / width] * width + i % width];
}

// A thread for each weight, so that every sum has a fixed order.
KERNEL position_embedding_grad(u32 count, u32 width, u32 items, const u32* chosen, const float* dy, float* gradient) {
    ELEMENT(i, count);
    float sum = 0.0f;
    for (u32 item = 0; item < items; ++item) {
        if (chosen[item] == i / width) sum += dy[item * width + i % width];
    }
    gradient[i] += sum;
}
