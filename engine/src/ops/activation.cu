// In the order of `Activation`.
enum Activation : u32 { RELU, SIGMOID, TANH };

KERNEL activation(u32 count, u32 kind, float* values) {
    ELEMENT(i, count);
    const float x = values[i];
    values[i] = kind == RELU ? (x < 0.0f ? 0.0f : x) : kind == SIGMOID ? logistic(x) : tanhf(x);
}

KERNEL activation_grad(u32 count, u32 kind, const float* output, float* gradient) {
    ELEMENT(i, count);
    const float y = output[i];
    gradient[i] *= kind == RELU ? (float)(y > 0.0f) : kind == SIGMOID ? y * (1.0f - y) : 1.0f - y * y;
}
