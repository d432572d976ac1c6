"""Turns any array, on the host or a GPU, into a `View`: a pointer, a dtype and strides."""
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetPointer

from cyloss._core.problem cimport BFLOAT16, LONGDOUBLE, Dtype, is_double, read_scalar
from cyloss._plan.conversion cimport (
    as_array, as_numbers, code_of, conversion_error, in_native_order,
)
from cyloss._plan.dlpack cimport BFLOAT, CPU_DEVICE, CUDA_DEVICE, DLTensor, array_of_capsule

import sys

import numpy as np

from cyloss._plan import dlpack
from cyloss._plan.conversion import CODES

cdef object ndarray = np.ndarray
cdef object raw_bfloat16 = dlpack.RAW_BFLOAT16
cdef tuple WORKING_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
# For each dtype that a GPU can read: itself, its code and its size. It is found by itself, by its
# name in the CUDA array interface, or by DLPack's code and bits as one number.
cdef dict GPU_DTYPES = {
    key: (dtype, code, dtype.itemsize)
    for dtype, code in CODES.items() if code != LONGDOUBLE and code != BFLOAT16
    for key in (dtype, dtype.str, DLPACK_CODES[dtype.kind] << 8 | 8 * dtype.itemsize)
}
# The interface has no name for bfloat16, and shows it as two raw bytes.
GPU_DTYPES["|V2"] = GPU_DTYPES["<V2"] = GPU_DTYPES[BFLOAT << 8 | 16] = np.dtype("V2"), BFLOAT16, 2
cdef dict modules = sys.modules


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class View:
    """The memory of one argument or result. view.pxd explains its members.

    Planning lines it up with the prediction by adding or dropping axes of length 1. `shape` and
    `strides` show the result; `own_shape` stays what the user passed.
    """

    @property
    def array(self):
        return array_of_capsule(self.owner) if PyCapsule_CheckExact(self.owner) else self.owner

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

    cdef Py_ssize_t size(self) noexcept:
        cdef Py_ssize_t count = 1
        cdef int axis
        for axis in range(self.ndim):
            count *= self.lengths[axis]
        return count


cdef object cuda_interface(str name, source):
    try:
        return getattr(source, "__cuda_array_interface__", None)
    except Exception as error:  # as from a tensor that requires grad
        raise conversion_error(name, error)


cdef object dtype_of_output(View prediction, Dtype code):
    return prediction.dtype if code == prediction.code else WORKING_DTYPES[is_double(code)]


cdef require_known_dtype(View view, str remedy):
    if view.dtype is raw_bfloat16:
        raise TypeError(
            f"{view.name} is bfloat16, for which NumPy has no dtype; install ml_dtypes, or {remedy}"
        )


def result_dtype(dtype):
    """The dtype of a result that has the shape of an input of this dtype."""
    return WORKING_DTYPES[True] if dtype.kind in "biu" else dtype


def working_dtype(dtypes):
    """The precision in which inputs of these dtypes are computed together."""
    codes = [BFLOAT16 if each.kind == "V" else code_of(each) for each in dtypes]
    return WORKING_DTYPES[any([is_double(code) for code in codes])]


cdef View host_view(str name, array, dtype, Dtype code):
    cdef View view = View.__new__(View)
    cdef Py_buffer buffer
    cdef int axis
    view.name, view.owner, view.dtype, view.code = name, array, dtype, code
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


cdef View device_view(str name, array, tuple known, tuple shape, strides, size_t address):
    """Returns a view of an array on a GPU. `known` is as in GPU_DTYPES; no `strides` is C order."""
    cdef View view = View.__new__(View)
    cdef int axis
    if len(shape) >= MAX_DIMS:
        raise ValueError(f"{name} has {len(shape)} axes; expected fewer than {MAX_DIMS}")
    view.name, view.owner, view.own_shape, view.ndim = name, array, shape, len(shape)
    view.data, view.on_device, view.gpu = <char*>address, True, -1
    view.dtype, view.code, view.itemsize = known
    cdef Py_ssize_t packed = view.itemsize
    for axis in reversed(range(view.ndim)):
        view.lengths[axis] = shape[axis]
        view.steps[axis] = 0 if view.lengths[axis] <= 1 else strides[axis] if strides else packed
        packed *= view.lengths[axis]
    return require_aligned(view)


cdef View require_aligned(View view):
    if not view.is_aligned():
        raise ValueError(f"{view.name} is not aligned to its dtype, as an array on a GPU must be")
    return view


cdef View interface_view(str name, array, dict interface):
    """Returns a view of an array that has this `__cuda_array_interface__`."""
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array; pass its data, and the mask as sample_weight")
    if hasattr(array, "is_neg") and array.is_neg():  # PyTorch's interface drops the negation
        raise ValueError(f"{name} is a negated view of another tensor; pass {name}.resolve_neg()")
    try:
        typestr, shape = interface["typestr"], tuple(interface["shape"])
        known = GPU_DTYPES.get(typestr) or GPU_DTYPES.get(np.dtype(typestr).str)
        address, read_only = interface["data"]
    except Exception as error:
        raise TypeError(f"{name} has a faulty __cuda_array_interface__: {error!r}") from None
    if known is None:
        raise TypeError(f"{name} has dtype {np.dtype(typestr)}; expected real numbers or bools")
    if known[1] <= BFLOAT16:  # PyTorch 2.5 and 2.6 show bfloat16 as float16
        own = getattr(array, "dtype", None)
        if isinstance(own, np.dtype) and (known[1] == BFLOAT16 or code_of(own) == BFLOAT16):
            known = own, BFLOAT16, 2
        elif not isinstance(own, np.dtype) and str(own).endswith("bfloat16"):
            known = GPU_DTYPES["|V2"]
    cdef View view = device_view(name, array, known, shape, interface.get("strides"), address or 0)
    view.read_only = read_only
    return view


cdef inline bint is_lazy(tensor) except -1:
    """Whether a tensor's memory lacks its values, as for a pending negation or an implicit zero."""
    return tensor.is_neg() or tensor._is_zerotensor()


cpdef View read_tensor(str name, tensor):
    """Returns a view of a PyTorch tensor, on the host or a GPU.

    It uses DLPack, which is quick, names the GPU, and leaves the tensor's storage resizable.
    """
    cdef View view = View.__new__(View)
    cdef int axis
    view.name, view.out = name, tensor.clone() if is_lazy(tensor) else tensor
    capsule = modules["torch.utils.dlpack"].to_dlpack(view.out)
    cdef DLTensor* exported = <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    cdef tuple known = GPU_DTYPES.get(exported.dtype_code << 8 | exported.bits)
    view.on_device, view.gpu = exported.device_type == CUDA_DEVICE, exported.device_id
    is_plain = exported.device_type == CPU_DEVICE and exported.dtype_code != BFLOAT and known
    if not (view.on_device or is_plain):
        array = array_of_capsule(capsule)  # which knows more dtypes, and refuses other devices
        if known is None:
            return view_of_input(name, array)
        known = array.dtype, known[1], known[2]
    if known is None:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected real numbers or bools")
    if exported.ndim >= MAX_DIMS:
        raise ValueError(f"{name} has {exported.ndim} axes; expected fewer than {MAX_DIMS}")
    view.owner, view.ndim = view.out if view.on_device else capsule, exported.ndim
    view.dtype, view.code, view.itemsize = known
    view.data = exported.data + exported.byte_offset
    for axis in range(view.ndim):  # PyTorch always gives strides
        view.lengths[axis] = exported.shape[axis]
        view.steps[axis] = view.itemsize * exported.strides[axis] if view.lengths[axis] > 1 else 0
    view.own_shape = tuple([view.lengths[axis] for axis in range(view.ndim)])
    if exported.data == NULL and view.size():
        raise TypeError(f"{name} holds no data of its own")
    if view.on_device:
        return require_aligned(view)
    return view if view.is_aligned() else view_of_input(name, view.array)


cdef inline object type_if_imported(str module, str name):
    return getattr(modules[module], name, None) if module in modules else None


cpdef View gpu_view(str name, source):
    """Returns a view of an array on a GPU, or None if `source` is anything else."""
    if type(source) is View:
        return source if (<View>source).on_device else None
    # The interfaces of these two libraries are slow, so they serve only for the unusual arrays.
    kind = type_if_imported("pycuda.gpuarray", "GPUArray")
    if kind is not None and isinstance(source, kind) and source.dtype in GPU_DTYPES:
        known, address = GPU_DTYPES[source.dtype], int(source.gpudata or 0)
        return device_view(name, source, known, source.shape, source.strides, address)
    if type(source) is type_if_imported("torch", "Tensor") and source.is_cuda:
        is_plain = source.layout is modules["torch"].strided and not modules["torch"].version.hip
        if is_plain and not (source.requires_grad or is_lazy(source)):
            return read_tensor(name, source)
    interface = cuda_interface(name, source)
    return None if interface is None else interface_view(name, source, interface)


cpdef View view_of_input(str name, source):
    """Returns a view of an input, which is copied only if the kernels cannot read it in place."""
    cdef View view
    if type(source) is View:
        (<View>source).name = name
        return source
    if type(source) is not ndarray:
        view = gpu_view(name, source)
        if view is not None:
            return view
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
    if type(source) is View:
        return source
    if isinstance(source, ndarray):
        array = source if type(source) is ndarray else as_array(name, source)
    else:
        view = gpu_view(name, source)
        if view is not None:
            return view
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


cdef View view_of_out(str name, out):
    """Returns a view of an output that the caller gave, and will get back."""
    cdef View view = view_of_output(name, out)
    if view is not out:
        view.out = out
    return view


def host_array(str name, source, str remedy=""):
    """Converts an input of a CPU-only function to NumPy. `remedy` ends the error if on a GPU."""
    cdef View view = view_of_input(name, source)
    if view.on_device:
        raise TypeError(
            f"{name} is on a GPU, but this runs on the CPU only; copy it to the host{remedy}"
        )
    require_known_dtype(view, "convert it to float32")
    return view.array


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
