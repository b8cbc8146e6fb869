// Kernels on the rows of a dense matrix, for the top-N model. A thread block takes a row at a time.
// gram.py and topk.py launch them.

#include "arithmetic.cuh"

// Some rows of the Gram matrix G = B'B, by Gustavson's row-wise sparse product (1978).
//
// B is the CSR matrix (indptr, items, data), with positive entries, and B' is (item_indptr, users,
// item_data). Row n of `out`, which starts as zeros, becomes the row `first_item + n` of G, without
// its diagonal. Users are added in ascending order, which gives the bits of cpu/gram.py. As there, an
// entry's last bit is set if one user alone made it.
extern "C" __global__ void __launch_bounds__(THREADS) cooccurrences(
    const int* item_indptr, const int* users, const float* item_data, const int* indptr,
    const int* items, const float* data, int first_item, int n_rows, int n_items, unsigned* out) {
    struct User {
        int start, stop;  // of their row of B
        float weight;
    };
    typedef User Batch[THREADS];
    SHARED(Batch, batch);

    for (int row = blockIdx.x; row < n_rows; row += gridDim.x) {
        unsigned* const sums = out + i64(row) * n_items;  // until the end, SIGN marks several users
        const int item = first_item + row, stop = item_indptr[item + 1];
        for (int first = item_indptr[item]; first < stop; first += THREADS) {
            const int count = stop - first < THREADS ? stop - first : THREADS;
            if (int(threadIdx.x) < count) {
                const int user = users[first + threadIdx.x];
                const float weight = item_data[first + threadIdx.x];
                batch[threadIdx.x] = {indptr[user], indptr[user + 1], weight};
            }
            __syncthreads();  // the batch is loaded
            for (int n = 0; n < count; ++n) {
                const User user = batch[n];
                for (int at = user.start + threadIdx.x; at < user.stop; at += THREADS) {
                    const unsigned old = sums[items[at]];
                    const float term = times(user.weight, data[at]);
                    const float sum = plus(__uint_as_float(old & ~SIGN), term);
                    sums[items[at]] = __float_as_uint(sum) | (old ? SIGN : 0);
                }
                __syncthreads();  // this user is added
            }
        }
        for (int column = threadIdx.x; column < n_items; column += THREADS) {
            const unsigned sum = column == item ? 0 : sums[column];
            sums[column] = sum ? (sum & ~SIGN & ~1u) | !(sum & SIGN) : 0;
        }
    }
}

// Turn each query's inner products into its scores, as topk.top_k defines them.
//
// Add `offsets`, and the query's row of the sparse product `weights @ matrix`. A column of `matrix`
// is a position in `items` and `scales`. Then give the items in the row of `seen` the score -inf.
extern "C" __global__ void __launch_bounds__(THREADS) finish_scores(
    float* scores, int n_rows, int n_items, const float* offsets, const i64* weights_indptr,
    const unsigned* weights_indices, const float* weights_data, const i64* matrix_indptr,
    const unsigned* matrix_indices, const float* matrix_data, const i64* items, const float* scales,
    const i64* seen_indptr, const unsigned* seen) {
    for (int row = blockIdx.x; row < n_rows; row += gridDim.x) {
        float* const own = scores + i64(row) * n_items;
        for (int item = threadIdx.x; item < n_items; item += THREADS) own[item] += offsets[item];
        __syncthreads();  // the offsets are added
        const i64 stop = weights_indptr[row + 1];
        for (i64 n = weights_indptr[row] + threadIdx.x / WARP; n < stop; n += THREADS / WARP) {
            const i64* const range = matrix_indptr + weights_indices[n];
            for (i64 at = range[0] + threadIdx.x % WARP; at < range[1]; at += WARP) {
                const unsigned column = matrix_indices[at];
                atomicAdd(own + items[column], weights_data[n] * matrix_data[at] * scales[column]);
            }
        }
        __syncthreads();  // the sparse term is added
        for (i64 n = seen_indptr[row] + threadIdx.x; n < seen_indptr[row + 1]; n += THREADS)
            own[seen[n]] = __uint_as_float(0xff800000u);
    }
}

// Return an integer that is greater for a greater float32 value and, among equal values, for a
// lower column.
__device__ inline u64 rank_key(unsigned value_bits, unsigned column) {
    const unsigned ordered = value_bits & SIGN ? ~value_bits : value_bits | SIGN;
    return u64(ordered) << 32 | ~column;
}

// Find the k largest float32 values of each row by radix selection, a byte of `rank_key` at a time.
// Their columns and values go to the rows of `columns` and `values`, in no particular order. k is
// at most n_columns.
extern "C" __global__ void __launch_bounds__(THREADS) largest(
    const unsigned* matrix, int n_rows, int n_columns, int k, int* columns, unsigned* values) {
    struct Counters {
        int histogram[256], found;
    };
    SHARED(Counters, counters);

    for (int row = blockIdx.x; row < n_rows; row += gridDim.x) {
        const unsigned* const entries = matrix + i64(row) * n_columns;
        // The k-th key begins with the `settled` bits of `threshold`. Of the keys that begin so,
        // `candidates` exist and `wanted` are among the k largest.
        u64 threshold = 0, settled = 0;
        for (int shift = 56, candidates = n_columns, wanted = k; candidates > wanted; shift -= 8) {
            for (int digit = threadIdx.x; digit < 256; digit += THREADS)
                counters.histogram[digit] = 0;
            __syncthreads();  // the histogram is cleared
            for (int column = threadIdx.x; column < n_columns; column += THREADS) {
                const u64 key = rank_key(entries[column], column);
                if ((key & settled) == threshold)
                    atomicAdd(counters.histogram + (key >> shift & 255), 1);
            }
            __syncthreads();  // the histogram is complete
            int digit = 255;
            while (counters.histogram[digit] < wanted) wanted -= counters.histogram[digit--];
            candidates = counters.histogram[digit];
            threshold |= u64(digit) << shift;
            settled |= u64(255) << shift;
            __syncthreads();  // the histogram is read
        }

        if (threadIdx.x == 0) counters.found = 0;
        __syncthreads();  // the count is cleared
        for (int column = threadIdx.x; column < n_columns; column += THREADS) {
            if (rank_key(entries[column], column) >= threshold) {
                const i64 at = i64(row) * k + atomicAdd(&counters.found, 1);
                columns[at] = column;
                values[at] = entries[column];
            }
        }
        __syncthreads();  // the row is finished
    }
}
