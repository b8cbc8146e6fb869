// The sums of cpu/baseline.py, with the CPU's order and float64 arithmetic. source.py passes the
// columns of a baseline's table as macros.

#include "arithmetic.cuh"

constexpr int N_SUMS = 4;
static_assert(LOO_SUM == TARGET_SUM + 1 && LOO_SQUARES == TARGET_SUM + 2 &&
                  ERROR_SQUARES == TARGET_SUM + 3,
              "the sums are consecutive");

// Add the ratings of a CSR matrix to the four sums of each row of `own`. A thread block is one warp,
// and takes a row at a time. Its lanes compute the terms of 32 ratings at once. The first four lanes
// then each add one kind of term to their sum, in the order of the ratings.
extern "C" __global__ void __launch_bounds__(WARP) residual_sums(
    const i64* __restrict__ indptr, const unsigned* __restrict__ indices,
    const float* __restrict__ ratings, i64 n_rows, double mean, double* own, const double* other) {
    typedef double Terms[WARP][N_SUMS];
    SHARED(Terms, terms);
    const int lane = threadIdx.x;
    for (i64 row = blockIdx.x; row < n_rows; row += gridDim.x) {
        double* const columns = own + row * N_COLUMNS;
        const double bias = columns[BIAS];
        double sum = lane < N_SUMS ? columns[TARGET_SUM + lane] : 0.0;
        for (i64 first = indptr[row], stop = indptr[row + 1]; first < stop; first += WARP) {
            const int count = stop - first < WARP ? int(stop - first) : WARP;
            if (lane < count) {
                const double* const fixed = other + u64(indices[first + lane]) * N_COLUMNS;
                const double uncentred_target = to_double(ratings[first + lane]) - fixed[BIAS];
                const double error = uncentred_target - mean - bias;
                const double loo_target = bias + error * fixed[INFLATION];
                terms[lane][0] = uncentred_target;
                terms[lane][1] = loo_target;
                terms[lane][2] = loo_target * loo_target;
                terms[lane][3] = error * error;
            }
            __syncwarp();  // the terms are written
            for (int n = 0; n < count && lane < N_SUMS; ++n) sum += terms[n][lane];
            __syncwarp();  // the terms are added
        }
        if (lane < N_SUMS) columns[TARGET_SUM + lane] = sum;
    }
}

// The terms are whole numbers, so the order of the atomic additions changes no bit.
extern "C" __global__ void __launch_bounds__(THREADS) leave_one_out_sums(
    const double* table, i64 n_rows, double unit, double* sums) {
    FOR_EACH(row, n_rows) {
        const double* const columns = table + row * N_COLUMNS;
        const double n = columns[COUNT], total = columns[LOO_SUM], squares = columns[LOO_SQUARES];
        const double n_others = n > 1 ? n - 1 : 1;
        const double cross_products = (total * total - squares) / n_others;
        const double mean_squares = ((n - 2) * total * total + squares) / (n_others * n_others);
        double* const out = sums + N_SUMS * i64(columns[COUNT_RANK]);
        atomicAdd(out, rint(squares * unit));
        atomicAdd(out + 1, rint(cross_products * unit));
        atomicAdd(out + 2, rint(mean_squares * unit));
        atomicAdd(out + 3, rint(columns[ERROR_SQUARES] * unit));
    }
}
