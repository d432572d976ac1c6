"""A call's kernel launches, recorded once and replayed on any arrays of the same layout.

The recorded arguments hold placeholders for pointers, and each run substitutes real addresses.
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

    def __init__(self, device: Device, code: int, array_count: int) -> None:
        self.device, self.array_count = device, array_count
        self.code = code  # the dtype that the kernels are compiled for
        self.real = Dtype.FLOAT64 if code == Dtype.FLOAT64 else Dtype.FLOAT32
        self.real_size = 8 if code == Dtype.FLOAT64 else 4
        self.structs = structs(code == Dtype.FLOAT64)
        self.scratch_sizes: list[int] = []
        self.launches: list[tuple[Any, ...]] = []
        self.arguments = bytearray()
        self.pointers: list[int] = []  # as indices of the arguments' 8-byte words

    def scratch(self, size: int) -> int:
        """Reserve scratch memory, and return its placeholder address."""
        self.scratch_sizes.append(max(size, 1))
        return placeholder_address(self.array_count + len(self.scratch_sizes) - 1)

    def blocks(self, wanted: int) -> int:
        """Limit a grid to enough blocks to balance the load, which keeps the partial sums few."""
        return max(1, min(wanted, BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors))

    def launch(
        self,
        source: str,
        name: str,
        argument: ctypes.Structure,
        blocks: int = 1,
        shared_bytes: int = 0,
    ) -> None:
        start, size = len(self.arguments), ctypes.sizeof(argument)
        kernel = self.device.kernel(source, name, self.code, size)
        self.launches.append((kernel, slice(start, start + size), blocks, shared_bytes))
        self.arguments += bytes(argument)
        self.pointers += [(start + offset) // 8 for offset in pointer_offsets(type(argument))]


class Program:
    def __init__(self, builder: ProgramBuilder) -> None:
        self.scratch_sizes, self._launches = builder.scratch_sizes, builder.launches
        self._words = np.frombuffer(builder.arguments, np.int64)
        self._slots = np.zeros(len(self._words), np.intp)
        self._slots[builder.pointers] = self._words[builder.pointers] >> SLOT_SHIFT
        self._words[builder.pointers] = 0

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        """Launch the kernels in the current context. `addresses` lists arrays, then scratch."""
        arguments = (self._words + np.array([0, *addresses], np.int64)[self._slots]).tobytes()
        for kernel, part, blocks, shared_bytes in self._launches:
            kernel.launch(arguments[part], blocks, shared_bytes, stream)
