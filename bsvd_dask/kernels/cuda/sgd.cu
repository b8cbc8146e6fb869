// Stochastic gradient descent (SGD) for biased matrix factorization in CUDA. These are the kernels
// of sgd.py and cpu.py, with the same order of updates and the same arithmetic, and so the same
// bits. sweep.cuh has the schedule, and cuda.py launches them.
//
// Lane n of a group holds floats n, n + 16, ... of each row, as lane n of the CPU's SIMD vectors
// does. Only lane 0 loads and stores the biases.
//
// cuda_source.py passes the row layout of memory.py as macros: LANES, WIDTH, the positions of the
// scalars, and for each side FLOATS (where its scalars start) and the offsets GRADIENT and
// PRIOR_MEAN. An offset of 0 means that the rows do not have that field.

#include "sweep.cuh"

constexpr int VECTORS = WIDTH / LANES;

// A fixed-point sum in two halves, as in fixed_point.py. Integers add up alike in any order.
struct FixedSum {
    u64 high = 0, low = 0;

    __device__ void add(float value) {
        const float scaled = times(value, FIXED_POINT_ONE);
        const u64 term = u64(less(scaled, FIXED_POINT_MAX) ? scaled : FIXED_POINT_MAX);
        high += term >> 32;
        low += term & 0xffffffffu;
    }

    __device__ void add_to(u64* totals) const {
        atomicAdd(totals, high);
        atomicAdd(totals + 1, low);
    }
};

// A stripe of users or of items, as a side of `sweep`.
template <int FLOATS, int GRADIENT, int PRIOR_MEAN>
struct Rows {
    float* stripe;

    // The factors, followed by any gradient sums, which are the next field in memory too.
    static_assert(GRADIENT == 0 || GRADIENT == WIDTH, "the gradient follows the factors");
    static constexpr int CHANGING = GRADIENT ? 2 * VECTORS : VECTORS;

    struct State {
        float vectors[CHANGING ? CHANGING : 1];
        float bias;  // meaningful in lane 0
    };

    struct Constants {
        float step, decay, bias_step, bias_decay, bias_prior_mean;
        float prior_mean[PRIOR_MEAN ? VECTORS : 1];
    };

    __device__ float* start(unsigned row) const { return stripe + u64(row) * (FLOATS + LANES); }

    __device__ State load(unsigned row) const {
        State state{};
#pragma unroll
        for (int v = 0; v < CHANGING; ++v) state.vectors[v] = start(row)[v * LANES + threadIdx.x];
        if (threadIdx.x == 0) state.bias = start(row)[FLOATS + BIAS];
        return state;
    }

    __device__ void store(unsigned row, const State& state) const {
#pragma unroll
        for (int v = 0; v < CHANGING; ++v) start(row)[v * LANES + threadIdx.x] = state.vectors[v];
        if (threadIdx.x == 0) start(row)[FLOATS + BIAS] = state.bias;
    }

    __device__ Constants constants(unsigned row) const {
        const float* const scalars = start(row) + FLOATS;
        Constants found{scalars[STEP], scalars[DECAY], scalars[BIAS_STEP], scalars[BIAS_DECAY]};
        if (PRIOR_MEAN) {
            found.bias_prior_mean = scalars[BIAS_PRIOR_MEAN];
#pragma unroll
            for (int v = 0; v < VECTORS; ++v)
                found.prior_mean[v] = start(row)[PRIOR_MEAN + v * LANES + threadIdx.x];
        }
        return found;
    }

    __device__ void prefetch(unsigned row) const {
        prefetch_bytes<CHANGING * LANES * sizeof(float)>(start(row));
        if (PRIOR_MEAN) prefetch_bytes<WIDTH * sizeof(float)>(start(row) + PRIOR_MEAN);
        prefetch_sector(start(row) + FLOATS);
    }

    // Return a row after the update of sgd.sgd_block. `other` has the other side's factors.
    __device__ static State updated(State row, const Constants& own, const float* other,
                                    float error) {
        const float deviation = PRIOR_MEAN ? minus(row.bias, own.bias_prior_mean) : row.bias;
        row.bias = fused(own.bias_step, error, fused(negated(own.bias_decay), deviation, row.bias));
        const float step_times_error = times(own.step, error);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            const float factor = row.vectors[v];
            const float deviation = PRIOR_MEAN ? minus(factor, own.prior_mean[v]) : factor;
            const float decayed = fused(negated(own.decay), deviation, factor);
            row.vectors[v] = fused(step_times_error, other[v], decayed);
            if constexpr (GRADIENT != 0)
                row.vectors[VECTORS + v] = fused(error, other[v], row.vectors[VECTORS + v]);
        }
        return row;
    }
};

typedef Rows<USER_FLOATS, USER_GRADIENT, USER_PRIOR_MEAN> Users;
typedef Rows<ITEM_FLOATS, ITEM_GRADIENT, ITEM_PRIOR_MEAN> Items;

// Return p . q in every lane, by a butterfly reduction in the order of simd.dot.
__device__ inline float product(const Users::State& user, const Items::State& item) {
    float total = 0.0f;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) total = fused(user.vectors[v], item.vectors[v], total);
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        total = plus(total, __shfl_xor_sync(GROUP, total, distance));
    return total;
}

// One SGD pass over a block. Updates `users` and `items` in place, and adds the two halves of the
// sum of squared errors to `totals`.
extern "C" __global__ void __launch_bounds__(LANES) sgd(
    const unsigned* records, i64 n_ratings, const i64* sub_blocks, int n_stripes, int owned_axis,
    int* waves_done, float* users, float* items, float max_error, float min_product,
    float max_product, u64* totals) {
    FixedSum squared_errors;
    const auto update = [&](Users::State& user, const Users::Constants& user_constants,
                            Items::State& item, const Items::Constants& item_constants,
                            float rating) {
        const float biases = __shfl_sync(GROUP, plus(user.bias, item.bias), 0);
        const float clipped = clip(product(user, item), min_product, max_product);
        float error = minus(minus(rating, biases), clipped);
        squared_errors.add(times(error, error));
        error = clip(error, negated(max_error), max_error);
        const Users::State old_user = user;
        user = Users::updated(user, user_constants, item.vectors, error);
        item = Items::updated(item, item_constants, old_user.vectors, error);
    };
    const Block block{records, n_ratings, sub_blocks, n_stripes, owned_axis, waves_done};
    sweep(block, 0, Users{users}, Items{items}, update);
    if (threadIdx.x == 0) squared_errors.add_to(totals);
}

// Predict a block's ratings as ScoreSettings in memory.py describes, and add the five totals of
// ScoreSums.from_halves to `totals`. No row changes, so the groups take ratings in any order.
extern "C" __global__ void __launch_bounds__(LANES) score(
    const unsigned* __restrict__ records, i64 n_ratings, int has_time_terms, float* users,
    float* items, float min_product, float max_product, float shift, float min_prediction,
    float max_prediction, u64* totals) {
    FixedSum squared_errors, above_minimum;
    u64 unclipped = 0;
    for (i64 n = blockIdx.x; n < n_ratings; n += gridDim.x) {
        const Users::State user = Users{users}.load(records[n]);
        const Items::State item = Items{items}.load(records[n_ratings + n]);
        const float clipped = clip(product(user, item), min_product, max_product);
        float raw = plus(plus(plus(user.bias, item.bias), shift), clipped);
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

// Write each row's step sizes and weight decays, as StepSettings in memory.py defines them. Here
// each lane takes a whole row.
extern "C" __global__ void __launch_bounds__(LANES) set_steps(
    float* stripe, i64 n_rows, int floats, float rate, float bias_rate, float penalty,
    float bias_penalty, float bias_floor, float prior_count, float damping_count) {
    for (i64 row = i64(blockIdx.x) * LANES + threadIdx.x; row < n_rows; row += gridDim.x * LANES) {
        float* const scalars = stripe + row * (floats + LANES) + floats;
        const float damping_ratio = __fdiv_rn(damping_count, scalars[COUNT]);
        const float damping = __fsqrt_rn(clip(damping_ratio, 0.0f, 1.0f));
        const float prior_ratio = __fdiv_rn(prior_count, scalars[COUNT]);
        const float step = times(rate, damping), bias_step = times(bias_rate, damping);
        scalars[STEP] = step;
        scalars[BIAS_STEP] = bias_step;
        scalars[DECAY] = clip(times(times(step, penalty), plus(1.0f, prior_ratio)), 0.0f, 0.5f);
        scalars[BIAS_DECAY] =
            clip(times(times(bias_step, bias_penalty), plus(bias_floor, prior_ratio)), 0.0f, 0.5f);
    }
}
