// Fast exp, log and division, each as cheap as the library's error bound allows.
#pragma once
#include "common.cuh"

constexpr double LOG2_E = 1.4426950408889634;

// a / b. In float, b must be between 2^-126 and 2^126.
INLINE double quotient(double a, double b) { return a / b; }
INLINE float quotient(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
}

// The factor that turns a natural exponent into the argument of `power_of`. 16-bit kernels work in
// base 2: they have half the time for each element, and the hardware's approximate 2^y is within
// their error bound. It flushes subnormal results, since keeping them takes three more
// instructions.
constexpr double EXPONENT_SCALE = sizeof(Stored) == 2 ? LOG2_E : 1;

INLINE float power_of_two(float y) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
}

// exp(y / EXPONENT_SCALE)
INLINE real power_of(real y) { return sizeof(Stored) == 2 ? power_of_two(y) : exp(y); }

INLINE real exponential(real x) { return power_of(x * real(EXPONENT_SCALE)); }

// log(1 + x), for x from -1/2 to 1: the series of 2 atanh(s), in which |s| is at most 1/3.
INLINE double log1p_near(double x) { return log1p(x); }
INLINE float log1p_near(float x) {
    const float s = quotient(x, 2 + x), square = s * s;
    float series = 2.0f / 13;
#pragma unroll
    for (int odd = 11; odd > 0; odd -= 2) series = fma(series, square, 2.0f / odd);
    return s * series;
}

// log(1 + x), for x >= 0.
INLINE double log1p_nonnegative(double x) { return log1p(x); }
INLINE float log1p_nonnegative(float x) { return x > 1 ? __logf(1 + x) : log1p_near(x); }

struct Decay {
    real ratio, minus_one;
};

// exp(-2 half) and expm1(-2 half), for half >= 0. In float, the relative error of the first is
// about 1e-7 times its exponent.
INLINE Decay decay_of(real half) {
#if CYLOSS_DTYPE == 3
    return {exp(-2 * half), expm1(-2 * half)};
#else
    const float ratio = power_of_two(half * float(-2 * LOG2_E));
    const float series = -2 + half * (2 + half * (-4.f / 3 + half * (2.f / 3)));
    return {ratio, half < 0.0625f ? half * series : ratio - 1};
#endif
}

// The hardware's log, for x that is not subnormal.
INLINE float log_of_normal(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * float(1 / LOG2_E);
}

// log(1 + v) for v from -1/8 to 0.01, by a minimax fit with a relative error of 1.1e-6. Outside
// that range the hardware's log is as accurate.
INLINE float log1p_small(float v) {
    return v + v * v * (v * (0.3311819f - v * 0.2945131f) - 0.5f);
}

// log(x) for normal x <= 1. `minus_one` is x - 1, with the digits that x has lost near 1.
INLINE double log_beside_one(double x, double minus_one) {
    return x > 0.5 ? log1p(minus_one) : log(x);
}
INLINE float log_beside_one(float x, float minus_one) {
    return x > 0.875f ? log1p_small(minus_one) : log_of_normal(x);
}

// log(p) and a / p, for p from 0 to a little over 1, subnormals included.
INLINE double log_of_probability(double p) { return log(p); }
INLINE float log_of_probability(float p) { return p > 0.875f ? log1p_small(p - 1) : __logf(p); }
INLINE double over_probability(double a, double p) { return a / p; }
INLINE float over_probability(float a, float p) { return __fdividef(a, p); }

struct Logs {
    real of_p, of_complement;  // log(p) and log(1 - p)
};

// Both logs come from the smaller of p and 1 - p, which is exact and is at most 1/2, where the
// hardware's log is accurate.
INLINE Logs logs_of(real p) {
#if CYLOSS_DTYPE == 3
    return {log(p), log1p(-p)};
#else
    const bool is_low = p < 0.5f;
    const float low = is_low ? p : 1 - p, of_low = __logf(low), of_high = log1p_near(-low);
    return {is_low ? of_low : of_high, is_low ? of_high : of_low};
#endif
}
