"""Loads the CPU backend, with OpenMP configured so that idle threads soon give up their cores.

By default a waiting GNU OpenMP thread spins for milliseconds. That takes a core from BLAS between
two losses, and if both threads share a core it stalls every call for whole time slices. The
runtime reads its setting once, as it loads, so the environment is put back afterwards.

PyTorch is faster with the long spin, and takes whichever copy of the runtime was loaded first. So
`cyloss.torch` makes sure that PyTorch loads the copy that it ships with.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import sys
from types import FrameType

_SPINS = "2000"  # about 50 microseconds: threads stay awake through a loop of calls


def _is_being_imported(name: str) -> bool:
    """Whether an import of the module `name` is what is now loading cyloss."""
    frame: FrameType | None = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "_find_and_load" and frame.f_locals.get("name") == name
    ):
        frame = frame.f_back
    return frame is not None


def load_pytorchs_runtime() -> None:
    """Gives PyTorch its own OpenMP runtime, where cyloss has already loaded the system's."""
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    for folder in (spec and spec.submodule_search_locations) or ():
        path = os.path.join(folder, "lib", "libgomp.so.1")
        if os.path.exists(path):
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def _share_settings_with_msvcrt() -> None:
    """Copies OpenMP's variables to msvcrt, whose separate environment MinGW's OpenMP reads."""
    for name, text in os.environ.items():
        if name.startswith(("OMP_", "GOMP_")):
            ctypes.cdll.msvcrt._wputenv(f"{name}={text}")


if sys.platform == "win32":
    _share_settings_with_msvcrt()
if _is_being_imported("cyloss.torch"):
    importlib.import_module("torch")  # one set of threads for both is faster than two
_is_ours_to_set = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
if _is_ours_to_set:
    os.environ["GOMP_SPINCOUNT"] = _SPINS
try:
    importlib.import_module("cyloss._cpu")
finally:
    if _is_ours_to_set:
        del os.environ["GOMP_SPINCOUNT"]
