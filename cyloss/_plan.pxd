cimport cython

from cyloss._problem cimport Settings
from cyloss._view cimport MAX_DIMS, View


@cython.final
cdef class WideNormalizer:
    cdef double fraction
    cdef int exponent


@cython.final
cdef class Plan:
    cdef readonly Settings settings
    cdef readonly int axis  # the class axis, or -1
    cdef readonly bint on_gpu
    cdef readonly object device_index  # None: wherever the arrays are
    cdef readonly object stream  # as the user gave it
    cdef readonly object stream_handle
    cdef readonly object ignore_index  # as the user gave it
    cdef readonly View prediction, target, weight, class_weight, pos_weight, grad_output
    cdef readonly View values, result, hessian, entropy, rank  # what the kernels write
    cdef public list other_inputs  # that an output must not overlap, where a caller has any
    cdef object out, hessian_out
    cdef tuple values_shape
    cdef bint wants_value, wants_result, wants_hessian
    cdef int[MAX_DIMS] order  # the prediction's axes, slowest in memory first

    cpdef request(self, bint value, bint result, bint hessian)
    cpdef bind_outputs(self, empty)
    cpdef deliver(self, loss)
