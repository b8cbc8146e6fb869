// Scores and their top-k selection. A thread block takes one tile of one query's row of scores. It
// keeps the tile in shared memory, so that the inner products are read once and never written.

#include "arithmetic.cuh"

// An integer that is greater for a greater float32 value and, among equal values, for a lower
// column. It is never 0.
__device__ inline u64 rank_key(float value, unsigned column) {
    const unsigned bits = __float_as_uint(value);
    return u64(bits & SIGN ? ~bits : bits | SIGN) << 32 | ~column;
}

struct Tile {
    float scores[TILE];
    u64 maxima[THREADS], floor;
    int histogram[256], found;
};

// Write the `rank_key`s of the k largest of a tile's `size` scores to `keys`, in no particular
// order. Its first column is `first`, and k is at most `size`.
__device__ inline void select_largest(Tile& tile, int size, unsigned first, int k, u64* keys) {
    // The k-th largest of the threads' maxima is a lower bound, which few other keys reach.
    u64 greatest = 0;
    for (int n = threadIdx.x; n < size; n += THREADS) {
        const u64 key = rank_key(tile.scores[n], first + n);
        greatest = key > greatest ? key : greatest;
    }
    tile.maxima[threadIdx.x] = greatest;
    if (threadIdx.x == 0) tile.floor = 0, tile.found = 0;
    __syncthreads();  // the maxima are known
    int n_greater = 0;
    for (int n = 0; n < THREADS; ++n) n_greater += tile.maxima[n] > greatest;
    if (greatest && n_greater == k - 1) tile.floor = greatest;
    __syncthreads();  // the bound is known
    const u64 floor = tile.floor;

    // Radix selection, a byte at a time. The k-th key begins with the `settled` bits of
    // `threshold`. Of the keys that begin so, `candidates` reach the bound and `wanted` are chosen.
    u64 threshold = 0, settled = 0;
    for (int shift = 56, candidates = size, wanted = k; candidates > wanted; shift -= 8) {
        for (int digit = threadIdx.x; digit < 256; digit += THREADS) tile.histogram[digit] = 0;
        __syncthreads();  // the histogram is cleared
        for (int n = threadIdx.x; greatest >= floor && n < size; n += THREADS) {
            const u64 key = rank_key(tile.scores[n], first + n);
            if (key >= floor && (key & settled) == threshold)
                atomicAdd(tile.histogram + (key >> shift & 255), 1);
        }
        __syncthreads();  // the histogram is complete
        int digit = 255;
        while (tile.histogram[digit] < wanted) wanted -= tile.histogram[digit--];
        candidates = tile.histogram[digit];
        threshold |= u64(digit) << shift;
        settled |= u64(255) << shift;
        __syncthreads();  // the histogram is read
    }
    for (int n = threadIdx.x; greatest >= floor && n < size; n += THREADS) {
        const u64 key = rank_key(tile.scores[n], first + n);
        if (key >= floor && key >= threshold) keys[atomicAdd(&tile.found, 1)] = key;
    }
}

// Turn each query's `products` into its scores, as topk.py defines them, and select the k best of
// each tile. `keys` has the shape (n_rows, n_tiles, k), and starts as zeros.
extern "C" __global__ void __launch_bounds__(THREADS) best_of_tiles(
    const float* products, i64 n_rows, i64 n_items, float max_product, const float* offsets,
    const i64* weights_indptr, const unsigned* weights_indices, const float* weights_data,
    const i64* matrix_indptr, const unsigned* matrix_indices, const float* matrix_data,
    const i64* seen_indptr, const unsigned* seen, const i64* bars_indptr, const unsigned* bars,
    const i64* values_indptr, const unsigned* values, int k, u64* keys) {
    SHARED(Tile, tile);
    const float never = __uint_as_float(0xff800000u);  // -inf
    const i64 n_tiles = (n_items + TILE - 1) / TILE;

    for (i64 block = blockIdx.x; block < n_rows * n_tiles; block += gridDim.x) {
        const i64 row = block / n_tiles, first = block % n_tiles * TILE;
        const unsigned size = n_items - first < TILE ? n_items - first : TILE;
        const i64 first_bar = bars_indptr[row], last_bar = bars_indptr[row + 1];
        for (unsigned n = threadIdx.x; n < size; n += THREADS) {
            const i64 item = first + n;
            float score = products[row * n_items + item];
            if (max_product < -never) score = clip(score, 0.0f, max_product);
            score = plus(score, offsets[item]);
            for (i64 bar = first_bar; bar < last_bar; ++bar)
                for (i64 at = values_indptr[item]; at < values_indptr[item + 1]; ++at)
                    if (values[at] == bars[bar]) score = never;
            tile.scores[n] = score;
        }
        __syncthreads();  // the dense terms are added

        // A warp takes one row of the matrix. For a column before the tile, `n` wraps around.
        const i64 stop = weights_indptr[row + 1];
        for (i64 w = weights_indptr[row] + threadIdx.x / WARP; w < stop; w += THREADS / WARP) {
            const float weight = weights_data[w];
            const i64* const range = matrix_indptr + weights_indices[w];
            for (i64 at = range[0] + threadIdx.x % WARP; weight && at < range[1]; at += WARP) {
                const unsigned n = matrix_indices[at] - unsigned(first);
                if (n < size) atomicAdd(tile.scores + n, weight * matrix_data[at]);
            }
        }
        __syncthreads();  // the sparse term is added
        for (i64 at = seen_indptr[row] + threadIdx.x; at < seen_indptr[row + 1]; at += THREADS) {
            const unsigned n = seen[at] - unsigned(first);
            if (n < size) tile.scores[n] = never;
        }
        __syncthreads();  // the seen items are left out
        select_largest(tile, size, first, k < int(size) ? k : size, keys + block * k);
        __syncthreads();  // the tile is finished
    }
}
