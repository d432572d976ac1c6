// The losses of logits under a temperature or a cap. Both need more than a float's digits,
// because exp magnifies each rounding by up to 87.
#include "formulas/dense_targets.cuh"

INLINE double tempered(const Constants &k, double x) {
    return CYLOSS_DTYPE == FLOAT64 ? x / k.temperature : x * k.wide_inverse_temperature;
}

struct TemperedLogits {
    static INLINE double level(const Constants &k, real x) { return tempered(k, x); }
    static INLINE double half_distance(const Constants &k, double x, double top) {
        return tempered(k, top / 2 - x / 2);
    }
    // `factor` is applied in two parts. Both are positive, so an infinity stays one.
    static INLINE float times(float v, double factor) {
        const float high = float(factor) * (1 - 0x1p-23f);
        return fmaf(v, high, v * float(factor - high));
    }
    static INLINE float half_distance(const Constants &k, float x, float top) {
        return times(top / 2 - x / 2, k.wide_inverse_temperature);
    }
    static INLINE real exponent(const Constants &k, real x, real top) {
        if (CYLOSS_DTYPE == FLOAT64) return -2 * half_distance(k, x, top);
        return -times(top / 2 - x / 2, 2 * EXPONENT_UNIT * k.wide_inverse_temperature);
    }
};

struct KlDivergence : DenseSoftmaxLoss<TemperedLogits> {
    static constexpr bool has_hessian = false;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        s.of[HALF_DISTANCE] += term(e.t, log(e.t) / 2);
        return DenseSoftmaxLoss::terms(k, e, s, bad);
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
        const double half = level(k, top) / 2 - level(k, x) / 2;
        return T(half < 0 ? 0 : half);
    }
    static INLINE real exponent(const Constants &k, real x, real top) {
        return real(-2 * EXPONENT_UNIT * half_distance<double>(k, x, top));
    }
};

struct CappedCrossEntropy : DenseSoftmaxLoss<CappedLogits> {
    static constexpr bool keeps = false, has_hessian = false, is_heavy = true;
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
        const real power = power_of(CappedLogits::exponent(k, e.x, f.top));
        return gradient(power, weighted_target(k, e), f) * slope(k, e.x);
    }
};

LABELS_OR_DENSE_KERNELS(tempered_softmax_cross_entropy, DenseSoftmaxLoss<TemperedLogits>)
CLASS_AXIS_KERNELS(softmax_kl_divergence, KlDivergence)
LABELS_OR_DENSE_KERNELS(capped_softmax_cross_entropy, CappedCrossEntropy)
