# Divides a job into tasks for threads.
#
# Tasks depend on the problem's shape alone and their sums are added in order, so the thread count
# never changes a bit of the result.
from libc.math cimport isfinite

from cyloss._kernels.job cimport Job
from cyloss._kernels.vector cimport divide_up, nontemporal_fence, round_up


cdef enum:
    MAX_TASKS = 1024
    TASK_ELEMENTS = 16384  # at least; enough to make scheduling cheap
    # A task's last stores overlap with no arithmetic, so a large problem gets longer tasks.
    LONG_TASK_ELEMENTS = 131072
    FEWEST_LONG_TASKS = 256

# A compensated sum over some positions, and whether any of them held bad input.
ctypedef struct PartialSum:
    double total, carry
    bint bad

# The work of one task: processes the positions in [first, last), and adds to their sum.
ctypedef void (*RangeLoop)(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, PartialSum* partial_sum
) noexcept nogil

ctypedef struct Ranges:
    const Job* job
    RangeLoop loop
    Py_ssize_t count, task_size


cdef inline void accumulate(PartialSum* partial_sum, double term) noexcept nogil:
    """Adds a term by Knuth's two-sum: `carry` collects what rounding takes from `total`."""
    cdef double total = partial_sum.total + term, taken = total - partial_sum.total
    partial_sum.carry += (partial_sum.total - (total - taken)) + (term - taken)
    partial_sum.total = total


cdef inline double total_of(const PartialSum* part) noexcept nogil:
    return part.total + part.carry if isfinite(part.total) else part.total


cdef inline Py_ssize_t task_size_for(
    Py_ssize_t count, Py_ssize_t elements_each, Py_ssize_t step
) noexcept nogil:
    """Returns the positions in a task: a multiple of `step`, unless the problem is small."""
    if count * elements_each <= TASK_ELEMENTS:
        return max(count, 1)
    cdef Py_ssize_t least = max(<Py_ssize_t>TASK_ELEMENTS, min(
        count * elements_each // FEWEST_LONG_TASKS, <Py_ssize_t>LONG_TASK_ELEMENTS
    ))
    return round_up(max(divide_up(count, MAX_TASKS), least // elements_each, 1), step)


cdef inline PartialSum run_range(const Ranges* ranges, Py_ssize_t first, int thread) noexcept nogil:
    cdef const Job* job = ranges.job
    cdef PartialSum partial_sum = PartialSum(0, 0, False)
    ranges.loop(
        job, first, min(first + ranges.task_size, ranges.count),
        job.workspaces + thread * job.workspace_bytes, &partial_sum,
    )
    if job.nontemporal:
        nontemporal_fence()
    return partial_sum


cdef inline void range_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef const Ranges* ranges = <const Ranges*>context
    (<PartialSum*>ranges.job.task_results)[task] = run_range(
        ranges, task * ranges.task_size, thread
    )


cdef inline double run_ranges(
    const Job* job, RangeLoop loop, Py_ssize_t count, Py_ssize_t task_size, int threads, bint* bad
) noexcept nogil:
    """Runs `loop` over `count` positions, a task at a time, and returns the tasks' total."""
    cdef Ranges ranges = Ranges(job, loop, count, task_size)
    cdef PartialSum part, whole = PartialSum(0, 0, False)
    cdef Py_ssize_t task = 0
    cdef bint threaded = threads > 1 and count > task_size
    if threaded:
        job.resources.spread(range_task, &ranges, divide_up(count, task_size), threads)
    while task * task_size < count:
        if threaded:
            part = (<PartialSum*>job.task_results)[task]
        else:
            part = run_range(&ranges, task * task_size, 0)
        accumulate(&whole, total_of(&part))
        bad[0] |= part.bad
        task += 1
    return total_of(&whole)
