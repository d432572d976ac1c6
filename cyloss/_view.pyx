"""Arrays as users hold them, on the host or a GPU, seen as a pointer, a dtype and strides."""
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from cyloss._problem cimport *

import numbers

import numpy as np

cdef object ndarray = np.ndarray
cdef dict CODES = {
    np.dtype(name): code
    for name, code in [
        ("longdouble", LONGDOUBLE), ("f2", FLOAT16), ("f4", FLOAT32), ("f8", FLOAT64), ("?", BOOL),
        ("i1", INT8), ("i2", INT16), ("i4", INT32), ("i8", INT64),
        ("u1", UINT8), ("u2", UINT16), ("u4", UINT32), ("u8", UINT64),
    ]
}


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class View:
    """An argument's memory.

    Planning lines it up with the prediction by adding or dropping axes of length 1. `shape` and
    `strides` show the result; `own_shape` stays what the user passed.
    """

    @property
    def address(self):
        return <size_t>self.data

    @property
    def shape(self):
        return tuple([self.lengths[axis] for axis in range(self.ndim)])

    @property
    def strides(self):
        """In bytes, and 0 on an axis of length 1, which thereby broadcasts."""
        return tuple([self.steps[axis] for axis in range(self.ndim)])

    def moved_to_host(self, array):
        """This view of a host copy of the array, which has the shape `self.shape`."""
        cdef View copy = view_of_input(self.name, array)
        copy.own_shape = self.own_shape
        return copy

    cdef void insert_axis(self, int axis) noexcept:
        cdef int later
        for later in range(self.ndim, axis, -1):
            self.lengths[later], self.steps[later] = self.lengths[later - 1], self.steps[later - 1]
        self.lengths[axis], self.steps[axis] = 1, 0
        self.ndim += 1

    cdef bint broadcast_to(self, View other) noexcept:
        """Adds leading axes up to `other`'s rank, and tells whether the shapes then broadcast."""
        cdef int axis
        if self.ndim > other.ndim:
            return False
        while self.ndim < other.ndim:
            self.insert_axis(0)
        for axis in range(self.ndim):
            if self.lengths[axis] != 1 and self.lengths[axis] != other.lengths[axis]:
                return False
        return True

    cdef bint is_aligned(self) noexcept:
        cdef size_t offsets = <size_t>self.data
        cdef int axis
        for axis in range(self.ndim):
            offsets |= <size_t>self.steps[axis]
        return offsets & (self.itemsize - 1) == 0

    cdef bint overlaps(self, View other) noexcept:
        """Judged by the first and last bytes, so interleaved arrays count as overlapping."""
        return (
            other is not None and self.on_device == other.on_device
            and self.size() != 0 and other.size() != 0
            and edge(self, False) < edge(other, True) and edge(other, False) < edge(self, True)
        )

    cdef bint coincides_with(self, View other) noexcept:
        cdef int axis
        if self.data != other.data or self.code != other.code or self.ndim != other.ndim:
            return False
        for axis in range(self.ndim):
            if self.lengths[axis] != other.lengths[axis] or self.steps[axis] != other.steps[axis]:
                return False
        return True

    cdef Py_ssize_t size(self) noexcept:
        cdef Py_ssize_t count = 1
        cdef int axis
        for axis in range(self.ndim):
            count *= self.lengths[axis]
        return count


cdef char* edge(View view, bint upper) noexcept:
    cdef char* address = view.data + (view.itemsize if upper else 0)
    cdef int axis
    for axis in range(view.ndim):
        if (view.steps[axis] > 0) == upper:
            address += (view.lengths[axis] - 1) * view.steps[axis]
    return address


cdef object code_of(dtype):
    code = CODES.get(dtype)
    if code is None and dtype.name == "bfloat16" and dtype.isnative:
        code = CODES[dtype] = BFLOAT16
    return code


cdef View host_view(str name, array, dtype, Dtype code):
    cdef View view = View.__new__(View)
    cdef Py_buffer buffer
    cdef int axis
    view.name, view.array, view.dtype, view.code = name, array, dtype, code
    view.own_shape = array.shape
    # Asking for no format admits bfloat16. The view's reference keeps the memory alive.
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    view.data, view.itemsize, view.ndim = <char*>buffer.buf, buffer.itemsize, buffer.ndim
    view.read_only = buffer.readonly
    for axis in range(buffer.ndim):
        view.lengths[axis] = buffer.shape[axis]
        view.steps[axis] = buffer.strides[axis] if buffer.shape[axis] > 1 else 0
    PyBuffer_Release(&buffer)
    return view


cdef View device_view(str name, array, dict interface):
    cdef View view = View.__new__(View)
    cdef Py_ssize_t packed
    cdef int axis
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array; pass its data, and the mask as sample_weight")
    view.name, view.array, view.on_device = name, array, True
    view.dtype = np.dtype(interface["typestr"])
    # The interface has no name for bfloat16, which shows as two raw bytes.
    if view.dtype == "V2":
        view.code = BFLOAT16
        if isinstance(getattr(array, "dtype", None), np.dtype):
            view.dtype = array.dtype
    elif CODES.get(view.dtype, LONGDOUBLE) != LONGDOUBLE:
        view.code = CODES[view.dtype]
    else:
        raise TypeError(f"{name} has dtype {view.dtype}; expected real numbers or bools")
    view.own_shape, strides = tuple(interface["shape"]), interface.get("strides")
    if len(view.own_shape) >= MAX_DIMS:
        raise ValueError(f"{name} has {len(view.own_shape)} axes; expected fewer than {MAX_DIMS}")
    view.data, view.read_only = <char*><size_t>(interface["data"][0] or 0), interface["data"][1]
    view.ndim = len(view.own_shape)
    view.itemsize = packed = view.dtype.itemsize
    for axis in reversed(range(view.ndim)):
        view.lengths[axis] = view.own_shape[axis]
        view.steps[axis] = 0 if view.lengths[axis] <= 1 else strides[axis] if strides else packed
        packed *= view.lengths[axis]
    if not view.is_aligned():
        raise ValueError(f"{name} is not aligned to its dtype, as an array on a GPU must be")
    return view


cdef inline bint is_masked(source) except -1:
    # The first test is quick, and spares most programs the import of numpy.ma.
    return (
        PyObject_TypeCheck(source, <PyTypeObject*>ndarray) and type(source) is not ndarray
        and isinstance(source, np.ma.MaskedArray)
    )


cdef bint holds_masked_rows(source) except -1:
    if isinstance(source, (list, tuple)):
        for row in source:
            if is_masked(row):
                return True
    return False


cdef object as_array(str name, source):
    if is_masked(source) or holds_masked_rows(source):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost; pass its .data, and "
            "sample_weight=~mask to leave the masked entries out"
        )
    if hasattr(type(source), "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray(), or class labels")
    try:
        return np.asarray(source)
    except ValueError as error:
        raise ValueError(f"{name} cannot be made into an array: {error}") from None
    except (TypeError, RuntimeError) as error:  # the second from a tensor that requires grad
        raise TypeError(f"{name} cannot be made into an array: {error}") from error


cdef object in_native_order(dtype):
    return dtype if dtype.isnative else dtype.newbyteorder("=")  # which some dtypes refuse


cdef object as_numbers(str name, array):
    """A copy in a dtype that the kernels read."""
    dtype = array.dtype
    if code_of(in_native_order(dtype)) is not None:
        return array.astype(in_native_order(dtype))
    if dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, (numbers.Real, np.bool_)):
                break
        else:
            try:
                return array.astype(np.float64)
            except OverflowError:
                raise ValueError(f"{name} holds a number too large for float64") from None
        found, is_text = f"holds {item!r}", isinstance(item, (str, bytes))
        is_complex = isinstance(item, numbers.Complex)
    else:
        found, is_text, is_complex = f"has dtype {dtype}", dtype.kind in "SUT", dtype.kind == "c"
    remedy = ""
    if is_text:
        remedy = ". To number string labels, use np.unique(labels, return_inverse=True)"
    elif is_complex:
        remedy = ". If the imaginary part means nothing, pass the .real of a complex array"
    raise TypeError(f"{name} {found}; expected real numbers or bools{remedy}")


cdef View view_of_input(str name, source):
    cdef View view
    if type(source) is not ndarray:
        interface = getattr(source, "__cuda_array_interface__", None)
        if interface is not None:
            return device_view(name, source, interface)
        source = as_array(name, source)
    dtype = source.dtype
    code = code_of(dtype)
    if code is not None:
        view = host_view(name, source, dtype, code)
        if view.is_aligned():
            return view
    source = as_numbers(name, source)
    return host_view(name, source, source.dtype, code_of(source.dtype))


cdef View view_of_output(str name, source):
    """Never a copy, so it may be unaligned or byte-swapped."""
    if isinstance(source, ndarray):
        array = source if type(source) is ndarray else as_array(name, source)
        code = code_of(in_native_order(array.dtype))
        if code is None:
            raise TypeError(f"{name} has dtype {array.dtype}; expected a floating-point array")
        return host_view(name, array, array.dtype, code)
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(f"{name} is a {type(source).__name__}; expected a NumPy or GPU array")
    return device_view(name, source, interface)


def input_view(str name, source):
    """`view_of_input`, for losses written in Python."""
    return view_of_input(name, source)
