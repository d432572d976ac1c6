# Declares the members of `Plan` for the modules that cimport it. Its methods are in plan.pyx.
cimport cython

from cyloss._core.problem cimport Settings
from cyloss._plan.view cimport MAX_DIMS, View


@cython.final
cdef class WideNormalizer:
    cdef readonly double fraction
    cdef readonly int exponent


@cython.final
cdef class Plan:
    # What to compute.
    cdef readonly Settings settings
    cdef readonly int axis  # the class axis, or -1 if there is none
    # None, unless a function such as softmax got a tuple of axes or None. `axis` is their fastest.
    cdef readonly tuple class_axes
    # Where to compute it.
    cdef readonly bint on_gpu
    cdef readonly object device_index  # of the GPU, or None for wherever the arrays are
    cdef readonly object stream  # as the user gave it
    cdef readonly object stream_handle  # the same stream as an integer
    cdef readonly object ignore_index  # as the user gave it, for error messages
    # The inputs, then the outputs that `bind_outputs` sets. Each means what it does in `Problem`,
    # and is None if the call has no such array.
    cdef readonly View prediction, target, weight, class_weight, pos_weight
    cdef readonly View grad_output, second_grad_output, sums
    cdef readonly View values, result, hessian, second, rank, sums_out
    cdef readonly str target_parameter  # "labels" or "targets", if the function has either
    # What to return, and in which layout.
    cdef object out, hessian_out  # the arrays that the user gave for the results, or None
    cdef readonly tuple values_shape  # of a result that has one value for each sample
    cdef list result_order  # a new result's axes, slowest in memory first; None if that is `order`
    cdef bint wants_value, wants_result, wants_hessian
    cdef int[MAX_DIMS] order  # the prediction's axes as the kernels walk them, slowest first

    cdef bint returns_a_number(self) noexcept
    cdef tuple operands(self)
    cdef tuple out_views(self)
    cpdef request(self, bint value, bint result, bint hessian)
    cpdef bind_outputs(self, empty)
    cpdef deliver(self, loss)
