// How logits are transformed. A temperature or a cap needs more than a float's digits, because exp
// magnifies each rounding by up to 87.
//   level          a logit after the temperature and the cap
//   half_distance  how far below the top that puts it; halved, for the whole can overflow
//   exponent       -2 EXPONENT_UNIT times that, with as few roundings as can be
//   odds           its probability over the top's
#pragma once
#include "elementary.cuh"

template <class T> INLINE T half_below(T x, T top) { return top / 2 - x / 2; }

struct PlainLogits {
    static INLINE real level(const Constants &, real x) { return x; }
    template <class T> static INLINE T half_distance(const Constants &, T x, T top) {
        return half_below(x, top);
    }
    static INLINE real exponent(const Constants &, real x, real top) {
        return (x - top) * real(EXPONENT_UNIT);
    }
};

INLINE double tempered(const Constants &k, double x) {
    return CYLOSS_DTYPE == FLOAT64 ? x / k.temperature : x * k.wide_inverse_temperature;
}

struct TemperedLogits {
    static INLINE double level(const Constants &k, real x) { return tempered(k, x); }
    static INLINE double half_distance(const Constants &k, double x, double top) {
        return tempered(k, half_below(x, top));
    }
    // `factor` is applied in two parts. Both are positive, so an infinity stays one.
    static INLINE float times(float v, double factor) {
        const float high = float(factor) * (1 - 0x1p-23f);
        return fmaf(v, high, v * float(factor - high));
    }
    static INLINE float half_distance(const Constants &k, float x, float top) {
        return times(half_below(x, top), k.wide_inverse_temperature);
    }
    static INLINE real exponent(const Constants &k, real x, real top) {
        if (CYLOSS_DTYPE == FLOAT64) return -2 * half_distance(k, x, top);
        return -times(half_below(x, top), 2 * EXPONENT_UNIT * k.wide_inverse_temperature);
    }
    // From half_below. The temperature's product rounds once, so base 2 costs no more digits.
    static INLINE real odds_of(const Constants &k, real half) {
        if (CYLOSS_DTYPE == FLOAT64) return exp(-2 * tempered(k, half));
        return power_of_two(-times(half, 2 * LOG2_E * k.wide_inverse_temperature));
    }
    static INLINE real odds(const Constants &k, real x, real top) {
        return odds_of(k, half_below(x, top));
    }
};

// Too long to repeat for each class that a thread holds.
static __device__ __noinline__ __attribute__((const)) double outlined_tanh(double x) {
    return tanh(x);
}

struct CappedLogits {
    // An infinite logit stays one, so that -inf still masks its class.
    static INLINE double level(const Constants &k, double x) {
        const double capped = k.softcap * outlined_tanh(tempered(k, x) * k.inverse_softcap);
        return isinf(x) ? x : capped;
    }
    template <class T> static INLINE T half_distance(const Constants &k, T x, T top) {
        const double half = half_below(level(k, x), level(k, top));
        return T(half < 0 ? 0 : half);
    }
    static INLINE real exponent(const Constants &k, real x, real top) {
        return real(-2 * EXPONENT_UNIT * half_distance<double>(k, x, top));
    }
    static INLINE real odds(const Constants &k, real x, real top) {
        return power_of(exponent(k, x, top));
    }
};
