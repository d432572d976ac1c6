// Softmax cross entropy with a temperature or a soft cap, and the KL divergence.
#include "formulas/dense_targets.cuh"

struct KlDivergence : DenseSoftmaxLoss<TemperedLogits> {
    static constexpr bool has_hessian = false;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        s.of[HALF_DISTANCE] += term(e.t, log(e.t) / 2);
        return DenseSoftmaxLoss::terms(k, e, s, bad);
    }
};

struct CappedCrossEntropy : DenseSoftmaxLoss<CappedLogits> {
    static constexpr bool transforms_x = false, has_hessian = false, is_heavy = true;
    // The cap's derivative, 1 - tanh^2, in a form that does not cancel.
    static INLINE real slope(const Constants &k, real x) {
        const real e = exp(real(-2 * fabs(tempered(k, x)) * k.inverse_softcap));
        return quotient(4 * e, (1 + e) * (1 + e));
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        DenseSoftmaxLoss::finish(k, s);
        s.factors.label_gradient *= slope(k, s.picked);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real power = CappedLogits::odds(k, e.x, f.top);
        return gradient(power, weighted_target(k, e), f) * slope(k, e.x);
    }
};

LABELS_OR_DENSE_KERNELS(tempered_softmax_cross_entropy, DenseSoftmaxLoss<TemperedLogits>)
CLASS_AXIS_KERNELS(softmax_kl_divergence, KlDivergence)
LABELS_OR_DENSE_KERNELS(capped_softmax_cross_entropy, CappedCrossEntropy)
