// The loops over the samples of a class-axis operation.
//
// A block mirrors a tile of the (outer, classes, inner) array in shared memory, a team of its
// threads works on each sample there, and the results go back in place of the input. _tiling.py
// chooses the tile and the team. A row too long for one tile is cut into segments and read twice:
// for each segment's sums and, after a second kernel has merged those, for the results.
//
// An operation is a struct derived from Operation, with up to four formulas:
//   terms    adds one class to its sample's sums, and returns what `emit` gets as `x`
//   finish   from a sample's sums, its value and the factors that `emit` needs
//   emit     one class's result
//   hessian  one class's second derivative, from what `terms` returned
#pragma once
#include "mirror.cuh"
#include "reduce.cuh"

extern __shared__ __align__(16) unsigned char dynamic_shared[];

struct Entry {
    real x, t, w;  // t is 0 for labels; w is the class weight, or 1
};

struct Sample {
    Sums sums;
    real picked, label_weight;  // x and w at the label
    real value;
    Factors factors;
    bool bad;
};

struct Operation {
    static constexpr bool needs_top = false;
    static constexpr int sums = 0;        // if 0, only the labelled entries are read
    static constexpr bool keeps = false;  // `terms` returns something other than x
    static constexpr bool dense = false;  // reads t and w
    static constexpr bool has_hessian = false;
    static INLINE real hessian(const Constants &, real, const Factors &) { return 0; }
    static INLINE real terms(const Constants &, Entry e, Sums &, bool &) { return e.x; }
    static INLINE real emit(const Constants &, Entry, const Factors &) { return 0; }
    // Restates a segment's sums relative to the whole row's top.
    static INLINE void rebase(const Constants &, double *, real, real) {}
};

INLINE index_t smaller(index_t a, index_t b) { return a < b ? a : b; }

// The part of a tile that belongs to one thread.
struct Portion {
    Box box;
    index_t first;  // the tile's first element
    index_t segment, first_class, sample;
    int classes;  // 0 if the thread's team has no sample
    int base;     // its sample's first item in shared memory
    int member, start;
    bool has_sample;

    INLINE Portion(const Problem &p, const Tiling &g, unsigned tile) {
        const unsigned line = tile / unsigned(g.inner_tiles), slab = line / unsigned(g.segments);
        const index_t first_inner = (tile - line * g.inner_tiles) * g.tile_inner;
        const index_t first_outer = slab * g.tile_outer;
        segment = line - slab * g.segments, first_class = segment * g.segment;
        first = (first_outer * p.classes + first_class) * p.inner + first_inner;
        classes = smaller(g.segment, p.classes - first_class);
        const int width = smaller(g.tile_inner, p.inner - first_inner);
        const int samples = smaller(g.tile_outer * width, p.count - first_outer * p.inner);
        if (g.tile_inner == p.inner)
            box = Box{1, samples * classes, 0, 0};
        else
            box = Box{classes, width, int(g.class_pitch), p.inner};
        const int team = g.team, stride = g.team_stride, thread = threadIdx.x;
        const int slot = stride == 1 ? thread / team : thread & (stride - 1);
        member = stride == 1 ? thread & (team - 1) : thread / stride;
        sample = first_outer * p.inner + first_inner + slot;
        base = slot / width * classes * width + slot % width;
        start = member + (g.skew ? slot * int(g.skew) % classes : 0);
        has_sample = slot < samples;
        if (!has_sample) classes = 0;
    }

    // Visits this member's classes, as numbered within the segment.
    template <class Visit> INLINE void each_class(int team, Visit visit) const {
        int c = start;
#pragma unroll 4
        for (int done = member; done < classes; done += team) {
            visit(c);
            c = c + team < classes ? c + team : member;
        }
    }
};

// The element of a sample's first class.
INLINE index_t first_of(const Problem &p, index_t sample) {
    return sample + (p.inner == 1 ? sample : sample / p.inner) * (p.classes - 1) * p.inner;
}

// One member of the team delivers the sample's value.
template <class Op>
INLINE void finish_sample(const Problem &p, index_t sample, const Weighting &w, bool delivers,
                          Sample &s, double &total) {
    s.label_weight = w.label_weight;
    s.factors.scale = term(w.weight, p.k.gradient_scale * number_or_one(p.grad_output, sample));
    if (w.label >= 0) s.picked = real(p.x[first_of(p, sample) + w.label * p.inner]);
    s.factors.top = s.sums.top;
    Op::finish(p.k, s);
    if (!delivers) return;
    // With its unit, a weight can overflow where its class has none.
    const real value = s.value != 0 ? term(w.weight, s.value) : 0;
    total += value;
    if (p.values) static_cast<real *>(p.values)[sample] = term(p.k.value_scale, value);
}

INLINE const unsigned char *read_targets(const Operand &target, const Portion &my,
                                         unsigned char *to) {
    if (target.dtype == CYLOSS_DTYPE) return read_box<Stored>(target.data, my.first, my.box, to);
    if (target.dtype == REAL_DTYPE) return read_box<real>(target.data, my.first, my.box, to);
    return read_box<unsigned char>(target.data, my.first, my.box, to);
}

template <class Op, bool whole> INLINE void run_tile(const Problem &p, const Tiling &g) {
    const Team team{int(g.team), int(g.team_stride)};
    const int phase = whole ? WHOLE_ROWS : g.phase, pitch = g.class_pitch;
    const bool emits = p.result && (whole || phase == SEGMENT_RESULTS);
    // What `terms` returned replaces x in the tile, if it loses no precision there.
    const bool stashes = Op::keeps && sizeof(Stored) == sizeof(real) && whole;
    double total = 0;
    const Portion my(p, g, blockIdx.x);
    const int offset = misalignment(Op::sums ? p.x + my.first : p.result + my.first);
    Stored *x = reinterpret_cast<Stored *>(dynamic_shared + offset);
    const unsigned char *t = nullptr;
    if (Op::sums) read_box<Stored>(p.x, my.first, my.box, dynamic_shared);
    if (Op::dense && !p.has_labels)
        t = read_targets(p.target, my, dynamic_shared + g.target_offset);
    const real *class_weights = reinterpret_cast<const real *>(p.class_weight.data);
    auto entry = [&](int c) {
        const int at = my.base + c * pitch;
        return Entry{Op::sums ? real(x[at]) : 0,
                     Op::dense && !p.has_labels ? number_at(t, p.target.dtype, at) : 0,
                     Op::dense && class_weights ? class_weights[my.first_class + c] : 1};
    };
    Weighting w{0, 1, IGNORED, false};
    if (my.has_sample) w = weighting_of(p, my.sample);
    Sample s{};
    if (my.has_sample && phase >= SEGMENT_SUMS_FROM_TOP) s.factors = g.factors[my.sample];
    s.sums.top = s.factors.top;
    __syncthreads();

    if (Op::needs_top && phase <= SEGMENT_SUMS) {
        real top = -INFINITE;
        my.each_class(team.size, [&](int c) { top = fmax(top, real(x[my.base + c * pitch])); });
        s.sums.top = reduce(team, top, Larger());
    }
    if (phase != SEGMENT_RESULTS) {
        const real top = s.sums.top;
        // A segment of masked classes adds nothing to a row that has others.
        if (phase == SEGMENT_SUMS) s.sums.top = at_least(-REAL_MAX, top);
        if (Op::sums)
            my.each_class(team.size, [&](int c) {
                const real kept = Op::terms(p.k, entry(c), s.sums, s.bad);
                if (stashes) x[my.base + c * pitch] = Stored(kept);
            });
#pragma unroll
        for (int i = 0; i < Op::sums; i++) s.sums.of[i] = reduce(team, s.sums.of[i], Add());
        s.sums.top = top;
        const bool delivers = my.has_sample && my.member == 0;
        if (whole && my.has_sample)
            finish_sample<Op>(p, my.sample, w, delivers, s, total);
        else if (delivers)
            g.segment_sums[my.sample * g.segments + my.segment] = s.sums;
    }
    // Left before the results are made, which frees its registers for them.
    leave_partial(p.partials, total, w.bad || (s.bad && w.weight != 0));
    if (emits) {
        const bool active = s.factors.scale != 0;
        const index_t label = w.label - my.first_class;
        const bool has_label =
            active && 0 <= label && label < my.classes && (label & (team.size - 1)) == my.member;
        auto kept_entry = [&](int c) {
            Entry e = entry(c);
            Sums unused{s.factors.top, {}};
            if (Op::keeps && !stashes) e.x = Op::terms(p.k, e, unused, s.bad);
            return e;
        };
        if (Op::has_hessian && p.hessian) {
            // Straight to global memory: a second tile would change the tiling, and so the bits.
            Stored *hessian = p.hessian + first_of(p, my.sample) + my.first_class * p.inner;
            my.each_class(team.size, [&](int c) {
                hessian[c * p.inner] =
                    Stored(active ? Op::hessian(p.k, kept_entry(c).x, s.factors) : 0);
            });
            if (has_label) hessian[label * p.inner] = Stored(s.factors.label_hessian);
        }
        my.each_class(team.size, [&](int c) {
            x[my.base + c * pitch] = Stored(active ? Op::emit(p.k, kept_entry(c), s.factors) : 0);
        });
        if (has_label) x[my.base + int(label) * pitch] = Stored(s.factors.label_gradient);
        __syncthreads();
        Stored *result = p.result + my.first;
        mirror<false>(result, x, my.box, misalignment(result) == offset);
    }
}

// A team for each sample joins its segments' sums, in double, and finishes it.
template <class Op> INLINE void merge_loop(const Problem &p, const Tiling &g) {
    const Team team{int(g.team), 1};
    const int member = threadIdx.x % team.size, teams = blockDim.x / team.size;
    double total = 0;
    bool bad = false;
    for (index_t first = index_t(blockIdx.x) * teams; first < p.count;
         first += index_t(gridDim.x) * teams) {
        const index_t sample = first + threadIdx.x / team.size;
        const index_t segments = Op::sums && sample < p.count ? g.segments : 0;
        const Sums *parts = g.segment_sums + sample * segments;
        real top = -INFINITE;
        if (Op::needs_top) {
            for (index_t i = member; i < segments; i += team.size) top = fmax(top, parts[i].top);
            top = reduce(team, top, Larger());
        }
        double sums[MAX_SUMS] = {};
        for (index_t i = member; i < segments; i += team.size) {
            double part[MAX_SUMS];
#pragma unroll
            for (int j = 0; j < MAX_SUMS; j++) part[j] = parts[i].of[j];
            Op::rebase(p.k, part, parts[i].top, top);
#pragma unroll
            for (int j = 0; j < MAX_SUMS; j++) sums[j] += part[j];
        }
#pragma unroll
        for (int j = 0; j < Op::sums; j++) sums[j] = reduce(team, sums[j], Add());
        if (sample >= p.count || member != 0) continue;
        const Weighting w = weighting_of(p, sample);
        Sample s{};
        s.sums.top = top;
#pragma unroll
        for (int j = 0; j < MAX_SUMS; j++) s.sums.of[j] = real(sums[j]);
        finish_sample<Op>(p, sample, w, true, s, total);
        if (g.factors) g.factors[sample] = s.factors;
        bad |= w.bad || (s.bad && w.weight != 0);
    }
    leave_partial(p.partials, total, bad);
}

#define CLASS_AXIS_KERNEL(name, threads, blocks, ...)                                          \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const ClassProblem c) { \
        __VA_ARGS__(c.p, c.tiling);                                                            \
    }

#define CLASS_AXIS_KERNEL_SET(name, Op, row_threads)                   \
    CLASS_AXIS_KERNEL(name##_rows, row_threads, 1, run_tile<Op, true>) \
    CLASS_AXIS_KERNEL(name##_segments, 256, 3, run_tile<Op, false>)    \
    CLASS_AXIS_KERNEL(name##_merge, 256, 1, merge_loop<Op>)

// A file of formulas ends in one of these for each variant. _kernel_index.py finds them there.

// A wide row takes 1024 threads, which leaves each of them 64 registers.
#define CLASS_AXIS_KERNELS(name, Op) CLASS_AXIS_KERNEL_SET(name, Op, MAX_THREADS)
// For formulas that need more registers than that.
#define HEAVY_CLASS_AXIS_KERNELS(name, Op) CLASS_AXIS_KERNEL_SET(name, Op, 256)
// For formulas that read only the labelled entries.
#define LABEL_ONLY_KERNELS(name, Op) \
    static_assert(Op::sums == 0);    \
    CLASS_AXIS_KERNEL_SET(name, Op, MAX_THREADS)
