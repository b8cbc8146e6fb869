// Where each sub-block's probe ratings start (blocks/probe.py). On a GPU a sub-block is in order of
// wave, so they come last already. A rating is in the probe if its user's group equals its item's.

#include "arithmetic.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) find_probe(
    const unsigned* records, i64 n_ratings, const i64* sub_blocks, int n_sub_blocks,
    const unsigned* user_groups, const unsigned* item_groups, i64* probe_starts) {
    for (int n = blockIdx.x * THREADS + threadIdx.x; n < n_sub_blocks; n += gridDim.x * THREADS) {
        i64 at = sub_blocks[2 * n + 1];
        for (; at > sub_blocks[2 * n]; --at)
            if (user_groups[records[at - 1]] != item_groups[records[n_ratings + at - 1]]) break;
        probe_starts[n] = at;
    }
}
