// The baskets of each user's events, as cpu/sequences.py defines them. A thread takes one user.

#include "arithmetic.cuh"

// `times` has no NaN. `ranks` starts as `depth`, and `sizes` as ones. Each round finds the latest
// basket that has no rank yet.
extern "C" __global__ void __launch_bounds__(THREADS) latest_baskets(
    const i64* indptr, i64 n_rows, const double* times, const bool* counted, int depth,
    unsigned char* ranks, float* sizes) {
    FOR_EACH(row, n_rows) {
        const i64 first = indptr[row], stop = indptr[row + 1];
        for (int rank = 0, size = 1; rank < depth && size; ++rank) {
            double latest = 0;
            size = 0;
            for (i64 n = first; n < stop; ++n) {
                if (!counted[n] || ranks[n] < depth) continue;
                if (!size || times[n] > latest) latest = times[n], size = 0;
                size += times[n] == latest;
            }
            for (i64 n = first; size && n < stop; ++n)
                if (counted[n] && times[n] == latest) ranks[n] = rank, sizes[n] = size;
        }
    }
}
