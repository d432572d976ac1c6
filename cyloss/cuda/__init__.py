"""The GPU backend. Importing this loads neither PyCUDA nor the driver."""

from __future__ import annotations

import sys

__all__ = ["empty_cache", "is_available"]


def _devices() -> list[str]:
    """The GPUs' names. If calls could not run on them, the RuntimeError says why."""
    from cyloss.cuda import _compiler, _driver

    pycuda = _driver.pycuda_driver()
    _compiler.find_nvcc()
    return [pycuda.Device(index).name() for index in range(pycuda.Device.count())]


def is_available() -> bool:
    """Whether PyCUDA, NVIDIA's driver, a GPU and nvcc are all there. `show_config` says why not."""
    try:
        _devices()
    except RuntimeError:
        return False
    return True


def empty_cache() -> None:
    """Give the memory that is kept for reuse back to the driver.

    A CUDA graph that captured a call must not be replayed afterwards.
    """
    devices = sys.modules.get("cyloss.cuda._device")  # there is none before the first call
    if devices:
        devices.empty_pools()


def _describe() -> str:
    try:
        return ", ".join(f"cuda:{index} {name}" for index, name in enumerate(_devices()))
    except RuntimeError as error:
        return f"unavailable ({error})"
