"""The C-level API through ctypes, built from the pins alone, and the catalog's calls made on it.

If the variable LIBCYLOSS names an installed library's prefix, the calls go to that library.
"""

import ctypes
import functools
import math
import os
import shutil
import tempfile
from unittest import mock

import numpy as np
import pins
from support import reference

from cyloss import _cpu

C_TYPES = {
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "Py_ssize_t": ctypes.c_ssize_t,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
}
STATUS_NAMES = {
    code: name.removeprefix("STATUS_")
    for name, code in pins.CONSTANTS.items()
    if name.startswith("STATUS_")
}
# What these tests call a parameter, whichever function has it. The first is "prediction".
ROLES = {"grad_output": "targets", "teacher_logits": "targets", "size": "outer", "rows": "outer"}
ROLES["weights"] = "targets"
UNWRITTEN = 12345

_api = ctypes.pythonapi
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", _api))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", _api)
)


def c_type(spelling):
    return C_TYPES.get(spelling, ctypes.c_void_p) if "*" in spelling else C_TYPES[spelling]


def parameters_of(name):
    """Pairs of a type and a name."""
    return [parameter.rsplit(" ", 1) for parameter in pins.FUNCTIONS[name][1].split(", ")]


@functools.cache
def library_for(instruction_set):
    """A copy of its own, since the library chooses its instruction set once, as it loads."""
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copy(f"{os.environ['LIBCYLOSS']}/lib/libcyloss.so", folder)
        with mock.patch.dict(os.environ, CYLOSS_SIMD=instruction_set):
            return ctypes.CDLL(path)


def bind(name):
    types = [pins.FUNCTIONS[name][0], *(spelling for spelling, _ in parameters_of(name))]
    prototype = ctypes.CFUNCTYPE(*map(c_type, types))
    if "LIBCYLOSS" in os.environ:
        return prototype((f"cyloss_{name}", library_for(_cpu._instruction_set)))
    capsule = _cpu.__pyx_capi__[name]
    return prototype(capsule_pointer(capsule, capsule_name(capsule)))


class Options(ctypes.Structure):
    _fields_ = [(name, c_type(spelling)) for _, spelling, name, _ in pins.OPTIONS]


def default_options():
    names = {"sizeof": ctypes.sizeof, "Options": Options, "NULL": None, **pins.CONSTANTS}
    names.update(NAN=math.nan, INFINITY=math.inf)
    return Options(*(eval(default, names) for *_, default in pins.OPTIONS))


def raw(value):
    if isinstance(value, ctypes.Structure):
        return ctypes.addressof(value)
    return value.ctypes.data if isinstance(value, np.ndarray) else value


def fields_for(call, loss_shape):
    """The options that mean what the keywords do. C broadcasts nothing, and has no None."""
    fields = {key: value for key, value in call.options.items() if key != "axis"}
    if "reduction" in fields:
        fields["reduction"] = pins.CONSTANTS[f"REDUCTION_{fields['reduction'].upper()}"]
    if np.ndim(fields.get("grad_output")):
        fields["grad_outputs"] = fields.pop("grad_output")
    for key in {"grad_outputs", "sample_weight", "weight", "pos_weight"} & set(fields):
        fields[key] = np.broadcast_to(fields[key], loss_shape)
    for key, value in fields.items():
        if np.ndim(value):
            fields[key] = np.array(value, call.prediction.dtype, order="C")
        elif value is None:
            fields[key] = {"log_floor": -math.inf, "alpha": math.nan, "ignore_index": 0}[key]
    if call.options.get("ignore_index", 0) is None:
        fields["has_ignore_index"] = 0
    return fields


class CCall:
    """A call of the catalog as C arguments, on copies of its arrays. Both may be edited."""

    def __init__(self, call, method="", **fields):
        x, options = np.array(call.prediction, order="C"), dict(call.options)
        prefix = "weighted_" * ("weights" in options)
        call = call._replace(target=options.pop("weights", call.target), options=options)
        upstreams = {key: options.pop(key, None) for key in ("d_log_prob", "d_entropy")}
        axis = call.options.get("axis", -1) % x.ndim
        before, classes, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        loss_shape = x.shape if call.name in reference.ELEMENTWISE else before + after
        self.name = f"{prefix}{call.name}{method}_f{8 * x.itemsize}"
        names = [name for _, name in parameters_of(self.name)]
        self.roles = ["prediction", *(ROLES.get(name, name) for name in names[1:])]
        self.fields = {**fields_for(call, loss_shape), **fields}

        def blank(shape, dtype=x.dtype):
            return np.full(shape, UNWRITTEN, dtype)

        is_dense = np.shape(call.target) == x.shape
        is_reduced = call.options.get("reduction") != "none"
        arguments = {
            "prediction": x,
            "labels": None if is_dense or call.target is None else np.array(call.target, np.int64),
            "targets": np.array(call.target, x.dtype, order="C") if is_dense else None,
            "outer": x.size if "size" in names else math.prod(before),
            "classes": classes,
            "inner": math.prod(after),
            "loss": blank((), np.float64) if is_reduced else None,
            "losses": None if is_reduced else blank(loss_shape),
            "grad": blank(x.shape),
            "hess": blank(x.shape),
            "out": blank(loss_shape if call.name == "logsumexp" else x.shape),
            "sign": None,
            "log_prob": blank(loss_shape),
            "entropy": blank(loss_shape),
            "rank": blank(loss_shape, np.int64),
            "bad_index": blank((), np.intp),
        }
        for key, item in upstreams.items():
            arguments[key] = None if item is None else np.full(loss_shape, item, x.dtype)
        self.arguments = {role: arguments[role] for role in self.roles if role != "options"}

    def options(self):
        options = default_options()
        for name, value in self.fields.items():
            assert hasattr(options, name)
            setattr(options, name, raw(value))
        return options

    def raw_arguments(self, options):
        return [raw(options if role == "options" else self.arguments[role]) for role in self.roles]

    def run(self, **changes):
        """Return the status's name."""
        options = changes.pop("options", self.options())
        assert set(changes) <= set(self.arguments)
        self.arguments.update(changes)
        return STATUS_NAMES[bind(self.name)(*self.raw_arguments(options))]

    @property
    def outputs(self):
        """Those that are not NULL: the value, and then any gradient and Hessian."""
        roles = "loss", "losses", "out", "grad", "hess", "log_prob", "entropy", "rank", "sign"
        arrays = {role: self.arguments.get(role) for role in roles}
        return {role: array for role, array in arrays.items() if array is not None}

    def input_bytes(self):
        inputs = [self.arguments.get(role) for role in ("prediction", "labels", "targets")]
        inputs += self.fields.values()
        return [array.tobytes() for array in inputs if isinstance(array, np.ndarray)]
