"""The C-level API as ctypes functions, which Numba can call from compiled code.

The functions and constants have the names that they have in Cython, such as `softmax_f32` and
`STATUS_OK`. docs/c-api.md describes them. Pass an array as `array.ctypes`, and NULL as 0. As in C,
nothing checks an array's dtype, size or strides.
"""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np

from cyloss import _cpu
from cyloss._api.config import get_include
from cyloss._host.c_functions import functions
from cyloss._plan.dlpack import capsule_address

_HEADER = Path(get_include(), "cyloss.h").read_text("utf-8")
_DTYPES = {"size_t": "uintp", "int": "intc", "int64_t": "i8", "double": "f8", "const void": "uintp"}
_FIELDS = re.findall(rf"^    ({'|'.join(_DTYPES)}) \*?(\w+);", _HEADER, re.M)
_OPTIONS = np.dtype([(name, _DTYPES[kind]) for kind, name in _FIELDS], align=True)


def default_options(**fields: float) -> np.ndarray:
    """Return the C struct of options, as a structured array of one element.

    Parameters
    ----------
    **fields
        The fields that differ from their defaults. Give an array as its address,
        `array.ctypes.data`, and keep that array alive.
    """
    options = np.frombuffer(_cpu._default_options(), _OPTIONS).copy()
    for name, value in fields.items():
        if np.ndim(value):
            raise TypeError(f"{name} is an array; pass its address, `array.ctypes.data`")
        options[name] = value
    return options


def _bind(name: str, result: Any, parameters: list[str]) -> Any:
    kinds = {"int": ctypes.c_int, "Py_ssize_t": ctypes.c_ssize_t}  # the rest are pointers
    types = [kinds.get(each.split()[0], ctypes.c_void_p) for each in parameters]
    return ctypes.CFUNCTYPE(result, *types)(capsule_address(_cpu.__pyx_capi__[name]))


_NAMES = {
    **{name: int(value) for name, value in re.findall(r"CYLOSS_(\w+) = (\d+)", _HEADER)},
    **{name: _bind(name, ctypes.c_int, parameters) for name, parameters, _ in functions()},
    "status_message": _bind("status_message", ctypes.c_char_p, ["int status"]),
}
__all__ = ["default_options", *_NAMES]


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _NAMES[name]


def __dir__() -> list[str]:
    return __all__
