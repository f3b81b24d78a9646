// A table's shard on one GPU. The structs mirror those of shard.rs and parts.rs, which explain their fields.

#define STRIPES 32
// In place of a row: the entry has no id, or its id has no weights yet.
#define VACANT 0xFFFFFFFFu
#define WAITING 0xFFFFFFFEu
#define NO_SLOT 0xFFFFFFFFu
#define MOST_PARTS 30

struct alignas(16) Entry {
    u64 id;
    u32 row, stamp;
};

struct alignas(16) Counts {
    float shows, clicks, age, has_weights;
};

struct Layout {
    Entry* entries;
    Counts* counts;
    u32* stamps;
    float* const* segments;
    u32* spare_rows;
    u64 key;
    u32 slots, dim, stride, segment_shift, high_water, shard, shards, state_width;
    float unit, first_states[2], min_count;
};

struct Tally {
    u32 rows, admitted[STRIPES], waiting[STRIPES];
};

struct Table : Layout {
    Tally tally;
};

// The flags of `Part::mode`.
enum Mode : u32 { INITIAL = 1, COUNTS = 2, COPIES = 4, SUMMED = 8, ADMITS = 16, COUNTED = 32 };

struct Part {
    Table* table;
    float* values;
    float* partials;
    u32 first, count, dim, column, lane_shift, mode, stamp, end_block;
    Rule rule;
};

struct Lookup;
struct Share;

struct Ids {
    const u64* ids;
    u32* slots;
    const float** sources;
    const u32* starts;
    const Share* shares;
    const u32* sorted;
    const u32* positions;
    const Lookup* lookups;
    u64 lookup_count;
    const double* loss;
};

struct Parts : Ids {
    Part of[MOST_PARTS];
};
static_assert(sizeof(Layout) == 96 && sizeof(Parts) == 80 + 128 * MOST_PARTS, "the sizes in Rust");

// Declares this block's `part`, and `thread` as this thread's number within it.
#define PART(parts)                                          \
    u32 number = 0;                                          \
    while (parts.of[number].end_block <= blockIdx.x) ++number; \
    const Part& part = parts.of[number];                     \
    const u64 thread = (u64)(blockIdx.x - (number ? parts.of[number - 1].end_block : 0)) * BLOCK + threadIdx.x

// Calls `function<4>` if rows can be moved four floats at a time, and `function<1>` otherwise.
#define BY_VECTORS(dim, function, ...) ((dim) % 4 == 0 ? function<4>(__VA_ARGS__) : function<1>(__VA_ARGS__))

template <u32 N>
struct alignas(4 * N) Floats {
    float at[N];
};

template <u32 N>
__device__ inline Floats<N>& vector_at(float* floats) { return *(Floats<N>*)floats; }

template <u32 N>
__device__ inline Floats<N> vector_at(const float* floats) { return *(const Floats<N>*)floats; }

// The lanes that share one row: a warp, or for a short row the part of a warp that it can use.
struct Lanes {
    u64 row;
    u32 own, count, mask;

    __device__ Lanes(u64 thread, u32 shift)
        : row(thread >> shift), own(thread & ((1u << shift) - 1)), count(1u << shift),
          mask(ALL_LANES >> (WARP - count) << (lane() - own)) {}

    template <class T>
    __device__ T from_first(T value) const { return __shfl_sync(mask, value, lane() - own); }

    __device__ float sum(float value) const {
        for (u32 distance = count / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(mask, value, distance);
        return value;
    }
};

// The same bits as `Initializer::fill`.
__device__ inline float first_value(const Layout& table, u64 id, u32 column) {
    const u64 bits = mix64(mix64(table.key ^ mix64(id)) + (column + 1ull) * 0x9E3779B97F4A7C15ull);
    return (float)(int)((long long)bits >> 40) * table.unit + 0.0f;
}

// The same for any float of a row, whose weights are followed by the optimizer's state.
__device__ inline float first_float(const Layout& table, u64 id, u32 column) {
    if (column < table.dim) return first_value(table, id, column);
    return column < table.dim + table.state_width ? table.first_states[0] : table.first_states[1];
}

__device__ inline float* row_at(const Layout& table, u64 row) {
    return table.segments[row >> table.segment_shift] + (row & ((1ull << table.segment_shift) - 1)) * table.stride;
}

// In a growing table, a slot is an entry of the index. In a fixed one, it is a row.
__device__ inline u32 row_in(const Layout& table, u32 slot) {
    return slot == NO_SLOT ? VACANT : table.entries ? table.entries[slot].row : slot;
}

__device__ inline u32& stamp_in(const Layout& table, u32 slot) {
    return table.entries ? table.entries[slot].stamp : table.stamps[slot];
}

__device__ inline u32 stripe_of(u64 id) { return mix64(id) % STRIPES; }
__device__ inline u32 home_of(const Layout& table, u64 id) { return (mix64(id) >> 32) * table.slots >> 32; }
__device__ inline u32 next_slot(const Layout& table, u32 slot) { return slot + 1 == table.slots ? 0 : slot + 1; }

// No kernel both searches and adds ids, so a search never sees half an entry.
__device__ inline u32 find_slot(const Layout& table, u64 id) {
    if (!table.entries) return id / table.shards < table.slots ? id / table.shards : NO_SLOT;
    for (u32 slot = home_of(table, id);; slot = next_slot(table, slot)) {
        const Entry entry = table.entries[slot];
        if (entry.row == VACANT) return NO_SLOT;
        if (entry.id == id) return slot;
    }
}

// Adds an id that the index lacks, and that no other thread adds.
__device__ inline u32 add_id(const Layout& table, u64 id, u32 row) {
    u32 slot = home_of(table, id);
    while (atomicCAS(&table.entries[slot].row, VACANT, row) != VACANT) slot = next_slot(table, slot);
    table.entries[slot].id = id;
    return slot;
}

// Gives a waiting id a row. Which one it gets varies from run to run, and no result depends on it.
__device__ inline u32 admit(Table& table, u32 slot, u64 id) {
    const u32 before = atomicAdd(&table.tally.rows, 1u);
    const u32 row = before < table.high_water ? table.spare_rows[table.high_water - 1 - before] : before;
    atomicExch(&table.entries[slot].row, row);
    if (table.counts) {
        table.counts[slot].has_weights = 1.0f;
        atomicAdd(&table.tally.admitted[stripe_of(id)], 1u), atomicSub(&table.tally.waiting[stripe_of(id)], 1u);
    }
    return row;
}

// What a write finds of one of its ids.
struct Entered {
    u32 slot, row;
    bool is_new;
};

// Marks the id as changed, after adding it as a waiting one if `table_find` has not found it.
__device__ inline Entered enter(const Parts& parts, const Part& part, u32 distinct) {
    Table& table = *part.table;
    const u64 id = parts.ids[distinct];
    const u32 slot = table.entries ? parts.slots[distinct] : find_slot(table, id);
    Entered entered{slot, row_in(table, slot), slot == NO_SLOT};
    if (entered.is_new && !table.entries) return entered;
    if (entered.is_new) {
        entered.slot = add_id(table, id, entered.row = WAITING);
        if (table.counts) table.counts[entered.slot] = {}, atomicAdd(&table.tally.waiting[stripe_of(id)], 1u);
    }
    stamp_in(table, entered.slot) = part.stamp;
    return entered;
}

// Each lane writes the floats that it would also update.
template <u32 N>
__device__ inline void initialize(const Layout& table, const Lanes& lanes, float* row, u64 id) {
    for (u32 array = 0; array < table.stride; array += table.dim) {
        for (u32 column = N * lanes.own; column < table.dim && array + column < table.stride; column += N * lanes.count) {
            Floats<N> values;
            for (u32 k = 0; k < N; ++k) values.at[k] = first_float(table, id, array + column + k);
            vector_at<N>(row + array + column) = values;
        }
    }
}

KERNEL table_initialize(u64 count, const Table* table) {
    const u64 i = (u64)blockIdx.x * BLOCK + threadIdx.x, row = i / table->stride;
    const u32 column = i % table->stride;
    if (i < count) row_at(*table, row)[column] = first_float(*table, row * table->shards + table->shard, column);
}

KERNEL table_find(Parts const __grid_constant__ parts) {
    PART(parts);
    if (thread < part.count) parts.slots[part.first + thread] = find_slot(*part.table, parts.ids[part.first + thread]);
}

// Finds each id's floats, and stores their address in `sources`. Those of an id without a row are
// made in `values`, and with COPIES all go there. Without a table, they are on their way there.
KERNEL table_pull(Parts const __grid_constant__ parts) {
    PART(parts);
    const u32 first = thread - lane();
    if (first >= part.count) return;
    const float* source = nullptr;
    u64 id = 0;
    bool is_initial = false, is_copied = false;
    if (thread < part.count && part.table) {
        const Table& table = *part.table;
        const u32 slot = find_slot(table, id = parts.ids[part.first + thread]), row = row_in(table, slot);
        if (part.mode & COUNTS) {
            source = slot == NO_SLOT ? nullptr : &table.counts[slot].shows;
        } else if (row < WAITING) {
            source = row_at(table, row) + part.column;
        }
        is_initial = part.mode & INITIAL && slot == NO_SLOT && table.entries;
        is_copied = !source || part.mode & COPIES;
    }
    if (thread < part.count && parts.sources) {
        parts.sources[part.first + thread] = source && !is_copied ? source : part.values + thread * part.dim;
    }
    // The warp copies its rows together, so that neighbouring lanes write neighbouring floats.
    const u32 copied = __ballot_sync(ALL_LANES, is_copied);
    if (copied == 0) return;
    const u32 initial = __ballot_sync(ALL_LANES, is_initial);
    const u32 begin = (__ffs(copied) - 1) * part.dim, end = (WARP - __clz(copied)) * part.dim;
    for (u32 base = begin; base < end; base += WARP) {
        const u32 at = base + lane(), owner = min(at / part.dim, WARP - 1), column = at % part.dim;
        const float* from = (const float*)__shfl_sync(ALL_LANES, (u64)source, owner);
        const u64 its_id = initial ? __shfl_sync(ALL_LANES, id, owner) : 0;
        if (at >= end || !(copied >> owner & 1)) continue;
        part.values[(u64)first * part.dim + at] =
            from ? from[column] : initial >> owner & 1 ? first_value(*part.table, its_id, column) : 0.0f;
    }
}

// Writes some columns of rows or, with COUNTS, the counts. It admits the ids if it ADMITS, or if
// their counts say that they have weights.
KERNEL table_write(Parts const __grid_constant__ parts) {
    PART(parts);
    const Lanes lanes(thread, part.lane_shift);
    if (lanes.row >= part.count) return;
    Table& table = *part.table;
    const float* values = part.values + lanes.row * part.dim;
    const u64 id = parts.ids[part.first + lanes.row];
    u32 row = VACANT, is_fresh = false;
    if (lanes.own == 0) {
        const Entered entered = enter(parts, part, part.first + lanes.row);
        const bool has_weights = part.mode & COUNTS && part.dim == 4 && values[3] == 1.0f;
        is_fresh = entered.row == WAITING && (has_weights || part.mode & ADMITS);
        row = is_fresh ? admit(table, entered.slot, id) : entered.row;
        for (u32 k = 0; part.mode & COUNTS && k < min(part.dim, 3u); ++k) (&table.counts[entered.slot].shows)[k] = values[k];
    }
    row = lanes.from_first(row);
    if (lanes.from_first(is_fresh)) initialize<1>(table, lanes, row_at(table, row), id);
    if (row >= WAITING || part.mode & COUNTS) return;
    __syncwarp(lanes.mask);
    for (u32 column = lanes.own; column < part.dim; column += lanes.count) row_at(table, row)[part.column + column] = values[column];
}

// Which ids a pass over all slots keeps, as in policy.rs.
struct Retention {
    u64 salt, threshold;
    u32 shrinks, stripe;
    float decay, min_score, max_age, show_score;
};

// Rounded as on the CPU, which does not fuse the two steps.
__device__ inline float score_of(const Retention& rule, const Counts& counts) {
    return __fmul_rn(rule.show_score, counts.shows - counts.clicks) + counts.clicks;
}

__device__ inline u64 priority_of(const Retention& rule, u64 id, const Counts& counts) {
    const u32 youth = 255 - (u32)fminf(counts.age, 255.0f);
    return (u64)__float_as_uint(fmaxf(score_of(rule, counts), 0.0f)) << 32 | youth << 24 | mix64(id ^ mix64(rule.salt)) >> 40;
}

// In the order of `Listing`.
enum Listing : u32 { ADMITTED_IDS, ALL_IDS, CHANGED_IDS, PRIORITIES };

// Lists the ids in some slots, or the priorities of one stripe's, in any order. `out[0]` counts them.
KERNEL table_list(u32 count, u32 first, const Table* table, u32 what, u32 since, u32 now, Retention rule, u64* out) {
    ELEMENT(i, count);
    const u32 slot = first + i, row = row_in(*table, slot);
    if (row == VACANT || (what == ADMITTED_IDS && row == WAITING)) return;
    // Stamps wrap around, and a row that is that old merely counts as changed.
    if (what == CHANGED_IDS && stamp_in(*table, slot) - since - 1 >= now - since) return;
    const u64 id = table->entries ? table->entries[slot].id : (u64)slot * table->shards + table->shard;
    if (what == PRIORITIES && stripe_of(id) != rule.stripe) return;
    out[1 + atomicAdd(out, 1ull)] = what == PRIORITIES ? priority_of(rule, id, table->counts[slot]) : id;
}

// Moves the entries of an old index that the rule keeps into the table's new one. Rows stay in place.
KERNEL table_retain(u32 count, const Entry* entries, const Counts* old_counts, Retention rule, Table* table) {
    ELEMENT(i, count);
    const Entry entry = entries[i];
    if (entry.row == VACANT) return;
    Counts counts = old_counts ? old_counts[i] : Counts{};
    const u32 stripe = stripe_of(entry.id);
    bool is_kept = stripe != rule.stripe || priority_of(rule, entry.id, counts) > rule.threshold;
    if (rule.shrinks) {
        counts.shows = __fmul_rn(counts.shows, rule.decay), counts.clicks = __fmul_rn(counts.clicks, rule.decay);
        counts.age += 1.0f;
        is_kept = score_of(rule, counts) >= rule.min_score && counts.age <= rule.max_age;
    }
    if (is_kept) {
        const u32 slot = add_id(*table, entry.id, entry.row);
        table->entries[slot].stamp = entry.stamp;
        if (old_counts) table->counts[slot] = counts;
    } else if (entry.row == WAITING) {
        atomicSub(&table->tally.waiting[stripe], 1u);
    } else {
        atomicSub(&table->tally.admitted[stripe], 1u);
        table->spare_rows[table->high_water - atomicSub(&table->tally.rows, 1u)] = entry.row;
    }
}
