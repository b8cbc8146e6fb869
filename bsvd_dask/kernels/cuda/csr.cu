// The segmented reduction behind csr.py. CuPy's own `reduceat` only adds, and as a difference of
// cumulative sums, which loses precision.

#include "arithmetic.cuh"

enum Operation { ADD, FMAX, BITWISE_OR };

// Reduce the values from each of `starts` to the next, or to `n_values`. No segment is empty.
extern "C" __global__ void __launch_bounds__(THREADS) reduce_segments(
    int operation, const double* values, i64 n_values, const i64* starts, i64 n_segments,
    double* out) {
    FOR_EACH(segment, n_segments) {
        const i64 stop = segment + 1 < n_segments ? starts[segment + 1] : n_values;
        double total = values[starts[segment]];
        for (i64 n = starts[segment] + 1; n < stop; ++n) {
            if (operation == ADD) total += values[n];
            if (operation == FMAX) total = fmax(total, values[n]);
            if (operation == BITWISE_OR) total = unsigned(total) | unsigned(values[n]);
        }
        out[segment] = total;
    }
}
