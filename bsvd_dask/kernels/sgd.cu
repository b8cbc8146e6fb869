// Stochastic gradient descent (SGD) for biased matrix factorization in CUDA, on DSGD's schedule
// (Gemulla and others 2011). These are the kernels of sgd.py and cpu.py, with the same order of
// updates and the same arithmetic, and so the same bits. cuda.py launches them.
//
// A "group" is a thread block of 16 threads, or lanes, which works on one rating at a time. Lane n
// holds floats n, n + 16, ... of each row, as lane n of the CPU's SIMD vectors does, and only
// lane 0 touches the biases. So within a group, no lane reads what another has written.
//
// cuda_source.py passes the row layout of memory.py as macros: LANES, WIDTH, the positions of the
// scalars, and for each side FLOATS (where its scalars start) and the offsets GRADIENT and
// PRIOR_MEAN. An offset of 0 means that the rows do not have that field.

typedef long long i64;
typedef unsigned long long u64;

constexpr unsigned GROUP = (1u << LANES) - 1;  // the mask of a group's lanes
constexpr int VECTORS = WIDTH / LANES;

// CuPy compiles with -ftz=true, which flushes subnormal numbers to zero in every operation except
// this intrinsic. Each of these rounds once, exactly as the plain operation does on a CPU.
__device__ inline float fused(float a, float b, float c) { return __fmaf_ieee_rn(a, b, c); }
__device__ inline float plus(float a, float b) { return fused(a, 1.0f, b); }
__device__ inline float minus(float a, float b) { return fused(b, -1.0f, a); }
__device__ inline float times(float a, float b) { return fused(a, b, -0.0f); }
__device__ inline float negated(float a) { return times(a, -1.0f); }

// a < b, read from the bits of b - a, because a comparison would flush subnormals. False for NaN.
__device__ inline bool less(float a, float b) {
    return __float_as_uint(minus(b, a)) - 1u < 0x7f800000u;
}

__device__ inline float clip(float value, float low, float high) {
    value = less(value, high) ? value : high;
    return less(low, value) ? value : low;
}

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

// This lane's part of one user's or item's row. The constructor loads it into registers.
template <int FLOATS, int GRADIENT, int PRIOR_MEAN>
struct Row {
    float* const at;
    float* const scalars;
    float factors[VECTORS ? VECTORS : 1];
    float bias;  // in lane 0

    __device__ static float* start(float* stripe, unsigned row) {
        return stripe + u64(row) * (FLOATS + LANES);
    }

    __device__ static void prefetch(float* stripe, unsigned row) {
#ifdef __CUDA_ARCH__
#pragma unroll
        for (int n = 0; n < FLOATS + LANES; n += 8)  // a cache sector holds 8 floats
            asm volatile("prefetch.L1 [%0];" ::"l"(start(stripe, row) + n));
#endif
    }

    __device__ Row(float* stripe, unsigned row)
        : at(start(stripe, row) + threadIdx.x), scalars(start(stripe, row) + FLOATS) {
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) factors[v] = at[v * LANES];
        bias = threadIdx.x == 0 ? scalars[BIAS] : 0.0f;
    }

    // The update of sgd.sgd_block, written to global memory. `factors` keeps the old values.
    __device__ void update(const float* other, float error) const {
        const float step_times_error = times(scalars[STEP], error);
        const float minus_decay = negated(scalars[DECAY]);
        if (threadIdx.x == 0) {
            const float deviation = PRIOR_MEAN ? minus(bias, scalars[BIAS_PRIOR_MEAN]) : bias;
            const float decayed = fused(negated(scalars[BIAS_DECAY]), deviation, bias);
            scalars[BIAS] = fused(scalars[BIAS_STEP], error, decayed);
        }
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            float* const own = at + v * LANES;
            const float deviation = PRIOR_MEAN ? minus(factors[v], own[PRIOR_MEAN]) : factors[v];
            own[0] = fused(step_times_error, other[v], fused(minus_decay, deviation, factors[v]));
            if (GRADIENT) own[GRADIENT] = fused(error, other[v], own[GRADIENT]);
        }
    }
};

typedef Row<USER_FLOATS, USER_GRADIENT, USER_PRIOR_MEAN> User;
typedef Row<ITEM_FLOATS, ITEM_GRADIENT, ITEM_PRIOR_MEAN> Item;

// Return p . q in every lane, by a butterfly reduction in the order of simd.dot.
__device__ inline float product(const User& user, const Item& item) {
    float total = 0.0f;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) total = fused(user.factors[v], item.factors[v], total);
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        total = plus(total, __shfl_xor_sync(GROUP, total, distance));
    return total;
}

// Spin until a stripe has finished the waves before `wave`. The fence makes the read an acquire.
__device__ inline void wait_for(const volatile int* waves_done, int wave) {
    while (*waves_done != wave) __nanosleep(32);
    __threadfence();
}

// Record that a stripe has finished `wave`. The fences publish every lane's writes first.
__device__ inline void release(int* waves_done, int wave) {
    __threadfence();
    __syncwarp(GROUP);
    if (threadIdx.x == 0) {
        __threadfence();
        atomicExch(waves_done, wave + 1);
    }
}

// One SGD pass over a TiledBlock of n_stripes x n_stripes sub-blocks. Updates `users` and `items`
// in place, and adds the two halves of the sum of squared errors to `totals`.
//
// Each group owns some stripes of the side with fewer rows, whose rows have the most ratings. The
// other side's stripes are shared: they pass from group to group, and `waves_done` counts the waves
// that each has finished. Every group goes through the waves in order, and a cooperative launch
// keeps all groups running at once, so waiting cannot deadlock.
extern "C" __global__ void __launch_bounds__(LANES) sgd(
    const unsigned* __restrict__ records, i64 n_ratings, const i64* __restrict__ sub_blocks,
    int n_stripes, int owns_users, float* users, float* items, float max_error, float min_product,
    float max_product, int* waves_done, u64* totals) {
    FixedSum squared_errors;
    for (int wave = 0; wave < n_stripes; ++wave) {
        for (int owned = blockIdx.x; owned < n_stripes; owned += gridDim.x) {
            const int shared = owned ^ wave;
            const int user_stripe = owns_users ? owned : shared;
            const i64* range = sub_blocks + 2 * (i64(wave) * n_stripes + user_stripe);
            const i64 start = range[0], stop = range[1];
            wait_for(waves_done + shared, wave);

            // Each lane loads one of the next 16 ratings, and prefetches its rows.
            for (i64 first = start; first < stop; first += LANES) {
                const int count = stop - first < LANES ? int(stop - first) : LANES;
                const i64 mine = first + (int(threadIdx.x) < count ? threadIdx.x : 0);
                const unsigned my_user = records[mine], my_item = records[n_ratings + mine];
                const float my_rating = __uint_as_float(records[2 * n_ratings + mine]);
                User::prefetch(users, my_user);
                Item::prefetch(items, my_item);

                for (int n = 0; n < count; ++n) {
                    const User user(users, __shfl_sync(GROUP, my_user, n));
                    const Item item(items, __shfl_sync(GROUP, my_item, n));
                    const float biases = __shfl_sync(GROUP, plus(user.bias, item.bias), 0);
                    const float residual = minus(__shfl_sync(GROUP, my_rating, n), biases);
                    const float clipped = clip(product(user, item), min_product, max_product);
                    float error = minus(residual, clipped);
                    squared_errors.add(times(error, error));
                    error = clip(error, negated(max_error), max_error);
                    user.update(item.factors, error);
                    item.update(user.factors, error);
                }
            }
            release(waves_done + shared, wave);
        }
    }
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
        const User user(users, records[n]);
        const Item item(items, records[n_ratings + n]);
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
