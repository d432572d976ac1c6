// The losses of logits under a temperature or a cap. Both are applied in double, because exp
// magnifies each rounding of a float by up to 87.
#include "formulas/dense_targets.cuh"

INLINE double tempered(const Constants &k, double x) {
    return CYLOSS_DTYPE == FLOAT64 ? x / k.temperature : x * k.wide_inverse_temperature;
}

struct TemperedLogits {
    static INLINE double level(const Constants &k, real x) { return tempered(k, x); }
    template <class T> static INLINE T half_distance(const Constants &k, T x, T top) {
        return T(tempered(k, double(top) / 2 - double(x) / 2));
    }
};

struct KlDivergence : DenseSoftmaxLoss<TemperedLogits> {
    static constexpr bool has_hessian = false;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        s.of[HALF_DISTANCE] += term(e.t, log(e.t) / 2);
        return DenseSoftmaxLoss::terms(k, e, s, bad);
    }
};

struct CappedLogits {
    // An infinite logit stays one, so that -inf still masks its class.
    static INLINE double level(const Constants &k, double x) {
        return isinf(x) ? x : k.softcap * tanh(tempered(k, x) * k.inverse_softcap);
    }
    template <class T> static INLINE T half_distance(const Constants &k, T x, T top) {
        const double half = level(k, top) / 2 - level(k, x) / 2;
        return T(half < 0 ? 0 : half);
    }
};

struct CappedCrossEntropy : DenseSoftmaxLoss<CappedLogits> {
    static constexpr bool keeps = false, has_hessian = false;
    // 1 - tanh^2, without the subtraction.
    static INLINE real slope(const Constants &k, real x) {
        const real e = exp(real(-2 * fabs(tempered(k, x)) * k.inverse_softcap));
        return quotient(4 * e, (1 + e) * (1 + e));
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        DenseSoftmaxLoss::finish(k, s);
        s.factors.label_gradient *= slope(k, s.picked);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real z = -2 * CappedLogits::half_distance(k, e.x, f.top);
        return gradient(exponential(z), weighted_target(k, e), f) * slope(k, e.x);
    }
};

CLASS_AXIS_KERNELS(tempered_softmax_cross_entropy, DenseSoftmaxLoss<TemperedLogits>)
CLASS_AXIS_KERNELS(softmax_kl_divergence, KlDivergence)
HEAVY_CLASS_AXIS_KERNELS(capped_softmax_cross_entropy, CappedCrossEntropy)  // tanh, in double
