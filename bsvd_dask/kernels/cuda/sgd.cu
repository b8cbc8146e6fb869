// One pass of stochastic gradient descent (SGD) over a block, on DSGD's schedule (Gemulla and
// others 2011). It makes the updates of cpu/sgd.py in the same order, and so gives the same bits.
//
// The block has S x S sub-blocks (cpu/waves.py), and a thread block is one warp, which runs one
// sub-block at a time. A warp *owns* some stripes of the side with fewer rows. The other side's
// stripes are *passed* from warp to warp between waves, with one release and one acquire.
//
// Lanes 0-15 update a rating's user and lanes 16-31 its item. Lane n of a half holds floats n,
// n + 16, ... of the row, as lane n of the CPU's SIMD vectors does.
//
// A pass takes as long as the chain of updates of the busiest stripe, so memory latency must stay
// out of that chain. The warp therefore double-buffers: while it computes one batch of ratings, the
// rows of the next are copied to shared memory. The two batches form the *window*. A row that
// occurs again within the window is *forwarded*: its update is written to its later place there,
// and it is neither stored nor loaded in between.
//
// The order of the barriers, fences and copies below has been tested on an H100. The emulator in
// tests/ finds a missing one, but cannot check the memory model, so test any change on a real GPU.
//
// source.py passes the row layout of memory.py as macros: WIDTH, the positions of the scalars, and
// for each side FLOATS (where its scalars start) and the offsets GRADIENT and PRIOR_MEAN. An offset
// of 0 means that the rows lack that field, or have no factors. Even without factors, the bias has
// a prior mean if the side HAS_PRIOR.

#include "arithmetic.cuh"

constexpr unsigned WHOLE_WARP = ~0u;  // as a mask of lanes
constexpr int VECTORS = WIDTH / LANES;
constexpr int USED_SCALARS = 8;  // of a row's LANES scalars; the rest are padding
constexpr bool GRADIENTS = USER_GRADIENT || ITEM_GRADIENT;
constexpr bool PRIORS = USER_HAS_PRIOR || ITEM_HAS_PRIOR;

// In shared memory a row has only the fields that SGD reads, and then its scalars.
constexpr int USER_STAGED = WIDTH * (1 + (USER_GRADIENT != 0) + USER_HAS_PRIOR);
constexpr int ITEM_STAGED = WIDTH * (1 + (ITEM_GRADIENT != 0) + ITEM_HAS_PRIOR);
constexpr bool STAGED_WHOLE = USER_STAGED == USER_FLOATS && ITEM_STAGED == ITEM_FLOATS;
constexpr int MOST_STAGED = USER_STAGED > ITEM_STAGED ? USER_STAGED : ITEM_STAGED;
// An odd multiple of 16, so that the two halves of the warp use different banks.
constexpr int STRIDE = (MOST_STAGED + 31) / 32 * 32 + 16;
// Wider rows come in smaller batches, so that a multiprocessor still has room for many warps.
constexpr int BATCH = STRIDE <= 80 ? 16 : STRIDE <= 176 ? 8 : STRIDE <= 336 ? 4 : STRIDE <= 656 ? 2 : 1;
constexpr int WINDOW = 2 * BATCH;

// Row numbers are below 2^31. This bit marks a row that will arrive by forwarding.
constexpr unsigned FORWARDED = 1u << 31;
// A place in the window without a rating gets the row `NO_RATING + lane`, which matches no other.
constexpr unsigned NO_RATING = 0u - WARP;

#ifdef __CUDA_ARCH__
__device__ inline int load_acquire(const int* address) {
    int value;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

__device__ inline void store_release(int* address, int value) {
    asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// The L2 cache is coherent, so this is safe even for a row that another warp still holds.
__device__ inline void prefetch(const float* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Copies from global to shared memory, which bypass the L1 cache. Before compute capability 8.0
// they are synchronous.
#if __CUDA_ARCH__ >= 800
__device__ inline void copy_4_floats(float* to, const float* from) {
    const unsigned shared_address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address), "l"(from));
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ inline void wait_for_all_but_the_last_commit() {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
}
#else
__device__ inline void copy_4_floats(float* to, const float* from) {
    *reinterpret_cast<float4*>(to) = __ldcg(reinterpret_cast<const float4*>(from));
}
__device__ inline void commit_copies() {}
__device__ inline void wait_for_all_but_the_last_commit() {}
#endif
#endif

struct Record {
    unsigned rows[2];  // of the user and of the item
    float rating;
};

// What happens to one row of one rating in the window.
struct alignas(16) Plan {
    float* destination;  // of the updated row: its next place in the window, or its stripe
    float rating;
    unsigned row;  // with the bit FORWARDED if it is not to be loaded
};

// A ring buffer of WINDOW ratings. The second index is the axis.
struct alignas(16) Window {
    float rows[WINDOW][2][STRIDE];
    Plan plans[WINDOW][2];
};

struct alignas(16) Range {
    i64 start, stop;
};

struct SubBlock {
    int wave, owned_stripe;
    Range records;

    __device__ int passed_stripe() const { return owned_stripe ^ wave; }
};

// A TiledBlock of memory.py.
struct Block {
    const unsigned* __restrict__ records;
    i64 n_ratings;
    const Range* __restrict__ sub_blocks;
    int n_stripes, owned_axis;

    // Return this warp's sub-block in `wave` for an owned stripe. After its last stripe comes its
    // first one in the next wave.
    __device__ SubBlock sub_block(int wave, int stripe) const {
        if (stripe >= n_stripes) ++wave, stripe = blockIdx.x;
        if (wave >= n_stripes) return {wave, stripe, {0, 0}};
        const int user_stripe = owned_axis ? stripe ^ wave : stripe;
        return {wave, stripe, sub_blocks[i64(wave) * n_stripes + user_stripe]};
    }

    __device__ SubBlock after(const SubBlock& last) const {
        return sub_block(last.wave, last.owned_stripe + gridDim.x);
    }

    // Return the record n, or a filler from `stop` on and in lanes beyond the window.
    __device__ Record record(i64 n, i64 stop) const {
        const unsigned filler = NO_RATING + threadIdx.x;
        if (n >= stop || threadIdx.x >= WINDOW) return {{filler, filler}, 0};
        return {{records[n], records[n_ratings + n]}, __uint_as_float(records[2 * n_ratings + n])};
    }
};

// ClipBounds of memory.py.
struct Bounds {
    float max_error, min_product, max_product;
};

// One lane's view of its warp's work. The lane t holds the record of the window's place t.
struct Lane {
    Window& window;
    float *users, *items;
    const int t = threadIdx.x, side = t / LANES, lane = t % LANES;
    const int scalars_at = side ? ITEM_STAGED : USER_STAGED;
    const int other_scalars_at = side ? USER_STAGED : ITEM_STAGED;
    const int stored_scalars_at = side ? ITEM_FLOATS : USER_FLOATS;
    const int gradient_at = side ? ITEM_GRADIENT : USER_GRADIENT;
    const int prior_at = side ? ITEM_PRIOR_MEAN : USER_PRIOR_MEAN;
    const bool has_gradient = GRADIENTS && gradient_at;
    const bool has_prior = PRIORS && (side ? ITEM_HAS_PRIOR : USER_HAS_PRIOR);

    __device__ Lane(Window& window, float* users, float* items)
        : window(window), users(users), items(items) {}

    __device__ float* address(int axis, unsigned row) const {
        return (axis ? items : users) + u64(row) * ((axis ? ITEM_FLOATS : USER_FLOATS) + LANES);
    }

    // Plan both rows of this lane's record. The window begins at the place `current`.
    __device__ void plan(const Record& record, int current) const {
        const int position = t ^ current;  // in the order of the ratings
#pragma unroll
        for (int axis = 0; axis < 2; ++axis) {
            const unsigned row = record.rows[axis];
            unsigned same = __match_any_sync(WHOLE_WARP, row);  // by place, and then by position
            if (current) same = (same >> BATCH | same << BATCH) & WHOLE_WARP >> (WARP - WINDOW);
            const unsigned later = same >> position >> 1, earlier = same & ((1u << position) - 1);
            float* const destination =
                later ? window.rows[(t + __ffs(later)) % WINDOW][axis] : address(axis, row);
            if (t < WINDOW)
                window.plans[t][axis] = {destination, record.rating, earlier ? row | FORWARDED : row};
        }
    }

    __device__ void copy_field(int place, unsigned row, int at) const {
#pragma unroll
        for (int first = 0; first < WIDTH; first += 4 * LANES) {
            const int n = first + 4 * lane;
            if (WIDTH % (4 * LANES) == 0 || n < WIDTH)
                copy_4_floats(window.rows[place][side] + at + n, address(side, row) + at + n);
        }
    }

    // Start to copy the rows of the batch that begins at the place `first`.
    __device__ void start_copies(int first) const {
        unsigned rows[BATCH];
#pragma unroll
        for (int n = 0; n < BATCH; ++n) rows[n] = window.plans[first + n][side].row;
#pragma unroll
        for (int n = 0; n < BATCH; ++n) {
            const bool is_loaded = rows[n] < FORWARDED;
            if (is_loaded) copy_field(first + n, rows[n], 0);
            if (has_gradient && is_loaded) copy_field(first + n, rows[n], gradient_at);
            // A prior mean never changes, so it is loaded every time instead of being forwarded.
            if (has_prior && rows[n] < NO_RATING)
                copy_field(first + n, rows[n] & ~FORWARDED, prior_at);
        }
        // Each lane takes the scalars of one row.
        const unsigned row = lane < BATCH ? window.plans[first + lane][side].row : FORWARDED;
        for (int n = 0; n < USED_SCALARS; n += 4)
            if (row < FORWARDED)
                copy_4_floats(window.rows[first + lane][side] + scalars_at + n,
                              address(side, row) + stored_scalars_at + n);
        commit_copies();
    }

    // Make the update of cpu/sgd.py for the rating at `place`. Return its error before clipping.
    __device__ float update(int place, const Bounds& bounds) const {
        const float *own = window.rows[place][side], *other = window.rows[place][side ^ 1];
        const Plan plan = window.plans[place][side];
        float factors[VECTORS ? VECTORS : 1], others[VECTORS ? VECTORS : 1];
#pragma unroll
        for (int v = 0; v < VECTORS; ++v)
            factors[v] = own[LANES * v + lane], others[v] = other[LANES * v + lane];
        const float* const scalars = own + scalars_at;
        const float bias = scalars[BIAS], bias_step = scalars[BIAS_STEP], step = scalars[STEP];
        const float bias_decay = negated(scalars[BIAS_DECAY]), decay = negated(scalars[DECAY]);
        const float scalar = scalars[lane];
        const float bias_deviation = has_prior ? minus(bias, scalars[BIAS_PRIOR_MEAN]) : bias;
        const float target = minus(plan.rating, plus(bias, other[other_scalars_at + BIAS]));

        float product = 0;  // by a butterfly reduction, in the order of cpu/simd.py
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) product = fused(factors[v], others[v], product);
#pragma unroll
        for (int distance = LANES / 2; distance; distance /= 2)
            product = plus(product, __shfl_xor_sync(WHOLE_WARP, product, distance));
        const float unclipped = minus(target, clip(product, bounds.min_product, bounds.max_product));
        const float error = clip(unclipped, negated(bounds.max_error), bounds.max_error);

        const float step_times_error = times(step, error);
        float gradients[VECTORS ? VECTORS : 1];
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            const int at = LANES * v + lane;
            const float deviation = has_prior ? minus(factors[v], own[prior_at + at]) : factors[v];
            factors[v] = fused(step_times_error, others[v], fused(decay, deviation, factors[v]));
            gradients[v] = has_gradient ? fused(error, others[v], own[gradient_at + at]) : 0;
        }
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            plan.destination[LANES * v + lane] = factors[v];
            if (has_gradient) plan.destination[gradient_at + LANES * v + lane] = gradients[v];
        }
        const float new_bias = fused(bias_step, error, fused(bias_decay, bias_deviation, bias));
        const int at = STAGED_WHOLE || __isShared(plan.destination) ? scalars_at : stored_scalars_at;
        if (lane < USED_SCALARS) plan.destination[at + lane] = lane == BIAS ? new_bias : scalar;
        return unclipped;
    }

    // Update the rows of one sub-block. `record` is this lane's among the first WINDOW of them.
    __device__ void run(const Block& block, Range records, Record record, const Bounds& bounds,
                        FixedSum& squared_errors) const {
        int current = 0;  // the place at which this batch begins: 0 or BATCH
        for (i64 first = records.start; first < records.stop; first += BATCH, current ^= BATCH) {
            // The lanes of this batch fetch the records of the batch after the next.
            const int position = t ^ current;
            const Record later =
                block.record(first + WINDOW + position, position < BATCH ? records.stop : 0);
            plan(record, current);
            __syncwarp();  // the plans are written
            if (first == records.start) start_copies(0);
            start_copies(current ^ BATCH);
            wait_for_all_but_the_last_commit();
            __syncwarp();  // every lane's copies of this batch have arrived

            const int count = records.stop - first < BATCH ? int(records.stop - first) : BATCH;
            float own_error = 0;  // the lane n keeps that of the n-th rating
#pragma unroll 4
            for (int n = 0; n < count; ++n) {
                const float error = update(current + n, bounds);
                own_error = t == n ? error : own_error;
                __syncwarp();  // the rows are forwarded
            }
            squared_errors.add(times(own_error, own_error));
            if (position < BATCH) record = later;
        }
    }

    __device__ void prefetch_row(int axis, const Record& record) const {
        const unsigned row = axis ? record.rows[1] : record.rows[0];
        for (int at = 0; row < FORWARDED && at < WIDTH + LANES; at += LANES)
            prefetch(address(axis, row) + at);
    }
};

// Spin until a stripe has finished the waves before `wave`. A wait that would never end stops the
// kernel, and so becomes an error on the host.
__device__ inline void wait_for(const int* waves_done, int wave, i64 max_spins) {
    for (i64 spins = 0; load_acquire(waves_done) != wave; ++spins) {
        if (spins > max_spins) __trap();
        __nanosleep(20);
    }
}

// Update `users` and `items` in place, and add the two halves of the sum of squared errors to
// `totals`. `waves_done` has a counter for each passed stripe, and starts as zeros.
//
// Every warp goes through the waves in order, and a cooperative launch keeps all warps running at
// once, so waiting cannot deadlock.
extern "C" __global__ void __launch_bounds__(WARP) sgd(
    const unsigned* __restrict__ records, i64 n_ratings, const Range* __restrict__ sub_blocks,
    i64 n_stripes, i64 owned_axis, int* waves_done, i64 max_spins, float* users, float* items,
    float max_error, float min_product, float max_product, u64* totals) {
    SHARED(Window, window);
    const Block block{records, n_ratings, sub_blocks, int(n_stripes), int(owned_axis)};
    const Bounds bounds{max_error, min_product, max_product};
    const Lane self(window, users, items);
    FixedSum squared_errors;

    // Sub-blocks are looked up two ahead, and their first records are fetched one ahead.
    SubBlock now = block.sub_block(0, blockIdx.x), next = block.after(now);
    Record record = block.record(now.records.start + self.t, now.records.stop);
    while (now.wave < block.n_stripes) {
        const SubBlock after_next = block.after(next);
        const Record next_record = block.record(next.records.start + self.t, next.records.stop);
        int* const counter = waves_done + now.passed_stripe();
        const int wave = now.wave;
        wait_for(counter, wave, max_spins);
        self.run(block, now.records, record, bounds, squared_errors);

        record = next_record, now = next, next = after_next;
        self.prefetch_row(1 - block.owned_axis, record);  // while the next stripe is handed over
        __syncwarp();  // every lane is done with the passed stripe
        if (self.t == 0) store_release(counter, wave + 1);
    }
    squared_errors.add_to(totals);
}
