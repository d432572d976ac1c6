// What every kernel shares: how operands are read, and a little arithmetic.
#pragma once
#include "arguments.cuh"

#define INLINE __device__ __forceinline__

#define INFINITE real(INFINITY)
#define MAX_THREADS 1024
#define IGNORED (-1)
#define BAD_LABEL (-2)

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

INLINE real number_or_one(const Operand &operand, index_t position) {
    return operand.data ? number_at(operand.data, operand.dtype, item_of(operand, position)) : 1;
}

// The label, IGNORED or BAD_LABEL.
INLINE index_t label_of(const Problem &p, index_t sample) {
    const index_t item = item_of(p.target, sample);
    index_t label;
    if (p.target.dtype == INT64 || p.target.dtype == UINT64)
        label = reinterpret_cast<const index_t *>(p.target.data)[item];
    else if (p.target.dtype == INT32)
        label = reinterpret_cast<const int *>(p.target.data)[item];
    else
        label = p.target.dtype == BOOL ? p.target.data[item] != 0 : p.target.data[item];
    if (p.has_ignore_index && label == p.ignore_index) return IGNORED;
    return 0 <= label && label <= p.highest_label ? label : BAD_LABEL;
}

// NaN is outside too.
INLINE bool outside(real v, real lowest, real highest) { return !(lowest <= v && v <= highest); }

// Unlike fmax and fmin, these never swallow a NaN.
INLINE real at_least(real bound, real v) { return v < bound ? bound : v; }
INLINE real at_most(real bound, real v) { return v > bound ? bound : v; }

// Their product, but 0 for a zero coefficient even beside an infinity.
INLINE real term(real coefficient, real v) { return coefficient != 0 ? coefficient * v : 0; }

// What a class-axis sample's labels and weights say.
struct Weighting {
    real weight, label_weight;
    index_t label;  // negative if there is none
    bool bad;
};

INLINE Weighting weighting_of(const Problem &p, index_t sample) {
    Weighting w{number_or_one(p.weight, sample), 1, IGNORED, false};
    w.bad = outside(w.weight, 0, REAL_MAX);
    w.weight *= p.k.unit;
    if (p.has_labels) {
        w.label = label_of(p, sample);
        w.bad |= w.label == BAD_LABEL && w.weight != 0;
        if (w.label == IGNORED) w.weight = 0;
        if (p.class_weight.data && w.label >= 0)
            w.label_weight = reinterpret_cast<const real *>(p.class_weight.data)[w.label];
    }
    return w;
}

// The sample that an element of an (outer, classes, inner) array belongs to.
INLINE index_t sample_of(const Problem &p, index_t element) {
    return element / p.inner / p.classes * p.inner + element % p.inner;
}

INLINE index_t first_position() { return index_t(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE index_t position_step() { return index_t(gridDim.x) * blockDim.x; }

// 16-bit kernels have half the time for each element, and the hardware's approximations are
// within their bound.
#if CYLOSS_DTYPE < 2
INLINE real exponential(real x) { return __expf(x); }
#else
INLINE real exponential(real x) { return exp(x); }
#endif

// For a denominator between 2^-126 and 2^126.
INLINE float quotient(float a, float b) { return __fdividef(a, b); }
INLINE double quotient(double a, double b) { return a / b; }
