// Binary cross entropy, of probabilities and of logits. `w` is pos_weight.
#include "elementwise.cuh"

INLINE Element binary_cross_entropy(const Constants &k, real p, real t, real) {
    return {0 - term(t, at_least(k.floor, log(p))) - term(1 - t, at_least(k.floor, log1p(-p))),
            quotient(p - t, at_least(real(1e-12), p * (1 - p))), 0, p < 0 || p > 1};
}

// The logistic losses work with |x|. Of the two outcomes, the `likely` one has probability
// 1 / (1 + e) and the `unlikely` one e / (1 + e), where e = exp(-|x|). Neither cancels.

INLINE Element binary_cross_entropy_with_logits(const Constants &, real x, real t, real w) {
    const real size = fabs(x), e = exponential(-size), positive = w * t, negative = 1 - t;
    const real likely_target = x < 0 ? negative : positive;
    const real unlikely_target = x < 0 ? positive : negative;
    const real slope = quotient(unlikely_target - likely_target * e, 1 + e);
    return {(positive + negative) * log1p(e) + term(unlikely_target, size), x < 0 ? -slope : slope,
            (positive + negative) * quotient(e, (1 + e) * (1 + e)), false};
}

ELEMENTWISE_KERNELS(binary_cross_entropy)
ELEMENTWISE_KERNELS(binary_cross_entropy_with_logits)
