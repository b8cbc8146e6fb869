// `out += C @ dense` for a CSR matrix C, which holds ones if `weights` is null. Each row's terms are
// added in the order of its entries, which gives the bits of cpu/spmm.py. A thread takes one element
// of `out`.

#include "arithmetic.cuh"

constexpr int LOADS = 16;  // that a thread has in flight, which hides the latency of a long row

extern "C" __global__ void __launch_bounds__(THREADS) spmm(
    const i64* __restrict__ indptr, const unsigned* __restrict__ indices,
    const float* __restrict__ weights, i64 n_rows, i64 width, const float* __restrict__ dense,
    float* __restrict__ out) {
    FOR_EACH(element, n_rows * width) {
        const float* const column = dense + element % width;
        const i64 stop = indptr[element / width + 1];
        i64 n = indptr[element / width];
        float sum = out[element];
        for (; n + LOADS <= stop; n += LOADS) {
            float terms[LOADS];
#pragma unroll
            for (int k = 0; k < LOADS; ++k) terms[k] = column[indices[n + k] * width];
#pragma unroll
            for (int k = 0; k < LOADS; ++k) sum = fused(terms[k], weights ? weights[n + k] : 1.0f, sum);
        }
        for (; n < stop; ++n) sum = fused(column[indices[n] * width], weights ? weights[n] : 1.0f, sum);
        out[element] = sum;
    }
}
