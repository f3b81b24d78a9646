// From a batch's ids to its distinct ids with their occurrences, and from their rows to the layers' outputs.
//
// The occurrences of all lookups are numbered together, table after table. Each gets a key: its
// shard, and then the number of one occurrence that stands for all of that id in that table. A
// stable sort by key then leaves each id's occurrences together, in the order of the batch.

// `Grouping` in lookups.rs.
struct Grouping {
    const Lookup* lookups;
    u64* ids;
    u32* buckets;
    u32* keys;
    const u32* sorted;
    u32* positions;
    u64* distinct;
    u32* starts;
    Share* shares;
    u32* bounds;
    u32 count, lookup_count, tables, shards;
};

// Makes hashes into rows of their fixed table, and empties the hash table of the next kernel.
KERNEL ids_prepare(Grouping batch) {
    ELEMENT(i, batch.count);
    const u64 modulus = lookup_of(batch.lookups, batch.lookup_count, i).modulus;
    if (modulus) batch.ids[i] %= modulus;
    batch.buckets[2 * i] = batch.buckets[2 * i + 1] = VACANT;
}

// The occurrence that reaches an id's bucket first stands for it. Which one that is decides only the
// order of the distinct ids. Each table has two buckets for each of its occurrences.
KERNEL ids_key(Grouping batch) {
    ELEMENT(i, batch.count);
    const Lookup& lookup = lookup_of(batch.lookups, batch.lookup_count, i);
    const u64 id = batch.ids[i], size = 2 * (lookup.table_end - lookup.table_first);
    u32 bucket = (mix64(id) >> 32) * size >> 32, first;
    for (;; bucket = bucket + 1 == size ? 0 : bucket + 1) {
        // Looking first spares a common id's occurrences from queueing for one atomic.
        u32* holder = &batch.buckets[2 * lookup.table_first + bucket];
        first = *(volatile u32*)holder;
        if (first == VACANT) first = atomicCAS(holder, VACANT, i);
        if (first == VACANT) first = i;
        if (batch.ids[first] == id) break;
    }
    const u32 shard = (lookup.is_fixed ? id : stripe_of(id)) % batch.shards;
    batch.keys[i] = shard * batch.count + first;
}

// Whether an id's occurrences begin at this place in the sorted keys.
__device__ inline bool begins_id(const Grouping& batch, u32 at) { return at == 0 || batch.keys[at] != batch.keys[at - 1]; }

KERNEL ids_count(Grouping batch, u32 tile_size, u32* counts) {
    const Tile tile(batch.count, tile_size);
    u32 count = 0;
    for (u32 at = tile.begin + lane(); at < tile.end; at += WARP) count += begins_id(batch, at);
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) count += __shfl_xor_sync(ALL_LANES, count, distance);
    if (lane() == 0) counts[blockIdx.x] = count;
}

// Numbers the distinct ids, given how many the earlier tiles have.
KERNEL ids_number(Grouping batch, u32 tile_size, const u32* before) {
    const Tile tile(batch.count, tile_size);
    for (u32 first = tile.begin, count = before[blockIdx.x]; first < tile.end; first += WARP) {
        const u32 at = first + lane();
        const bool begins = at < tile.end && begins_id(batch, at);
        const u32 beginnings = __ballot_sync(ALL_LANES, begins);
        const u32 distinct = count + __popc(beginnings & earlier_lanes()) + begins - 1;
        count += __popc(beginnings);
        if (at < tile.end) batch.positions[batch.sorted[at]] = distinct;
        if (begins) batch.starts[distinct] = at;
    }
}

// The first of a row's items in its lookup, and their number.
__device__ inline u32 items_of(const Lookup& lookup, u32 row, u32& count) {
    count = lookup.offsets ? lookup.offsets[row + 1] - lookup.offsets[row] : lookup.ids_per_row;
    return lookup.offsets ? lookup.offsets[row] : row * count;
}

// Lists the distinct ids, describes each occurrence, and notes where each part begins: at which
// distinct id, and at which share. The parts are each shard's tables.
KERNEL ids_describe(Grouping batch) {
    ELEMENT(at, batch.count);
    const u32 occurrence = batch.sorted[at];
    const Lookup& lookup = lookup_of(batch.lookups, batch.lookup_count, occurrence);
    const u32 item = occurrence - lookup.first;
    const u32 row = lookup.offsets ? row_of(lookup.offsets, lookup.rows, item) : item / lookup.ids_per_row;
    u32 count;
    const u32 first_item = items_of(lookup, row, count);
    Share share{nullptr, 0.0f, !lookup.is_counted ? NOT_SHOWN : lookup.clicks ? lookup.clicks[row] : 0.0f};
    if (lookup.gradient) {
        share.gradient = lookup.gradient + (lookup.pooling == NONE ? item : row) * lookup.stride;
        share.weight = lookup.pooling == MAX ? UNDER_MAX : pool_weight(lookup.pooling, item - first_item, count);
    }
    batch.shares[at] = share;

    const bool begins = begins_id(batch, at), is_last = at + 1 == batch.count;
    if (!begins && !is_last) return;
    const auto part_at = [&](u32 at) {
        return batch.keys[at] / batch.count * batch.tables + lookup_of(batch.lookups, batch.lookup_count, batch.sorted[at]).table;
    };
    const auto bound = [&](u32 first_part, u32 last_part, u32 distinct, u32 share) {
        for (u32 part = first_part; part <= last_part; ++part) batch.bounds[2 * part] = distinct, batch.bounds[2 * part + 1] = share;
    };
    const u32 distinct = batch.positions[occurrence];
    if (begins) {
        batch.distinct[distinct] = batch.ids[occurrence];
        bound(at == 0 ? 0 : part_at(at - 1) + 1, part_at(at), distinct, at);
    }
    if (is_last) {
        batch.starts[distinct + 1] = batch.count;
        bound(part_at(at) + 1, batch.shards * batch.tables, distinct + 1, batch.count);
    }
}

template <u32 N>
__device__ inline void pool_rows(const Lookup& lookup, const Lanes& lanes, const u32* positions, const float* const* sources) {
    if (lanes.row >= lookup.outputs) return;
    u32 count = 1;
    u32 begin = lookup.first + (lookup.pooling == NONE ? lanes.row : items_of(lookup, lanes.row, count));
    const float weight = count && (lookup.pooling == MEAN || lookup.pooling == SQRT) ? pool_weight(lookup.pooling, 0, count) : 1.0f;
    if (lookup.pooling == LAST && count) begin += count - 1;
    if (lookup.pooling == FIRST || lookup.pooling == LAST) count = min(count, 1u);
    for (u32 column = N * lanes.own; column < lookup.dim; column += N * lanes.count) {
        Floats<N> result{};
        if (lookup.pooling == MAX) {
            u32* winners = lookup.winners + lanes.row * lookup.dim + column;
            for (u32 at = begin; at < begin + count; ++at) {
                const Floats<N> row = vector_at<N>(sources[positions[at]] + column);
                for (u32 k = 0; k < N; ++k) {
                    if (at == begin || row.at[k] > result.at[k]) result.at[k] = row.at[k], winners[k] = at;
                }
            }
        } else {
            UNROLL(4)
            for (u32 at = begin; at < begin + count; ++at) {
                const Floats<N> row = vector_at<N>(sources[positions[at]] + column);
                for (u32 k = 0; k < N; ++k) result.at[k] += row.at[k];
            }
            for (u32 k = 0; k < N; ++k) result.at[k] *= weight;
        }
        vector_at<N>(lookup.output + lanes.row * lookup.stride + column) = result;
    }
}

// Gathers and pools every slot of every table, with a row of blocks for each lookup.
KERNEL pool_lookups(const Lookup* lookups, u32 lookup_count, const u32* positions, const float* const* sources) {
    for (u32 index = blockIdx.y; index < lookup_count; index += gridDim.y) {
        const Lookup lookup = lookups[index];
        BY_VECTORS(lookup.dim, pool_rows, lookup, Lanes((u64)blockIdx.x * BLOCK + threadIdx.x, lookup.lane_shift), positions, sources);
    }
}
