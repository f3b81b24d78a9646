KERNEL fm(u32 rows, u32 fields, u32 dim, const float* x, float* output) {
    ELEMENT(row, rows);
    float total = 0.0f;
    for (u32 column = 0; column < dim; ++column) {
        float before = 0.0f;
        for (u32 field = 0; field < fields; ++field) {
            const float value = x[(row * fields + field) * dim + column];
            total += value * before;
            before += value;
        }
    }
    output[row] = total;
}

KERNEL dot_pairs(u32 count, u32 fields, u32 dim, const float* x, float* output) {
    ELEMENT(i, count);
    const u32 pairs = fields * (fields - 1) / 2;
    u32 later = 1, earlier = i % pairs;
    while (earlier >= later) earlier -= later++;
    const float* row = x + i / pairs * fields * dim;
    float sum = 0.0f;
    for (u32 column = 0; column < dim; ++column) sum += row[later * dim + column] * row[earlier * dim + column];
    output[i] = sum;
}

KERNEL interaction_grad(u32 count, u32 summed, u32 fields, u32 dim, const float* x, const float* dy, float* gradient) {
    ELEMENT(i, count);
    const u32 row = i / (fields * dim), own = i / dim % fields;
    float sum = 0.0f;
    for (u32 other = 0; other < fields; ++other) {
        if (other == own) continue;
        const u32 pair = own > other ? own * (own - 1) / 2 + other : other * (other - 1) / 2 + own;
        sum += dy[summed ? row : row * (fields * (fields - 1) / 2) + pair] * x[(row * fields + other) * dim + i % dim];
    }
    gradient[i] = sum;
}
