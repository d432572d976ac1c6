// The structs and constants that the host passes to the kernels. _arguments.py parses this file to
// build the same structs in Python, so it may hold only integer constants, enums without explicit
// values, and structs of plain members.
#pragma once
#include "precision.cuh"

// The dtype codes, in the same order as in _core/problem.pxd.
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

// An input other than the prediction: a dense array, broadcast so that each position reads the item
// `position / repeat % period`. Numbers are of the prediction's dtype, `real`, bool or uint8.
// Labels are int64, int32 or bytes, and are never broadcast. totals.cu reads a few more dtypes.
struct Operand {
    const unsigned char *data;  // null if absent
    index_t repeat, period;     // a period of 0 means that the array does not wrap around
    int dtype;
};

// One block's share of a sum, which is total * 2^exponent, and whether it met bad input.
struct Partial {
    double total;
    int bad, exponent;
};

// The scale factors that follow from the divisor; see _core/scales.h.
struct Scales {
    real weight_scale, value_scale, gradient_scale;
    real z_loss;  // scaled as the class weights are, since none of them multiplies it
    double divisor;
};

enum Status { DONE, BAD_INPUT };

// The state of a call. `set_scales` writes it, and the loss's last block adds the outcome.
struct CallState {
    Scales scales;
    double loss;
    int status;
    unsigned int finished_blocks;  // those of the running launch that have left their partial sum
    // For `scale_weights`; see `Rescaling` in _core/problem.pxd.
    int weight_exponent, class_exponent, moves_class_exponent;
};

constexpr int CAP_TERMS = 8;

// A soft cap, in the form that formulas/small_caps.cuh evaluates in float. See _core/caps.pxd.
// The members are those of the `Cap` there, in its order.
struct Cap {
    real edge, rate, series[CAP_TERMS];
    real bound, bound_low, inverse_square_bound, decay, decay_low;
};

// The options, as the formulas use them. Members are filled by name from _core/lowering.pxd.
struct Constants {
    real floor, positive_alpha, negative_alpha, per_class_alpha, gamma;
    real target_share, uniform_share, label_share, inverse_temperature;
    real teacher_share, student_share, lowest_sign, second_grad_output;
    double temperature, wide_inverse_temperature, softcap, inverse_softcap;
    Cap cap;
};

// What `set_scales` takes from the call's options.
struct Divisor {
    double fixed;  // times 2^fixed_exponent, the divisor if it is no sum and is not on the GPU
    double fixed_exponent, grad_output, z_loss;
};

// Where contiguous rows begin, in items. Rows are `pitch` apart. If `per_slab` is not 0, they come
// in groups (slabs) of that many, which are `slab_pitch` apart.
struct Rows {
    index_t pitch, per_slab, slab_pitch;
};

// One call's arrays, sizes and options. The prediction `x` has the shape (outer, classes, inner).
struct Problem {
    const Stored *x;
    Stored *result, *hessian;  // outputs are null if unwanted
    void *values;              // `Stored` for an elementwise loss, otherwise `real`
    real *second;              // the entropy, or a sum's sign
    index_t *rank;
    // Stored sums, (parts, count, width) and (count, width); see `Problem` in _core/problem.pxd.
    const double *sums;
    double *sums_out;
    void *loss;         // the reduced loss of a call on a stream: a double, or else a `real`
    Partial *partials;  // one for each block; null if nothing reads the loss's sum or the status
    CallState *state;   // if null, use `scales`
    Operand target, weight, class_weight, pos_weight, grad_output, second_grad_output;
    Rows x_rows, result_rows;
    index_t count, classes, inner;  // count is of positions: elements or samples
    index_t ignore_index, first_label, highest_label, parts;
    real ignored_target;
    int has_labels, has_ignore_index, has_ignored_target, loss_is_double, only_sums;
    int stops_on_error;  // if 0, bad input gives NaN and later kernels still run
    // The rest follows from the numeric options, and is filled in anew for each call.
    Scales scales;
    Divisor divisor;
    Constants k;
};

// What the kernels of totals.cu add up, to get a mean's divisor or to validate the weights.
enum Summed { NOTHING, KEPT_LABELS, SAMPLE_WEIGHTS, ELEMENT_WEIGHTS };

// The argument of those kernels. Its `p` holds the weights as the caller gave them.
struct Totals {
    Problem p;
    real *scaled_weights, *scaled_class_weights;  // null unless `scale_weights` is launched
    Operand normalizer;                           // if it is on the GPU
    double *divisor_out;                          // if the call only sums the divisor
    index_t partial_count, weight_count;          // the lengths of p.partials and scaled_weights
    index_t positions;  // the loss's; `p.count` is less if only some are needed for the sum
    index_t repeats;    // how often each summed weight counts in the divisor; 0 if that is no sum
    int summed;
    int is_weighted, is_fg_num, only_label_counts;
    int weights_cancel;  // in the divisor, so that even those too small for `real` matter
};

// Class-axis operations. Each file of formulas names the entries of `of` and `curvatures` in enums.

constexpr int MAX_SUMS = 4;
constexpr int THREADS = 256;  // in every block
// The most packs (16 bytes each) of a row that a thread holds in registers; see RowSlice::HELD.
constexpr int HELD_PACKS = 8;

// What the formulas know of a sample before its terms are added, apart from its top.
struct Stats {
    real label_logit;  // for an operation that ranks
    real target_top;   // the largest t, for an operation with a prepass
    real of[3];        // the results of the prepass, or of `prepare`
};

// What `terms` accumulates over a sample's classes.
struct Sums {
    real top;  // the largest x, ignoring NaN
    real of[MAX_SUMS];
    real bad;  // not 0 after a bad entry
    Stats stats;
};

// What `finish` works out once for a sample, so that `emit` can compute each class's result.
struct Factors {
    real top, scale;
    real fill_value;  // every class's result if `scale` is 0
    real label_gradient, of[3];
    real label_hessian, curvatures[4];
    Stats stats;
};

// What one launch does with its samples. A sample that is split into segments takes several.
enum Phase {
    WHOLE_ROWS,             // everything, for samples that are not split
    SEGMENT_SUMS,           // sum each segment relative to its own top
    SEGMENT_SUMS_FROM_TOP,  // sum each segment again, given the whole sample's top and stats
    SEGMENT_RESULTS         // emit each segment's results
};

// How the array is divided among blocks and threads, as chosen in _tiling.py.
struct Tiling {
    Sums *segment_sums;  // for each sample, one for each segment
    Factors *factors;    // for each sample
    index_t tasks;       // the number of tiles (tiles.cuh) or of row segments (rows.cuh)
    int phase;
    int joins_parts;        // `merge_loop` reads the problem's stored sums, and not the segments'
    int segments, segment;  // segments in a sample, and classes in a segment
    int team, team_shift;   // threads for each sample, and the log2 of that number
    int inner_tiles, tile_outer, tile_inner;
};

struct ClassProblem {
    Problem p;
    Tiling tiling;
};

constexpr int MAX_AXES = 64;

// What a copy does to each item. A conversion that knows the valid range never rounds an invalid
// number into it.
enum Conversion { AS_IT_IS, TO_LABEL, TO_ANY_NUMBER, TO_NONNEGATIVE, TO_UNIT_INTERVAL };

// The argument of the kernel `copy`. Strides are in bytes.
struct Copy {
    const unsigned char *source;
    unsigned char *target;
    const CallState *skip_if_failed;  // or null
    index_t count, ndim, dtype, itemsize, conversion;
    index_t not_a_label;  // the invalid label that replaces a float which is not an integer
    index_t lengths[MAX_AXES], source_strides[MAX_AXES], target_strides[MAX_AXES];  // fastest first
};

// The argument of the kernel `scale`. `source` is dense, and may be `target`.
struct Scaling {
    Operand source;
    unsigned char *target;
    const double *factor;
    index_t count;
};
