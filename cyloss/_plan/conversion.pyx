"""Converts what a user holds on the host to a NumPy array of numbers, or says why it cannot."""
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from cyloss._core.problem cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, LONGDOUBLE, UINT8, UINT16,
    UINT32, UINT64,
)

import numbers

import numpy as np

from cyloss._plan import dlpack

cdef object ndarray = np.ndarray
CODES = {
    np.dtype(name): code
    for name, code in [
        ("longdouble", LONGDOUBLE), ("f2", FLOAT16), ("f4", FLOAT32), ("f8", FLOAT64), ("?", BOOL),
        ("i1", INT8), ("i2", INT16), ("i4", INT32), ("i8", INT64),
        ("u1", UINT8), ("u2", UINT16), ("u4", UINT32), ("u8", UINT64),
        (dlpack.RAW_BFLOAT16, BFLOAT16),
    ]
}
cdef dict codes = CODES


cdef conversion_error(str name, error):
    """Returns the error to raise when the library that owns an argument raises `error`."""
    if isinstance(error, MemoryError):
        return error
    kind = ValueError if isinstance(error, ValueError) else TypeError
    return kind(f"{name} cannot be made into an array: {error}")


cdef object code_of(dtype):
    code = codes.get(dtype)
    if code is None and dtype.name == "bfloat16" and dtype.isnative:
        code = codes[dtype] = BFLOAT16
    return code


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


cdef bint is_real_scalar(value) except -1:
    return isinstance(value, numbers.Real) or (
        getattr(value, "shape", None) == () and not np.iscomplexobj(value)
        and not isinstance(value, (str, bytes))
    )
