"""Device memory that may be dropped anywhere: in any thread, with no context, or at exit."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

from cyloss.cuda._context import Context, pycuda

KEPT_SHARE = 1 / 8  # of the device's memory, at most, waits for reuse
KEPT_BLOCKS = 32


class Pool:
    """Keeps freed blocks, since allocating and freeing cost the driver more than a small loss."""

    def __init__(self, context: Context, memory: int) -> None:
        self._context, self._memory, self._process = context, memory, os.getpid()
        self._free: list[tuple[int, Any]] = []  # sizes and blocks, oldest first
        self._lock = threading.RLock()  # a collection can free a buffer during any call here

    def allocate(self, size: int) -> Buffer:
        """The context must be active."""
        with self._lock:
            for kept in self._free[::-1]:
                if kept[0] == size and kept in self._free:
                    self._free.remove(kept)
                    return Buffer(self, *kept)
        try:
            return Buffer(self, size, pycuda.mem_alloc(size))
        except pycuda.MemoryError:
            if not self._free:
                raise MemoryError(
                    f"cuda:{self._context.index} is out of memory: could not allocate {size:,} "
                    "bytes. Free other arrays, pass out=, or use a smaller batch"
                ) from None
        self._trim(0)
        return self.allocate(size)

    def give_back(self, size: int, block: Any) -> None:
        self._free.append((size, block))
        # At exit or in a forked child, the driver must be left alone.
        if sys.is_finalizing() or os.getpid() != self._process:
            return
        if self._context.is_known_alive():
            self._trim(self._memory * KEPT_SHARE)

    def _trim(self, limit: float) -> None:
        with self._lock:
            while len(self._free) > KEPT_BLOCKS or sum(size for size, _ in self._free) > limit:
                _, block = self._free.pop(0)
                with self._context.active():
                    block.free()


class Buffer(pycuda.PointerHolderBase):  # type: ignore[name-defined]
    def __init__(self, pool: Pool, size: int, block: Any) -> None:
        super().__init__()
        self._pool, self._size, self._block = pool, size, block

    def get_pointer(self) -> int:
        return int(self._block)

    __int__ = __index__ = get_pointer

    def __del__(self) -> None:
        self._pool.give_back(self._size, self._block)
