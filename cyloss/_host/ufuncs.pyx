"""Builds the NumPy ufuncs `expit` and `log_expit` of cyloss.special."""
from cpython.exc cimport PyErr_NoMemory
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdlib cimport llabs

from cyloss._core.lowering cimport set_defaults
from cyloss._core.operations cimport LOG_SIGMOID, OPERATION_COUNT, SIGMOID, Operation
from cyloss._core.problem cimport (
    DONE, FLOAT32, FLOAT64, OPERANDS, Axis, Dtype, Operand, Problem, Settings, Status, operands_of,
    overlap,
)

import numpy as np

from cyloss._host.large_results import NUMPY_CORE


cdef extern from "<fenv.h>" nogil:
    const int FE_ALL_EXCEPT
    int fetestexcept(int flags)
    int feclearexcept(int flags)

cdef extern from "<math.h>" nogil:
    long double expl(long double x)
    long double fabsl(long double x)
    long double log1pl(long double x)

# The little that this needs of NumPy's C API is the same in NumPy 1 and 2. Declaring it here spares
# the build NumPy's headers, which differ for each platform that it targets.
ctypedef void (*UfuncLoop)(
    char** arrays, const Py_ssize_t* count, const Py_ssize_t* strides, void* data
) noexcept nogil
ctypedef object (*FromFuncAndData)(
    UfuncLoop* loops, void** data, const char* types, int type_count, int inputs, int outputs,
    int identity, const char* name, const char* doc, int unused,
)

ctypedef Status (*Runner)(const Problem* problem, bint may_use_threads) noexcept nogil

cdef enum:
    FROM_FUNC_AND_DATA = 1  # the index of PyUFunc_FromFuncAndData in that API's table
    NO_IDENTITY = -1
    NPY_FLOAT = 11
    NPY_DOUBLE = 12
    NPY_LONGDOUBLE = 13

# The loops are in SciPy's order, so that a type without a loop is converted to float64.
cdef char[6] ufunc_types = [
    NPY_DOUBLE, NPY_DOUBLE, NPY_FLOAT, NPY_FLOAT, NPY_LONGDOUBLE, NPY_LONGDOUBLE,
]
cdef UfuncLoop[3] ufunc_loops = [float64_loop, float32_loop, longdouble_loop]
cdef void* ufunc_operations[OPERATION_COUNT][3]  # each loop's `data`
cdef Settings[OPERATION_COUNT] ufunc_settings
cdef Runner run

cdef const char* EXPIT_DOC = b"""The logistic sigmoid of each element: `1 / (1 + exp(-x))`.

Parameters
----------
x
    An array of any shape. The other parameters, such as `out`, are those of every NumPy ufunc.

Returns
-------
An array in the shape of `x`, or a NumPy scalar if `x` is a scalar.

Examples
--------
>>> from cyloss.special import expit
>>> expit([-np.inf, 0.0, 1000.0]).tolist()
[0.0, 0.5, 1.0]
"""
cdef const char* LOG_EXPIT_DOC = b"""The logarithm of the sigmoid: `-log(1 + exp(-x))`.

Parameters
----------
x
    An array of any shape. The other parameters, such as `out`, are those of every NumPy ufunc.

Returns
-------
An array in the shape of `x`, or a NumPy scalar if `x` is a scalar.

Examples
--------
>>> from cyloss.special import log_expit
>>> log_expit([-1000.0, 0.0]).round(4).tolist()
[-1000.0, -0.6931]
"""


cdef void kernel_loop(
    char** arrays, Py_ssize_t count, const Py_ssize_t* strides, Operation operation, Dtype dtype
) noexcept nogil:
    """Runs the CPU's kernel as the inner loop of a ufunc.

    `run` restores the floating-point flags, so NumPy finds nothing to warn of.
    """
    cdef Axis source = Axis(count, strides[0]), target = Axis(count, strides[1])
    cdef Problem problem
    cdef int i
    problem.settings = ufunc_settings[<int>operation]
    problem.count, problem.classes, problem.inner, problem.found_zero = count, 1, 1, NULL
    for i in range(OPERANDS):
        operands_of(&problem)[i].data = NULL
    problem.prediction = Operand(arrays[0], dtype, 1, &source, 0)
    problem.result = Operand(arrays[1], dtype, 1, &target, 0)
    # NumPy may pass an output that lags behind its input in one buffer. Threads would race there.
    if run(&problem, not partly_overlap(arrays, count, strides)) != DONE:
        with gil:
            PyErr_NoMemory()


cdef bint partly_overlap(char** arrays, Py_ssize_t count, const Py_ssize_t* strides) noexcept nogil:
    """Whether the input's and the output's ranges of addresses overlap, other than in place."""
    cdef char* lowest[2]
    cdef int i
    for i in range(2):
        lowest[i] = arrays[i] + min(0, (count - 1) * strides[i])
    return (arrays[0] != arrays[1] or strides[0] != strides[1]) and overlap(
        lowest[0], (count - 1) * llabs(strides[0]) + 1,
        lowest[1], (count - 1) * llabs(strides[1]) + 1,
    )


cdef void float32_loop(
    char** arrays, const Py_ssize_t* count, const Py_ssize_t* strides, void* operation
) noexcept nogil:
    kernel_loop(arrays, count[0], strides, <Operation><size_t>operation, FLOAT32)


cdef void float64_loop(
    char** arrays, const Py_ssize_t* count, const Py_ssize_t* strides, void* operation
) noexcept nogil:
    kernel_loop(arrays, count[0], strides, <Operation><size_t>operation, FLOAT64)


cdef void longdouble_loop(
    char** arrays, const Py_ssize_t* count, const Py_ssize_t* strides, void* operation
) noexcept nogil:
    """Computes either function with the C library, since no kernel works in long double."""
    cdef int flags = fetestexcept(FE_ALL_EXCEPT)
    cdef long double x, odds, result
    cdef Py_ssize_t i
    for i in range(count[0]):
        x = (<long double*>(arrays[0] + i * strides[0]))[0]
        odds = expl(-fabsl(x))
        if <size_t>operation == SIGMOID:
            result = (odds if x < 0 else 1) / (1 + odds)
        else:
            result = x - log1pl(odds) if x < 0 else -log1pl(odds)
        (<long double*>(arrays[1] + i * strides[1]))[0] = result
    feclearexcept(fetestexcept(FE_ALL_EXCEPT) & ~flags)  # or NumPy would warn of them


cdef object new_ufunc(Operation operation, const char* name, const char* doc):
    cdef void** table = <void**>PyCapsule_GetPointer(NUMPY_CORE._UFUNC_API, NULL)
    cdef int i
    if np.dtype(np.longdouble).itemsize == 8:  # as on Windows, where MinGW's long double is wider
        ufunc_loops[2] = float64_loop
    # Before 1.22, NumPy takes the first loop that fits, even if a later one is an exact match.
    if np.lib.NumpyVersion(np.__version__) < "1.22.0":
        ufunc_loops[0], ufunc_loops[1] = float32_loop, float64_loop
        ufunc_types[:4] = [NPY_FLOAT, NPY_FLOAT, NPY_DOUBLE, NPY_DOUBLE]
    set_defaults(&ufunc_settings[<int>operation], operation)
    for i in range(3):
        ufunc_operations[<int>operation][i] = <void*><size_t>operation
    return (<FromFuncAndData>table[<int>FROM_FUNC_AND_DATA])(
        ufunc_loops, ufunc_operations[<int>operation], ufunc_types, 3, 1, 1, NO_IDENTITY, name, doc,
        0,
    )


def new_expit_and_log_expit(runner):
    """Returns the two ufuncs. `runner` is the capsule through which they reach the CPU backend."""
    global run
    run = <Runner>PyCapsule_GetPointer(runner, NULL)
    return (
        new_ufunc(SIGMOID, "expit", EXPIT_DOC),
        new_ufunc(LOG_SIGMOID, "log_expit", LOG_EXPIT_DOC),
    )
