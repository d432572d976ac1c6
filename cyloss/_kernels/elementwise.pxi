# The loop over the elements of an elementwise loss, a tile at a time.

cdef enum:
    ELEMENT_BUFFER = ELEMENT_TILE + 2 * LANES

ctypedef struct ElementBuffers:
    real[ELEMENT_BUFFER] x, t, pos_weights, weights, scales, first, second, third


cdef inline double sum_of_batches(const real* terms, Py_ssize_t length) noexcept nogil:
    """Widening is slow, so each batch is first added up as it is, unless that overflows."""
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
    """Where the tile after this one probably lies. A wrong guess wastes only a prefetch."""
    return address_of(operand, first) + ELEMENT_TILE * operand.axes[0].stride


cdef inline void expand_label(
    int64_t label, int64_t first_label, Py_ssize_t count, real* targets, real* weights
) noexcept nogil:
    """Marks a sample's label among `count` zeroed targets, which begin at `first_label`."""
    cdef Py_ssize_t i
    if label == IGNORED:
        memset(weights, 0, count * sizeof(real))
    elif label == BAD_LABEL:
        # The formula's loop then reports it, unless its weight is 0.
        for i in range(count):
            targets[i] = NAN
    elif 0 <= label - first_label < count:
        targets[label - first_label] = 1


cdef bint expand_labels(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, real* targets, real* weights
) noexcept nogil:
    """Turns focal labels into this tile's one-hot targets, and zeroes ignored rows' weights.

    True if a label is ignored or bad.
    """
    cdef bint odd = False
    cdef Py_ssize_t classes = problem.classes, inner = problem.inner
    cdef Py_ssize_t i, samples, length, line, done = 0
    cdef int64_t[WEIGHT_TILE] labels
    cdef int64_t label
    fill(targets, round_up(count, BATCH), 0)
    while done < count:
        line = (first + done) // inner
        label = problem.options.first_label + line % classes
        if inner == 1:
            samples = min(
                <Py_ssize_t>WEIGHT_TILE, divide_up(line % classes + count - done, classes)
            )
            odd |= read_labels(problem, line // classes, samples, labels)
            for i in range(samples):
                length = min(count - done, classes - (label - problem.options.first_label))
                expand_label(labels[i], label, length, targets + done, weights + done)
                label = problem.options.first_label
                done += length
        else:
            i = (first + done) % inner
            samples = min(<Py_ssize_t>WEIGHT_TILE, count - done, inner - i)
            odd |= read_labels(problem, line // classes * inner + i, samples, labels)
            for i in range(samples):
                expand_label(labels[i], label, 1, targets + done + i, weights + done + i)
            done += samples
    return odd


cdef void element_loop(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, Outcome* outcome
) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef ElementBuffers* buffers = <ElementBuffers*>workspace
    cdef bint weighted = (
        problem.weight.data != NULL or problem.grad_output.data != NULL
        or job.unit != 1 or job.gradient_scale == 0
    )
    cdef ElementTile tile
    cdef bint hard
    cdef Py_ssize_t count
    tile.gradient_scale, tile.scales = job.gradient_scale, buffers.scales
    tile.pos_weights, tile.weight_mask = buffers.pos_weights, -(problem.class_weight.data != NULL)
    tile.first, tile.second, tile.third = buffers.first, buffers.second, buffers.third
    fill(buffers.pos_weights, LANES, 1)
    while first < last:
        count = min(<Py_ssize_t>ELEMENT_TILE, last - first)
        tile.length = round_up(count, BATCH)
        tile.weights, tile.gradient, tile.hessian = NULL, NULL, NULL
        tile.upcoming[0] = next_tile(&problem.prediction, first)
        tile.upcoming[1] = tile.upcoming[2] = tile.upcoming[3] = tile.upcoming[0]
        tile.x = view_positions(&problem.prediction, first, count, ANY_NUMBER, buffers.x)
        # Zero weights also keep the spare lanes of the last batch out of the sum.
        if weighted or count % BATCH or problem.options.has_labels:
            outcome.bad |= read_weights(&problem.weight, first, count, job.unit, buffers.weights)
            tile.weights = buffers.weights
            if problem.options.rescaling.active:
                rescale_weights(job, first, count, NULL, buffers.weights, NULL)
        if problem.options.has_labels:
            hard = not expand_labels(problem, first, count, buffers.t, buffers.weights)
            tile.t = buffers.t
            if hard and not (weighted or count % BATCH):
                tile.weights = NULL
        else:
            tile.t = view_positions(&problem.target, first, count, UNIT_INTERVAL, buffers.t)
            tile.upcoming[1], hard = next_tile(&problem.target, first), False
        if problem.class_weight.data != NULL:
            outcome.bad |= read_weights(&problem.class_weight, first, count, 1, buffers.pos_weights)
        if problem.values.data != NULL:
            tile.upcoming[2] = next_tile(&problem.values, first)
        # An output that needs a buffer takes that of an input, which the loop has read by then.
        if problem.result.data != NULL:
            tile.gradient = in_place(&problem.result, first, count, buffers.x)
            tile.upcoming[2] = next_tile(&problem.result, first)
            if tile.weights != NULL:
                gradient_scales(job, first, count, tile.weights, buffers.scales)
        if problem.hessian.data != NULL:
            tile.hessian = in_place(&problem.hessian, first, count, buffers.second)
            tile.upcoming[3] = next_tile(&problem.hessian, first)
        hard = hard or has_hard_targets(&tile)
        if problem.operation == BINARY_CROSS_ENTROPY:
            outcome.bad |= evaluate_probabilities(&job.constants, &tile, hard)
        else:
            outcome.bad |= evaluate_logits(
                &job.constants, &tile, hard, problem.operation == SIGMOID_FOCAL_LOSS
            )
        if tile.gradient == buffers.x:
            write_positions(&problem.result, first, count, tile.gradient)
        if tile.hessian == buffers.second:
            write_positions(&problem.hessian, first, count, tile.hessian)
        elif problem.values.data != NULL:
            write_values(job, first, count, tile.first)
        elif tile.hessian == NULL:
            accumulate(outcome, sum_of_batches(tile.first, tile.length))
        first += count


cdef void sum_element_weights(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, Outcome* outcome
) noexcept nogil:
    cdef ElementBuffers* buffers = <ElementBuffers*>workspace
    cdef Py_ssize_t count
    while first < last:
        count = min(<Py_ssize_t>ELEMENT_TILE, last - first)
        outcome.bad |= read_weights(&job.problem.weight, first, count, job.unit, buffers.weights)
        if job.problem.options.has_labels:
            expand_labels(job.problem, first, count, buffers.t, buffers.weights)
        accumulate(outcome, sum_of_batches(buffers.weights, round_up(count, BATCH)))
        first += count
