// The entropy of a softmax, alone or with a label's log-probability and rank. It is computed as the
// log of the denominator plus the mean distance below the top. Neither is negative, so they do not
// cancel.
#include "formulas/exponentials.cuh"
#include "formulas/small_caps.cuh"

template <class Logits> struct EntropySums : Exponentials {
    static constexpr bool transforms_x = false;
    static constexpr int sums = 3;
    enum { HALF_MOMENT = TIES + 1 };  // the sum of each half distance times its exponential

    static INLINE void prepare(const Constants &k, Sums &s) { Logits::prepare(k, s); }
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const real half = Logits::half_distance(k, e.x, Logits::top_of(s));
        const real odds = Logits::odds(k, e.x, Logits::top_of(s));
        return s.of[HALF_MOMENT] += term(add_to_denominator(half <= 0, odds, s.of), half);
    }
    template <class T> static INLINE void rebase(const Constants &k, T *s, real own_top, real top) {
        if (own_top == top) return;
        const T half = Logits::half_distance(k, T(finite_top(own_top)), T(top));
        const T total = s[BELOW_TOP] + s[TIES];
        const T shrinkage = Logits::shrinkage(k, finite_top(own_top), top, half);
        s[HALF_MOMENT] = shrinkage != 0 ? (s[HALF_MOMENT] + total * half) * shrinkage : 0;
        rebase_exponentials(s, shrinkage);
    }
    static INLINE real half_mean_of(const Sums &s) { return s.of[HALF_MOMENT] / (1 + rest_of(s)); }
    static INLINE real entropy_of(const Sums &s) {
        return log1p_nonnegative(rest_of(s)) + 2 * half_mean_of(s);
    }
};

struct Entropy : EntropySums<TemperedLogits> {
    enum { HALF_MEAN, PER_HALF_DISTANCE };  // the factors
    static INLINE void finish(const Constants &k, Sample &s) {
        Factors &f = s.factors;
        s.value = entropy_of(s.sums), f.of[HALF_MEAN] = half_mean_of(s.sums);
        f.of[PER_HALF_DISTANCE] = f.scale * (2 * k.inverse_temperature) / (1 + rest_of(s.sums));
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real odds = TemperedLogits::odds(k, e.x, f.top);
        const real half = TemperedLogits::half_distance(k, e.x, f.top);
        return term(odds, half - f.of[HALF_MEAN]) * f.of[PER_HALF_DISTANCE];
    }
};

template <class Logits> struct LabelScores : EntropySums<Logits> {
    static constexpr bool ranks = true, has_second = true;
    static constexpr int sums = 4;
    enum { AHEAD = sums - 1 };  // the classes that a stable sort puts before the label

    // The logits are compared as given, since a cap or a temperature could round them together.
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &bad) {
        const real picked = s.stats.label_logit;
        if ((e.x > picked) | (e.precedes & (e.x == picked))) s.of[AHEAD] += 1;
        return EntropySums<Logits>::terms(k, e, s, bad);
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        const real half = Logits::half_distance(k, s.picked, s.sums.top);
        s.value = -2 * half - log1p_nonnegative(rest_of(s.sums));
        s.second = EntropySums<Logits>::entropy_of(s.sums);
    }
};

struct CappedLabelScores : LabelScores<CappedLogits> {
    static constexpr bool is_heavy = true;
};

struct SmallCapLabelScores : LabelScores<SmallCapLogits<false>> {
    using Shortcut = LabelScores<SmallCapLogits<true>>;
};

CLASS_AXIS_KERNELS(softmax_entropy, Entropy)
CLASS_AXIS_KERNELS(label_scores, LabelScores<TemperedLogits>)
CLASS_AXIS_KERNELS(capped_label_scores, CappedLabelScores)
#if CYLOSS_DTYPE != 3
CLASS_AXIS_KERNELS(small_capped_label_scores, SmallCapLabelScores)
#endif
