# The innermost elementwise loops: one tile, through each stage and then the formula.

cdef enum:
    ELEMENT_TILE = PAGE_REALS // 2  # all of its buffers and the next tile fit the first cache

ctypedef struct ElementTile:
    Py_ssize_t length  # whole batches
    const real* x
    const real* t
    real* first  # the stages' results; the values then replace the first
    real* second
    real* third
    const real* pos_weights
    Py_ssize_t weight_mask  # 0 if `pos_weights` is just one vector of ones
    const real* weights  # or NULL, and then `scales` is unused too
    const real* scales
    real* gradient  # or NULL
    real* hessian  # or NULL
    real gradient_scale
    const char* upcoming[4]  # the next tile of x, t, the gradient and the Hessian


cdef inline Operands operands_at(const ElementTile* tile, Py_ssize_t at) noexcept nogil:
    return Operands(
        load(tile.x + at), load(tile.t + at), load(tile.pos_weights + (at & tile.weight_mask)),
        load(tile.first + at), load(tile.second + at), load(tile.third + at),
    )


cdef inline void fetch_upcoming(
    const ElementTile* tile, int operands, int half, Py_ssize_t at
) noexcept nogil:
    """The first stage fetches half of the next tile, and the formula the rest."""
    cdef Py_ssize_t offset = (half * ELEMENT_TILE + at) * (sizeof(real) // 2)
    cdef int operand, line
    for operand in range(operands):
        for line in range(divide_up(BATCH * sizeof(real) // 2, CACHE_LINE)):
            prefetch(tile.upcoming[operand] + offset + line * CACHE_LINE)


cdef inline void run_stage(
    Constants k, ElementTile tile, Stage stage, real* target, bint fetches
) noexcept nogil:
    cdef vec[IN_FLIGHT] results
    cdef Py_ssize_t at = 0
    cdef int i
    while at < tile.length:
        if fetches:
            fetch_upcoming(&tile, 3, 0, at)
        for i in range(IN_FLIGHT):
            results[i] = stage(&k, operands_at(&tile, at + i * LANES))
        for i in range(IN_FLIGHT):
            store(target + at + i * LANES, results[i])
        at += BATCH


cdef inline mask evaluate_batch(
    const Constants* k, const ElementTile* tile, Py_ssize_t first, ElementFormula formula,
    bint hard, int derivatives,
) noexcept nogil:
    """All loads and formulas come before any store or branch, so the compiler interleaves them."""
    cdef Element[IN_FLIGHT] elements
    cdef mask bad = no_lanes()
    cdef Py_ssize_t at
    cdef Operands v
    cdef int i
    fetch_upcoming(tile, 3, 1, first)
    if derivatives == 2:
        prefetch_batch(tile.upcoming[3] + first * sizeof(real))
    for i in range(IN_FLIGHT):
        v = operands_at(tile, first + i * LANES)
        elements[i] = formula(k, v)
        if not hard:
            elements[i].bad |= outside(v.t, 0, 1)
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
            store(tile.first + first + i * LANES, elements[i].value)
    return bad


cdef inline bint evaluate_tile(
    Constants k, ElementTile tile, ElementFormula formula, bint hard, int derivatives
) noexcept nogil:
    cdef mask bad = no_lanes()
    cdef Py_ssize_t at = 0
    while at < tile.length:
        bad |= evaluate_batch(&k, &tile, at, formula, hard, derivatives)
        at += BATCH
    return any_lane(bad)


cdef inline bint evaluate_with(
    const Constants* k, const ElementTile* tile, ElementFormula formula, bint hard
) noexcept nogil:
    if tile.hessian != NULL:
        return evaluate_tile(k[0], tile[0], formula, hard, 2)
    if tile.gradient != NULL:
        return evaluate_tile(k[0], tile[0], formula, hard, 1)
    return evaluate_tile(k[0], tile[0], formula, hard, 0)


cdef inline bint has_hard_targets(const ElementTile* tile) noexcept nogil:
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


cdef bint evaluate_probabilities(
    const Constants* k, const ElementTile* tile, bint hard
) noexcept nogil:
    assume(tile.hessian == NULL)
    if hard:
        run_stage(k[0], tile[0], log_of_target, tile.first, True)
        return evaluate_with(k, tile, hard_binary_cross_entropy, True)
    run_stage(k[0], tile[0], log_of_one, tile.first, True)
    run_stage(k[0], tile[0], log_of_zero, tile.second, False)
    return evaluate_with(k, tile, binary_cross_entropy, False)


cdef bint evaluate_logits(
    const Constants* k, const ElementTile* tile, bint hard, bint focal
) noexcept nogil:
    run_stage(k[0], tile[0], unlikely_odds, tile.first, True)
    if focal or tile.hessian == NULL:
        run_stage(k[0], tile[0], likely_surprise, tile.second, False)
    if not focal:
        if hard and tile.weight_mask == 0:
            return evaluate_with(k, tile, hard_binary_cross_entropy_with_logits, True)
        return evaluate_with(k, tile, binary_cross_entropy_with_logits, False)
    hard = hard and k.positive_alpha != 0 and k.negative_alpha != 0
    if k.gamma != 2 or k.floor > -INFINITY:
        run_stage(k[0], tile[0], focus_of, tile.third, False)
    if k.floor > -INFINITY or (k.gamma != 2 and not hard):
        return evaluate_with(k, tile, sigmoid_focal_loss, False)
    if not hard:
        return evaluate_with(k, tile, squared_focal_loss, False)
    if k.gamma == 2:
        return evaluate_with(k, tile, hard_squared_focal_loss, True)
    return evaluate_with(k, tile, hard_focal_loss, True)
