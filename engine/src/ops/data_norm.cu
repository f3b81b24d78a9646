#define LEAST_VARIANCE 1e-5f

// What `data_norm` computes: the gradient of an input (of a total, each row's share), or the output.
enum DataNormTerm : u32 { NORM_INPUT, NORM_SIZE, NORM_SUM, NORM_SQUARES, NORM_OUTPUT };

KERNEL data_norm(u32 count, u32 term, u32 width, const float* size, const float* sum, const float* squares, const float* from, float* to) {
    ELEMENT(i, count);
    const u32 column = i % width, rows = count / width;
    const float centred = from[i] - sum[column] / size[column], scale = sqrtf(size[column] / squares[column]);
    to[i] = term == NORM_OUTPUT  ? centred * scale
            : term == NORM_INPUT ? from[i] * scale
            : term == NORM_SUM   ? from[i] / rows
                                 : (centred * centred + LEAST_VARIANCE) / rows;
}
