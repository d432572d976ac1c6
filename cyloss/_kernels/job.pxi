# A problem in the working precision, and its division into tasks.
#
# Tasks depend on the problem's shape alone and their sums are added in order, so the thread count
# never changes a bit of the result.

cdef enum:
    MAX_TASKS = 1024
    TASK_ELEMENTS = 16384  # at least; enough to make scheduling cheap

# The options, as the formulas use them.
ctypedef struct Constants:
    real class_unit  # multiplies every class weight
    real floor
    real positive_alpha, negative_alpha
    real gamma, gamma_high, gamma_low
    real target_share, uniform_share  # label smoothing: 1 - eps, and eps / classes
    real coldness, coldness_low  # 1 / temperature, in two parts
    real late_coldness  # a Hessian's second factor of it, applied last if the square may overflow
    real softcap, cap_rate  # the second is 2 / (temperature softcap)
    real z_loss
    real label_share  # target_share for labels, and 0 for dense targets

ctypedef struct Outcome:
    double total, carry
    bint bad

ctypedef struct Job:
    const Problem* problem
    const Resources* resources
    const void* tiling  # what the problem's kind of loop has worked out for itself
    Constants constants
    real unit  # multiplies every weight; see _scales.pxd
    real value_scale, gradient_scale
    int threads
    Py_ssize_t task_size  # in positions
    char* workspaces  # one for each thread
    Py_ssize_t workspace_bytes
    char* shared  # where threads leave their tasks' results

ctypedef void (*RangeLoop)(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, Outcome* outcome
) noexcept nogil

ctypedef struct Ranges:
    const Job* job
    RangeLoop loop
    Py_ssize_t count, task_size


cdef inline Constants constants_of(const Problem* problem) noexcept nogil:
    cdef const Settings* options = &problem.options
    # By this gamma any power below 1 is 0, and its square is still in range.
    cdef double gamma = min(options.gamma, 1e15 if sizeof(real) == 4 else 1e30)
    cdef double split = gamma * (2.0 ** 41 + 1)
    cdef Constants constants
    constants.class_unit = 1
    constants.floor = <real>options.floor
    constants.positive_alpha = <real>(1 if options.alpha < 0 else options.alpha)
    constants.negative_alpha = <real>(1 if options.alpha < 0 else 1 - options.alpha)
    constants.gamma = <real>gamma
    constants.gamma_high = <real>(split - (split - gamma))  # its leading 12 bits
    constants.gamma_low = <real>(gamma - constants.gamma_high)
    constants.target_share = <real>(1 - options.label_smoothing)
    constants.uniform_share = 0
    if options.label_smoothing != 0:
        constants.uniform_share = <real>(options.label_smoothing / max(problem.classes, 1))
    constants.label_share = constants.target_share if options.has_labels else 0
    constants.z_loss, constants.softcap = <real>options.z_loss, <real>options.softcap
    constants.coldness, constants.coldness_low, constants.cap_rate = 1, 0, 0
    if options.temperature != 1:
        constants.coldness = <real>(1 / options.temperature)
        constants.coldness_low = <real>(
            fma(-constants.coldness, options.temperature, 1) / options.temperature
        )
    constants.late_coldness = constants.coldness if constants.coldness > 1e9 else 1
    if options.softcap != 0:
        constants.cap_rate = <real>(2 / (options.temperature * options.softcap))
    return constants


cdef inline bint overwrites_unchecked_input(const Problem* problem) noexcept nogil:
    cdef const char* prediction = problem.prediction.data
    return is_loss(problem.operation) and prediction in (
        problem.result.data, problem.values.data, problem.hessian.data
    )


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
    return round_up(max(divide_up(count, MAX_TASKS), TASK_ELEMENTS // elements_each, 1), step)


cdef inline int threads_for(Py_ssize_t elements, int threads) noexcept nogil:
    return <int>max(1, min(<Py_ssize_t>threads, elements // THREAD_ELEMENTS))


cdef inline Outcome run_range(const Ranges* ranges, Py_ssize_t first, int thread) noexcept nogil:
    cdef const Job* job = ranges.job
    cdef Outcome outcome = Outcome(0, 0, False)
    ranges.loop(
        job, first, min(first + ranges.task_size, ranges.count),
        job.workspaces + thread * job.workspace_bytes, &outcome,
    )
    return outcome


cdef void range_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef const Ranges* ranges = <const Ranges*>context
    (<Outcome*>ranges.job.shared)[task] = run_range(ranges, task * ranges.task_size, thread)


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
        part = (<Outcome*>job.shared)[task] if threaded else run_range(&ranges, task * task_size, 0)
        accumulate(&whole, total_of(&part))
        bad[0] |= part.bad
        task += 1
    return total_of(&whole)
