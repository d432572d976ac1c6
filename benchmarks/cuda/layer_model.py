"""Print the modelled time and the peak memory of the linear functions on an H100. It needs no GPU.

The GPU branch runs forward and backward on meta tensors. Each operation is charged the longer of
its arithmetic and its bytes, and a launch. The baseline is the unfused layer around our own loss.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from itertools import product
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cyloss.torch
from benchmarks import report
from benchmarks.cuda.layers import LAYERS, OBJECTIVES, ROWS

FLOPS, BYTES_PER_SECOND, LAUNCH_SECONDS = 750e12, 3e12, 4e-6
HELD_ROW_BYTES = 2**15  # a kernel reads a longer row twice, unless it is given the row's sums
PRODUCTS = "mm", "addmm", "addmm_"
NO_LAUNCH = "empty", "empty_like", "new_empty", "detach", "_unsafe_view"


class Counts(TorchDispatchMode):
    """Adds up what the operations on meta tensors would cost. A wait for one raises an error."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.launches, self.products, self.unaligned = 0.0, 0, 0, 0
        self.bytes_held = self.peak_bytes = 0

    def charge(self, moved_bytes: int, flops: int = 0, launches: int = 1) -> None:
        self.seconds += max(flops / FLOPS, moved_bytes / BYTES_PER_SECOND)
        self.seconds += launches * LAUNCH_SECONDS
        self.launches += launches

    def _hold(self, size: int) -> None:
        self.bytes_held += size
        self.peak_bytes = max(self.peak_bytes, self.bytes_held)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        # Older versions of PyTorch have no meta kernel for a product with an `out_dtype`.
        result = (
            kwargs["out"] if name in PRODUCTS and "out" in kwargs else function(*args, **kwargs)
        )
        read, written = _on_device(args), _on_device(result)
        known = [each.untyped_storage() for each in read + _on_device(kwargs)]
        for storage in (each.untyped_storage() for each in written):
            if not any(storage is each for each in known):
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        if function.is_view or name in NO_LAUNCH or not written:
            return result
        flops = 0
        if name in PRODUCTS:
            flops = 2 * read[-2].numel() * read[-1].shape[1]
            pitches = (max(x.stride()) * x.itemsize for x in (*read[-2:], *written))
            self.products += 1
            self.unaligned += any(pitch % 16 for pitch in pitches)
        self.charge(sum(map(_bytes_of, read[name in ("copy_", "fill_") :] + written)), flops)
        return result

    def kernel(self, function: Any, given: Any, method: str, out: Any, loss_dtype: Any) -> Any:
        """Stands for a call of cyloss on logits."""
        x, has_sums = given["logits"], given.get("sums") is not None
        is_read_again = bool(method) and not has_sums and x[0].nbytes > HELD_ROW_BYTES
        launches = 1 + has_sums + (function.is_loss and not given.get("call_state"))
        self.charge(x.nbytes * (1 + is_read_again + bool(method)), launches=launches)
        if not function.is_loss:
            dtypes = torch.float32, torch.float32, torch.int64
            return out if method else [x.new_empty(len(x), dtype=each) for each in dtypes]
        loss = x.new_empty((), dtype=loss_dtype)
        return {"": loss, "grad": out, "value_and_grad": (loss, out)}[method]

    def unfused_kernel(self, function: Any, given: Any, method: str = "", **options: Any) -> Any:
        out = torch.empty_like(given["logits"]) if method else None
        given = given | {"call_state": bool(method)}  # which the forward pass has left
        return self.kernel(function, given, method, out, torch.float32)

    def divisor(self, function: Any, given: Any) -> Tensor:
        self.charge(given["labels"].nbytes, launches=2)
        return given["labels"].new_empty((), dtype=torch.float64)

    def scale(self, gradient: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        self.charge(gradient.nbytes + out.nbytes)
        return out


def _on_device(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_meta]


def _bytes_of(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())  # a broadcast tensor is read once


@contextlib.contextmanager
def _counting() -> Iterator[Counts]:
    """A context in which meta tensors take the eager GPU branch, with `Counts` for the kernels."""
    counts = Counts()
    replacements = {
        "_functions.is_traced": lambda _: False,
        "_autograd.is_traced": lambda _: False,
        "_layer.require_cpu_or_cuda": lambda *_: None,
        "_layer.for_gpu": lambda name, value, device: value,
        "_layer.mean_divisor": counts.divisor,
        "_layer._scaled_on_gpu": counts.scale,
        "_libraries.read_tensor": lambda name, tensor: tensor,
        "_libraries.enqueue": counts.kernel,
        "_rules.run": counts.unfused_kernel,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(f"{cyloss.torch.__name__}.{name}", replacement))
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda _: (9, 0)))
        yield stack.enter_context(counts)


class Case(NamedTuple):
    name: str  # of the function
    width: int
    classes: int
    rows: int
    is_trained: bool = True
    autocast: bool = False  # if so, the layer is in float32

    def counts(self, objective: Callable[..., Tensor]) -> Counts:
        """Counts a scaled loss and its backward pass. The peak leaves out the gradients."""
        dtype = torch.float32 if self.autocast else torch.bfloat16
        hidden, weight = (
            torch.empty(length, self.width, dtype=dtype, device="meta")
            for length in (self.rows, self.classes)
        )
        labels = torch.empty(self.rows, dtype=torch.int64, device="meta")
        trained = [each.requires_grad_() for each in (hidden, weight)[: 1 + self.is_trained]]
        upstream = hidden.new_empty((), dtype=torch.float32)
        with _counting() as counts, torch.autocast("cpu", enabled=self.autocast):
            if self.autocast and objective is not OBJECTIVES[self.name][0]:
                hidden, weight = hidden.bfloat16(), weight.bfloat16()  # meta has no autocast
            torch.autograd.grad(objective(hidden, weight, labels), trained, upstream)
        counts.peak_bytes -= sum(each.nbytes for each in trained)
        counts.peak_bytes -= self.autocast * 2 * weight.numel()  # that copy counts as an input
        return counts

    @property
    def memory_limit(self) -> float:
        weight_bytes = self.width * self.classes * (4 if self.autocast else 2)
        if self.is_trained:
            return 4 * self.width * self.classes + max(256e6, weight_bytes)
        return max(256e6, weight_bytes / 2)


# The last two fields of a case.
KINDS = {"bfloat16": (True, False), "a frozen weight": (False, False), "autocast": (True, True)}


def _line(case: Case) -> list[str]:
    ours, unfused, pytorchs = map(case.counts, OBJECTIVES[case.name])
    megabytes = (ours.peak_bytes, case.memory_limit, pytorchs.peak_bytes)
    return [
        f"{case.name}, {case.width} x {case.classes}, {case.rows} rows",
        f"{1e3 * ours.seconds:.2f}",
        f"{ours.seconds / unfused.seconds:.2f}",
        *map(str, (ours.launches, ours.unaligned)),
        *(f"{each / 1e6:.0f}" for each in megabytes),
    ]


def main() -> None:
    header = ["case", "ms", "over unfused", "launches", "unaligned", "MB", "limit", "PyTorch's MB"]
    for title, kind in KINDS.items():
        cases = product(OBJECTIVES, LAYERS, ROWS)
        lines = [_line(Case._make((name, *layer, rows, *kind))) for name, layer, rows in cases]
        print(f"## {title}\n\n{report.table(header, lines)}\n")


if __name__ == "__main__":
    main()
