"""The CPU backend, which picks the kernels for this processor and runs them on threads.

Python calls enter at `_execute`. The included file has the C-level API, and with it the choice of
kernels and the threads.
"""
from cpython.mem cimport PyMem_Free
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY, fabs

from cyloss._core.lowering cimport works_in_double
from cyloss._core.platform cimport HAS_OPENMP, FloatMode, enter_kernel_mode, leave_kernel_mode
from cyloss._core.problem cimport (
    BAD_INPUT, EXTREME_WEIGHTS, FLOAT32, MAX_THREADS, NO_KERNEL, NO_MEMORY, Axis, Kernels, Problem,
    Resources, Status, read_scalar,
)
from cyloss._host.process cimport cpu_quota
from cyloss._plan.plan cimport Plan
from cyloss._plan.scalars cimport as_integer
from cyloss._plan.to_problem cimport set_problem

import contextvars
import importlib.util
import os

import numpy as np

from cyloss._host import large_results

include "c_functions.pxi"  # the exported functions, which _host/c_functions.py writes

cdef enum:
    GIL_ELEMENTS = 2048  # a smaller call keeps the GIL, for releasing it would take longer

cdef object host_empty = np.empty
cdef Py_ssize_t large_elements = large_results.LEAST_BYTES // 8
cdef list LEVELS = [name_of_level(level).decode() for level in range(AVX512 + 1)]
_has_openmp = HAS_OPENMP
# Set within a task of Dask, which gives every core a task and limits each worker's memory. A call
# there uses one thread, and keeps no blocks.
_is_task = contextvars.ContextVar("is_task", default=False)


cdef inline raise_unless_done(Plan plan, Status status):
    if status == NO_MEMORY:
        raise MemoryError("cyloss could not allocate its workspace")
    if status == NO_KERNEL:
        raise plan.missing_kernel_error("CPU")
    if status == BAD_INPUT:
        raise plan.bad_input_error(plan.checked_inputs)


cdef object execute(Plan plan, bint* found_zero):
    """Allocates a plan's results, runs it, and returns them. `Problem` explains `found_zero`."""
    cdef Resources resources = Resources(1, spread, NULL, 0)
    cdef Py_ssize_t elements = plan.prediction.size()
    cdef Problem problem
    cdef Status status
    cdef double loss
    cdef bint is_task = elements >= GIL_ELEMENTS and _is_task.get()
    plan.bind_outputs(
        host_empty if elements < large_elements or is_task else large_results.begin_large_call()
    )
    cdef Axis* memory = set_problem(&problem, plan, plan.operands(), plan.order)
    problem.found_zero = found_zero
    if elements < GIL_ELEMENTS:
        status = run(&problem, &resources, &loss)
    else:
        with nogil:
            choose_threads(&resources, elements, 1 if is_task else 0)
            status = run(&problem, &resources, &loss)
    PyMem_Free(memory)
    raise_unless_done(plan, status)
    return plan.deliver(loss)


cdef object execute_with_all_memory(Plan plan, bint* found_zero):
    """Runs a plan, and again without the kept blocks if memory runs out."""
    try:
        return execute(plan, found_zero)
    except MemoryError:
        plan.values = plan.result = plan.hessian = plan.second = plan.rank = None
        if not large_results.free_kept_blocks():
            raise
    return execute(plan, found_zero)


def _execute(Plan plan not None, bint value=False, bint gradient=False, bint hessian=False, /):
    """Runs a plan and returns its results. The flags say which results of a loss are wanted."""
    plan.request(value, gradient, hessian)
    return execute_with_all_memory(plan, NULL)


def _mean_divisor(Plan plan not None):
    """Runs a plan that only sums its mean's divisor, and returns that as a `normalizer`."""
    cdef Resources resources = Resources(1, spread, NULL, 0)
    cdef Problem problem
    cdef Status status
    cdef double divisor
    cdef FloatMode mode
    cdef Axis* memory = set_problem(&problem, plan, plan.checked_inputs, plan.order)
    with nogil:
        mode = enter_kernel_mode()
        status = kernels[works_in_double(&problem)](&problem, &resources, &divisor)
        leave_kernel_mode(mode)
    PyMem_Free(memory)
    if status == EXTREME_WEIGHTS:
        return plan.extreme_divisor()
    raise_unless_done(plan, status)
    return divisor


# These two report whether a result holds a value that cyloss.special must recompute. Searching it
# with NumPy would take longer than computing it.

def _softmax_and_zeros(Plan plan not None, /):
    """Returns a softmax, and whether any of its probabilities is 0."""
    cdef bint found_zero = False
    result = execute_with_all_memory(plan, &found_zero)
    return result, found_zero


def _ordinary_logsumexp(Plan plan not None, double tiny, /):
    """Returns a logsumexp, or None if any value is NaN, +inf, or nearer to 0 than `tiny`."""
    cdef Py_ssize_t i, size
    cdef double value
    result = execute_with_all_memory(plan, NULL)
    size = 4 if plan.values.code == FLOAT32 else 8
    for i in range(plan.values.size()):
        value = read_scalar(plan.values.data + i * size, plan.values.code)
        if not (fabs(value) >= tiny and value < INFINITY):
            return None
    return result


cdef Status run_for_ufunc(const Problem* problem, bint may_use_threads) noexcept nogil:
    cdef Resources resources = Resources(1, spread, NULL, 0)
    cdef double unused
    if may_use_threads:
        choose_threads(&resources, problem.count, 0)
    return run(problem, &resources, &unused)


_ufunc_runner = PyCapsule_New(<void*>run_for_ufunc, NULL, NULL)  # for _host/ufuncs.pyx


def set_num_threads(n):
    """Set how many threads cyloss may use.

    The setting holds for the whole process, and changes no other library's count. Results do not
    depend on it. A forked child starts again from its own default, which is 1.

    Parameters
    ----------
    n
        A number of threads from 1 to 1024, or None to restore the default, which
        `get_num_threads` describes.

    Examples
    --------
    >>> cyloss.set_num_threads(1)
    >>> cyloss.get_num_threads()
    1
    >>> cyloss.set_num_threads(None)
    """
    global requested_threads, thread_ceiling
    if isinstance(n, bool):
        raise TypeError(f"n is {n!r}; expected an integer or None")
    n = None if n is None else as_integer("n", n, "an integer or None")
    if n is not None and not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n is {n}; expected a number of threads from 1 to {MAX_THREADS}, or None")
    requested_threads, thread_ceiling = n or 0, MAX_THREADS


def get_num_threads():
    """Return how many threads a large call from this thread would use.

    Returns
    -------
    The number given to `set_num_threads`, or else the default. The default is OpenMP's count,
    which the CPU affinity and a container's CPU quota limit unless `OMP_NUM_THREADS` is set.
    Small calls use fewer threads, and so does the default while the machine is busy.

    Examples
    --------
    >>> cyloss.get_num_threads() >= 1
    True
    """
    return available_threads(0)


def _cpu_quota(bytes root, bytes membership):
    """Lets the tests read a quota from files of their own."""
    cdef int quota = cpu_quota(root, membership)
    return None if quota == INT_MAX else quota


def _instruction_sets():
    """Lists the instruction sets that were built and that this processor runs, narrowest first."""
    runnable = LEVELS[:widest_level(NULL) + 1]
    return [name for name in runnable if importlib.util.find_spec(f"cyloss._kernels.{name}_f32")]


def _use_instruction_set(name):
    global _instruction_set
    for index, precision in enumerate(("f32", "f64")):
        module = importlib.import_module(f"cyloss._kernels.{name}_{precision}")
        kernels[index] = <Kernels>PyCapsule_GetPointer(module.entry_point, NULL)
    _instruction_set = name


cdef str best_instruction_set():
    limit = os.environ.get("CYLOSS_SIMD", "")
    cdef int widest = widest_level(limit.encode(errors="replace"))
    if widest < 0:
        raise ValueError(f"CYLOSS_SIMD is {limit!r}; expected one of {', '.join(LEVELS)}")
    allowed = [name for name in _instruction_sets() if LEVELS.index(name) <= widest]
    if not allowed:
        raise ImportError(
            "cyloss was built without kernels that this processor and CYLOSS_SIMD allow; "
            "build it again with baseline among CYLOSS_INSTRUCTION_SETS"
        )
    return allowed[len(allowed) - 1]


def _default_options():
    """Returns the bytes of the C-level API's default options."""
    cdef Options options = default_options()
    return (<char*>&options)[:sizeof(options)]


if not start_threads():
    raise MemoryError("cyloss could not set up its threads")
_use_instruction_set(best_instruction_set())
