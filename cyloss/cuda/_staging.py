"""Brings a call's arrays into the form that the kernels read: on the GPU, dense, in few dtypes.

An array that is in that form already is used where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cyloss.cuda._arguments import Conversion, Dtype, structs
from cyloss.cuda._context import pycuda
from cyloss.cuda._device import Device
from cyloss.cuda._tiling import THREADS, divide_up

if TYPE_CHECKING:
    from cyloss._view import View

BLOCKS_PER_MULTIPROCESSOR = 32


class Strided(NamedTuple):
    """Device memory, with its axes in the prediction's memory order."""

    address: int
    code: int
    itemsize: int
    strides: Sequence[int]


def dense_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [
        itemsize * math.prod(shape[axis + 1 :]) if length > 1 else 0
        for axis, length in enumerate(shape)
    ]


def _stored_shape(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [length if stride else min(length, 1) for length, stride in zip(shape, strides)]


def _as_double(array: Any, conversion: int) -> Any:
    """GPUs have no long double. A value that only rounding would make valid becomes NaN."""
    with np.errstate(over="ignore"):
        rounded = array.astype(np.float64)
    if conversion == Conversion.TO_LABEL:
        rounded[rounded != array] = np.nan
    if conversion >= Conversion.TO_NONNEGATIVE:
        rounded[array < 0] = np.nan
    if conversion == Conversion.TO_UNIT_INTERVAL:
        rounded[array > 1] = np.nan
    return rounded


def _bytes_of(array: Any) -> Any:
    """A contiguous array's memory, in a form that PyCUDA takes whatever the dtype."""
    return array.reshape(-1).view(np.uint8)


class Staging:
    """One call's temporaries. The context must be active."""

    def __init__(self, device: Device, code: int, order: Sequence[int]) -> None:
        self.device, self.order = device, order
        self.code = code  # what the kernels are compiled for
        self.real = Dtype.FLOAT64 if code == Dtype.FLOAT64 else Dtype.FLOAT32
        self.real_size = 8 if code == Dtype.FLOAT64 else 4
        self.structs = structs(code == Dtype.FLOAT64)
        self.not_a_label = -1
        self._buffers: list[Any] = []

    def allocate(self, size: int) -> int:
        self._buffers.append(self.device.pool.allocate(max(size, 1)))
        return int(self._buffers[-1])

    def blocks(self, wanted: int) -> int:
        """For a kernel that loops over its grid: enough to balance, and few partial sums."""
        return max(1, min(wanted, BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors))

    def ordered(self, per_axis: Sequence[int]) -> list[int]:
        return [per_axis[axis] for axis in self.order]

    def upload(self, array: Any) -> int:
        address = self.allocate(array.nbytes)
        if array.size:
            pycuda.memcpy_htod(address, _bytes_of(np.ascontiguousarray(array)))
        return address

    def strided(self, view: View, conversion: int = Conversion.AS_IT_IS) -> Strided:
        """A host array is copied over, without the repeats of a broadcast."""
        strides = self.ordered(view.strides)
        if view.on_device:
            return Strided(view.address, view.code, view.dtype.itemsize, strides)
        array, code = view.array.reshape(view.shape).transpose(self.order), view.code
        array = array[(..., *map(slice, _stored_shape(array.shape, strides)))]
        if code == Dtype.LONGDOUBLE:
            array, code = _as_double(array, conversion), Dtype.FLOAT64
        strides = dense_strides(array.shape, array.itemsize)
        return Strided(self.upload(array), code, array.itemsize, strides)

    def new(self, shape: Sequence[int], code: int, itemsize: int) -> Strided:
        address = self.allocate(math.prod(shape) * itemsize)
        return Strided(address, code, itemsize, dense_strides(shape, itemsize))

    def copy(
        self,
        source: Strided,
        target: Strided,
        shape: Sequence[int],
        conversion: int = Conversion.AS_IT_IS,
    ) -> None:
        axes: list[list[int]] = []  # length and both strides, fastest first
        for length, *strides in reversed(list(zip(shape, source.strides, target.strides))):
            if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
                axes[-1][0] *= length
            elif length > 1:
                axes.append([length, *strides])
        count = math.prod(shape)
        argument = self.structs.Copy(
            source.address, target.address, count, len(axes), source.code, source.itemsize,
            conversion, self.not_a_label, *zip(*axes),
        )  # fmt: skip
        blocks = self.blocks(divide_up(count, THREADS))
        self.device.launch("operands.cu", "copy", self.code, argument, blocks, THREADS)

    def packed(
        self, source: Strided, shape: Sequence[int], codes: Collection[int], conversion: int
    ) -> Strided:
        """Dense in `shape`, and converted unless its dtype is among `codes`."""
        if source.code in codes:
            if list(source.strides) == dense_strides(shape, source.itemsize):
                return source
            target, conversion = self.new(shape, source.code, source.itemsize), Conversion.AS_IT_IS
        elif conversion == Conversion.TO_LABEL:
            target = self.new(shape, Dtype.INT64, 8)
        else:
            target = self.new(shape, self.real, self.real_size)
        self.copy(source, target, shape, conversion)
        return target

    def operand(
        self, view: View | None, walked: Sequence[int], conversion: int, whole: bool = False
    ) -> Any:
        """Unless `whole`, a broadcast over leading and trailing axes is left to the kernel."""
        if view is None:
            return self.structs.Operand()
        source = self.strided(view, conversion)
        varying = [axis for axis, stride in enumerate(source.strides) if stride or whole]
        first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
        shape = [length if first <= axis < last else 1 for axis, length in enumerate(walked)]
        if conversion == Conversion.TO_LABEL:
            codes = {Dtype.INT64, Dtype.UINT64, Dtype.INT32, Dtype.UINT8, Dtype.BOOL}
        else:
            codes = {Dtype(self.code), self.real, Dtype.UINT8, Dtype.BOOL}
        source = self.packed(source, shape, codes, conversion)
        period = math.prod(shape) if math.prod(walked[:first]) > 1 else 0
        return self.structs.Operand(source.address, source.code, math.prod(walked[last:]), period)

    def output(self, view: View) -> Strided:
        """Where the kernels write it; `deliver` takes it from there."""
        shape, itemsize = self.ordered(view.shape), view.dtype.itemsize
        if view.on_device and self.ordered(view.strides) == dense_strides(shape, itemsize):
            return self.strided(view)
        return self.new(shape, view.code, itemsize)

    def deliver(self, written: Strided, view: View) -> None:
        shape = self.ordered(view.shape)
        if 0 in shape:
            return
        if view.on_device:
            if written.address != view.address:
                self.copy(written, self.strided(view), shape)
            return
        array = view.array.reshape(view.shape).transpose(self.order)
        landing = array if array.flags.c_contiguous else np.empty(shape, array.dtype)
        pycuda.memcpy_dtoh(_bytes_of(landing), written.address)
        if landing is not array:
            array[...] = landing

    def download(self, view: View) -> Any:
        """A host array of the view's values. bfloat16, which NumPy may not know, is widened."""
        if not view.on_device:
            return view.array.reshape(view.shape)
        source = self.strided(view)
        shape = _stored_shape(self.ordered(view.shape), source.strides)
        is_bfloat16 = view.code == Dtype.BFLOAT16
        array = np.empty(shape, np.uint16 if is_bfloat16 else view.dtype)
        if array.size:
            source = self.packed(source, shape, [view.code], Conversion.AS_IT_IS)
            pycuda.memcpy_dtoh(_bytes_of(array), source.address)
        if is_bfloat16:
            array = np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return np.broadcast_to(array.transpose(np.argsort(self.order)), view.shape)
