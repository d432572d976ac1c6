# Runs one tile of an elementwise operation through its stages and then its formula.
#
# A stage computes one intermediate result, such as an exp or a log, for the whole tile. The formula
# combines those results with the target. Several short loops over a tile keep the core busier than
# one long chain of dependent instructions does.
from cyloss._kernels.loops.backlog cimport Backlog, send_vectors
from cyloss._kernels.vector cimport (
    BATCH, CACHE_LINE, IN_FLIGHT, LANES, PAGE_REALS, any_lane, divide_up, equal, less, load,
    magnitude, mask, max_of_lanes, maximum, minimum, no_lanes, nonzero, only, outside, prefetch,
    prefetch_batch, real, splat, store, term, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.problem cimport TARGET_SLACK


cdef enum:
    ELEMENT_TILE = PAGE_REALS // 2  # elements; a tile's buffers and the next tile fit the L1 cache
    STAGES = 3

# What a stage or a formula gets, one element in each lane.
ctypedef struct Operands:
    vec x, t  # the prediction and the target
    vec w  # pos_weight, the alpha of the element's class, or 1
    vec[STAGES] staged  # the results of the earlier stages

ctypedef struct Element:
    vec value, gradient, hessian
    mask bad  # where the prediction is invalid; the loop checks the target

ctypedef vec (*Stage)(const Constants* k, Operands v) noexcept nogil
ctypedef Element (*ElementFormula)(const Constants* k, Operands v) noexcept nogil

ctypedef struct ElementTile:
    Py_ssize_t length  # a multiple of BATCH
    const real* x
    const real* t
    real* staged[STAGES]  # each stage's results; the formula's values then overwrite staged[0]
    const real* pos_weights
    Py_ssize_t pos_weight_mask  # ANDed with an index; 0 if `pos_weights` is one vector of ones
    const real* weights  # multiply the values; if NULL, `gradient_scale` stands in for `scales`
    const real* scales  # multiply the derivatives
    real* gradient  # or a plain function's result, or NULL
    real* hessian  # or NULL
    real gradient_scale
    const char* upcoming[4]  # a later tile of x, t, the gradient and the Hessian, to prefetch
    Backlog* backlog  # the previous tile's result, if it is still to be copied out

# Runs a kernel on a tile. `hard` promises that all targets are 0 or 1. Returns True on bad input.
ctypedef bint (*EvaluateTile)(const Constants* k, const ElementTile* tile, bint hard) noexcept nogil


cdef inline Operands operands_at(const ElementTile* tile, Py_ssize_t at) noexcept nogil:
    cdef Operands v
    cdef int i
    v.x, v.t = load(tile.x + at), load(tile.t + at)
    v.w = load(tile.pos_weights + (at & tile.pos_weight_mask))
    for i in range(STAGES):
        v.staged[i] = load(tile.staged[i] + at)
    return v


cdef inline vec clipped_target(vec t) noexcept nogil:
    return minimum(splat(1), maximum(splat(0), t))


cdef inline void move_memory(
    const ElementTile* tile, Backlog* backlog, int half, Py_ssize_t at
) noexcept nogil:
    """Prefetches part of a later tile, and copies out part of the previous tile's result.

    The first stage (`half` 0) and the formula (`half` 1) each do half of this work.
    """
    cdef Py_ssize_t offset = (half * ELEMENT_TILE + at) * (sizeof(real) // 2)
    cdef int operand, line
    send_vectors(backlog, IN_FLIGHT // 2)
    for operand in range(3):
        for line in range(divide_up(BATCH * sizeof(real) // 2, CACHE_LINE)):
            prefetch(tile.upcoming[operand] + offset + line * CACHE_LINE)


cdef inline void apply_stage(
    const Constants* constants, const ElementTile* given, real* target, Stage stage, int half
) noexcept nogil:
    """Writes a stage's results to `target`, and moves `half` unless that is negative."""
    cdef Constants k = constants[0]  # copies stay in registers
    cdef ElementTile tile = given[0]
    cdef Backlog backlog = tile.backlog[0]
    cdef vec[IN_FLIGHT] results
    cdef Py_ssize_t at = 0
    cdef int i
    while at < tile.length:
        if half >= 0:
            move_memory(&tile, &backlog, half, at)
        for i in range(IN_FLIGHT):
            results[i] = stage(&k, operands_at(&tile, at + i * LANES))
        for i in range(IN_FLIGHT):
            store(target + at + i * LANES, results[i])
        at += BATCH
    tile.backlog[0] = backlog


cdef inline void run_stage(
    const Constants* k, const ElementTile* tile, int index, Stage stage
) noexcept nogil:
    apply_stage(k, tile, tile.staged[index], stage, 0 if index == 0 else -1)


cdef inline bint run_map(const Constants* k, const ElementTile* tile, Stage result) noexcept nogil:
    """Writes the result of a plain function, such as the sigmoid, for which no input is bad."""
    apply_stage(k, tile, tile.gradient, result, 1)
    return False


cdef inline mask evaluate_batch(
    const Constants* k, const ElementTile* tile, Py_ssize_t first, ElementFormula formula,
    bint hard, int derivatives,
) noexcept nogil:
    """Evaluates one batch with 0, 1 or 2 derivatives, and returns the lanes with bad input.

    All formulas come before any store or branch, so the compiler interleaves them.
    """
    cdef Element[IN_FLIGHT] elements
    cdef mask bad_target, bad = no_lanes()
    cdef Py_ssize_t at
    cdef Operands v
    cdef int i
    if derivatives == 2:
        prefetch_batch(tile.upcoming[3] + first * sizeof(real))
    for i in range(IN_FLIGHT):
        v = operands_at(tile, first + i * LANES)
        bad_target = no_lanes()
        if not hard:
            bad_target, v.t = outside(v.t, -TARGET_SLACK, 1 + TARGET_SLACK), clipped_target(v.t)
        elements[i] = formula(k, v)
        elements[i].bad |= bad_target
    if tile.weights != NULL:
        for i in range(IN_FLIGHT):
            at = first + i * LANES
            elements[i].bad &= nonzero(load(tile.weights + at))
            elements[i].value = term(load(tile.weights + at), elements[i].value)
            if derivatives:
                store(tile.gradient + at, term(load(tile.scales + at), elements[i].gradient))
            if derivatives == 2:
                store(tile.hessian + at, term(load(tile.scales + at), elements[i].hessian))
    elif derivatives:
        for i in range(IN_FLIGHT):
            at = first + i * LANES
            store(tile.gradient + at, splat(tile.gradient_scale) * elements[i].gradient)
            if derivatives == 2:
                store(tile.hessian + at, splat(tile.gradient_scale) * elements[i].hessian)
    for i in range(IN_FLIGHT):
        bad |= elements[i].bad
        if derivatives < 2:  # no call asks for the value and the Hessian
            store(tile.staged[0] + first + i * LANES, elements[i].value)
    return bad


cdef inline bint evaluate_batches(
    Constants k, ElementTile tile, ElementFormula formula, bint hard, int derivatives
) noexcept nogil:
    cdef mask bad = no_lanes()
    cdef Backlog backlog = tile.backlog[0]
    cdef Py_ssize_t at = 0
    while at < tile.length:
        move_memory(&tile, &backlog, 1, at)
        bad |= evaluate_batch(&k, &tile, at, formula, hard, derivatives)
        at += BATCH
    tile.backlog[0] = backlog
    return any_lane(bad)


cdef inline bint run_formula(
    const Constants* k, const ElementTile* tile, ElementFormula formula, bint hard
) noexcept nogil:
    """Runs a formula on a tile, and checks the targets unless `hard`. Returns True on bad input."""
    if tile.hessian != NULL:
        return evaluate_batches(k[0], tile[0], formula, hard, 2)
    if tile.gradient != NULL:
        return evaluate_batches(k[0], tile[0], formula, hard, 1)
    return evaluate_batches(k[0], tile[0], formula, hard, 0)


cdef inline bint has_hard_targets(const ElementTile* tile) noexcept nogil:
    """Whether every target in the tile is 0 or 1."""
    cdef Py_ssize_t at = 0
    cdef mask soft
    cdef vec t
    cdef int i
    while at < tile.length:
        soft = no_lanes()
        for i in range(IN_FLIGHT):
            t = load(tile.t + at + i * LANES)
            soft |= ~equal(t, only(less(splat(0), t), splat(1)))
        if any_lane(soft):
            return False
        at += BATCH
    return True


cdef inline real largest_magnitude(const ElementTile* tile) noexcept nogil:
    """Returns the largest |x| in the tile. NaNs are skipped."""
    cdef vec[IN_FLIGHT] largest
    cdef Py_ssize_t at = 0
    cdef int i
    for i in range(IN_FLIGHT):
        largest[i] = splat(0)
    while at < tile.length:
        for i in range(IN_FLIGHT):
            largest[i] = maximum(magnitude(load(tile.x + at + i * LANES)), largest[i])
        at += BATCH
    for i in range(1, IN_FLIGHT):
        largest[0] = maximum(largest[i], largest[0])
    return max_of_lanes(largest[0])
