// The interface of class-axis operations, and the steps that each sample goes through.
//
// An operation is a struct derived from Operation, with up to four formulas:
//   terms    adds one class to its sample's sums; if `transforms_x`, it returns the x for `emit`
//   finish   turns a sample's sums into its value and the factors that `emit` needs
//   emit     computes one class's result
//   hessian  computes one class's second derivative, from the same x as `emit`
//
// An operation that compares x with a second row of logits in t names a Prepass. That is another
// operation, whose `terms` and `finish` run first and leave stats for the main one.
//
// A team of threads shares a sample's classes, in rows.cuh or tiles.cuh. If the classes are too
// many, or the samples too few to fill the GPU, each sample is split into segments and read twice:
// first for each segment's sums and then, once `merge_loop` has joined those, for the results.
// A call that only stores its sums, or that is given them, runs just one of those passes.
#pragma once
#include <type_traits>

#include "elementary.cuh"
#include "reduce.cuh"

// The inputs of one class of one sample.
struct Entry {
    real x, t, w;   // the prediction, the dense target (0 with labels) and the class weight (or 1)
    bool precedes;  // whether this class comes before the label's; for an operation that ranks
};

// What `finish` works on. It reads the members before `value`, and sets the results.
struct Sample {
    Sums sums;
    real picked, label_weight;  // x and w at the label
    real z_loss;                // scaled as w is
    real second_scale;          // like `factors.scale`, for a second upstream gradient
    bool wants_hessian;
    real value, second;
    index_t last_sum;  // the last sum as an exact integer: the rank, for an operation that ranks
    Factors factors;
    bool bad;
};

// The base of class-axis operations, with the default of each trait and formula.
struct Operation {
    using Prepass = void;
    // A version of the operation for packs of logits that are all smaller than `k.cap.edge`.
    using Shortcut = void;
    // A prepass also finds the top of t, and the second half of its sums is relative to that top.
    static constexpr bool is_prepass = false;
    static constexpr bool ranks = false;        // computes the label's rank
    static constexpr bool has_second = false;   // has a second result for each sample
    static constexpr bool has_heights = false;  // the top is the largest `height` instead of x
    static constexpr bool has_second_upstream = false;
    static constexpr bool needs_top = false;
    static constexpr int sums = 0;               // how many; if 0, only the label's entry is read
    static constexpr bool transforms_x = false;  // `terms` returns something other than x
    static constexpr bool dense = false;         // reads t and w
    static constexpr bool has_class_weights = true;
    static constexpr bool holds_targets = false;  // t is held in registers; never with labels
    static constexpr bool has_hessian = false;
    static constexpr bool is_heavy = sizeof(real) == 8;  // its formulas need many registers
    static INLINE real height(Entry e) { return e.x; }
    // Stores in the stats whatever `terms` needs to know of the top.
    static INLINE void prepare(const Constants &, Sums &) {}
    static INLINE real terms(const Constants &, Entry e, Sums &, bool &) { return e.x; }
    static INLINE real emit(const Constants &, Entry, const Factors &) { return 0; }
    static INLINE real hessian(const Constants &, real, const Factors &) { return 0; }
    // Converts sums that are relative to one top into sums relative to a higher top.
    template <class T> static INLINE void rebase(const Constants &, T *, real, real) {}
    // Whether `rebase` cannot work with these options, so that the top has to be found first.
    static INLINE bool needs_top_first(const Constants &) { return false; }
    // Adjusts the sums of a sample whose top is -inf, before `finish`.
    static INLINE void all_masked(Sums &) {}
};

template <class Op> constexpr bool has_prepass = !std::is_void_v<typename Op::Prepass>;

// A team's sample, or one segment of it.
struct Task {
    index_t sample;
    int segment;
    index_t first;  // the index that its first element would have in a dense array
    bool exists, is_leader;  // the leader is the member that writes the sample's value
};

INLINE index_t row_start(const Rows &rows, index_t sample) {
    if (!rows.per_slab) return sample * rows.pitch;
    const index_t slab = sample / rows.per_slab;
    return slab * rows.slab_pitch + (sample - slab * rows.per_slab) * rows.pitch;
}

// Clamps the top that `terms` gets, so that masked classes (-inf) add 0 instead of NaN.
INLINE real finite_top(real top) { return at_least(-REAL_MAX, top); }

// Zeroed sums for `terms` to add to, with the tops and stats of `known`.
template <class Op> INLINE Sums empty_sums(const Constants &k, const Sums &known) {
    Sums sums{finite_top(known.top), {}, 0, known.stats};
    sums.stats.target_top = finite_top(known.stats.target_top);
    Op::prepare(k, sums);
    return sums;
}

// Restarts `sums` from the top and stats that an earlier phase left in `f`.
INLINE void take_stats(const Factors &f, Sums &sums) { sums = Sums{f.top, {}, 0, f.stats}; }

template <class Op, class T>
INLINE void rebase_all(const Constants &k, T *sums, const Sums &own, real top, real target_top) {
    Op::rebase(k, sums, own.top, top);
    if (Op::is_prepass) Op::rebase(k, sums + Op::sums / 2, own.stats.target_top, target_top);
}

template <bool dense>
INLINE Entry entry_of(const Problem &p, real x, index_t element, index_t column, bool precedes) {
    const real *weights = class_weights_of(p);
    return Entry{x, dense && !p.has_labels ? number_at(p.target.data, p.target.dtype, element) : 0,
                 dense && weights ? weights[column] : 1, precedes};
}

// The entry as `emit` expects it: with x replaced by what `terms` returns, if `transforms_x`.
template <class Op> INLINE Entry transformed(const Constants &k, Entry e, const Factors &f) {
    Sums unused{f.top, {}, 0, f.stats};
    bool bad = false;
    if (Op::transforms_x) e.x = Op::terms(k, e, unused, bad);
    return e;
}

// The fields of a sample's stored sums. Only an operation with a prepass stores its stats.
enum { TOP_FIELD, PICKED_FIELD, BAD_FIELD, FIRST_SUM_FIELD };
constexpr int FIRST_STAT_FIELD = FIRST_SUM_FIELD + MAX_SUMS;
template <class Op> constexpr int SUMS_WIDTH = FIRST_STAT_FIELD + 4 * has_prepass<Op>;

template <class Op> INLINE const double *stored_part(const Problem &p, index_t part, index_t sample) {
    return p.sums + (part * p.count + sample) * SUMS_WIDTH<Op>;
}

template <class Op> INLINE Sums loaded_sums(const double *fields) {
    Sums sums{real(fields[TOP_FIELD]), {}, real(fields[BAD_FIELD])};
#pragma unroll
    for (int i = 0; i < MAX_SUMS; i++) sums.of[i] = fields[FIRST_SUM_FIELD + i];
    const double *stats = fields + FIRST_STAT_FIELD;
    if constexpr (has_prepass<Op>)
        sums.stats = Stats{0, real(stats[0]), {real(stats[1]), real(stats[2]), real(stats[3])}};
    return sums;
}

template <class Op> INLINE void store_sums(const Problem &p, index_t sample, const Sample &s) {
    double *fields = p.sums_out + sample * SUMS_WIDTH<Op>, *stats = fields + FIRST_STAT_FIELD;
    fields[TOP_FIELD] = s.sums.top, fields[PICKED_FIELD] = s.picked, fields[BAD_FIELD] = s.sums.bad;
#pragma unroll
    for (int i = 0; i < MAX_SUMS; i++) fields[FIRST_SUM_FIELD + i] = i < Op::sums ? s.sums.of[i] : 0;
    if constexpr (has_prepass<Op>) {
        const Stats &own = s.sums.stats;
        stats[0] = own.target_top, stats[1] = own.of[0], stats[2] = own.of[1], stats[3] = own.of[2];
    }
}

// Reads the prediction at the sample's label. `x` points to the sample's first class. With
// `may_be_block`, the label may lie in another block, whose stored sums then have its logit.
template <class Op, bool may_be_block = Op::ranks>
INLINE void pick_label(const Problem &p, const Stored *x, index_t inner, index_t sample,
                       const Weighting &w, Sample &s) {
    const index_t column = may_be_block ? w.label - p.first_label : w.label;
    const bool is_here = !may_be_block || (p.parts == 0 && 0 <= column && column < p.classes);
    if (w.has_label && is_here) s.picked = real(x[column * inner]);
#pragma unroll 1
    for (index_t part = 0; may_be_block && w.has_label && part < p.parts && s.picked == 0; part++)
        s.picked = stored_part<Op>(p, part, sample)[PICKED_FIELD];
    s.sums.stats.label_logit = s.picked;
}

// The label's index within a segment: -1 if it lies before the segment, and `classes` if after.
INLINE int label_among(const Weighting &w, index_t first_label, int classes) {
    return w.label < first_label ? -1 : smaller<index_t>(w.label - first_label, classes);
}

// A thread's running sum of losses, and whether it has met bad input.
struct LossSum {
    double total;
    bool bad;
};

// Runs `finish` and applies the sample's weight. The leader then writes the per-sample outputs.
template <class Op>
INLINE void finish_sample(const Problem &p, const Scales &scales, const Task &task,
                          const Weighting &w, Sample &s, LossSum &loss_sum) {
    Factors &f = s.factors;
    if (Op::is_prepass) Op::finish(p.k, s);
    f.top = s.sums.top;
    if (Op::is_prepass || has_prepass<Op>) f.stats = s.sums.stats;
    if (Op::is_prepass) return;
    if (Op::needs_top || has_prepass<Op>)
        if (p.sums_out && task.is_leader) store_sums<Op>(p, task.sample, s);
    s.label_weight = w.label_weight, s.z_loss = scales.z_loss;
    s.wants_hessian = p.hessian;
    f.scale = term(w.weight, scales.gradient_scale * number_or_one(p.grad_output, task.sample));
    if (Op::has_second_upstream)
        s.second_scale = term(
            w.weight, p.k.second_grad_output * number_or_one(p.second_grad_output, task.sample));
    if (Op::needs_top && s.sums.top == -INFINITE) Op::all_masked(s.sums);
    Op::finish(p.k, s);
    const bool bad = w.bad || ((s.bad || s.sums.bad != 0) && w.weight != 0);
    if (bad) f.scale = 0, f.fill_value = NAN;
    if (!task.is_leader) return;
    // A scaled weight can overflow if its class weight is 0, and the value must then stay 0.
    const real value = s.value != 0 ? term(w.weight, s.value) : 0;
    loss_sum.total += value, loss_sum.bad |= bad;
    if (p.values)
        static_cast<real *>(p.values)[task.sample] = bad ? NAN : term(scales.value_scale, value);
    if (Op::has_second && p.second) p.second[task.sample] = bad ? NAN : term(w.weight, s.second);
    if (Op::ranks) p.rank[task.sample] = bad || w.weight == 0 || isnan(value) ? -1 : s.last_sum;
}

// Adds up the members' sums, then finishes a whole sample or stores a segment's for `merge_loop`.
template <class Op, bool dense>
INLINE void join_sums(const Problem &p, const Tiling &g, int phase, const Scales &scales, Team team,
                      const Task &task, const Weighting &w, bool bad, Sample &s,
                      LossSum &loss_sum) {
    real joined[MAX_REDUCED];
#pragma unroll
    for (int i = 0; i < Op::sums; i++) joined[i] = s.sums.of[i];
    joined[Op::sums] = bad;
    if constexpr (Op::sums > 0) reduce_each<Op::sums + dense>(team, joined, Add());
#pragma unroll
    for (int i = 0; i < Op::sums; i++) s.sums.of[i] = joined[i];
    s.sums.bad = dense ? joined[Op::sums] : 0;
    if constexpr (Op::ranks) s.last_sum = joined[Op::sums - 1];
    if (phase == WHOLE_ROWS && task.exists)
        finish_sample<Op>(p, scales, task, w, s, loss_sum);
    else if (task.is_leader)
        g.segment_sums[task.sample * g.segments + task.segment] = s.sums;
}

// Adds up and finishes a whole sample's prepass, then clears the sums for the main operation.
template <class Prepass> INLINE void join_prepass(const Constants &k, Team team, Sample &s) {
    reduce_each<Prepass::sums>(team, s.sums.of, Add());
    Prepass::finish(k, s);
    s.sums = Sums{s.sums.top, {}, 0, s.sums.stats};
}

// In a call that works in place, waits until every member has read the label's entry.
INLINE void wait_for_label_reads(const Problem &p) {
    if (p.result == p.x || p.hessian == p.x) __syncthreads();
}

// Joins the sums of each sample's segments or stored parts, in double, and finishes the sample.
template <class Op> INLINE void merge_loop(const Problem &p, const Tiling &g) {
    const Team team{g.team, 1};
    const Scales scales = scales_of(p);
    const int member = threadIdx.x % team.size, teams = blockDim.x / team.size;
    LossSum loss_sum{};
    for (index_t first = index_t(blockIdx.x) * teams; first < p.count;
         first += index_t(gridDim.x) * teams) {
        const index_t sample = first + threadIdx.x / team.size;
        const index_t parts = !Op::sums || sample >= p.count ? 0
                              : g.joins_parts                ? p.parts
                                                             : g.segments;
        auto part_at = [&](index_t i) {
            return g.joins_parts ? loaded_sums<Op>(stored_part<Op>(p, i, sample))
                                 : g.segment_sums[sample * parts + i];
        };
        real top = -INFINITE, target_top = -INFINITE;
        if (Op::is_prepass) {
#pragma unroll 1
            for (index_t i = member; i < parts; i += team.size)
                target_top = fmax(target_top, part_at(i).stats.target_top);
            target_top = reduce(team, target_top, Larger());
        }
        if (Op::needs_top) {
#pragma unroll 1
            for (index_t i = member; i < parts; i += team.size) top = fmax(top, part_at(i).top);
            top = reduce(team, top, Larger());
        }
        double sums[MAX_REDUCED] = {};
#pragma unroll 1
        for (index_t i = member; i < parts; i += team.size) {
            const Sums own = part_at(i);
            double part[MAX_SUMS];
#pragma unroll
            for (int j = 0; j < MAX_SUMS; j++) part[j] = own.of[j];
            rebase_all<Op>(p.k, part, own, top, target_top);
#pragma unroll
            for (int j = 0; j < Op::sums; j++) sums[j] += part[j];
            sums[Op::sums] += own.bad;
        }
        reduce_each<Op::sums + 1>(team, sums, Add());
        if (sample >= p.count || member != 0) continue;
        const Weighting w = weighting_of(p, scales, sample);
        Sample s{};
        s.sums.top = top, s.sums.stats.target_top = target_top;
        if (has_prepass<Op> && g.joins_parts)
            s.sums = part_at(0);
        else if (has_prepass<Op> && g.factors)
            take_stats(g.factors[sample], s.sums);
        if constexpr (Op::ranks) s.last_sum = sums[Op::sums - 1];
        s.sums.bad = sums[Op::sums] != 0;
#pragma unroll
        for (int j = 0; j < Op::sums; j++) s.sums.of[j] = real(sums[j]);
        pick_label<Op, true>(p, p.x + row_start(p.x_rows, sample), p.inner, sample, w, s);
        if (p.only_sums) {
            store_sums<Op>(p, sample, s);
            loss_sum.bad |= w.bad;
            continue;
        }
        finish_sample<Op>(p, scales, Task{sample, 0, 0, true, true}, w, s, loss_sum);
        if (g.factors) g.factors[sample] = s.factors;
    }
    conclude(p, loss_sum.total, loss_sum.bad);
}
