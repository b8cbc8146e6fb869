// Work on each row of a stripe by itself. cpu/rows.py has the formulas. `stride` is the number of
// floats in a row.

#include "arithmetic.cuh"

// For each element of a matrix, `out = a + b`, `a - b`, `a * b` or `a / b`, by `operation` 0 to 3.
// Each operand has its own distances between rows and between columns, in floats.
extern "C" __global__ void __launch_bounds__(THREADS) elementwise(
    i64 operation, i64 n_rows, i64 n_columns, const float* a, i64 a_row, i64 a_column,
    const float* b, i64 b_row, i64 b_column, float* out, i64 out_row, i64 out_column) {
    FOR_EACH(n, n_rows * n_columns) {
        const i64 row = n / n_columns, column = n % n_columns;
        const float x = a[row * a_row + column * a_column], y = b[row * b_row + column * b_column];
        out[row * out_row + column * out_column] = operation == 0   ? plus(x, y)
                                                   : operation == 1 ? minus(x, y)
                                                   : operation == 2 ? times(x, y)
                                                                    : divided(x, y);
    }
}

// SplitMix64's finaliser, as in hashing.py.
__device__ inline u64 mix(u64 key) {
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9ull;
    key = (key ^ key >> 27) * 0x94D049BB133111EBull;
    return key ^ key >> 31;
}

extern "C" __global__ void __launch_bounds__(THREADS) add_noise(
    float* rows, i64 n_rows, i64 stride, i64 n_columns, const unsigned* keys, i64 salt, float unit) {
    FOR_EACH(n, n_rows * n_columns) {
        const i64 row = n / n_columns, column = n % n_columns;
        const u64 bits = mix((u64(keys[row]) * KEYS_PER_ROW + column / 4) * GOLDEN_GAMMA + salt);
        float& value = rows[row * stride + column];
        value = plus(value, times(float(short(bits >> 16 * (column % 4))), unit));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) set_steps(
    float* rows, i64 n_rows, i64 stride, float rate, float bias_rate, float penalty,
    float bias_penalty, float bias_floor, float prior_count, float damping_count) {
    FOR_EACH(row, n_rows) {
        float* const scalars = rows + (row + 1) * stride - LANES;
        const float damping = __fsqrt_rn(clip(divided(damping_count, scalars[COUNT]), 0.0f, 1.0f));
        const float prior_ratio = divided(prior_count, scalars[COUNT]);
        const float step = times(rate, damping), bias_step = times(bias_rate, damping);
        scalars[STEP] = step;
        scalars[BIAS_STEP] = bias_step;
        scalars[DECAY] = clip(times(times(step, penalty), plus(1.0f, prior_ratio)), 0.0f, 0.5f);
        scalars[BIAS_DECAY] =
            clip(times(times(bias_step, bias_penalty), plus(bias_floor, prior_ratio)), 0.0f, 0.5f);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) apply_gradient(
    float* rows, i64 n_rows, i64 stride, i64 width, float rate, float penalty,
    float penalty_per_rating, float momentum) {
    FOR_EACH(n, n_rows * width) {
        float* const row = rows + n / width * stride;
        float &factor = row[n % width], &gradient = row[width + n % width];
        const float count = row[stride - LANES + COUNT];
        const float row_penalty = plus(penalty, times(penalty_per_rating, count));
        const float velocity = minus(gradient, times(row_penalty, factor));
        factor = plus(factor, times(rate, velocity));
        gradient = times(momentum, velocity);
    }
}
