# Chooses how to cut a class-axis problem into tiles of samples and chunks of classes, and lays out
# a thread's workspace.
#
# The order of every sum follows from shapes and strides alone. The memory and threads at hand
# decide only how many samples an across tile holds, whether a tile stays resident, which thread
# takes which chunk, and how the result is written.
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from cyloss._core.platform cimport is_resident
from cyloss._kernels.io.conversion cimport is_working_dtype
from cyloss._kernels.io.panels cimport lies_in_columns, needs_row_buffer
from cyloss._kernels.job cimport Job
from cyloss._kernels.loops.class_formulas cimport Traits
from cyloss._kernels.loops.phases cimport traits_of
from cyloss._kernels.loops.sample_state cimport STATE_ROWS
from cyloss._kernels.tiling.tasks cimport task_size_for
from cyloss._kernels.vector cimport (
    BATCH, CACHE_LINE, LANES, NONTEMPORAL_PAYS, divide_up, real, round_up,
)
from cyloss._core.lowering cimport only_picks
from cyloss._core.problem cimport Axis, Operand, Problem, address_of, is_elementwise, takes_sums


cdef enum:
    NARROW_CLASSES = 32  # shorter rows are transposed and swept across
    NARROW_VECTORS = 5  # and so are rows of fewer vectors than this
    WIDE_CLASSES = 56  # but not rows this long, for which transposing is slower on a Xeon
    ALONG_CHUNK_BYTES = 8192
    ACROSS_CHUNK = 32  # classes
    ACROSS_SPARE = 8  # further classes that the last chunk may take
    TILE_BYTES = 8192  # of each operand, so that its buffer stays in the first-level cache
    PLAIN_TILE_BYTES = 24576  # for rows that need no buffer
    HUGE_TILE_BYTES = 16384  # for rows of a huge problem
    LONG_ROW_BYTES = 1 << 19  # a longer row, if prefetched whole, would be evicted before its use
    MOST_COLUMNS = 1 << 24  # an across sweep holds labels as reals, which must be exact
    HUGE_BYTES = 32 << 20  # so large a result would not stay in any cache
    NONTEMPORAL_RUN_BYTES = 256  # at least; the cache lines at the ends of a run are slow
    NONTEMPORAL_ROW_CLASSES = 80  # at least; a shorter row's loop is too brief to hide the stores
    MIN_TRANSPOSED_SAMPLES = 64  # from here on, rows are transposed for an `out` in columns
    ROW_TILE = 512  # samples, at most
    SHARED_TILE_ELEMENTS = 131072  # from here on, threads can share one tile's chunks

ctypedef struct Tiling:
    Traits traits
    bint across
    bint resident  # all classes are read once, and stay in the buffers from phase to phase
    bint uses_backlog  # a tile's result is contiguous, and is copied out as in loops/backlog.pxd
    bint splits_classes  # threads share each tile's chunks, and not the tiles
    Py_ssize_t samples  # in a tile
    Py_ssize_t chunk, chunks  # classes in a chunk, and chunks in a row
    Py_ssize_t wave  # chunks shared out at a time; threads wait for each other after each wave
    Py_ssize_t state_pitch, column_pitch
    # Where each part of a workspace begins, in reals. The state comes first.
    Py_ssize_t labels, x, t, w, hessian, staging, end
    Py_ssize_t[2] backlog_buffers  # alternate tiles use these, if `uses_backlog`


cdef inline bint is_huge(const Problem* problem) noexcept nogil:
    cdef Py_ssize_t classes = 1 if is_elementwise(&problem.settings) else problem.classes
    return problem.count * classes >= HUGE_BYTES // <Py_ssize_t>sizeof(real)


cdef inline bint should_bypass_cache(const Problem* problem) noexcept nogil:
    """Whether to write the result with non-temporal stores.

    They pay only for a huge result in long contiguous runs, whose lines are not cached already.
    Lines are cached if the result overwrites the prediction, or if its pages are fresh, because the
    system then clears them on the first write.
    """
    cdef const Operand* result = &problem.result
    cdef Py_ssize_t run = sizeof(real)
    if not (NONTEMPORAL_PAYS and is_huge(problem)):
        return False
    if result.data == NULL or result.data == problem.prediction.data:
        return False
    cdef Axis axis = result.axes[0]
    if result.class_stride == run:
        run *= problem.classes
    run *= axis.length if axis.stride == run else 1
    return is_working_dtype(result.dtype) and run >= NONTEMPORAL_RUN_BYTES and is_resident(
        address_of(result, problem.count // 2) + problem.classes // 2 * result.class_stride, 1
    )


cdef inline bint is_matrix_of_rows(const Operand* operand) noexcept nogil:
    return operand.ndim == 1 and 0 < llabs(operand.class_stride) < llabs(operand.axes[0].stride)


cdef inline bint needs_buffer(const Operand* operand, bint across) noexcept nogil:
    return operand.data != NULL if across else needs_row_buffer(operand)


cdef inline bint rescales_classes(const Problem* problem) noexcept nogil:
    return problem.settings.rescaling.class_exponent != 0


cdef inline Py_ssize_t lay_out(const Job* job, Tiling* tiling) noexcept nogil:
    """Places the buffers, decides on the backlog, and returns the workspace's size in bytes."""
    cdef const Problem* problem = job.problem
    cdef bint across = tiling.across, dense = tiling.traits.dense
    cdef Py_ssize_t classes = (
        problem.classes if tiling.resident else min(
            problem.classes, tiling.chunk + (<int>ACROSS_SPARE if across else <int>LANES)
        )
    )
    cdef Py_ssize_t panel
    tiling.uses_backlog = (
        job.nontemporal and tiling.resident and not needs_row_buffer(&problem.result)
        and problem.result.axes[0].stride == classes * <Py_ssize_t>sizeof(real)
    )
    tiling.state_pitch = round_up(tiling.samples, BATCH) + LANES
    # A spare vector keeps long columns from mapping to the same cache sets.
    tiling.column_pitch = tiling.samples + LANES * (across and tiling.samples > BATCH)
    panel = round_up(tiling.column_pitch * classes, LANES) + LANES
    tiling.labels = STATE_ROWS * tiling.state_pitch
    tiling.x = tiling.t = tiling.labels + tiling.state_pitch * sizeof(int64_t) // sizeof(real)
    if needs_buffer(&problem.prediction, across) or needs_buffer(&problem.result, across) or (
        job.nontemporal and not tiling.uses_backlog
    ):
        tiling.t += panel
    tiling.w = tiling.t
    if dense and not problem.settings.has_labels and needs_buffer(&problem.target, across):
        tiling.w += panel
    tiling.hessian = tiling.w
    if dense and (needs_row_buffer(&problem.class_weight) or rescales_classes(problem)):
        tiling.hessian += round_up(classes, LANES) + LANES
    tiling.staging = tiling.hessian + (panel if needs_buffer(&problem.hessian, across) else 0)
    tiling.end = tiling.staging + (panel if across and transposes(problem, dense) else 0)
    # In an along sweep, `terms` may write to one buffer while the other is still being copied out.
    tiling.backlog_buffers[0] = tiling.end
    tiling.backlog_buffers[1] = tiling.end + (panel if tiling.traits.keeps and not across else 0)
    tiling.end = tiling.backlog_buffers[1] + panel if tiling.uses_backlog else tiling.end
    return round_up(tiling.end * sizeof(real), CACHE_LINE)


cdef inline bint transposes(const Problem* problem, bint dense) noexcept nogil:
    """Whether an across sweep must transpose some operand, and so needs the staging buffer."""
    return (
        not lies_in_columns(&problem.prediction)
        or (problem.result.data != NULL and not lies_in_columns(&problem.result))
        or (problem.hessian.data != NULL and not lies_in_columns(&problem.hessian))
        or (dense and not problem.settings.has_labels and not lies_in_columns(&problem.target))
    )


cdef inline void choose_tiling(Job* job, Py_ssize_t budget, Tiling* tiling) noexcept nogil:
    """Sets the tiling, and the job's task size and workspace size.

    The workspace is shrunk to `budget` bytes if possible, which may turn off non-temporal stores.
    """
    cdef const Problem* problem = job.problem
    cdef Py_ssize_t count = problem.count, classes = problem.classes
    cdef bint result_in_columns = problem.result.data != NULL and lies_in_columns(&problem.result)
    cdef bint columns = lies_in_columns(&problem.prediction) or (
        result_in_columns and count >= MIN_TRANSPOSED_SAMPLES
        and is_matrix_of_rows(&problem.prediction)
    )
    cdef Py_ssize_t step, fitting = 1, tile_bytes = TILE_BYTES
    cdef Py_ssize_t narrow = min(
        max(<int>NARROW_CLASSES, NARROW_VECTORS * LANES), <int>WIDE_CLASSES
    )
    tiling.traits = traits_of(job.kernel.run_phase)
    tiling.across = classes < LANES or (
        2 * count >= BATCH and classes <= (MOST_COLUMNS if columns else narrow - 1)
    )
    if not (tiling.across or needs_row_buffer(&problem.prediction)):
        tile_bytes = PLAIN_TILE_BYTES
    if is_huge(problem) and not tiling.across:
        tile_bytes = HUGE_TILE_BYTES
    if not tiling.across and classes < NONTEMPORAL_ROW_CLASSES:
        job.nontemporal = False
    if count > 1:
        fitting = tile_bytes // <Py_ssize_t>sizeof(real) // max(classes, 1)
    if tiling.across:
        tiling.chunk, tiling.wave = ACROSS_CHUNK, 256
        tiling.chunks = max(divide_up(classes - ACROSS_SPARE, ACROSS_CHUNK), min(classes, 1))
        # Long columns read fastest, as long as the tile stays in the first-level cache.
        step = 1024 if columns and classes <= 6 else 256 if classes <= 256 else 64
        tiling.samples = step if columns else min(fitting, <Py_ssize_t>ROW_TILE)
        tiling.samples = round_up(max(1, min(tiling.samples, count)), BATCH)
    else:
        # The last chunk takes a remainder that is shorter than a vector.
        tiling.chunk, tiling.wave = ALONG_CHUNK_BYTES // sizeof(real), 1024
        tiling.chunks = (classes - LANES) // (ALONG_CHUNK_BYTES // <Py_ssize_t>sizeof(real)) + 1
        step = tiling.samples = max(1, min(fitting, <Py_ssize_t>ROW_TILE // 8, count))
    job.task_size = task_size_for(count, classes, step)
    tiling.splits_classes = (
        job.threads > 1
        and tiling.chunks >= job.threads
        and tiling.samples * classes >= SHARED_TILE_ELEMENTS
        and count < 4 * job.threads * job.task_size
    )
    # A call that is given its sums, or that needs none, sweeps the classes at most once.
    tiling.resident = not tiling.splits_classes and tiling.traits.sums != 0 and classes != 0 and (
        not (takes_sums(&problem.settings) or only_picks(&problem.settings))
    )
    job.workspace_bytes = lay_out(job, tiling)
    while job.workspace_bytes > budget:
        if tiling.across and tiling.samples > BATCH:
            tiling.samples = round_up(tiling.samples // 2, BATCH)
        elif job.nontemporal and not tiling.across and classes * sizeof(real) <= LONG_ROW_BYTES:
            job.nontemporal = False  # working in the output itself spares the row's buffer
        elif tiling.resident:
            tiling.resident = False
        else:
            break
        job.workspace_bytes = lay_out(job, tiling)
    if tiling.across and not (tiling.resident or result_in_columns):
        job.nontemporal = False  # a chunk of a row is too short a run for non-temporal stores
