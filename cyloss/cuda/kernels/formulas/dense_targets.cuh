// Softmax cross entropy with a target on every class: dense targets, or labels with smoothing.
#pragma once
#include "formulas/exponentials.cuh"

template <class Logits> struct DenseSoftmaxLoss : SoftmaxLoss {
    static constexpr bool dense = true;
    static constexpr int sums = 4;
    enum { MASS = TIES + 1, HALF_DISTANCE };            // the sums, after the exponentials'
    enum { WHOLE_MASS, SCALE_OVER_TOTAL, PER_TARGET };  // the factors

    static INLINE real weighted_target(const Constants &k, Entry e) {
        return e.w * (k.target_share * e.t + k.uniform_share);
    }
    // The gradient, mass * p - target, where mass is the sum of the weighted targets. It is
    // arranged to stay accurate at the top class of a one-hot row.
    static INLINE real gradient(real e, real target, const Factors &f) {
        return (f.of[WHOLE_MASS] * e - target) * f.of[SCALE_OVER_TOTAL] + target * f.of[PER_TARGET];
    }
    static INLINE void prepare(const Constants &k, Sums &s) { Logits::prepare(k, s); }
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        const real target = weighted_target(k, e);
        s.of[MASS] += target;
        s.of[HALF_DISTANCE] += term(target, Logits::half_distance(k, e.x, Logits::top_of(s)));
        bad |= outside(e.t, 0, REAL_MAX);
        const real y = Logits::exponent(k, e.x, Logits::top_of(s));
        return add_to_denominator(y >= 0, Logits::power(y), s.of);
    }
    template <class T> static INLINE void rebase(const Constants &k, T *s, real own_top, real top) {
        if (own_top == top) return;
        const T half = Logits::half_distance(k, T(finite_top(own_top)), T(top));
        rebase_exponentials(s, Logits::shrinkage(k, finite_top(own_top), top, half));
        if (s[MASS] != 0) s[HALF_DISTANCE] += s[MASS] * half;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        Factors &f = s.factors;
        prepare(k, s.sums);
        const real z = -2 * Logits::half_distance(k, s.picked, Logits::top_of(s.sums));
        const real e = Logits::power(Logits::exponent(k, s.picked, Logits::top_of(s.sums)));
        const real rest = rest_of(s.sums), log_total = log1p_nonnegative(rest);
        const real scale = f.scale * k.inverse_temperature;
        const real at_label = s.label_weight * k.label_share;
        real mass = s.sums.of[MASS] + at_label;
        s.value = term(mass, log_total) + 2 * s.sums.of[HALF_DISTANCE] - term(at_label, z);
        if (s.wants_hessian) {
            set_curvatures(s, scale * mass, 0, 0);
            f.label_hessian = hessian(k, e, f);
        }
        if (s.z_loss != 0) {
            const real logsumexp = real(Logits::transform(k, s.sums.top)) + log_total;
            s.value += s.z_loss * logsumexp * logsumexp;
            mass += 2 * s.z_loss * logsumexp;
        } else if (mass == 0) {
            f.scale = 0;
        }
        f.of[WHOLE_MASS] = mass, f.of[SCALE_OVER_TOTAL] = quotient(scale, 1 + rest);
        f.of[PER_TARGET] = -rest * f.of[SCALE_OVER_TOTAL];
        f.label_gradient = gradient(e, s.label_weight * k.uniform_share + at_label, f);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        return gradient(e.x, weighted_target(k, e), f);
    }
};
