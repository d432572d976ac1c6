// Cross entropy of probabilities, and of log-probabilities (nll_loss).
#include "class_axis.cuh"

INLINE real floored_log(const Constants &k, real p) {
    return at_least(k.floor, log_of_probability(p));
}

INLINE bool not_probability(real p) { return p < 0 || p > real(1.01); }

enum { LEAST_PROBABILITY };  // the factor: exp(log_floor)

INLINE real log_loss_gradient(real target, real p, const Factors &f) {
    const real floored = at_least(f.of[LEAST_PROBABILITY], fabs(p));
    return target != 0 ? over_probability(-target * f.scale, floored) : 0;
}

struct WeightedSum : Operation {
    static constexpr bool dense = true;
    static constexpr int sums = 1;
    enum { ENTROPY };
    static INLINE void finish(const Constants &, Sample &s) { s.value = s.sums.of[ENTROPY]; }
};

struct CrossEntropy : WeightedSum {
    static constexpr bool holds_targets = true;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        bad |= outside(e.t, 0, REAL_MAX) || not_probability(e.x);
        const real target = e.w * e.t, floored = floored_log(k, e.x);
        return target != 0 ? s.of[ENTROPY] -= target * floored : 0;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        WeightedSum::finish(k, s);
        s.factors.of[LEAST_PROBABILITY] = exp(k.floor);
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return log_loss_gradient(e.w * e.t, e.x, f);
    }
};

struct LabelledCrossEntropy : Operation {
    static INLINE void finish(const Constants &k, Sample &s) {
        s.value = term(s.label_weight, 0 - floored_log(k, s.picked));
        s.bad = not_probability(s.picked);
        s.factors.of[LEAST_PROBABILITY] = exp(k.floor);
        s.factors.label_gradient = log_loss_gradient(s.label_weight, s.picked, s.factors);
    }
};

struct Nll : WeightedSum {
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &bad) {
        bad |= outside(e.t, 0, REAL_MAX);
        return s.of[ENTROPY] += term(e.w * e.t, -e.x);
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return term(e.w * e.t, -f.scale);
    }
};

struct LabelledNll : Operation {
    static INLINE void finish(const Constants &, Sample &s) {
        s.value = term(s.label_weight, 0 - s.picked);
        s.factors.label_gradient = term(s.label_weight, -s.factors.scale);
    }
};

CLASS_AXIS_KERNELS(cross_entropy, CrossEntropy)
LABEL_ONLY_KERNELS(labelled_cross_entropy, LabelledCrossEntropy)
CLASS_AXIS_KERNELS(nll_loss, Nll)
LABEL_ONLY_KERNELS(labelled_nll_loss, LabelledNll)
