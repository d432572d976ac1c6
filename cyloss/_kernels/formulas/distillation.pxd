# Computes divergences between a student's p = softmax(x) and a teacher's q = softmax(t).
#
# Each class's term is written with log(q / p) and its expm1, and is never negative. So the terms do
# not cancel, and a student close to its teacher keeps its digits.
from libc.math cimport INFINITY

from cyloss._kernels.formulas.exponentials cimport TOTAL, add_odds, rest_in
from cyloss._kernels.formulas.logits cimport odds_of, plain_distance
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport (
    SHIFT, TARGET_TOP, Entry, Sample, Traits, zero_emit,
)
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    REAL_MAX, choose, equal, exp_nonpositive, expm1_nonpositive, less, log_one_plus, log_over,
    magnitude, mask, maximum, minimum, mul_add, only, splat, term, times_sign_of, unless, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport (
    DISTILLATION_LOSS, GENERAL, BARELY_MIXED, MIXED, REVERSED, TEACHER_LOGITS,
)


cdef enum:  # the prepass sums the student's exponentials, and from this slot on the teacher's
    TEACHER_SUMS = TOTAL + 1

cdef enum:  # the stats
    STUDENT_PEAK = TARGET_TOP + 1  # the largest p
    TEACHER_PEAK  # the largest q
    HALF_GAP  # half of log(TEACHER_PEAK / STUDENT_PEAK); NaN if either peak is NaN

cdef enum:  # the sums, halved so that they overflow only if the loss does
    HALF_LOSS
    HALF_STUDENT_SIDE  # of KL(p, m)

cdef enum:  # the factors
    PER_TERM
    HALF_MEAN  # of log(p / q) or log(p / m), under p

# The student's and the teacher's probabilities of one class.
ctypedef struct Pair:
    mask teacher_leads  # q > p
    vec apart  # the student's half distance minus the teacher's; infinite if just one is masked
    vec larger  # of p and q
    vec half_log  # half the log of the larger over the smaller
    vec ratio, ratio_less_one  # the smaller over the larger


cdef inline vec prepass_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    add_odds(k, plain_distance(k, entry.t, entry.stats[TARGET_TOP]), terms + TEACHER_SUMS)
    return add_odds(k, plain_distance(k, entry.x, top), terms)


cdef inline void prepass_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef vec students = rest_in(s.sums), teachers = rest_in(s.sums + TEACHER_SUMS)
    cdef vec gap = log_one_plus(
        magnitude(students - teachers) / (splat(1) + minimum(students, teachers))
    )
    s.stats[STUDENT_PEAK] = splat(1) / (splat(1) + students)
    s.stats[TEACHER_PEAK] = splat(1) / (splat(1) + teachers)
    s.stats[HALF_GAP] = times_sign_of(gap * splat(0.5), students - teachers)


cdef inline vec student_probability(const Constants* k, Entry entry, vec top) noexcept nogil:
    return odds_of(k, plain_distance(k, entry.x, top)) * entry.stats[STUDENT_PEAK]


cdef inline Pair pair_of(const Constants* k, Entry entry, vec top) noexcept nogil:
    cdef const vec* stats = entry.stats
    cdef vec students = plain_distance(k, entry.x, top)
    cdef vec teachers = plain_distance(k, entry.t, stats[TARGET_TOP])
    cdef vec apart = unless(equal(students, teachers), students - teachers)
    cdef vec half = mul_add(apart, splat(k.inverse_temperature), stats[HALF_GAP])
    cdef mask leads = less(splat(0), half)
    cdef vec peak = choose(leads, stats[TEACHER_PEAK], stats[STUDENT_PEAK])
    cdef Pair pair
    pair.teacher_leads, pair.apart, pair.half_log = leads, apart, magnitude(half)
    pair.larger = odds_of(k, choose(leads, teachers, students)) * peak
    pair.ratio = exp_nonpositive(pair.half_log * splat(-2))
    pair.ratio_less_one = expm1_nonpositive(pair.half_log * splat(-2))
    return pair


cdef inline vec half_divergence(Pair pair, mask first_leads, vec first_apart) noexcept nogil:
    """Returns half of a log(a / b) - a + b, where a is the first of the pair and b the other.

    If b alone is masked, the result is infinite however small a is.
    """
    cdef vec half_drop = pair.ratio_less_one * splat(0.5)
    return choose(equal(first_apart, splat(INFINITY)), first_apart, term(pair.larger, choose(
        first_leads, pair.half_log + half_drop, -half_drop - term(pair.ratio, pair.half_log)
    )))


cdef inline void finish_divergence(Sample* s, vec half_mean, vec slope) noexcept nogil:
    """Sets the loss and the gradient's factors. An infinite mean makes the gradient NaN."""
    cdef vec nan_or_zero = s.stats[HALF_GAP] * splat(0)
    s.value = splat(2) * maximum(splat(0), s.sums[HALF_LOSS]) + nan_or_zero
    s.factors[HALF_MEAN] = half_mean
    s.factors[PER_TERM] = s.scale * slope + mul_add(half_mean, splat(0), nan_or_zero)


# KL(q, p), whose gradient is p - q.

cdef inline vec forward_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef Pair pair = pair_of(k, entry, top)
    cdef vec drop = pair.larger * pair.ratio_less_one
    terms[HALF_LOSS] = half_divergence(pair, pair.teacher_leads, pair.apart)
    return choose(pair.teacher_leads, drop, splat(0) - drop)


cdef inline void forward_finish(const Constants* k, Sample* s) noexcept nogil:
    finish_divergence(s, splat(0), splat(k.inverse_temperature))


cdef inline vec forward_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return entry.x * factors[PER_TERM]


# KL(p, q), whose gradient is p (log(p / q) - KL(p, q)).

cdef inline vec reverse_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef Pair pair = pair_of(k, entry, top)
    terms[HALF_LOSS] = half_divergence(pair, ~pair.teacher_leads, -pair.apart)
    return entry.x


cdef inline void reverse_finish(const Constants* k, Sample* s) noexcept nogil:
    finish_divergence(s, s.sums[HALF_LOSS], splat(2 * k.inverse_temperature))


cdef inline vec centred(
    const Constants* k, Entry entry, vec half_log, const vec* factors
) noexcept nogil:
    """Returns the gradient: p times the excess of `half_log` over its mean, scaled."""
    cdef vec p = student_probability(k, entry, factors[SHIFT])
    return term(p, half_log - factors[HALF_MEAN]) * factors[PER_TERM]


cdef inline vec reverse_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef Pair pair = pair_of(k, entry, factors[SHIFT])
    return centred(k, entry, choose(pair.teacher_leads, -pair.half_log, pair.half_log), factors)


# The generalised Jensen-Shannon divergence of p and q from their mixture m = beta q + (1 - beta) p.
# Its gradient is that of (1 - beta) KL(p, m), with m held constant.

ctypedef struct Mixture:  # both members are halved
    vec loss  # the class's term, divided by the larger of p and q
    vec student_log  # log(p / m)


cdef inline Mixture mixture_of(const Constants* k, Pair pair) noexcept nogil:
    """Computes one class's term of the divergence, and its log(p / m).

    Logs are taken relative to the larger of p and q, or to the smaller if m is close to that.
    """
    cdef vec teachers = splat(k.teacher_share), students = splat(k.student_share)
    cdef vec of_larger = choose(pair.teacher_leads, teachers, students)
    cdef vec of_smaller = choose(pair.teacher_leads, students, teachers)
    cdef vec mixture = mul_add(of_smaller, pair.ratio, of_larger)  # m over the larger
    cdef vec excess = -of_larger * pair.ratio_less_one  # m minus the smaller, over the larger
    cdef mask low = less(of_larger, of_smaller) & less(excess, pair.ratio * splat(0.4))
    cdef vec half_log = splat(0.5) * log_over(
        choose(low, splat(1), mixture), choose(low, pair.ratio, splat(1)),
        choose(low, excess, of_smaller * pair.ratio_less_one),
    )
    cdef vec half_to_other = choose(low, pair.half_log, -minimum(splat(REAL_MAX), pair.half_log))
    return Mixture(
        choose(low, of_larger, of_smaller * pair.ratio) * half_to_other - mixture * half_log,
        only(low ^ pair.teacher_leads, half_to_other) - half_log,
    )


cdef inline vec mixed_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef Pair pair = pair_of(k, entry, top)
    cdef Mixture m = mixture_of(k, pair)
    cdef vec p = choose(pair.teacher_leads, pair.larger * pair.ratio, pair.larger)
    terms[HALF_LOSS], terms[HALF_STUDENT_SIDE] = pair.larger * m.loss, p * m.student_log
    return entry.x


cdef inline void mixed_finish(const Constants* k, Sample* s) noexcept nogil:
    finish_divergence(
        s, s.sums[HALF_STUDENT_SIDE], splat(2 * k.inverse_temperature * k.student_share)
    )


cdef inline vec mixed_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return centred(k, entry, mixture_of(k, pair_of(k, entry, factors[SHIFT])).student_log, factors)


cdef inline Traits comparing(int sums, bint keeps) noexcept nogil:
    return Traits(needs_top=True, sums=sums, keeps=keeps, dense=True, features=TEACHER_LOGITS)


cdef inline bint prepass_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(sweep, phase, comparing(4, False), prepass_terms, prepass_finish, zero_emit)


cdef inline bint forward_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(sweep, phase, comparing(1, True), forward_terms, forward_finish, forward_emit)


cdef inline bint reverse_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(sweep, phase, comparing(1, False), reverse_terms, reverse_finish, reverse_emit)


cdef inline bint mixed_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(sweep, phase, comparing(2, False), mixed_terms, mixed_finish, mixed_emit)


cdef inline void find_distillation_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == DISTILLATION_LOSS | GENERAL:
        kernel.prepass, kernel.run_phase = prepass_kernel, forward_kernel
    elif code == DISTILLATION_LOSS | REVERSED:
        kernel.prepass, kernel.run_phase = prepass_kernel, reverse_kernel
    elif code == DISTILLATION_LOSS | MIXED or code == DISTILLATION_LOSS | BARELY_MIXED:
        kernel.prepass, kernel.run_phase = prepass_kernel, mixed_kernel
