"""Print the peak memory of an output layer's forward and backward pass in PyTorch, in MB.

The peak is that of the process's resident size, beyond the inputs. The loss is scaled before the
backward pass. This needs Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import re
from pathlib import Path
from typing import Callable

import torch
from torch import Tensor

import cyloss.torch

M_MMAP_THRESHOLD = -3  # an option of glibc's mallopt
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
LOSSES: dict[str, Loss] = {
    "unfused": lambda x, w, y: torch.nn.functional.cross_entropy(x @ w.T, y),
    "loss": cyloss.torch.linear_cross_entropy,
    "scores": lambda *layer: torch.add(*cyloss.torch.linear_label_scores(*layer)[:2]).mean(),
    "compiled": lambda *layer: torch.compile(LOSSES["loss"], fullgraph=True)(*layer),
}


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def peak_bytes(loss: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> int:
    for _ in range(2):  # the first step also loads and compiles
        hidden.grad = weight.grad = None
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _status_bytes("VmRSS")
        (3 * loss(hidden, weight, labels)).backward()
    return _status_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.output_memory", description=__doc__)
    add = parser.add_argument
    add("--losses", nargs="+", choices=LOSSES, default=["unfused", "loss", "scores"])
    add("--rows", type=int, default=256)
    add("--classes", type=int, default=50257)
    add("--width", type=int, default=768)
    add("--dtype", default="float32")
    add("--frozen", action="store_true", help="the weight needs no gradient")
    given = parser.parse_args()
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # so that freed memory leaves at once
    dtype = getattr(torch, given.dtype)
    hidden = torch.randn(given.rows, given.width, dtype=dtype).requires_grad_()
    weight = torch.randn(given.classes, given.width, dtype=dtype).mul_(given.width**-0.5)
    labels = torch.randint(given.classes, (given.rows,))
    weight.requires_grad_(not given.frozen)
    for name in given.losses:
        print(name, f"{peak_bytes(LOSSES[name], hidden, weight, labels) / 1e6:.1f}")


if __name__ == "__main__":
    main()
