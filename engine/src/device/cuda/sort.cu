// A stable radix sort of 32-bit keys with their values. Each block is one warp, and takes one tile
// of consecutive items.

#define MOST_DIGITS 256

// The items of this block's tile.
struct Tile {
    u32 begin, end;
    __device__ Tile(u32 count, u32 size) : begin(blockIdx.x * size), end(min(count, begin + size)) {}
};

// Counts the tile's keys by their digit, into its row of `counts`.
KERNEL sort_count(u32 count, u32 tile_size, u32 shift, u32 digits, const u32* keys, u32* counts) {
    __shared__ u32 own[MOST_DIGITS];
    const Tile tile(count, tile_size);
    for (u32 digit = lane(); digit < digits; digit += WARP) own[digit] = 0;
    __syncwarp(ALL_LANES);
    for (u32 at = tile.begin + lane(); at < tile.end; at += WARP) atomicAdd(&own[keys[at] >> shift & (digits - 1)], 1u);
    __syncwarp(ALL_LANES);
    for (u32 digit = lane(); digit < digits; digit += WARP) counts[blockIdx.x * digits + digit] = own[digit];
}

// Each row of `before` gets the sums of the earlier rows of `counts`, and a last one gets the totals.
KERNEL sum_earlier_rows(u32 columns, u32 rows, const u32* __restrict__ counts, u32* __restrict__ before) {
    ELEMENT(column, columns);
    u32 sum = 0;
    UNROLL(16)
    for (u32 row = 0; row < rows; ++row) {
        before[row * columns + column] = sum;
        sum += counts[row * columns + column];
    }
    before[rows * columns + column] = sum;
}

// Moves the tile's items to their places. Without `values`, an item's value is its position.
KERNEL sort_move(u32 count, u32 tile_size, u32 shift, u32 digits, const u32* before, const u32* keys, const u32* values,
                 u32* sorted_keys, u32* sorted_values) {
    __shared__ u32 next[MOST_DIGITS];
    for (u32 first = 0, smaller = 0; first < digits; first += WARP) {
        const u32 digit = first + lane(), total = before[gridDim.x * digits + digit];
        u32 through = total;
        for (u32 distance = 1; distance < WARP; distance *= 2) {
            const u32 earlier = __shfl_up_sync(ALL_LANES, through, distance);
            if (lane() >= distance) through += earlier;
        }
        next[digit] = smaller + through - total + before[blockIdx.x * digits + digit];
        smaller += __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    const Tile tile(count, tile_size);
    for (u32 first = tile.begin; first < tile.end; first += WARP) {
        const u32 at = first + lane();
        const bool is_there = at < tile.end;
        const u32 key = is_there ? keys[at] : 0, digit = key >> shift & (digits - 1);
        const u32 alike = __match_any_sync(ALL_LANES, is_there ? digit : MOST_DIGITS);
        __syncwarp(ALL_LANES);
        const u32 place = next[digit] + __popc(alike & earlier_lanes());
        __syncwarp(ALL_LANES);
        if (!is_there) continue;
        if (alike >> lane() == 1) next[digit] = place + 1;
        sorted_keys[place] = key;
        sorted_values[place] = values ? values[at] : at;
    }
}
