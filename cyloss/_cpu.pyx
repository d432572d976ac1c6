"""The CPU backend: picks the kernels for this processor, and runs them on threads."""
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pyport cimport PY_SSIZE_T_MAX
from cython.parallel cimport prange, threadid
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY, isfinite, isnan
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cyloss._plan cimport Plan, WideNormalizer, integer
from cyloss._problem cimport *
from cyloss._view cimport MAX_DIMS, View

import importlib
import os

import numpy as np

from cyloss import _cgroup


cdef extern from "_host/platform.h" nogil:
    const bint HAS_OPENMP
    bint runs_avx2()
    bint runs_avx512()
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_thread_limit()
    Py_ssize_t stack_left()
    unsigned long enter_kernel_mode()
    void leave_kernel_mode(unsigned long before)

cdef enum:
    MAX_THREADS = 1024

include "_host/threads.pxi"
include "_host/bad_input.pxi"
include "_host/from_plan.pxi"
include "_host/rescaling.pxi"
include "_host/from_pointers.pxi"
include "_host/exports.pxi"

cdef tuple LEVELS = ("baseline", "avx2", "avx512")
cdef Kernels[2] kernels  # float, double
_has_openmp = HAS_OPENMP


cdef inline int threads_for(Py_ssize_t elements, int requested) noexcept nogil:
    # Asking OpenMP for the processors costs a system call, which a small problem is spared.
    return available_threads(requested) if elements >= 2 * THREAD_ELEMENTS else 1


cdef inline Status run(
    const Problem* problem, const Resources* resources, double* loss
) noexcept nogil:
    cdef unsigned long mode = enter_kernel_mode()
    cdef Status status = kernels[works_in_double(problem)](problem, resources, loss)
    if status == EXTREME_WEIGHTS:
        status = run_rescaled(problem, resources, loss)
    leave_kernel_mode(mode)
    return status


def _instruction_sets():
    """Those that this processor runs, lowest first."""
    return LEVELS[:3 if runs_avx512() else 2 if runs_avx2() else 1]


def _use_instruction_set(name):
    global _instruction_set
    for index, precision in enumerate(("f32", "f64")):
        module = importlib.import_module(f"cyloss._kernels.{name}_{precision}")
        kernels[index] = <Kernels>PyCapsule_GetPointer(module.entry_point, NULL)
    _instruction_set = name


cdef str highest_allowed():
    limit = os.environ.get("CYLOSS_SIMD") or LEVELS[len(LEVELS) - 1]
    if limit not in LEVELS:
        raise ValueError(f"CYLOSS_SIMD is {limit!r}; expected one of {', '.join(LEVELS)}")
    return _instruction_sets()[:LEVELS.index(limit) + 1][-1]


_use_instruction_set(highest_allowed())
