// A whole batch's patches form one matrix, `[rows x places, taps]`, so a convolution is one product.

// `Conv2d::window`.
struct ConvWindow {
    u32 channels, kernel, stride, padding, from_height, from_width, to_height, to_width;
};

KERNEL conv2d_unfold(u32 count, ConvWindow w, const float* images, float* patches) {
    ELEMENT(i, count);
    const u32 taps = w.channels * w.kernel * w.kernel, tap = i % taps, place = i / taps;
    const u32 row = place / (w.to_height * w.to_width), channel = tap / (w.kernel * w.kernel);
    // Above or left of the image these wrap around, and so are outside it too.
    const u32 y = place / w.to_width % w.to_height * w.stride + tap / w.kernel % w.kernel - w.padding;
    const u32 x = place % w.to_width * w.stride + tap % w.kernel - w.padding;
    const bool inside = y < w.from_height && x < w.from_width;
    patches[i] = inside ? images[((row * w.channels + channel) * w.from_height + y) * w.from_width + x] : 0.0f;
}

// Each pixel gathers from the patches that cover it, which needs no atomics.
KERNEL conv2d_fold(u32 count, ConvWindow w, const float* patches, float* images) {
    ELEMENT(i, count);
    const u32 x = i % w.from_width + w.padding, y = i / w.from_width % w.from_height + w.padding;
    const u32 map = i / (w.from_width * w.from_height), row = map / w.channels, channel = map % w.channels;
    float sum = 0.0f;
    for (u32 dy = y % w.stride; dy < w.kernel && dy <= y; dy += w.stride) {
        for (u32 dx = x % w.stride; dx < w.kernel && dx <= x; dx += w.stride) {
            const u32 top = (y - dy) / w.stride, left = (x - dx) / w.stride;
            if (top >= w.to_height || left >= w.to_width) continue;
            const u32 place = (row * w.to_height + top) * w.to_width + left;
            sum += patches[((place * w.channels + channel) * w.kernel + dy) * w.kernel + dx];
        }
    }
    images[i] = sum;
}

// Where element `i` of `[rows, filters, places]` is in `[rows, places, filters]`.
__device__ inline u32 by_place_index(u32 i, u32 filters, u32 places) {
    return (i / (filters * places) * places + i % places) * filters + i / places % filters;
}

KERNEL conv2d_to_maps(u32 count, u32 filters, u32 places, const float* by_place, const float* bias, float* maps) {
    ELEMENT(i, count);
    maps[i] = by_place[by_place_index(i, filters, places)] + bias[i / places % filters];
}

KERNEL conv2d_to_places(u32 count, u32 filters, u32 places, const float* maps, float* by_place) {
    ELEMENT(i, count);
    by_place[by_place_index(i, filters, places)] = maps[i];
}
