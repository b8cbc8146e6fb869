// One pass over a block of ratings on DSGD's schedule (Gemulla and others 2011), in CUDA. Every
// user and item meets its ratings in the CPU's order, so sums and updates have the CPU's bits.
//
// A "group" is a thread block of 16 threads, or lanes, which works on one rating at a time. Each
// lane holds its own part of a row, so within a group no lane reads what another has written.
//
// The block has S x S sub-blocks (kernels/threads.py). Each group *owns* some stripes of the side
// with fewer rows, whose rows have the most ratings. The other side's stripes are *passed* from
// group to group between waves. The busiest row's updates follow one another, so a pass takes as
// long as that chain. Three things keep memory latency out of it:
//
// - Owned rows stay in shared memory for the whole pass.
// - The next rating's other row is loaded into registers while this rating is computed, and those
//   of later ratings are prefetched into the L2 cache.
// - Passing a stripe on costs one release and one acquire.
//
// A kernel describes each side's rows by a type with these members. All act on this lane's part.
//
//     State, Constants                 what an update changes, and what it only reads
//     State load(row)                  void store(row, State)
//     Constants constants(row)         void prefetch(row)

#include "arithmetic.cuh"

constexpr unsigned GROUP = (1u << LANES) - 1;  // the mask of a group's lanes
constexpr int SECTOR = 32;                     // bytes: the unit in which a GPU's caches load

struct Nothing {};  // the State or the Constants of a side that has none

#ifdef __CUDA_ARCH__
// The L2 cache is coherent, so this is safe even for a row that another group still holds.
__device__ inline void prefetch_sector(const void* address) {
    asm volatile("prefetch.L2 [%0];" ::"l"(address));
}

__device__ inline int load_relaxed(const int* address) {
    int value;
    asm volatile("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

__device__ inline int load_acquire(const int* address) {
    int value;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

__device__ inline void store_release(int* address, int value) {
    asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
#endif

template <int BYTES>
__device__ inline void prefetch_bytes(const void* start) {
#pragma unroll
    for (int n = 0; n < BYTES; n += SECTOR) prefetch_sector(static_cast<const char*>(start) + n);
}

// Spin until a stripe has finished the waves before `wave`. Only the last read is an acquire,
// because each acquire empties the L1 cache, which neighbouring groups share.
__device__ inline void wait_for(const int* waves_done, int wave) {
    while (load_relaxed(waves_done) != wave) __nanosleep(32);
    load_acquire(waves_done);
}

// Record that a stripe has finished `wave`. The barrier puts all lanes' writes before the release.
__device__ inline void pass_on(int* waves_done, int wave) {
    __syncwarp(GROUP);
    if (threadIdx.x == 0) store_release(waves_done, wave + 1);
}

struct Record {
    unsigned owned, passed;  // the two rows
    float rating;

    // Return the record that `lane` holds.
    __device__ Record of_lane(int lane) const {
        return {__shfl_sync(GROUP, owned, lane), __shfl_sync(GROUP, passed, lane),
                __shfl_sync(GROUP, rating, lane)};
    }
};

// A TiledBlock of memory.py. Every kernel that sweeps begins with these fields as its parameters.
struct Block {
    const unsigned* __restrict__ records;
    i64 n_ratings;
    const i64* __restrict__ sub_blocks;
    int n_stripes;
    int owned_axis;   // 0 for the users, 1 for the items
    int* waves_done;  // for each passed stripe; starts as zeros

    __device__ Record record(i64 n) const {
        return {records[owned_axis * n_ratings + n], records[(1 - owned_axis) * n_ratings + n],
                __uint_as_float(records[2 * n_ratings + n])};
    }

    // Give each lane one record, from `first` on. From `stop` on, the one before it is repeated.
    __device__ Record batch(i64 first, i64 stop) const {
        return record(first + threadIdx.x < stop ? first + threadIdx.x : stop - 1);
    }
};

// A direct-mapped write-back cache of one side's rows. A stripe's rows are consecutive, so it never
// evicts one if the stripe has at most ROWS of them. CACHE_BYTES comes from cuda_source.py.
template <class Side>
struct RowCache {
    static constexpr unsigned EMPTY = ~0u;
    struct Entry {
        typename Side::State state;
        unsigned row;
    };
    static constexpr unsigned FITTING = CACHE_BYTES / (LANES * sizeof(Entry));
    static constexpr unsigned ROWS = FITTING ? FITTING : 1;

    Entry entries[ROWS][LANES];

    __device__ void clear() {
        for (auto& lanes : entries) lanes[threadIdx.x].row = EMPTY;
    }

    __device__ typename Side::State load(const Side& side, unsigned row) const {
        const Entry entry = entries[row % ROWS][threadIdx.x];
        if (entry.row == row) return entry.state;
        if (entry.row != EMPTY) side.store(entry.row, entry.state);
        return side.load(row);
    }

    // Each `load` must be followed by a `store` of the same row.
    __device__ void store(unsigned row, const typename Side::State& state) {
        entries[row % ROWS][threadIdx.x] = {state, row};
    }

    __device__ void write_back(const Side& side) const {
        for (auto& lanes : entries) {
            const Entry entry = lanes[threadIdx.x];
            if (entry.row != EMPTY) side.store(entry.row, entry.state);
        }
    }
};

// All that one update needs from global memory.
template <class Owned, class Passed>
struct Operands {
    Record record;
    typename Owned::Constants owned_constants;
    typename Passed::Constants passed_constants;
    typename Passed::State passed;

    __device__ static Operands load(const Owned& owned, const Passed& passed, Record record) {
        return {record, owned.constants(record.owned), passed.constants(record.passed),
                passed.load(record.passed)};
    }
};

// Update the rows of the records from `start` to `stop`, once `wait()` has returned.
template <class Owned, class Passed, class Wait, class Update>
__device__ inline void run_sub_block(const Block& block, i64 start, i64 stop, const Owned& owned,
                                     const Passed& passed, RowCache<Owned>& cache, Wait wait,
                                     Update& update) {
    typedef Operands<Owned, Passed> Loaded;
    const auto prefetch = [&](Record record) {
        owned.prefetch(record.owned);
        passed.prefetch(record.passed);
    };
    const Record first_record = block.record(start);
    Record following = block.batch(start + 1, stop);  // lane n has the record after `first + n`
    prefetch(first_record);
    prefetch(following);
    wait();

    Loaded next = Loaded::load(owned, passed, first_record);
    for (i64 first = start; first < stop; first += LANES) {
        const Record later = block.batch(first + 1 + LANES, stop);
        const int count = stop - first < LANES ? int(stop - first) : LANES;
        for (int n = 0; n < count; ++n) {
            Loaded now = next;
            next = Loaded::load(owned, passed, following.of_lane(n));
            if (n == LANES / 2) prefetch(later);  // by now, those records have arrived

            typename Owned::State state = cache.load(owned, now.record.owned);
            update(state, now.owned_constants, now.passed, now.passed_constants, now.record.rating);
            cache.store(now.record.owned, state);
            passed.store(now.record.passed, now.passed);
            // If the next rating has the same row, that was loaded before this update.
            if (next.record.passed == now.record.passed) next.passed = now.passed;
        }
        following = later;
    }
}

// Every group goes through the waves in order, and a cooperative launch keeps all groups running at
// once, so waiting cannot deadlock.
template <class Owned, class Passed, class Update>
__device__ inline void run_waves(const Block& block, const Owned& owned, const Passed& passed,
                                 RowCache<Owned>& cache, Update update) {
    cache.clear();
    for (int wave = 0; wave < block.n_stripes; ++wave) {
        for (int stripe = blockIdx.x; stripe < block.n_stripes; stripe += gridDim.x) {
            const int passed_stripe = stripe ^ wave;
            const int user_stripe = block.owned_axis == 0 ? stripe : passed_stripe;
            const i64* range = block.sub_blocks + 2 * (i64(wave) * block.n_stripes + user_stripe);
            const auto wait = [&] { wait_for(block.waves_done + passed_stripe, wave); };
            if (range[0] < range[1])
                run_sub_block(block, range[0], range[1], owned, passed, cache, wait, update);
            else
                wait();
            pass_on(block.waves_done + passed_stripe, wave);
        }
    }
    cache.write_back(owned);
}

// For each rating, call `update(first state, its constants, second state, its constants, rating)`.
// `first` has the rows of the side `first_axis`.
template <class First, class Second, class Update>
__device__ inline void sweep(const Block& block, int first_axis, const First& first,
                             const Second& second, Update update) {
    union Caches {
        RowCache<First> of_first;
        RowCache<Second> of_second;
    };
    SHARED(Caches, caches);
    if (block.owned_axis == first_axis) {
        run_waves(block, first, second, caches.of_first, update);
    } else {
        run_waves(block, second, first, caches.of_second,
                  [&](auto& owned, auto& owned_constants, auto& passed, auto& passed_constants,
                      float rating) {
                      update(passed, passed_constants, owned, owned_constants, rating);
                  });
    }
}
