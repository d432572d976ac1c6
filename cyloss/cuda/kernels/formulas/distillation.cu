// Divergences between a student's softmax p, of x, and a teacher's q, of t.
//
// Each class's term is written with log(q / p) and its expm1, and is never negative. So the terms
// do not cancel, and a student close to its teacher keeps its digits.
#include "formulas/exponentials.cuh"

// The stats: the largest p and q, and half the log of the second over the first; NaN if either is.
enum { STUDENT_PEAK, TEACHER_PEAK, HALF_GAP };

INLINE real odds_of(const Constants &k, real half) { return TemperedLogits::odds_of(k, half); }

struct Normalisers : ExponentialsOf<TemperedLogits> {
    static constexpr bool is_prepass = true, dense = true, keeps = false;
    static constexpr bool holds_targets = true, has_class_weights = false;
    static constexpr int sums = 4;
    enum { TEACHER_SUMS = sums / 2 };

    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const real own = half_below(e.x, s.top), teachers = half_below(e.t, s.stats.target_top);
        add_to_denominator(teachers <= 0, odds_of(k, teachers), s.of + TEACHER_SUMS);
        return add_to_denominator(own <= 0, odds_of(k, own), s.of);
    }
    static INLINE void finish(const Constants &, Sample &s) {
        const real own = rest_in(s.sums.of), teachers = rest_in(s.sums.of + TEACHER_SUMS);
        const real gap = log1p_nonnegative(fabs(own - teachers) / (1 + fmin(own, teachers)));
        const bool is_masked = s.sums.top == -INFINITE || s.sums.stats.target_top == -INFINITE;
        real *stats = s.sums.stats.of;
        stats[STUDENT_PEAK] = 1 / (1 + own), stats[TEACHER_PEAK] = 1 / (1 + teachers);
        stats[HALF_GAP] = is_masked ? NAN : copysign(gap / 2, own - teachers);
    }
};

// One class of both.
struct Compared {
    real own, teachers;  // their half_below
    real half_log;       // of q over p; NaN for a class that both mask
    real gulf;           // its size, but finite: past this much, the smaller is as good as 0
    bool teacher_leads;
    Decay smaller;  // over the larger of p and q

    INLINE Compared(const Constants &k, Entry e, real top, const Stats &stats)
        : own(half_below(e.x, top)), teachers(half_below(e.t, stats.target_top)) {
        half_log = (own - teachers) * k.inverse_temperature + stats.of[HALF_GAP];
        gulf = fmin(fabs(half_log), real(400));
        teacher_leads = half_log > 0, smaller = decay_of(gulf);
    }
    INLINE real larger(const Constants &k, const Stats &stats) const {
        return odds_of(k, teacher_leads ? teachers : own) *
               (teacher_leads ? stats.of[TEACHER_PEAK] : stats.of[STUDENT_PEAK]);
    }

    // Half of a log(a / b) - a + b. If b alone is masked, it is infinite however small a is.
    INLINE real half_divergence(bool teacher_is_first, real larger) const {
        const real half_drop = smaller.less_one / 2, lag = smaller.ratio * gulf;
        const real share =
            teacher_leads == teacher_is_first ? fabs(half_log) + half_drop : -half_drop - lag;
        const bool is_infinite = (teacher_is_first ? own - teachers : teachers - own) == INFINITE;
        return is_infinite ? INFINITE : term(larger, share);
    }
};

struct Divergence : Operation {
    using Prelude = Normalisers;
    static constexpr bool dense = true, holds_targets = true, has_class_weights = false;
    static constexpr int sums = 1;
    // The sums are halved, so that they overflow only if the loss does. The second is of KL(p, m).
    enum { HALF_LOSS, HALF_STUDENT_SIDE };
    enum { PER_TERM, HALF_MEAN };  // the factors; the mean is of log(p / q) or log(p / m), under p

    // An infinite mean leaves no gradient.
    static INLINE void conclude(Sample &s, real half_mean, real slope) {
        const real nan_or_zero = 0 * s.sums.stats.of[HALF_GAP];
        s.value = 2 * at_least(0, s.sums.of[HALF_LOSS]) + nan_or_zero;
        s.factors.of[HALF_MEAN] = half_mean;
        s.factors.of[PER_TERM] = s.factors.scale * slope + (0 * half_mean + nan_or_zero);
    }
    static INLINE real centred(const Constants &k, Compared c, real half_log, const Factors &f) {
        const real p = odds_of(k, c.own) * f.stats.of[STUDENT_PEAK];
        return term(p, half_log - f.of[HALF_MEAN]) * f.of[PER_TERM];
    }
};

// KL(q, p), whose gradient is p - q.
struct Forward : Divergence {
    static constexpr bool keeps = true;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const Compared c(k, e, s.top, s.stats);
        const real larger = c.larger(k, s.stats), drop = larger * c.smaller.less_one;
        s.of[HALF_LOSS] += c.half_divergence(true, larger);
        return c.teacher_leads ? drop : -drop;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        conclude(s, 0, k.inverse_temperature);
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return e.x * f.of[PER_TERM];
    }
};

// KL(p, q), whose gradient is p (log(p / q) - KL(p, q)).
struct Reverse : Divergence {
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const Compared c(k, e, s.top, s.stats);
        return s.of[HALF_LOSS] += c.half_divergence(false, c.larger(k, s.stats));
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        conclude(s, s.sums.of[HALF_LOSS], 2 * k.inverse_temperature);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const Compared c(k, e, f.top, f.stats);
        return centred(k, c, -c.half_log, f);
    }
};

// The divergence of both from their mixture m. Its gradient is that of (1 - beta) KL(p, m), with m
// held still.
template <bool is_lopsided> struct Mixed : Divergence {
    static constexpr int sums = 2;

    struct Mixture {       // halved
        real loss;         // over the larger of p and q
        real student_log;  // of p over m
    };
    // Logs are taken from a pivot: the larger of p and q, or the smaller if m is mostly that.
    static INLINE Mixture mixture_of(const Constants &k, Compared c) {
        const real of_larger = c.teacher_leads ? k.teacher_share : k.student_share;
        const real of_smaller = c.teacher_leads ? k.student_share : k.teacher_share;
        const real level = of_smaller * c.smaller.ratio + of_larger;  // m over the larger
        const real rise = quotient(-of_larger * c.smaller.less_one, c.smaller.ratio);
        const bool low = is_lopsided && of_larger < of_smaller && rise < 1;
        const real half_log =
            (low ? log1p_near(rise) : log_beside_one(level, of_smaller * c.smaller.less_one)) / 2;
        const real half_to_other = low ? c.gulf : -c.gulf;
        return {(low ? of_larger : of_smaller * c.smaller.ratio) * half_to_other - level * half_log,
                (low != c.teacher_leads ? half_to_other : 0) - half_log};
    }
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const Compared c(k, e, s.top, s.stats);
        const Mixture m = mixture_of(k, c);
        const real larger = c.larger(k, s.stats);
        s.of[HALF_LOSS] += larger * m.loss;
        const real p = c.teacher_leads ? larger * c.smaller.ratio : larger;
        return s.of[HALF_STUDENT_SIDE] += p * m.student_log;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        conclude(s, s.sums.of[HALF_STUDENT_SIDE], 2 * k.inverse_temperature * k.student_share);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const Compared c(k, e, f.top, f.stats);
        return centred(k, c, mixture_of(k, c).student_log, f);
    }
};

PREPASS(distillation, Normalisers)
WITH_PREPASS_KERNELS(distillation_loss, Forward)
WITH_PREPASS_KERNELS(reversed_distillation_loss, Reverse)
WITH_PREPASS_KERNELS(mixed_distillation_loss, Mixed<false>)
WITH_PREPASS_KERNELS(lopsided_distillation_loss, Mixed<true>)
