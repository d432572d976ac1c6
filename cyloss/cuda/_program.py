"""A call's kernel launches, recorded once and replayed on any arrays of the same layout.

A recorded argument has blanks for its pointers and numeric options, which `_execute` fills in.
"""

from __future__ import annotations

import ctypes
from array import array
from typing import Any, NamedTuple

from cyloss.cuda._arguments import Dtype, Status, leaves, structs
from cyloss.cuda._device import Device
from cyloss.cuda._driver import call, copy_to_host
from cyloss.cuda._tiling import divide_up

BLOCKS_PER_MULTIPROCESSOR = 16
SCRATCH_ALIGNMENT = 256
SLOT_SHIFT = 48  # a placeholder has its slot above this bit, and an offset below
_NUMBERS = {"scales", "divisor", "k"}  # the members of `Problem` that hold the numeric options


def placeholder_address(slot: int) -> int:
    """Return the address that stands for array `slot`. The scratch memory follows the arrays."""
    return (slot + 1) << SLOT_SHIFT


class Launch(NamedTuple):
    kernel: int
    blocks: int
    shared_bytes: int
    argument: bytes
    blanks: bytes  # three ints each: its offset, its slot, and a number's size or 0 for a pointer


class Program:
    """The launches of a call, and the one block of scratch memory that they share."""

    def __init__(
        self, device: Device, code: int, arrays: int, number_slots: dict[str, Any], may_load: bool
    ) -> None:
        self.device, self._number_slots, self._may_load = device, number_slots, may_load
        self.code = min(code, Dtype.FLOAT64)  # the dtype that the kernels are compiled for
        self.real = max(self.code, Dtype.FLOAT32)
        self.real_size = 8 if self.real == Dtype.FLOAT64 else 4
        self.structs = structs(self.real == Dtype.FLOAT64)
        self.launches: list[Launch] = []
        self._scratch_address, self.scratch_bytes = placeholder_address(arrays), 0
        self.has_call_state = False  # whether the scratch memory begins with a `CallState`

    def scratch(self, size: int) -> int:
        """Reserve scratch memory, and return its placeholder address."""
        start = divide_up(self.scratch_bytes, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        self.scratch_bytes = start + max(size, 1)
        return self._scratch_address + start

    def blocks(self, wanted: int) -> int:
        """Limit a grid to enough blocks to balance the load, which keeps the partial sums few."""
        return max(1, min(wanted, BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors))

    def new_partials(self, blocks: int) -> int:
        return self.scratch(blocks * ctypes.sizeof(self.structs.Partial))

    def launch(
        self, source: str, name: str, argument: Any, blocks: int = 1, shared_bytes: int = 0
    ) -> None:
        """Record a launch, with its argument as it is now."""
        kernel = self.device.kernel(source, name, self.code, self._may_load)
        recorded, blanks, cap = bytearray(argument), array("i"), iter(self._number_slots["cap"])
        words = memoryview(recorded).cast("Q")
        for path, offset, member_type in leaves(argument.__class__):
            if _NUMBERS.intersection(path[:-1]):
                slot = next(cap) if "cap" in path else self._number_slots[path[-1]]
                blanks.extend([offset, int(slot), ctypes.sizeof(member_type)])
            elif member_type is ctypes.c_uint64 and words[offset // 8]:
                slot, words[offset // 8] = divmod(words[offset // 8], 1 << SLOT_SHIFT)
                blanks.extend([offset, slot - 1, 0])
        self.launches.append(Launch(kernel, blocks, shared_bytes, bytes(recorded), bytes(blanks)))

    def outcome(self, scratch: Any) -> tuple[float, bool]:
        """Wait for a run without a stream. Return its reduced loss, and whether input was bad."""
        state = self.structs.CallState()
        if self.has_call_state:
            copy_to_host(ctypes.byref(state), scratch.address, ctypes.sizeof(state))
        else:
            call("cuCtxSynchronize")
        return state.loss, state.status == Status.BAD_INPUT
