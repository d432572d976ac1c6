"""A CUDA driver that runs kernels on the CPU and checks their memory accesses. See README.md."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys

from . import cache, host_build, toolkit

_DRIVER_VARIABLE = "STANDIN_DRIVER"
# The members of `Counts` in driver/api.h.
_HOLD_UPS = "waits", "copies_to_host", "copies_to_device", "allocations", "frees"
_COUNTED = *_HOLD_UPS, "launches", "pointer_queries", "context_pushes", "bytes_read"

_LAUNCHER = """#!{python}
import sys

sys.dont_write_bytecode = True
sys.path.insert(0, {parent!r})
from standin.nvcc import main

main(sys.argv[1:])
"""


def activate():
    """Put the stand-in under this process and its children. Call it before importing PyCUDA."""
    if not is_active():
        os.environ.update(_environment())
    _library()  # PyCUDA then finds it among the loaded libraries, by its name.


def is_active():
    return _DRIVER_VARIABLE in os.environ


@contextlib.contextmanager
def free_memory(size, device=0):
    """Leave a device only `size` more bytes."""
    previous = _library().standin_set_free_memory(device, size)
    try:
        yield
    finally:
        _library().standin_set_free_memory(device, previous)


@contextlib.contextmanager
def running_backwards():
    """Run blocks, warps and lanes in the opposite order."""
    _library().standin_run_backwards(True)
    try:
        yield
    finally:
        _library().standin_run_backwards(False)


@contextlib.contextmanager
def counting(*wanted):
    """Gives a dict, which afterwards says how often each of the `wanted` calls was made, if at all.

    By default those are the calls that hold the host up.
    """
    before, after = ((ctypes.c_long * len(_COUNTED))() for _ in range(2))
    made, wanted = {}, wanted or _HOLD_UPS
    _library().standin_get_counts(before)
    yield made
    _library().standin_get_counts(after)
    counts = {name: b - a for name, a, b in zip(_COUNTED, before, after)}
    made.update({name: counts[name] for name in wanted if counts[name]})


@contextlib.contextmanager
def adopting(address, size):
    """Let host memory pass for device memory, of the context that is current on entry."""
    _library().standin_adopt(ctypes.c_size_t(address), ctypes.c_size_t(size))
    try:
        yield
    finally:
        _library().standin_adopt(ctypes.c_size_t(address), ctypes.c_size_t(0))


def watch(address, size):
    """Choose the memory whose reads by kernels `counting` adds up, as "bytes_read"."""
    _library().standin_watch(ctypes.c_size_t(address), ctypes.c_size_t(size))


def forget_faults():
    """Make the primary contexts usable again, so that one fault fails one test."""
    _library().standin_forget_faults()


@functools.cache
def _library():
    library = ctypes.CDLL(os.environ[_DRIVER_VARIABLE])
    library.standin_set_free_memory.argtypes = [ctypes.c_int, ctypes.c_size_t]
    library.standin_set_free_memory.restype = ctypes.c_size_t
    return library


def _environment():
    try:
        driver = host_build.driver()
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"the stand-in driver does not build:\n{error.output}") from None
    launcher = _LAUNCHER.format(python=sys.executable, parent=str(host_build.HERE.parent))

    def write_launcher(folder):
        (folder / "nvcc").write_text(launcher)
        (folder / "nvcc").chmod(0o755)

    programs = cache.entry("programs", cache.digest(launcher), write_launcher)
    return {
        _DRIVER_VARIABLE: str(driver),
        cache.ROOT_VARIABLE: str(cache.root()),
        toolkit.ROOT_VARIABLE: str(toolkit.root()),
        "PATH": _prepend(programs, "PATH"),
        "LD_LIBRARY_PATH": _prepend(driver.parent, "LD_LIBRARY_PATH"),
        "CYLOSS_CACHE_DIR": str(cache.root() / "kernel-caches" / "cyloss"),
        "PYCUDA_CACHE_DIR": str(cache.entry("kernel-caches", "pycuda", lambda folder: None)),
    }


def _prepend(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
