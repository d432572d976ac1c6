"""Turns any array, on the host or a GPU, into a `View`: a pointer, a dtype and strides."""
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdlib cimport llabs

from cyloss._core.problem cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, LONGDOUBLE, UINT8, UINT16,
    UINT32, UINT64, Dtype, read_scalar,
)

import numbers
from types import SimpleNamespace

import numpy as np

from cyloss._plan import dlpack

cdef enum:
    OVERLAP_WORK = 10000  # `max_work` for np.may_share_memory; it takes under a millisecond

cdef object ndarray = np.ndarray
cdef object raw_bfloat16 = dlpack.RAW_BFLOAT16
cdef tuple WORKING_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
cdef dict CODES = {
    np.dtype(name): code
    for name, code in [
        ("longdouble", LONGDOUBLE), ("f2", FLOAT16), ("f4", FLOAT32), ("f8", FLOAT64), ("?", BOOL),
        ("i1", INT8), ("i2", INT16), ("i4", INT32), ("i8", INT64),
        ("u1", UINT8), ("u2", UINT16), ("u4", UINT32), ("u8", UINT64),
        (dlpack.RAW_BFLOAT16, BFLOAT16),
    ]
}


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class View:
    """The memory of one argument or result. view.pxd explains its members.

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
        """The strides in bytes. An axis of length 1 has stride 0, so that it broadcasts."""
        return tuple([self.steps[axis] for axis in range(self.ndim)])

    def moved_to_host(self, array):
        """Returns a view like this one of `array`, a copy on the host with shape `self.shape`."""
        cdef View copy = view_of_input(self.name, array)
        copy.own_shape = self.own_shape
        return copy

    cdef void insert_axis(self, int axis) noexcept:
        cdef int later
        for later in range(self.ndim, axis, -1):
            self.lengths[later], self.steps[later] = self.lengths[later - 1], self.steps[later - 1]
        self.lengths[axis], self.steps[axis] = 1, 0
        self.ndim += 1

    cdef void drop_axis(self, int axis) noexcept:
        cdef int later
        self.ndim -= 1
        for later in range(axis, self.ndim):
            self.lengths[later], self.steps[later] = self.lengths[later + 1], self.steps[later + 1]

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

    cdef bint overlaps(self, View other) except -1:
        """Whether two views share memory. Strides too tangled to decide quickly count as yes."""
        return (
            other is not None and self.on_device == other.on_device
            and self.size() != 0 and other.size() != 0
            and bound(self, False) < bound(other, True) and bound(other, False) < bound(self, True)
            and np.may_share_memory(footprint(self), footprint(other), OVERLAP_WORK)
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


cdef char* bound(View view, bint upper) noexcept:
    """Returns the view's lowest address or, if `upper`, the address just past its last byte."""
    cdef char* address = view.data + (view.itemsize if upper else 0)
    cdef int axis
    for axis in range(view.ndim):
        if (view.steps[axis] > 0) == upper:
            address += (view.lengths[axis] - 1) * view.steps[axis]
    return address


cdef object footprint(View view):
    """Returns a NumPy array at the view's addresses, for overlap tests. It must never be read."""
    axes = [axis for axis in range(view.ndim) if view.lengths[axis] > 1]
    return np.asarray(SimpleNamespace(__array_interface__={
        "version": 3, "typestr": f"|V{view.itemsize}", "data": (view.address, True),
        "shape": tuple([view.lengths[axis] for axis in axes]),
        "strides": tuple([view.steps[axis] for axis in axes]),
    }))


cdef bint is_nested(View view) noexcept:
    """Whether each axis steps over all those with smaller strides, as in a slice or transpose."""
    cdef Py_ssize_t extent
    cdef int axis, other
    for axis in range(view.ndim):
        extent = view.itemsize
        for other in range(view.ndim):
            if other != axis and llabs(view.steps[other]) <= llabs(view.steps[axis]):
                extent += (view.lengths[other] - 1) * llabs(view.steps[other])
        if view.lengths[axis] > 1 and llabs(view.steps[axis]) < extent:
            return False
    return True


cdef bint overlaps_itself(View view) except -1:
    if view.size() == 0 or is_nested(view):
        return False
    # If two elements overlap, so do two of which one has index 0 on the first axis they differ in.
    array = footprint(view)
    while array.ndim:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


cdef conversion_error(str name, error):
    """Returns the error to raise when the library that owns an argument raises `error`."""
    if isinstance(error, MemoryError):
        return error
    kind = ValueError if isinstance(error, ValueError) else TypeError
    return kind(f"{name} cannot be made into an array: {error}")


cpdef object cuda_interface(str name, source):
    try:
        return getattr(source, "__cuda_array_interface__", None)
    except Exception as error:  # as from a tensor that requires grad
        raise conversion_error(name, error)


cdef object code_of(dtype):
    code = CODES.get(dtype)
    if code is None and dtype.name == "bfloat16" and dtype.isnative:
        code = CODES[dtype] = BFLOAT16
    return code


cdef bint is_real_scalar(value) except -1:
    return isinstance(value, numbers.Real) or (
        getattr(value, "shape", None) == () and not np.iscomplexobj(value)
        and not isinstance(value, (str, bytes))
    )


cdef require_known_dtype(View view, str remedy):
    if view.dtype is raw_bfloat16:
        raise TypeError(
            f"{view.name} is bfloat16, for which NumPy has no dtype; install ml_dtypes, or {remedy}"
        )


cdef object result_dtype(View prediction, Dtype code):
    return prediction.dtype if code == prediction.code else WORKING_DTYPES[code == FLOAT64]


cdef View host_view(str name, array, dtype, Dtype code):
    cdef View view = View.__new__(View)
    cdef Py_buffer buffer
    cdef int axis
    view.name, view.array, view.dtype, view.code = name, array, dtype, code
    view.own_shape = array.shape
    # The buffer protocol has no format for bfloat16, so none is requested.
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
    if hasattr(array, "is_neg") and array.is_neg():  # PyTorch's interface drops the negation
        raise ValueError(f"{name} is a negated view of another tensor; pass {name}.resolve_neg()")
    view.name, view.array, view.on_device = name, array, True
    try:
        view.dtype, own_dtype = np.dtype(interface["typestr"]), getattr(array, "dtype", None)
        view.own_shape, strides = tuple(interface["shape"]), interface.get("strides")
        address, view.read_only = interface["data"]
    except Exception as error:
        raise TypeError(f"{name} has a faulty __cuda_array_interface__: {error!r}") from None
    # The interface has no name for bfloat16. It shows as two raw bytes, or in PyTorch 2.5 and 2.6
    # as float16.
    if view.dtype == "V2" or (view.dtype == "f2" and str(own_dtype).endswith("bfloat16")):
        view.code = BFLOAT16
        view.dtype = own_dtype if isinstance(own_dtype, np.dtype) else np.dtype("V2")
    elif CODES.get(view.dtype, LONGDOUBLE) != LONGDOUBLE:
        view.code = CODES[view.dtype]
    else:
        raise TypeError(f"{name} has dtype {view.dtype}; expected real numbers or bools")
    if len(view.own_shape) >= MAX_DIMS:
        raise ValueError(f"{name} has {len(view.own_shape)} axes; expected fewer than {MAX_DIMS}")
    view.data, view.ndim = <char*><size_t>(address or 0), len(view.own_shape)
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


cdef bint holds_a_mask(source, int depth) except -1:
    """Whether `source` is a masked array, or has one in its nested lists or as Dask blocks."""
    if not isinstance(source, (list, tuple)):
        return is_masked(source) or (
            hasattr(type(source), "__dask_graph__") and is_masked(getattr(source, "_meta", None))
        )
    for item in source if depth < MAX_DIMS else ():
        if type(item) is not float and type(item) is not int and holds_a_mask(item, depth + 1):
            return True
    return False


cpdef refuse_masks(str name, source):
    if holds_a_mask(source, 0):
        remedy = (
            f"pass {name}.filled(-np.inf)" if name in ("x", "a")
            else "pass its .data, and sample_weight=~mask"
        )
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost; {remedy} to leave the masked "
            "entries out"
        )


cpdef object as_array(str name, source):
    """Converts a host argument to a plain NumPy array. Refuses masked and sparse arrays."""
    refuse_masks(name, source)
    if hasattr(type(source), "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray(), or class labels")
    try:
        convert = dlpack.input_array if hasattr(source, "__dlpack__") else np.asanyarray
        array = convert(source)
    except Exception as error:
        raise conversion_error(name, error)
    refuse_masks(name, array)  # converting a netCDF variable, for one, gives a masked array
    return np.asarray(array)


cdef object in_native_order(dtype):
    return dtype if dtype.isnative else dtype.newbyteorder("=")  # some dtypes lack newbyteorder


cdef object as_numbers(str name, array):
    """Copies an array into an aligned one whose dtype the kernels read, or raises a TypeError."""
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
            except Exception as error:
                raise conversion_error(name, error)
        found, is_text = f"holds {item!r}", isinstance(item, (str, bytes))
        is_complex = isinstance(item, numbers.Complex)
    else:
        found, is_text, is_complex = f"has dtype {dtype}", dtype.kind in "SUT", dtype.kind == "c"
    remedy = ""
    if name == "class_weight" and (is_text or dtype.kind == "O" and not array.ndim):
        remedy = (
            ", one for each of the C classes. For 'balanced' weights, pass "
            "len(labels) / (C * np.bincount(labels, minlength=C).clip(1))"
        )
    elif is_text and name in ("labels", "targets"):
        remedy = ". To number string labels, use np.unique(labels, return_inverse=True)"
    elif is_complex:
        remedy = ". If the imaginary part means nothing, pass the .real of a complex array"
    raise TypeError(f"{name} {found}; expected real numbers or bools{remedy}")


cpdef View view_of_input(str name, source):
    """Returns a view of an input, which is copied only if the kernels cannot read it in place."""
    cdef View view
    if type(source) is not ndarray:
        interface = cuda_interface(name, source)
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
    """Returns a view of an output. It is never a copy, so it may be unaligned or byte-swapped."""
    if isinstance(source, ndarray):
        array = source if type(source) is ndarray else as_array(name, source)
    else:
        interface = cuda_interface(name, source)
        if interface is not None:
            return device_view(name, source, interface)
        if not hasattr(source, "__dlpack__"):
            raise TypeError(
                f"{name} is a {type(source).__name__}; expected a NumPy or GPU array, "
                "or one that exports DLPack"
            )
        try:
            array = dlpack.output_array(source)
        except Exception as error:
            raise conversion_error(name, error)
    code = code_of(in_native_order(array.dtype))
    if code is None:
        raise TypeError(f"{name} has dtype {array.dtype}; expected a floating-point array")
    return host_view(name, array, array.dtype, code)


def host_array(str name, source, str remedy=""):
    """Converts an input of a CPU-only function to NumPy. `remedy` ends the error if on a GPU."""
    cdef View view = view_of_input(name, source)
    if view.on_device:
        raise TypeError(
            f"{name} is on a GPU, but this runs on the CPU only; copy it to the host{remedy}"
        )
    require_known_dtype(view, "convert it to float32")
    return view.array


def host_output(str name, out, str source_name, source, tuple shape, dtype):
    """Returns `out` as a NumPy array, after checking that it suits this shape and dtype."""
    return checked_out(name, out, view_of_input(source_name, source), shape, dtype).array


cpdef single_number(str name, source):
    """Returns the number in a host array of one element. Scalars and GPU arrays pass unchanged."""
    if not (
        isinstance(source, (list, tuple)) or hasattr(source, "__dlpack__")
        or hasattr(source, "shape") and not isinstance(source, np.generic)
        or cuda_interface(name, source) is not None
    ):
        return source
    cdef View view = view_of_input(name, source)
    if view.size() != 1:
        raise ValueError(
            f"{name} has shape {view.own_shape}; expected a number, or one in an array"
        )
    return source if view.on_device else read_scalar(view.data, view.code)


cdef View checked_out(str name, out, View prediction, tuple shape, dtype):
    """Returns a view of `out`, after checking that it can take a result of this shape and dtype."""
    cdef View view = view_of_output(name, out)
    if view.on_device != prediction.on_device:
        raise ValueError(
            f"{name} must be where {prediction.name} is: both on the host, or both on a GPU"
        )
    if view.code != (prediction.code if dtype is prediction.dtype else code_of(dtype)):
        raise TypeError(f"{name} has dtype {view.dtype}; expected the result's dtype, {dtype}")
    if view.own_shape != shape:
        raise ValueError(f"{name} has shape {view.own_shape}; expected the result's shape, {shape}")
    if view.read_only:
        raise ValueError(f"{name} is read-only; expected a writeable array")
    if overlaps_itself(view):
        raise ValueError(
            f"{name} is a broadcast view, or otherwise overlaps itself; expected an array whose "
            "elements are distinct"
        )
    return view


cdef bint share_memory(View a, View b) except -1:
    """Whether two views share memory. Unlike `overlaps` it is exact, however long that takes."""
    return a.overlaps(b) and np.shares_memory(footprint(a), footprint(b))
