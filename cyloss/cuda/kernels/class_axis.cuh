// Macros that define the kernels of a class-axis operation (see samples.cuh), one for each loop.
// _tiling.py chooses among them.
#pragma once
#include "rows.cuh"
#include "tiles.cuh"

// Defines one kernel. At least `blocks` blocks must fit a multiprocessor, which limits registers.
#define CLASS_AXIS_KERNEL(name, blocks, ...)                                                   \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const ClassProblem c) { \
        if constexpr (IS_WANTED(name))                                                         \
            if (!is_stopped(c.p)) __VA_ARGS__(c.p, c.tiling);                                  \
    }

#define ROW_KERNEL(name, Op, dense) CLASS_AXIS_KERNEL(name, 2, row_loop<Op, dense>)
#define TILE_KERNEL(name, Op, form)                                                              \
    CLASS_AXIS_KERNEL(name, Op::is_heavy || Op::dense ? 2 : 4 - (Op::ranks && form == ANY_TILE), \
                      tile_loop<Op, form>)

// A file of formulas ends with a ..._KERNELS line for each variant, which _kernel_index.py parses.

#define CLASS_AXIS_KERNELS(name, Op)         \
    ROW_KERNEL(name##_rows, Op, Op::dense)   \
    TILE_KERNEL(name##_narrow, Op, NARROW)   \
    TILE_KERNEL(name##_columns, Op, COLUMNS) \
    TILE_KERNEL(name##_tiles, Op, ANY_TILE)  \
    CLASS_AXIS_KERNEL(name##_merge, 1, merge_loop<Op>)

// For formulas that take dense targets or labels. Labels without class weights get a leaner kernel.
#define LABELS_OR_DENSE_KERNELS(name, Op) \
    CLASS_AXIS_KERNELS(name, Op)          \
    ROW_KERNEL(name##_label_rows, Op, false)

// For formulas that read only the labelled entries.
#define LABEL_ONLY_KERNELS(name, Op) \
    static_assert(Op::sums == 0);    \
    CLASS_AXIS_KERNELS(name, Op)

// For formulas with a prepass. Split samples run it separately, in the kernels that PREPASS
// defines.
#define WITH_PREPASS_KERNELS(name, Op) \
    static_assert(has_prepass<Op>);    \
    CLASS_AXIS_KERNELS(name, Op)

#define PREPASS(file, Op)                           \
    ROW_KERNEL(file##_prepass_rows, Op, true)       \
    TILE_KERNEL(file##_prepass_tiles, Op, ANY_TILE) \
    CLASS_AXIS_KERNEL(file##_prepass_merge, 1, merge_loop<Op>)
