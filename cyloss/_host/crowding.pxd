# Notices when threads cost more time than they save. That happens on a busy machine, where OpenMP
# waits for a helper thread that has lost its core. The calling thread then works alone for a while
# before it tries helpers again. All times are in seconds.


# Whether helper threads have been paying off for one calling thread.
ctypedef struct ThreadSavings:
    double seconds  # the time that they have saved lately; negative if they have cost time
    double alone_until  # the caller uses no helpers before this time

# The tasks that the calling thread itself ran in one parallel loop.
ctypedef struct CallerWork:
    Py_ssize_t tasks
    double busy, slowest_task  # the time of all those tasks, and of the slowest


cdef inline void add_task(CallerWork* work, double seconds) noexcept nogil:
    work.tasks += 1
    work.busy += seconds
    work.slowest_task = max(work.slowest_task, seconds)


cdef inline double time_alone(
    CallerWork work, Py_ssize_t tasks, int threads, double elapsed
) noexcept nogil:
    """Estimates how long a parallel loop of `tasks` would have taken on one thread."""
    if work.tasks > 2:  # leave out the slowest, during which the caller may have lost its core
        return tasks * (work.busy - work.slowest_task) / (work.tasks - 1)
    if work.tasks and tasks <= 4 * threads:
        return min(tasks * work.busy / work.tasks, 2 * elapsed)
    return elapsed / 2  # the caller was kept from its share of the tasks, so count a loss


cdef inline void update_savings(
    ThreadSavings* savings, CallerWork work, Py_ssize_t tasks, int threads, double start, double now
) noexcept nogil:
    """Adds the time that a parallel loop saved or lost. A net loss pauses the use of helpers."""
    cdef double saved = time_alone(work, tasks, threads, now - start) - (now - start)
    cdef double most_savings = 10e-3  # enough to ride out a rare stall
    cdef double allowed_loss = 0.3e-3  # the cost of waking the helpers
    cdef double pause_per_loss = 12, longest_pause = 1
    savings.seconds = min(savings.seconds + saved, most_savings)
    if savings.seconds < -allowed_loss:
        savings.alone_until = now + min(-savings.seconds * pause_per_loss, longest_pause)
        savings.seconds = 0
