# One short row, as a C caller's own loop passes many: it skips the tiling.

cdef inline bint run_as_lone_row(const Problem* problem, double* loss, bint* bad) noexcept nogil:
    """False, with nothing done, unless the row is plain and unweighted."""
    cdef const Settings* options = &problem.options
    cdef const Operand* target = &problem.target
    cdef Py_ssize_t classes = problem.classes
    cdef Constants constants
    cdef LoneRow lone
    cdef Sweep sweep
    if not (
        problem.count == 1 and LANES <= classes <= 2 * PAGE_REALS
        and not is_elementwise(problem.operation) and options.normalizer < 0
        and problem.weight.data == NULL and problem.class_weight.data == NULL
        and problem.grad_output.data == NULL and has_plain_rows(&problem.prediction)
        and not needs_row_buffer(&problem.result) and problem.hessian.data == NULL
    ):
        return False
    lone.row = Row(
        <const real*>problem.prediction.data, NULL, NULL, <real*>problem.result.data, classes
    )
    lone.label, lone.scale = IGNORED, <real>options.grad_output
    if options.has_labels:
        if target.dtype == INT64:
            lone.label = integer_label(
                (<const int64_t*>target.data)[0], classes - 1, options.has_ignore_index,
                options.ignore_index,
            )
        if lone.label < 0:
            return False
    elif needs_row_buffer(target):
        return False
    else:
        lone.row.t = <real*>target.data
    if overwrites_unchecked_input(problem):
        return False
    constants = constants_of(problem)
    sweep.constants, sweep.lone_row = &constants, &lone
    bad[0] = phases_of(problem)(&sweep, LONE_ROW, NULL)
    loss[0] = lone.value
    if problem.values.data != NULL:
        (<real*>problem.values.data)[0] = lone.value
    return True
