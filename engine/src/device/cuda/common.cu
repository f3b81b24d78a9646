// What all kernels share. They use no headers and no inline PTX, so that NVRTC needs no toolkit
// and the tests can run them on a CPU.

typedef unsigned int u32;
typedef unsigned long long u64;

// The host finds kernels by this word at the start of a line. No block is larger than BLOCK. Asking
// for four at once allows 64 registers, where the compiler would otherwise spill to save a few.
#define BLOCK 256
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, 4)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(unroll times)

#define WARP 32u
#define ALL_LANES 0xFFFFFFFFu
__device__ inline u32 lane() { return threadIdx.x % WARP; }
__device__ inline u32 earlier_lanes() { return (1u << lane()) - 1; }

// Declares `i` as this thread's element, and ends the threads that have none.
#define ELEMENT(i, count)                          \
    const u32 i = blockIdx.x * BLOCK + threadIdx.x; \
    if (i >= (count)) return

// In the order of `Pooling`.
enum Pooling : u32 { SUM, MEAN, SQRT, MAX, FIRST, LAST, NONE };

// The weight of item `item` of a run of `count`, for all poolings but MAX.
__device__ inline float pool_weight(u32 pooling, u32 item, u32 count) {
    switch (pooling) {
        case MEAN: return 1.0f / count;
        case SQRT: return 1.0f / sqrtf((float)count);
        case FIRST: return item == 0;
        case LAST: return item + 1 == count;
        default: return 1.0f;
    }
}

// Pools `value(0)` to `value(count - 1)`. Under MAX, `winner` becomes the first largest item.
template <class Value>
__device__ inline float pool_run(u32 pooling, u32 count, u32& winner, Value value) {
    winner = 0;
    if (count == 0) return 0.0f;
    if (pooling == LAST) return value(count - 1);
    float result = value(0);
    if (pooling == FIRST) return result;
    for (u32 item = 1; item < count; ++item) {
        const float x = value(item);
        if (pooling != MAX) {
            result += x;
        } else if (x > result) {
            result = x;
            winner = item;
        }
    }
    return result * pool_weight(pooling, 0, count);
}

__device__ inline u64 mix64(u64 x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

// The row that an item of a variable-length value belongs to.
__device__ inline u32 row_of(const u32* offsets, u32 rows, u32 item) {
    u32 low = 0;
    for (u32 high = rows - 1; low < high;) {
        const u32 middle = (low + high) / 2;
        if (offsets[middle + 1] <= item) low = middle + 1; else high = middle;
    }
    return low;
}

__device__ inline float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ inline float silu_slope(float x) { return logistic(x) * (1.0f + x * (1.0f - logistic(x))); }

__device__ inline float dot(const float* a, const float* b, u32 width) {
    float sum = 0.0f;
    for (u32 column = 0; column < width; ++column) sum += a[column] * b[column];
    return sum;
}

#define LOWEST -3.40282347e38f

// As in position_embedding.rs.
#define GAP_BUCKETS 32u
__device__ inline u32 gap_bucket(float gap) {
    const u32 exponent = __float_as_uint(fabsf(gap)) >> 23;
    return exponent < 126 ? 0 : exponent - 126 < GAP_BUCKETS ? exponent - 126 : GAP_BUCKETS - 1;
}

// The sum of the exponentials of a row of logits, less the largest one, which becomes `top`.
__device__ inline float softmax_normalizer(const float* logits, u32 width, float& top) {
    top = logits[0];
    for (u32 column = 1; column < width; ++column) top = fmaxf(top, logits[column]);
    float sum = 0.0f;
    for (u32 column = 0; column < width; ++column) sum += expf(logits[column] - top);
    return sum;
}

KERNEL add_to(u32 count, float* to, const float* from) {
    ELEMENT(i, count);
    to[i] += from[i];
}

KERNEL copy_columns(u32 count, float* to, u32 to_width, const float* from, u32 from_width, u32 columns) {
    ELEMENT(i, count);
    const u32 item = i / columns, column = i % columns;
    to[item * to_width + column] = from[item * from_width + column];
}
