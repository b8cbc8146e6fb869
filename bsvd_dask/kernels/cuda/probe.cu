// Finding a block's probe ratings and predicting them, as cpu/probe.py does. `ranges` has the start
// and the stop of some sub-blocks, and a thread takes one of them.

#include "arithmetic.cuh"

// On a GPU a sub-block is in order of wave, so its probe ratings come last already.
extern "C" __global__ void __launch_bounds__(THREADS) find_probe(
    const unsigned* records, i64 n_ratings, const i64* ranges, i64 n_ranges,
    const unsigned* user_groups, const unsigned* item_groups, i64* probe_starts) {
    FOR_EACH(n, n_ranges) {
        i64 at = ranges[2 * n + 1];
        for (; at > ranges[2 * n]; --at)
            if (user_groups[records[at - 1]] != item_groups[records[n_ratings + at - 1]]) break;
        probe_starts[n] = at;
    }
}

// The terms are whole numbers, so the order of the atomic additions changes no bit.
extern "C" __global__ void __launch_bounds__(THREADS) calibration_sums(
    const unsigned* records, i64 n_ratings, const i64* ranges, i64 n_ranges, const float* users,
    i64 user_stride, const float* items, i64 item_stride, i64 n_factors, double max_error,
    double unit, double* sums) {
    FOR_EACH(part, n_ranges) {
        for (i64 n = ranges[2 * part]; n < ranges[2 * part + 1]; ++n) {
            const float* const user = users + records[n] * user_stride;
            const float* const item = items + records[n_ratings + n] * item_stride;
            const float* const user_scalars = user + user_stride - LANES;
            const float* const item_scalars = item + item_stride - LANES;
            if (to_double(user_scalars[COUNT]) == 1 || to_double(item_scalars[COUNT]) == 1) continue;
            double x = 0;
            for (int f = 0; f < n_factors; ++f) x += to_double(user[f]) * to_double(item[f]);
            const double error = to_double(__uint_as_float(records[2 * n_ratings + n])) - x -
                                 to_double(user_scalars[BIAS]) - to_double(item_scalars[BIAS]);
            const double e = error > max_error ? max_error : error < -max_error ? -max_error : error;
            atomicAdd(sums, rint(x * x * unit));
            atomicAdd(sums + 1, rint(x * e * unit));
            atomicAdd(sums + 2, rint((x * e) * (x * e) * unit));
        }
    }
}
