# Computes the cross entropy of logits with a target on every class, as with dense targets or label
# smoothing. The plain, tempered and capped variants pass in their distance below the top.
from cyloss._kernels.formulas.exponentials cimport (
    TOTAL, add_exponential, rebase_exponentials, rest_of, set_curvatures, softmax_hessian,
)
from cyloss._kernels.formulas.logits cimport HalfDistance, z_of
from cyloss._kernels.loops.class_formulas cimport Entry, Sample
from cyloss._kernels.vector cimport (
    REAL_MAX, exp_nonpositive, log_one_plus, mul_add, nan_if, nonzero, only, outside, real, splat,
    term, vec,
)
from cyloss._core.lowering cimport Constants


cdef enum:  # the sums, after those of the exponentials
    MASS = TOTAL + 1  # the sum of the weighted targets
    HALF_DISTANCE  # the sum of each half distance times its weighted target
    BAD_TARGETS  # NaN if any target is invalid, or else 0

cdef enum:  # the factors
    WHOLE_MASS  # MASS, plus the label's weighted target and the z-loss's derivative
    SCALE_OVER_TOTAL
    PER_TARGET


cdef inline vec weighted_target(const Constants* k, Entry entry) noexcept nogil:
    return entry.w * mul_add(splat(k.target_share), entry.t, splat(k.uniform_share))


cdef inline vec dense_terms(
    const Constants* k, Entry entry, vec half_distance, vec* terms
) noexcept nogil:
    terms[MASS] = weighted_target(k, entry)
    terms[HALF_DISTANCE] = term(terms[MASS], half_distance)
    terms[BAD_TARGETS] = nan_if(outside(entry.t, 0, REAL_MAX), splat(0))
    return add_exponential(z_of(half_distance), terms)


cdef inline void dense_rebase(const vec* lone, vec own_top, vec top, vec* sums) noexcept nogil:
    sums[HALF_DISTANCE] += term(sums[MASS], lone[HALF_DISTANCE] / lone[MASS])
    rebase_exponentials(lone, own_top, top, sums)


cdef inline vec dense_gradient(vec e, vec target, const vec* factors) noexcept nogil:
    """Returns scale (mass p - target), arranged to stay accurate at a one-hot row's top class.

    With the mass in it, the gradient is right even for targets that do not sum to 1.
    """
    cdef vec residual = mul_add(factors[WHOLE_MASS], e, -target)
    return mul_add(residual, factors[SCALE_OVER_TOTAL], target * factors[PER_TARGET])


cdef inline void dense_finish(
    const Constants* k, Sample* s, HalfDistance distance, vec log_partition, real slope
) noexcept nogil:
    """Computes a sample's loss, with any z-loss, and the factors of its derivatives.

    The caller passes the top, after the temperature and the cap, as `log_partition`; adding
    log(1 + rest) completes it. `slope` is the derivative of such a transformed logit.
    """
    cdef vec rest = rest_of(s), z = z_of(distance(k, s.picked, s.top)), e = exp_nonpositive(z)
    cdef vec at_label = s.label_weight * splat(k.label_share), mass = s.sums[MASS] + at_label
    cdef vec log_total = log_one_plus(rest), scale = s.scale * splat(slope)
    cdef vec distances = s.sums[HALF_DISTANCE] + s.sums[HALF_DISTANCE]
    cdef vec hessian_scale = scale * splat(k.inverse_temperature / k.last_hessian_factor)
    s.value = term(mass, log_total) + distances - term(at_label, z)
    s.bad = nonzero(s.sums[BAD_TARGETS])
    set_curvatures(s, hessian_scale * mass, splat(0), splat(0))
    s.label_hessian = softmax_hessian(k, e, s.curvatures)
    if k.z_loss != 0:
        log_partition += log_total
        s.value += splat(k.z_loss) * log_partition * log_partition
        mass += splat(2 * k.z_loss) * log_partition
    else:
        s.scale = only(nonzero(mass), s.scale)
    s.factors[WHOLE_MASS] = mass
    s.factors[SCALE_OVER_TOTAL] = scale / (splat(1) + rest)
    s.factors[PER_TARGET] = -rest * s.factors[SCALE_OVER_TOTAL]
    s.label_gradient = dense_gradient(
        e, mul_add(s.label_weight, splat(k.uniform_share), at_label), s.factors
    )


cdef inline void leave_only_label(Sample* s) noexcept nogil:
    """Zeroes the targets' sums for `dense_finish`, in a kernel that sums only the exponentials."""
    s.sums[MASS] = s.sums[HALF_DISTANCE] = s.sums[BAD_TARGETS] = splat(0)


cdef inline vec targetless_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return entry.x * factors[WHOLE_MASS] * factors[SCALE_OVER_TOTAL]


cdef inline vec dense_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return dense_gradient(entry.x, weighted_target(k, entry), factors)
