// Tables in host memory. The host has found a batch's distinct ids and their occurrences, and sent
// their rows. These kernels use no warp-level code and no atomics. The structs mirror those of
// host_tables.rs.

#define HEAVY 64

struct HostLookup {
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
    const HostLookup* lookups;
    const u32* ends;
    const Occurrence* occurrences;
    const u32* heavy;
    u64 heavy_count;
};

// The first of the items that make one output, and their number.
__device__ inline u32 run_of(const HostLookup& lookup, u32 output, u32& count) {
    if (!lookup.offsets) {
        count = lookup.ids_per_output;
        return output * count;
    }
    count = lookup.offsets[output + 1] - lookup.offsets[output];
    return lookup.offsets[output];
}

// Gathers and pools every slot of a table: a thread per element, and a row of blocks per lookup.
KERNEL host_rows_gather(const float* rows, u32 dim, const HostLookup* lookups, u32 lookup_count) {
    const u32 i = blockIdx.x * BLOCK + threadIdx.x, output = i / dim, column = i % dim;
    for (u32 index = blockIdx.y; index < lookup_count; index += gridDim.y) {
        const HostLookup lookup = lookups[index];
        if (output >= lookup.outputs) continue;
        u32 count, winner;
        const u32* positions = lookup.positions + run_of(lookup, output, count);
        lookup.output[output * lookup.stride + column] = pool_run(
            lookup.pooling, count, winner, [&](u32 item) { return rows[positions[item] * dim + column]; });
        if (lookup.pooling == MAX) lookup.winners[i] = winner;
    }
}

// What one occurrence of an id adds to one column of its gradient.
__device__ inline float share_of(const Merge& merge, u32 dim, u32 at, u32 column) {
    const Occurrence occurrence = merge.occurrences[at];
    const HostLookup& lookup = merge.lookups[occurrence.lookup];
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

// Sums the gradients of each of `count` distinct ids.
// The first blocks take one heavy id each, and the rest have a thread per element of the other ids.
// No sum uses atomics, so the result does not depend on scheduling.
KERNEL host_rows_merge(u32 count, u32 dim, Merge merge, float* out) {
    __shared__ float partial[BLOCK];
    const auto start_of = [&](u32 position) { return position ? merge.ends[position - 1] : 0; };

    if (blockIdx.x >= merge.heavy_count) {
        const u32 i = (blockIdx.x - (u32)merge.heavy_count) * BLOCK + threadIdx.x;
        const u32 position = i / dim, column = i % dim;
        if (position >= count || merge.ends[position] - start_of(position) > HEAVY) return;
        float sum = 0.0f;
        for (u32 at = start_of(position); at < merge.ends[position]; ++at) sum += share_of(merge, dim, at, column);
        out[position * dim + column] = sum;
        return;
    }

    const u32 position = merge.heavy[blockIdx.x];
    const u32 lanes = dim < BLOCK ? dim : BLOCK;
    const u32 groups = BLOCK / lanes, group = threadIdx.x / lanes;
    for (u32 first = 0; first < dim; first += lanes) {
        const u32 column = first + threadIdx.x % lanes;
        float sum = 0.0f;
        if (group < groups && column < dim) {
            for (u32 at = start_of(position) + group; at < merge.ends[position]; at += groups) {
                sum += share_of(merge, dim, at, column);
            }
        }
        partial[threadIdx.x] = sum;
        __syncthreads();
        if (group == 0 && column < dim) {
            for (u32 other = 1; other < groups; ++other) sum += partial[other * lanes + threadIdx.x];
            out[position * dim + column] = sum;
        }
        __syncthreads();
    }
}
