"""Device memory that may be dropped anywhere: in any thread, with no context, or at exit."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from cyloss.cuda._context import Context, pycuda
from cyloss.cuda._streams import PER_THREAD_STREAM, Stream, apart_from_capture

KEPT_SHARE = 1 / 8  # of the device's memory, at most, waits for reuse
KEPT_BLOCKS = 32
SMALLEST_BLOCK = 512
_GRAPH = "graph"  # owns the blocks of a captured call, which no other call may take


def rounded(size: int) -> int:
    """Up, by under an eighth, so that batches of varying size share blocks."""
    step = max(1 << max(size.bit_length() - 4, 0), SMALLEST_BLOCK)
    return -(-size // step) * step


class Kind(NamedTuple):
    """A block is reused only for its kind. Work on one stream is in order, and so safe."""

    size: int
    owner: object  # a stream, a graph, or None for calls that wait
    is_reserved: bool  # freed only on request: a graph needs it, or a stream's call would wait


class Block(NamedTuple):
    address: int
    kind: Kind
    allocation: Any


def _kind(size: int, stream: Stream | None, is_scratch: bool) -> Kind:
    if stream is None:
        return Kind(rounded(size), None, False)
    thread = threading.get_ident() if stream.handle == PER_THREAD_STREAM else None
    return Kind(rounded(size), (stream.handle, thread), is_scratch)


class Pool:
    """Keeps freed blocks, since allocating and freeing cost the driver more than a small loss."""

    def __init__(self, context: Context, memory: int) -> None:
        self.context, self._limit, self._process = context, memory * KEPT_SHARE, os.getpid()
        self._free: dict[Kind, list[Block]] = {}  # the kinds that were returned last come last
        self._blocks = self._bytes = 0  # of those, less the reserved ones
        self._lock = threading.RLock()  # a collection can free a buffer during any call here

    def buffer(self, size: int, stream: Stream | None = None) -> Buffer:
        kind = _kind(size, stream, False)
        if stream is not None and size <= SMALLEST_BLOCK and not self._free.get(kind):
            # A spare, so that a warm-up whose loss is still held leaves one for the next call.
            self.give_back([self._allocate(kind), self._allocate(kind)])
        return Buffer(self, self._take(kind, stream))

    def take_scratch(self, sizes: list[int], stream: Stream | None) -> list[Block]:
        blocks: list[Block] = []
        try:
            for size in sizes:
                blocks.append(self._take(_kind(size, stream, True), stream))
        except MemoryError:
            self.give_back(blocks)
            raise
        return blocks

    def give_back(self, blocks: Iterable[Block]) -> None:
        with self._lock:
            for block in blocks:
                kept = self._free[block.kind] = self._free.pop(block.kind, [])
                kept.append(block)
                self._count(block.kind, 1)
            if self._blocks > KEPT_BLOCKS or self._bytes > self._limit:
                self._release(KEPT_BLOCKS, self._limit)

    def empty(self) -> None:
        with self._lock:
            self._release(-1, 0, reserved_too=True)

    def _count(self, kind: Kind, change: int) -> None:
        if not kind.is_reserved:
            self._blocks += change
            self._bytes += change * kind.size

    def _take(self, kind: Kind, stream: Stream | None) -> Block:
        with self._lock:
            kept = self._free.get(kind)
            block = kept.pop() if kept else None
            if block:
                self._count(kind, -1)
        block = block or self._allocate(kind)
        if stream and stream.is_capturing:
            return block._replace(kind=Kind(kind.size, _GRAPH, True))
        return block

    def _allocate(self, kind: Kind) -> Block:
        with self.context, apart_from_capture():
            for is_last_try in (False, True):
                try:
                    allocation = pycuda.mem_alloc(kind.size)
                    return Block(int(allocation), kind, allocation)
                except pycuda.MemoryError:
                    if not is_last_try:
                        with self._lock:
                            self._release(0, 0)
        raise MemoryError(
            f"cuda:{self.context.index} is out of memory: could not allocate {kind.size:,} "
            "bytes. Free other arrays, pass out=, or use a smaller batch"
        )

    def _release(self, blocks: int, size: float, reserved_too: bool = False) -> None:
        """Until so much is left. The driver waits for any work that still uses a block."""
        # At exit or in a forked child, the driver must be left alone.
        if sys.is_finalizing() or os.getpid() != self._process or not self.context.is_known_alive():
            return
        for kind, kept in list(self._free.items()):
            may_go = reserved_too or not kind.is_reserved
            while may_go and kept and (self._blocks > blocks or self._bytes > size):
                self._count(kind, -1)
                block = kept.pop()
                with self.context, apart_from_capture():
                    block.allocation.free()
            if not kept:
                self._free.pop(kind, None)


class Buffer(pycuda.PointerHolderBase):  # type: ignore[name-defined]
    def __init__(self, pool: Pool, block: Block) -> None:
        super().__init__()
        self._pool, self._block = pool, block

    def get_pointer(self) -> int:
        return self._block.address

    __int__ = __index__ = get_pointer

    def __del__(self) -> None:
        self._pool.give_back([self._block])
