// Summing each id's gradients, and updating its row. No sum uses atomics, and each takes an id's
// occurrences in the order of the batch, so results depend neither on timing nor on the shards.

// One slot of one embedding layer. It mirrors `Lookup` in exec/cuda/lookups.rs.
struct Lookup {
    const u32* offsets;
    float* output;
    const float* gradient;
    u32* winners;
    const float* clicks;
    u64 modulus;
    u32 first, rows, ids_per_row, outputs, stride, dim, pooling, lane_shift;
    u32 table, table_first, table_end;
    unsigned short is_counted, is_fixed;
};
static_assert(sizeof(Lookup) == 96, "the size in Rust");

// What one occurrence of an id adds to its sums.
struct alignas(16) Share {
    const float* gradient;
    // The gradient's weight, or UNDER_MAX where that depends on the column.
    float weight;
    // The row's click, or NOT_SHOWN if the occurrence is not counted.
    float click;
};
#define UNDER_MAX -1.0f
#define NOT_SHOWN -1.0f

// An id's occurrences are first summed in chunks of this many, or the commonest id of a batch would
// keep one warp busy for milliseconds.
#define CHUNK 64

// The lookup of an occurrence, where those of all lookups are numbered together.
__device__ inline const Lookup& lookup_of(const Lookup* lookups, u32 count, u32 occurrence) {
    u32 low = 0;
    for (u32 end = count; end - low > 1;) {
        const u32 middle = (low + end) / 2;
        if (lookups[middle].first <= occurrence) low = middle; else end = middle;
    }
    return lookups[low];
}

// Some columns of an id's gradient, and its counts.
template <u32 N>
struct Sums {
    Floats<N> gradient;
    float shows, clicks;
};

template <u32 N>
__device__ inline void add_shares(Sums<N>& sums, const Ids& ids, u32 column, u32 begin, u32 end) {
    UNROLL(4)
    for (u32 at = begin; at < end; ++at) {
        const Share share = ids.shares[at];
        if (share.click != NOT_SHOWN) sums.shows += 1.0f, sums.clicks += share.click;
        if (share.weight == 0.0f) continue;
        const Floats<N> gradient = vector_at<N>(share.gradient + column);
        if (share.weight != UNDER_MAX) {
            for (u32 k = 0; k < N; ++k) sums.gradient.at[k] += share.weight * gradient.at[k];
            continue;
        }
        const u32 occurrence = ids.sorted[at];
        const Lookup& lookup = lookup_of(ids.lookups, ids.lookup_count, occurrence);
        const u32* winners = lookup.winners + (u32)(share.gradient - lookup.gradient) / lookup.stride * lookup.dim + column;
        for (u32 k = 0; k < N; ++k) sums.gradient.at[k] += winners[k] == occurrence ? gradient.at[k] : 0.0f;
    }
}

// The sums of the chunk that starts at this share: `dim` floats, then shows, clicks and padding.
__device__ inline float* partial_of(const Parts& parts, const Part& part, u32 share) {
    return part.partials + (u64)(share / CHUNK - parts.starts[part.first] / CHUNK) * (part.dim + 4);
}

// Where the counts follow a part's sums.
__device__ inline float* counts_of(const Part& part, u32 row) { return part.values + (u64)part.count * part.dim + 2 * row; }

template <u32 N>
__device__ inline Sums<N> sums_of(const Parts& parts, const Part& part, u32 row, u32 column) {
    Sums<N> sums{};
    if (part.mode & SUMMED) {
        sums.gradient = vector_at<N>(part.values + (u64)row * part.dim + column);
        if (part.mode & COUNTED) sums.shows = counts_of(part, row)[0], sums.clicks = counts_of(part, row)[1];
        return sums;
    }
    u32 at = parts.starts[part.first + row];
    const u32 end = parts.starts[part.first + row + 1];
    UNROLL(4)
    for (; at + CHUNK <= end; at += CHUNK) {
        const float* partial = partial_of(parts, part, at);
        const Floats<N> gradient = vector_at<N>(partial + column);
        for (u32 k = 0; k < N; ++k) sums.gradient.at[k] += gradient.at[k];
        sums.shows += partial[part.dim], sums.clicks += partial[part.dim + 1];
    }
    add_shares(sums, parts, column, at, end);
    return sums;
}

// Chunks do not overlap, so at most one starts among each CHUNK shares, and it holds the last of them.
template <u32 N>
__device__ inline void sum_chunk(const Parts& parts, const Part& part, const Lanes& lanes) {
    const u64 last = (parts.starts[part.first] / CHUNK + lanes.row) * CHUNK + CHUNK - 1;
    if (last >= parts.starts[part.first + part.count]) return;
    const u32 distinct = parts.positions[parts.sorted[last]];
    const u32 begin = last - ((u32)last - parts.starts[distinct]) % CHUNK;
    if (begin + CHUNK > parts.starts[distinct + 1]) return;
    float* partial = partial_of(parts, part, begin);
    for (u32 column = N * lanes.own; column < part.dim; column += N * lanes.count) {
        Sums<N> sums{};
        add_shares(sums, parts, column, begin, begin + CHUNK);
        vector_at<N>(partial + column) = sums.gradient;
        if (column == 0) partial[part.dim] = sums.shows, partial[part.dim + 1] = sums.clicks;
    }
}

KERNEL table_sum_chunks(Parts const __grid_constant__ parts) {
    PART(parts);
    BY_VECTORS(part.dim, sum_chunk, parts, part, Lanes(thread, part.lane_shift));
}

template <u32 N>
__device__ inline void store_sums(const Parts& parts, const Part& part, const Lanes& lanes) {
    for (u32 column = N * lanes.own; lanes.row < part.count && column < part.dim; column += N * lanes.count) {
        const Sums<N> sums = sums_of<N>(parts, part, lanes.row, column);
        vector_at<N>(part.values + lanes.row * part.dim + column) = sums.gradient;
        if (column == 0 && part.mode & COUNTED) counts_of(part, lanes.row)[0] = sums.shows, counts_of(part, lanes.row)[1] = sums.clicks;
    }
}

// Leaves the sums in `values`, for an update that is made elsewhere.
KERNEL table_sum(Parts const __grid_constant__ parts) {
    PART(parts);
    BY_VECTORS(part.dim, store_sums, parts, part, Lanes(thread, part.lane_shift));
}

// `gradient(column)` gives that many floats of the row's gradient.
template <u32 N, class Gradient>
__device__ inline void update_row(const Rule& rule, const Lanes& lanes, float* row, u32 dim, Gradient gradient) {
    float rate = 0.0f;
    if (rule.type == ROWWISE_ADAGRAD) {
        float squares = 0.0f;
        for (u32 column = N * lanes.own; column < dim; column += N * lanes.count) {
            const Floats<N> g = gradient(column), w = vector_at<N>(row + column);
            for (u32 k = 0; k < N; ++k) squares += prepared(rule, w.at[k], g.at[k]) * prepared(rule, w.at[k], g.at[k]);
        }
        squares = lanes.sum(squares);
        if (lanes.own == 0) rate = rule.rate / (sqrtf(row[dim] += squares / dim) + rule.epsilon);
        rate = lanes.from_first(rate);
    }
    for (u32 column = N * lanes.own; column < dim; column += N * lanes.count) {
        const Floats<N> g = gradient(column);
        Floats<N> w = vector_at<N>(row + column), a{}, b{};
        if (rule.states > 0) a = vector_at<N>(row + dim + column);
        if (rule.states > 1) b = vector_at<N>(row + 2 * dim + column);
        for (u32 k = 0; k < N; ++k) {
            if (rule.type == ROWWISE_ADAGRAD) {
                w.at[k] = rule.keep * w.at[k] - rate * prepared(rule, w.at[k], g.at[k]);
            } else {
                apply_rule(rule, w.at[k], a.at[k], b.at[k], g.at[k]);
            }
        }
        vector_at<N>(row + column) = w;
        if (rule.states > 0) vector_at<N>(row + dim + column) = a;
        if (rule.states > 1) vector_at<N>(row + 2 * dim + column) = b;
    }
}

template <u32 N>
__device__ inline void update_id(const Parts& parts, const Part& part, const Lanes& lanes) {
    Table& table = *part.table;
    const u32 distinct = part.first + lanes.row, first_column = N * lanes.own;
    // Most rows have no more columns than their lanes take at once, and so are summed only here.
    const Sums<N> sums = first_column < part.dim ? sums_of<N>(parts, part, lanes.row, first_column) : Sums<N>{};
    enum : u32 { FRESH = 1, TRAINED = 2 };
    u32 row = VACANT, state = TRAINED;
    if (lanes.own == 0) {
        const Entered entered = enter(parts, part, distinct);
        bool is_due = true;
        row = entered.row;
        if (table.counts) {
            Counts& counts = table.counts[entered.slot];
            // A gradient means something only if the batch has read weights, be they the initial ones.
            if (row == WAITING && (table.min_count > 1.0f || counts.shows > 0.0f)) state = 0;
            counts.shows += sums.shows, counts.clicks += sums.clicks, counts.age = 0.0f;
            is_due = counts.shows >= table.min_count;
        }
        if (row == WAITING && is_due) row = admit(table, entered.slot, parts.ids[distinct]), state |= FRESH;
    }
    row = lanes.from_first(row), state = lanes.from_first(state);
    if (row >= WAITING) return;
    float* floats = row_at(table, row);
    if (state & FRESH) initialize<N>(table, lanes, floats, parts.ids[distinct]);
    if (!(state & TRAINED)) return;
    update_row<N>(part.rule, lanes, floats, part.dim, [&](u32 column) {
        return column == first_column ? sums.gradient : sums_of<N>(parts, part, lanes.row, column).gradient;
    });
}

// Sums each id's gradients and counts, adds or admits it, and updates its row.
KERNEL table_update(Parts const __grid_constant__ parts) {
    PART(parts);
    const Lanes lanes(thread, part.lane_shift);
    if (lanes.row < part.count && !diverged(parts.loss)) BY_VECTORS(part.dim, update_id, parts, part, lanes);
}

template <u32 N>
__device__ inline void update_by_zeros(const Part& part, const Lanes& lanes, float* row) {
    update_row<N>(part.rule, lanes, row, part.dim, [](u32) { return Floats<N>{}; });
}

// For an optimizer that is not lazy, updates the rows that the batch has not used.
KERNEL table_update_rest(Parts const __grid_constant__ parts) {
    PART(parts);
    const Lanes lanes(thread, part.lane_shift);
    const Table& table = *part.table;
    if (lanes.row >= table.slots || diverged(parts.loss)) return;
    const u32 row = row_in(table, lanes.row);
    if (row < WAITING && stamp_in(table, lanes.row) != part.stamp) BY_VECTORS(part.dim, update_by_zeros, part, lanes, row_at(table, row));
}
