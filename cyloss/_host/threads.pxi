# Holds the library's one parallel loop, and decides how many threads a call gets. A .pxd cannot
# hold variables, so c_api.pxi includes this file. Call `start_threads` first.
#
# A helper is a thread that OpenMP starts, and keeps, to work beside a calling thread.
from cython.parallel cimport parallel, prange, threadid
from libc.stdlib cimport calloc, free, getenv, malloc

from cyloss._core.platform cimport (
    SOFT_PAUSE, FloatMode, PauseOpenmp, call_around_fork, enter_kernel_mode, find_openmp_pause,
    leave_kernel_mode, omp_get_max_threads, omp_get_num_procs, omp_get_thread_limit,
    openmp_came_first, pthread_create, pthread_getspecific, pthread_join, pthread_key_create,
    pthread_key_t, pthread_mutex_destroy, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock, pthread_setspecific, pthread_t, seconds_now, stack_left,
)
from cyloss._core.problem cimport MAX_THREADS, THREAD_ELEMENTS, Resources, Task
from cyloss._host.crowding cimport CallerWork, ThreadSavings, add_task, update_savings
from cyloss._host.process cimport is_forked_child, own_cpu_quota


# What is known about the helpers of one calling thread.
ctypedef struct Helpers:
    int most_allowed  # how many the system has been found to allow
    int last_size  # the threads in the latest parallel loop, with the caller
    bint ended_for_fork  # whether `before_fork` ended this thread's helpers
    ThreadSavings savings

cdef enum:
    FEW_THREADS = 32  # this many can start from any stack that is large enough for a call
    STACK_FOR_EACH_THREAD = 512  # bytes; OpenMP takes under a third of it

# The C library runs no module-level statement, so these have no initial value but 0.
cdef int requested_threads  # from set_num_threads; 0 for the default
cdef int quota_threads  # what the container's CPU quota allows
cdef bint environment_decides  # OMP_NUM_THREADS was set
cdef bint is_forked
cdef bint may_have_lost_helpers  # a forked child's OpenMP may count on the parent's helpers
cdef int thread_ceiling  # MAX_THREADS, or lower once the system has refused a thread
cdef pthread_key_t helpers_key  # finds each calling thread's Helpers
cdef PauseOpenmp pause_openmp  # NULL if the runtime cannot end its helpers


# A fork copies only the thread that calls it. In the child, GNU OpenMP would wait for ever on the
# helpers that it kept for that thread, no matter which library started them or next needs them.

cdef void before_fork() noexcept nogil:
    """Ends the helpers, if cyloss has used them. The parent's next call starts new ones."""
    cdef Helpers* helpers = <Helpers*>pthread_getspecific(helpers_key)
    if helpers != NULL and pause_openmp != NULL:
        helpers.ended_for_fork = not may_have_lost_helpers and pause_openmp(SOFT_PAUSE) == 0


cdef void note_fork() noexcept nogil:
    """Resets the state in a forked child, whose default is one thread: each core has a worker."""
    global is_forked, may_have_lost_helpers, requested_threads
    cdef Helpers* helpers = <Helpers*>pthread_getspecific(helpers_key)
    is_forked, requested_threads = True, 0
    may_have_lost_helpers = helpers == NULL or not helpers.ended_for_fork
    if helpers != NULL:
        helpers.most_allowed = helpers.last_size = 0


cdef bint start_threads() noexcept nogil:
    """Sets this file's variables and the handlers for forks. Returns False if that fails."""
    global environment_decides, pause_openmp, quota_threads, thread_ceiling
    cdef const char* count = getenv("OMP_NUM_THREADS")
    environment_decides = count != NULL and count[0] != 0
    quota_threads, thread_ceiling = own_cpu_quota(), MAX_THREADS
    pause_openmp = find_openmp_pause()
    if pthread_key_create(&helpers_key, free) or call_around_fork(before_fork, note_fork):
        return False
    if is_forked_child() and openmp_came_first():  # the parent may have had helpers
        note_fork()
    return True


cdef int available_threads(int requested) noexcept nogil:
    """Returns the most threads that a call may use. `requested` is 0 unless the call sets it."""
    cdef int threads = requested or requested_threads
    if threads == 0 and is_forked:
        return 1
    if threads == 0:
        threads = omp_get_max_threads()
        if not environment_decides:
            threads = min(threads, omp_get_num_procs(), quota_threads)
    return min(threads, omp_get_thread_limit(), thread_ceiling)


cdef inline void choose_threads(
    Resources* resources, Py_ssize_t elements, int requested
) noexcept nogil:
    """Sets the number of threads for a call of this size, and the function that runs its tasks."""
    cdef bint is_default = not (requested or requested_threads or environment_decides)
    cdef Py_ssize_t useful = elements // THREAD_ELEMENTS
    resources.threads, resources.spread = 1, spread_if_it_pays if is_default else spread
    if useful < 2:  # which also spares a small problem the system call for the processors
        return
    cdef const Helpers* helpers = <Helpers*>pthread_getspecific(helpers_key)
    if helpers != NULL:
        if is_default and seconds_now() < helpers.savings.alone_until:
            return
        # GNU OpenMP ends the threads that a smaller loop leaves over, so their number only grows.
        useful = max(useful, helpers.last_size)
    resources.threads = min(useful, <Py_ssize_t>available_threads(requested))


cdef void* wait_for_mutex(void* gate) noexcept nogil:
    pthread_mutex_lock(<pthread_mutex_t*>gate)
    pthread_mutex_unlock(<pthread_mutex_t*>gate)
    return NULL


cdef int count_startable(int wanted) noexcept nogil:
    """Counts how many more threads, up to `wanted`, the system allows, by starting them."""
    cdef pthread_t* trials = <pthread_t*>malloc(wanted * sizeof(pthread_t))
    cdef pthread_mutex_t gate
    cdef int i, started = 0
    if trials == NULL:
        return 0
    pthread_mutex_init(&gate, NULL)
    pthread_mutex_lock(&gate)
    while started < wanted and pthread_create(&trials[started], NULL, wait_for_mutex, &gate) == 0:
        started += 1
    pthread_mutex_unlock(&gate)
    for i in range(started):
        pthread_join(trials[i], NULL)
    pthread_mutex_destroy(&gate)
    free(trials)
    return started


cdef int affordable_threads(Helpers* helpers, int threads) noexcept nogil:
    """Lowers `threads` to a number that the system can start.

    OpenMP ends the process if a thread cannot start, so each larger number is tried out first.
    """
    global thread_ceiling
    cdef int started, allowed = helpers.most_allowed
    cdef int missing = min(threads, thread_ceiling) - 1 - allowed
    if missing > 0:
        started = count_startable(missing)
        if started == missing:
            allowed += started
        else:
            allowed += started // 2  # the rest of the room stays for the program
            thread_ceiling = allowed + 1
        helpers.most_allowed = allowed
    return min(threads, allowed + 1)


cdef inline int threads_for_stack(int threads) noexcept nogil:
    """Lowers `threads` to fit the caller's stack, where GNU OpenMP describes each new thread."""
    if threads <= FEW_THREADS:
        return threads
    return max(<int>FEW_THREADS, min(<Py_ssize_t>threads, stack_left() // STACK_FOR_EACH_THREAD))


cdef Helpers* own_helpers() noexcept nogil:
    """Returns the calling thread's Helpers, or NULL if there is no memory for one.

    A thread-local variable would end the process in that case.
    """
    cdef void* helpers = pthread_getspecific(helpers_key)
    if helpers == NULL:
        helpers = calloc(1, sizeof(Helpers))
        if pthread_setspecific(helpers_key, helpers):
            free(helpers)
            return NULL
    return <Helpers*>helpers


cdef void run_tasks(
    Task task, void* job, Py_ssize_t tasks, int threads, bint tracks_savings
) noexcept nogil:
    """Runs `task` once for each index below `tasks`, on up to `threads` threads."""
    cdef Helpers* helpers = own_helpers()
    cdef CallerWork work = CallerWork(0, 0, 0)
    cdef CallerWork* shared_work = &work
    cdef Py_ssize_t index
    cdef FloatMode mode
    cdef double task_start, start, end
    threads = 1 if helpers == NULL else affordable_threads(helpers, threads_for_stack(threads))
    start = seconds_now()
    # With a guided schedule, a thread that starts late holds nobody up. Yet most tasks go to the
    # same thread in each call, and find their data still in its cache.
    for index in prange(tasks, num_threads=threads, schedule="guided"):
        task_start = seconds_now() if threadid() == 0 else 0
        mode = enter_kernel_mode()
        task(job, index, threadid())
        leave_kernel_mode(mode)
        if threadid() == 0:
            add_task(shared_work, seconds_now() - task_start)
    if threads > 1:
        end, helpers.last_size = seconds_now(), threads
        if tracks_savings:
            update_savings(&helpers.savings, work, tasks, threads, start, end)


cdef void spread(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil:
    """Runs tasks on a number of threads that the user chose."""
    if may_have_lost_helpers:
        # For a nested region, GNU OpenMP starts new threads and leaves the kept ones alone.
        with parallel(num_threads=1):
            run_tasks(task, job, tasks, threads, False)
    else:
        run_tasks(task, job, tasks, threads, False)


cdef void spread_if_it_pays(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil:
    """Runs tasks on the default number of threads, and records whether the helpers saved time."""
    run_tasks(task, job, tasks, threads, True)
