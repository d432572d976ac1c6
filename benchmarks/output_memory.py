"""Print the peak memory of an output layer's forward and backward pass in PyTorch, in MB.

The peak is that of the process's resident size, beyond the inputs. The loss is scaled before the
backward pass. This needs Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import re
from functools import partial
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


def return_freed_memory() -> None:
    """Makes glibc give memory back to the system as soon as it is freed."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)


def peak_bytes(step: Callable[[], object]) -> int:
    """How far a step raises the resident size. The step must drop its own gradients."""
    for _ in range(2):  # the first step also loads and compiles
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _status_bytes("VmRSS")
        step()
    return _status_bytes("VmHWM") - before


def _step(loss: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> None:
    (3 * loss(hidden, weight, labels)).backward()
    hidden.grad = weight.grad = None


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
    return_freed_memory()
    dtype = getattr(torch, given.dtype)
    hidden = torch.randn(given.rows, given.width, dtype=dtype).requires_grad_()
    weight = torch.randn(given.classes, given.width, dtype=dtype).mul_(given.width**-0.5)
    labels = torch.randint(given.classes, (given.rows,))
    weight.requires_grad_(not given.frozen)
    for name in given.losses:
        peak = peak_bytes(partial(_step, LOSSES[name], hidden, weight, labels))
        print(name, f"{peak / 1e6:.1f}")


if __name__ == "__main__":
    main()
