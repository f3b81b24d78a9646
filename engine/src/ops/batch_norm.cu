enum BatchNormInput : u32 { BATCH_X, BATCH_W, BATCH_B, BATCH_SIZE, BATCH_SUM, BATCH_SQUARES };

// Of one column, over some rows.
struct ColumnSums {
    double x, xx, dy, xdy;

    __device__ void add(const ColumnSums& more) { x += more.x, xx += more.xx, dy += more.dy, xdy += more.xdy; }
};

struct Moments {
    float mean, variance, dy_mean, covariance;

    __device__ float inverse_deviation(float epsilon) const { return 1.0f / sqrtf(variance + epsilon); }
};

// A thread for each column of each tile of rows.
KERNEL batch_norm_sums(u32 count, u32 width, u32 rows, u32 tile_rows, const float* x, const float* dy, ColumnSums* sums) {
    ELEMENT(i, count);
    ColumnSums own{};
    for (u32 row = i / width * tile_rows, end = min(row + tile_rows, rows); row < end; ++row) {
        const double value = x[row * width + i % width], gradient = dy[row * width + i % width];
        own.add({value, value * value, gradient, value * gradient});
    }
    sums[i] = own;
}

KERNEL batch_norm_moments(u32 width, u32 rows, u32 tiles, const ColumnSums* sums, Moments* moments) {
    ELEMENT(column, width);
    ColumnSums all{};
    for (u32 tile = 0; tile < tiles; ++tile) all.add(sums[tile * width + column]);
    const double share = rows ? 1.0 / rows : 0.0, x = all.x * share, dy = all.dy * share;
    moments[column] = {(float)x, fmaxf((float)(all.xx * share - x * x), 0.0f), (float)dy, (float)(all.xdy * share - x * dy)};
}

KERNEL batch_norm_averages(u32 width, const float* size, const float* sum, const float* squares, Moments* moments) {
    ELEMENT(column, width);
    moments[column] = {sum[column] / size[column], squares[column] / size[column], 0.0f, 0.0f};
}

KERNEL batch_norm(u32 count, u32 width, float epsilon, const Moments* moments, const float* w, const float* b, const float* x, float* y) {
    ELEMENT(i, count);
    const Moments own = moments[i % width];
    y[i] = (x[i] - own.mean) * (w[i % width] * own.inverse_deviation(epsilon)) + b[i % width];
}

KERNEL batch_norm_grad(u32 count, u32 width, float epsilon, const Moments* moments, const float* w, const float* x, const float* dy, float* dx) {
    ELEMENT(i, count);
    const Moments own = moments[i % width];
    const float scale = own.inverse_deviation(epsilon);
    dx[i] = w[i % width] * scale * (dy[i] - own.dy_mean - (x[i] - own.mean) * (own.covariance * scale * scale));
}

KERNEL batch_norm_param_grad(u32 width, u32 input, u32 rows, float epsilon, const Moments* moments, float* gradient) {
    ELEMENT(column, width);
    const Moments own = moments[column];
    gradient[column] = input == BATCH_W     ? rows * own.covariance * own.inverse_deviation(epsilon)
                       : input == BATCH_B   ? rows * own.dy_mean
                       : input == BATCH_SUM ? own.mean
                                            : own.variance * rows / fmaxf(rows - 1.0f, 1.0f);
}
