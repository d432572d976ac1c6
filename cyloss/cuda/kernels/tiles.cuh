// The class-axis loop for samples whose classes are few, or far apart in memory. A block copies a
// tile of the (outer, classes, inner) array to shared memory, where neighbouring threads take
// neighbouring samples. The results overwrite the tile, and are copied back.
#pragma once
#include <cuda_pipeline_primitives.h>

#include "packs.cuh"
#include "samples.cuh"

extern __shared__ __align__(16) unsigned char dynamic_shared[];

// A tile's shape: `lines` contiguous runs of `length` items. Lines are `pitch` items apart in the
// array, and 2^shift apart in shared memory.
struct Box {
    int lines, length, shift;
    index_t pitch;
};

// Calls move(index in the tile, index in the array) for every `step`th item in [from, to) of each
// line. The block's threads share the items.
template <int step, class Move> INLINE void each_item(const Box &box, int from, int to, Move move) {
    const int start = threadIdx.x * step;
    if (box.lines == 1) {
#pragma unroll 1
        for (int at = from + start; at < to; at += THREADS * step) move(at, at);
        return;
    }
    // Each iteration of the block covers whole lines, so a thread keeps its offset within a line.
    const int within = start & ((1 << box.shift) - 1), end = box.lines << box.shift;
    const index_t advance = (THREADS * step >> box.shift) * box.pitch;
    index_t in_array = (start >> box.shift) * box.pitch + within;
    if (within < from || within >= to) return;
#pragma unroll 1
    for (int at = start; at < end; at += THREADS * step, in_array += advance) move(at, in_array);
}

// How many items at the start of each line can be moved as aligned packs.
INLINE int packed_length(const Stored *global, const Box &box) {
    return is_aligned(global) && box.pitch % PACK == 0 ? box.length & -PACK : 0;
}

// Starts copying a tile to shared memory. Packs are copied asynchronously, so they are all in
// flight at once and take no registers.
INLINE void read_box(const Stored *global, Stored *tile, const Box &box) {
    const int packed = packed_length(global, box);
    each_item<PACK>(box, 0, packed, [&](int at, auto from) {
        __pipeline_memcpy_async(tile + at, global + from, sizeof(Pack));
    });
    __pipeline_commit();
    if (packed < box.length)
        each_item<1>(box, packed, box.length, [&](int at, auto from) { tile[at] = global[from]; });
}

INLINE void write_box(Stored *global, const Stored *tile, const Box &box) {
    const int packed = packed_length(global, box);
    each_item<PACK>(box, 0, packed, [&](int at, auto to) {
        *reinterpret_cast<Pack *>(global + to) = *reinterpret_cast<const Pack *>(tile + at);
    });
    if (packed < box.length)
        each_item<1>(box, packed, box.length, [&](int at, auto to) { global[to] = tile[at]; });
}

// The layouts that `tile_loop` is compiled for. In the first two, each thread has a whole sample
// and most of the indexing is constant.
enum Form {
    NARROW,   // contiguous rows
    COLUMNS,  // a line of THREADS neighbours for each class
    ANY_TILE
};

// One team member's classes of one sample, in the tile.
template <class Op> struct TileSlice {
    // Whether the result of `terms` overwrites x in the tile. It does only if no digits are lost.
    static constexpr bool caches_terms = Op::transforms_x && sizeof(Stored) == sizeof(real);

    const Problem &p;
    Stored *items;  // the sample's first class
    index_t first, first_label, inner;
    int pitch, member, team, count;
    int label;  // relative to `first_label`; outside the tile's classes if the label is not here

    template <class Visit> INLINE void each_class(Visit visit) const {
        const int step = team * pitch;
        Stored *item = items + member * pitch;
        int c = member;
#pragma unroll 1
        for (int fours = count >> 2; fours > 0; fours--, item += 4 * step, c += 4 * team)
#pragma unroll
            for (int i = 0; i < 4; i++) visit(c + i * team, item[i * step]);
        if (count & 2) {
            visit(c, item[0]), visit(c + team, item[step]);
            item += 2 * step, c += 2 * team;
        }
        if (count & 1) visit(c, item[0]);
    }

    INLINE Entry entry(int c, const Stored &x) const {
        return entry_of<Op::dense>(p, Op::sums ? real(x) : 0, first + c * inner, first_label + c,
                                   c < label);
    }

    INLINE Entry emit_input(int c, const Stored &x, const Factors &f) const {
        return caches_terms ? entry(c, x) : transformed<Op>(p.k, entry(c, x), f);
    }

    template <class Pass> INLINE void find_tops(Team all, Sums &sums) const {
        real tops[2] = {-INFINITE, -INFINITE};
        each_class([&](int c, Stored &x) {
            tops[0] = fmax(tops[0], Op::has_heights ? Op::height(entry(c, x)) : real(x));
            if (Pass::is_prepass) tops[1] = fmax(tops[1], entry(c, x).t);
        });
        reduce_each<1 + Pass::is_prepass>(all, tops, Larger());
        sums.top = tops[0], sums.stats.target_top = tops[1];
    }

    template <class Pass>  // the operation, or its prepass
    INLINE void add_terms(Sums &sums, bool &bad) const {
        Sums part = empty_sums<Pass>(p.k, sums);
        each_class([&](int c, Stored &x) {
            const real new_x = Pass::terms(p.k, entry(c, x), part, bad);
            if (caches_terms && !Pass::is_prepass) x = Stored(new_x);
        });
        part.top = sums.top, part.stats = sums.stats, sums = part;
    }

    INLINE void emit(const Factors &f, bool owns_label) const {
        if (Op::has_hessian && p.hessian) {
            // The Hessian bypasses shared memory: a second tile would change the tiling, and so the
            // order of the sums.
            Stored *hessian = p.hessian + first;
#pragma unroll 1
            for (int c = member; c < member + count * team; c += team)
                hessian[c * inner] =
                    Stored(f.scale == 0 ? f.fill_value
                           : owns_label && c == label
                               ? f.label_hessian
                               : Op::hessian(p.k, emit_input(c, items[c * pitch], f).x, f));
        }
        if (f.scale == 0) return each_class([&](int, Stored &x) { x = Stored(f.fill_value); });
        each_class([&](int c, Stored &x) { x = Stored(Op::emit(p.k, emit_input(c, x, f), f)); });
        if (owns_label) items[label * pitch] = Stored(f.label_gradient);
    }
};

// Takes each of the block's tiles through the steps of the launch's phase.
template <class Op, Form form> INLINE void tile_loop(const Problem &p, const Tiling &g) {
    constexpr bool narrow = form == NARROW, any = form == ANY_TILE;
    static_assert(THREADS == 1 << 8);
    const Scales scales = scales_of(p);
    const int team_shift = any ? g.team_shift : 0, slot_shift = 8 - team_shift;
    const Team team{1 << team_shift, 1 << slot_shift};
    const int phase = any ? g.phase : WHOLE_ROWS, pitch = any ? g.tile_inner : narrow ? 1 : THREADS;
    const int member = any ? threadIdx.x >> slot_shift : 0;
    const int slot = any ? threadIdx.x & (team.stride - 1) : threadIdx.x;
    const int slabs = form == COLUMNS ? 1 : g.tile_outer;
    const int offset = form == COLUMNS ? slot : slot / pitch * g.segment * pitch + slot % pitch;
    const index_t inner = narrow ? 1 : p.inner;
    const bool has_lines = any ? g.inner_tiles > 1 : !narrow;
    const bool emits = p.result && (phase == WHOLE_ROWS || phase == SEGMENT_RESULTS);
    Stored *tile = reinterpret_cast<Stored *>(dynamic_shared);
    LossSum loss_sum{};
    for (unsigned number = blockIdx.x; number < unsigned(g.tasks); number += gridDim.x) {
        const unsigned line = has_lines ? number / unsigned(g.inner_tiles) : number;
        const unsigned outer = phase == WHOLE_ROWS ? line : line / unsigned(g.segments);
        const int segment = phase == WHOLE_ROWS ? 0 : line - outer * g.segments;
        const index_t first_inner = has_lines ? index_t(number - line * g.inner_tiles) * pitch : 0;
        const index_t first_class = index_t(segment) * g.segment;
        const index_t first_sample = index_t(outer) * slabs * inner;
        const index_t first =
            first_sample * (any ? p.classes : g.segment) + first_class * inner + first_inner;
        const int classes = any ? smaller<index_t>(g.segment, p.classes - first_class) : g.segment;
        const int samples = has_lines ? smaller<index_t>(pitch, inner - first_inner)
                                      : smaller<index_t>(slabs * pitch, p.count - first_sample);
        const Box box = has_lines ? Box{classes, samples, slot_shift, inner}
                                  : Box{1, samples * classes, 0, 0};
        const bool exists = slot < samples;

        if (Op::sums) read_box(p.x + first, tile, box);
        Weighting w{};
        Sample s{};
        const index_t sample = first_sample + first_inner + slot;
        if (exists) w = weighting_of(p, scales, sample);
        if (phase == WHOLE_ROWS || Op::ranks)
            pick_label<Op, any && Op::ranks>(p, p.x + first - first_class * inner + offset, inner,
                                             sample, w, s);
        __pipeline_wait_prior(0);
        __syncthreads();

        // Teams reduce across block-wide barriers, so a thread without a sample takes part too.
        if (any || exists) {
            const Task task{sample, segment, first + offset, exists, exists && member == 0};
            const index_t first_label = any ? p.first_label + first_class : 0;
            const int count = exists ? (classes - member + team.size - 1) >> team_shift : 0;
            const int label = any ? label_among(w, first_label, classes) : w.label;
            const TileSlice<Op> slice{p, tile + offset, task.first, first_label, inner,
                                      pitch, member, team.size, count, label};
            bool bad = false;
            if (phase >= SEGMENT_SUMS_FROM_TOP && exists) {
                s.factors = g.factors[task.sample];
                take_stats(s.factors, s.sums);
            }
            if (Op::needs_top && phase <= SEGMENT_SUMS) slice.template find_tops<Op>(team, s.sums);
            if constexpr (has_prepass<Op>) {
                if (phase == WHOLE_ROWS) {
                    slice.template find_tops<typename Op::Prepass>(team, s.sums);
                    slice.template add_terms<typename Op::Prepass>(s.sums, bad);
                    join_prepass<typename Op::Prepass>(p.k, team, s);
                }
            }
            if (Op::sums && (phase != SEGMENT_RESULTS || slice.caches_terms))
                slice.template add_terms<Op>(s.sums, bad);
            if (phase != SEGMENT_RESULTS)
                join_sums<Op, Op::dense>(p, g, phase, scales, team, task, w, bad, s, loss_sum);
            const bool owns_label = w.has_label && (!any || (0 <= label && label < classes &&
                                                             (label & (team.size - 1)) == member));
            if (any && p.hessian) wait_for_label_reads(p);
            if (emits) slice.emit(s.factors, owns_label);
        }
        __syncthreads();
        if (!emits) continue;
        write_box(p.result + first, tile, box);
        __syncthreads();
    }
    if (phase == WHOLE_ROWS) conclude(p, loss_sum.total, loss_sum.bad);
}
