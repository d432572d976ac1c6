"""Brings arrays on the GPU into the form that the kernels read: dense, and in few dtypes.

An array that is in that form already is used where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from cyloss.cuda._arguments import Conversion, Dtype
from cyloss.cuda._program import Draft
from cyloss.cuda._tiling import THREADS, divide_up

LABEL_DTYPES = {Dtype.INT64, Dtype.UINT64, Dtype.INT32, Dtype.UINT8, Dtype.BOOL}


class Strided(NamedTuple):
    """Device memory, with its axes in the prediction's memory order."""

    address: int
    code: int
    itemsize: int
    strides: list[int]


def dense_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [
        itemsize * math.prod(shape[axis + 1 :]) if length > 1 else 0
        for axis, length in enumerate(shape)
    ]


def is_dense(array: Strided, shape: Sequence[int]) -> bool:
    return array.strides == dense_strides(shape, array.itemsize)


def _merged_axes(shape: Sequence[int], *arrays: Strided) -> list[list[int]]:
    """The length and each array's stride, fastest first, of as few axes as will do."""
    axes: list[list[int]] = []
    for length, *strides in reversed(list(zip(shape, *(array.strides for array in arrays)))):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= length
        elif length > 1:
            axes.append([length, *strides])
    return axes


def rows_of(array: Strided, shape: Sequence[int], axis: int) -> tuple[int, int, int] | None:
    """The fields of `Rows`, if its classes are contiguous and the rest takes two axes at most."""
    if math.prod(shape[axis + 1 :]) != 1 or array.strides[axis] != array.itemsize:
        return None
    axes = _merged_axes(shape[:axis], array) or [[1, 0]]
    if len(axes) > 2:
        return None
    pitch, slab_pitch = axes[0][1] // array.itemsize, axes[-1][1] // array.itemsize
    return pitch, axes[0][0] if len(axes) == 2 else 0, slab_pitch


class Packer:
    """Adds the copies that this takes to a draft."""

    def __init__(self, draft: Draft, not_a_label: int) -> None:
        self._draft, self._not_a_label = draft, not_a_label

    def new(self, shape: Sequence[int], code: int, itemsize: int) -> Strided:
        address = self._draft.scratch(math.prod(shape) * itemsize)
        return Strided(address, code, itemsize, dense_strides(shape, itemsize))

    def copy(
        self,
        source: Strided,
        target: Strided,
        shape: Sequence[int],
        conversion: int = Conversion.AS_IT_IS,
        only_if_done: int = 0,
    ) -> None:
        draft, axes, count = self._draft, _merged_axes(shape, source, target), math.prod(shape)
        argument = draft.structs.Copy(
            source.address, target.address, only_if_done, count, len(axes), source.code,
            source.itemsize, conversion, self._not_a_label, *zip(*axes),
        )  # fmt: skip
        draft.launch("operands.cu", "copy", argument, draft.blocks(divide_up(count, THREADS)))

    def packed(
        self, source: Strided, shape: Sequence[int], codes: Collection[int], conversion: int
    ) -> Strided:
        """Dense in `shape`, and converted unless its dtype is among `codes`."""
        if source.code in codes:
            if is_dense(source, shape):
                return source
            target, conversion = self.new(shape, source.code, source.itemsize), Conversion.AS_IT_IS
        elif conversion == Conversion.TO_LABEL:
            target = self.new(shape, Dtype.INT64, 8)
        else:
            target = self.new(shape, self._draft.real, self._draft.real_size)
        self.copy(source, target, shape, conversion)
        return target

    def operand(
        self, source: Strided | None, walked: Sequence[int], conversion: int, whole: bool = False
    ) -> Any:
        """Unless `whole`, a broadcast over leading and trailing axes is left to the kernel."""
        draft = self._draft
        if source is None:
            return draft.structs.Operand()
        varying = [axis for axis, stride in enumerate(source.strides) if stride or whole]
        first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
        shape = [length if first <= axis < last else 1 for axis, length in enumerate(walked)]
        numbers = {draft.code, draft.real, Dtype.UINT8, Dtype.BOOL}
        codes = LABEL_DTYPES if conversion == Conversion.TO_LABEL else numbers
        source = self.packed(source, shape, codes, conversion)
        period = math.prod(shape) if math.prod(walked[:first]) > 1 else 0
        return draft.structs.Operand(source.address, math.prod(walked[last:]), period, source.code)
