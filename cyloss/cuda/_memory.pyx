"""A pool of device memory. Blocks may be dropped on any thread, with no context, or at exit.

A `stream` here is the handle of the stream that will use a block, or 0 for a call that waits.
"""
cimport cython

from cyloss.cuda._context cimport PER_THREAD_STREAM, Context, is_capturing

import sys
import threading

from cyloss.cuda import _driver

# The limits on what is kept for reuse.
KEPT_SHARE = 0.125  # of the device's memory
KEPT_BLOCKS = 32

cdef enum:
    SMALLEST_BLOCK = 512

# How long a free block is kept, shortest first.
cdef enum Life:
    WITHIN_LIMITS
    UNTIL_MEMORY_RUNS_OUT  # a stream's scratch memory, since freeing would stall the stream
    UNTIL_EMPTIED  # a graph's memory, which a replay may use at any time

cdef object is_finalizing = sys.is_finalizing  # the module's own names are cleared at exit


def rounded(size_t size):
    """Rounds a size up, by under an eighth or to 512 bytes, so that similar sizes share blocks."""
    cdef size_t step = SMALLEST_BLOCK
    while 16 * step <= size:
        step *= 2
    return (size + step - 1) // step * step


def owner_of(size_t stream):
    """Who may reuse a block that was used on this stream. That is safe, as it runs in order."""
    return (threading.get_ident(),) if stream == PER_THREAD_STREAM else stream


def life_of(size_t stream, bint is_scratch):
    if stream and is_capturing(stream):
        return UNTIL_EMPTIED
    return UNTIL_MEMORY_RUNS_OUT if stream and is_scratch else WITHIN_LIMITS


@cython.no_gc
cdef class Block:
    """Device memory, which goes back to its pool when it is dropped."""

    cdef readonly object address
    cdef Pool pool
    cdef tuple key  # its size, owner and life, which a request must match to reuse it

    def __dealloc__(self):
        if self.pool is not None and not is_finalizing():
            self.pool.give_back(self.key, self.address)


class Buffer(int):
    """An address that keeps its `block` alive. PyCUDA takes it for an array's memory."""


@cython.final
cdef class Pool:
    """Keeps freed blocks, since allocating and freeing cost the driver more than a small loss.

    Other threads, and garbage collection, may enter it whenever it runs Python code.
    """

    cdef readonly Context context
    cdef dict free  # lists of addresses by key, least recently returned first
    cdef Py_ssize_t blocks, size, limit  # the totals of those that are kept within the limits

    def __init__(self, context, memory):
        self.context, self.free, self.limit = context, {}, int(memory * KEPT_SHARE)

    def __call__(self, size, stream=0):
        """Returns a `Buffer` for an array. So a pool is what PyCUDA calls an allocator."""
        block = self.take(size, stream, False)
        buffer = Buffer(block.address)
        buffer.block = block
        return buffer

    cpdef Block take(self, size, stream, bint is_scratch):
        cdef Life life = life_of(stream, is_scratch)
        cdef Block block = Block.__new__(Block)
        block.key = key = rounded(size), owner_of(stream), life
        if life != UNTIL_EMPTIED:
            block.address = self.pop_free(key)
        if block.address is None:
            if stream and life == WITHIN_LIMITS and size <= SMALLEST_BLOCK:
                # A spare, so that the next call need not allocate while this call's loss is held.
                self.keep(key, self.allocate(key[0]))
            block.address = self.allocate(key[0])
        block.pool = self
        return block

    def empty(self):
        self.release(UNTIL_EMPTIED)

    cdef count(self, tuple key, int change):
        if <int>key[2] == WITHIN_LIMITS:
            self.blocks += change
            self.size += change * <Py_ssize_t>key[0]

    @cython.critical_section
    cdef pop_free(self, tuple key):
        """Removes a free block and returns its address, or returns None."""
        cdef list kept = self.free.get(key)
        if kept is None:
            return None
        self.count(key, -1)
        return kept.pop() if len(kept) > 1 else self.free.pop(key)[0]

    @cython.critical_section
    cdef keep(self, tuple key, address):
        cdef list kept = self.free.pop(key, [])
        kept.append(address)
        self.free[key] = kept
        self.count(key, 1)

    cdef give_back(self, tuple key, address):
        self.keep(key, address)
        is_over = self.blocks > <int>KEPT_BLOCKS or self.size > self.limit
        if is_over and key[2] == WITHIN_LIMITS:
            self.release(WITHIN_LIMITS, KEPT_BLOCKS, self.limit)

    cdef allocate(self, size):
        with self.context:
            address = _driver.allocate(size)
            if not address:
                self.release(UNTIL_MEMORY_RUNS_OUT)
                address = _driver.allocate(size)
        if not address:
            raise MemoryError(
                f"cuda:{self.context.index} is out of memory: could not allocate {size:,} bytes. "
                "Free other arrays, pass out=, or use a smaller batch"
            )
        return address

    cdef release(self, Life longest, blocks=-1, size=-1):
        """Frees blocks of up to this life, oldest first, until the totals are within these."""
        # The driver must not be called in a forked child, or for a destroyed context.
        if _driver.forks or not self.context.is_known_alive():
            return
        with self.context:
            for key in list(self.free):
                while key[2] <= longest and (self.blocks > blocks or self.size > size):
                    address = self.pop_free(key)
                    if address is None:
                        break
                    _driver.free(address)
