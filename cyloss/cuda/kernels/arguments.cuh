// What the host passes to the kernels. _arguments.py reads this file to lay the structs out, so it
// holds only integer constants, enums without values, and structs of plain members.
#pragma once
#include "precision.cuh"

// As in _core/problem.pxd.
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
// Numbers are of the prediction's dtype, `real`, bool or uint8. Labels are int64, int32 or bytes,
// and never repeat.
struct Operand {
    const unsigned char *data;  // null if absent
    index_t repeat, period;     // a period of 0 never repeats
    int dtype;
};

// One block's share of a sum, and whether it met bad input.
struct Partial {
    double total;
    index_t bad;
};

// What follows from the divisor; see _core/scales.pxd.
struct Scales {
    real weight_scale, class_weight_scale, value_scale, gradient_scale;
    double divisor;
};

enum Status { DONE, BAD_INPUT, EXTREME_WEIGHTS };

// What one launch tells the next, and the last one tells the host.
struct Outcome {
    Scales scales;
    double loss;
    index_t status;
};

// Each member is filled from the one of its name in _core/lowering.pxd.
struct Constants {
    real floor, positive_alpha, negative_alpha, per_class_alpha, gamma;
    real target_share, uniform_share, label_share, z_loss, inverse_temperature;
    real teacher_share, student_share, lowest_sign;
    double temperature, wide_inverse_temperature, softcap, inverse_softcap;
};

// Where contiguous rows begin, in items: `pitch` apart, in slabs of `per_slab` unless that is 0.
struct Rows {
    index_t pitch, per_slab, slab_pitch;
};

struct Problem {
    const Stored *x;
    Stored *result, *hessian;  // outputs are null if unwanted
    void *values;              // `Stored` for an elementwise loss, otherwise `real`
    real *second;              // the entropy, or a sum's sign
    index_t *rank;
    Partial *partials;
    const Outcome *so_far;  // if null, `scales` holds
    Operand target, weight, class_weight, pos_weight, grad_output;
    Rows x_rows, result_rows;
    index_t count, classes, inner;  // count: elements, or else samples
    index_t ignore_index, first_label, highest_label;
    real ignored_target;
    int has_labels, has_ignore_index, has_ignored_target;
    int stops;  // after bad input. Otherwise that gives NaN, and the rest is computed
    Scales scales;
    Constants k;
};

struct Divisor {
    const Partial *partials;  // of the weights, each of which counts `repeats` times
    const real *class_weights;
    Outcome *outcome;
    index_t partial_count, classes, positions;
    int is_weighted, may_rescale, is_rescaled;
    double fixed;  // or negative, for the sum of the weights
    double repeats, grad_output, z_loss;
};

struct Conclusion {
    const Partial *partials;
    const Outcome *so_far;  // if null, `scales` holds
    Outcome *outcome;
    double *loss;  // or null
    index_t partial_count;
    Scales scales;
};

// Class-axis operations. Each file of formulas names its own sums, factors and curvatures.

constexpr int MAX_SUMS = 4;
constexpr int THREADS = 256;  // in every block
// Packs of 16 bytes that a thread holds of a row. Half as many beside dense operands, or in double.
constexpr int HELD_PACKS = 8;

// What the formulas know of a sample beforehand, beside its top.
struct Stats {
    real label_logit;  // for an operation that ranks
    real target_top;   // for one with a prepass: the largest t, and what the prepass leaves
    real of[3];
};

struct Sums {
    real top;  // the largest x, NaN aside
    real of[MAX_SUMS];
    real bad;  // not 0 after a bad entry
    Stats stats;
};

struct Factors {
    real top, scale;
    real filler;  // the whole result, where the gradient's scale is 0
    real label_gradient, of[3];
    real label_hessian, curvatures[4];
    Stats stats;
};

enum Phase { WHOLE_ROWS, SEGMENT_SUMS, SEGMENT_SUMS_FROM_TOP, SEGMENT_RESULTS };

struct Tiling {
    Sums *segment_sums;  // for each sample, one for each segment
    Factors *factors;    // for each sample
    index_t tasks;       // tiles, or else the rows' segments
    int phase;
    int segments, segment;  // for each sample, and the classes in each
    int team, team_shift;   // threads for each sample, and their log2
    int inner_tiles, tile_outer, tile_inner;
};

struct ClassProblem {
    Problem p;
    Tiling tiling;
};

// Copies.

constexpr int MAX_AXES = 64;

// What a copy does to each item. A conversion that knows the valid range never rounds an invalid
// number into it. TO_POSITIVE_OR_ZERO never rounds to 0 either, so that a weight which needs
// rescaling still shows.
enum Conversion {
    AS_IT_IS,
    TO_LABEL,
    TO_ANY_NUMBER,
    TO_NONNEGATIVE,
    TO_POSITIVE_OR_ZERO,
    TO_UNIT_INTERVAL
};

struct Copy {
    const unsigned char *source;
    unsigned char *target;
    const Outcome *only_if_done;  // or null
    index_t count, ndim, dtype, itemsize, conversion;
    index_t not_a_label;
    index_t lengths[MAX_AXES], source_strides[MAX_AXES], target_strides[MAX_AXES];  // fastest first
};
