// The histogram behind sorting.py. CuPy's own `bincount` would first search the keys for their
// range.

#include "arithmetic.cuh"

// Count each key in `counts`, unless it is `size` or more.
extern "C" __global__ void __launch_bounds__(THREADS) bincount(
    const unsigned* keys, i64 n_keys, u64* counts, i64 size) {
    FOR_EACH(n, n_keys) {
        if (keys[n] < size) atomicAdd(counts + keys[n], u64(1));
    }
}
