// Convolution and matrix product on int8 tensor cores, as an implicit GEMM: a row is an output pixel, a
// column an output channel, and the depth runs over taps and input channels.
#pragma once

#include "fragment.cuh"
#include "window.cuh"

namespace qcc {

// A block computes ROWS x COLUMNS sums, and each warp WARP_ROWS x 32 of them. A step takes DEPTH bytes of
// each row, and shared memory holds up to STAGES steps.
template <int ROWS_, int COLUMNS_, int DEPTH_, int WARP_ROWS_>
struct Tile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_, WARP_ROWS = WARP_ROWS_, STAGES = 4;
    static constexpr int WARPS_ACROSS = COLUMNS / 32;
    static constexpr int THREADS = ROWS / WARP_ROWS * WARPS_ACROSS * WARP;
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * DEPTH;
    static_assert(DEPTH == 64 || DEPTH == 128, "the swizzle knows these two");

    // A stage holds the input's rows and then the weights'. The 16-byte pieces of a row change places
    // so that the same piece of eight rows in succession lies in eight different sets of banks.
    static QCC_INLINE int offset(u32 row, u32 byte) {
        return row * DEPTH + (byte ^ (row / (128 / DEPTH) % (DEPTH / 16) * 16));
    }
};

// The input of the product.
struct Image {
    Window window;
    int pixel_stride;  // bytes from one pixel to the next
    int channels;      // of one group
    int group_stride;
    int zero_point;
};

// Copies the input's part of each step, COPY bytes at a time. A thread keeps one place along the depth.
template <class Tile, int COPY>
struct ImageCopier {
    static constexpr int ACROSS = Tile::DEPTH / COPY, DOWN = Tile::THREADS / ACROSS, PASSES = Tile::ROWS / DOWN;
    static_assert(PASSES * DOWN == Tile::ROWS, "threads must cover the tile evenly");

    Corner corners[PASSES];
    int row, byte, start;

    QCC_INLINE ImageCopier(const Product& product, const Image& image, const Assignment& work)
        : row(u32(thread_index()) / ACROSS), byte(u32(thread_index()) % ACROSS * COPY), start(work.group * image.group_stride) {
#pragma unroll
        for (int i = 0; i < PASSES; ++i) corners[i] = image.window.corner(min(work.row + row + i * DOWN, product.rows - 1));
    }

    template <class X>
    QCC_INLINE void copy(const Product& product, const Image& image, In<X> x, int step, int stage) const {
        const u32 k = step * Tile::DEPTH + byte;
        const bool has_one_tap = image.window.taps() == 1;
        const int tap = has_one_tap ? 0 : k / image.channels, channel = has_one_tap ? k : k % image.channels;
        const bool is_in_depth = product.depth % Tile::DEPTH == 0 || int(k) < product.depth;
        // cp.async can fill only with zeros, and padding is the zero point.
        Vec<u32, COPY / 4> padding;
#pragma unroll
        for (int i = 0; i < COPY / 4; ++i) padding[i] = u8(image.zero_point) * 0x01010101u;
#pragma unroll
        for (int i = 0; i < PASSES; ++i) {
            const int to = stage * Tile::STAGE_BYTES + Tile::offset(row + i * DOWN, byte);
            if (is_in_depth && image.window.is_inside(corners[i], tap)) {
                copy_async<COPY>(to, x, start + (corners[i].pixel + image.window.distance(tap)) * image.pixel_stride + channel);
            } else {
                store(shared_memory<u32>(), u32(to) / 4, padding);
            }
        }
    }
};

// Copies the weights' part of each step. They are [groups, columns, depth], the depth padded to whole steps.
template <class Tile>
struct WeightCopier {
    static constexpr int ACROSS = Tile::DEPTH / 16, DOWN = Tile::THREADS / ACROSS, PASSES = Tile::COLUMNS / DOWN;
    static_assert(PASSES * DOWN == Tile::COLUMNS, "threads must cover the tile evenly");

    int starts[PASSES];
    int row, byte;

    // Lane t of a quad gets columns 2t and 2t + 1 from each of a warp's four mma. With the channels in
    // this order those are eight neighbours, which it stores in one piece.
    static QCC_INLINE int channel_in_row(u32 row) { return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2; }

    QCC_INLINE WeightCopier(const Product& product, const Assignment& work)
        : row(u32(thread_index()) / ACROSS), byte(u32(thread_index()) % ACROSS * 16) {
        const int padded_depth = divide_up(product.depth, Tile::DEPTH) * Tile::DEPTH;
#pragma unroll
        for (int i = 0; i < PASSES; ++i) {
            const int column = min(work.column + channel_in_row(row + i * DOWN), product.columns - 1);
            starts[i] = (work.group * product.columns + column) * padded_depth + byte;
        }
    }

    template <class W>
    QCC_INLINE void copy(In<W> weights, int step, int stage) const {
#pragma unroll
        for (int i = 0; i < PASSES; ++i) {
            const int to = stage * Tile::STAGE_BYTES + Tile::offset(Tile::ROWS + row + i * DOWN, byte);
            copy_async<16>(to, weights, starts[i] + step * Tile::DEPTH);
        }
    }
};

// One warp's products for one step. With ROW_SUMS, a fifth mma against ones adds up each row of the input.
template <class Tile, class X, class W, bool ROW_SUMS>
QCC_INLINE void multiply_stage(i32 (&sums)[Tile::WARP_ROWS / 16][4 + ROW_SUMS][4], int stage, int warp_row, int warp_column) {
    const int lane = u32(thread_index()) % WARP, base = stage * Tile::STAGE_BYTES;
#pragma unroll
    for (int k = 0; k < Tile::DEPTH; k += 32) {
        u32 a[Tile::WARP_ROWS / 16][4], b[2][4];
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            const int row = Tile::ROWS + warp_column + 16 * n + lane / 16 * 8 + lane % 8;
            load_matrices(b[n], base + Tile::offset(row, k + lane / 8 % 2 * 16));
        }
#pragma unroll
        for (int m = 0; m < Tile::WARP_ROWS / 16; ++m) {
            load_matrices(a[m], base + Tile::offset(warp_row + 16 * m + lane % 16, k + lane / 16 * 16));
        }
#pragma unroll
        for (int m = 0; m < Tile::WARP_ROWS / 16; ++m) {
#pragma unroll
            for (int n = 0; n < 4; ++n) mma<X, W>(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            if constexpr (ROW_SUMS) mma<X, W>(sums[m][4], a[m], 0x01010101u, 0x01010101u);
        }
    }
}

// Sums of raw input bytes times raw weight bytes; the caller takes the zero points out. Constant weights
// are fetched while the kernel before this one finishes: if they are not constant, wait for inputs first.
template <class Tile, int COPY, bool ROW_SUMS, class X, class W>
QCC_ROUTINE Fragment<i32, Tile::WARP_ROWS / 8, 8, ROW_SUMS> multiply_int8(const Product product, const Image image, In<X> x,
                                                                         In<W> weights) {
    constexpr int AHEAD = Tile::STAGES - 1;
    const Assignment work = assign(product, Tile::ROWS, Tile::COLUMNS, Tile::DEPTH);
    const WeightCopier<Tile> weight_copier(product, work);
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) {
        if (step < work.steps) weight_copier.copy(weights, work.first_step + step, step);
    }
    const ImageCopier<Tile, COPY> image_copier(product, image, work);
    wait_for_inputs();
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) {
        if (step < work.steps) image_copier.copy(product, image, x, work.first_step + step, step);
        commit_copies();
    }

    const int warp = u32(thread_index()) / WARP, lane = u32(thread_index()) % WARP;
    const int warp_row = warp / Tile::WARPS_ACROSS * Tile::WARP_ROWS, warp_column = warp % Tile::WARPS_ACROSS * 32;
    i32 sums[Tile::WARP_ROWS / 16][4 + ROW_SUMS][4] = {};
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
        wait_for_copies<AHEAD - 1>();
        // This step's bytes have arrived from every thread, and every warp has left the stage refilled next.
        __syncthreads();
        if (step + AHEAD < work.steps) {
            const int stage = u32(step + AHEAD) % Tile::STAGES;
            image_copier.copy(product, image, x, work.first_step + step + AHEAD, stage);
            weight_copier.copy(weights, work.first_step + step + AHEAD, stage);
        }
        commit_copies();
        multiply_stage<Tile, X, W, ROW_SUMS>(sums, u32(step) % Tile::STAGES, warp_row, warp_column);
    }

    Fragment<i32, Tile::WARP_ROWS / 8, 8, ROW_SUMS> fragment{
        {}, work.tile, work.split, work.group, work.row + warp_row + lane / 4, 8, work.column + warp_column + lane % 4 * 8};
#pragma unroll
    for (int r = 0; r < Tile::WARP_ROWS / 8; ++r) {
#pragma unroll
        for (int c = 0; c < 8 + ROW_SUMS; ++c) fragment.sums[r][c] = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
    }
    return fragment;
}

}  // namespace qcc
