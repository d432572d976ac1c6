# Notices when threads cost a caller more than they save, as on a busy machine: OpenMP waits for a
# helper that has lost its core. The caller then works alone for a while, and tries again.


# Times are in seconds.
ctypedef struct Ledger:
    double savings  # what threads have lately saved
    double alone_until

# The caller's own part in one parallel loop.
ctypedef struct Shift:
    Py_ssize_t tasks
    double busy, slowest_task


cdef inline void add_task(Shift* shift, double seconds) noexcept nogil:
    shift.tasks += 1
    shift.busy += seconds
    shift.slowest_task = max(shift.slowest_task, seconds)


cdef inline double time_alone(
    Shift own, Py_ssize_t tasks, int threads, double elapsed
) noexcept nogil:
    """What the loop would have taken on one thread. The caller too may have lost its core."""
    if own.tasks > 2:
        return tasks * (own.busy - own.slowest_task) / (own.tasks - 1)
    if own.tasks and tasks <= 4 * threads:
        return min(tasks * own.busy / own.tasks, 2 * elapsed)
    return elapsed / 2  # it was kept from its share


cdef inline void settle(
    Ledger* ledger, Shift own, Py_ssize_t tasks, int threads, double start, double now
) noexcept nogil:
    cdef double saved = time_alone(own, tasks, threads, now - start) - (now - start)
    cdef double most_savings = 10e-3  # enough to ride out a rare stall
    cdef double allowed_debt = 0.3e-3  # for waking the helpers
    cdef double rest_for_debt = 12, longest_rest = 1
    ledger.savings = min(ledger.savings + saved, most_savings)
    if ledger.savings < -allowed_debt:
        ledger.alone_until = now + min(-ledger.savings * rest_for_debt, longest_rest)
        ledger.savings = 0
