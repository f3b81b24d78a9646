// No kernel stores scores: each works them out again, so memory grows only with the items.

struct AttentionShape {
    u32 rows, heads, key_dim, value_dim, distances, is_silu, is_causal, has_one_query;
    float scale;
};

// What the kernels share. `totals` has two floats for each query and head: the logarithm of the sum
// of its scores' exponentials, and the mean gradient of its weights.
struct Attending {
    AttentionShape shape;
    const u32* offsets;
    const float *q, *k, *v, *times, *by_distance, *by_time, *dy, *totals;

    // The item whose place and time a query has.
    __device__ u32 own(u32 query) const { return shape.has_one_query ? offsets[query + 1] - 1 : query; }

    __device__ u32 distance(u32 query, u32 key) const {
        const u32 place = own(query), apart = place > key ? place - key : key - place;
        return apart < shape.distances ? apart : shape.distances - 1;
    }

    __device__ u32 gap(u32 query, u32 key) const { return gap_bucket(times[own(query)] - times[key]); }

    __device__ float score(u32 query, u32 key, u32 head) const {
        const u32 dim = shape.key_dim;
        const float product = dot(q + (query * shape.heads + head) * dim, k + (key * shape.heads + head) * dim, dim);
        const float bias = (by_distance ? by_distance[distance(query, key)] : 0.0f) + (by_time ? by_time[gap(query, key)] : 0.0f);
        return product * shape.scale + bias;
    }

    __device__ float weight(u32 query, u32 key, u32 head) const {
        const float x = score(query, key, head);
        return shape.is_silu ? x * logistic(x) : expf(x - totals[2 * (query * shape.heads + head)]);
    }

    __device__ float weight_grad(u32 query, u32 key, u32 head) const {
        const u32 dim = shape.value_dim;
        return dot(dy + (query * shape.heads + head) * dim, v + (key * shape.heads + head) * dim, dim);
    }

    __device__ float score_grad(u32 query, u32 key, u32 head) const {
        const float g = weight_grad(query, key, head);
        if (shape.is_silu) return g * silu_slope(score(query, key, head));
        return weight(query, key, head) * (g - totals[2 * (query * shape.heads + head) + 1]);
    }

    template <class Each>
    __device__ void for_each_key(u32 query, Each each) const {
        const u32 row = shape.has_one_query ? query : row_of(offsets, shape.rows, query);
        const u32 end = shape.is_causal ? query + 1 : offsets[row + 1];
        for (u32 key = offsets[row]; key < end; ++key) each(key);
    }

    template <class Each>
    __device__ void for_each_query(u32 key, Each each) const {
        const u32 row = row_of(offsets, shape.rows, key), end = shape.has_one_query ? row + 1 : offsets[row + 1];
        for (u32 query = shape.has_one_query ? row : shape.is_causal ? key : offsets[row]; query < end; ++query) each(query);
    }

    // Adds `factor` times one head's part of an item of `from` to part `at` of `to`.
    __device__ void add(float* to, u32 at, float factor, const float* from, u32 item, u32 dim) const {
        const float* part = from + (item * shape.heads + at % shape.heads) * dim;
        for (u32 column = 0; column < dim; ++column) to[at * dim + column] += factor * part[column];
    }
};

#define ATTENDING                                                                      \
    ELEMENT(i, count);                                                                 \
    const Attending a{shape, offsets, q, k, v, times, by_distance, by_time, dy, totals}

KERNEL attention_totals(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                        const float* by_distance, const float* by_time, const float* dy, float* totals, const float*) {
    ATTENDING;
    if (shape.is_silu) return;
    const u32 query = i / shape.heads, head = i % shape.heads;
    float top = LOWEST, sum = 0.0f, mean = 0.0f;
    a.for_each_key(query, [&](u32 key) { top = fmaxf(top, a.score(query, key, head)); });
    a.for_each_key(query, [&](u32 key) {
        const float term = expf(a.score(query, key, head) - top);
        sum += term;
        if (dy) mean += term * a.weight_grad(query, key, head);
    });
    totals[2 * i] = top + logf(sum);
    totals[2 * i + 1] = mean / sum;
}

KERNEL attention(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                 const float* by_distance, const float* by_time, const float* dy, const float* totals, float* output) {
    ATTENDING;
    const u32 query = i / shape.heads, head = i % shape.heads;
    a.for_each_key(query, [&](u32 key) { a.add(output, i, a.weight(query, key, head), v, key, shape.value_dim); });
}

KERNEL attention_query_grad(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                            const float* by_distance, const float* by_time, const float* dy, const float* totals, float* gradient) {
    ATTENDING;
    const u32 query = i / shape.heads, head = i % shape.heads;
    a.for_each_key(query, [&](u32 key) { a.add(gradient, i, shape.scale * a.score_grad(query, key, head), k, key, shape.key_dim); });
}

KERNEL attention_key_grad(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                          const float* by_distance, const float* by_time, const float* dy, const float* totals, float* gradient) {
    ATTENDING;
    const u32 key = i / shape.heads, head = i % shape.heads;
    a.for_each_query(key, [&](u32 query) { a.add(gradient, i, shape.scale * a.score_grad(query, key, head), q, query, shape.key_dim); });
}

KERNEL attention_value_grad(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                            const float* by_distance, const float* by_time, const float* dy, const float* totals, float* gradient) {
    ATTENDING;
    const u32 key = i / shape.heads, head = i % shape.heads;
    a.for_each_query(key, [&](u32 query) { a.add(gradient, i, a.weight(query, key, head), dy, query, shape.value_dim); });
}

// Each query's own gradient of a bias. These are then summed in a fixed order.
KERNEL attention_distance_terms(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                                const float* by_distance, const float* by_time, const float* dy, const float* totals, float* terms) {
    ATTENDING;
    for (u32 head = 0; head < shape.heads; ++head) {
        a.for_each_key(i, [&](u32 key) { terms[i * shape.distances + a.distance(i, key)] += a.score_grad(i, key, head); });
    }
}

KERNEL attention_time_terms(u32 count, AttentionShape shape, const u32* offsets, const float* q, const float* k, const float* v, const float* times,
                            const float* by_distance, const float* by_time, const float* dy, const float* totals, float* terms) {
    ATTENDING;
    for (u32 head = 0; head < shape.heads; ++head) {
        a.for_each_key(i, [&](u32 key) { terms[i * GAP_BUCKETS + a.gap(i, key)] += a.score_grad(i, key, head); });
    }
}
