// The focal losses. `miss` is 1 - pt, the probability of the wrong outcome.
#include "elementwise.cuh"
#include "formulas/exponentials.cuh"

INLINE real focal_power(const Constants &k, real base) {
    if (k.gamma == 2) return base * base;
    if (k.gamma == 1) return base;
    return k.gamma == 0 ? 1 : pow(at_most(1, base), k.gamma);
}

// This loss works with |x| and the likely and unlikely outcomes, as binary.cu explains.
struct SigmoidFocalLoss : ElementLoss {
    static INLINE bool pin_defaults(Constants &k) {
        const bool is_default = k.gamma == 2 && k.floor == -INFINITE;
        k.gamma = 2, k.floor = -INFINITE;
        return is_default;
    }
    static INLINE Element evaluate(const Constants &k, real x, real t, real w) {
        const real size = fabs(x), e = exponential(-size), log_term = log1p_near(e);
        const real likely = quotient(real(1), 1 + e), unlikely = e * likely, negative = 1 - t;
        const real likely_target = x < 0 ? negative : t, unlikely_target = x < 0 ? t : negative;
        const real miss = fma(unlikely_target, likely, likely_target * unlikely);
        const real negative_alpha = fma(-k.per_class_alpha, w, k.negative_alpha);
        const real alpha = fma(k.positive_alpha * w, t, negative_alpha * negative);
        const real modulator = alpha * focal_power(k, miss);
        real entropy = log_term + term(unlikely_target, size);
        // The derivative of log(miss) in |x|. It is at most 1, so no negative power arises.
        const real slope = (unlikely_target - likely_target) * likely *
                           quotient(unlikely, at_least(REAL_MIN, miss));
        const real residual = fma(unlikely_target, likely, -(likely_target * unlikely));
        // Where the entropy is infinite, the slope is 0.
        const real entropy_term = slope * fmin(entropy, REAL_MAX);
        const real gradient = modulator * fma(k.gamma, entropy_term, residual);
        const real curvature = entropy_term * ((k.gamma - 1) * slope + (unlikely - likely));
        const real hessian =
            modulator * (likely * unlikely + k.gamma * (curvature + 2 * slope * residual));
        if (k.floor > -INFINITE)
            entropy = term(t, at_most(-k.floor, log_term + at_least(0, -x))) +
                      term(negative, log_term + at_least(0, x));
        // An infinite entropy must give an infinite loss, even if the modulator has underflowed.
        return {term(entropy == INFINITE ? alpha : modulator, entropy),
                x < 0 ? -gradient : gradient, hessian};
    }
};

// The loss is F(entropy), so its derivatives are the cross entropy's times F' and F''.
struct SoftmaxFocalLoss : SoftmaxLoss {
    static INLINE void finish(const Constants &k, Sample &s) {
        Factors &f = s.factors;
        const real rest = rest_of(s.sums), z = s.picked - s.sums.top, e = exp(z);
        const real inverse_total = quotient(real(1), 1 + rest);
        const real entropy = log1p_nonnegative(rest) - z;
        const real p = e * inverse_total, miss = (1 - e + rest) * inverse_total;
        const real inverse_miss = quotient(real(1), at_least(REAL_MIN, miss));
        // `entropy_term` is at most 1, so no negative power of `miss` arises.
        const real entropy_term = term(p, entropy) * inverse_miss;
        const real modulator = focal_power(k, miss);
        s.value = term(s.label_weight, modulator * entropy);
        f.scale = term(s.label_weight, f.scale);
        // F', and F'' times `miss`.
        const real slope = f.scale * (modulator * (1 + k.gamma * entropy_term));
        const real curvature =
            f.scale *
            (k.gamma * modulator * (p * (2 + (k.gamma - 1) * entropy_term) - term(p, entropy)));
        f.of[PER_EXPONENTIAL] = slope * inverse_total, f.label_gradient = -slope * miss;
        set_curvatures(s, slope, curvature, inverse_miss);
        f.label_hessian = (slope * p + curvature) * miss;
    }
};

ELEMENTWISE_KERNELS(sigmoid_focal_loss, SigmoidFocalLoss)
CLASS_AXIS_KERNELS(softmax_focal_loss, SoftmaxFocalLoss)
