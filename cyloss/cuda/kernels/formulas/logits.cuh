// The ways to transform logits before a softmax: not at all, by a temperature, or by a soft cap.
// The last two need more than a float's digits, because exp magnifies a rounding error by up to 87.
//   transform      a logit after the temperature and the cap
//   half_distance  half its distance below the transformed top; the whole distance can overflow
//   exponent       the argument for which `power` gives the odds, with as few roundings as possible
//   odds           its probability divided by the top's
#pragma once
#include "elementary.cuh"

template <class T> INLINE T half_below(T x, T top) { return top / 2 - x / 2; }

// The defaults, which only the caps replace.
struct AnyLogits {
    static INLINE real power(real exponent) { return power_of(exponent); }
    static INLINE void prepare(const Constants &, Sums &) {}
    // The top, as the functions above take it, from a sample's prepared `Sums` or its `Factors`.
    template <class Known> static INLINE real top_of(const Known &known) { return known.top; }
    // v times the derivative of the cap, if there is one.
    static INLINE real times_slope(const Constants &, real, real, real v) { return v; }
    // The odds of a former top, from its half distance.
    template <class T> static INLINE T shrinkage(const Constants &, real, real, T half) {
        return exp(-2 * half);
    }
};

struct PlainLogits : AnyLogits {
    static INLINE real transform(const Constants &, real x) { return x; }
    template <class T> static INLINE T half_distance(const Constants &, T x, T top) {
        return half_below(x, top);
    }
    static INLINE real exponent(const Constants &, real x, real top) {
        return (x - top) * real(EXPONENT_SCALE);
    }
};

INLINE double tempered(const Constants &k, double x) {
    return CYLOSS_DTYPE == FLOAT64 ? x / k.temperature : x * k.wide_inverse_temperature;
}

struct TemperedLogits : AnyLogits {
    static INLINE double transform(const Constants &k, real x) { return tempered(k, x); }
    static INLINE double half_distance(const Constants &k, double x, double top) {
        return tempered(k, half_below(x, top));
    }
    // v * factor, with the factor split into two floats. Both are positive, so infinities survive.
    static INLINE float times(float v, double factor) {
        const float high = float(factor) * (1 - 0x1p-23f);
        return fmaf(v, high, v * float(factor - high));
    }
    static INLINE float half_distance(const Constants &k, float x, float top) {
        return times(half_below(x, top), k.wide_inverse_temperature);
    }
    static INLINE real exponent(const Constants &k, real x, real top) {
        if (CYLOSS_DTYPE == FLOAT64) return -2 * half_distance(k, x, top);
        return -times(half_below(x, top), 2 * EXPONENT_SCALE * k.wide_inverse_temperature);
    }
    // The odds, from the result of `half_below`. The product with the temperature rounds once in
    // any base, so base 2 costs no accuracy.
    static INLINE real odds_of(const Constants &k, real half) {
        if (CYLOSS_DTYPE == FLOAT64) return exp(-2 * tempered(k, half));
        return power_of_two(-times(half, 2 * LOG2_E * k.wide_inverse_temperature));
    }
    static INLINE real odds(const Constants &k, real x, real top) {
        return odds_of(k, half_below(x, top));
    }
};

// tanh is not inlined, because its code is too long to repeat for each class that a thread holds.
static __device__ __noinline__ __attribute__((const)) double outlined_tanh(double x) {
    return tanh(x);
}

// Any cap, in double.
struct CappedLogits : AnyLogits {
    // An infinite logit stays infinite, so that -inf still masks its class.
    static INLINE double transform(const Constants &k, double x) {
        const double capped = k.softcap * outlined_tanh(tempered(k, x) * k.inverse_softcap);
        return isinf(x) ? x : capped;
    }
    template <class T> static INLINE T half_distance(const Constants &k, T x, T top) {
        const double half = half_below(transform(k, x), transform(k, top));
        return T(half < 0 ? 0 : half);
    }
    static INLINE real exponent(const Constants &k, real x, real top) {
        return real(-2 * EXPONENT_SCALE * half_distance<double>(k, x, top));
    }
    static INLINE real odds(const Constants &k, real x, real top) {
        return power_of(exponent(k, x, top));
    }
    // v times the cap's derivative, 1 - tanh^2, in a form that does not cancel.
    static INLINE real times_slope(const Constants &k, real x, real, real v) {
        const real e = exp(real(-2 * fabs(tempered(k, x)) * k.inverse_softcap));
        return v * quotient(4 * e, (1 + e) * (1 + e));
    }
};
