// The passes around a loss: its divisor before it, and its sum after it. The host awaits neither.
#include "reduce.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// Bad weights and labels are left out of these sums, so that they spoil only their own samples.

// Where each weighs 1.
KERNEL count_labels(const Problem p) {
    unsigned counted = 0;
    bool bad = false;
    for (index_t sample = first_position(); sample < p.count; sample += position_step()) {
        const index_t label = stored_label(p, sample);
        const bool counts = !is_ignored(p, label), in_range = is_in_range(p, label);
        counted += counts & in_range, bad |= counts & !in_range;
    }
    leave_partial(p.partials, counted, bad);
}

KERNEL sum_sample_weights(const Problem p) {
    double total = 0;
    bool bad = false;
    for (index_t sample = first_position(); sample < p.count; sample += position_step()) {
        const Weighting w = weighting_of(p, Scales{1, 1, 0, 0, 0}, sample);
        double product = double(w.weight) * w.label_weight;
        if (sizeof(real) == 8 && w.weight > 0 && w.label_weight > 0)
            product = fmax(product, double(REAL_TRUE_MIN));  // so that it asks for rescaling
        if (!w.bad) total += product;
        bad |= w.bad;
    }
    leave_partial(p.partials, total, bad);
}

// For focal labels, or dense targets that may be ignored. The loss's own kernel checks them.
KERNEL sum_element_weights(const Problem p) {
    double total = 0;
    bool bad = false;
    for (index_t element = first_position(); element < p.count; element += position_step()) {
        const real weight = number_or_one(p.weight, element);
        if (outside(weight, 0, REAL_MAX))
            bad = true;
        else if (p.has_labels ? label_of(p, sample_of(p, element)) != IGNORED
                              : !is_ignored_target(p, number_or_one(p.target, element)))
            total += weight;
    }
    leave_partial(p.partials, total, bad);
}

INLINE Partial sum_of(const Partial *partials, index_t count) {
    double total = 0;
    bool bad = false;
    for (index_t i = threadIdx.x; i < count; i += THREADS)
        total += partials[i].total, bad |= partials[i].bad != 0;
    return block_sum(total, bad);
}

// The rest of the divisor follows _scales.pxd, which gives the reasons.
constexpr int LARGEST_EXPONENT = sizeof(real) == 8 ? 1022 : 126;
constexpr double TINY_WEIGHT = sizeof(real) == 8 ? 0x1p-511 : 0x1p-63;
constexpr double HUGE_WEIGHT = sizeof(real) == 8 ? 0x1p255 : 0x1p31;

INLINE double class_unit_for(const Divisor &d, real largest) {
    if (!d.class_weights || d.is_rescaled) return 1;
    int exponent = largest > 0 ? ilogb(double(largest)) : 0;
    if (d.unweighted_cost != 0) exponent = max(exponent, min(ilogb(d.unweighted_cost), 0));
    exponent = exponent < 0 ? -exponent : min(LARGEST_EXPONENT / 2 - exponent, 0);
    return ldexp(1.0, min(exponent, LARGEST_EXPONENT));
}

// `divisor` has the class unit in it.
INLINE Scales scales_for(const Divisor &d, double divisor, double class_unit) {
    if (divisor == 0) return Scales{1, real(class_unit), 0, 0, 0};
    int exponent = 0;
    if (d.is_weighted && divisor < 1) exponent = -1 - ilogb(divisor);
    if (d.is_weighted && divisor > 2.0 * d.positions) exponent = -ilogb(divisor / d.positions);
    exponent = max(-LARGEST_EXPONENT, min(exponent, LARGEST_EXPONENT));
    divisor = ldexp(divisor, exponent);
    return Scales{real(ldexp(1.0, exponent)), real(class_unit), real(1 / divisor),
                  real(d.grad_output / divisor), divisor};
}

// One block.
KERNEL set_scales(const Divisor d) {
    const Partial weights = sum_of(d.partials, d.partial_count);
    real largest = 0;
    bool has_tiny = false, has_bad = false;
    for (index_t i = threadIdx.x; i < (d.class_weights ? d.classes : 0); i += THREADS) {
        const real weight = d.class_weights[i];
        largest = fmax(largest, weight);
        has_tiny |= 0 < weight && weight < real(TINY_WEIGHT);
        has_bad |= outside(weight, 0, REAL_MAX);
    }
    largest = reduce(whole_block(), largest, Larger());
    has_tiny = __syncthreads_or(has_tiny);
    has_bad = __syncthreads_or(has_bad);
    if (threadIdx.x != 0) return;
    const double divisor = d.fixed < 0 ? weights.total * d.repeats : d.fixed;
    const double class_unit = has_bad ? 1 : class_unit_for(d, largest);
    const bool is_extreme = d.may_rescale && divisor != 0 &&
                            (divisor < TINY_WEIGHT || !(divisor * class_unit < INFINITY) ||
                             has_tiny || largest > HUGE_WEIGHT);
    const int status = weights.bad || has_bad ? BAD_INPUT : is_extreme ? EXTREME_WEIGHTS : DONE;
    *d.outcome = Outcome{has_bad || is_extreme ? Scales{1, 1, NAN, NAN, NAN}
                                               : scales_for(d, divisor * class_unit, class_unit),
                         0, status};
}

// One block.
KERNEL conclude(const Conclusion c) {
    const bool failed = has_failed(c.so_far);
    Outcome outcome = c.so_far ? *c.so_far : Outcome{c.scales, 0, DONE};
    const Partial sum = sum_of(c.partials, failed ? 0 : c.partial_count);
    if (threadIdx.x != 0) return;
    if (sum.bad) outcome.status = BAD_INPUT;
    const double divisor = outcome.scales.divisor;
    outcome.loss = failed || sum.bad ? NAN : divisor != 0 ? sum.total / divisor : 0;
    *c.outcome = outcome;
    if (c.loss) *c.loss = outcome.loss;
}
