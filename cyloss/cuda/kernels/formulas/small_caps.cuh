// A soft cap in float, for caps up to 64. Most GPUs compute in double at 1/64 of the rate.
//
// The capped logit, times log2(e), is kept as `high + low`, of which only `low` has an error.
// - For |x| < edge, a little over the cap, it is x * rate + x * series(x^2). The series' first term
//   holds what was rounded off `rate`.
// - Otherwise it is bound * (1 - 2 e / (1 + e)) with the sign of x, where
//   e = exp(-2 |x| / (softcap * temperature)).
#pragma once
#include "formulas/logits.cuh"

// A logit, and the two parts of its capped value.
struct Capped {
    float x, high, low;
};

// The interface is that of logits.cuh. If `is_mild`, every x is known to be below the edge.
template <bool is_mild> struct SmallCapLogits {
    static INLINE float series(const Cap &cap, float x) {
        float sum = cap.series[CAP_TERMS - 1];
#pragma unroll
        for (int i = CAP_TERMS - 2; i >= 0; i--) sum = fmaf(sum, x * x, cap.series[i]);
        return sum;
    }
    // exp(-2 |x| / cap). What the product rounds off is put back afterwards. A subnormal result is
    // kept, since a low temperature can bring the slope back into range.
    static INLINE float decay_of(const Cap &cap, float x) {
        const float size = fminf(fabsf(x), 1e6f), y = __fmul_rn(size, cap.decay);
        const float lost = fmaf(size, cap.decay_low, fmaf(size, cap.decay, -y)), e = exp2f(y);
        return fmaf(e, lost * float(1 / LOG2_E), e);
    }
    // An infinite logit stays infinite, so that -inf still masks its class. The products are not
    // fused, so that the top's distance from itself is exactly 0.
    static INLINE Capped capped(const Constants &k, float x) {
        const Cap &cap = k.cap;
        const float high = __fmul_rn(x, cap.rate);
        const float low = fmaf(x, series(cap, x), fmaf(x, cap.rate, -high));
        const float e = decay_of(cap, x), share = fmaf(-e, quotient(e, __fadd_rn(1, e)), e);
        const float outer_low = fmaf(-2 * cap.bound, share, cap.bound_low);
        if (!(fabsf(x) >= cap.edge)) return {x, high, low};
        return {x, isinf(x) ? x : copysignf(cap.bound, x), x < 0 ? -outer_low : outer_low};
    }

    static INLINE void prepare(const Constants &k, Sums &sums) {
        const Capped top = capped(k, sums.top);
        sums.stats.of[0] = top.high, sums.stats.of[1] = top.low;
    }
    template <class Known> static INLINE Capped top_of(const Known &known) {
        return {known.top, known.stats.of[0], known.stats.of[1]};
    }

    // The exponent, except that for the top itself it is only close to 0.
    static INLINE float rough_exponent(const Constants &k, float x, Capped top) {
        if (is_mild) return fmaf(x, k.cap.rate, -top.high) + fmaf(x, series(k.cap, x), -top.low);
        const Capped own = capped(k, x);
        return (own.high - top.high) + (own.low - top.low);
    }
    static INLINE float exponent(const Constants &k, float x, Capped top) {
        return is_mild && x == top.x ? 0 : rough_exponent(k, x, top);
    }
    static INLINE float power(float exponent) { return power_of_two(exponent); }
    static INLINE float odds(const Constants &k, float x, Capped top) {
        return power(exponent(k, x, top));
    }
    static INLINE float half_distance(const Constants &k, float x, Capped top) {
        return at_least(0, exponent(k, x, top) * float(-0.5 / LOG2_E));
    }
    template <class T> static INLINE T half_distance(const Constants &k, T x, T top) {
        return half_distance(k, x, capped(k, top));
    }
    // Ignores the half distance that it is given, since exp would magnify its extra rounding.
    template <class T> static INLINE T shrinkage(const Constants &k, float x, float top, T) {
        return odds(k, x, capped(k, top));
    }
    static INLINE float transform(const Constants &k, float x) {
        const Capped own = capped(k, x);
        return (own.high + own.low) * float(1 / LOG2_E);
    }
    // Below the edge, 1 - tanh^2 hardly cancels. An infinite v must not meet its own negative.
    static INLINE float times_slope(const Constants &k, float x, Capped top, float v) {
        const Capped own = capped(k, x);
        const float y =
            is_mild ? rough_exponent(k, x, top) + (top.high + top.low) : own.high + own.low;
        const float per_square = fminf(fmaxf(v, -REAL_MAX), REAL_MAX) * k.cap.inverse_square_bound;
        if (is_mild || fabsf(x) < k.cap.edge) return fmaf(y * -per_square, y, v);
        const float e = decay_of(k.cap, x);
        return v * quotient(4 * e, (1 + e) * (1 + e));
    }
};
