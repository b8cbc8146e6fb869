// Predicting a block's ratings, as cpu/score.py does. The macros are those of sgd.cu.

#include "arithmetic.cuh"

// Add the five totals of ScoreSums.from_halves (memory.py) to `totals`. ScoreSettings there has the
// formula. A thread block takes one rating at a time, and each lane holds its part of both rows.
extern "C" __global__ void __launch_bounds__(LANES) score(
    const unsigned* __restrict__ records, i64 n_ratings, i64 has_time_terms, const float* users,
    const float* items, float min_product, float max_product, float shift, float min_prediction,
    float max_prediction, u64* totals) {
    FixedSum squared_errors, above_minimum;
    u64 unclipped = 0;
    for (i64 n = blockIdx.x; n < n_ratings; n += gridDim.x) {
        const float* const user = users + u64(records[n]) * (USER_FLOATS + LANES);
        const float* const item = items + u64(records[n_ratings + n]) * (ITEM_FLOATS + LANES);
        float product = 0;  // by a butterfly reduction, in the order of cpu/simd.py
#pragma unroll
        for (int first = 0; first < WIDTH; first += LANES)
            product = fused(user[first + threadIdx.x], item[first + threadIdx.x], product);
#pragma unroll
        for (int distance = LANES / 2; distance; distance /= 2)
            product = plus(product, __shfl_xor_sync((1u << LANES) - 1, product, distance));

        const float biases = plus(user[USER_FLOATS + BIAS], item[ITEM_FLOATS + BIAS]);
        float raw = plus(plus(biases, shift), clip(product, min_product, max_product));
        if (has_time_terms) raw = plus(raw, __uint_as_float(records[3 * n_ratings + n]));
        const float prediction = clip(raw, min_prediction, max_prediction);
        const float error = minus(__uint_as_float(records[2 * n_ratings + n]), prediction);
        squared_errors.add(times(error, error));
        above_minimum.add(minus(prediction, min_prediction));
        unclipped += __float_as_uint(minus(prediction, raw)) << 1 == 0;  // +0 or -0
    }
    if (threadIdx.x == 0) {
        squared_errors.add_to(totals);
        above_minimum.add_to(totals + 2);
        atomicAdd(totals + 4, unclipped);
    }
}
