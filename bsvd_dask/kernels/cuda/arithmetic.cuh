// float32 arithmetic in CUDA that rounds exactly as the CPU's does, subnormal numbers included, and
// what else every kernel needs.
//
// Code under `#ifdef __CUDA_ARCH__`, here and in sgd.cu, is what a host compiler cannot read.
// tests/emulator/lanes.h defines the same names for the host.

typedef long long i64;
typedef unsigned long long u64;

constexpr unsigned SIGN = 1u << 31;

// CuPy compiles with -ftz=true, which flushes subnormal numbers to zero in every operation except
// this intrinsic and inline PTX. Each of these rounds once, as the plain operation does on a CPU.
__device__ inline float fused(float a, float b, float c) { return __fmaf_ieee_rn(a, b, c); }
__device__ inline float plus(float a, float b) { return fused(a, 1.0f, b); }
__device__ inline float minus(float a, float b) { return fused(b, -1.0f, a); }
__device__ inline float times(float a, float b) { return fused(a, b, -0.0f); }
__device__ inline float negated(float a) { return __uint_as_float(__float_as_uint(a) ^ SIGN); }

#ifdef __CUDA_ARCH__
// Declare a variable in the thread block's shared memory.
#define SHARED(Type, name) __shared__ Type name

__device__ inline float divided(float a, float b) {
    asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// NaN becomes `high`.
__device__ inline float clip(float value, float low, float high) {
    asm("min.f32 %0, %0, %1; max.f32 %0, %0, %2;" : "+f"(value) : "f"(high), "f"(low));
    return value;
}

__device__ inline double to_double(float value) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
}
#endif

// A grid-stride loop, in which the launch's threads share the values from 0 to `count` - 1.
#define FOR_EACH(n, count) \
    for (i64 n = i64(blockIdx.x) * THREADS + threadIdx.x; n < (count); n += i64(gridDim.x) * THREADS)

// A fixed-point sum in two halves, as in cpu/fixed_point.py. Integers add up alike in any order.
struct FixedSum {
    u64 high = 0, low = 0;

    __device__ void add(float value) {
        const u64 term = u64(fminf(times(value, FIXED_POINT_ONE), FIXED_POINT_MAX));
        high += term >> 32;
        low += term & 0xffffffffu;
    }

    __device__ void add_to(u64* totals) const {
        atomicAdd(totals, high);
        atomicAdd(totals + 1, low);
    }
};
