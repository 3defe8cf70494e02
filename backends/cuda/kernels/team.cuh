// Reductions: a team of threads shares the elements of one row.
#pragma once

#include "device.cuh"

namespace qcc {

constexpr int TEAM_BLOCK = 256;

// Teams of SIZE threads. Where a row's elements are neighbours in memory, so are its team's threads
// (ADJACENT); otherwise neighbouring threads take neighbouring rows.
template <int SIZE, bool ADJACENT>
struct Team {
    static constexpr int TEAMS = TEAM_BLOCK / SIZE, SPACING = ADJACENT ? 1 : TEAMS;

    int row, member;
    // A spare team repeats the last row, because it must reach every barrier, but stores nothing.
    bool is_spare;

    QCC_INLINE Team(int rows) {
        const u32 thread = thread_index();
        const int wanted = block_index() * TEAMS + (ADJACENT ? thread / SIZE : thread % TEAMS);
        row = min(wanted, rows - 1);
        member = ADJACENT ? thread % SIZE : thread / TEAMS;
        is_spare = wanted >= rows;
    }

    // Gives every member the combination of all members' values. Uses one T of shared memory a thread.
    template <class T, class Combine>
    QCC_INLINE T combine(T value, Combine combine_two) const {
#pragma unroll
        for (int mask = SPACING; mask < SPACING * SIZE; mask *= 2) {
            T other;
            if (mask < WARP) {
                other = exchange(value, mask);
            } else {
                const auto values = shared_memory<T>();
                __syncthreads();
                values[thread_index()] = value;
                __syncthreads();
                other = values[thread_index() ^ mask];
            }
            value = combine_two(value, other);
        }
        return value;
    }
};

}  // namespace qcc
