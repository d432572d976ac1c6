// The passes around a loss: its divisor before it, and its sum after it. The host awaits neither.
#include "reduce.cuh"
#include "../../_core/scales.h"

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

constexpr bool IN_DOUBLE = sizeof(real) == 8;

// One block.
KERNEL set_scales(const Divisor d) {
    const Partial weights = sum_of(d.partials, d.partial_count);
    real largest = 0;
    bool has_tiny = false, has_bad = false;
    for (index_t i = threadIdx.x; i < (d.class_weights ? d.classes : 0); i += THREADS) {
        const real weight = d.class_weights[i];
        largest = fmax(largest, weight);
        has_tiny |= 0 < weight && weight < real(tiny_weight(IN_DOUBLE));
        has_bad |= outside(weight, 0, REAL_MAX);
    }
    largest = reduce(whole_block(), largest, Larger());
    has_tiny = __syncthreads_or(has_tiny);
    has_bad = __syncthreads_or(has_bad);
    if (threadIdx.x != 0) return;
    const double divisor = d.fixed < 0 ? weights.total * d.repeats : d.fixed;
    const bool scales_classes = d.class_weights && !d.is_rescaled && !has_bad;
    const double class_scale =
        scales_classes ? class_weight_scale_for(largest, d.z_loss, IN_DOUBLE) : 1;
    // The GPU keeps subnormals, so it can sum a smaller divisor than the CPU, and 0 is exact.
    const bool is_extreme = d.may_rescale && divisor != 0 &&
                            has_extreme_weights(divisor, tiny_weight(IN_DOUBLE), class_scale,
                                                has_tiny, largest, IN_DOUBLE);
    const int status = weights.bad || has_bad ? BAD_INPUT : is_extreme ? EXTREME_WEIGHTS : DONE;
    Scales scales{1, 1, NAN, NAN, NAN};
    if (!has_bad && !is_extreme) {
        const LossScales s =
            loss_scales(divisor * class_scale, d.positions, d.is_weighted, d.grad_output, IN_DOUBLE);
        scales = {real(s.weight_scale), real(class_scale), real(s.value_scale),
                  real(s.gradient_scale), s.divisor};
    }
    *d.outcome = Outcome{scales, 0, status};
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
