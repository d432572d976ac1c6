// The logarithm of a sum of exponentials, with or without weights, and that sum's sign.
#include "formulas/exponentials.cuh"

INLINE void set_signed_value(const Constants &k, Sample &s, real value, real total) {
    const real sign = value == -INFINITE ? 0 : total < 0 ? -1 : 1;
    s.value = sign < k.lowest_sign ? real(NAN) : value;
    s.second = isnan(value) ? value : sign;
}

struct LogSumExp : Exponentials {
    static constexpr bool keeps = false, has_second = true;
    // A finite shift spares an infinite row the NaN of inf - inf.
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        return add_exponential(e.x - at_most(REAL_MAX, s.top), s);
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        set_signed_value(k, s, s.sums.top + log1p_nonnegative(rest_of(s.sums)), 1);
    }
    static INLINE void all_masked(Sums &) {}
};

// An extreme weight hands some of its exponent to x, so that no term that counts is lost.
struct WeightedLogSumExp : Operation {
    static constexpr bool needs_top = true, shifts = true, has_second = true;
    static constexpr bool dense = true, has_class_weights = false;
    static constexpr int sums = 3;
    enum { SIZE_AT_TOP = TIES + 1 };  // the sum of their weights, without signs
    static constexpr real LIMIT = sizeof(real) == 8 ? 0x1p340 : 0x1p42;
    static constexpr real LOG_STEP = (sizeof(real) == 8 ? 680 : 84) / LOG2_E;

    static INLINE real height(Entry e) {
        const real size = fabs(e.t);
        const real x = e.x + (size < 1 / LIMIT ? -LOG_STEP : size > LIMIT ? LOG_STEP : 0);
        return size == 0 ? -INFINITE : size <= REAL_MAX ? x : real(NAN);
    }
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        const real x = height(e), size = fabs(e.t), step = LIMIT * LIMIT;
        const real weight = e.t * (size < 1 / LIMIT ? step : size > LIMIT ? 1 / step : 1);
        if (x == s.top)
            s.of[TIES] += weight, s.of[SIZE_AT_TOP] += fabs(weight);
        else
            s.of[BELOW_TOP] += weight * exponential(x - s.top);
        return e.x;
    }
    template <class T> static INLINE void rebase(const Constants &, T *s, real own_top, real top) {
        if (own_top != top) rebase_exponentials(s, T(own_top) - top), s[SIZE_AT_TOP] = 0;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        const real rest = s.sums.of[BELOW_TOP], ties = s.sums.of[TIES], total = ties + rest;
        const real top = s.sums.top;
        const real value = 2 * fabs(rest) < fabs(ties) ? top + log(fabs(ties)) + log1p(rest / ties)
                                                       : top + log(fabs(total));
        const bool has_both_infinities = top == INFINITE && fabs(ties) < s.sums.of[SIZE_AT_TOP];
        set_signed_value(k, s, has_both_infinities ? real(NAN) : value, total);
    }
};

CLASS_AXIS_KERNELS(logsumexp, LogSumExp)
CLASS_AXIS_KERNELS(weighted_logsumexp, WeightedLogSumExp)
