// spmm.spmm_block in CUDA: for each rating, `out[row] += dense[column]`, in the CPU's order.
// Rows have WIDTH floats, of which lane n holds n, n + 16, ...

#include "sweep.cuh"

constexpr int VECTORS = WIDTH / LANES;

struct Vector {
    float values[VECTORS];
};

struct Matrix {
    float* rows;

    __device__ float* start(unsigned row) const { return rows + u64(row) * WIDTH; }
    __device__ void prefetch(unsigned row) const {
        prefetch_bytes<WIDTH * sizeof(float)>(start(row));
    }

    __device__ Vector read(unsigned row) const {
        Vector vector;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) vector.values[v] = start(row)[v * LANES + threadIdx.x];
        return vector;
    }
};

struct Sums : Matrix {
    typedef Vector State;
    typedef Nothing Constants;

    __device__ Vector load(unsigned row) const { return read(row); }
    __device__ Nothing constants(unsigned) const { return {}; }
    __device__ void store(unsigned row, const Vector& vector) const {
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) start(row)[v * LANES + threadIdx.x] = vector.values[v];
    }
};

struct Terms : Matrix {
    typedef Nothing State;
    typedef Vector Constants;

    __device__ Nothing load(unsigned) const { return {}; }
    __device__ Vector constants(unsigned row) const { return read(row); }
    __device__ void store(unsigned, Nothing) const {}
};

// `out` belongs to the side `axis`.
extern "C" __global__ void __launch_bounds__(LANES) spmm(
    const unsigned* records, i64 n_ratings, const i64* sub_blocks, int n_stripes, int owned_axis,
    int* waves_done, int axis, float* out, float* dense) {
    const auto add = [](Vector& sum, Nothing, Nothing, const Vector& term, float) {
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) sum.values[v] = plus(term.values[v], sum.values[v]);
    };
    const Block block{records, n_ratings, sub_blocks, n_stripes, owned_axis, waves_done};
    sweep(block, axis, Sums{{out}}, Terms{{dense}}, add);
}
