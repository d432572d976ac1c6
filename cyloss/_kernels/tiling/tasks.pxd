# Divides a job into tasks for threads.
#
# Tasks depend on the problem's shape alone and their sums are added in order, so the thread count
# never changes a bit of the result.
from libc.math cimport isfinite

from cyloss._kernels.job cimport Job
from cyloss._kernels.vector cimport divide_up, end_streaming, round_up


cdef enum:
    MAX_TASKS = 1024
    TASK_ELEMENTS = 16384  # at least; enough to make scheduling cheap
    # A task's last stores overlap with nothing, so a large problem has longer ones.
    LONG_TASK_ELEMENTS = 131072
    FEWEST_LONG_TASKS = 256

ctypedef struct Outcome:
    double total, carry
    bint bad

ctypedef void (*RangeLoop)(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, Outcome* outcome
) noexcept nogil

ctypedef struct Ranges:
    const Job* job
    RangeLoop loop
    Py_ssize_t count, task_size


cdef inline void accumulate(Outcome* outcome, double term) noexcept nogil:
    """Knuth's two-sum: `carry` collects what rounding takes from `total`."""
    cdef double total = outcome.total + term, taken = total - outcome.total
    outcome.carry += (outcome.total - (total - taken)) + (term - taken)
    outcome.total = total


cdef inline double total_of(const Outcome* outcome) noexcept nogil:
    return outcome.total + outcome.carry if isfinite(outcome.total) else outcome.total


cdef inline Py_ssize_t task_size_for(
    Py_ssize_t count, Py_ssize_t elements_each, Py_ssize_t step
) noexcept nogil:
    if count * elements_each <= TASK_ELEMENTS:
        return max(count, 1)
    cdef Py_ssize_t least = max(<Py_ssize_t>TASK_ELEMENTS, min(
        count * elements_each // FEWEST_LONG_TASKS, <Py_ssize_t>LONG_TASK_ELEMENTS
    ))
    return round_up(max(divide_up(count, MAX_TASKS), least // elements_each, 1), step)


cdef inline Outcome run_range(const Ranges* ranges, Py_ssize_t first, int thread) noexcept nogil:
    cdef const Job* job = ranges.job
    cdef Outcome outcome = Outcome(0, 0, False)
    ranges.loop(
        job, first, min(first + ranges.task_size, ranges.count),
        job.workspaces + thread * job.workspace_bytes, &outcome,
    )
    if job.streams:
        end_streaming()
    return outcome


cdef inline void range_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef const Ranges* ranges = <const Ranges*>context
    (<Outcome*>ranges.job.task_results)[task] = run_range(ranges, task * ranges.task_size, thread)


cdef inline double run_ranges(
    const Job* job, RangeLoop loop, Py_ssize_t count, Py_ssize_t task_size, int threads, bint* bad
) noexcept nogil:
    """Runs `loop` over `count` positions, and returns its sum."""
    cdef Ranges ranges = Ranges(job, loop, count, task_size)
    cdef Outcome part, whole = Outcome(0, 0, False)
    cdef Py_ssize_t task = 0
    cdef bint threaded = threads > 1 and count > task_size
    if threaded:
        job.resources.spread(range_task, &ranges, divide_up(count, task_size), threads)
    while task * task_size < count:
        if threaded:
            part = (<Outcome*>job.task_results)[task]
        else:
            part = run_range(&ranges, task * task_size, 0)
        accumulate(&whole, total_of(&part))
        bad[0] |= part.bad
        task += 1
    return total_of(&whole)
