cimport cython

from cyloss._core.problem cimport Dtype


cdef enum:
    MAX_DIMS = 65  # NumPy's limit, and a class axis put back


@cython.final
cdef class View:
    cdef readonly str name
    cdef readonly object array
    cdef readonly object dtype
    cdef readonly tuple own_shape
    cdef readonly Dtype code
    cdef readonly bint on_device
    cdef readonly int ndim
    # For an output: the user's `out`, and a view of it if the kernels cannot write there.
    cdef object out
    cdef readonly View displaced
    cdef bint read_only
    cdef char* data
    cdef Py_ssize_t itemsize
    cdef Py_ssize_t[MAX_DIMS] lengths, steps

    cdef void insert_axis(self, int axis) noexcept
    cdef void drop_axis(self, int axis) noexcept
    cdef bint broadcast_to(self, View other) noexcept
    cdef bint is_aligned(self) noexcept
    cdef bint overlaps(self, View other) except -1
    cdef bint coincides_with(self, View other) noexcept
    cdef Py_ssize_t size(self) noexcept


cdef bint is_real_scalar(value) except -1
cdef require_known_dtype(View view, str remedy)
cdef object result_dtype(View prediction, Dtype code)
cdef View host_view(str name, array, dtype, Dtype code)
cpdef View view_of_input(str name, source)
cpdef object cuda_interface(str name, source)
cpdef refuse_masks(str name, source)
cpdef object as_array(str name, source)
cpdef single_number(str name, source)
cdef View view_of_output(str name, source)
cdef View checked_out(str name, out, View prediction, tuple shape, dtype)
cdef bint share_memory(View a, View b) except -1
