// The loop over samples whose classes are few, or far apart. A block copies a tile of the
// (outer, classes, inner) array to shared memory, where neighbouring threads take neighbouring
// samples. The results replace the tile, and are copied back.
#pragma once
#include <cuda_pipeline_primitives.h>

#include "packs.cuh"
#include "samples.cuh"

extern __shared__ __align__(16) unsigned char dynamic_shared[];

// Lines of items. In shared memory they lie 2^shift apart.
struct Box {
    int lines, length, shift;
    index_t pitch;
};

// Visits the items of each line from `from` to `to`, in steps: their places in the tile and array.
template <int step, class Move> INLINE void each_item(const Box &box, int from, int to, Move move) {
    const int start = threadIdx.x * step;
    if (box.lines == 1) {
#pragma unroll 1
        for (int at = from + start; at < to; at += THREADS * step) move(at, at);
        return;
    }
    // A pass of the block covers whole lines, so a thread keeps its place within them.
    const int within = start & ((1 << box.shift) - 1), end = box.lines << box.shift;
    const index_t advance = (THREADS * step >> box.shift) * box.pitch;
    index_t far = (start >> box.shift) * box.pitch + within;
    if (within < from || within >= to) return;
#pragma unroll 1
    for (int at = start; at < end; at += THREADS * step, far += advance) move(at, far);
}

// The part of each line that moves in packs.
INLINE int packed_length(const Stored *global, const Box &box) {
    return is_aligned(global) && box.pitch % PACK == 0 ? box.length & -PACK : 0;
}

// The copies in packs are all in flight at once, and hold no registers.
INLINE void read_box(const Stored *global, Stored *tile, const Box &box) {
    const int packed = packed_length(global, box);
    each_item<PACK>(box, 0, packed, [&](int own, auto far) {
        __pipeline_memcpy_async(tile + own, global + far, sizeof(Pack));
    });
    __pipeline_commit();
    if (packed < box.length)
        each_item<1>(box, packed, box.length, [&](int own, auto far) { tile[own] = global[far]; });
}

INLINE void write_box(Stored *global, const Stored *tile, const Box &box) {
    const int packed = packed_length(global, box);
    each_item<PACK>(box, 0, packed, [&](int own, auto far) {
        *reinterpret_cast<Pack *>(global + far) = *reinterpret_cast<const Pack *>(tile + own);
    });
    if (packed < box.length)
        each_item<1>(box, packed, box.length, [&](int own, auto far) { global[far] = tile[own]; });
}

// In the first two a thread has a whole sample to itself, and most of the indexing is constant.
enum Form {
    NARROW,   // contiguous rows
    COLUMNS,  // a line of THREADS neighbours for each class
    ANY_TILE
};

// One member's classes of one sample, in the tile.
template <class Op> struct Column {
    // What `terms` returned replaces x in the tile, if it loses no precision there.
    static constexpr bool stashes = Op::keeps && sizeof(Stored) == sizeof(real);

    const Problem &p;
    real class_weight_scale;
    Stored *items;  // the sample's first class
    index_t first, first_class, inner;
    int pitch, member, team, count;
    int label;  // as one of these classes, or beyond their ends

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
        return entry_of<Op::dense>(p, class_weight_scale, Op::sums ? real(x) : 0, first + c * inner,
                                   first_class + c, c < label);
    }

    INLINE Entry kept(int c, const Stored &x, const Factors &f) const {
        return stashes ? entry(c, x) : as_kept<Op>(p.k, entry(c, x), f);
    }

    template <class Round> INLINE void find_tops(Team all, Sums &sums) const {
        real tops[2] = {-INFINITE, -INFINITE};
        each_class([&](int c, Stored &x) {
            tops[0] = fmax(tops[0], Op::shifts ? Op::height(entry(c, x)) : real(x));
            if (Round::is_prepass) tops[1] = fmax(tops[1], entry(c, x).t);
        });
        reduce_each<1 + Round::is_prepass>(all, tops, Larger());
        sums.top = tops[0], sums.stats.target_top = tops[1];
    }

    template <class Round>  // the operation, or its prepass
    INLINE void add_terms(Sums &sums, bool &bad) const {
        Sums own = no_terms(sums);
        each_class([&](int c, Stored &x) {
            const real kept = Round::terms(p.k, entry(c, x), own, bad);
            if (stashes && !Round::is_prepass) x = Stored(kept);
        });
        own.top = sums.top, own.stats = sums.stats, sums = own;
    }

    INLINE void emit(const Factors &f, bool owns_label) const {
        if (Op::has_hessian && p.hessian) {
            // Straight to global memory: a second tile would change the tiling, and so the bits.
            Stored *hessian = p.hessian + first;
#pragma unroll 1
            for (int c = member; c < member + count * team; c += team)
                hessian[c * inner] =
                    Stored(f.scale == 0 ? f.filler
                           : owns_label && c == label
                               ? f.label_hessian
                               : Op::hessian(p.k, kept(c, items[c * pitch], f).x, f));
        }
        if (f.scale == 0) return each_class([&](int, Stored &x) { x = Stored(f.filler); });
        each_class([&](int c, Stored &x) { x = Stored(Op::emit(p.k, kept(c, x, f), f)); });
        if (owns_label) items[label * pitch] = Stored(f.label_gradient);
    }
};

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
    const int own = form == COLUMNS ? slot : slot / pitch * g.segment * pitch + slot % pitch;
    const index_t inner = narrow ? 1 : p.inner;
    const bool has_lines = any ? g.inner_tiles > 1 : !narrow;
    const bool emits = p.result && (phase == WHOLE_ROWS || phase == SEGMENT_RESULTS);
    Stored *tile = reinterpret_cast<Stored *>(dynamic_shared);
    Tally tally{};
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
        if (exists) w = weighting_of(p, scales, first_sample + first_inner + slot);
        if (phase == WHOLE_ROWS || Op::ranks)
            pick_label(p.x + first - first_class * inner + own, inner, w, s);
        __pipeline_wait_prior(0);
        __syncthreads();

        // Teams wait for each other, so a thread without a sample takes part too.
        if (any || exists) {
            const Task task{first_sample + first_inner + slot, segment, first + own, exists,
                            exists && member == 0};
            const int count = exists ? (classes - member + team.size - 1) >> team_shift : 0;
            const int label = any ? label_among(w, first_class, classes) : w.label;
            const Column<Op> column{p,     scales.class_weight_scale, tile + own, task.first, first_class,
                                    inner, pitch, member, team.size, count, label};
            bool bad = false;
            if (phase >= SEGMENT_SUMS_FROM_TOP && exists) {
                s.factors = g.factors[task.sample];
                take_stats(s.factors, s.sums);
            }
            if (Op::needs_top && phase <= SEGMENT_SUMS) column.template find_tops<Op>(team, s.sums);
            if constexpr (has_prepass<Op>) {
                if (phase == WHOLE_ROWS) {
                    column.template find_tops<typename Op::Prelude>(team, s.sums);
                    column.template add_terms<typename Op::Prelude>(s.sums, bad);
                    join_prepass<typename Op::Prelude>(p.k, team, s);
                }
            }
            if (Op::sums && (phase != SEGMENT_RESULTS || column.stashes))
                column.template add_terms<Op>(s.sums, bad);
            if (phase != SEGMENT_RESULTS)
                join_sums<Op, Op::dense>(p, g, phase, scales, team, task, w, bad, s, tally);
            const bool owns_label = w.has_label && (!any || (0 <= label && label < classes &&
                                                             (label & (team.size - 1)) == member));
            if (any && p.hessian) wait_for_picks(p);
            if (emits) column.emit(s.factors, owns_label);
        }
        __syncthreads();
        if (!emits) continue;
        write_box(p.result + first, tile, box);
        __syncthreads();
    }
    if (phase == WHOLE_ROWS) leave_partial(p.partials, tally.total, tally.bad);
}
