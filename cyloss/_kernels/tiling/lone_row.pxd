# Runs a problem of one short row without any tiling, for C callers that loop over rows themselves.
from libc.stdint cimport int64_t

from cyloss._kernels.io.panels cimport has_plain_rows, needs_row_buffer
from cyloss._kernels.job cimport Job, note_zeros, overwrites_unchecked_input
from cyloss._kernels.loops.sample_state cimport LONE_ROW, LoneRow, Row, Sweep
from cyloss._kernels.vector cimport LANES, PAGE_REALS, load, load_last, real, store, store_last
from cyloss._core.operations cimport RANKS, SECOND_UPSTREAM, TEACHER_LOGITS
from cyloss._core.problem cimport (
    IGNORED, INT64, Operand, Problem, Settings, integer_label, is_elementwise,
)


cdef inline const real* right_aligned(
    real* vector, const real* row, Py_ssize_t length
) noexcept nogil:
    """Copies a row shorter than a vector to the end of `vector`, and returns where it starts.

    The loops load a row's last items with a whole vector, which would begin before such a row.
    """
    if row == NULL:
        return NULL
    store(vector, load_last(row, length))
    return vector + LANES - length


cdef inline bint run_as_lone_row(const Job* job, double* loss, bint* bad) noexcept nogil:
    """Runs the problem if it is one contiguous, unweighted row. Returns whether it did."""
    cdef const Problem* problem = job.problem
    cdef const Settings* settings = &problem.settings
    cdef const Operand* target = &problem.target
    cdef Py_ssize_t classes = problem.classes
    cdef real[3][LANES] padded
    cdef LoneRow lone
    cdef Sweep sweep
    if not (
        problem.count == 1 and 0 < classes <= 2 * PAGE_REALS
        and not is_elementwise(&problem.settings) and settings.numbers.normalizer < 0
        and not settings.features & (TEACHER_LOGITS | RANKS | SECOND_UPSTREAM)
        and not (settings.has_term_weights or settings.returns_sign or settings.only_divisor)
        and problem.sums.data == NULL and problem.sums_out.data == NULL
        and problem.weight.data == NULL and problem.class_weight.data == NULL
        and problem.grad_output.data == NULL and has_plain_rows(&problem.prediction)
        and not needs_row_buffer(&problem.result) and problem.hessian.data == NULL
    ):
        return False
    lone.row = Row(
        <const real*>problem.prediction.data, NULL, NULL, <real*>problem.result.data, classes,
        NULL, 0,
    )
    lone.label, lone.scale = IGNORED, <real>settings.grad_output
    if settings.has_labels:
        if target.dtype == INT64:
            lone.label = integer_label(
                (<const int64_t*>target.data)[0], classes - 1, settings.has_ignore_index,
                settings.ignore_index,
            )
        if lone.label < 0:
            return False
    elif needs_row_buffer(target):
        return False
    else:
        lone.row.t = <real*>target.data
    if overwrites_unchecked_input(problem):
        return False
    if classes < LANES:
        lone.row.x = right_aligned(padded[0], lone.row.x, classes)
        lone.row.t = right_aligned(padded[1], lone.row.t, classes)
        lone.row.out = &padded[2][LANES - classes] if lone.row.out != NULL else NULL
    sweep.constants, sweep.lone_row = &job.constants, &lone
    bad[0] = job.kernel.run_phase(&sweep, LONE_ROW)
    if classes < LANES and lone.row.out != NULL:
        store_last(<real*>problem.result.data, classes, load(padded[2]))
    if problem.found_zero != NULL:
        note_zeros(problem, lone.row.out, classes)
    loss[0] = lone.value
    if problem.values.data != NULL:
        (<real*>problem.values.data)[0] = lone.value
    return True
