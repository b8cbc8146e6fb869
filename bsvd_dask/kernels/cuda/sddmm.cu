// Sampled dense-dense matrix multiplication (SDDMM). A thread takes one entry.

#include "arithmetic.cuh"

// `out[n] = left[rows[n]] @ right[columns[n]]`.
extern "C" __global__ void __launch_bounds__(THREADS) sampled_dots(
    const unsigned* rows, const unsigned* columns, i64 n_entries, const float* __restrict__ left,
    const float* __restrict__ right, i64 width, float* out) {
    FOR_EACH(n, n_entries) {
        const float *const p = left + rows[n] * width, *const q = right + columns[n] * width;
        float sum = 0;
        for (i64 f = 0; f < width; ++f) sum = fused(p[f], q[f], sum);
        out[n] = sum;
    }
}
