KERNEL l2_normalize(u32 items, u32 width, float least, const float* x, float* output) {
    ELEMENT(item, items);
    const u32 first = item * width;
    const float scale = 1.0f / fmaxf(sqrtf(dot(x + first, x + first, width)), least);
    for (u32 at = first; at < first + width; ++at) output[at] = x[at] * scale;
}

KERNEL l2_normalize_grad(u32 items, u32 width, float least, const float* x, const float* dy, float* gradient) {
    ELEMENT(item, items);
    const u32 first = item * width;
    const float length = sqrtf(dot(x + first, x + first, width)), scale = length < least ? 0.0f : 1.0f / length;
    const float along = dot(x + first, dy + first, width) * scale * scale;
    for (u32 at = first; at < first + width; ++at) gradient[at] = (dy[at] - x[at] * along) * scale;
}
