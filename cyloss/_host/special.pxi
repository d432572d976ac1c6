# Runs a softmax or a logsumexp for cyloss.special, and reports whether the result holds a value
# that special.py must recompute. Searching the result with NumPy would take longer than computing
# it. _cpu.pyx includes this file.
from libc.math cimport INFINITY, fabs

from cyloss._core.problem cimport read_scalar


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
    size = 4 if plan.values.code == Dtype.FLOAT32 else 8
    for i in range(plan.values.size()):
        value = read_scalar(plan.values.data + i * size, plan.values.code)
        if not (fabs(value) >= tiny and value < INFINITY):
            return None
    return result
