// One over the deviation of an item, whose mean becomes `mean`.
__device__ inline float inverse_deviation(const float* x, u32 width, float epsilon, float& mean) {
    float sum = 0.0f, squares = 0.0f;
    for (u32 column = 0; column < width; ++column) sum += x[column];
    mean = sum / width;
    for (u32 column = 0; column < width; ++column) squares += (x[column] - mean) * (x[column] - mean);
    return 1.0f / sqrtf(squares / width + epsilon);
}

KERNEL layer_norm(u32 items, u32 width, float epsilon, const float* x, const float* w, const float* b, float* output) {
    ELEMENT(item, items);
    float mean;
    const float scale = inverse_deviation(x + item * width, width, epsilon, mean);
    for (u32 column = 0, at = item * width; column < width; ++column, ++at) output[at] = (x[at] - mean) * scale * w[column] + b[column];
}

KERNEL layer_norm_grad(u32 items, u32 width, float epsilon, const float* x, const float* w, const float* dy, float* gradient) {
    ELEMENT(item, items);
    float mean, sum = 0.0f, along = 0.0f;
    const float scale = inverse_deviation(x + item * width, width, epsilon, mean);
    for (u32 column = 0, at = item * width; column < width; ++column, ++at) {
        sum += dy[at] * w[column];
        along += dy[at] * w[column] * ((x[at] - mean) * scale);
    }
    for (u32 column = 0, at = item * width; column < width; ++column, ++at) {
        gradient[at] = scale * (dy[at] * w[column] - (sum + (x[at] - mean) * scale * along) / width);
    }
}

KERNEL layer_norm_gain_terms(u32 items, u32 width, float epsilon, const float* x, const float* dy, float* terms) {
    ELEMENT(item, items);
    float mean;
    const float scale = inverse_deviation(x + item * width, width, epsilon, mean);
    for (u32 at = item * width; at < (item + 1) * width; ++at) terms[at] = (x[at] - mean) * scale * dy[at];
}
