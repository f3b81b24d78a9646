// `MaxPool2d::window`.
struct PoolWindow {
    u32 size, stride, from_height, from_width, to_height, to_width;
};

// The index of one window's first largest value.
__device__ inline u32 window_winner(const PoolWindow& w, const float* x, u32 map, u32 top, u32 left) {
    const u32 corner = (map * w.from_height + top * w.stride) * w.from_width + left * w.stride;
    u32 best = corner;
    for (u32 dy = 0; dy < w.size; ++dy) {
        for (u32 dx = 0; dx < w.size; ++dx) {
            const u32 at = corner + dy * w.from_width + dx;
            best = x[at] > x[best] ? at : best;
        }
    }
    return best;
}

KERNEL max_pool2d(u32 count, PoolWindow w, const float* x, float* output) {
    ELEMENT(i, count);
    output[i] = x[window_winner(w, x, i / (w.to_height * w.to_width), i / w.to_width % w.to_height, i % w.to_width)];
}

// Each input gathers from the windows that cover it and that it wins.
KERNEL max_pool2d_grad(u32 count, PoolWindow w, const float* x, const float* dy, float* gradient) {
    ELEMENT(i, count);
    const u32 column = i % w.from_width, line = i / w.from_width % w.from_height, map = i / (w.from_width * w.from_height);
    const auto first_window = [&](u32 at) { return at < w.size ? 0 : (at - w.size) / w.stride + 1; };
    float sum = 0.0f;
    for (u32 top = first_window(line); top <= line / w.stride && top < w.to_height; ++top) {
        for (u32 left = first_window(column); left <= column / w.stride && left < w.to_width; ++left) {
            if (window_winner(w, x, map, top, left) == i) sum += dy[(map * w.to_height + top) * w.to_width + left];
        }
    }
    gradient[i] = sum;
}
