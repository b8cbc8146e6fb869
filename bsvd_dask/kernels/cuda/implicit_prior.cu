// The dense parts of one step of the implicit-feedback prior, as in cpu/implicit_prior.py.
//
// A row of a work matrix has `width` columns for the factors, one for the bias, one for the
// preconditioner's diagonal, and padding. In a stripe, each of the three fields X, Z and W has its
// factors from one offset on, and its bias at another.

#include "arithmetic.cuh"

// Return the element of a field that belongs to a work matrix's `column`.
__device__ inline float& element(float* row, i64 column, i64 width, i64 factors_at, i64 bias_at) {
    return row[column < width ? factors_at + column : bias_at];
}

extern "C" __global__ void __launch_bounds__(THREADS) weighted_residuals(
    float* rows, i64 n_rows, i64 stride, i64 width, i64 x_at, i64 x_bias_at, i64 z_at,
    i64 z_bias_at, const float* weights, float* out) {
    FOR_EACH(n, n_rows * (width + 1)) {
        const i64 row = n / (width + 1), column = n % (width + 1);
        const float x = element(rows + row * stride, column, width, x_at, x_bias_at);
        const float z = element(rows + row * stride, column, width, z_at, z_bias_at);
        out[row * (width + LANES) + column] = times(weights[row], minus(x, z));
    }
}

// In the next two, a thread takes one column of a run of RUN rows, and so adds to the sums only once.

extern "C" __global__ void __launch_bounds__(THREADS) search_direction(
    float* rows, i64 n_rows, i64 stride, i64 width, i64 w_at, i64 w_bias_at, const float* products,
    float factor_ridge, float bias_ridge, float unit, float* direction, u64* sums) {
    FOR_EACH(n, (n_rows + RUN - 1) / RUN * (width + 1)) {
        const i64 first = n / (width + 1) * RUN, column = n % (width + 1);
        const float ridge = column < width ? factor_ridge : bias_ridge;
        i64 slope = 0, curvature = 0;
        for (i64 row = first; row < first + RUN && row < n_rows; ++row) {
            const float* const own = products + row * (width + LANES);
            const float w = element(rows + row * stride, column, width, w_at, w_bias_at);
            const float g = minus(own[column], times(ridge, w));
            const float d = times(g, divided(1.0f, plus(own[width + 1], ridge)));
            direction[row * (width + LANES) + column] = d;
            slope += i64(times(times(g, d), unit));
            curvature += i64(times(times(times(ridge, d), d), unit));
        }
        atomicAdd(sums + column, u64(slope));
        atomicAdd(sums + width + LANES + column, u64(curvature));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) weighted_squares(
    const float* matrix, i64 n_rows, i64 n_columns, const float* weights, float unit, u64* sums) {
    FOR_EACH(n, (n_rows + RUN - 1) / RUN * n_columns) {
        const i64 first = n / n_columns * RUN, column = n % n_columns;
        i64 sum = 0;
        for (i64 row = first; row < first + RUN && row < n_rows; ++row) {
            const float value = matrix[row * n_columns + column];
            sum += i64(times(times(value, value), times(weights[row], unit)));
        }
        atomicAdd(sums + column, u64(sum));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) take_step(
    float* rows, i64 n_rows, i64 stride, i64 width, i64 factors_at, i64 bias_at,
    const float* direction, const float* row_scales, const float* step_sizes) {
    FOR_EACH(n, n_rows * (width + 1)) {
        const i64 row = n / (width + 1), column = n % (width + 1);
        const float size = times(row_scales[row], step_sizes[column]);
        float& value = element(rows + row * stride, column, width, factors_at, bias_at);
        value = plus(value, times(size, direction[row * (width + LANES) + column]));
    }
}
