// Distillation: divergences between a student's softmax p (of x) and a teacher's q (of t).
//
// Each class's term is written with log(q / p) and its expm1, and is never negative. So the terms
// do not cancel, and the loss stays accurate when the student is close to its teacher.
#include "formulas/exponentials.cuh"

// The stats: the largest p, the largest q, and half the log of the second over the first. HALF_GAP
// is NaN if either row has no softmax.
enum { STUDENT_PEAK, TEACHER_PEAK, HALF_GAP };

INLINE real odds_of(const Constants &k, real half) { return TemperedLogits::odds_of(k, half); }

// The prepass, which sums the softmax denominators of both rows.
struct Normalisers : ExponentialsOf<TemperedLogits> {
    static constexpr bool is_prepass = true, dense = true, transforms_x = false;
    static constexpr bool holds_targets = true, has_class_weights = false;
    static constexpr int sums = 4;
    enum { TEACHER_SUMS = sums / 2 };

    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const real student = half_below(e.x, s.top);
        const real teacher = half_below(e.t, s.stats.target_top);
        add_to_denominator(teacher <= 0, odds_of(k, teacher), s.of + TEACHER_SUMS);
        return add_to_denominator(student <= 0, odds_of(k, student), s.of);
    }
    static INLINE void finish(const Constants &, Sample &s) {
        const real student = rest_in(s.sums.of), teacher = rest_in(s.sums.of + TEACHER_SUMS);
        const real gap = log1p_nonnegative(fabs(student - teacher) / (1 + fmin(student, teacher)));
        const bool is_masked = s.sums.top == -INFINITE || s.sums.stats.target_top == -INFINITE;
        real *stats = s.sums.stats.of;
        stats[STUDENT_PEAK] = 1 / (1 + student), stats[TEACHER_PEAK] = 1 / (1 + teacher);
        stats[HALF_GAP] = is_masked ? NAN : copysign(gap / 2, student - teacher);
    }
};

// The student's and the teacher's probabilities of one class, compared in log space.
struct Compared {
    real student, teacher;  // half of each logit's distance below its row's top
    real half_log;          // log(q / p) / 2; NaN for a class that both mask
    real half_abs_log;      // |half_log|, capped where the smaller probability is as good as 0
    bool teacher_leads;     // q > p
    Decay smaller;          // the smaller of p and q over the larger

    INLINE Compared(const Constants &k, Entry e, real top, const Stats &stats)
        : student(half_below(e.x, top)), teacher(half_below(e.t, stats.target_top)) {
        half_log = (student - teacher) * k.inverse_temperature + stats.of[HALF_GAP];
        half_abs_log = fmin(fabs(half_log), real(400));
        teacher_leads = half_log > 0, smaller = decay_of(half_abs_log);
    }
    INLINE real larger(const Constants &k, const Stats &stats) const {
        return odds_of(k, teacher_leads ? teacher : student) *
               (teacher_leads ? stats.of[TEACHER_PEAK] : stats.of[STUDENT_PEAK]);
    }

    // Half of a log(a / b) - a + b, where (a, b) is (q, p) if `teacher_is_first`, or else (p, q).
    // If only b is masked, the result is infinite however small a is.
    INLINE real half_divergence(bool teacher_is_first, real larger) const {
        const real half_drop = smaller.minus_one / 2, scaled_log = smaller.ratio * half_abs_log;
        const real share = teacher_leads == teacher_is_first ? fabs(half_log) + half_drop
                                                             : -half_drop - scaled_log;
        const bool is_infinite =
            (teacher_is_first ? student - teacher : teacher - student) == INFINITE;
        return is_infinite ? INFINITE : term(larger, share);
    }
};

struct Divergence : Operation {
    using Prepass = Normalisers;
    static constexpr bool dense = true, holds_targets = true, has_class_weights = false;
    static constexpr int sums = 1;
    // The sums are halved, so that they overflow only if the loss does. The second is of KL(p, m).
    enum { HALF_LOSS, HALF_STUDENT_SIDE };
    enum { PER_TERM, HALF_MEAN };  // the factors; the mean is of log(p / q) or log(p / m), under p

    // Sets the value and the factors. An infinite mean makes the gradient NaN.
    static INLINE void finish_divergence(Sample &s, real half_mean, real slope) {
        const real nan_or_zero = 0 * s.sums.stats.of[HALF_GAP];
        s.value = 2 * at_least(0, s.sums.of[HALF_LOSS]) + nan_or_zero;
        s.factors.of[HALF_MEAN] = half_mean;
        s.factors.of[PER_TERM] = s.factors.scale * slope + (0 * half_mean + nan_or_zero);
    }
    // One class's gradient: p times the difference between `half_log` and its mean, scaled.
    static INLINE real centred(const Constants &k, Compared c, real half_log, const Factors &f) {
        const real p = odds_of(k, c.student) * f.stats.of[STUDENT_PEAK];
        return term(p, half_log - f.of[HALF_MEAN]) * f.of[PER_TERM];
    }
};

// KL(q, p), whose gradient is p - q.
struct Forward : Divergence {
    static constexpr bool transforms_x = true;
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const Compared c(k, e, s.top, s.stats);
        const real larger = c.larger(k, s.stats), drop = larger * c.smaller.minus_one;
        s.of[HALF_LOSS] += c.half_divergence(true, larger);
        return c.teacher_leads ? drop : -drop;
    }
    static INLINE void finish(const Constants &k, Sample &s) {
        finish_divergence(s, 0, k.inverse_temperature);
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
        finish_divergence(s, s.sums.of[HALF_LOSS], 2 * k.inverse_temperature);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const Compared c(k, e, f.top, f.stats);
        return centred(k, c, -c.half_log, f);
    }
};

// The divergence of p and q from their mixture m. Its gradient is that of (1 - beta) KL(p, m), with
// m held constant. `is_lopsided` is the variant for a beta near 0 or 1.
template <bool is_lopsided> struct Mixed : Divergence {
    static constexpr int sums = 2;

    struct Mixture {
        real loss;         // half the class's loss, over the larger of p and q
        real student_log;  // log(p / m) / 2
    };
    // Logs are taken relative to the larger of p and q, or to the smaller if m is mostly that.
    static INLINE Mixture mixture_of(const Constants &k, Compared c) {
        const real of_larger = c.teacher_leads ? k.teacher_share : k.student_share;
        const real of_smaller = c.teacher_leads ? k.student_share : k.teacher_share;
        const real mix = of_smaller * c.smaller.ratio + of_larger;  // m over the larger
        const real rise = quotient(-of_larger * c.smaller.minus_one, c.smaller.ratio);
        const bool low = is_lopsided && of_larger < of_smaller && rise < 1;
        const real half_log =
            (low ? log1p_near(rise) : log_beside_one(mix, of_smaller * c.smaller.minus_one)) / 2;
        const real half_jump = low ? c.half_abs_log : -c.half_abs_log;
        return {(low ? of_larger : of_smaller * c.smaller.ratio) * half_jump - mix * half_log,
                (low != c.teacher_leads ? half_jump : 0) - half_log};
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
        finish_divergence(s, s.sums.of[HALF_STUDENT_SIDE],
                          2 * k.inverse_temperature * k.student_share);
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
WITH_PREPASS_KERNELS(barely_mixed_distillation_loss, Mixed<true>)
