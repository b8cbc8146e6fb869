// The CPU's kernels (cpu.py) for a GPU, with the same order and arithmetic, and so the same bits.
//
// A thread block is one group of 16 lanes, which takes one rating at a time. Lane n holds floats
// n, n + 16, ... of each row, as lane n of the CPU's vectors does, and only lane 0 touches biases.
// Within a group, no lane thus reads what another has written.
//
// cuda.py defines LANES, the positions of the scalars, and for the form of the rows (rows.py)
// WIDTH and each side's FLOATS, SUM and ANCHOR. An offset of 0 means that there is no such plane.

typedef long long i64;
typedef unsigned long long u64;

constexpr unsigned GROUP = (1u << LANES) - 1;
constexpr int VECTORS = WIDTH / LANES;

// CuPy compiles with -ftz=true, which flushes subnormal numbers to zero in every operation except
// this intrinsic. Each of these rounds once, exactly as the plain operation does on a CPU.
__device__ inline float fused(float a, float b, float c) { return __fmaf_ieee_rn(a, b, c); }
__device__ inline float plus(float a, float b) { return fused(a, 1.0f, b); }
__device__ inline float minus(float a, float b) { return fused(b, -1.0f, a); }
__device__ inline float times(float a, float b) { return fused(a, b, -0.0f); }
__device__ inline float negated(float a) { return times(a, -1.0f); }

// a < b, judged by the difference's bits, since a comparison would flush too. False for NaN.
__device__ inline bool less(float a, float b) {
    return __float_as_uint(minus(b, a)) - 1u < 0x7f800000u;
}

__device__ inline float clip(float value, float least, float most) {
    value = less(value, most) ? value : most;
    return less(least, value) ? value : least;
}

// A sum in fixed point, in two halves. Integers add up to the same bits in any order.
struct Sum {
    u64 high = 0, low = 0;

    __device__ void add(float value) {
        const float scaled = times(value, FIXED_UNIT);
        const u64 count = u64(less(scaled, FIXED_CAP) ? scaled : FIXED_CAP);
        high += count >> 32;
        low += count & 0xffffffffu;
    }

    __device__ void hand_in(u64* totals) const {
        atomicAdd(totals, high);
        atomicAdd(totals + 1, low);
    }
};

// This lane's share of one row.
template <int FLOATS, int SUM, int ANCHOR>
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

    __device__ void descend(const float* other, float error) const {
        const float gain = times(scalars[STEP], error), loss = negated(scalars[DECAY]);
        if (threadIdx.x == 0) {
            const float stray = ANCHOR ? minus(bias, scalars[BIAS_PRIOR_MEAN]) : bias;
            const float kept = fused(negated(scalars[BIAS_DECAY]), stray, bias);
            scalars[BIAS] = fused(scalars[BIAS_STEP], error, kept);
        }
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            float* const own = at + v * LANES;
            const float stray = ANCHOR ? minus(factors[v], own[ANCHOR]) : factors[v];
            own[0] = fused(gain, other[v], fused(loss, stray, factors[v]));
            if (SUM) own[SUM] = fused(error, other[v], own[SUM]);
        }
    }
};

typedef Row<USER_FLOATS, USER_SUM, USER_ANCHOR> User;
typedef Row<ITEM_FLOATS, ITEM_SUM, ITEM_ANCHOR> Item;

// p . q, in every lane.
__device__ inline float product(const User& user, const Item& item) {
    float total = 0.0f;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) total = fused(user.factors[v], item.factors[v], total);
#pragma unroll
    for (int apart = LANES / 2; apart; apart /= 2)
        total = plus(total, __shfl_xor_sync(GROUP, total, apart));
    return total;
}

// A relaxed read and then a fence acquire what the stripe's last holder released.
__device__ inline void wait_for(const volatile int* waves_done, int wave) {
    while (*waves_done != wave) __nanosleep(32);
    __threadfence();
}

// Every lane's writes come before the count that announces them.
__device__ inline void hand_on(int* waves_done, int wave) {
    __threadfence();
    __syncwarp(GROUP);
    if (threadIdx.x == 0) {
        __threadfence();
        atomicExch(waves_done, wave + 1);
    }
}

// One SGD pass over a block of side x side cells.
//
// A group keeps its stripes of the shorter side, whose rows are the busy ones. In each wave it
// waits only for the one stripe of the other side that it needs next. Every group goes through
// the waves in order, and a cooperative launch has them all running, so waiting cannot deadlock.
extern "C" __global__ void __launch_bounds__(LANES) sgd(
    const unsigned* __restrict__ records, i64 n_ratings, const i64* __restrict__ cells, int side,
    int keeps_users, float* users, float* items, float limit, float least_product,
    float most_product, int* waves_done, u64* totals) {
    Sum squares;
    for (int wave = 0; wave < side; ++wave) {
        for (int kept = blockIdx.x; kept < side; kept += gridDim.x) {
            const int passing = kept ^ wave;
            const i64* cell = cells + 2 * (i64(wave) * side + (keeps_users ? kept : passing));
            const i64 start = cell[0], stop = cell[1];
            wait_for(waves_done + passing, wave);

            // Each lane fetches one of the next 16 ratings, and asks for its rows.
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
                    const float wanted = minus(__shfl_sync(GROUP, my_rating, n), biases);
                    float error = minus(wanted, clip(product(user, item), least_product, most_product));
                    squares.add(times(error, error));
                    error = clip(error, negated(limit), limit);
                    user.descend(item.factors, error);
                    item.descend(user.factors, error);
                }
            }
            hand_on(waves_done + passing, wave);
        }
    }
    if (threadIdx.x == 0) squares.hand_in(totals);
}

// Predictions change nothing, so the groups take ratings in any order.
extern "C" __global__ void __launch_bounds__(LANES) score(
    const unsigned* __restrict__ records, i64 n_ratings, int timed, float* users, float* items,
    float least_product, float most_product, float shift, float least, float most, u64* totals) {
    Sum squares, heights;
    u64 unclipped = 0;
    for (i64 n = blockIdx.x; n < n_ratings; n += gridDim.x) {
        const User user(users, records[n]);
        const Item item(items, records[n_ratings + n]);
        const float bounded = clip(product(user, item), least_product, most_product);
        float raw = plus(plus(plus(user.bias, item.bias), shift), bounded);
        if (timed) raw = plus(raw, __uint_as_float(records[3 * n_ratings + n]));
        const float prediction = clip(raw, least, most);
        const float error = minus(__uint_as_float(records[2 * n_ratings + n]), prediction);
        squares.add(times(error, error));
        heights.add(minus(prediction, least));
        unclipped += __float_as_uint(minus(prediction, raw)) << 1 == 0;
    }
    if (threadIdx.x == 0) {
        squares.hand_in(totals);
        heights.hand_in(totals + 2);
        atomicAdd(totals + 4, unclipped);
    }
}

// Each row's steps and decays for an epoch, as `Pace` in rows.py defines them. A lane takes a row.
extern "C" __global__ void __launch_bounds__(LANES) set_steps(
    float* stripe, i64 n_rows, int floats, float rate, float bias_rate, float penalty,
    float bias_penalty, float bias_floor, float prior, float knee) {
    for (i64 row = i64(blockIdx.x) * LANES + threadIdx.x; row < n_rows; row += gridDim.x * LANES) {
        float* const values = stripe + row * (floats + LANES) + floats;
        const float pace = __fsqrt_rn(clip(__fdiv_rn(knee, values[COUNT]), 0.0f, 1.0f));
        const float rarity = __fdiv_rn(prior, values[COUNT]);
        const float step = times(rate, pace), bias_step = times(bias_rate, pace);
        values[STEP] = step;
        values[BIAS_STEP] = bias_step;
        values[DECAY] = clip(times(times(step, penalty), plus(1.0f, rarity)), 0.0f, 0.5f);
        values[BIAS_DECAY] =
            clip(times(times(bias_step, bias_penalty), plus(bias_floor, rarity)), 0.0f, 0.5f);
    }
}
