// Element types. The GPU's primitives and the emulator's are both written in these terms.
#pragma once

#ifdef QCC_EMULATED
#define QCC_INLINE inline
// Shapes stay run-time values here, so that kernels share one copy and the host compiler finishes sooner.
#define QCC_ROUTINE __attribute__((noinline))
#else
#define QCC_INLINE __device__ __forceinline__
#define QCC_ROUTINE __device__ __forceinline__
#endif

namespace qcc {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Only stored: arithmetic is done in f32.
struct f16 {
    u16 bits;
};

// Neighbouring elements, moved to and from memory together.
template <class T, int N>
struct Vec {
    T lanes[N];

    QCC_INLINE T& operator[](int lane) { return lanes[lane]; }
    QCC_INLINE const T& operator[](int lane) const { return lanes[lane]; }
};

template <class T>
constexpr bool is_signed = T(-1) < T(0);

constexpr int WARP = 32;

}  // namespace qcc
