"""The GPU backend, which runs losses on NVIDIA GPUs through PyCUDA.

Importing this package loads neither PyCUDA nor the driver. To follow a call, start at `_execute`:
it gets a program of kernel launches from `_launches`, and runs the program on the call's arrays.
"""

from __future__ import annotations

import sys

__all__ = ["empty_cache", "is_available"]


def _devices() -> list[str]:
    """Return the GPUs' names, or raise a RuntimeError that says why no GPU can be used."""
    from cyloss.cuda import _compiler, _driver

    pycuda = _driver.pycuda_driver()
    _compiler.find_nvcc()
    return [pycuda.Device(index).name() for index in range(pycuda.Device.count())]


def is_available() -> bool:
    """Return whether calls can run on a GPU.

    They need PyCUDA, NVIDIA's driver, a GPU, and an nvcc that is no newer than the driver. If one
    is missing, `cyloss.show_config()` says which. This check initialises CUDA, so a process that is
    forked afterwards cannot use a GPU.
    """
    try:
        _devices()
    except RuntimeError:
        return False
    return True


def empty_cache() -> None:
    """Free the GPU memory that cyloss keeps for reuse, on every GPU.

    Results that are still in use and compiled kernels are not affected. Before the first GPU call,
    this does nothing. A CUDA graph that captured a call must not be replayed afterwards, because
    the graph's scratch memory is freed too.
    """
    devices = sys.modules.get("cyloss.cuda._device")  # not imported before the first call
    if devices:
        devices.empty_pools()


def _describe() -> str:
    """Return the text for `show_config`: the GPUs' names, or why there are none."""
    try:
        return ", ".join(f"cuda:{index} {name}" for index, name in enumerate(_devices()))
    except RuntimeError as error:
        return f"unavailable ({error})"
