// Binary cross entropy, of probabilities and of logits, and the sigmoid. `w` is pos_weight.
#include "elementwise.cuh"

// Applies label smoothing. Each outcome's target is smoothed separately, because taking 1 minus the
// other's would round away a slight smoothing.
INLINE real smoothed(const Constants &k, real t) { return fma(t, k.target_share, k.uniform_share); }

struct BinaryCrossEntropy : ElementLoss {
    static INLINE bool is_invalid(real p) { return p < 0 || p > 1; }
    static INLINE Element evaluate(const Constants &k, real p, real t, real) {
        const Logs logs = logs_of(p);
        const real of_one = term(smoothed(k, t), at_least(k.floor, logs.of_p));
        const real of_zero = term(smoothed(k, 1 - t), at_least(k.floor, logs.of_complement));
        const real residual = fma(t - real(0.5), 2 * k.uniform_share, p - t);
        return {0 - of_one - of_zero, quotient(residual, at_least(real(1e-12), p * (1 - p))), 0};
    }
};

// The logistic losses work with |x|. Of the two outcomes, the `likely` one has probability
// 1 / (1 + e) and the `unlikely` one e / (1 + e), where e = exp(-|x|). Neither form cancels.
struct BinaryCrossEntropyWithLogits : ElementLoss {
    static INLINE Element evaluate(const Constants &k, real x, real t, real w) {
        const real size = fabs(x), e = exponential(-size);
        const real positive = w * smoothed(k, t), negative = smoothed(k, 1 - t);
        const real likely_target = x < 0 ? negative : positive, mass = positive + negative;
        const real unlikely_target = x < 0 ? positive : negative;
        const real slope = quotient(fma(-likely_target, e, unlikely_target), 1 + e);
        return {fma(mass, log1p_near(e), term(unlikely_target, size)), x < 0 ? -slope : slope,
                mass * quotient(e, (1 + e) * (1 + e))};
    }
};

INLINE real sigmoid(real x) {
    const real e = exponential(-fabs(x));
    return quotient(x < 0 ? e : 1, 1 + e);
}

INLINE real log_sigmoid(real x) { return -(log1p_near(exponential(-fabs(x))) + at_least(0, -x)); }

MAP_KERNELS(sigmoid, sigmoid)
MAP_KERNELS(log_sigmoid, log_sigmoid)
ELEMENTWISE_KERNELS(binary_cross_entropy, BinaryCrossEntropy)
ELEMENTWISE_KERNELS(binary_cross_entropy_with_logits, BinaryCrossEntropyWithLogits)
