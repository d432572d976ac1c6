// The kernels that run around a loss: they compute its divisor before it and its sum after it.
// Their results stay on the GPU, so the host need not wait between launches.
#include "reduce.cuh"
#include "../../_core/scales.h"

// The next three kernels sum the mean's divisor, leaving one partial sum for each block. They leave
// out bad weights and labels, so that those spoil only their own samples.

// Counts the labels that are not ignored, for a call without weights.
KERNEL count_labels(const Problem p) {
    unsigned counted = 0;
    bool bad = false;
    for (index_t sample = first_position(); sample < p.count; sample += position_step()) {
        const index_t label = stored_label(p, sample);
        const bool counts = !is_ignored(p, label), in_range = is_in_range(p, label);
        counted += counts & in_range, bad |= counts & !in_range;
    }
    write_partial(p.partials, counted, bad);
}

// Sums the samples' weights, each times its label's class weight.
KERNEL sum_sample_weights(const Problem p) {
    double total = 0;
    bool bad = false;
    for (index_t sample = first_position(); sample < p.count; sample += position_step()) {
        const Weighting w = weighting_of(p, Scales{1, 1, 0, 0, 0}, sample);
        double product = double(w.weight) * w.label_weight;
        if (sizeof(real) == 8 && w.weight > 0 && w.label_weight > 0)
            product = fmax(product, double(REAL_TRUE_MIN));  // an underflow must trigger rescaling
        if (!w.bad) total += product;
        bad |= w.bad;
    }
    write_partial(p.partials, total, bad);
}

// Sums the weights of the elements that are not ignored, for focal labels or dense targets. The
// loss's own kernel validates those labels and targets.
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
    write_partial(p.partials, total, bad);
}

INLINE Partial sum_of(const Partial *partials, index_t count) {
    double total = 0;
    bool bad = false;
    for (index_t i = threadIdx.x; i < count; i += THREADS)
        total += partials[i].total, bad |= partials[i].bad != 0;
    return block_sum(total, bad);
}

constexpr bool IN_DOUBLE = sizeof(real) == 8;

// Validates the class weights and turns the divisor into the call's scales. Runs as one block.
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
        const LossScales s = loss_scales(divisor * class_scale, d.positions, d.is_weighted,
                                         d.grad_output, IN_DOUBLE);
        scales = {real(s.weight_scale), real(class_scale), real(s.value_scale),
                  real(s.gradient_scale), s.divisor};
    }
    *d.state = CallState{scales, 0, status};
}

// Adds up the loss's partial sums and divides by the divisor. Runs as one block.
KERNEL conclude(const Conclusion c) {
    const bool failed = has_failed(c.previous);
    CallState state = c.previous ? *c.previous : CallState{c.scales, 0, DONE};
    const Partial sum = sum_of(c.partials, failed ? 0 : c.partial_count);
    if (threadIdx.x != 0) return;
    if (sum.bad) state.status = BAD_INPUT;
    const double divisor = state.scales.divisor;
    state.loss = failed || sum.bad ? NAN : divisor != 0 ? sum.total / divisor : 0;
    *c.state = state;
    if (c.loss) *c.loss = state.loss;
}
