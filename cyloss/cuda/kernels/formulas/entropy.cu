// The entropy of a softmax, alone or with a label's log-probability and rank, and their gradients.
// The entropy is the log of the denominator plus the mean distance below the top. Neither is
// negative, so they do not cancel.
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

// The gradient of `scale * log_prob + second_scale * entropy`.
template <class Logits> struct ScoresGradient : EntropySums<Logits> {
    static constexpr bool has_second_upstream = true;
    enum { HALF_MEAN, PER_HALF_DISTANCE, PER_ODDS };  // the factors

    // A class's half distance beyond the mean. Without odds that distance may be infinite.
    static INLINE real beyond_mean(const Constants &k, real x, real odds, const Factors &f) {
        return (odds != 0 ? Logits::half_distance(k, x, Logits::top_of(f)) : 0) - f.of[HALF_MEAN];
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        Factors &f = s.factors;
        Logits::prepare(k, s.sums);
        f.stats = s.sums.stats;
        const real rest = rest_of(s.sums), per_total = k.inverse_temperature / (1 + rest);
        f.of[HALF_MEAN] = EntropySums<Logits>::half_mean_of(s.sums);
        f.of[PER_HALF_DISTANCE] = s.second_scale * (2 * per_total);
        f.of[PER_ODDS] = -f.scale * per_total;
        const real odds = Logits::odds(k, s.picked, Logits::top_of(f));
        const real of_entropy = odds * beyond_mean(k, s.picked, odds, f) * f.of[PER_HALF_DISTANCE];
        f.label_gradient = Logits::times_slope(k, s.picked, Logits::top_of(f),
                                               of_entropy - f.of[PER_ODDS] * (1 - odds + rest));
        f.scale = fabs(f.scale) + fabs(s.second_scale);  // now only whether the sample counts
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real odds = Logits::odds(k, e.x, Logits::top_of(f));
        const real per_odds =
            fma(beyond_mean(k, e.x, odds, f), f.of[PER_HALF_DISTANCE], f.of[PER_ODDS]);
        return Logits::times_slope(k, e.x, Logits::top_of(f), odds * per_odds);
    }
};

struct CappedScoresGradient : ScoresGradient<CappedLogits> {
    static constexpr bool is_heavy = true;
};

struct SmallCapScoresGradient : ScoresGradient<SmallCapLogits<false>> {
    using Shortcut = ScoresGradient<SmallCapLogits<true>>;
    static constexpr bool is_heavy = true;
};

CLASS_AXIS_KERNELS(softmax_entropy, Entropy)
CLASS_AXIS_KERNELS(label_scores, LabelScores<TemperedLogits>)
CLASS_AXIS_KERNELS(capped_label_scores, CappedLabelScores)
CLASS_AXIS_KERNELS(label_scores_grad, ScoresGradient<TemperedLogits>)
CLASS_AXIS_KERNELS(capped_label_scores_grad, CappedScoresGradient)
#if CYLOSS_DTYPE != 3
CLASS_AXIS_KERNELS(small_capped_label_scores, SmallCapLabelScores)
CLASS_AXIS_KERNELS(small_capped_label_scores_grad, SmallCapScoresGradient)
#endif
