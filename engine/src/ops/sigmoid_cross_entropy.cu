KERNEL sigmoid_cross_entropy(u32 items, u32 width, const float* logits, const float* labels, float* loss) {
    ELEMENT(item, items);
    float sum = 0.0f;
    for (u32 at = item * width; at < (item + 1) * width; ++at) {
        const float z = logits[at];
        sum += fmaxf(z, 0.0f) - z * labels[at] + log1pf(expf(-fabsf(z)));
    }
    loss[item] = sum / width;
}

KERNEL sigmoid_cross_entropy_grad(u32 count, u32 width, u32 of_logits, const float* logits, const float* labels, const float* dy, float* gradient) {
    ELEMENT(i, count);
    gradient[i] = dy[i / width] / width * (of_logits ? logistic(logits[i]) - labels[i] : -logits[i]);
}
