// A label that is no class gives a loss of NaN, which ends the run.
KERNEL softmax_cross_entropy(u32 items, u32 classes, const float* logits, const float* labels, float* loss) {
    ELEMENT(item, items);
    const float label = labels[item], *row = logits + item * classes;
    const bool valid = label >= 0.0f && label < classes && label == floorf(label);
    float top;
    const float sum = softmax_normalizer(row, classes, top);
    loss[item] = valid ? top - row[(u32)label] + logf(sum) : __uint_as_float(0x7FC00000u);
}

KERNEL softmax_cross_entropy_grad(u32 items, u32 classes, const float* logits, const float* labels, const float* dy, float* gradient) {
    ELEMENT(item, items);
    const float* row = logits + item * classes;
    float top;
    const float sum = softmax_normalizer(row, classes, top);
    for (u32 column = 0; column < classes; ++column) {
        gradient[item * classes + column] = (expf(row[column] - top) / sum - (column == labels[item])) * dy[item];
    }
}
