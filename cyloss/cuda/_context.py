"""A wrapper that makes a CUDA context current only while cyloss uses it."""

from __future__ import annotations

from typing import Any

from cyloss.cuda._driver import pycuda_driver

pycuda = pycuda_driver()


class Context:
    """The caller's context `own`, or else the GPU's primary one, which PyTorch and CuPy use."""

    def __init__(self, index: int, own: Any = None) -> None:
        self.index, self._is_primary = index, own is None
        self._context = own or pycuda.Device(index).retain_primary_context()
        self.handle = self._context.handle

    def is_known_alive(self) -> bool:
        """Whether the context surely exists. A caller's may be destroyed unless it is current."""
        if self._is_primary:
            return True
        current = pycuda.Context.get_current()
        return current is not None and current == self._context

    def __enter__(self) -> None:
        # Each use pushes and pops, because PyCUDA aborts if a thread exits with a context pushed.
        self._context.push()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._context.pop()
        if isinstance(error, pycuda.Error):
            raise RuntimeError(f"CUDA failed on cuda:{self.index}: {error}") from error
