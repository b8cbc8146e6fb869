// The kernels of gram.py. B is the CSR matrix (indptr, items, data), with a row for each user.

#include "arithmetic.cuh"

// Draw and scale the entries that `_sample_rows` of cpu/gram.py does. A thread takes one row.
extern "C" __global__ void __launch_bounds__(THREADS) sample_rows(
    const i64* indptr, const unsigned* items, const float* data, i64 n_rows, i64 first_key,
    const float* row_scales, const float* column_scales, const i64* out_indptr,
    unsigned* out_items, float* out_data) {
    FOR_EACH(row, n_rows) {
        const i64 first = indptr[row], stop = indptr[row + 1];
        i64 at = out_indptr[row], wanted = out_indptr[row + 1] - at, left = 0;
        for (i64 n = first; n < stop; ++n) left += data[n] != 0;
        u64 state = (u64(first_key) + row) << 32;
        for (i64 n = first; wanted && n < stop; ++n) {
            if (data[n] == 0) continue;
            u64 lot = state += GOLDEN_GAMMA;
            lot = (lot ^ lot >> 30) * 0xBF58476D1CE4E5B9ull;
            lot = (lot ^ lot >> 27) * 0x94D049BB133111EBull;
            if (i64(lot >> 32) * left-- >> 32 >= wanted) continue;
            out_items[at] = items[n];
            out_data[at++] = times(times(data[n], row_scales[row]), column_scales[items[n]]);
            --wanted;
        }
    }
}

// `out += B'(B table)`. A thread takes one user and one column of the table. The sums are float64,
// so that the order in which the users arrive hardly shows.
extern "C" __global__ void __launch_bounds__(THREADS) gram_product(
    const i64* indptr, const unsigned* items, const float* data, i64 n_rows, i64 width,
    const float* __restrict__ table, double* out) {
    FOR_EACH(element, n_rows * width) {
        const i64 row = element / width, column = element % width, stop = indptr[row + 1];
        float sum = 0;
        for (i64 n = indptr[row]; n < stop; ++n)
            sum = fused(data[n], table[items[n] * width + column], sum);
        for (i64 n = indptr[row]; n < stop; ++n)
            atomicAdd(out + items[n] * width + column, to_double(times(data[n], sum)));
    }
}

// The entries `(rows[n], columns[n])` of the product of B and the CSR matrix `right`.
extern "C" __global__ void __launch_bounds__(THREADS) sampled_product(
    const i64* indptr, const unsigned* items, const float* data, const i64* right_indptr,
    const unsigned* right_indices, const float* right_data, const unsigned* rows,
    const unsigned* columns, i64 n_entries, float* out) {
    FOR_EACH(entry, n_entries) {
        const unsigned column = columns[entry];
        float sum = 0;
        for (i64 n = indptr[rows[entry]]; n < indptr[rows[entry] + 1]; ++n) {
            const i64 stop = right_indptr[items[n] + 1];
            i64 low = right_indptr[items[n]];
            for (i64 high = stop; low < high;) {
                const i64 middle = (low + high) / 2;
                if (right_indices[middle] < column) low = middle + 1;
                else high = middle;
            }
            if (low < stop && right_indices[low] == column) sum = fused(data[n], right_data[low], sum);
        }
        out[entry] = sum;
    }
}

// Some rows of the Gram matrix G = B'B, by Gustavson's row-wise sparse product (1978). A thread
// block takes one row at a time.
//
// B's entries are positive, and (item_indptr, users, item_data) are the rows `own_items` of B'. Row
// n of `out`, which starts as zeros, becomes the row `own_items[n]` of G, without its diagonal. Users
// are added in ascending order, which gives the bits of cpu/gram.py. As there, an entry's last bit is
// set if one user alone made it. `earlier` has k packed entries for each row, from the panels before B.
extern "C" __global__ void __launch_bounds__(THREADS, 8) cooccurrences(
    const i64* item_indptr, const unsigned* users, const float* item_data, const i64* own_items,
    i64 n_rows, const i64* indptr, const unsigned* items, const float* data, i64 n_items,
    const u64* earlier, i64 k, unsigned* out) {
    struct User {
        int start, stop;  // of their row of B, which a task keeps far below 2^31 entries
        float weight;
    };
    typedef User Batch[THREADS];
    SHARED(Batch, batch);

    for (i64 row = blockIdx.x; row < n_rows; row += gridDim.x) {
        unsigned* const sums = out + row * n_items;  // until the end, SIGN marks several users
        const i64 item = own_items[row], stop = item_indptr[row + 1];
        for (i64 first = item_indptr[row]; first < stop; first += THREADS) {
            const int count = stop - first < THREADS ? stop - first : THREADS;
            if (int(threadIdx.x) < count) {
                const unsigned user = users[first + threadIdx.x];
                const float weight = item_data[first + threadIdx.x];
                batch[threadIdx.x] = {int(indptr[user]), int(indptr[user + 1]), weight};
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
        for (i64 column = threadIdx.x; column < n_items; column += THREADS) {
            const unsigned sum = column == item ? 0 : sums[column];
            sums[column] = sum ? (sum & ~SIGN & ~1u) | !(sum & SIGN) : 0;
        }
        __syncthreads();  // the row is marked
        for (i64 n = row * k + threadIdx.x; n < (row + 1) * k; n += THREADS)
            if (~earlier[n]) sums[earlier[n] >> 32] = unsigned(earlier[n]);
    }
}
