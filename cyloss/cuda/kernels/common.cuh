// Helpers for every kernel: reading operands, labels and weights, and NaN-aware arithmetic.
#pragma once
#include "arguments.cuh"

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// A file of formulas has dozens of kernels, and a call needs few. If CYLOSS_ONLY names one, the
// others are left empty, which takes no time to compile.
#ifdef CYLOSS_ONLY
#define QUOTED(name) #name
#define TEXT_OF(macro) QUOTED(macro)
__device__ constexpr bool is_same_text(const char *a, const char *b) {
    return *a == *b && (*a == 0 || is_same_text(a + 1, b + 1));
}
#define IS_WANTED(name) is_same_text(#name, TEXT_OF(CYLOSS_ONLY))
#else
#define IS_WANTED(name) true
#endif

#define INFINITE real(INFINITY)
#define IGNORED (-1)
#define BAD_LABEL (-2)

INLINE bool has_failed(const CallState *state) { return state && state->status == BAD_INPUT; }
INLINE bool is_stopped(const Problem &p) { return p.stops_on_error && has_failed(p.state); }
INLINE Scales scales_of(const Problem &p) { return p.state ? p.state->scales : p.scales; }

// The index of the operand's item that is broadcast to a position.
INLINE index_t item_of(const Operand &operand, index_t position) {
    if (operand.repeat != 1) position /= operand.repeat;
    return operand.period ? position % operand.period : position;
}

INLINE real byte_value(unsigned char byte, int dtype) { return dtype == BOOL ? byte != 0 : byte; }

template <class Index> INLINE real number_at(const unsigned char *data, int dtype, Index item) {
    if (dtype == CYLOSS_DTYPE) return real(reinterpret_cast<const Stored *>(data)[item]);
    if (dtype == REAL_DTYPE) return reinterpret_cast<const real *>(data)[item];
    return byte_value(data[item], dtype);
}

// The operand's value at a position, or 1 if the operand is absent.
INLINE real number_or_one(const Operand &operand, index_t position) {
    return operand.data ? number_at(operand.data, operand.dtype, item_of(operand, position)) : 1;
}

INLINE index_t stored_label(const Problem &p, index_t sample) {
    if (p.target.dtype == INT64 || p.target.dtype == UINT64)
        return reinterpret_cast<const index_t *>(p.target.data)[sample];
    if (p.target.dtype == INT32) return reinterpret_cast<const int *>(p.target.data)[sample];
    return p.target.dtype == BOOL ? p.target.data[sample] != 0 : p.target.data[sample];
}

INLINE bool is_ignored(const Problem &p, index_t label) {
    return (p.has_ignore_index != 0) & (label == p.ignore_index);
}

INLINE bool is_in_range(const Problem &p, index_t label) {
    return (label >= 0) & (label <= p.highest_label);
}

// Returns a sample's label, or IGNORED, or BAD_LABEL if the label is out of range.
INLINE index_t label_of(const Problem &p, index_t sample) {
    const index_t label = stored_label(p, sample);
    return is_ignored(p, label) ? IGNORED : is_in_range(p, label) ? label : BAD_LABEL;
}

INLINE bool is_ignored_target(const Problem &p, real t) {
    return p.has_ignored_target && (t == p.ignored_target || (isnan(t) && isnan(p.ignored_target)));
}

// Whether v is NaN or lies outside the closed range.
INLINE bool outside(real v, real lowest, real highest) { return !(lowest <= v && v <= highest); }

// Clamp v to a bound. Unlike fmax and fmin, these return NaN if v is NaN.
INLINE real at_least(real bound, real v) { return v < bound ? bound : v; }
INLINE real at_most(real bound, real v) { return v > bound ? bound : v; }

// coefficient * v, except that a zero coefficient gives 0 even if v is infinite or NaN.
INLINE real term(real coefficient, real v) { return coefficient != 0 ? coefficient * v : 0; }

// The class weights, which `scale_weights` has scaled.
INLINE const real *class_weights_of(const Problem &p) {
    return reinterpret_cast<const real *>(p.class_weight.data);
}

// A sample's label and scaled weights, in a class-axis operation. An ignored sample weighs 0.
struct Weighting {
    real weight, label_weight;
    index_t label;
    bool has_label, bad;
};

INLINE Weighting weighting_of(const Problem &p, const Scales &scales, index_t sample) {
    Weighting w{scales.weight_scale, 1, 0, false, false};
    if (p.weight.data) {
        const real weight = number_or_one(p.weight, sample);
        w.weight *= weight, w.bad = outside(weight, 0, REAL_MAX);
    }
    if (!p.has_labels) return w;
    w.label = stored_label(p, sample);
    const bool ignored = is_ignored(p, w.label), in_range = is_in_range(p, w.label);
    w.weight = ignored ? 0 : w.weight, w.has_label = in_range & !ignored;
    w.bad |= !in_range & (w.weight != 0);
    if (p.class_weight.data && w.has_label) w.label_weight = class_weights_of(p)[w.label];
    return w;
}

// The sample that an element of an (outer, classes, inner) array belongs to.
INLINE index_t sample_of(const Problem &p, index_t element) {
    return element / p.inner / p.classes * p.inner + element % p.inner;
}

// The start and step of a grid-stride loop.
INLINE index_t first_position() { return index_t(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE index_t position_step() { return index_t(gridDim.x) * blockDim.x; }

template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }
