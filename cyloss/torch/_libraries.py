"""PyTorch's matrix products for the chunk loop of `_linear`, on the CPU and on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cyloss._interface import Arguments, Function, read_tensor
from cyloss._linear.library import Library
from cyloss.torch._eager import enqueue, host_arguments
from cyloss.torch._tensors import empty_on_cpu


class _Tensors(Library):
    """What both devices share. Autocast leaves the products alone, since each has an `out`."""

    least_chunk_rows = 1  # so that the memory limit holds for any number of classes

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    def astype(self, array: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
        return array.to(dtype, copy=copy)

    def is_contiguous(self, array: Tensor) -> bool:
        return array.is_contiguous()

    def zero_non_finite(self, matrix: Tensor) -> None:
        matrix.nan_to_num_(0, 0, 0)

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, bias: Any = None) -> None:
        if bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(bias, left, right, out=out)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        total.addmm_(left, right)

    def run(self, function: Function, logits: Tensor, arguments: Arguments, method: str) -> Any:
        given = {**arguments, "logits": logits}
        if "shards" in given:
            given["shards"].exchange_sums(function, given)
        out = read_tensor("out", logits) if method else None
        if logits.is_cpu:
            return function.run({**host_arguments(function, given), "out": out}, method)
        return enqueue(function, given, method, out, torch.float64)


class CpuTensors(_Tensors):
    """The layer is made of tensors. What has a value for each row stays a NumPy array."""

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return empty_on_cpu(shape, self.dtype)


class GpuTensors(_Tensors):
    is_on_host = False
    block_elements = 2**22  # for fewer launches

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        out = torch.empty((len(left), right.shape[1]), dtype=torch.float32, device=self.device)
        return torch.mm(left, right, out_dtype=torch.float32, out=out)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == self.dtype:
            super().add_product(total, left, right)
        else:  # before PyTorch 2.10, addmm cannot add a 16-bit product to a float32 sum
            Library.add_product(self, total, left, right)
