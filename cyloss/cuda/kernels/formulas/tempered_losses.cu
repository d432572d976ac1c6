// Softmax cross entropy with a temperature or a soft cap, and the KL divergence.
#include "formulas/dense_targets.cuh"
#include "formulas/small_caps.cuh"

struct KlDivergence : DenseSoftmaxLoss<TemperedLogits> {
    static constexpr bool has_hessian = false;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        s.of[HALF_DISTANCE] += term(e.t, log(e.t) / 2);
        return DenseSoftmaxLoss::terms(k, e, s, bad);
    }
};

template <class Logits> struct CappedCrossEntropy : DenseSoftmaxLoss<Logits> {
    using Base = DenseSoftmaxLoss<Logits>;
    static constexpr bool transforms_x = false, has_hessian = false, is_heavy = true;
    static INLINE void finish(const Constants &k, Sample &s) {
        Factors &f = s.factors;
        Base::finish(k, s);
        f.stats = s.sums.stats;
        f.label_gradient = Logits::times_slope(k, s.picked, Logits::top_of(f), f.label_gradient);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real odds = Logits::odds(k, e.x, Logits::top_of(f));
        const real gradient = Base::gradient(odds, Base::weighted_target(k, e), f);
        return Logits::times_slope(k, e.x, Logits::top_of(f), gradient);
    }
};

struct SmallCapCrossEntropy : CappedCrossEntropy<SmallCapLogits<false>> {
    using Shortcut = CappedCrossEntropy<SmallCapLogits<true>>;
};

// The same for labels without smoothing, where only the label's class has a target.
template <bool is_mild> struct LabelledSmallCap : CappedCrossEntropy<SmallCapLogits<is_mild>> {
    using Logits = SmallCapLogits<is_mild>;
    using Base = CappedCrossEntropy<Logits>;
    using Shortcut = LabelledSmallCap<true>;
    static constexpr bool dense = false, is_heavy = false;
    static constexpr int sums = 2;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const real y = Logits::rough_exponent(k, e.x, Logits::top_of(s));
        return add_to_denominator(is_mild ? e.x == s.top : y >= 0, Logits::power(y), s.of);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real scale = f.of[Base::WHOLE_MASS] * f.of[Base::SCALE_OVER_TOTAL];
        const Capped top = Logits::top_of(f);
        const real y = Logits::rough_exponent(k, e.x, top);
        if (!(is_mild && sizeof(Stored) == 2))
            return Logits::power(y) * Logits::times_slope(k, e.x, top, scale);
        // The slope as a polynomial in y saves an instruction. It cancels by a few ULP of float.
        const real peak = top.high + top.low;
        const real bend = fminf(fmaxf(scale, -REAL_MAX), REAL_MAX) * -k.cap.inverse_square_bound;
        const real at_peak = fmaf(peak * bend, peak, scale);
        return Logits::power(y) * fmaf(fmaf(bend, y, 2 * peak * bend), y, at_peak);
    }
};

LABELS_OR_DENSE_KERNELS(tempered_softmax_cross_entropy, DenseSoftmaxLoss<TemperedLogits>)
CLASS_AXIS_KERNELS(softmax_kl_divergence, KlDivergence)
LABELS_OR_DENSE_KERNELS(capped_softmax_cross_entropy, CappedCrossEntropy<CappedLogits>)
#if CYLOSS_DTYPE != 3
LABELS_OR_DENSE_KERNELS(small_capped_softmax_cross_entropy, SmallCapCrossEntropy)
CLASS_AXIS_KERNELS(labelled_small_capped_softmax_cross_entropy, LabelledSmallCap<false>)
#endif
