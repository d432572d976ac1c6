"""PyTorch's matrix products for the chunk loop of `_linear`, on the CPU and on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cyloss._api.function import Function
from cyloss._api.signature import Arguments
from cyloss._linear.library import Library
from cyloss._plan.view import read_tensor
from cyloss.torch._chunk_sizes import ROW_MULTIPLE, pitch_of
from cyloss.torch._eager import enqueue, host_arguments
from cyloss.torch._tensors import in_huge_pages

ADDS_TO_FLOAT32 = torch.__version__ >= "2.10"  # whether addmm adds a 16-bit product to such a sum


class _Tensors(Library):
    """What both devices share. Autocast leaves the products alone, since each has an `out`."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return in_huge_pages(torch.empty(shape, dtype=self.dtype, device=self.device))

    def astype(self, array: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
        return array.to(dtype, copy=copy)

    def is_contiguous(self, array: Tensor) -> bool:
        return array.is_contiguous()

    def copy_finite(self, out: Tensor, matrix: Tensor) -> None:
        torch.nan_to_num(matrix, 0, 0, 0, out=out)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        out = left.new_empty((len(left), right.shape[1]), dtype=torch.float32)
        if self.can_write(out):
            self.multiply(out, left, right)
        else:
            torch.mm(left.float(), right.float(), out=out)
        return out

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, bias: Any = None) -> None:
        if out.dtype != self.dtype:
            torch.mm(left, right, out_dtype=out.dtype, out=out)
        elif bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(bias, left, right, out=out)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == self.dtype:
            total.addmm_(left, right)
        elif self.can_write(total) and ADDS_TO_FLOAT32:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            super().add_product(total, left, right)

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

    least_chunk_rows = 1  # so that the memory limit holds for any number of classes


class GpuTensors(_Tensors):
    """Everything is a tensor on one GPU. `_chunk_sizes.py` chooses `chunk_rows`."""

    is_on_host = False
    block_elements = 2**21  # for fewer launches

    def __init__(self, dtype: torch.dtype, device: torch.device, chunk_rows: int) -> None:
        super().__init__(dtype, device)
        self.chunk_rows = chunk_rows
        self.row_multiple = 1 if chunk_rows % ROW_MULTIPLE else ROW_MULTIPLE
        # Before sm_80, a product in bfloat16 cannot give float32.
        major, _ = torch.cuda.get_device_capability(device)
        self._widens = dtype is not torch.bfloat16 or major >= 8

    def empty_logits(self, rows: int, classes: int) -> Tensor:
        return self.empty((rows, pitch_of(classes, self.dtype)))[:, :classes]

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)

    def can_write(self, matrix: Tensor) -> bool:
        is_wider = self._widens and self.dtype.itemsize == 2 and matrix.dtype is torch.float32
        return self.is_dense(matrix) and (matrix.dtype == self.dtype or is_wider)

    def add_rows(self, total: Tensor, matrix: Tensor) -> None:
        total += matrix.sum(0, dtype=total.dtype)
