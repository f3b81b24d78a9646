// The update rules of rules.rs.

// In the order of `OptimizerType`.
enum OptimizerType : u32 { SGD, MOMENTUM, ADAGRAD, ADAM, FTRL, ROWWISE_ADAGRAD };

// `GpuRule` in mod.rs.
struct Rule {
    u32 type, states;
    float rate, momentum, epsilon, beta, l1, l2;
    float keep1, take1, unbias1, keep2, take2, unbias2;
    float keep, clip_value, clip_norm, gain;
};

// A batch whose loss is not finite must not reach the weights.
__device__ inline bool diverged(const double* loss) { return loss && !isfinite(*loss); }

// The gradient of the weight `w` as every rule takes it. A NaN stays a NaN.
__device__ inline float prepared(const Rule& rule, float w, float g) {
    g = rule.gain * (g > rule.clip_value ? rule.clip_value : g < -rule.clip_value ? -rule.clip_value : g);
    return rule.type == FTRL ? g : g + rule.l2 * w;
}

// Updates a weight `w` and its states `a` and `b` from the gradient `g`, by any rule but the row-wise one.
__device__ inline void apply_rule(const Rule& rule, float& w, float& a, float& b, float g) {
    g = prepared(rule, w, g);
    w *= rule.keep;
    switch (rule.type) {
        case SGD:
            w -= rule.rate * g;
            break;
        case MOMENTUM:
            a = rule.momentum * a + g;
            w -= rule.rate * a;
            break;
        case ADAGRAD:
            a += g * g;
            w -= rule.rate * g / (sqrtf(a) + rule.epsilon);
            break;
        case ADAM:
            a = rule.keep1 * a + rule.take1 * g;
            b = rule.keep2 * b + rule.take2 * g * g;
            w -= rule.rate * rule.unbias1 * a / (sqrtf(b * rule.unbias2) + rule.epsilon);
            break;
        default: {
            const float before = sqrtf(a);
            a += g * g;
            b = b + g - (sqrtf(a) - before) / rule.rate * w;
            const float pulled = (copysignf(rule.l1, b) - b) / ((rule.beta + sqrtf(a)) / rule.rate + rule.l2);
            if (a != 0.0f) w = fabsf(b) <= rule.l1 ? 0.0f : pulled;
        }
    }
}

// The same for a weight in memory, whose states follow it at distances of `apart`.
__device__ inline void update_weight(const Rule& rule, float* weight, u64 apart, float g) {
    float w = *weight;
    float a = rule.states > 0 ? weight[apart] : 0.0f;
    float b = rule.states > 1 ? weight[2 * apart] : 0.0f;
    apply_rule(rule, w, a, b, g);
    *weight = w;
    if (rule.states > 0) weight[apart] = a;
    if (rule.states > 1) weight[2 * apart] = b;
}

// One block finds the factor that brings a gradient within the rule's `clip_norm`.
KERNEL clip_scale(u32 count, Rule rule, const float* gradients, float* scale) {
    __shared__ double partial[BLOCK];
    double sum = 0.0;
    for (u32 at = threadIdx.x; at < count; at += BLOCK) sum += (double)gradients[at] * gradients[at];
    partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (u32 other = 1; other < BLOCK; ++other) sum += partial[other];
    const float norm = sqrt(sum);
    *scale = norm > rule.clip_norm ? rule.clip_norm / norm : 1.0f;
}

KERNEL dense_update(u32 count, Rule rule, float* weights, u64 apart, const float* gradients, const float* scale, const double* loss) {
    ELEMENT(i, count);
    if (!diverged(loss)) update_weight(rule, weights + i, apart, gradients[i] * (scale ? *scale : 1.0f));
}

// Takes a batch's gradient into the running mean of its group, in which it has that weight.
KERNEL join_mean(u32 count, float* mean, const float* gradients, float weight, const float* scale, const double* loss) {
    ELEMENT(i, count);
    if (!diverged(loss)) mean[i] = (1.0f - weight) * mean[i] + weight * (scale ? *scale : 1.0f) * gradients[i];
}

// One batch's share of the mean gradient of a step.
KERNEL add_weighted(u32 count, float* sum, const float* gradients, float weight) {
    ELEMENT(i, count);
    sum[i] += weight * gradients[i];
}
