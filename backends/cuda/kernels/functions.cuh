// The IR's unary and binary functions that take more than one library call.
#pragma once

#include "numbers.cuh"

namespace qcc {

QCC_INLINE f32 sigmoid(f32 x) { return 1.0f / (1.0f + expf(-x)); }
QCC_INLINE f32 softplus(f32 x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }
QCC_INLINE f32 gelu(f32 x) { return 0.5f * x * erfcf(-0.70710678f * x); }
QCC_INLINE f32 gelu_tanh(f32 x) { return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x)); }
QCC_INLINE f32 hard_swish(f32 x) { return x * clamp(x / 6.0f + 0.5f, 0.0f, 1.0f); }

template <class T>
QCC_INLINE T sign(T x) {
    return x > 0 ? T(1) : x < 0 ? T(-1) : x;
}

// The remainder with the divisor's sign, from the one with the dividend's.
template <class T>
QCC_INLINE T modulo(T remainder, T divisor) {
    return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

// These wrap, and give some value for a divisor of 0, which the kernel reports.
QCC_INLINE i64 quotient(i64 a, i64 b) { return b == 0 || b == -1 ? i64(-u64(a)) : a / b; }
QCC_INLINE i64 rest(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
QCC_INLINE i64 floor_quotient(i64 a, i64 b) { return quotient(a, b) - (modulo(rest(a, b), b) != rest(a, b)); }

QCC_INLINE i64 power(i64 base, i64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return base == 0 ? i64(u64(-1) >> 1) : 0;
    u64 result = 1, square = base;
    for (u64 bits = exponent; bits != 0; bits /= 2, square *= square) result *= bits % 2 ? square : 1;
    return result;
}

// Which of `size` elements a border repeats at `index`.
QCC_INLINE int wrap(int index, int size) { return (index % size + size) % size; }
QCC_INLINE int mirror(int index, int period, int overlap) { return min(wrap(index, period), period - overlap - wrap(index, period)); }

}  // namespace qcc
