// A block of threads takes one query's row of `products`. Given `losses` it writes the query's loss,
// and otherwise it replaces the products by their gradients. A target that is no candidate gives a
// loss of NaN, which ends the run.

// Combines the block's values in a fixed order, and gives every thread the result.
template <class Combine>
__device__ inline float across_block(float* shared, float own, Combine combine) {
    shared[threadIdx.x] = own;
    __syncthreads();
    float all = shared[0];
    for (u32 other = 1; other < BLOCK; ++other) all = combine(all, shared[other]);
    __syncthreads();
    return all;
}

__device__ inline float block_sum(float* shared, float own) {
    return across_block(shared, own, [](float a, float b) { return a + b; });
}

#define FOR_CANDIDATES(at) for (u32 at = threadIdx.x; at < count; at += BLOCK)

// Finds the query's target. Without one, it writes the results, and returns false.
__device__ inline bool find_target(u32 query, u32 count, const float* places, float* row, float* losses, u32& target) {
    const float place = places ? places[query] : 0.0f;
    target = places ? (u32)fmaxf(place, 0.0f) : query;
    if (place >= 0.0f && place == floorf(place) && target < count) return true;
    if (losses && threadIdx.x == 0) losses[query] = place < 0.0f ? 0.0f : __uint_as_float(0x7FC00000u);
    FOR_CANDIDATES(at) row[at] = 0.0f;
    return false;
}

KERNEL candidate_softmax(u32, u32 first, u32 count, float scale, const float* places, const u64* ids, const float* log_q,
                         const float* dy, float* products, float* losses) {
    __shared__ float shared[BLOCK];
    const u32 query = first + blockIdx.x;
    float* row = products + blockIdx.x * count;
    u32 target;
    if (!find_target(query, count, places, row, losses, target)) return;
    const auto counts = [&](u32 at) { return !ids || at == target || ids[at] != ids[target]; };
    const auto score = [&](u32 at) { return row[at] * scale - (log_q ? log_q[at] : 0.0f); };
    float top = LOWEST, sum = 0.0f;
    FOR_CANDIDATES(at) top = counts(at) ? fmaxf(top, score(at)) : top;
    top = across_block(shared, top, [](float a, float b) { return fmaxf(a, b); });
    FOR_CANDIDATES(at) sum += counts(at) ? expf(score(at) - top) : 0.0f;
    sum = block_sum(shared, sum);
    if (losses) {
        if (threadIdx.x == 0) losses[query] = top - score(target) + logf(sum);
        return;
    }
    FOR_CANDIDATES(at) row[at] = counts(at) ? (expf(score(at) - top) / sum - (at == target)) * dy[query] * scale : 0.0f;
}

KERNEL bpr(u32, u32 first, u32 count, float scale, const float* places, const u64* ids, const float*,
           const float* dy, float* products, float* losses) {
    __shared__ float shared[BLOCK];
    const u32 query = first + blockIdx.x;
    float* row = products + blockIdx.x * count;
    u32 target;
    if (!find_target(query, count, places, row, losses, target)) return;
    const auto counts = [&](u32 at) { return at != target && (!ids || ids[at] != ids[target]); };
    const float own = row[target];
    float negatives = 0.0f, sum = 0.0f;
    FOR_CANDIDATES(at) {
        if (!counts(at)) continue;
        const float margin = (row[at] - own) * scale;
        negatives += 1.0f;
        sum += losses ? fmaxf(margin, 0.0f) + logf(1.0f + expf(-fabsf(margin))) : logistic(margin);
    }
    negatives = fmaxf(block_sum(shared, negatives), 1.0f);
    sum = block_sum(shared, sum);
    if (losses) {
        if (threadIdx.x == 0) losses[query] = sum / negatives;
        return;
    }
    const float factor = dy[query] * scale / negatives;
    FOR_CANDIDATES(at) row[at] = factor * (at == target ? -sum : counts(at) ? logistic((row[at] - own) * scale) : 0.0f);
}
