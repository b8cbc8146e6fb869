// baseline.add_residual_sums in CUDA, with the CPU's order and float64 arithmetic.
//
// cuda_source.py passes the columns of baseline.py as macros. The four sums are consecutive
// columns from TARGET_SUM on, and lane n keeps the n-th of them.

#include "sweep.cuh"

static_assert(LOO_SUM == TARGET_SUM + 1 && LOO_SQUARES == TARGET_SUM + 2 &&
                  ERROR_SQUARES == TARGET_SUM + 3,
              "the sums are consecutive");
constexpr int N_SUMS = 4;

struct Table {
    double* rows;

    __device__ double* start(unsigned row) const { return rows + u64(row) * N_COLUMNS; }
    __device__ void prefetch(unsigned row) const {
        prefetch_bytes<N_COLUMNS * sizeof(double)>(start(row));
    }
};

// The side whose turn it is.
struct Summed : Table {
    typedef double State;      // this lane's sum
    typedef double Constants;  // the bias

    __device__ double constants(unsigned row) const { return start(row)[BIAS]; }
    __device__ double load(unsigned row) const {
        return threadIdx.x < N_SUMS ? start(row)[TARGET_SUM + threadIdx.x] : 0.0;
    }
    __device__ void store(unsigned row, double sum) const {
        if (threadIdx.x < N_SUMS) start(row)[TARGET_SUM + threadIdx.x] = sum;
    }
};

// The side that is held fixed.
struct Fixed : Table {
    typedef Nothing State;
    struct Constants {
        double bias, inflation;
    };

    __device__ Constants constants(unsigned row) const {
        return {start(row)[BIAS], start(row)[INFLATION]};
    }
    __device__ Nothing load(unsigned) const { return {}; }
    __device__ void store(unsigned, Nothing) const {}
};

// `own` belongs to the side `axis`.
extern "C" __global__ void __launch_bounds__(LANES) residual_sums(
    const unsigned* records, i64 n_ratings, const i64* sub_blocks, int n_stripes, int owned_axis,
    int* waves_done, int axis, double* own, double* other, double mean) {
    const auto add = [=](double& sum, double bias, Nothing, Fixed::Constants fixed, float rating) {
        const double uncentred_target = to_double(rating) - fixed.bias;
        const double error = uncentred_target - mean - bias;
        const double loo_target = bias + error * fixed.inflation;
        // Selections, because branches would make the lanes run one after another.
        const int column = TARGET_SUM + threadIdx.x;
        const double root = column == LOO_SQUARES ? loo_target : error;
        const double plain = column == TARGET_SUM ? uncentred_target : loo_target;
        sum += column < LOO_SQUARES ? plain : root * root;
    };
    const Block block{records, n_ratings, sub_blocks, n_stripes, owned_axis, waves_done};
    sweep(block, axis, Summed{{own}}, Fixed{{other}}, add);
}
