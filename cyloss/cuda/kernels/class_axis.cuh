// Compiles a class-axis operation (samples.cuh) into its loops. _tiling.py chooses among them.
#pragma once
#include "rows.cuh"
#include "tiles.cuh"

// `blocks` share a multiprocessor, at least, which limits the registers of each.
#define CLASS_AXIS_KERNEL(name, blocks, ...)                                                   \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const ClassProblem c) { \
        if (!is_stopped(c.p)) __VA_ARGS__(c.p, c.tiling);                                      \
    }

#define ROW_KERNEL(name, Op, dense) CLASS_AXIS_KERNEL(name, 2, row_loop<Op, dense>)
#define TILE_KERNEL(name, Op, form) \
    CLASS_AXIS_KERNEL(name, Op::is_heavy || Op::dense ? 2 : 4, tile_loop<Op, form>)

// A file of formulas ends in one of these for each variant. _kernel_index.py finds them there.

#define CLASS_AXIS_KERNELS(name, Op)         \
    ROW_KERNEL(name##_rows, Op, Op::dense)   \
    TILE_KERNEL(name##_narrow, Op, NARROW)   \
    TILE_KERNEL(name##_columns, Op, COLUMNS) \
    TILE_KERNEL(name##_tiles, Op, ANY_TILE)  \
    CLASS_AXIS_KERNEL(name##_merge, 1, merge_loop<Op>)

// For dense formulas that take labels too. Without class weights, those get a leaner kernel.
#define LABELS_OR_DENSE_KERNELS(name, Op) \
    CLASS_AXIS_KERNELS(name, Op)          \
    ROW_KERNEL(name##_label_rows, Op, false)

// For formulas that read only the labelled entries.
#define LABEL_ONLY_KERNELS(name, Op) \
    static_assert(Op::sums == 0);    \
    CLASS_AXIS_KERNELS(name, Op)

// For formulas with a prepass. Split rows run that apart, in the kernels of the file's PREPASS.
#define WITH_PREPASS_KERNELS(name, Op) \
    static_assert(has_prepass<Op>);    \
    CLASS_AXIS_KERNELS(name, Op)

#define PREPASS(file, Op)                           \
    ROW_KERNEL(file##_prepass_rows, Op, true)       \
    TILE_KERNEL(file##_prepass_tiles, Op, ANY_TILE) \
    CLASS_AXIS_KERNEL(file##_prepass_merge, 1, merge_loop<Op>)
