# Checks the arguments that are not arrays, and stores them in the plan.
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask
from cpython.number cimport PyNumber_Index
from libc.math cimport NAN, isfinite
from libc.stdint cimport UINT64_MAX, int64_t

from cyloss._core.lowering cimport set_option
from cyloss._core.operations cimport (
    NORMALIZER, OPTION_COUNT, Option, OptionSpec, bounds_of, spec_of,
)
from cyloss._core.problem cimport MEAN, SUM, UINT64, Settings
from cyloss._plan.conversion cimport is_real_scalar
from cyloss._plan.plan cimport Plan, WideNormalizer
from cyloss._plan.view cimport View, single_number


cdef inline double as_double(str name, value, str accepted) except? -1:
    """Converts a real scalar to a double, or to NaN if it is too large. Refuses other types."""
    try:
        if isinstance(value, (float, int)) or is_real_scalar(value):
            return value
    except OverflowError:
        return NAN
    except Exception as error:  # as from a tensor that requires grad
        raise TypeError(f"{name} cannot be read as a number: {error}")
    raise TypeError(f"{name} is {value!r}; expected {accepted}")


cdef inline set_number(Settings* settings, Option option, value):
    """Checks and stores an option. A valid float or small int skips the slower `convert_number`."""
    cdef OptionSpec spec = spec_of(option, settings.operation, &settings.numbers)
    cdef bint is_small_int = type(value) is int and 0 <= value <= 1_000_000_000
    if value is None and spec.takes_none:
        spec.field[0] = spec.neutral
    elif not (is_small_int or type(value) is float) or not set_option(spec, value):
        convert_number(spec, value)


cdef inline convert_number(OptionSpec spec, value):
    name = spec.name.decode("ascii")
    accepted = bounds_of(spec.accepts).in_words.decode("ascii") + ", or None" * spec.takes_none
    if not set_option(spec, as_double(name, value, accepted)):
        raise ValueError(f"{name} is {value!r}; expected {accepted}")


cdef inline object as_integer(str name, value, str accepted):
    try:
        return PyNumber_Index(value)
    except Exception:
        raise TypeError(f"{name} is {value!r}; expected {accepted}") from None


cdef inline bint as_bool(str name, value) except -1:
    try:
        return bool(value)
    except Exception:
        raise TypeError(f"{name} is {value!r}; expected True or False") from None


cdef inline set_ignored_element(Plan plan, ignore_index):
    """Sets the `ignore_index` of an elementwise loss, which is a label or a dense target."""
    if plan.settings.has_labels:
        set_ignore_index(plan, as_integer("ignore_index", ignore_index, "an integer or None"))
        return
    cdef double value = as_double("ignore_index", ignore_index, "a number or None")
    if value != value and ignore_index == ignore_index:
        raise ValueError(f"ignore_index is {ignore_index}; expected a number that fits a float")
    plan.settings.has_ignored_target, plan.settings.ignored_target = True, value
    plan.ignore_index = ignore_index


cdef inline int axis_of(axis, View prediction) except -1:
    """Checks an axis of the prediction, and returns it counted from 0."""
    index = as_integer("axis", axis, "an integer")
    if not -prediction.ndim <= index < prediction.ndim:
        raise ValueError(
            f"axis is {axis}, but {prediction.name} has shape {prediction.own_shape}; "
            f"expected an axis from {-prediction.ndim} to {prediction.ndim - 1}"
        )
    return index % prediction.ndim


cdef inline set_reduction(Settings* settings, reduction, normalizer):
    if not isinstance(reduction, str):
        raise TypeError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    if <str>reduction == "mean":
        settings.reduction = MEAN
    elif <str>reduction == "sum":
        settings.reduction = SUM
    elif <str>reduction != "none":
        raise ValueError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    if normalizer is None:
        return
    if isinstance(normalizer, WideNormalizer):
        settings.numbers.normalizer = (<WideNormalizer>normalizer).fraction
        settings.normalizer_exponent = (<WideNormalizer>normalizer).exponent
    elif isinstance(normalizer, (float, int)):
        set_number(settings, NORMALIZER, normalizer)
    else:
        set_number(settings, NORMALIZER, single_number("normalizer", normalizer))


cdef inline set_ignore_index(Plan plan, ignore_index):
    """Sets the label to leave out. An index beyond the labels' 64-bit range matches no label."""
    cdef int overflow
    plan.ignore_index = ignore_index
    if plan.target.code == UINT64:
        plan.settings.has_ignore_index = 0 <= ignore_index <= UINT64_MAX
    else:
        PyLong_AsLongLongAndOverflow(ignore_index, &overflow)
        plan.settings.has_ignore_index = not overflow
    if plan.settings.has_ignore_index:
        plan.settings.ignore_index = <int64_t>PyLong_AsUnsignedLongLongMask(ignore_index)


cdef inline object normalizer_from_fg_num(fg_num):
    count = single_number("fg_num", fg_num)
    if not isfinite(as_double("fg_num", count, "a finite number")):
        raise ValueError(f"fg_num is {count!r}; expected a finite number")
    return max(float(count), 1.0)


cdef inline object stream_handle_of(stream):
    """Returns the handle of a PyTorch, CuPy or PyCUDA stream. A number is taken as a handle."""
    accepted = "a PyTorch, CuPy or PyCUDA stream, or its handle"
    handle = stream
    try:
        if type(stream) is not int and not hasattr(stream, "shape"):  # a GPUArray has a `ptr` too
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
            handle = getattr(stream, "handle", stream) if handle is stream else handle
        handle = None if isinstance(stream, bool) else PyNumber_Index(handle)
    except Exception:
        handle = None
    if handle is None:
        raise TypeError(f"stream is {stream!r}; expected {accepted}")
    if not 0 <= handle <= UINT64_MAX:
        raise ValueError(f"stream is {stream}; expected {accepted}")
    return handle


cdef inline set_device(Plan plan, device, stream):
    """Decides where the call runs, and checks that every array can be used there."""
    cdef View view
    plan.on_gpu = plan.prediction.on_device
    if device is not None:
        if not isinstance(device, str):
            raise TypeError(f"device is {device!r}; expected 'cpu', 'cuda', 'cuda:1' or None")
        kind, colon, index = device.partition(":")
        if device != "cpu" and not (kind == "cuda" and (index.isdecimal() or not colon)):
            raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda', 'cuda:1' or None")
        plan.on_gpu, plan.device_index = kind == "cuda", int(index) if colon else None
    plan.stream = stream
    if stream is not None:
        plan.stream_handle = stream_handle_of(stream)
    if plan.on_gpu and stream is None:
        return
    for view in (
        plan.prediction, plan.target, plan.weight, plan.class_weight, plan.pos_weight,
        plan.grad_output, plan.second_grad_output,
    ):
        if view is not None and stream is not None and not view.on_device:
            raise ValueError(
                f"stream was given, but {view.name} is on the host; a call on a stream copies "
                "nothing, so expected every array on the GPU"
            )
        if view is not None and view.on_device and not plan.on_gpu:
            raise ValueError(
                f"{view.name} is on a GPU, but the call would run on the CPU; copy it to the host, "
                "or pass device='cuda'"
            )


cdef inline no_hessian_error(Settings* settings):
    cdef OptionSpec spec
    cdef int i
    names = []
    for i in range(OPTION_COUNT):
        spec = spec_of(<Option>(1 << i), settings.operation, &settings.numbers)
        if settings.options >> i & 1 and not spec.has_hessian:
            names.append(spec.name.decode("ascii"))
    return ValueError(f"grad_and_hess supports neither {' nor '.join(names)}; leave them out")
