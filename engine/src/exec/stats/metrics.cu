// The loss and the metrics of one batch, written to a scope's metric buffers.

// In the order of `MetricOp`.
enum MetricOp : u32 { AUC, LOG_LOSS, ACCURACY, TOTAL, AVERAGE, GAUC, CALIBRATION, NORMALIZED_ENTROPY, MAE, RMSE };

// As in auc.rs.
#define IGNORED_ENTRY 0xFFFFFFFFFFFFFFFFull
#define NAN_ENTRY 0xFFFFFFFFFFFFFFFEull

// For each row, the same entry as `auc::entry`, and then the bits of its label and weight.
KERNEL metric_auc(u32 rows, const float* scores, u32 width, const float* labels, const float* weights, u64* entries) {
    ELEMENT(row, rows);
    const float score = scores[row * width + width - 1], label = labels[row];
    const auto bits = [](float x) { return (long long)__float_as_uint(x); };
    const long long key = score < 0.0f    ? -bits(-score)
                          : score < 0.5f  ? bits(fabsf(score))
                          : score <= 1.0f ? 2 * bits(0.5f) - bits(1.0f - score)
                                          : 2 * bits(0.5f) + bits(score) - bits(1.0f);
    const u64 entry = (u64)(key + (1ll << 31)) << 1 | (label > 0.0f);
    entries[2 * row] = score != score ? NAN_ENTRY : label >= 0.0f ? entry : IGNORED_ENTRY;
    entries[2 * row + 1] = (u64)bits(weights ? weights[row] : 1.0f) << 32 | (u64)bits(label);
}

// Written with comparisons, which unlike fmin and fmax let a NaN through.
__device__ inline double surprise(double p) { return -log(p < 1e-7 ? 1e-7 : p > 1.0 ? 1.0 : p); }

__device__ inline double metric_term(u32 op, const float* values, u32 width, const float* labels, u32 at) {
    if (op == TOTAL || op == AVERAGE || op == CALIBRATION) return values[at];
    const float* p = values + at * width;
    const float label = labels[at];
    const double error = (double)p[0] - label;
    if (op == MAE) return error < 0.0 ? -error : error;
    if (op == RMSE) return error * error;
    if (op == LOG_LOSS || op == NORMALIZED_ENTROPY) {
        if (width == 1) return label * surprise(p[0]) + (1.0 - label) * surprise(1.0 - p[0]);
        return label >= 0.0f && label < width ? surprise(p[(u32)label]) : __uint_as_float(0x7FC00000u);
    }
    if (width == 1) return (p[0] > 0.5f) == (label > 0.5f);
    u32 best = 0;
    for (u32 column = 1; column < width; ++column) best = p[column] > p[best] ? column : best;
    return (float)best == label;
}

// One block sums a batch's terms in a fixed order, into `entry` and, if given, `copy`.
KERNEL metric_sum(u32 terms, u32 op, const float* values, u32 width, const float* labels, const float* weights,
                  double* entry, double* copy) {
    __shared__ double partial[BLOCK];
    double sum = 0.0;
    for (u32 at = threadIdx.x; at < terms; at += BLOCK)
        sum += metric_term(op, values, width, labels, at) * (weights ? weights[at] : 1.0f);
    partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (u32 other = 1; other < BLOCK; ++other) sum += partial[other];
    *entry = sum;
    if (copy) *copy = sum;
}
