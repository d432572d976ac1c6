# The arguments that are not arrays.

cdef double converted(str name, value, str accepted) except? -1:
    """NaN if it is too large."""
    try:
        if isinstance(value, (float, int)) or isinstance(value, numbers.Real) or (
            getattr(value, "shape", None) == () and not np.iscomplexobj(value)
            and not isinstance(value, (str, bytes))
        ):
            return value
    except OverflowError:
        return NAN
    except Exception as error:  # as from a tensor that requires grad
        raise TypeError(f"{name} cannot be read as a number: {error}")
    raise TypeError(f"{name} is {value!r}; expected {accepted}")


cdef double number(str name, value, double lowest, double highest, str accepted) except? -1:
    cdef double result = <double>value if type(value) is float else converted(name, value, accepted)
    if not lowest <= result <= highest:
        raise ValueError(f"{name} is {value!r}; expected {accepted}")
    return result


cdef double nonnegative(str name, value) except? -1:
    return number(name, value, 0, DBL_MAX, "a finite number >= 0")


cdef double factor(str name, value) except? -1:
    return number(name, value, SMALLEST_FACTOR, LARGEST_FACTOR, "a number > 0, from 1e-30 to 1e30")


cdef object integer(str name, value, str accepted):
    try:
        return PyNumber_Index(value)
    except Exception:
        raise TypeError(f"{name} is {value!r}; expected {accepted}") from None


cdef bint flag(str name, value) except -1:
    try:
        return bool(value)
    except Exception:
        raise TypeError(f"{name} is {value!r}; expected True or False") from None


cdef double floor_of(str name, floor) except? 1:
    if floor is None:
        return -INFINITY
    return number(name, floor, -INFINITY, 0, "a number <= 0, or None")


cdef int axis_of(axis, View prediction) except -1:
    index = integer("axis", axis, "an integer")
    if not -prediction.ndim <= index < prediction.ndim:
        raise ValueError(
            f"axis is {axis}, but {prediction.name} has shape {prediction.own_shape}; "
            f"expected an axis from {-prediction.ndim} to {prediction.ndim - 1}"
        )
    return index % prediction.ndim


cdef set_reduction(Settings* options, reduction, normalizer):
    if not isinstance(reduction, str):
        raise TypeError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    code = REDUCTIONS.get(reduction)
    if code is None:
        raise ValueError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    options.reduction = code
    if isinstance(normalizer, WideNormalizer):
        options.normalizer = (<WideNormalizer>normalizer).fraction
        options.normalizer_exponent = (<WideNormalizer>normalizer).exponent
    elif normalizer is not None:
        options.normalizer = nonnegative("normalizer", normalizer)


cdef set_ignore_index(Plan plan, ignore_index):
    """An index that the labels' type cannot hold matches none of them."""
    cdef int overflow
    plan.ignore_index = ignore_index
    if plan.target.code == UINT64:
        plan.options.has_ignore_index = 0 <= ignore_index <= UINT64_MAX
    else:
        PyLong_AsLongLongAndOverflow(ignore_index, &overflow)
        plan.options.has_ignore_index = not overflow
    if plan.options.has_ignore_index:
        plan.options.ignore_index = <int64_t>PyLong_AsUnsignedLongLongMask(ignore_index)


cdef object normalizer_from_fg_num(fg_num):
    cdef View view = view_of_input("fg_num", fg_num)
    if view.size() != 1:
        raise ValueError(
            f"fg_num has shape {view.own_shape}; expected a number, or one in an array"
        )
    count = host_array(view).item()
    return max(number("fg_num", count, -DBL_MAX, DBL_MAX, "a finite number"), 1)


cdef object host_array(View view):
    if not view.on_device:
        return view.array
    from cyloss.cuda._execute import download
    return download(view)


cdef set_device(Plan plan, device):
    cdef View view
    plan.on_gpu = plan.prediction.on_device
    if device is not None:
        if not isinstance(device, str):
            raise TypeError(f"device is {device!r}; expected 'cpu', 'cuda', 'cuda:1' or None")
        kind, colon, index = device.partition(":")
        if device != "cpu" and not (kind == "cuda" and (index.isdecimal() or not colon)):
            raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda', 'cuda:1' or None")
        plan.on_gpu, plan.device_index = kind == "cuda", int(index) if colon else None
    if plan.on_gpu:
        return
    for view in (plan.prediction, plan.target, plan.weight, plan.class_weight, plan.grad_output):
        if view is not None and view.on_device:
            raise ValueError(
                f"{view.name} is on a GPU, but the call would run on the CPU; copy it to the host, "
                "or pass device='cuda'"
            )
