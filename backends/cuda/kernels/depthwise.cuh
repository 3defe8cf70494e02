// Depthwise convolution of bytes, four taps to an instruction.
#pragma once

#include "window.cuh"

namespace qcc {

// Turns four taps of four channels into four channels of four taps.
QCC_INLINE Vec<u32, 4> transpose_bytes(u32 a, u32 b, u32 c, u32 d) {
    const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
    const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
    return {{__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
             __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)}};
}

// Sums of raw input bytes times weights for LANES channels, from output element `first` on. A word of
// `weights` is four taps of one channel: [taps / 4, channels], filled up with zeros.
template <int LANES, class X>
QCC_ROUTINE Vec<i32, LANES> depthwise_int8(const Window window, int channels, int zero_point, In<X> x, In<u32> weights,
                                           u32 first) {
    const Corner corner = window.corner(first / channels);
    const int channel = first % channels;
    Vec<i32, LANES> sums = {};
#pragma unroll
    for (int quad = 0; quad * 4 < window.taps(); ++quad) {
        u32 words[4][LANES / 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int tap = quad * 4 + i;
#pragma unroll
            for (int word = 0; word < LANES / 4; ++word) words[i][word] = u8(zero_point) * 0x01010101u;
            if (tap < window.taps() && window.is_inside(corner, tap)) {
                const auto bytes = load<LANES>(x, (corner.pixel + window.distance(tap)) * channels + channel);
                memcpy(words[i], &bytes, LANES);
            }
        }
        const auto taps = load<LANES>(weights, quad * channels + channel);
#pragma unroll
        for (int word = 0; word < LANES / 4; ++word) {
            const auto inputs = transpose_bytes(words[0][word], words[1][word], words[2][word], words[3][word]);
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[word * 4 + i] = dot4<X>(inputs[i], taps[word * 4 + i], sums[word * 4 + i]);
        }
    }
    return sums;
}

}  // namespace qcc
