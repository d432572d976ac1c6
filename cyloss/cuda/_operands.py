"""Brings device arrays into the form that the kernels read: dense, and in one of a few dtypes.

An array that already has that form is used in place.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from cyloss.cuda._arguments import Conversion, Dtype
from cyloss.cuda._program import Program
from cyloss.cuda._tiling import THREADS, divide_up

LABEL_DTYPES = {Dtype.INT64, Dtype.UINT64, Dtype.INT32, Dtype.UINT8, Dtype.BOOL}


class Strided(NamedTuple):
    """A device array's address, dtype and byte strides, in the prediction's memory order."""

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
    """Merge the axes that all the arrays allow. Return [length, *strides] lists, fastest first."""
    axes: list[list[int]] = []
    for length, *strides in reversed(list(zip(shape, *(array.strides for array in arrays)))):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= length
        elif length > 1:
            axes.append([length, *strides])
    return axes


def rows_of(array: Strided, shape: Sequence[int], axis: int) -> tuple[int, int, int] | None:
    """Return the fields of `Rows` for contiguous rows along at most two axes, or else None."""
    if math.prod(shape[axis + 1 :]) != 1 or array.strides[axis] != array.itemsize:
        return None
    axes = _merged_axes(shape[:axis], array) or [[1, 0]]
    if len(axes) > 2:
        return None
    pitch, slab_pitch = axes[0][1] // array.itemsize, axes[-1][1] // array.itemsize
    return pitch, axes[0][0] if len(axes) == 2 else 0, slab_pitch


class Copier:
    """Adds launches of the `copy` kernel to a program, along with the scratch memory they fill."""

    def __init__(self, program: Program, not_a_label: int) -> None:
        self._program, self._not_a_label = program, not_a_label

    def new(self, shape: Sequence[int], code: int, itemsize: int) -> Strided:
        address = self._program.scratch(math.prod(shape) * itemsize)
        return Strided(address, code, itemsize, dense_strides(shape, itemsize))

    def copy(
        self,
        source: Strided,
        target: Strided,
        shape: Sequence[int],
        conversion: int = Conversion.AS_IT_IS,
        skip_if_failed: int = 0,
    ) -> None:
        program, axes, count = self._program, _merged_axes(shape, source, target), math.prod(shape)
        argument = program.structs.Copy(
            source.address, target.address, skip_if_failed, count, len(axes), source.code,
            source.itemsize, conversion, self._not_a_label, *zip(*axes),
        )  # fmt: skip
        program.launch("operands.cu", "copy", argument, program.blocks(divide_up(count, THREADS)))

    def as_dense(
        self, source: Strided, shape: Sequence[int], codes: Collection[int], conversion: int
    ) -> Strided:
        """Return `source` or a copy that is dense, converted unless its dtype is in `codes`."""
        if source.code in codes:
            if is_dense(source, shape):
                return source
            target, conversion = self.new(shape, source.code, source.itemsize), Conversion.AS_IT_IS
        elif conversion == Conversion.TO_LABEL:
            target = self.new(shape, Dtype.INT64, 8)
        else:
            target = self.new(shape, self._program.real, self._program.real_size)
        self.copy(source, target, shape, conversion)
        return target

    def operand(
        self,
        source: Strided | None,
        full_shape: Sequence[int],
        conversion: int,
        expand: bool = False,
        more_codes: Collection[int] = (),
    ) -> Any:
        """Return the `Operand` struct for an input that is broadcast to `full_shape`.

        The kernel does the broadcast over leading and trailing axes, unless `expand` is set.
        `more_codes` are dtypes that the kernel can read besides the usual ones.
        """
        program = self._program
        if source is None:
            return program.structs.Operand()
        varying = [axis for axis, stride in enumerate(source.strides) if stride or expand]
        first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
        shape = [length if first <= axis < last else 1 for axis, length in enumerate(full_shape)]
        numbers = {program.code, program.real, Dtype.UINT8, Dtype.BOOL, *more_codes}
        codes = LABEL_DTYPES if conversion == Conversion.TO_LABEL else numbers
        source = self.as_dense(source, shape, codes, conversion)
        period = math.prod(shape) if math.prod(full_shape[:first]) > 1 else 0
        return program.structs.Operand(
            source.address, math.prod(full_shape[last:]), period, source.code
        )
