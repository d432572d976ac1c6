# Labels and weights: reading them, checking them, and summing them into the mean's divisor.

cdef enum:
    WEIGHT_TILE = 128


cdef inline void read_label_run(
    const Stored* source, Py_ssize_t step, Block block, const Problem* problem, int64_t* labels
) noexcept nogil:
    cdef int64_t highest = highest_label(problem), ignore_index = problem.options.ignore_index
    cdef bint ignores = problem.options.has_ignore_index, is_bool = block.dtype == BOOL
    cdef Py_ssize_t i
    cdef Stored label
    for i in range(block.length):
        label = source[i * step]
        if Stored is longdouble:
            labels[i] = float_label(label, highest, ignores, ignore_index)
        elif Stored is float or Stored is double:
            labels[i] = float_label(<double>label, highest, ignores, ignore_index)
        else:
            if Stored is uint8_t:
                label = label != 0 if is_bool else label
            labels[i] = integer_label(<int64_t>label, highest, ignores, ignore_index)


cdef void read_label_items(
    const Stored* first, Block block, const Problem* problem, int64_t* labels
) noexcept nogil:
    cdef Py_ssize_t row, step = block.stride // <Py_ssize_t>sizeof(Stored)
    cdef const Stored* source
    for row in range(block.rows):
        source = <const Stored*>(<const char*>first + row * block.row_stride)
        if step == 1:  # a constant step vectorises
            read_label_run(source, 1, block, problem, labels + row * block.length)
        else:
            read_label_run(source, step, block, problem, labels + row * block.length)


cdef inline bint copy_plain_labels(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, int64_t* labels
) noexcept nogil:
    """The usual case, in few operations: contiguous int64 labels, all of them classes.

    Without `labels`, it only tells whether they are.
    """
    cdef Block block = block_at(&problem.target, first, count)
    cdef const int64_t* source = <const int64_t*>block.data
    cdef uint64_t highest = highest_label(problem), signs = 0
    cdef Py_ssize_t i
    if block.dtype != INT64 or block.stride != sizeof(int64_t) or block.length < count or (
        problem.options.has_ignore_index and <uint64_t>problem.options.ignore_index <= highest
    ):
        return False
    for i in range(count):
        if labels != NULL:
            labels[i] = source[i]
        signs |= <uint64_t>source[i] | (highest - <uint64_t>source[i])
    return signs >> 63 == 0


cdef bint read_labels(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, int64_t* labels
) noexcept nogil:
    """Each becomes its value, IGNORED or BAD_LABEL. True if one is either of those."""
    cdef Block block
    cdef Py_ssize_t i, left = count
    cdef int64_t signs = 0
    cdef double label
    if copy_plain_labels(problem, first, count, labels):
        return False
    while left > 0:
        block = block_at(&problem.target, first, left)
        if block.dtype == INT64 or block.dtype == UINT64:
            read_label_items(<const int64_t*>block.data, block, problem, labels)
        elif block.dtype == INT32:
            read_label_items(<const int32_t*>block.data, block, problem, labels)
        elif block.dtype == UINT8 or block.dtype == BOOL:
            read_label_items(<const uint8_t*>block.data, block, problem, labels)
        elif block.dtype == FLOAT32:
            read_label_items(<const float*>block.data, block, problem, labels)
        elif block.dtype == FLOAT64:
            read_label_items(<const double*>block.data, block, problem, labels)
        elif block.dtype == LONGDOUBLE:
            read_label_items(<const longdouble*>block.data, block, problem, labels)
        elif block.dtype == INT8:
            read_label_items(<const int8_t*>block.data, block, problem, labels)
        elif block.dtype == INT16:
            read_label_items(<const int16_t*>block.data, block, problem, labels)
        elif block.dtype == UINT16:
            read_label_items(<const uint16_t*>block.data, block, problem, labels)
        elif block.dtype == UINT32:
            read_label_items(<const uint32_t*>block.data, block, problem, labels)
        else:
            label = read_scalar(block.data, block.dtype)
            block.rows = block.length = 1
            read_label_items(&label, block, problem, labels)
        first += block.rows * block.length
        labels += block.rows * block.length
        left -= block.rows * block.length
    for i in range(count):
        signs |= (labels - count)[i]
    return signs < 0


cdef void gather_labelled(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, const int64_t* labels, real* target
) noexcept nogil:
    """Each sample's entry at its label; 0 if it has none."""
    cdef Py_ssize_t i, done = 0
    cdef uint16_t[LANES] bits
    cdef const char* address
    cdef Block block
    memset(bits, 0, sizeof(bits))
    while done < count:
        block = block_at(operand, first + done, count - done)
        for i in range(block.length):
            if labels[done + i] < 0:
                target[done + i] = 0
                continue
            address = block.data + i * block.stride + labels[done + i] * operand.class_stride
            if is_working_dtype(block.dtype):
                target[done + i] = (<const real*>address)[0]
            elif block.dtype == BFLOAT16:
                # Not by way of a double, since narrowing that would flush a subnormal.
                bits[0] = (<const uint16_t*>address)[0]
                target[done + i] = first_lane(load_bfloat16(bits))
            else:
                target[done + i] = <real>read_scalar(address, block.dtype)
        done += block.length


cdef inline mask outside(vec v, real lowest, real highest) noexcept nogil:
    """NaN is outside too."""
    return less(v, splat(lowest)) | above_or_nan(v, splat(highest))


cdef inline bint read_weights(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, real unit, real* weights
) noexcept nogil:
    """The weights (1 if absent) times `unit`, then 0 to a whole batch. True if one is bad."""
    cdef const real* source
    cdef mask bad = no_lanes()
    cdef Py_ssize_t i
    if operand.data == NULL:
        fill(weights, count, unit)
        pad_batch(weights, count)
        return False
    source = view_positions(operand, first, count, NONNEGATIVE, weights)
    for i in range(divide_up(count, LANES)):
        bad |= outside(load(source + i * LANES), 0, REAL_MAX)
        store(weights + i * LANES, load(source + i * LANES) * splat(unit))
    return any_lane(bad)


cdef bint scan_class_weights(const Problem* problem, WeightRange* found) noexcept nogil:
    """True if one is bad."""
    cdef real[WEIGHT_TILE + LANES] weights
    cdef Axis axis = Axis(problem.classes, problem.class_weight.class_stride)
    cdef Operand operand = Operand(
        problem.class_weight.data, problem.class_weight.dtype, 1, &axis, 0
    )
    cdef vec largest = splat(0), tiny = splat(<real>tiny_weight(problem.prediction.dtype > FLOAT32))
    cdef Py_ssize_t i, at, count, first = 0
    cdef double stored
    while first < axis.length:
        count = min(<Py_ssize_t>WEIGHT_TILE, axis.length - first)
        if read_weights(&operand, first, count, 1, weights):
            return True
        for i in range(divide_up(count, LANES)):
            largest = maximum(largest, load(weights + i * LANES))
            if any_lane(less(load(weights + i * LANES), tiny)):  # a 0 here may have flushed
                for at in range(first + i * LANES, first + min((i + 1) * LANES, count)):
                    stored = stored_weight(&operand, at, 0)
                    found.smallest = stored if 0 < stored < found.smallest else found.smallest
        first += WEIGHT_TILE
    found.largest = max_of_lanes(largest)
    return False


cdef void rescale_weights(
    const Job* job, Py_ssize_t first, Py_ssize_t count, const int64_t* labels, real* weights,
    real* label_weights,
) noexcept nogil:
    """Reads them again. `labels` is NULL unless they are those of a class-axis loss."""
    cdef Py_ssize_t i
    cdef int64_t label
    for i in range(count):
        label = 0 if labels == NULL else labels[i]
        weights[i] = <real>rescaled_weight(job.problem, first + i, label) * job.unit
        if labels != NULL and label >= 0:
            label_weights[i] = <real>rescaled_class_weight(job.problem, label)


cdef inline bint is_unweighted(const Problem* problem) noexcept nogil:
    return problem.weight.data == NULL and problem.class_weight.data == NULL


cdef inline bint weigh_samples(
    const Job* job, Py_ssize_t first, Py_ssize_t count, const int64_t* labels, bint odd_labels,
    real* weights, real* label_weights,
) noexcept nogil:
    """An ignored sample gets weight 0. `odd_labels` is from `read_labels`. True on bad input."""
    cdef const Problem* problem = job.problem
    cdef bint bad = read_weights(&problem.weight, first, count, job.unit, weights)
    cdef Py_ssize_t i
    fill(label_weights, count, 1)
    if problem.options.rescaling.active:
        rescale_weights(
            job, first, count, labels if problem.options.has_labels else NULL, weights,
            label_weights,
        )
    elif problem.options.has_labels and problem.class_weight.data != NULL:
        gather_labelled(&problem.class_weight, first, count, labels, label_weights)
        for i in range(count):
            label_weights[i] *= job.constants.class_unit
    if odd_labels:
        for i in range(count):
            bad |= (labels[i] == BAD_LABEL) & (weights[i] != 0)
            weights[i] = 0 if labels[i] == IGNORED else weights[i]
    return bad


cdef void sum_sample_weights(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, Outcome* outcome
) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef real[WEIGHT_TILE + LANES] weights, label_weights
    cdef int64_t[WEIGHT_TILE] labels
    cdef Py_ssize_t i, count
    cdef wide_sum total
    cdef bint odd
    if is_unweighted(problem) and copy_plain_labels(problem, first, last - first, NULL):
        outcome.total += last - first
        return
    while first < last:
        count = min(<Py_ssize_t>WEIGHT_TILE, last - first)
        odd = problem.options.has_labels and read_labels(problem, first, count, labels)
        if is_unweighted(problem) and not odd:
            outcome.total += count
        else:
            outcome.bad |= weigh_samples(job, first, count, labels, odd, weights, label_weights)
            wide_clear(&total)
            for i in range(divide_up(count, LANES)):
                wide_add(&total, load(weights + i * LANES) * load(label_weights + i * LANES))
            accumulate(outcome, wide_total(&total))
        first += count


cdef inline void gradient_scales(
    const Job* job, Py_ssize_t first, Py_ssize_t count, const real* weights, real* scales
) noexcept nogil:
    """What multiplies each gradient: 0 where the weight is 0, whatever grad_output holds."""
    cdef const real* upstream = NULL
    cdef Py_ssize_t i
    cdef vec weight, scale
    if job.problem.grad_output.data != NULL:
        upstream = view_positions(&job.problem.grad_output, first, count, ANY_NUMBER, scales)
    for i in range(divide_up(count, LANES)):
        weight = load(weights + i * LANES)
        scale = weight * splat(job.gradient_scale)
        if upstream != NULL:
            scale *= load(upstream + i * LANES)
        store(scales + i * LANES, only(nonzero(weight), scale))


cdef inline void write_values(
    const Job* job, Py_ssize_t first, Py_ssize_t count, real* values
) noexcept nogil:
    cdef real* scaled = in_place(&job.problem.values, first, count, values)
    cdef vec scale = splat(job.value_scale)
    cdef Py_ssize_t i
    for i in range(divide_up(count, LANES)):
        store(scaled + i * LANES, term(scale, load(values + i * LANES)))
    if scaled == values:
        write_positions(&job.problem.values, first, count, values)
