"""Reads host arrays that other libraries export through DLPack. NumPy's reader lacks bfloat16."""
cimport cython
from cpython.pycapsule cimport (
    PyCapsule_GetName, PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New,
)
from libc.stdint cimport int64_t, uint32_t, uint64_t

import functools

import numpy as np

# From dlpack.h. A capsule without a version begins with a DLTensor instead.
ctypedef struct DLManagedTensorVersioned:
    uint32_t[2] version
    void* context
    void* deleter
    uint64_t flags
    DLTensor tensor

# What NumPy reads from an object's `__array_struct__`.
ctypedef struct PyArrayInterface:
    int two, ndim
    char kind
    int itemsize, flags
    int64_t* shape
    int64_t* strides  # in bytes
    void* data
    void* description

cdef enum:
    NPY_ARRAY_NOTSWAPPED = 0x200
    NPY_ARRAY_WRITEABLE = 0x400
    NPY_MAXDIMS = 64

cdef dict KINDS = {0: c"i", 1: c"u", 2: c"f", BFLOAT: c"u", 5: c"c", 6: c"b"}  # by dtype_code
cdef object asarray = np.asarray
# Stands for bfloat16 where ml_dtypes is not installed.
RAW_BFLOAT16 = np.dtype([("bfloat16", "u2")])


@functools.cache
def _bfloat16():
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        return RAW_BFLOAT16
    return np.dtype(bfloat16)


def widened(bfloat16s):
    """Converts an array of bfloat16 to float32, without needing ml_dtypes."""
    return np.asarray(bfloat16s.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


@cython.final
@cython.no_gc
cdef class Exported:
    """Describes a capsule's memory to NumPy. As the array's base, it keeps the capsule alive."""

    cdef object capsule
    cdef PyArrayInterface interface
    cdef int64_t[NPY_MAXDIMS] strides

    @property
    def __array_struct__(self):
        return PyCapsule_New(&self.interface, NULL, NULL)


cpdef array_of_capsule(capsule):
    """Wraps the memory of a DLPack capsule in a NumPy array."""
    cdef Exported exported = Exported.__new__(Exported)
    cdef DLManagedTensorVersioned* versioned
    cdef DLTensor* tensor
    cdef int axis, flags = NPY_ARRAY_NOTSWAPPED | NPY_ARRAY_WRITEABLE
    if PyCapsule_IsValid(capsule, "dltensor"):
        tensor = <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    else:
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        tensor = &versioned.tensor
        if versioned.flags & READ_ONLY:
            flags = NPY_ARRAY_NOTSWAPPED
    if tensor.device_type not in (CPU_DEVICE, PINNED_DEVICE):
        raise TypeError(f"it is on a DLPack device of type {tensor.device_type}, not on the CPU")
    if tensor.dtype_code not in KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise TypeError(f"its DLPack dtype has code {tensor.dtype_code} and {tensor.bits} bits")
    if tensor.ndim > NPY_MAXDIMS:
        raise ValueError(f"it has {tensor.ndim} axes, which is more than NumPy allows")
    cdef int64_t itemsize = tensor.bits // 8, elements = 1
    for axis in reversed(range(tensor.ndim)):
        exported.strides[axis] = itemsize * (tensor.strides[axis] if tensor.strides else elements)
        elements *= tensor.shape[axis]
    if tensor.data == NULL and elements:
        raise TypeError("it holds no data of its own")
    # Given no address, NumPy would allocate, and take `flags` to ask for Fortran order.
    cdef char* data = tensor.data + tensor.byte_offset if elements else <char*>tensor
    cdef char kind = KINDS[tensor.dtype_code]
    exported.capsule = capsule
    exported.interface = PyArrayInterface(
        2, tensor.ndim, kind, itemsize, flags, tensor.shape, &exported.strides[0], data, NULL
    )
    array = asarray(exported)
    return array.view(_bfloat16()) if tensor.dtype_code == BFLOAT else array


cdef object from_dlpack(source):
    try:
        capsule = source.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # an older exporter lacks those keywords
        capsule = source.__dlpack__()
    # A slice of a tensor that only wraps others, such as a DTensor, exports its offset from NULL.
    if hasattr(source, "untyped_storage") and source.numel():
        if not source.untyped_storage().data_ptr():
            raise TypeError("it holds no data of its own")
    return array_of_capsule(capsule)


def input_array(source):
    """Converts an input to NumPy, preferring its `__array__`, which can say more than DLPack."""
    if hasattr(source, "resolve_neg"):
        # A PyTorch tensor's `__array__` would stop it from ever being resized. Its DLPack export
        # drops a pending negation.
        try:
            return from_dlpack(source.resolve_neg())
        except BufferError:
            return np.asanyarray(source)  # which fails too, but says what to do
    dtype = getattr(source, "dtype", None)
    is_foreign_bfloat16 = not isinstance(dtype, np.dtype) and str(dtype).endswith("bfloat16")
    if is_foreign_bfloat16 or not hasattr(source, "__array__"):
        return from_dlpack(source)
    return np.asanyarray(source)


def output_array(source):
    """Wraps an `out` argument in a NumPy array, which is read-only if the source is immutable.

    An immutable array may export itself as writeable, and say otherwise only through `__array__`.
    """
    if hasattr(source, "is_neg") and source.is_neg():
        raise ValueError("it is a negated view of another tensor")
    array = from_dlpack(source)
    if not input_array(source).flags.writeable:
        array.flags.writeable = False
    return array


def move_to_cuda(capsule, size_t address, int device, bint is_bfloat16):
    """Makes a capsule that NumPy exported describe an array of the same layout on a GPU."""
    cdef DLTensor* tensor = <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    tensor.data, tensor.device_type, tensor.device_id = <char*>address, CUDA_DEVICE, device
    if is_bfloat16:
        tensor.dtype_code = BFLOAT


def capsule_address(capsule):
    """Returns the pointer that any capsule holds."""
    return <size_t>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))
