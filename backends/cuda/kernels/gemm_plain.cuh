// A matrix product on the ordinary cores, for floats and for integers wider than a byte. The operands are
// functions, so one routine serves matmul, convolution and their gradients.
#pragma once

#include "fragment.cuh"

namespace qcc {

constexpr int PLAIN_THREADS = 256, PLAIN_TILE = 64, PLAIN_DEPTH = 16;
// Four spare elements keep rows aligned and spread a column over the banks.
constexpr int PLAIN_PITCH = PLAIN_TILE + 4, PLAIN_OPERAND = PLAIN_DEPTH * PLAIN_PITCH;
constexpr int PLAIN_PASSES = PLAIN_TILE * PLAIN_DEPTH / PLAIN_THREADS;

QCC_INLINE f32 multiply_add(f32 a, f32 b, f32 sum) { return fmaf(a, b, sum); }

template <class T>
QCC_INLINE T multiply_add(T a, T b, T sum) {
    return a * b + sum;
}

// Which element of an operand's tile a thread fetches. Neighbouring threads follow the operand's memory.
template <bool ALONG_DEPTH>
struct PlainPlace {
    int line, k;

    QCC_INLINE PlainPlace(int pass) {
        const u32 element = pass * PLAIN_THREADS + thread_index();
        line = ALONG_DEPTH ? element / PLAIN_DEPTH : element % PLAIN_TILE;
        k = ALONG_DEPTH ? element % PLAIN_DEPTH : element / PLAIN_TILE;
    }
};

template <bool ALONG_DEPTH, class T, class Read>
QCC_INLINE void fetch_plain(T (&values)[PLAIN_PASSES], Read read, int group, int first_line, int lines, int first_k, int depth) {
#pragma unroll
    for (int pass = 0; pass < PLAIN_PASSES; ++pass) {
        const PlainPlace<ALONG_DEPTH> place(pass);
        const int line = first_line + place.line, k = first_k + place.k;
        values[pass] = line < lines && k < depth ? T(read(group, line, k)) : T(0);
    }
}

template <bool A_ALONG_DEPTH, bool B_ALONG_DEPTH, class T>
QCC_ROUTINE void stage_plain(const T (&a)[PLAIN_PASSES], const T (&b)[PLAIN_PASSES]) {
    const auto tiles = shared_memory<T>();
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < PLAIN_PASSES; ++pass) {
        const PlainPlace<A_ALONG_DEPTH> in_a(pass);
        const PlainPlace<B_ALONG_DEPTH> in_b(pass);
        tiles[in_a.k * PLAIN_PITCH + in_a.line] = a[pass];
        tiles[PLAIN_OPERAND + in_b.k * PLAIN_PITCH + in_b.line] = b[pass];
    }
    __syncthreads();
}

template <class T>
QCC_ROUTINE void multiply_staged(T (&sums)[4][4], int row, int column) {
    const auto tiles = shared_memory<T>();
#pragma unroll
    for (int k = 0; k < PLAIN_DEPTH; ++k) {
        const auto a = load<4>(tiles, k * PLAIN_PITCH + row);
        const auto b = load<4>(tiles, PLAIN_OPERAND + k * PLAIN_PITCH + column);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
#pragma unroll
            for (int c = 0; c < 4; ++c) sums[r][c] = multiply_add(a[r], b[c], sums[r][c]);
        }
    }
}

// Sums of `a(group, row, k) * b(group, column, k)`.
template <class T, bool A_ALONG_DEPTH, bool B_ALONG_DEPTH, class A, class B>
QCC_INLINE Fragment<T, 4, 4> multiply_plain(const Product product, A a, B b) {
    const Assignment work = assign(product, PLAIN_TILE, PLAIN_TILE, PLAIN_DEPTH);
    const int row = thread_index() / 16 * 4, column = thread_index() % 16 * 4;
    Fragment<T, 4, 4> fragment{{}, work.tile, work.split, work.group, work.row + row, 1, work.column + column};
    // Each round fetches one step into registers while it multiplies the step before.
#pragma unroll 1
    for (int step = 0; step <= work.steps; ++step) {
        T next_a[PLAIN_PASSES], next_b[PLAIN_PASSES];
        if (step < work.steps) {
            const int k = (work.first_step + step) * PLAIN_DEPTH;
            fetch_plain<A_ALONG_DEPTH>(next_a, a, work.group, work.row, product.rows, k, product.depth);
            fetch_plain<B_ALONG_DEPTH>(next_b, b, work.group, work.column, product.columns, k, product.depth);
        }
        if (step > 0) multiply_staged(fragment.sums, row, column);
        if (step < work.steps) stage_plain<A_ALONG_DEPTH, B_ALONG_DEPTH>(next_a, next_b);
    }
    return fragment;
}

}  // namespace qcc
