// logsumexp, with or without weights. The second result is the sum's sign, and the gradient is each
// term's share of the sum.
#include "formulas/exponentials.cuh"

enum { INVERSE_TOTAL };  // the gradient's factor

// Sets the value, the sign and the gradient's factor. `total` is the sum divided by exp(top). A
// value that is not finite gets a gradient of NaN.
INLINE void set_results(const Constants &k, Sample &s, real value, real total) {
    const real sign = value == -INFINITE ? 0 : total < 0 ? -1 : 1;
    s.value = sign < k.lowest_sign ? real(NAN) : value;
    s.second = isnan(value) ? value : sign;
    s.factors.of[INVERSE_TOTAL] = isfinite(s.value) ? 1 / total : real(NAN);
}

struct LogSumExp : Exponentials {
    static constexpr bool transforms_x = false, has_second = true;
    // The top is clamped so that a row with +inf does not compute inf - inf.
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        return add_exponential(e.x - at_most(REAL_MAX, s.top), s);
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        const real rest = rest_of(s.sums);
        set_results(k, s, s.sums.top + log1p_nonnegative(rest), 1 + rest);
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return exponential(e.x - f.top) * f.of[INVERSE_TOTAL] * f.scale;
    }
    static INLINE void all_masked(Sums &) {}
};

// logsumexp with the weights t. Part of an extreme weight's exponent is moved into x, which gives
// its `height`. The largest height then belongs to a term that counts, and the sum stays in range.
struct WeightedLogSumExp : Operation {
    static constexpr bool needs_top = true, has_heights = true, has_second = true;
    static constexpr bool dense = true, has_class_weights = false;
    static constexpr int sums = 3;
    enum { SIZE_AT_TOP = TIES + 1 };  // the sum of |weight| over the classes at the top
    static constexpr real LIMIT = sizeof(real) == 8 ? 0x1p340 : 0x1p42;
    static constexpr real BOUND = sizeof(real) == 8 ? 0x1p990 : 0x1p110;
    static constexpr real LOG_STEP = (sizeof(real) == 8 ? 680 : 84) / LOG2_E;

    static INLINE real step_of(real size) {
        return size < 1 / LIMIT ? -LOG_STEP : size > LIMIT ? LOG_STEP : 0;
    }
    static INLINE real height(Entry e) {
        const real size = fabs(e.t);
        return size == 0 ? -INFINITE : size <= REAL_MAX ? e.x + step_of(size) : real(NAN);
    }
    // The weight that remains once `height` has taken its step.
    static INLINE real weight_of(Entry e) {
        const real size = fabs(e.t), step = step_of(size);
        if (step == 0 || size == 0) return e.t;
        // A large x absorbs some or all of the step, and the weight takes back what was lost.
        const real x = e.x + step, taken = x - e.x, lost = (e.x - (x - taken)) + (step - taken);
        const real scaled = size * (step < 0 ? LIMIT * LIMIT : 1 / (LIMIT * LIMIT));
        const real weight = at_least(1 / BOUND, isfinite(x) ? scaled * exp(lost) : scaled);
        return copysign(at_most(BOUND, weight), e.t);
    }
    // exp((x - top) / 2). Its square may underflow where its product with the weight does not.
    static INLINE real root_of_odds(real x, real top) { return exponential((x - top) * real(0.5)); }

    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        const real x = height(e), weight = weight_of(e), root = root_of_odds(x, s.top);
        if (x == s.top)
            s.of[TIES] += weight, s.of[SIZE_AT_TOP] += fabs(weight);
        else
            s.of[BELOW_TOP] += weight * root * root;
        return e.x;
    }
    template <class T> static INLINE void rebase(const Constants &, T *s, real own_top, real top) {
        if (own_top == top) return;
        const T root = exp((T(own_top) - top) / 2);
        s[BELOW_TOP] = (s[BELOW_TOP] + s[TIES]) * root * root;
        s[TIES] = s[SIZE_AT_TOP] = 0;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        const real rest = s.sums.of[BELOW_TOP], ties = s.sums.of[TIES], total = ties + rest;
        const real top = s.sums.top;
        const real value = 2 * fabs(rest) < fabs(ties) ? top + log(fabs(ties)) + log1p(rest / ties)
                                                       : top + log(fabs(total));
        const bool has_both_infinities = top == INFINITE && fabs(ties) < s.sums.of[SIZE_AT_TOP];
        set_results(k, s, has_both_infinities ? real(NAN) : value, total);
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        const real root = root_of_odds(height(e), f.top);
        return e.t != 0 ? (weight_of(e) * root) * (root * f.of[INVERSE_TOTAL]) * f.scale : 0;
    }
};

CLASS_AXIS_KERNELS(logsumexp, LogSumExp)
CLASS_AXIS_KERNELS(weighted_logsumexp, WeightedLogSumExp)
