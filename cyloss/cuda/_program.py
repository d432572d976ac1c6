"""A call's kernel launches, recorded once and replayed on any arrays of the same layout.

The recorded arguments hold placeholders for pointers and for the numeric options, and each run
substitutes the real ones.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from cyloss.cuda._arguments import Dtype, pointer_offsets, structs
from cyloss.cuda._device import Device

BLOCKS_PER_MULTIPROCESSOR = 16
SLOT_SHIFT = 48  # a placeholder keeps its slot number above this bit; slot 0 is the null pointer


def placeholder_address(index: int) -> int:
    """Return the placeholder for array `index`. Scratch blocks are numbered after the arrays."""
    return (index + 1) << SLOT_SHIFT


class ProgramBuilder:
    """Records launches, and the scratch memory that they need."""

    def __init__(self, device: Device, code: int, array_count: int, is_capturing: bool) -> None:
        self.device, self.array_count, self._is_capturing = device, array_count, is_capturing
        self.code = code  # the dtype that the kernels are compiled for
        self.real = Dtype.FLOAT64 if code == Dtype.FLOAT64 else Dtype.FLOAT32
        self.real_size = 8 if code == Dtype.FLOAT64 else 4
        self.structs = structs(code == Dtype.FLOAT64)
        self.scratch_sizes: list[int] = []
        self.launches: list[tuple[Any, ...]] = []
        self.arguments = bytearray()
        self.pointers: list[int] = []  # as indices of the arguments' 8-byte words
        self.numbers: list[range] = []  # likewise

    def scratch(self, size: int) -> int:
        """Reserve scratch memory, and return its placeholder address."""
        self.scratch_sizes.append(max(size, 1))
        return placeholder_address(self.array_count + len(self.scratch_sizes) - 1)

    def blocks(self, wanted: int) -> int:
        """Limit a grid to enough blocks to balance the load, which keeps the partial sums few."""
        return max(1, min(wanted, BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors))

    def new_partials(self, problem: Any, wanted_blocks: int) -> int:
        """Reserve a partial sum for each block of a launch, and return the number of blocks."""
        blocks = self.blocks(wanted_blocks)
        problem.partials = self.scratch(blocks * ctypes.sizeof(self.structs.Partial))
        return blocks

    def launch(
        self,
        source: str,
        name: str,
        argument: ctypes.Structure,
        blocks: int = 1,
        shared_bytes: int = 0,
    ) -> None:
        """Record a launch. If the argument has a `Problem`, that must be its first member."""
        start, size = len(self.arguments), ctypes.sizeof(argument)
        kernel = self.device.kernel(source, name, self.code, size, may_load=not self._is_capturing)
        self.launches.append((kernel, slice(start, start + size), blocks, shared_bytes))
        self.arguments += bytes(argument)
        self.pointers += [(start + offset) // 8 for offset in pointer_offsets(type(argument))]
        problem = self.structs.Problem
        if isinstance(getattr(argument, "p", argument), problem):
            first, end = start + problem.scales.offset, start + ctypes.sizeof(problem)
            self.numbers.append(range(first // 8, end // 8))


class Program:
    def __init__(self, builder: ProgramBuilder) -> None:
        self.scratch_sizes, self._launches = builder.scratch_sizes, builder.launches
        self._words = np.frombuffer(builder.arguments, np.int64)
        self._slots = np.zeros(len(self._words), np.intp)
        self._slots[builder.pointers] = self._words[builder.pointers] >> SLOT_SHIFT
        for words in builder.numbers:
            self._slots[words] = range(-len(words), 0)
        self._words[self._slots != 0] = 0

    def run(self, addresses: Sequence[int], numbers: Sequence[int], stream: int | None) -> None:
        """Launch the kernels in the current context. `addresses` lists arrays, then scratch."""
        substitutes = np.array([0, *addresses, *numbers], np.int64)
        arguments = (self._words + substitutes[self._slots]).tobytes()
        for kernel, part, blocks, shared_bytes in self._launches:
            kernel.launch(arguments[part], blocks, shared_bytes, stream)
