# Applies the rarely needed code of _core/ to a plan: finding bad values, and summing wide divisors.
from cpython.mem cimport PyMem_Free
from libc.math cimport ldexp

from cyloss._core.bad_input cimport NO_CULPRIT, PREDICTION, Fault, find_fault
from cyloss._core.platform cimport FloatMode, enter_kernel_mode, leave_kernel_mode
from cyloss._core.problem cimport Axis, Problem
from cyloss._core.rescaling cimport WideSum, mean_divisor
from cyloss._plan.plan cimport Plan, WideNormalizer
from cyloss._plan.to_problem cimport set_problem, set_problem_in_c_order


cdef inline tuple located_fault(Plan plan, tuple inputs):
    """Returns the view with the first bad value, or else None, and that value's flat index."""
    cdef Problem problem
    cdef Fault fault
    cdef Axis* memory = set_problem_in_c_order(&problem, plan, inputs)
    with nogil:
        fault = find_fault(&problem)
    PyMem_Free(memory)
    return None if fault.culprit == NO_CULPRIT else inputs[fault.culprit - PREDICTION], fault.index


cdef inline divisor_as_normalizer(Plan plan):
    """Sums a mean's divisor into a float, or a `WideNormalizer` if it is too extreme for one."""
    cdef Problem problem
    cdef WideSum divisor
    cdef FloatMode mode
    cdef Axis* memory = set_problem(&problem, plan, plan.checked_inputs, plan.order)
    with nogil:
        mode = enter_kernel_mode()
        divisor = mean_divisor(&problem)
        leave_kernel_mode(mode)
    PyMem_Free(memory)
    if abs(divisor.exponent) < 900:
        return ldexp(divisor.fraction, divisor.exponent)
    return WideNormalizer(divisor.fraction, divisor.exponent)
