"""The launches of a call, worked out once and then run on any arrays of the same layout."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from cyloss.cuda._arguments import Dtype, pointer_offsets, structs
from cyloss.cuda._device import Device

BLOCKS_PER_MULTIPROCESSOR = 16
SLOT_SHIFT = 48


def stand_in_address(index: int) -> int:
    """What a draft's arguments hold for its array of this index. Scratch follows the arrays."""
    return (index + 1) << SLOT_SHIFT


class Draft:
    """Records launches, and the scratch memory that they need."""

    def __init__(self, device: Device, code: int, arrays: int) -> None:
        self.device, self.arrays = device, arrays
        self.code = code  # what the kernels are compiled for
        self.real = Dtype.FLOAT64 if code == Dtype.FLOAT64 else Dtype.FLOAT32
        self.real_size = 8 if code == Dtype.FLOAT64 else 4
        self.structs = structs(code == Dtype.FLOAT64)
        self.scratch_sizes: list[int] = []
        self.launches: list[tuple[Any, ...]] = []
        self.arguments = bytearray()
        self.pointers: list[int] = []  # as indices of the arguments' 8-byte words

    def scratch(self, size: int) -> int:
        self.scratch_sizes.append(max(size, 1))
        return stand_in_address(self.arrays + len(self.scratch_sizes) - 1)

    def blocks(self, wanted: int) -> int:
        """For a kernel that loops over its grid: enough to balance, and few partial sums."""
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
    def __init__(self, draft: Draft) -> None:
        self.scratch_sizes, self._launches = draft.scratch_sizes, draft.launches
        self._words = np.frombuffer(draft.arguments, np.int64)
        self._slots = np.zeros(len(self._words), np.intp)
        self._slots[draft.pointers] = self._words[draft.pointers] >> SLOT_SHIFT
        self._words[draft.pointers] = 0

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        """`addresses` are those of the arrays, and then of the scratch. The context is active."""
        arguments = (self._words + np.array([0, *addresses], np.int64)[self._slots]).tobytes()
        for kernel, part, blocks, shared_bytes in self._launches:
            kernel.launch(arguments[part], blocks, shared_bytes, stream)
