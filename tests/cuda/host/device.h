// What NVRTC predefines, for the host. threads.cpp runs a block's threads.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct Coordinates {
    unsigned x;
};

#define ONE(name) \
    float name##f(float); \
    double name(double);

extern "C" {
extern Coordinates threadIdx, blockIdx;
void __syncthreads();
void swap_in_warp(void* value, int bytes, int distance);

ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(log2) ONE(log10) ONE(sqrt) ONE(fabs)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh)
ONE(floor) ONE(ceil) ONE(rint)
float atan2f(float, float), powf(float, float), fmaf(float, float, float);
double atan2(double, double), pow(double, double), fma(double, double, double);
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    swap_in_warp(&value, sizeof value, distance);
    return value;
}

// Threads change over only at barriers, so this is atomic.
template <typename T> void atomicAdd(T* place, T value) { *place += value; }

inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
