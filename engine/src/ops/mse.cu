KERNEL mse(u32 items, u32 width, const float* prediction, const float* target, float* loss) {
    ELEMENT(item, items);
    float sum = 0.0f;
    for (u32 at = item * width; at < (item + 1) * width; ++at) {
        sum += (prediction[at] - target[at]) * (prediction[at] - target[at]);
    }
    loss[item] = sum / width;
}

KERNEL mse_grad(u32 count, u32 width, const float* own, const float* other, const float* dy, float* gradient) {
    ELEMENT(i, count);
    gradient[i] = 2.0f * (own[i] - other[i]) * dy[i / width] / width;
}
