// exp, log and division, as cheaply as the error bound allows.
#pragma once
#include "common.cuh"

// For a denominator between 2^-126 and 2^126.
INLINE double quotient(double a, double b) { return a / b; }
INLINE float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
#else
    return __fdividef(a, b);
#endif
}

// 16-bit kernels have half the time for each element, and the hardware's approximation of 2^y is
// within their bound. Keeping its subnormal results would take three more instructions.
constexpr double EXPONENT_UNIT = sizeof(Stored) == 2 ? 1.4426950408889634 : 1;

// exp(y / EXPONENT_UNIT)
INLINE real power_of(real y) {
#if CYLOSS_DTYPE >= 2
    return exp(y);
#elif defined(__CUDA_ARCH__)
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
#else
    return y < -126 ? 0 : exp2f(y);
#endif
}

INLINE real exponential(real x) { return power_of(x * real(EXPONENT_UNIT)); }

// log(1 + x), for x from -1/2 to 1: the series of 2 atanh(s), in which |s| is at most 1/3.
INLINE double log1p_near(double x) { return log1p(x); }
INLINE float log1p_near(float x) {
    const float s = quotient(x, 2 + x), square = s * s;
    float series = 2.0f / 13;
#pragma unroll
    for (int odd = 11; odd > 0; odd -= 2) series = series * square + 2.0f / odd;
    return s * series;
}

// log(1 + x), for x >= 0.
INLINE double log1p_nonnegative(double x) { return log1p(x); }
INLINE float log1p_nonnegative(float x) { return x > 1 ? __logf(1 + x) : log1p_near(x); }

struct Logs {
    real of_p, of_rest;  // log(p) and log(1 - p)
};

// One of p and 1 - p is at most 1/2. It is exact, and there the hardware's log is accurate.
INLINE Logs logs_of(real p) {
#if CYLOSS_DTYPE == 3
    return {log(p), log1p(-p)};
#else
    const bool is_low = p < 0.5f;
    const float low = is_low ? p : 1 - p, of_low = __logf(low), of_high = log1p_near(-low);
    return {is_low ? of_low : of_high, is_low ? of_high : of_low};
#endif
}
