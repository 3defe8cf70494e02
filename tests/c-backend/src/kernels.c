// A model compiled by qcc. Call model_run, at the end of this file, from one thread at a time.

#include <stdint.h>

struct bounds {
    int low, high;
};

// Pairs are height, then width. Tensors are channels-last.
struct window {
    int32_t batch, channels, input[2], output[2], kernel[2], stride[2], dilation[2], pad[2];
};

// x * 2^shift / divisor, rounded half up.
static inline int64_t rescale(int64_t x, int shift, int64_t divisor) {
    if (shift > 0) x *= (int64_t)1 << shift;
    else divisor <<= -shift;
    x += divisor / 2;
    return x / divisor - (x % divisor < 0);
}

static inline int8_t clamp(int64_t x, struct bounds to) {
    return (int8_t)(x < to.low ? to.low : x > to.high ? to.high : x);
}

// The input pixel under one tap of one result pixel, or -1 on the padding.
static inline int32_t source(const struct window *w, int32_t pixel, int32_t tap) {
    int32_t image = pixel / (w->output[0] * w->output[1]), down = pixel / w->output[1] % w->output[0];
    int64_t y = (int64_t)down * w->stride[0] + (int64_t)(tap / w->kernel[1]) * w->dilation[0] - w->pad[0];
    int64_t x = (int64_t)(pixel % w->output[1]) * w->stride[1] + (int64_t)(tap % w->kernel[1]) * w->dilation[1] - w->pad[1];
    if (y < 0 || y >= w->input[0] || x < 0 || x >= w->input[1]) return -1;
    return (int32_t)((image * w->input[0] + y) * w->input[1] + x);
}

static inline void conv(const struct window *w, int32_t groups, int32_t outputs, const int8_t *weights,
                        const int32_t *bias, const int8_t *shifts, struct bounds to, const int8_t *x, int8_t *y) {
    int32_t taps = w->kernel[0] * w->kernel[1], depth = w->channels / groups;
    for (int32_t pixel = 0; pixel < w->batch * w->output[0] * w->output[1]; pixel++)
        for (int32_t channel = 0; channel < outputs; channel++) {
            int32_t first = channel / (outputs / groups) * depth;
            int64_t total = bias[channel];
            for (int32_t tap = 0; tap < taps; tap++) {
                int32_t from = source(w, pixel, tap);
                for (int32_t i = 0; from >= 0 && i < depth; i++)
                    total += x[from * w->channels + first + i] * weights[(channel * taps + tap) * depth + i];
            }
            *y++ = clamp(rescale(total, shifts[channel], 1), to);
        }
}

static inline void max_pool(const struct window *w, const int8_t *x, int8_t *y) {
    for (int32_t pixel = 0; pixel < w->batch * w->output[0] * w->output[1]; pixel++)
        for (int32_t channel = 0; channel < w->channels; channel++) {
            int8_t best = INT8_MIN;
            for (int32_t tap = 0; tap < w->kernel[0] * w->kernel[1]; tap++) {
                int32_t from = source(w, pixel, tap);
                if (from >= 0 && x[from * w->channels + channel] > best) best = x[from * w->channels + channel];
            }
            *y++ = best;
        }
}

static inline void add(int32_t count, int headroom, int shift_a, int shift_b, int shift, struct bounds to,
                       const int8_t *a, const int8_t *b, int8_t *y) {
    for (int32_t i = 0; i < count; i++) {
        int64_t total = rescale(a[i], headroom + shift_a, 1) + rescale(b[i], headroom + shift_b, 1);
        y[i] = clamp(rescale(total, shift, 1), to);
    }
}

static inline void sum(int32_t outer, int32_t length, int32_t inner, int shift, int32_t divisor, struct bounds to,
                       const int8_t *x, int8_t *y) {
    for (int32_t i = 0; i < outer * inner; i++) {
        int64_t total = 0;
        for (int32_t j = 0; j < length; j++) total += x[(i / inner * length + j) * inner + i % inner];
        y[i] = clamp(rescale(total, shift, divisor), to);
    }
}

// `axes` holds the size of each of the result's axes, and its stride in `x`.
static inline void transpose(int32_t count, int rank, const int32_t *axes, const int8_t *x, int8_t *y) {
    for (int32_t i = 0; i < count; i++) {
        int32_t rest = i, from = 0;
        for (int axis = rank - 1; axis >= 0; rest /= axes[2 * axis--]) from += rest % axes[2 * axis] * axes[2 * axis + 1];
        y[i] = x[from];
    }
}

static inline void look_up(int32_t count, const int8_t *table, const int8_t *x, int8_t *y) {
    for (int32_t i = 0; i < count; i++) y[i] = table[x[i] + 128];
}

static inline void copy(int32_t count, const int8_t *x, int8_t *y) {
    for (int32_t i = 0; i < count; i++) y[i] = x[i];
}
