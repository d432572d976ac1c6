cimport cython

from cyloss._core.problem cimport Settings
from cyloss._plan.view cimport MAX_DIMS, View


@cython.final
cdef class WideNormalizer:
    cdef readonly double fraction
    cdef readonly int exponent


@cython.final
cdef class Plan:
    cdef readonly Settings settings
    cdef readonly int axis  # the class axis, or -1
    cdef readonly tuple class_axes  # None, unless `axis` is just the fastest of any number of them
    cdef readonly bint on_gpu
    cdef readonly object device_index  # None: wherever the arrays are
    cdef readonly object stream  # as the user gave it
    cdef readonly object stream_handle
    cdef readonly object ignore_index  # as the user gave it
    cdef readonly View prediction, target, weight, class_weight, pos_weight, grad_output
    cdef readonly View values, result, hessian, second, rank  # what the kernels write
    cdef readonly str target_parameter  # "labels" or "targets", if the function has either
    cdef object out, hessian_out
    cdef readonly tuple values_shape
    cdef list result_order  # of its axes in memory, where that is not `order`
    cdef bint wants_value, wants_result, wants_hessian
    cdef int[MAX_DIMS] order  # the prediction's axes, slowest in the walk first

    cpdef request(self, bint value, bint result, bint hessian)
    cpdef bind_outputs(self, empty)
    cpdef deliver(self, loss)
