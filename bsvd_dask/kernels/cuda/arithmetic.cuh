// float32 arithmetic in CUDA that rounds exactly as the CPU's does, subnormal numbers included.
//
// Code under `#ifdef __CUDA_ARCH__`, here and in sweep.cuh, is what a host compiler cannot read.
// tests/emulator/lanes.h defines the same names for the host.

typedef long long i64;
typedef unsigned long long u64;

#ifdef __CUDA_ARCH__
// Declare a variable in the thread block's shared memory.
#define SHARED(Type, name) __shared__ Type name

// A cast would flush a subnormal number to zero.
__device__ inline double to_double(float value) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
}
#endif

// CuPy compiles with -ftz=true, which flushes subnormal numbers to zero in every operation except
// this intrinsic. Each of these rounds once, exactly as the plain operation does on a CPU.
__device__ inline float fused(float a, float b, float c) { return __fmaf_ieee_rn(a, b, c); }
__device__ inline float plus(float a, float b) { return fused(a, 1.0f, b); }
__device__ inline float minus(float a, float b) { return fused(b, -1.0f, a); }
__device__ inline float times(float a, float b) { return fused(a, b, -0.0f); }
__device__ inline float negated(float a) { return times(a, -1.0f); }

// a < b, read from the bits of b - a, because a comparison would flush subnormals. False for NaN.
__device__ inline bool less(float a, float b) {
    return __float_as_uint(minus(b, a)) - 1u < 0x7f800000u;
}

__device__ inline float clip(float value, float low, float high) {
    value = less(value, high) ? value : high;
    return less(low, value) ? value : low;
}
