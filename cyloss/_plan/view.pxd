# Declares the members of `View`, and the functions of view.pyx that the planner cimports.
cimport cython

from cyloss._core.problem cimport Dtype
from cyloss._plan.conversion cimport MAX_DIMS


@cython.final
cdef class View:
    cdef readonly str name  # for error messages
    cdef object owner  # which keeps the memory alive: an array, or a host tensor's DLPack capsule
    cdef readonly object dtype
    cdef readonly tuple own_shape  # as the user passed the array, before it was lined up
    cdef readonly Dtype code  # the dtype, as the kernels know it
    cdef readonly bint on_device  # whether the memory is a GPU's
    cdef int gpu  # which GPU's, if the array has said so; otherwise -1
    cdef readonly int ndim
    cdef object out  # the array to return, if this view is passed as `out`
    cdef readonly bint is_indirect  # for `out`: whether the kernels must write elsewhere first
    cdef View displaced  # for the host array that they then write to: the view of `out`
    cdef bint read_only
    cdef char* data
    cdef Py_ssize_t itemsize
    cdef Py_ssize_t[MAX_DIMS] lengths, steps  # the shape and the strides

    cdef void insert_axis(self, int axis) noexcept
    cdef void drop_axis(self, int axis) noexcept
    cdef bint broadcast_to(self, View other) noexcept
    cdef bint is_aligned(self) noexcept
    cdef Py_ssize_t size(self) noexcept


cdef require_known_dtype(View view, str remedy)
cdef object dtype_of_output(View prediction, Dtype code)
cdef View host_view(str name, array, dtype, Dtype code)
cpdef View view_of_input(str name, source)
cpdef single_number(str name, source)
cdef View view_of_output(str name, source)
cdef View view_of_out(str name, out)
