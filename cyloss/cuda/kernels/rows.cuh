// The class-axis loop for contiguous rows. A team holds one chunk of its row in registers, so a row
// that fits in one chunk is read once. A longer row is summed chunk by chunk, relative to the top
// so far. It is then read again from its end, which is the likeliest part to be still in the cache.
#pragma once
#include "packs.cuh"
#include "samples.cuh"

// One team member's view of a row, or of a segment of a row. The classes are `packs` whole packs
// and `scalars` single classes, of which `head` come before the packs and the others after. Packs
// begin where a dense array's would be aligned, so the array's address never changes a sum's order.
template <class Op, bool dense> struct RowSlice {
    // HELD is a member's packs in a chunk. With two rows of logits, only 16 classes of each fit.
    static constexpr bool holds_fewest = PACK == 8 && (Op::is_prepass || has_prepass<Op>);
    static constexpr int HELD = HELD_PACKS / (holds_fewest ? 4 : dense || Op::is_heavy ? 2 : 1);
    static constexpr bool holds_targets = dense && Op::holds_targets;
    const Problem &p;
    const Stored *x;
    index_t first, first_label;  // of its first class: the index in a dense array, and the label
    int team, member, head, packs, scalars;
    int label;  // from `label_among`; set only for an operation that ranks
    Pack held[HELD];
    real targets[holds_targets ? HELD : 1][PACK];

    INLINE int scalar_class(int i) const { return i < head ? i : i + packs * PACK; }

    // The member that handles class c.
    INLINE int owner_of(int c) const {
        const int pack = (c - head) / PACK;
        return (c < head ? c : pack < packs ? pack : c - packs * PACK) & (team - 1);
    }

    INLINE Entry entry(int c) const {
        return entry_of<dense>(p, Op::sums ? real(x[c]) : 0, first + c, first_label + c, c < label);
    }

    template <class Visit> INLINE void each_scalar(Visit visit) const {
#pragma unroll 1
        for (int i = member; i < scalars; i += team) visit(scalar_class(i));
    }

    // Calls visit(index in `held`, first class) for each of this member's packs in a chunk.
    template <class Visit> INLINE void each_pack(int chunk, Visit visit) const {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const int pack = (chunk * HELD + i) * team + member;
            if (pack < packs) visit(i, head + pack * PACK);
        }
    }

    INLINE void load(int chunk) {
        if (Op::sums == 0) return;
        if (is_aligned(x + head))
            each_pack(chunk, [&](int i, int c) { held[i] = load_pack(x + c, true); });
        else
            each_pack(chunk, [&](int i, int c) { held[i] = load_pack(x + c, false); });
        if (!holds_targets) return;
        const Stored *t = reinterpret_cast<const Stored *>(p.target.data) + first;
        if (p.target.dtype == CYLOSS_DTYPE && is_aligned(t + head))
            each_pack(chunk, [&](int i, int c) { load_stored(t + c, true, targets[i]); });
        else
            each_pack(chunk, [&](int i, int c) { load_numbers(p.target, first + c, targets[i]); });
    }

    // Gathers the formulas' inputs for held pack i, whose first class is c.
    INLINE void entries(int i, int c, Entry (&e)[PACK]) const {
        real t[PACK], w[PACK];
#pragma unroll
        for (int j = 0; j < PACK; j++) t[j] = holds_targets ? targets[i][j] : 0, w[j] = 1;
        if (dense && !holds_targets && !p.has_labels) load_numbers(p.target, first + c, t);
        if (dense && Op::has_class_weights && p.class_weight.data)
            load_others(class_weights_of(p) + first_label + c, w);
#pragma unroll
        for (int j = 0; j < PACK; j++)
            e[j] = Entry{Op::sums ? item_in(held[i], j) : 0, t[j], w[j], j < label - c};
    }

    // Calls visit(operation) with the operation's shortcut if that suits held pack i.
    template <class Pass, class Visit> INLINE void with_best(int i, Visit visit) const {
        if constexpr (!std::is_void_v<typename Pass::Shortcut>)
            if (is_within(held[i], p.k.cap.edge)) return visit(typename Pass::Shortcut());
        visit(Pass());
    }

    INLINE real top_of_all() const {
        real top = -INFINITE;
#pragma unroll 1
        for (int c = member; c < packs * PACK + scalars; c += team) top = fmax(top, real(x[c]));
        return reduce(Team{team, 1}, top, Larger());
    }

    // Raises `top` to this member's largest in the held chunk. At the last chunk, the scalars are
    // included and the team's tops are joined.
    INLINE real top_in(int chunk, bool is_last, real top) const {
        each_pack(chunk, [&](int i, int c) {
            if constexpr (Op::has_heights) {
                Entry e[PACK];
                entries(i, c, e);
#pragma unroll
                for (int j = 0; j < PACK; j++) top = fmax(top, Op::height(e[j]));
            } else {
                top = fmax(top, largest_in(held[i]));
            }
        });
        if (!is_last) return top;
        each_scalar(
            [&](int c) { top = fmax(top, Op::has_heights ? Op::height(entry(c)) : real(x[c])); });
        return reduce(Team{team, 1}, top, Larger());
    }

    INLINE real target_top_in(int chunk, bool is_last, real top) const {
        each_pack(chunk, [&](int i, int) {
#pragma unroll
            for (int j = 0; j < PACK; j++) top = fmax(top, targets[i][j]);
        });
        if (!is_last) return top;
        each_scalar([&](int c) { top = fmax(top, entry(c).t); });
        return reduce(Team{team, 1}, top, Larger());
    }

    // Adds this member's terms to `sums`, and leaves the last chunk in registers. Each chunk is
    // summed separately, which keeps rounding errors small.
    template <class Pass>  // the operation, or its prepass
    INLINE void add_terms(int chunks, bool knows_top, Sums &sums, bool &bad) {
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            const bool is_last = chunk == chunks - 1;
            if (Pass::is_prepass || !has_prepass<Op> || chunks > 1 || knows_top) load(chunk);
            if (Pass::needs_top && !knows_top) {
                const real top = top_in(chunk, is_last, sums.top);
                real target_top = sums.stats.target_top;
                if constexpr (Pass::is_prepass)
                    target_top = target_top_in(chunk, is_last, target_top);
                if (chunk) rebase_all<Pass>(p.k, sums.of, sums, top, target_top);
                sums.top = top, sums.stats.target_top = target_top;
            }
            Sums part = empty_sums<Pass>(p.k, sums);
            each_pack(chunk, [&](int i, int c) {
                Entry e[PACK];
                entries(i, c, e);
                with_best<Pass>(i, [&](auto best) {
#pragma unroll
                    for (int j = 0; j < PACK; j++) best.terms(p.k, e[j], part, bad);
                });
            });
            if (is_last) each_scalar([&](int c) { Pass::terms(p.k, entry(c), part, bad); });
#pragma unroll
            for (int i = 0; i < Pass::sums; i++) sums.of[i] += part.of[i];
        }
    }

    INLINE void fill(Stored *out, real fill_value) const {
        real fill_values[PACK];
#pragma unroll
        for (int j = 0; j < PACK; j++) fill_values[j] = fill_value;
#pragma unroll 1
        for (int pack = member; pack < packs; pack += team)
            store_pack(out + head + pack * PACK, is_aligned(out + head), fill_values);
        each_scalar([&](int c) { out[c] = Stored(fill_value); });
    }

    // Writes this member's results, last chunk first. `holds_last` says that chunk is in registers.
    template <bool with_hessian>
    INLINE void emit(int chunks, bool holds_last, const Factors &f, Stored *result,
                     Stored *hessian) {
        const bool aligned = is_aligned(result + head);
#pragma unroll 1
        for (int chunk = chunks - 1; chunk >= 0; chunk--) {
            if (chunk < chunks - 1 || !holds_last) load(chunk);
            each_pack(chunk, [&](int i, int c) {
                Entry e[PACK];
                real v[PACK];
                entries(i, c, e);
#pragma unroll
                for (int j = 0; j < PACK; j++) e[j] = transformed<Op>(p.k, e[j], f);
                if (with_hessian && hessian) {
#pragma unroll
                    for (int j = 0; j < PACK; j++) v[j] = Op::hessian(p.k, e[j].x, f);
                    store_pack(hessian + c, is_aligned(hessian + c), v);
                }
                with_best<Op>(i, [&](auto best) {
#pragma unroll
                    for (int j = 0; j < PACK; j++) v[j] = best.emit(p.k, e[j], f);
                });
                store_pack(result + c, aligned, v);
            });
        }
        each_scalar([&](int c) {
            const Entry e = transformed<Op>(p.k, entry(c), f);
            if (with_hessian && hessian) hessian[c] = Stored(Op::hessian(p.k, e.x, f));
            result[c] = Stored(Op::emit(p.k, e, f));
        });
    }
};

// Takes each of the block's rows or segments through the steps of the launch's phase. If `dense` is
// false, the formulas read neither dense targets nor class weights.
template <class Op, bool dense> INLINE void row_loop(const Problem &p, const Tiling &g) {
    const int team = g.team, member = threadIdx.x & (team - 1), teams = THREADS >> g.team_shift;
    const int phase = g.phase, packs_of_a_member = (g.segment / PACK + team - 1) >> g.team_shift;
    const int chunks = unsigned(max(packs_of_a_member - 1, 0)) / RowSlice<Op, dense>::HELD + 1;
    LossSum loss_sum{};
    for (index_t first = index_t(blockIdx.x) * teams; first < g.tasks;
         first += index_t(gridDim.x) * teams) {
        const index_t number = first + (threadIdx.x >> g.team_shift);
        Task task{number, 0, 0, number < g.tasks, number < g.tasks && member == 0};
        if (phase != WHOLE_ROWS) {
            task.sample /= g.segments;
            task.segment = number - task.sample * g.segments;
        }
        const index_t first_class = index_t(task.segment) * g.segment;
        const int classes = task.exists ? smaller(index_t(g.segment), p.classes - first_class) : 0;
        const Stored *x = p.x + row_start(p.x_rows, task.sample);
        task.first = task.sample * p.classes + first_class;
        const int head = smaller(int(-task.first & (PACK - 1)), classes);
        const int packs = unsigned(classes - head) / PACK;
        const int scalars = classes - packs * PACK;
        const index_t first_label = p.first_label + first_class;
        RowSlice<Op, dense> slice{p, x + first_class, task.first, first_label,
                                  team, member, head, packs, scalars};
        // The weighting is read again at each use, so that it takes no registers in between.
        auto weighting = [&] {
            return task.exists ? weighting_of(p, scales_of(p), task.sample) : Weighting{};
        };

        Sample s{};
        if (phase != SEGMENT_RESULTS) {
            const bool finds_top = phase == WHOLE_ROWS && chunks > 1 && Op::needs_top_first(p.k);
            bool bad = false;
            if (phase == WHOLE_ROWS || Op::ranks)
                pick_label<Op>(p, x, 1, task.sample, weighting(), s);
            if (Op::ranks) slice.label = label_among(weighting(), first_label, classes);
            s.sums.top = finds_top ? slice.top_of_all() : -INFINITE;
            s.sums.stats.target_top = -INFINITE;
            if (phase == SEGMENT_SUMS_FROM_TOP && task.exists)
                take_stats(g.factors[task.sample], s.sums);
            if constexpr (has_prepass<Op>) {
                if (phase == WHOLE_ROWS) {
                    slice.template add_terms<typename Op::Prepass>(chunks, false, s.sums, bad);
                    join_prepass<typename Op::Prepass>(p.k, Team{team, 1}, s);
                }
            }
            const bool knows_top = finds_top || phase == SEGMENT_SUMS_FROM_TOP;
            if (Op::sums) slice.template add_terms<Op>(chunks, knows_top, s.sums, bad);
            join_sums<Op, dense>(p, g, phase, scales_of(p), Team{team, 1}, task, weighting(), bad,
                                 s, loss_sum);
        } else if (task.exists) {
            s.factors = g.factors[task.sample];
        }
        if (!p.result || phase == SEGMENT_SUMS || phase == SEGMENT_SUMS_FROM_TOP) continue;

        wait_for_label_reads(p);
        Stored *result = p.result + row_start(p.result_rows, task.sample) + first_class;
        Stored *hessian = Op::has_hessian && p.hessian ? p.hessian + task.first : nullptr;
        if (s.factors.scale == 0) {
            if (hessian) slice.fill(hessian, s.factors.fill_value);
            slice.fill(result, s.factors.fill_value);
            continue;
        }
        slice.template emit<Op::has_hessian>(chunks, phase == WHOLE_ROWS, s.factors, result,
                                             hessian);
        if (!p.has_labels) continue;
        asm volatile("" ::: "memory");  // the label's result must be stored after its pack
        const index_t label = stored_label(p, task.sample) - first_label;
        if (0 <= label && label < classes && slice.owner_of(label) == member) {
            if (hessian) hessian[label] = Stored(s.factors.label_hessian);
            result[label] = Stored(s.factors.label_gradient);
        }
    }
    if (phase == WHOLE_ROWS) conclude(p, loss_sum.total, loss_sum.bad);
}
