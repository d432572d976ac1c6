// What the host passes to the kernels. _arguments.py reads this file to lay the structs out, so it
// holds only integer constants, enums without values, and structs of plain members.
#pragma once
#include "precision.cuh"

// As in _problem.pxd.
enum Dtype {
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    LONGDOUBLE,
    BOOL,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64
};

// A dense array whose item `position / repeat % period` belongs to a position.
// Numbers are of the prediction's dtype, `real`, bool or uint8. Labels are int64, int32 or bytes.
struct Operand {
    const unsigned char *data;      // null if absent
    index_t dtype, repeat, period;  // a period of 0 never repeats
};

// One block's share of a sum, and whether it met bad input.
struct Partial {
    double total;
    index_t bad;
};

// Each member is filled from the one of its name in _scales.pxd or _lowering.pxd.
struct Constants {
    real unit, value_scale, gradient_scale;
    real floor, positive_alpha, negative_alpha, gamma;
    real target_share, uniform_share, label_share, z_loss, inverse_temperature;
    double temperature, wide_inverse_temperature, softcap, inverse_softcap;
};

struct Problem {
    const Stored *x;
    Stored *result, *hessian;  // outputs are null if unwanted
    void *values;              // `Stored` for an elementwise loss, otherwise `real`
    Partial *partials;
    Operand target, weight, class_weight, pos_weight, grad_output;
    index_t count, classes, inner;  // count: elements, or else samples
    index_t has_labels, has_ignore_index, ignore_index, first_label, highest_label;
    Constants k;
};

// Class-axis operations. Each file of formulas names its own sums, factors and curvatures.

constexpr int MAX_SUMS = 4;

struct Sums {
    real top;  // the largest x, NaN aside
    real of[MAX_SUMS];
};

struct Factors {
    real top, scale;  // where the gradient's scale is 0, the result is 0
    real label_gradient, of[3];
    real label_hessian, curvatures[4];
};

enum Phase { WHOLE_ROWS, SEGMENT_SUMS, SEGMENT_SUMS_FROM_TOP, SEGMENT_RESULTS };

struct Tiling {
    Sums *segment_sums;  // for each sample, one for each segment
    Factors *factors;    // for each sample
    index_t phase;
    index_t outer_tiles, segments, inner_tiles;
    index_t tile_outer, segment, tile_inner;
    index_t team, team_stride;
    index_t class_pitch;  // items between a sample's classes in shared memory
    index_t skew;         // each next sample starts this many classes on, to spread over the banks
    index_t target_offset;  // bytes, in shared memory
};

struct ClassProblem {
    Problem p;
    Tiling tiling;
};

// Copies.

constexpr int MAX_AXES = 64;

// What a copy does to each item. Rounding could carry an invalid number into range, so a
// conversion that knows the valid range turns the others into NaN.
enum Conversion { AS_IT_IS, TO_LABEL, TO_ANY_NUMBER, TO_NONNEGATIVE, TO_UNIT_INTERVAL };

struct Copy {
    const unsigned char *source;
    unsigned char *target;
    index_t count, ndim, dtype, itemsize, conversion;
    index_t not_a_label;
    index_t lengths[MAX_AXES], source_strides[MAX_AXES], target_strides[MAX_AXES];  // fastest first
};
