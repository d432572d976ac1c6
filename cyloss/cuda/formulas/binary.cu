// Binary cross entropy, of probabilities and of logits. `w` is pos_weight.
#include "elementwise.cuh"

struct BinaryCrossEntropy : ElementLoss {
    static INLINE bool refuses(real p) { return p < 0 || p > 1; }
    static INLINE Element evaluate(const Constants &k, real p, real t, real) {
        const Logs logs = logs_of(p);
        const real of_one = term(t, at_least(k.floor, logs.of_p));
        const real of_zero = term(1 - t, at_least(k.floor, logs.of_rest));
        return {0 - of_one - of_zero, quotient(p - t, at_least(real(1e-12), p * (1 - p))), 0};
    }
};

// The logistic losses work with |x|. Of the two outcomes, the `likely` one has probability
// 1 / (1 + e) and the `unlikely` one e / (1 + e), where e = exp(-|x|). Neither cancels.
struct BinaryCrossEntropyWithLogits : ElementLoss {
    static INLINE Element evaluate(const Constants &, real x, real t, real w) {
        const real size = fabs(x), e = exponential(-size), positive = w * t, negative = 1 - t;
        const real likely_target = x < 0 ? negative : positive, mass = positive + negative;
        const real unlikely_target = x < 0 ? positive : negative;
        const real slope = quotient(unlikely_target - likely_target * e, 1 + e);
        return {mass * log1p_near(e) + term(unlikely_target, size), x < 0 ? -slope : slope,
                mass * quotient(e, (1 + e) * (1 + e))};
    }
};

ELEMENTWISE_KERNELS(binary_cross_entropy, BinaryCrossEntropy)
ELEMENTWISE_KERNELS(binary_cross_entropy_with_logits, BinaryCrossEntropyWithLogits)
