// Tables. The structs mirror those of gpu.rs and exec/cuda/staging.rs, which explain their fields.

#define ABSENT 0xFFFFFFFFu
#define UNWRITTEN 0xFFFFFFFFu
#define MERGE_BLOCK 1024
#define HEAVY 64

struct Rows {
    float* const* segments;
    const u32* rows;
    const u64* ids;
    const float* pulled;
    u64 key;
    u32 count, dim, stride, segment_shift;
    float unit, first_a, first_b;
    u32 growing;
};

struct Lookup {
    const u32* positions;
    const u32* offsets;
    float* output;
    const float* gradient;
    u32* winners;
    u32 outputs, ids_per_output, stride, pooling;
};

struct Occurrence {
    u32 lookup, item;
};

struct Merge {
    const Lookup* lookups;
    const u32* ends;
    const Occurrence* occurrences;
    const u32* heavy;
    u64 heavy_count;
};

// The same bits as `Initializer::fill`.
__device__ inline float first_value(const Rows& table, u64 id, u32 column) {
    const u64 bits = mix64(mix64(table.key ^ mix64(id)) + (column + 1ull) * 0x9E3779B97F4A7C15ull);
    return (float)(int)((long long)bits >> 40) * table.unit + 0.0f;
}

__device__ inline float* stored(const Rows& table, u32 row, u32 column) {
    const u32 within = row & ((1u << table.segment_shift) - 1);
    return table.segments[row >> table.segment_shift] + within * table.stride + column;
}

__device__ inline bool unwritten(const float* weight) { return __float_as_uint(*weight) == UNWRITTEN; }

// One weight of the batch's distinct row number `position`.
__device__ inline float read_weight(const Rows& table, u32 position, u32 column) {
    if (table.pulled) return table.pulled[position * table.dim + column];
    const u32 row = table.rows[position];
    if (row == ABSENT) return 0.0f;
    const float* weight = stored(table, row, column);
    return unwritten(weight) ? first_value(table, table.ids[position], column) : *weight;
}

// A weight's place, after giving it and its states their first values if it has none.
__device__ inline float* materialize(const Rows& table, u32 row, u64 id, u32 column) {
    float* weight = stored(table, row, column);
    if (unwritten(weight)) {
        *weight = first_value(table, id, column);
        if (table.stride > table.dim) weight[table.dim] = table.first_a;
        if (table.stride > 2 * table.dim) weight[2 * table.dim] = table.first_b;
    }
    return weight;
}

__device__ inline void update_row(const Rows& table, const Rule& rule, u32 position, u32 column, float g) {
    update_weight(rule, materialize(table, table.rows[position], table.ids[position], column), table.dim, g);
}

// The first of the items that make one output, and their number.
__device__ inline u32 run_of(const Lookup& lookup, u32 output, u32& count) {
    if (!lookup.offsets) {
        count = lookup.ids_per_output;
        return output * count;
    }
    count = lookup.offsets[output + 1] - lookup.offsets[output];
    return lookup.offsets[output];
}

// Gathers and pools every slot of a table: a thread per element, and a row of blocks per lookup.
KERNEL table_gather(Rows table, const Lookup* lookups, u32 lookup_count) {
    const u32 i = blockIdx.x * BLOCK + threadIdx.x, output = i / table.dim, column = i % table.dim;
    for (u32 index = blockIdx.y; index < lookup_count; index += gridDim.y) {
        const Lookup lookup = lookups[index];
        if (output >= lookup.outputs) continue;
        u32 count, winner;
        const u32* positions = lookup.positions + run_of(lookup, output, count);
        lookup.output[output * lookup.stride + column] = pool_run(
            lookup.pooling, count, winner, [&](u32 item) { return read_weight(table, positions[item], column); });
        if (lookup.pooling == MAX) lookup.winners[i] = winner;
    }
}

// What one occurrence of an id adds to one column of its gradient.
__device__ inline float share(const Merge& merge, u32 dim, u32 at, u32 column) {
    const Occurrence occurrence = merge.occurrences[at];
    const Lookup& lookup = merge.lookups[occurrence.lookup];
    u32 output = occurrence.item / lookup.ids_per_output;
    if (lookup.offsets) {
        // The last run that starts at or before the item.
        output = 0;
        for (u32 end = lookup.outputs; end - output > 1;) {
            const u32 middle = (output + end) / 2;
            if (lookup.offsets[middle] <= occurrence.item) output = middle; else end = middle;
        }
    }
    u32 count;
    const u32 item = occurrence.item - run_of(lookup, output, count);
    const float weight = lookup.pooling == MAX ? lookup.winners[output * dim + column] == item
                                               : pool_weight(lookup.pooling, item, count);
    return weight * lookup.gradient[output * lookup.stride + column];
}

// Sums each distinct id's gradients and updates its row or, given `out`, stores the sums there.
// The first blocks take one heavy id each, and the rest have a thread per element of the other ids.
// No sum uses atomics, so the result does not depend on scheduling.
KERNEL table_merge(Rows table, Merge merge, Rule rule, const double* loss, float* out) {
    __shared__ float partial[MERGE_BLOCK];
    if (diverged(loss)) return;
    const auto start_of = [&](u32 position) { return position ? merge.ends[position - 1] : 0; };
    const auto finish = [&](u32 position, u32 column, float sum) {
        if (out) out[position * table.dim + column] = sum; else update_row(table, rule, position, column, sum);
    };

    if (blockIdx.x >= merge.heavy_count) {
        const u32 i = (blockIdx.x - (u32)merge.heavy_count) * MERGE_BLOCK + threadIdx.x;
        const u32 position = i / table.dim, column = i % table.dim;
        if (position >= table.count || merge.ends[position] - start_of(position) > HEAVY) return;
        float sum = 0.0f;
        for (u32 at = start_of(position); at < merge.ends[position]; ++at) sum += share(merge, table.dim, at, column);
        finish(position, column, sum);
        return;
    }

    const u32 position = merge.heavy[blockIdx.x];
    const u32 lanes = table.dim < MERGE_BLOCK ? table.dim : MERGE_BLOCK;
    const u32 groups = MERGE_BLOCK / lanes, group = threadIdx.x / lanes;
    for (u32 first = 0; first < table.dim; first += lanes) {
        const u32 column = first + threadIdx.x % lanes;
        float sum = 0.0f;
        if (group < groups && column < table.dim) {
            for (u32 at = start_of(position) + group; at < merge.ends[position]; at += groups) {
                sum += share(merge, table.dim, at, column);
            }
        }
        partial[threadIdx.x] = sum;
        __syncthreads();
        if (group == 0 && column < table.dim) {
            for (u32 other = 1; other < groups; ++other) sum += partial[other * lanes + threadIdx.x];
            finish(position, column, sum);
        }
        __syncthreads();
    }
}

// Array 0 is the weights, and the optimizer's state follows.
KERNEL table_read(u32 count, Rows table, u32 array, float* out) {
    ELEMENT(i, count);
    const u32 position = i / table.dim, column = i % table.dim;
    if (array == 0 || table.rows[position] == ABSENT) {
        out[i] = read_weight(table, position, column);
        return;
    }
    const float* weight = stored(table, table.rows[position], column);
    out[i] = !unwritten(weight) ? weight[array * table.dim] : array == 1 ? table.first_a : table.first_b;
}

KERNEL table_write(u32 count, Rows table, u32 array, const float* values) {
    ELEMENT(i, count);
    const u32 position = i / table.dim;
    materialize(table, table.rows[position], table.ids[position], i % table.dim)[array * table.dim] = values[i];
}

KERNEL table_update(u32 count, Rows table, Rule rule, const float* gradients, const double* loss) {
    ELEMENT(i, count);
    if (!diverged(loss)) update_row(table, rule, i / table.dim, i % table.dim, gradients[i]);
}

// Updates every row, those outside the batch with a gradient of zero.
KERNEL table_update_all(u64 count, Rows table, Rule rule, const u64* by_row, const float* gradients, const double* loss) {
    const u64 i = (u64)blockIdx.x * BLOCK + threadIdx.x;
    if (i >= count || diverged(loss)) return;
    const u32 row = i / table.dim, column = i % table.dim;
    u32 low = 0;
    for (u32 high = table.count; low < high;) {
        const u32 middle = (low + high) / 2;
        if (by_row[middle] >> 32 < row) low = middle + 1; else high = middle;
    }
    if (low < table.count && by_row[low] >> 32 == row) {
        const u32 position = (u32)by_row[low];
        update_row(table, rule, position, column, gradients[position * table.dim + column]);
    } else if (!table.growing || !unwritten(stored(table, row, column))) {
        update_weight(rule, materialize(table, row, row, column), table.dim, 0.0f);
    }
}
