cdef enum:
    MAX_DIMS = 65  # NumPy's limit of 64, and room to insert a class axis

cdef conversion_error(str name, error)
cdef object code_of(dtype)
cpdef object as_array(str name, source)
cdef object in_native_order(dtype)
cdef object as_numbers(str name, array)
cdef bint is_real_scalar(value) except -1
