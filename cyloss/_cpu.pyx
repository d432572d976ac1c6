"""The CPU backend, which picks the kernels for this processor and runs them on threads.

Python calls enter at `_execute`. The included files add the choice of kernels, threads, the
C-level API, the memory of large results, and the compiled parts of cyloss.special.
"""
from cpython.mem cimport PyMem_Free
from cpython.pycapsule cimport PyCapsule_GetPointer

from cyloss._core.lowering cimport works_in_double
from cyloss._core.operations cimport Operation
from cyloss._core.platform cimport HAS_OPENMP, FloatMode, enter_kernel_mode, leave_kernel_mode
from cyloss._core.problem cimport (
    BAD_INPUT, DONE, EXTREME_WEIGHTS, NO_KERNEL, NO_MEMORY, Axis, Dtype, Kernels, Problem,
    Resources, Status,
)
from cyloss._plan.plan cimport Plan
from cyloss._plan.to_problem cimport set_problem

import contextvars
import importlib.util
import math
import os

import numpy as np

include "_host/dispatch.pxi"
include "_host/threads.pxi"
include "_host/thread_count.pxi"
include "_host/c_api.pxi"
include "c_functions.pxi"  # the exported functions, which _host/c_functions.py writes
include "_host/large_results.pxi"
include "_host/special.pxi"
include "_host/ufuncs.pxi"

cdef enum:
    GIL_ELEMENTS = 2048  # a smaller call keeps the GIL, for releasing it would take longer

cdef object host_empty = np.empty
cdef object numpy_core = importlib.import_module(
    f"numpy.{'core' if np.__version__.startswith('1.') else '_core'}._multiarray_umath"
)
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
        host_empty if elements < LARGE_BYTES // 8 or is_task else _begin_large_call()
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
        if not _free_kept_blocks():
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
set_up_large_results(numpy_core)
_use_instruction_set(best_instruction_set())
