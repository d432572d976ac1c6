# Takes a task's elements through an elementwise kernel, a tile at a time.
from libc.math cimport isinf

from cyloss._kernels.io.conversion cimport (
    ANY_NUMBER, NONNEGATIVE, UNIT_INTERVAL, fill, in_place, view_positions, write_positions,
)
from cyloss._kernels.io.labels cimport expand_labels
from cyloss._kernels.io.weights cimport (
    gradient_scales, leave_out_ignored, read_factors, read_weights, rescale_weights, write_values,
)
from cyloss._kernels.job cimport Job
from cyloss._kernels.loops.backlog cimport Backlog, flush_backlog, start_backlog
from cyloss._kernels.loops.elementwise cimport ELEMENT_TILE, STAGES, ElementTile, has_hard_targets
from cyloss._kernels.tiling.tasks cimport PartialSum, accumulate
from cyloss._kernels.vector cimport (
    BATCH, IN_FLIGHT, LANES, load, real, round_up, vec, wide_add, wide_clear, wide_sum, wide_total,
)
from cyloss._core.problem cimport Operand, Problem, address_of


cdef enum:
    ELEMENT_BUFFER = ELEMENT_TILE + 2 * LANES
    TILES_AHEAD = 4  # the prefetch distance

ctypedef struct ElementBuffers:
    real[ELEMENT_BUFFER] x, t, pos_weights, weights, scales
    real[STAGES][ELEMENT_BUFFER] staged
    real[2][ELEMENT_BUFFER] results  # for non-temporal stores; tiles take turns with these


cdef inline double sum_of_batches(const real* terms, Py_ssize_t length) noexcept nogil:
    """Sums whole batches in double.

    Widening is slow, so each batch is first added up in `real`, unless that overflows.
    """
    cdef Py_ssize_t i, at = 0
    cdef wide_sum total
    cdef vec batch
    wide_clear(&total)
    while at < length:
        batch = load(terms + at)
        for i in range(1, IN_FLIGHT):
            batch += load(terms + at + i * LANES)
        wide_add(&total, batch)
        at += BATCH
    if isinf(wide_total(&total)):
        wide_clear(&total)
        for i in range(length // LANES):
            wide_add(&total, load(terms + i * LANES))
    return wide_total(&total)


cdef inline const char* next_tile(const Operand* operand, Py_ssize_t first) noexcept nogil:
    """Guesses the address of the tile TILES_AHEAD on. A wrong guess wastes only a prefetch."""
    return address_of(operand, first) + TILES_AHEAD * ELEMENT_TILE * operand.axes[0].stride


cdef inline bint uses_backlog(const Job* job) noexcept nogil:
    """Whether the result is copied out by the backlog. A dry run has no result to copy."""
    return job.nontemporal and job.problem.result.data != NULL and job.problem.result.ndim == 1


cdef inline void place_result(
    const Job* job, Py_ssize_t first, Py_ssize_t count, ElementBuffers* buffers, ElementTile* tile
) noexcept nogil:
    """Chooses where a tile's result is computed: in the output itself, or in a buffer.

    Ordinary stores reuse the buffer of x, since the loop reads each element before writing it.
    """
    if uses_backlog(job):
        tile.gradient = buffers.results[first // ELEMENT_TILE % 2]
    else:
        tile.gradient = in_place(&job.problem.result, first, count, buffers.x)
        tile.upcoming[2] = next_tile(&job.problem.result, first)


cdef inline void deliver_result(
    const Job* job, Py_ssize_t first, Py_ssize_t count, const ElementBuffers* buffers,
    const ElementTile* tile,
) noexcept nogil:
    """Copies a tile's result from its buffer, if it has one, or makes it the backlog."""
    cdef const Operand* result = &job.problem.result
    if tile.gradient == buffers.x:
        write_positions(result, first, count, tile.gradient)
    elif uses_backlog(job):
        start_backlog(tile.backlog, <real*>address_of(result, first), tile.gradient, count)


cdef inline void element_loop(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, PartialSum* partial_sum
) noexcept nogil:
    """Runs an elementwise loss on the positions in [first, last)."""
    cdef const Problem* problem = job.problem
    cdef ElementBuffers* buffers = <ElementBuffers*>workspace
    cdef bint weighted = (
        problem.weight.data != NULL or problem.grad_output.data != NULL
        or job.weight_scale != 1 or job.gradient_scale == 0 or problem.settings.has_ignored_target
    )
    cdef Backlog backlog = Backlog(NULL, NULL, 0)
    cdef ElementTile tile
    cdef bint hard
    cdef Py_ssize_t i, count
    tile.gradient_scale, tile.scales = job.gradient_scale, buffers.scales
    tile.pos_weights, tile.pos_weight_mask = buffers.pos_weights, -(problem.pos_weight.data != NULL)
    tile.backlog = &backlog
    for i in range(STAGES):
        tile.staged[i] = buffers.staged[i]
    fill(buffers.pos_weights, LANES, 1)
    while first < last:
        count = min(<Py_ssize_t>ELEMENT_TILE, last - first)
        tile.length = round_up(count, BATCH)
        tile.weights, tile.gradient, tile.hessian = NULL, NULL, NULL
        tile.upcoming[0] = next_tile(&problem.prediction, first)
        tile.upcoming[1] = tile.upcoming[2] = tile.upcoming[3] = tile.upcoming[0]
        tile.x = view_positions(&problem.prediction, first, count, ANY_NUMBER, buffers.x)
        # Zero weights also keep the spare lanes of the last batch out of the sum.
        if weighted or count % BATCH or problem.settings.has_labels:
            partial_sum.bad |= read_weights(
                &problem.weight, first, count, job.weight_scale, buffers.weights
            )
            tile.weights = buffers.weights
            if problem.settings.rescaling.active:
                rescale_weights(job, first, count, NULL, buffers.weights, NULL)
        if problem.settings.has_labels:
            hard = not expand_labels(problem, first, count, buffers.t, buffers.weights)
            tile.t = buffers.t
            if hard and not (weighted or count % BATCH):
                tile.weights = NULL
        else:
            if problem.settings.has_ignored_target:
                leave_out_ignored(problem, first, count, buffers.t, buffers.weights)
                tile.t = buffers.t
            else:
                tile.t = view_positions(&problem.target, first, count, ANY_NUMBER, buffers.t)
            tile.upcoming[1], hard = next_tile(&problem.target, first), False
        if problem.pos_weight.data != NULL:
            partial_sum.bad |= read_factors(
                &problem.pos_weight, first, count,
                UNIT_INTERVAL if problem.settings.has_class_alphas else NONNEGATIVE, 1,
                buffers.pos_weights,
            )
        if problem.values.data != NULL:
            tile.upcoming[2] = next_tile(&problem.values, first)
        if problem.result.data != NULL:
            place_result(job, first, count, buffers, &tile)
            if tile.weights != NULL:
                gradient_scales(
                    &problem.grad_output, job.gradient_scale, first, count, tile.weights,
                    buffers.scales,
                )
        if problem.hessian.data != NULL:
            tile.hessian = in_place(&problem.hessian, first, count, buffers.staged[1])
            tile.upcoming[3] = next_tile(&problem.hessian, first)
        hard = hard or has_hard_targets(&tile)
        partial_sum.bad |= job.kernel.evaluate_tile(&job.constants, &tile, hard)
        deliver_result(job, first, count, buffers, &tile)
        if tile.hessian == buffers.staged[1]:
            write_positions(&problem.hessian, first, count, tile.hessian)
        elif problem.values.data != NULL:
            write_values(job, first, count, tile.staged[0])
        elif tile.hessian == NULL:
            accumulate(partial_sum, sum_of_batches(tile.staged[0], tile.length))
        first += count
    flush_backlog(&backlog)


cdef inline void start_map(
    const Job* job, Py_ssize_t first, Py_ssize_t count, real* buffer, ElementTile* tile
) noexcept nogil:
    """Gives a tile the input of a plain function, which reads no targets or weights."""
    cdef const Operand* x = &job.problem.prediction
    tile.length, tile.pos_weight_mask = round_up(count, BATCH), 0
    tile.upcoming[0] = tile.upcoming[1] = tile.upcoming[2] = next_tile(x, first)
    tile.x = tile.t = tile.pos_weights = view_positions(x, first, count, ANY_NUMBER, buffer)


cdef inline void map_loop(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, PartialSum* partial_sum
) noexcept nogil:
    """Runs a plain elementwise function, such as the sigmoid, on the positions in [first, last)."""
    cdef ElementBuffers* buffers = <ElementBuffers*>workspace
    cdef Backlog backlog = Backlog(NULL, NULL, 0)
    cdef ElementTile tile
    cdef Py_ssize_t i, count
    tile.backlog = &backlog
    for i in range(STAGES):
        tile.staged[i] = buffers.staged[i]
    while first < last:
        count = min(<Py_ssize_t>ELEMENT_TILE, last - first)
        start_map(job, first, count, buffers.x, &tile)
        place_result(job, first, count, buffers, &tile)
        job.kernel.evaluate_tile(&job.constants, &tile, False)
        deliver_result(job, first, count, buffers, &tile)
        first += count
    flush_backlog(&backlog)


cdef inline void map_lone_batch(const Job* job) noexcept nogil:
    """Runs a plain function of at most a batch of elements, which needs no workspace."""
    cdef real[BATCH + 2 * LANES] x, staged
    cdef Backlog backlog = Backlog(NULL, NULL, 0)
    cdef ElementTile tile
    tile.staged[0] = tile.staged[1] = tile.staged[2] = staged
    tile.gradient, tile.backlog = x, &backlog
    start_map(job, 0, job.problem.count, x, &tile)
    job.kernel.evaluate_tile(&job.constants, &tile, False)
    write_positions(&job.problem.result, 0, job.problem.count, x)
