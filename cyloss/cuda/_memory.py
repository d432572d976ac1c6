"""A pool of device memory. Buffers may be dropped on any thread, with no context, or at exit."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

from cyloss.cuda._context import Context, pycuda
from cyloss.cuda._streams import PER_THREAD_STREAM, Stream, relaxed_capture_mode

KEPT_SHARE = 1 / 8  # the largest share of the device's memory that is kept for reuse
KEPT_BLOCKS = 32
SMALLEST_BLOCK = 512
_GRAPH = "graph"  # the owner of a captured call's blocks, which no other call may take


def rounded(size: int) -> int:
    """Round a size up, by under an eighth or to 512 bytes, so that similar sizes share blocks."""
    step = max(1 << max(size.bit_length() - 4, 0), SMALLEST_BLOCK)
    return -(-size // step) * step


class BlockKey(NamedTuple):
    """What a request must match to reuse a block. Reuse on one stream is safe: it runs in order."""

    size: int
    owner: object  # a stream, a graph, or None for calls that wait
    is_reserved: bool  # beyond the limits: a graph needs it, or freeing would stall a stream


class Block(NamedTuple):
    address: int
    key: BlockKey
    allocation: Any


def _key_for(size: int, stream: Stream | None, is_scratch: bool) -> BlockKey:
    if stream is None:
        return BlockKey(rounded(size), None, False)
    thread = threading.get_ident() if stream.handle == PER_THREAD_STREAM else None
    return BlockKey(rounded(size), (stream.handle, thread), is_scratch)


class Pool:
    """Keeps freed blocks, since allocating and freeing cost the driver more than a small loss."""

    def __init__(self, context: Context, memory: int) -> None:
        self.context, self._limit, self._process = context, memory * KEPT_SHARE, os.getpid()
        self._free: dict[BlockKey, list[Block]] = {}  # least recently returned first
        self._blocks = self._bytes = 0  # totals of the free blocks that are not reserved
        self._lock = threading.RLock()  # garbage collection can re-enter through Buffer.__del__

    def buffer(self, size: int, stream: Stream | None = None) -> Buffer:
        """Return memory for an array. It goes back to the pool when the buffer is dropped."""
        key = _key_for(size, stream, False)
        if stream is not None and size <= SMALLEST_BLOCK and not self._free.get(key):
            # Allocate a spare, so that the next call need not allocate while this loss is held.
            self._keep([self._allocate(key), self._allocate(key)])
        return Buffer(self, self._take(key, stream))

    def take_scratch(self, sizes: list[int], stream: Stream | None) -> list[Block]:
        """Return a block of each size, which the caller must pass to `give_back`."""
        blocks: list[Block] = []
        try:
            for size in sizes:
                blocks.append(self._take(_key_for(size, stream, True), stream))
        except MemoryError:
            self.give_back(blocks)
            raise
        return blocks

    def _keep(self, blocks: Iterable[Block]) -> None:
        with self._lock:
            for block in blocks:
                kept = self._free[block.key] = self._free.pop(block.key, [])
                kept.append(block)
                self._count(block.key, 1)

    def give_back(self, blocks: list[Block]) -> None:
        with self._lock:
            self._keep(blocks)
            # Freeing waits for the GPU, so a stream's scratch memory must not set it off.
            is_over = self._blocks > KEPT_BLOCKS or self._bytes > self._limit
            if is_over and not all(block.key.is_reserved for block in blocks):
                self._release(KEPT_BLOCKS, self._limit, lambda key: not key.is_reserved)

    def empty(self) -> None:
        with self._lock:
            self._release(-1, 0, lambda key: True)

    def _count(self, key: BlockKey, change: int) -> None:
        if not key.is_reserved:
            self._blocks += change
            self._bytes += change * key.size

    def _take(self, key: BlockKey, stream: Stream | None) -> Block:
        with self._lock:
            kept = self._free.get(key)
            block = kept.pop() if kept else None
            if block:
                self._count(key, -1)
        block = block or self._allocate(key)
        if stream and stream.is_capturing:
            return block._replace(key=BlockKey(key.size, _GRAPH, True))
        return block

    def _allocate(self, key: BlockKey) -> Block:
        with self.context, relaxed_capture_mode():
            for is_last_try in (False, True):
                try:
                    allocation = pycuda.mem_alloc(key.size)
                    return Block(int(allocation), key, allocation)
                except pycuda.MemoryError:
                    if not is_last_try:
                        with self._lock:
                            self._release(-1, 0, lambda key: key.owner != _GRAPH)
        raise MemoryError(
            f"cuda:{self.context.index} is out of memory: could not allocate {key.size:,} "
            "bytes. Free other arrays, pass out=, or use a smaller batch"
        )

    def _release(self, blocks: int, size: float, may_free: Callable[[BlockKey], bool]) -> None:
        """Free the oldest blocks until at most `blocks` blocks and `size` bytes are kept."""
        # The driver must not be called at exit, in a forked child or for a destroyed context.
        if sys.is_finalizing() or os.getpid() != self._process or not self.context.is_known_alive():
            return
        for key, kept in list(self._free.items()):
            while may_free(key) and kept and (self._blocks > blocks or self._bytes > size):
                self._count(key, -1)
                block = kept.pop()
                with self.context, relaxed_capture_mode():
                    block.allocation.free()  # waits for any work that still uses the block
            if not kept:
                self._free.pop(key, None)


class Buffer(pycuda.PointerHolderBase):  # type: ignore[name-defined]
    """A block that PyCUDA can use as an array's memory, and that returns itself to its pool."""

    def __init__(self, pool: Pool, block: Block) -> None:
        super().__init__()
        self._pool, self._block = pool, block

    def get_pointer(self) -> int:
        return self._block.address

    __int__ = __index__ = get_pointer

    def __del__(self) -> None:
        self._pool.give_back([self._block])
