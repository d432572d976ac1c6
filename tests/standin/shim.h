// Included ahead of a .cu file, so that g++ can compile it for the stand-in driver.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <string.h>

#include <tuple>
#include <type_traits>

#include "driver/hooks.h"

#undef __global__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __noinline__
// g++ does not instrument a struct that a call takes or returns, so no calls are left.
#define __global__ __attribute__((flatten))
#define __shared__ thread_local
#define __launch_bounds__(...)  // Enforced from the real cubin.
#define __grid_constant__
#define __noinline__

#define threadIdx standin_thread_index()
#define blockIdx standin_block_index()
#define blockDim standin_block_shape()
#define gridDim standin_grid_shape()
constexpr int warpSize = 32;

namespace standin {

#define STANDIN_UNCHECKED __attribute__((no_sanitize("thread"), noinline))

template <class To, class From>
To same_bits(From value) {
    return __builtin_bit_cast(To, value);
}

template <class T>
T shuffle(unsigned mask, T value, int source_lane) {
    using Bits = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
    return same_bits<T>(Bits(standin_shuffle(mask, same_bits<Bits>(value), source_lane)));
}

// Fibers are never preempted, so this is atomic as it stands.
template <class T, class Change>
STANDIN_UNCHECKED T update(T *address, Change change) {
    standin_check_atomic(address, sizeof(T));
    T old = *address;
    *address = change(old);
    return old;
}

template <class T>
STANDIN_UNCHECKED T next_parameter(const char *buffer, size_t &offset) {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T);
    T value;
    memcpy(static_cast<void *>(&value), buffer + offset, sizeof value);
    offset += sizeof value;
    return value;
}

template <class... Parameters>
STANDIN_UNCHECKED void call(void (*kernel)(Parameters...), const char *buffer) {
    size_t offset = 0;
    // Braces fix the order of evaluation.
    std::tuple<Parameters...> arguments{next_parameter<Parameters>(buffer, offset)...};
    std::apply(kernel, arguments);
}

}  // namespace standin

#define STANDIN_EXPORT extern "C" __attribute__((visibility("default")))
#define STANDIN_KERNEL(name) \
    STANDIN_EXPORT void standin_run_##name(const char *buffer) { standin::call(name, buffer); }

extern "C" thread_local char standin_dynamic_shared[];
STANDIN_EXPORT void *standin_locate_dynamic_shared() { return standin_dynamic_shared; }

// Barriers and shuffles.

#define __syncthreads() void(standin_barrier(__LINE__, false))
#define __syncthreads_count(predicate) standin_barrier(__LINE__, predicate)
#define __syncthreads_or(predicate) int(standin_barrier(__LINE__, predicate) != 0)
#define __syncthreads_and(predicate) int(standin_barrier(__LINE__, !(predicate)) == 0)

inline void __syncwarp(unsigned mask = ~0u) { standin_sync_warp(mask); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return standin::shuffle(mask, value, (standin_lane() & -width) + (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
    int lane = standin_lane(), source = lane ^ (flipped & 31);
    return standin::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
    int lane = standin_lane(), source = lane + distance;
    return standin::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

// Memory.

template <class T>
T __ldg(const T *address) {
    return *address;
}

template <class T>
T atomicAdd(T *address, std::common_type_t<T> value) {
    return standin::update(address, [=](T old) { return old + value; });
}

template <class T>
T atomicOr(T *address, std::common_type_t<T> value) {
    return standin::update(address, [=](T old) { return old | value; });
}

// The copy happens at once, and in place of the toolkit's header.
#define _CUDA_PIPELINE_PRIMITIVES_H_
inline void __pipeline_memcpy_async(void *shared, const void *global, size_t) {
    *static_cast<uint4 *>(shared) = *static_cast<const uint4 *>(global);
}
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(size_t) {}

// Arithmetic. The fast intrinsics keep the weaknesses that NVIDIA documents for them.

// The product's rounding makes the error grow with |x|.
#define __expf(x) exp2f(float(x) * 1.44269504f)

// Near 1 its error is absolute.
#define __logf(x) (logf(x) + (0.5f <= (x) && (x) <= 2 ? 0x1p-22f : 0))

inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * 0.0f : x / y; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __int_as_float(int bits) { return standin::same_bits<float>(bits); }
inline float __uint_as_float(unsigned bits) { return standin::same_bits<float>(bits); }
inline int __float_as_int(float x) { return standin::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return standin::same_bits<unsigned>(x); }
inline double __longlong_as_double(long long bits) { return standin::same_bits<double>(bits); }
inline long long __double_as_longlong(double x) { return standin::same_bits<long long>(x); }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
    return b < a || a != a ? b : a;
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
    return b > a || a != a ? b : a;
}

// PyCUDA's own kernels include a header that needs this.
inline void sincos(float x, float *sine, float *cosine) { sincosf(x, sine, cosine); }
